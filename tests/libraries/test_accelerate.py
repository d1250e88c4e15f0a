"""Each statement of docs/libraries.md about accelerate, on two CPU ranks."""

import pytest
import torch
from torch import nn
from torch.utils.data import DistributedSampler

from helpers import launch
from tests.lessons.recipes import recipe
from tests.libraries.jobs import SAMPLES, Scale, joined, loader

pytestmark = pytest.mark.slow
PRELOADED = ["accelerate"]


def observe(folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared(accumulation=1, **options):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation, **options)
        optimizer = torch.optim.SGD((model := Scale()).parameters(), lr=1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        return accelerator, *accelerator.prepare(model, optimizer, loader(), scheduler)

    seen = {"steps": []}
    accelerator, model, optimizer, batches, scheduler = prepared(2)
    seen["batches"] = [batch.tolist() for batch in batches]
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            gradient = model.module.weight.grad.item()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if accelerator.sync_gradients:
            seen["steps"].append((gradient, scheduler.scheduler.last_epoch))

    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    saved = model.module.weight.item(), scheduler.scheduler.last_epoch, torch.rand(()).item()
    accelerator, model, optimizer, batches, scheduler = prepared()
    accelerator.load_state(folder)
    loaded = model.module.weight.item(), scheduler.scheduler.last_epoch, torch.rand(()).item()
    seen["restored"] = saved == loaded and bool(optimizer.state)
    seen["skipped"] = next(iter(accelerator.skip_first_batches(batches, 2))).tolist()

    twice = accelerator.prepare(loader(sampler=DistributedSampler(range(SAMPLES))))
    seen["shared twice"] = torch.cat(list(twice)).tolist()
    for gather in accelerator.gather, accelerator.gather_for_metrics:
        gathered = [gather(batch) for batch in accelerator.prepare(loader(5))]
        seen[gather.__name__] = torch.cat(gathered).tolist()
    seen["norm"] = type(accelerator.prepare(nn.Sequential(nn.BatchNorm1d(1))).module[0]).__name__

    config = DataLoaderConfiguration(split_batches=True)
    accelerator, _, optimizer, batches, scheduler = prepared(dataloader_config=config)
    optimizer.step(), scheduler.step()
    seen["split"] = next(iter(batches)).tolist(), scheduler.scheduler.last_epoch
    return seen | {"tokens": token_gradient(Accelerator(cpu=True, gradient_accumulation_steps=2))}


def token_gradient(accelerator):
    """Rank 0's micro-batches have the tokens [0] and [1, 2], and rank 1's [3, 4, 5] and [6]."""
    model = accelerator.prepare(Scale())
    parts = torch.arange(7).split([1, 2, 3, 1])[2 * accelerator.process_index :][:2]
    names = {"accelerator": accelerator, "model": model, "torch": torch}
    names["micro_batches"] = [{"labels": torch.cat([part[:1], part])[None]} for part in parts]
    names["summed_loss"] = lambda model, batch: model(y := batch["labels"][:, 1:]) * y.numel()
    exec(recipe("libraries", "accelerator.reduce"), names)
    return model.module.weight.grad.item()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("accelerate")
    return launch(observe, tmp_path_factory.mktemp("state"), world_size=2)


def test_batch_size_is_for_each_device_unless_batches_are_split(ranks):
    assert [seen["batches"][:2] for seen in ranks] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert [seen["split"][0] for seen in ranks] == [[0], [1]]
    assert ranks[0]["norm"] == "BatchNorm1d"


def test_a_sampler_of_ones_own_shares_the_data_out_twice(ranks):
    assert len(set(joined(seen["shared twice"] for seen in ranks))) == SAMPLES / 2


def test_each_loss_is_divided_by_the_accumulation(ranks):
    assert ranks[0]["steps"][0][0] == sum(range(8)) / 8


def test_the_recipe_gives_the_mean_over_all_tokens(ranks):
    assert ranks[0]["tokens"] == pytest.approx(sum(range(7)) / 7)


def test_a_prepared_scheduler_steps_once_for_each_process(ranks):
    assert [ticks for _, ticks in ranks[0]["steps"]] == [2, 4, 6, 8]
    assert ranks[0]["split"][1] == 1


def test_only_gather_for_metrics_drops_the_repeated_samples(ranks):
    assert ranks[0]["gather_for_metrics"] == [0, 1, 2, 3, 4] and len(ranks[0]["gather"]) == 8


def test_resuming_restores_the_state_and_the_caller_skips_batches(ranks):
    assert all(seen["restored"] for seen in ranks)
    assert [seen["skipped"] for seen in ranks] == [[8, 9], [10, 11]]


def first_batch_after_loading(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    _, batches = accelerator.prepare(Scale(), loader())
    next(stream := iter(batches)), next(stream)
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    return next(iter(batches)).tolist()


def test_resuming_does_not_restore_the_place_in_the_epoch(tmp_path):
    pytest.importorskip("accelerate")
    assert launch(first_batch_after_loading, tmp_path, world_size=1) == [[0, 1]]
