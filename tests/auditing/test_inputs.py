"""What the audit accepts, what it leaves alone, and what it admits that it cannot check."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torchvision import models

from helpers import audit, views
from helpers.emulation.randomness import random_state

from .set_ups import codes, loader, net


class Huge(data.Dataset):
    reads = 0

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        self.reads += 1
        return {"x": torch.randn(6), "y": index % 3, "name": f"sample {index}"}


def dict_loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def test_a_huge_job_reads_little_and_changes_nothing():
    model, generator = net(nn.BatchNorm1d(8), nn.Dropout()).eval(), torch.Generator()
    model[0].weight.grad = torch.ones(8, 6)
    batches = data.DataLoader(Huge(), 2048, shuffle=True, generator=generator, drop_last=True)
    before = copy.deepcopy((model.state_dict(), generator.get_state()))
    state = random_state()
    report = audit(model, batches, loss=dict_loss, devices=256)

    torch.testing.assert_close((model.state_dict(), generator.get_state()), before, rtol=0, atol=0)
    assert random_state() == state and not model.training
    assert model[0].weight.grad.sum() == 48 and model[0].bias.grad is None
    assert batches.dataset.reads == 128 and "32 + 32 + 32 + 32 samples" in repr(report)
    assert (report.global_batch, report.steps_per_epoch, codes(report)) == (524_288, 1, [])
    assert report.memory["fp32"].by_kind["inputs"] == 2048 * (24 + 8)


def test_a_stream():
    class Stream(data.IterableDataset):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            return iter(self.source)

    samples = list(loader(40, 1).dataset)
    once = iter(samples)
    report = audit(net(), data.DataLoader(Stream(once), 8))
    assert (report.global_batch, report.steps_per_epoch) == (16, None) and len(list(once)) == 40
    assert any("last batch" in line for line in report.unchecked)
    with pytest.raises(ValueError, match="only once"):
        audit(net(), data.DataLoader(Stream(sample for sample in samples), 8))


def test_samplers_decide_the_length_of_the_epoch():
    dataset = loader(100, 1).dataset
    subset = data.DataLoader(dataset, 5, sampler=data.SubsetRandomSampler(range(60, 100)))
    report = audit(net(), subset)
    assert report.steps_per_epoch == 4 and min(sum(report.gap_shares, [])) >= 60
    sampler = data.DistributedSampler(dataset, 3, 0, drop_last=True)
    report = audit(net(), data.DataLoader(dataset, 11, sampler=sampler), devices=3)
    assert report.steps_per_epoch == 3 and report.findings == []
    report = audit(net(), data.DataLoader(dataset, batch_sampler=[[0, 1, 2], [3, 4, 5], [6]]))
    assert (report.per_device_batch, report.steps_per_epoch) == (3, None)


def test_what_cannot_be_checked_is_listed():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x) * (x > 0).nonzero().numel()

    report = audit(net(Noisy()), loader(64, 8), gpu_memory=2**30)
    gap, memory = report.unchecked
    assert "random numbers" in gap and "layer `1` (Noisy)" in memory
    assert report.gradient_gap is None and report.memory == {} and "Not checked" in repr(report)
    assert views.report(report).png()


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(), nn.functional.mse_loss, "mse"])
def test_a_criterion_in_place_of_a_loss_function(criterion):
    with pytest.raises(TypeError, match=r"called as loss\(model, batch\)"):
        audit(net(), loader(8, 2), loss=criterion)


def test_a_batch_size_beyond_a_ranks_samples_is_explained():
    assert "batch_size is 16, but a loader has only 4" in repr(audit(net(), loader(8, 16)))


def test_a_layers_name_is_shown_as_it_is_and_never_as_markup():
    model, name = net(), "<script>$\\oops{$"
    model.add_module(name, nn.BatchNorm1d(3))
    report = audit(model, loader(64, 4))
    bundle, _ = views.report(report)._repr_mimebundle_()
    assert name in repr(report) and set(bundle) == {"text/plain", "image/png"}


@pytest.mark.parametrize(
    ("batches", "options", "words"),
    [
        ([], {}, "must be a DataLoader"),
        (loader(8, 2), {"strategy": None}, "'dp' or 'ddp'"),
        (loader(8, 2), {"gpu_memory": 16}, "in bytes"),
        (loader(8, None), {}, "batch_size=None"),
        (loader(8, 8, drop_last=True), {}, "no step"),
        (loader(8, 2, shape=(5,)), {}, "fails even on one device: RuntimeError: mat1"),
    ],
)
def test_bad_arguments(batches, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        audit(net(), batches, **options)


def segmentation_loss(model, batch):
    return F.cross_entropy(model(batch[0])["out"].mean((2, 3)), batch[1])


def small_vit():
    model = models.VisionTransformer(32, 8, 2, 2, 32, 64, dropout=0.1, attention_dropout=0.1)
    nn.init.normal_(model.heads.head.weight)
    return model


def deeplab():
    return models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)


SMALL = ["batchnorm-small-batch"]


@pytest.mark.parametrize(
    ("make", "shape", "loss", "at_one_sample"),
    [
        (models.resnet18, (3, 64, 64), None, SMALL),
        (models.mobilenet_v3_small, (3, 64, 64), None, SMALL),
        (small_vit, (3, 32, 32), None, []),
        (deeplab, (3, 64, 64), segmentation_loss, ["batchnorm-single-value", *SMALL]),
        (models.video.r3d_18, (3, 4, 32, 32), None, SMALL),
    ],
)
def test_models_that_we_did_not_write(make, shape, loss, at_one_sample):
    torch.manual_seed(0)
    model = make()
    sound = audit(model, loader(16, 8, shape), loss=loss, gpu_memory=2**34)
    assert sound.findings == sound.unchecked == []
    assert codes(audit(model, loader(16, 1, shape), loss=loss)) == at_one_sample
