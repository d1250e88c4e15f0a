"""Whether ranks and loader workers get different samples."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from helpers import audit
from helpers.auditing import sampler_checks
from helpers.findings.outcome import Outcome

from .set_ups import codes, loader, net

SAMPLES = list(loader(64, 1).dataset)


def everything():
    return 0, 1


class Stream(data.IterableDataset):
    def __init__(self, place=everything):
        self.place = place

    def __len__(self):
        return len(SAMPLES)

    def __iter__(self):
        start, step = self.place()
        return iter(SAMPLES[start::step])


def by_rank():
    return dist.get_rank(), dist.get_world_size()


def by_variables():
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def by_worker():
    info = data.get_worker_info()
    return info.id, info.num_workers


class Backwards(data.Sampler):
    def __iter__(self):
        return reversed(range(64))


class ToldItsRank(Backwards):
    def __init__(self):
        self.rank = 0


def with_sampler(sampler):
    return data.DataLoader(SAMPLES, 8, sampler=sampler)


@pytest.mark.parametrize(
    ("batches", "verdict"),
    [
        (data.DataLoader(Stream(), 8), "same"),
        (data.DataLoader(Stream(by_rank), 8), "fine"),
        (data.DataLoader(Stream(by_variables), 8), "fine"),
        (with_sampler(Backwards()), "same"),
        (data.DataLoader(SAMPLES, batch_sampler=[[0, 1], [2, 3]]), "same"),
        (with_sampler(ToldItsRank()), "unchecked"),
        (with_sampler(data.WeightedRandomSampler(torch.ones(64), 64)), "unchecked"),
        (with_sampler(data.SubsetRandomSampler(range(32))), "unchecked"),
        (with_sampler(data.DistributedSampler(SAMPLES, 2, 0)), "fine"),
    ],
)
def test_samplers_and_streams(batches, verdict):
    sampler_checks.check_ranks(batches, 2, outcome := Outcome())
    assert codes(outcome) == (["same-samples"] if verdict == "same" else [])
    assert len(outcome.unchecked) == (verdict == "unchecked") and not dist.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "copies"), [(Stream(), 2), (Stream(by_worker), 1)])
def test_the_verdict_on_workers_is_what_real_workers_do(stream, copies):
    batches = data.DataLoader(stream, 8, num_workers=2)
    sampler_checks.check_workers(batches, outcome := Outcome())
    assert sum(len(labels) for _, labels in batches) == 64 * copies
    assert len(outcome.findings) == copies - 1 and outcome.unchecked == []


@pytest.mark.slow
def test_an_epoch_is_only_shorter_if_the_samples_are_sharded():
    same, sharded = (audit(net(), data.DataLoader(s, 8)) for s in (Stream(), Stream(by_rank)))
    assert (codes(same), same.steps_per_epoch) == (["same-samples"], 8)
    assert (codes(sharded), sharded.steps_per_epoch) == ([], 4)
    weighted = audit(net(), with_sampler(data.WeightedRandomSampler(torch.ones(64), 64)))
    assert weighted.steps_per_epoch == 8 and "ranks get different samples" in weighted.headline
