"""Each finding is raised by a flawed set-up, not by the fixed one, and agrees with a real run."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, DistributedSampler

from helpers import WorkerError, audit, launch, memory, virtual_devices

from .set_ups import Centre, Tagger, codes, global_token_mean, loader, net, sentences, token_mean

pytestmark = pytest.mark.slow


def really_train(model, data, strategy, devices):
    def epoch(wrapped, batches):
        for inputs, labels in batches:
            F.cross_entropy(wrapped(inputs), labels).backward()
        return len(batches)

    def in_a_rank():
        options = {"sampler": DistributedSampler(data.dataset), "drop_last": data.drop_last}
        return epoch(DDP(model), DataLoader(data.dataset, data.batch_size, **options))

    if strategy == "ddp":
        return launch(in_a_rank, world_size=devices)[0]
    with virtual_devices(devices):
        return epoch(nn.DataParallel(model), data)


@pytest.mark.parametrize(("strategy", "samples", "batch"), [("dp", 42, 32), ("ddp", 68, 8)])
def test_a_single_value_in_the_last_batch(strategy, samples, batch):
    model, options = net(nn.BatchNorm1d(8)), {"strategy": strategy, "devices": 4}
    report = audit(model, loader(samples, batch), **options)
    assert codes(report) == ["batchnorm-single-value"] and report.findings[0].layer == "1"
    with pytest.raises((ValueError, WorkerError), match="more than 1 value"):
        really_train(model, loader(samples, batch), **options)

    fixed = loader(samples, batch, drop_last=True)
    report = audit(model, fixed, **options)
    assert codes(report) == [] and report.steps_per_epoch == really_train(model, fixed, **options)


def test_a_single_value_in_every_batch_leaves_no_gap_to_measure():
    report = audit(net(nn.BatchNorm1d(8)), loader(8, 1))
    assert codes(report) == ["batchnorm-single-value", "batchnorm-small-batch"]
    assert report.gradient_gap is None and "would raise" in report.unchecked[0]


def test_unused_parameters():
    model = net()
    model[0].spare = nn.Linear(1, 1)
    report = audit(model, loader(64, 8))
    assert codes(report) == ["unused-parameters"] and report.findings[0].layer == "0.spare"
    with pytest.raises(WorkerError, match="finished reduction"):
        really_train(model, loader(64, 8), "ddp", 2)
    assert codes(audit(model, loader(64, 8), strategy="dp")) == []
    model[0].spare.requires_grad_(False)
    assert codes(audit(model, loader(64, 8))) == []
    assert really_train(model, loader(64, 8), "ddp", 2) == 4


def test_out_of_memory():
    model, limit = nn.Sequential(nn.Linear(6, 512), nn.ReLU(), nn.Linear(512, 3)), 2**22
    [found] = audit(model, loader(4096, 2048), gpu_memory=limit).findings
    sizes = re.search(r"(\d+) in fp32 and (\d+) with AMP", found.message).groups()
    for size, amp in zip(map(int, sizes), (None, torch.float16), strict=True):
        batches = [next(iter(loader(n, n))) for n in (size, size + 1)]
        fits, too_large = (memory.predict(model, b, amp=amp, strategy="ddp") for b in batches)
        assert fits.peak_allocated <= limit < too_large.peak_allocated
    fixed = audit(model, loader(4096, int(sizes[1])), gpu_memory=limit, amp=torch.float16)
    assert found.code == "out-of-memory" and fixed.findings == fixed.unchecked == []


def test_idle_devices_and_duplicated_samples():
    assert codes(audit(net(), loader(36, 9), strategy="dp", devices=4)) == ["idle-devices"]
    assert audit(net(), loader(36, 12), strategy="dp", devices=4).findings == []
    [note] = audit(net(), loader(10, 3), devices=4).findings
    assert (note.code, note.severity) == ("duplicated-samples", "note") and "by 2" in note.message
    assert audit(net(), loader(12, 3), devices=4).findings == []


def test_a_small_normalization_batch_and_its_fixes():
    model, data = net(nn.BatchNorm1d(8), nn.Dropout()), loader(64, 4)
    report = audit(model, data, devices=8)
    assert codes(report) == ["batchnorm-small-batch"] and report.gradient_gap > 0.1
    assert (report.per_device_batch, report.global_batch, report.normalization_batch) == (4, 32, 4)

    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    report = audit(synced, data, devices=8)
    assert codes(report) == [] and report.normalization_batch == 32 and report.gradient_gap < 1e-4
    assert codes(audit(synced, loader(64, 16), strategy="dp", devices=4)) == [
        "batchnorm-small-batch"
    ]
    model[1].eval()
    report = audit(model, data, devices=8)
    assert codes(report) == [] and report.normalization_batch is None


def test_batchnorm_is_found_by_its_calls_and_not_by_its_class():
    class Functional(nn.Module):
        def forward(self, x):
            return F.dropout(F.batch_norm(x, None, None, training=True), 0.5, self.training)

    model = net(Functional())
    model[0].never_called = nn.BatchNorm1d(8, affine=False)
    report = audit(model, loader(64, 4))
    assert codes(report) == ["batchnorm-small-batch"]
    assert [norm.layer for norm in report.batchnorms] == ["1"]


def test_a_summed_loss():
    def summed(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    report = audit(net(), loader(64, 8), loss=summed, devices=4)
    assert codes(report) == ["loss-scale"] and report.gradient_gap == pytest.approx(0.75, abs=1e-5)
    assert codes(audit(net(), loader(64, 8), loss=summed, strategy="dp")) == []
    assert codes(audit(net(Centre()), loader(64, 8), loss=summed)) == ["loss-scale", "cross-sample"]
    fixed = audit(net(), loader(64, 8), loss=lambda m, b: summed(m, b) * dist.get_world_size())
    assert codes(fixed) == []


def test_unequal_token_counts_in_a_transformer():
    assert codes(audit(Tagger(), sentences(), loss=token_mean, devices=4)) == ["loss-scale"]
    fixed = audit(Tagger(), sentences(), loss=global_token_mean, devices=4, gpu_memory=2**30)
    assert fixed.findings == fixed.unchecked == [] and fixed.gradient_gap < 1e-5


def test_a_mean_of_uneven_replicas_means():
    class WithLoss(nn.Sequential):
        def forward(self, inputs, labels):
            return F.cross_entropy(super().forward(inputs), labels).view(1)

    model, options = WithLoss(*net()), {"loss": lambda m, b: m(*b).mean(), "strategy": "dp"}
    [found] = audit(model, loader(40, 10), devices=4, **options).findings
    assert found.code == "loss-scale" and "0.30, 0.30, 0.30, 0.10" in found.message
    assert codes(audit(model, loader(48, 12), devices=4, **options)) == []


@pytest.mark.parametrize("strategy", ["dp", "ddp"])
def test_a_layer_that_mixes_samples(strategy):
    model = net(nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), Centre())
    [found] = audit(model, loader(64, 16), strategy=strategy).findings
    assert (found.code, found.layer) == ("cross-sample", "4")
    model[4] = nn.LayerNorm(8)
    assert audit(model, loader(64, 16), strategy=strategy).findings == []


def test_a_loss_that_mixes_samples():
    def contrastive(model, batch):
        features = model(batch[0])
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    [found] = audit(net(), loader(64, 8), loss=contrastive).findings
    assert (found.code, found.layer) == ("cross-sample", None)
    assert codes(audit(net(), loader(64, 8), loss=contrastive, strategy="dp")) == []


@pytest.mark.parametrize("strategy", ["dp", "ddp"])
def test_the_gap_is_the_real_one_at_the_reported_sizes(strategy):
    model, data = net(nn.BatchNorm1d(8)), loader(640, 70, shuffle=True)
    report = audit(model, data, strategy=strategy, devices=8)

    def gradient(wrapped, indices):
        inputs, labels = data.dataset[indices]
        wrapped.zero_grad()
        F.cross_entropy(wrapped(inputs), labels).backward()
        return parameters_to_vector(parameter.grad for parameter in wrapped.parameters())

    everything = sum(report.gap_shares, [])
    if strategy == "ddp":
        split = launch(
            lambda: gradient(DDP(model), report.gap_shares[dist.get_rank()]), world_size=4
        )[0]
    else:
        with virtual_devices(4):
            split = gradient(nn.DataParallel(model), everything)
    one = gradient(model, everything)
    assert report.gradient_gap == pytest.approx(float((split - one).norm() / one.norm()), rel=1e-4)


def test_the_normalization_batch_under_dataparallel_is_the_smallest_chunk():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    rows = torch.utils.data.TensorDataset(torch.randn(60, 4), torch.arange(60) % 2)
    report = audit(model, torch.utils.data.DataLoader(rows, 30), strategy="dp", devices=4)
    assert report.normalization_batch == 6 and "as few as 6" in report.findings[0].problem
