"""The scripts in `scripts/`. Most have the fault of a public bug report, and a fixed twin."""

import math
from pathlib import Path

import pytest

from helpers import rehearse
from tests.rehearsal.script import codes, topics

pytestmark = pytest.mark.slow
DIFFERS = "differs-from-one-device"


def rehearse_script(name, *arguments, needs="torch", **options):
    pytest.importorskip(needs)
    return rehearse(Path(__file__).parent / "scripts" / f"{name}.py", *arguments, **options)


@pytest.mark.parametrize(
    ("fault", "gap", "says"),
    [
        ("mean-of-means", 0.11, "58 to 81 tokens"),
        ("local-count", 0.027, "An item in one batch counts up to 1.06 times"),
        ("divided-twice", 0.5, "is 1/2 of the gradient"),
    ],
)
def test_a_wrong_mean_over_tokens(fault, gap, says):
    report = rehearse_script("token_loop", fault)
    assert codes(report) == [DIFFERS] and says in report.findings[0].problem
    assert report.gradient_gap == pytest.approx(gap, rel=0.05)


def test_the_right_mean_over_tokens_and_their_count():
    import torch
    from torch.utils.data import DistributedSampler

    report = rehearse_script("token_loop", "fixed")
    assert report.findings == [] and report.gradient_gap < 1e-5
    lengths = torch.randint(3, 30, (256,), generator=torch.Generator().manual_seed(0))
    samplers = (DistributedSampler(lengths, 2, rank) for rank in (0, 1))
    batches = torch.stack([lengths[list(sampler)[: 6 * 8]] for sampler in samplers]).view(-1, 4) - 1
    assert report.tokens_per_step == round(batches.sum().item() / 6)
    assert report.padding == pytest.approx(1 - batches.sum() / (4 * batches.amax(1).sum()))


@pytest.mark.parametrize(
    ("name", "needs", "bug", "found", "says"),
    [
        ("trainer_drops_count", "transformers", "own-loss", [DIFFERS] * 2, "69 to 124 tokens"),
        ("trainer_own_loss", "transformers", "bug", [DIFFERS], "gradient is 4 times"),
        ("resume_mid_epoch", "accelerate", "bug", ["resume-differs"], "already used in this epoch"),
        ("stream_shared_twice", "accelerate", "bug", ["missed-samples"], "128 of the 256"),
        ("split_on_each_rank", "accelerate", "bug", ["validation-leak"], "40 of the 62"),
    ],
)
def test_a_fault_and_its_fixed_twin(name, needs, bug, found, says):
    report = rehearse_script(name, bug, needs=needs)
    assert codes(report) == found and says in report.findings[0].problem
    assert report.findings[0].severity == "warning"
    fixed = rehearse_script(name, "fixed", needs=needs)
    assert fixed.findings == [] and fixed.gradient_gap < 1e-4
    assert not any("accumulation changes" in remark for remark in fixed.remarks)


def test_resuming_on_more_devices():
    [found] = rehearse_script("resume_on_more_gpus", "bug", devices=1, resume_devices=2).findings
    assert found.severity == "warning" and "(0.05 in place of 0.075)" in found.problem
    [found] = rehearse_script("resume_on_more_gpus", "fixed", devices=1, resume_devices=2).findings
    assert found.severity == "note" and "changes from 8 to 16" in found.problem


def test_batches_that_are_left_over_are_named():
    report = rehearse_script("leftover_batches", "bug")
    assert "The end of an epoch" in topics(report) and "3 of 4 batches" in report.unchecked[-1]


def test_the_cut_does_not_change_lightnings_schedule():
    report = rehearse_script("lightning_schedule", "fixed", needs="lightning")
    real = [0.01 * (1 + math.cos(math.pi * step / 30)) / 2 for step in range(3)]
    assert [rate for [rate] in report.learning_rates] == pytest.approx(real)
    assert report.unchecked[-1].endswith("ends after 30 steps. An epoch has 10 steps.")


def test_a_look_at_the_shapes_is_no_normalization_batch():
    report = rehearse_script("shape_probe")
    assert (report.normalization_batch, report.findings) == (16, [])
    assert report.gradient_gap < 1e-4
