import copy
import dataclasses
import random
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import models

from helpers import course, memory
from helpers.usercode.generators import random_state

from .architectures import HandAttention

MiB = 2**20


def mean_output(model, batch):
    return model(batch).float().mean()


def linear(width=256):
    return nn.Linear(width, width, bias=False)


class Then(nn.Module):
    """A linear layer, and then any function."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = linear(), function

    def forward(self, x):
        return self.function(self.layer(x))


def predict(model, rows=1024, **options):
    return memory.predict(model, torch.empty(rows, 256), loss=mean_output, **options)


def test_the_users_things_are_untouched():
    model, batch = course.convnet().eval(), course.batches(4, 1)[0]
    model.register_forward_hook(lambda _, __, output: output * (random.random() + torch.rand(())))
    before, state = copy.deepcopy((model.state_dict(), batch)), random_state()
    prediction = memory.predict(model, batch, amp=torch.float16, strategy="dp", devices=2)
    torch.testing.assert_close((model.state_dict(), batch), before, rtol=0, atol=0)
    assert random_state() == state and not model.training and model[0].weight.grad is None
    assert "random numbers" in repr(prediction) and "CUDA context" in repr(prediction)
    assert sum(prediction.by_kind.values()) == prediction.peak_allocated <= prediction.peak_reserved
    with torch.autocast("cpu"):
        assert linear()(torch.ones(256)).dtype == torch.bfloat16 and not torch.ones(1).is_cuda


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (torch.optim.SGD, 0),
        (partial(torch.optim.SGD, momentum=0.9, fused=True), 1),
        (partial(torch.optim.Adam, amsgrad=True), 3),
        (partial(torch.optim.AdamW, fused=True, capturable=True), 2),
        (torch.optim.Adadelta, 2),
        (torch.optim.Adafactor, 0),
        (torch.optim.Adagrad, 1),
        (torch.optim.Adamax, 2),
        (torch.optim.ASGD, 1),
        (torch.optim.Muon, 1),
        (torch.optim.NAdam, 2),
        (torch.optim.RAdam, 2),
        (torch.optim.RMSprop, 1),
        (torch.optim.Rprop, 2),
    ],
)
def test_optimizer_state(make, copies):
    state = predict(linear(), optimizer=make).by_kind["optimizer"]
    assert state == pytest.approx(copies * MiB / 4, abs=2048)


def test_a_fused_optimizer_needs_no_temporary():
    fused = predict(linear(), 1, optimizer=partial(torch.optim.Adam, fused=True))
    plain = predict(linear(), 1, optimizer=torch.optim.Adam)
    assert plain.peak_allocated - fused.peak_allocated == pytest.approx(MiB / 4, abs=4096)


def test_casts_follow_cuda_and_not_the_cpu():
    seen = {}

    def look(x):
        seen["pool"] = nn.functional.max_pool3d(x.view(1, 4, 16, 16, -1), 2).dtype
        seen["softmax"] = x.softmax(-1).dtype
        with torch.autocast(x.device.type, enabled=False):
            seen["switched off"] = (x.float() @ x.float().T).dtype
        seen["is_cuda"] = x.is_cuda
        return x

    prediction = predict(Then(look), amp=torch.bfloat16)
    assert list(seen.values()) == [torch.bfloat16, torch.float32, torch.float32, True]
    assert max(prediction.timeline["weight casts"]) == MiB / 8


def test_plain_attributes_dicts_dataclasses_and_closures():
    @dataclasses.dataclass
    class Batch:
        fields: dict

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.tables = linear(), linear(), [torch.ones(256, 256)]
            self.second.weight = self.first.weight
            self.norm = nn.BatchNorm1d(256, momentum=None, affine=False)

        def forward(self, fields):
            return {"logits": self.norm(self.second(self.first(fields["x"])) @ self.tables[0])}

    def loss(model, batch):
        logits = model(batch.fields)["logits"]
        return nn.functional.cross_entropy(logits, batch.fields["y"], weight=class_weights)

    class_weights = torch.ones(256)
    batch = Batch({"x": torch.ones(64, 256), "y": torch.zeros(64, dtype=torch.long), "id": "a"})
    split = memory.predict(Model(), batch, loss=loss, strategy="dp", devices=2).by_kind
    assert (split["parameters"], split["buffers"]) == (MiB / 4, MiB / 4 + 2560)
    assert split["inputs"] == 64 * 1024 + 512 + 1024


def test_dataparallel_holds_a_chunks_activations_and_the_whole_output():
    model = nn.Sequential(linear(), nn.ReLU(), linear())
    whole, split = (predict(model, **o).timeline for o in ({}, {"strategy": "dp", "devices": 4}))
    assert max(split["activations"]) == pytest.approx(max(whole["activations"]) / 4, abs=16)
    assert max(split["gathered output"]) == max(split["inputs"]) == MiB
    assert max(split["gradients"]) == 2 * max(whole["gradients"])


def test_fused_kernels_and_checkpointing_keep_less():
    def kept(model, **options):
        batch = torch.empty(4, 2048, 256, device="meta")
        return memory.predict(model, batch, loss=mean_output, **options).peak_allocated

    scores = 4 * 8 * 2048 * 2048 * 4
    assert kept(nn.TransformerEncoderLayer(256, 8, 256, batch_first=True)) < scores / 2
    layers = nn.Sequential(*[HandAttention(256, 8) for _ in range(6)])
    plain = kept(layers, amp=torch.float16)
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    assert kept(layers, amp=torch.float16) < plain / 2 and plain > 6 * scores
    norms = nn.Sequential(*[nn.RMSNorm(256) for _ in range(10)])
    assert max(predict(norms).timeline["activations"]) == pytest.approx(10 * MiB, rel=0.01)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Then(lambda x: x[x > 0]), r"layer `1` \(Then\) at test_predict.py.*needs the data"),
        (Then(lambda x: x if x.sum() > 0 else -x), "`if` on a tensor"),
        (Then(lambda x: x.detach().unique()), "unique"),
        (Then(lambda x, other=linear(): other(x)), "from outside the model"),  # noqa: B008
    ],
)
def test_what_cannot_be_predicted_is_named(layer, words):
    with pytest.raises(memory.PredictionError, match=words):
        model = nn.Sequential(linear(), layer)
        memory.predict(model, torch.empty(8, 256, device="meta"), loss=mean_output)


@pytest.mark.slow
def test_other_refusals():
    with pytest.raises(memory.PredictionError, match="LBFGS"):
        predict(linear(), optimizer=torch.optim.LBFGS)
    with pytest.raises(memory.PredictionError, match="sparse"):
        memory.predict(nn.Embedding(9, 4, sparse=True), torch.arange(3), loss=mean_output)
    with pytest.raises(memory.PredictionError, match="sparse"):
        memory.predict(nn.EmbeddingBag(9, 4, sparse=True), torch.eye(3).long(), loss=mean_output)
    (locked := linear()).lock = threading.Lock()
    with pytest.raises(memory.PredictionError, match="cannot be copied"):
        predict(locked)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"amp": True}, "amp must be"),
        ({"strategy": "pipeline"}, "strategy must be"),
        ({"devices": 2}, "needs a strategy"),
        ({"strategy": "dp", "devices": 0}, "at least 1"),
        ({"optimizer": torch.optim.SGD(linear().parameters())}, r"not Adam\(\)"),
        ({"loss": None}, r"needs an \(inputs, targets\) batch"),
        ({"loss": lambda model, batch: model(batch)}, r"one value, not shape \(2, 256\)"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        memory.predict(linear(), torch.ones(2, 256), **{"loss": mean_output} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["alexnet", "convnext_tiny", "efficientnet_b0", "shufflenet_v2_x0_5", "swin_t", "vit_b_32"],
)
def test_torchvision_classifiers(name):
    with torch.device("meta"):
        model, batch = (
            models.get_model(name),
            (torch.empty(64, 3, 224, 224), torch.empty(64).long()),
        )
    full, half = (memory.predict(model, batch, amp=amp).timeline for amp in (None, torch.float16))
    assert (
        max(full["parameters"])
        == max(full["gradients"])
        == sum(p.nbytes for p in model.parameters())
    )
    assert 0.45 < max(half["activations"]) / max(full["activations"]) < 0.9
