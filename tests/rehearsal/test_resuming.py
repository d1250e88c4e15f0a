"""A script that would load its own save is started again on it."""

from pathlib import Path

import pytest

from helpers import rehearse
from tests.rehearsal.script import STEP, codes, edited, line_of, rehearse_edited, topics

pytestmark = pytest.mark.slow

LOAD = """first = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    first = saved["epochs"]
model = DDP(net, device_ids=[rank])
for epoch in range(first, 10):"""
RESUMES = {
    "model = DDP(net, device_ids=[rank])\n": "",
    "SGD(model.parameters(), 0.1)": "SGD(net.parameters(), 0.1, momentum=0.9)",
    "for epoch in range(10):": LOAD,
    "torch.save(model.state_dict(),": "torch.save(dict(model=net.state_dict(), epochs=epoch + 1, "
    "optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict()),",
}
RESUMED = "It was also resumed from its own `last.pt`."


def test_a_sound_resume():
    report = rehearse_edited(RESUMES, {STEP: f"{STEP}; net.head.bias.data.clamp_(0, 0.001)"})
    assert (report.findings, topics(report), report.remarks[-1]) == ([], [], RESUMED)


def test_a_sound_resume_from_shards():
    state = "dict(zip(('model', 'optimizer'), get_state_dict(net, optimizer)))"
    shards = {
        "model = DDP(net, device_ids=[rank])": "import torch.distributed.checkpoint as dcp\n"
        "from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict\n"
        "model = __import__('torch.distributed.fsdp').distributed.fsdp.fully_shard(net)",
        "SGD(model.parameters(), 0.1)": "Adam(model.parameters())",
        "; scheduler.step()": "",
        "for epoch in": f"if os.path.isdir('last'):\n"
        f"    dcp.load(s := {state}, checkpoint_id='last')\n"
        "    set_state_dict(net, optimizer, model_state_dict=s['model'], "
        "optim_state_dict=s['optimizer'])\nfor epoch in",
        'if rank == 0:\n        torch.save(model.state_dict(), "last.pt")': f"dcp.save({state}, "
        "checkpoint_id='last')",
    }
    report = rehearse_edited(shards, {"range(10)": "range(os.path.isdir('last'), 10)"})
    assert report.findings == [] and "also resumed" in report.remarks[-1], report


def test_a_schedule_that_is_worked_out_from_the_epoch_is_not_blamed_for_our_cut():
    rebuilt = "for _ in range(saved['epochs'] * len(loader)): scheduler.step()"
    edits = {'scheduler.load_state_dict(saved["scheduler"])': rebuilt}
    edits["CosineAnnealingLR(optimizer, 400)"] = "LambdaLR(optimizer, lambda step: 1 - step / 400)"
    report = rehearse_edited(RESUMES, edits)
    assert (report.findings, topics(report), report.remarks[-1]) == ([], [], RESUMED)


def test_ddps_keys_are_loaded_into_the_bare_model():
    report = rehearse_edited(RESUMES, {"model=net.": "model=model."})
    [found] = report.findings
    assert (found.code, found.line) == ("resume-fails", line_of("net.load_state_dict"))
    assert "loaded into the bare model" in found.fix and "Unexpected key" in report.traceback


def test_only_rank_0_loads():
    [found] = rehearse_edited(RESUMES, {"if os.path": "if rank == 0 and os.path"}).findings
    assert found.code == "resume-differs" and "Load it on every rank" in found.fix
    assert "the optimizer's state (empty), on rank 1" in found.problem
    assert "the scheduler's position (0 in place of 3), on rank 1" in found.problem
    assert "the weights" not in found.problem  # DDP has copied those.


def test_a_load_that_matches_no_key_and_leaves_the_schedule_out():
    faults = {
        "model=net.": "model=model.",
        'saved["model"])': 'saved["model"], strict=False)',
        'optimizer.load_state_dict(saved["optimizer"])': "",
        'scheduler.load_state_dict(saved["scheduler"])': "",
    }
    [found] = rehearse_edited(RESUMES, faults).findings
    assert "the weights, on every rank" in found.problem and "cause is unknown" in found.fix
    assert "the learning rate (0.1 in place of 0.0999861), on every rank" in found.problem


def test_a_script_that_saves_only_at_its_end():
    report = rehearse_edited(RESUMES, {"if rank == 0:": "if rank == 0 and epoch == 9:"})
    assert codes(report) == [] and "no step left to compare" in report.unchecked[0], report


def test_a_script_that_refuses_to_replace_its_save_is_not_resuming():
    report = rehearse_edited({"net = Net()": "assert not os.path.exists('last.pt'); net = Net()"})
    assert codes(report) == [] and "did not load what it had saved" in report.unchecked[0]


def test_an_epoch_that_is_trained_twice():
    [found] = rehearse_edited(RESUMES, {"epochs=epoch + 1": "epochs=epoch"}).findings
    assert (found.code, found.severity) == ("resume-differs", "warning")
    assert "from step 40" in found.problem and "the samples (" in found.problem


def test_an_epoch_that_is_too_long_to_run_leaves_the_place_unchecked(monkeypatch):
    monkeypatch.setattr("helpers.rehearsal.comparisons.runs._SECONDS_FOR_WHOLE_EPOCHS", 0)
    report = rehearse_edited(RESUMES, {"epochs=epoch + 1": "epochs=epoch"})
    assert (report.findings, topics(report)) == ([], ["The place at which it resumes"])


NOISE = {"x, y = x.cuda(), y.cuda()": "x = x + torch.randn_like(x)"}


def test_noise_that_is_not_saved_is_only_a_note():
    [found] = rehearse_edited(RESUMES, NOISE).findings
    assert (found.code, found.severity) == ("resume-differs", "note")
    seeded = {"model.train()": "model.train(); torch.manual_seed(epoch * world + rank)"}
    assert rehearse_edited(RESUMES, NOISE, seeded).findings == []


def test_state_that_only_the_gradient_shows():
    ramp = {
        "first = 0": "first = done = 0",
        "loss.backward()": "(loss * (done := done + 1)).backward()",
    }
    [found] = rehearse_edited(RESUMES, ramp).findings
    assert "the gradient, although the weights and the samples are the same" in found.problem


BY_FLAG = {
    'os.path.exists("last.pt")': "'--resume' in sys.argv",
    'torch.load("last.pt")': "torch.load(sys.argv[-1])",
    "import contextlib": "import sys, contextlib",
    '"last.pt")': 'f"epoch-{epoch}.pt")',
}


def test_a_script_that_resumes_by_a_flag():
    Path("train.py").write_text(edited(RESUMES, BY_FLAG))
    assert "--resume-with" in rehearse("train.py").unchecked[0]
    report = rehearse("train.py", resume_with="--resume {}", resume_devices=4)
    assert report.remarks[-1] == "It was also resumed on 4 devices from its own `epoch-0.pt`."
    [found] = report.findings
    assert found.severity == "note" and "changes from 16 to 32" in found.problem
    wrong = rehearse("train.py", resume_with="--restart {}")
    assert wrong.findings == [] and "did not load" in wrong.unchecked[0]


def test_batches_that_are_fetched_only_to_be_skipped():
    edits = {
        "first = 0": "first = done = 0",
        'saved["epochs"]': '0; done = saved["epochs"]',
        "x, y = x.cuda(), y.cuda()": "if i < done and not epoch: continue",
        STEP: f"{STEP}\n        if rank == 0 and i == 1: torch.save(dict(model=net.state_dict(), "
        "epochs=2, optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict()), 'last.pt')",
    }
    assert rehearse_edited(RESUMES, edits).findings == []
    [found] = rehearse_edited(RESUMES, edits, {"epochs=2": "epochs=1"}).findings
    assert "16 of a step's 16 were already used" in found.problem
