"""The audit runs the real wrapper, and reports what only the wrapper shows."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import audit

from .set_ups import codes, loader, net

pytestmark = pytest.mark.slow


class Encoder(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(6, 6), net(), reentrant

    def encode(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)

    def forward(self, x):
        return self.encode(x)


def two_views(model, batch):
    return sum(F.cross_entropy(model(view), batch[1]) for view in (batch[0], -batch[0]))


def test_two_passes_through_a_reentrant_checkpoint():
    report = audit(Encoder(reentrant=True), loader(64, 8), loss=two_views)
    [found] = report.findings
    assert (found.code, found.severity) == ("crash", "error") and report.gradient_gap < 1e-5
    assert "ready only once" in found.problem and "use_reentrant=False" in found.fix
    assert audit(Encoder(), loader(64, 8), loss=two_views).findings == []


def test_a_loss_that_goes_around_the_wrapper():
    def encodes(model, batch):
        return F.cross_entropy(model.encode(batch[0]), batch[1])

    [found] = audit(Encoder(), loader(64, 8), loss=encodes).findings
    assert found.code == "crash" and "has no attribute 'encode'" in found.problem
    assert found.line == f"test_wrappers.py:{encodes.__code__.co_firstlineno + 1}"

    def unwraps(model, batch):
        return encodes(model.module, batch)

    report = audit(Encoder(), loader(64, 8), loss=unwraps)
    assert codes(report) == ["ranks-diverge"] and report.memory
    assert codes(audit(Encoder(), loader(64, 8), loss=unwraps, strategy="dp")) == ["idle-devices"]


def test_a_collective_that_only_some_ranks_reach():
    def logs_on_rank_0(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if dist.get_rank() == 0:
            dist.all_reduce(loss.detach().clone())
        return loss

    report = audit(net(), loader(64, 8), loss=logs_on_rank_0)
    assert codes(report) == ["hang"] and "the gradient gap" in report.headline


class Experts(nn.Module):
    """The first feature chooses the expert. The last expert gets about one sample in 40."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(4))

    def forward(self, x):
        choices = torch.bucketize(x[:, 0].contiguous(), torch.tensor([-0.5, 0.5, 1.96]))
        output = x.new_zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            if (chosen := choices == number).any():
                output[chosen] = expert(x[chosen])
        return output


def test_an_expert_is_unused_only_if_a_whole_batch_leaves_it_out():
    data = loader(2048, 256)
    rare = data.dataset.tensors[0][:128, 0] > 1.96
    assert not all(rare[rank::4].any() for rank in range(4))  # The probe's shares leave it out.
    assert audit(Experts(), data, devices=4, gpu="T4").headline == "No findings."
    [found] = audit(Experts(), loader(2048, 4)).findings
    assert found.code == "unused-parameters" and "experts" in found.problem
    options = {"find_unused_parameters": True}
    assert audit(Experts(), loader(2048, 4), ddp_options=options).findings == []


@pytest.mark.parametrize("draw", [lambda: torch.rand([]), lambda: random.random()])
def test_layers_that_are_skipped_at_random(draw):
    class LayerDrop(nn.Linear):
        def forward(self, x):
            return x if self.training and draw() < 0.3 else super().forward(x)

    [found] = audit(net(LayerDrop(8, 8)), loader(64, 8)).findings
    assert found.code == "unused-parameters" and "at random" in found.problem


def test_a_criterion_with_parameters_of_its_own_is_not_vouched_for():
    scale = nn.Parameter(torch.ones(1))
    report = audit(net(), loader(64, 8), loss=lambda m, b: F.cross_entropy(scale * m(b[0]), b[1]))
    assert "parameters outside the model" in report.headline


def test_fsdp_runs_for_real_on_the_units_that_it_names():
    model = net(nn.Linear(8, 8))
    model[0].spare = nn.Linear(1, 1)  # FSDP does not mind, as long as no rank uses it.
    report = audit(model, loader(64, 8), strategy="fsdp", units=["1", model[3]], gpu="T4")
    assert report.units == ["1", "3"] and "FSDP's units: 2 × Linear (1 to 3)" in repr(report)
    assert report.headline == "No findings." and report.gradient_gap < 1e-5

    def reads_a_weight(model, batch):
        return F.cross_entropy(model(batch[0]) @ model[3].weight, batch[1])

    [found] = audit(model, loader(64, 8), loss=reads_a_weight, strategy="fsdp", units="3").findings
    assert found.code == "crash" and "DTensor" in found.problem


def test_a_buffer_that_each_rank_updates_from_its_own_samples():
    class Centered(nn.Module):
        def __init__(self, reduces):
            super().__init__()
            self.reduces, self.center = reduces, nn.Buffer(torch.zeros(8))

        def forward(self, x):
            output, mean = x - self.center, x.detach().mean(0)
            if self.reduces:
                dist.all_reduce(mean)
            self.center.lerp_(mean / dist.get_world_size(), 0.1)
            return output

    report = audit(net(Centered(reduces=False)), loader(64, 8))
    [found] = report.findings
    assert (found.code, found.layer) == ("ranks-diverge", "1") and report.gradient_gap < 1e-5
    assert audit(net(Centered(reduces=True)), loader(64, 8)).findings == []


def test_the_memory_of_a_step_that_draws_is_the_same_in_every_audit():
    class RandomWidth(nn.Linear):
        def forward(self, x):
            return super().forward(x).repeat(1, random.randrange(1, 10_000)).exp()[:, :8]

    first, second = (audit(net(RandomWidth(8, 8)), loader(64, 8)).memory for _ in range(2))
    assert first["fp32"].peak_allocated == second["fp32"].peak_allocated
