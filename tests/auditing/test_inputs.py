"""What the audit accepts, what it leaves alone, and what it admits that it cannot check."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

from helpers import audit, views
from helpers.usercode.generators import random_state

from .set_ups import Centre, codes, loader, net

pytestmark = pytest.mark.slow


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
    assert batches.dataset.reads == 1024 and "32 + 32 + 32 + 32 samples" in repr(report)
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


def test_what_cannot_be_checked_is_in_the_headline():
    class Noisy(nn.Module):
        def forward(self, x):
            noise = torch.from_numpy(np.random.randn(*x.shape)).float()
            return x + noise + torch.sparse.mm(torch.eye(len(x)).to_sparse(), x)

    report = audit(net(Noisy()), loader(64, 8), gpu_memory=2**30)
    gap, memory = report.unchecked
    assert "NumPy" in gap and "layer `1` (Noisy)" in memory
    assert report.gradient_gap is None and report.memory == {} and report.findings == []
    headline = "No findings in what was checked. Not checked: the gradient gap; memory."
    assert report.headline == headline and headline in " ".join(repr(report).split())[:100]
    assert headline in views.report(report).title


def test_16_bit_weights_are_compared_in_fp32_and_the_headline_says_so():
    inputs, labels = loader(64, 8).dataset.tensors
    batches = data.DataLoader(data.TensorDataset(inputs.bfloat16(), labels), 8)
    model = net(Centre()).bfloat16()
    report = audit(model, batches, gpu_memory=2**30)
    assert codes(report) == ["cross-sample"] and "Not checked: rounding in 16" in report.headline

    def casts(model, batch):
        return F.cross_entropy(model(batch[0].bfloat16()), batch[1])

    report = audit(model, batches, loss=casts, gpu_memory=2**30)
    assert report.headline == "No findings in what was checked. Not checked: the gradient gap."


def test_code_that_was_written_for_a_gpu():
    def on_the_gpu(model, batch):
        inputs, labels = batch[0].cuda(non_blocking=True), batch[1].to("cuda:0")
        with torch.autocast("cuda", torch.bfloat16, enabled=False):
            loss = F.cross_entropy(model(inputs), labels, torch.ones(3, device="cuda"))
        print(end="" if loss.item() else " ")
        return loss

    report = audit(net(), loader(64, 8), loss=on_the_gpu, gpu="T4")
    assert report.headline == "No findings." and report.fits and report.gradient_gap < 1e-5


def test_a_loss_with_the_batch_size_built_in():
    def built_in(model, batch):
        return F.cross_entropy(model(batch[0]).view(8, 3), batch[1])

    model = net()
    model[0].spare = nn.Linear(1, 1)
    report = audit(model, loader(64, 8), loss=built_in, gpu="T4")
    assert codes(report) == ["unused-parameters"]
    assert report.headline.endswith("Not checked: the gradient gap.")


def test_a_hook_that_refers_to_the_model_and_a_collate_function_that_pops():
    model = net()
    model[0].register_forward_hook(lambda _, __, output: setattr(model, "features", output))

    def collate(samples):
        labels = torch.stack([sample.pop("y") for sample in samples])
        return torch.stack([sample["x"] for sample in samples]), labels

    def with_features(wrapped, batch):
        return F.cross_entropy(wrapped(batch[0]), batch[1]) + model.features.square().mean()

    samples = [{"x": x, "y": y} for x, y in loader(16, 1).dataset]
    report = audit(model, data.DataLoader(samples, 4, collate_fn=collate), loss=with_features)
    assert report.findings == [] and report.gradient_gap < 1e-5 and "y" in samples[0]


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
    assert name in repr(report) and "<script>" not in bundle["text/html"]


@pytest.mark.parametrize(
    ("batches", "options", "words"),
    [
        ([], {}, "must be a DataLoader"),
        (loader(8, 2), {"strategy": None}, "'dp' or 'ddp'"),
        (loader(8, 2), {"gpu_memory": 16}, "in bytes"),
        (loader(8, 2), {"gpu": "T4", "gpu_memory": 2**30}, "not both"),
        (loader(8, 2), {"gpu": "T5"}, "gpu must be one of"),
        (loader(8, 2), {"accumulate": 0}, "at least 1"),
        (loader(8, 2), {"units": nn.Linear}, "FSDP's units"),
        (loader(8, 2), {"ddp_options": {"find_unused": True}}, "DDP's arguments"),
        (loader(8, None), {}, "batch_size=None"),
        (loader(8, 8, drop_last=True), {}, "no step"),
        (loader(8, 2, shape=(5,)), {}, "fails even on one device: RuntimeError: .*mat1"),
    ],
)
def test_bad_arguments(batches, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        audit(net(), batches, **options)


def test_a_models_prints_and_logs_are_not_repeated_by_every_run(capfd):
    def talks(model, batch):
        print(f"{len(batch[1])} samples")
        return F.cross_entropy(model(batch[0]), batch[1])

    audit(torch.compile(net()), loader(64, 8), loss=talks)
    printed = capfd.readouterr().out
    assert "2 samples" in printed and "8 samples" not in printed
