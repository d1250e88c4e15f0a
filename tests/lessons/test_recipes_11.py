"""Elective 11's loop skips, saves and resumes as its text says."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils import data

from helpers import launch, rehearse
from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from tests.lessons.recipes import recipe

pytestmark = pytest.mark.slow
LOOP = recipe("11", "random_split")
SAMPLES = torch.randn(2, 80, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def make_model(dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(dropout), nn.Linear(4, 3)).double()
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(epochs, dropout=0.0, samples=SAMPLES):
    model, optimizer = make_model(dropout)
    names = {"model": DistributedDataParallel(model), "optimizer": optimizer, "epochs": epochs}
    names |= {"dataset": data.TensorDataset(*samples), "seed": 0, "global_batch": 12}
    names |= {"save_every": 4, "os": os, "torch": torch, "dist": dist, "F": nn.functional}
    exec(LOOP, vars(data) | names)
    return model.state_dict()


def on_pretend_gpus(*arguments):
    with cpu_as_cuda(dist.get_world_size()):
        return train(*arguments)


def on_one_device(epochs, samples=SAMPLES):
    model, optimizer = make_model()
    split = torch.Generator().manual_seed(0)
    train_set, _ = data.random_split(data.TensorDataset(*samples), [0.9, 0.1], split)
    for epoch in range(epochs):
        order = torch.randperm(72, generator=torch.Generator().manual_seed(epoch)).tolist()
        for x, y in data.DataLoader(train_set, 12, sampler=order):
            if x.isfinite().all():
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
    return model.state_dict()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_resumes_inside_an_epoch_on_other_ranks_and_skips_a_bad_batch_together():
    samples = SAMPLES.clone()
    samples[0, 5] = torch.nan
    assert_close(launch(on_pretend_gpus, 1, 0.0, samples), [on_one_device(1, samples)] * 2)
    assert os.listdir() == ["run.pt"] and torch.load("run.pt")["done"] == 48
    resumed = launch(on_pretend_gpus, 2, 0.0, samples, world_size=3)
    assert_close(resumed, [on_one_device(2, samples)] * 3)


def test_it_repeats_its_noise_after_resuming():
    unbroken = launch(on_pretend_gpus, 2, 0.5)
    os.remove("run.pt")
    launch(on_pretend_gpus, 1, 0.5)
    assert_close(launch(on_pretend_gpus, 2, 0.5), unbroken, rtol=0, atol=0)


def test_a_rehearsal_agrees():
    report = rehearse(train, 5, 0.5, steps=12)
    assert report.findings == [] and "also resumed" in report.remarks[-1], report
