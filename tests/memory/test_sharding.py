"""Predictions for ZeRO and FSDP. With -s, it prints the errors that docs/benchmarks.md gives."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from helpers import launch, memory
from helpers.memory.strategies.units import unit_names
from tests.memory.sharded_runs import (
    ADAM,
    ARCHITECTURES,
    SGD,
    Block,
    decoder,
    measure,
    measure_twice,
    perceptron,
)


def errors(cases, world_size):
    ranks = launch(lambda: [measure(*case) for case in cases], world_size=world_size, timeout=600)
    for case, peaks in zip(cases, zip(*ranks, strict=True), strict=True):
        name, strategy, optimizer, accumulate, *options = case
        predicted = memory.predict(
            *ARCHITECTURES[name](),
            strategy=strategy,
            devices=world_size,
            optimizer=optimizer,
            accumulate=accumulate,
            **options[0] if options else {},
        )
        # FSDP's ranks differ only by padding, and by the chance that `steady_peak` describes.
        measured = min(peaks) if strategy == "fsdp" else max(peaks)
        error = predicted.peak_allocated / measured - 1
        print(f"{name}, {strategy}, {world_size} ranks, accumulate={accumulate}: {error:+.1%}")
        yield error


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("strategy", ["zero1", "fsdp"])
def test_three_architectures_on_real_ranks(strategy, world_size):
    names = "perceptron", "convnet", "decoder"
    cases = [(name, strategy, ADAM, accumulate) for name in names for accumulate in (1, 2)]
    assert max(map(abs, errors(cases, world_size))) < 0.05


@pytest.mark.slow
def test_fsdp_with_checkpointing_and_other_units_on_real_ranks():
    cases = [(f"{kind} decoder", "fsdp", SGD, 1) for kind in ("checkpointed", "reentrant")]
    cases += [
        ("decoder", "fsdp", SGD, 1, {"units": units}) for units in ([], [Block, "blocks.*.up"])
    ]
    assert max(map(abs, errors(cases, 2))) < 0.05


BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
ALL_BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
OPTIONS = [
    {"mp_policy": BF16},
    {"mp_policy": ALL_BF16},
    {"reshard_after_forward": False},
    {"reshard_after_forward": True},
    {"mesh_shape": (2, 2)},
    {"mesh_shape": (2, 2), "mp_policy": ALL_BF16, "reshard_after_forward": False},
]


@pytest.mark.slow
def test_fsdps_options_on_real_ranks():
    names = "perceptron", "checkpointed decoder"
    cases = [(name, "fsdp", SGD, 1, options) for name in names for options in OPTIONS]
    assert max(map(abs, errors(cases, 4))) < 0.05


def test_a_policy_leaves_autocast_no_weights_to_copy():
    predict = partial(memory.predict, *perceptron(), strategy="fsdp", devices=8, amp=torch.bfloat16)
    assert "weight casts" in predict().timeline
    assert "weight casts" not in predict(mp_policy=BF16).timeline
    for options in ({"mesh_shape": (2, 2)}, {"reshard_after_forward": 2}, {"mp_policy": "bf16"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            predict(**options)


@pytest.mark.slow
def test_track_against_pytorchs_tracker_for_fsdp():
    names = "perceptron", "convnet", "decoder"
    ranks = launch(lambda: [measure_twice(name) for name in names], world_size=2, timeout=600)
    for name, pairs in zip(names, zip(*ranks, strict=True), strict=True):
        ours, theirs = map(min, zip(*pairs, strict=True))
        print(f"{name}, track against FSDPMemTracker: {ours / theirs - 1:+.1%}")
        assert ours == pytest.approx(theirs, rel=0.05)


def recipe_peak_in_mb(strategy, optimizer):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(20)))
        batch = torch.empty(20, 2000), torch.empty(20, 2000)

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    options = {"loss": loss, "optimizer": optimizer, "strategy": strategy, "devices": 2}
    return memory.predict(model, batch, **options).peak_allocated / 1e6


def adam_of_the_recipe(parameters):
    """In February 2021, Adam had no `foreach`, and ZeRO left weights and biases alternating.

    ZeRO has sorted them by size since pytorch#59586. The order matters, because Adam's loop still
    holds one temporary of the parameter before.
    """
    parameters = list(parameters)
    weights, biases = ([p for p in parameters if p.dim() == dim] for dim in (2, 1))
    alternating = [p for pair in zip(weights, biases, strict=True) for p in pair]
    return torch.optim.Adam(alternating, foreach=False)


def test_the_saving_in_pytorchs_zero_recipe():
    """The recipe prints 1,697 MB for DDP, and 1,361 for ZeRO."""
    ddp, zero = (recipe_peak_in_mb(strategy, adam_of_the_recipe) for strategy in ("ddp", "zero1"))
    today = recipe_peak_in_mb("zero1", partial(torch.optim.Adam, foreach=False))
    print(f"DDP {ddp:.0f} MB, ZeRO {zero:.0f} MB, ZeRO with today's order {today:.0f} MB")
    assert ddp - zero == pytest.approx(1697 - 1361, rel=0.05)
    assert today - zero == pytest.approx(16 * 2**20 / 1e6, rel=0.05)  # One weight's block.


def test_zero_cannot_split_one_large_tensor():
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 2, bias=False))
    batch = torch.zeros(1, 512), torch.zeros(1, dtype=torch.long)
    result = memory.predict(model, batch, optimizer=ADAM, strategy="zero1", devices=64)
    assert result.by_kind["optimizer"] == 2 * 512 * 512 * 4 and "100%" in repr(result)


def test_the_report_names_the_units_and_the_user_can_name_others():
    model, batch = decoder()
    predict = partial(memory.predict, model, batch, strategy="fsdp", devices=8)
    assert "4 × Block (blocks.0 to blocks.3), and the root" in repr(default := predict())
    for units in (Block, "Block", "blocks.*", list(model.blocks), model.blocks):
        assert predict(units=units).peak_allocated == default.peak_allocated
    assert "only the root" in repr(root := predict(units=[]))
    assert root.peak_allocated > default.peak_allocated


def test_the_default_units_of_a_resnet_are_its_blocks():
    from torchvision import models

    with torch.device("meta"):
        for model, kind, count in [
            (models.resnet18(), "BasicBlock", 8),
            (models.vit_b_32(), "EncoderBlock", 12),
        ]:
            found = [type(model.get_submodule(name)).__name__ for name in unit_names(model)]
            assert found == [kind] * count


def test_a_block_that_is_in_two_containers_is_one_unit():
    first, second = Block(8), Block(8)
    model = nn.Sequential(nn.Sequential(first, second), nn.Sequential(second))
    options = {"loss": lambda model, x: model(x).sum(), "strategy": "fsdp", "devices": 2}
    assert "2 × Block (0.0 to 0.1)" in repr(memory.predict(model, torch.ones(1, 2, 8), **options))


@pytest.mark.parametrize(
    ("units", "words"),
    [
        ("blocks", "no forward pass"),
        ("head", "shares a weight with `embedding.weight`"),
        ("layers.*", "not in the model"),
        (nn.Linear(1, 1), "this Linear is not in the model"),
        (3, "not 3"),
    ],
)
def test_units_that_cannot_work(units, words):
    with pytest.raises((ValueError, TypeError), match=words):
        memory.predict(*decoder(), strategy="fsdp", devices=2, units=units)


def test_what_fsdp_refuses_is_refused():
    model, batch = perceptron()

    def loss(model, batch):
        return (model[0](batch[0]) @ model[2].weight).sum()

    with pytest.raises(memory.PredictionError, match="`2` are used, but it is never called"):
        memory.predict(model, batch, loss=loss, strategy="fsdp", devices=2)
    model.temperature = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(ValueError, match="refuses `temperature`, a scalar"):
        memory.predict(model, batch, strategy="fsdp", devices=2)


def test_a_sweep_finds_a_larger_batch_under_fsdp():
    gpu = memory.GPU("small", 160 * 2**20, context=0)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))
        batch = torch.empty(2, 1024), torch.empty(2, dtype=torch.long)
    sweep = partial(memory.Sweep, model, batch, optimizer=ADAM, devices=8, gpu=gpu)
    assert sweep(strategy="fsdp").largest_batch() > sweep(strategy="ddp").largest_batch()
