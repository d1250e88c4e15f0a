"""Starting a script in the way that it expects, and ending it whatever it does."""

import glob
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from helpers import rehearse, views
from helpers.cli import main
from tests.rehearsal.script import MOVE, codes, edited, rehearse_edited, sizes

slow = pytest.mark.slow

TRAIN = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

def train(model, sampler=None):
    optimizer = torch.optim.SGD(model.parameters())
    for x in DataLoader(torch.arange(4096.0).view(-1, 4).sin(), 16, sampler=sampler):
        model(x.cuda()).cos().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def run(rank, world_size):
    assert "RANK" not in os.environ
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=world_size)
    train(nn.parallel.DistributedDataParallel(net.to(rank)), DistributedSampler(range(1024)))

net, gpus = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), torch.cuda.device_count()
if __name__ == "__main__":
    """
# Name -> (the script's last line, its sizes, its findings)
STARTS = {
    "mp.spawn": ("mp.spawn(run, (gpus,), gpus)", (16, 32, 16), []),
    "mp.Process": (
        "ranks = [mp.Process(target=run, args=(rank, gpus)) for rank in range(gpus)]\n"
        "    [rank.start() for rank in ranks]; [rank.join() for rank in ranks]",
        (16, 32, 16),
        [],
    ),
    "DataParallel": ("train(nn.DataParallel(net).cuda())", (8, 16, 8), []),
    "one device": ("train(net.cuda())", (16, 16, 16), ["idle-devices"]),
    "two machines": ("mp.spawn(run, (2 * gpus,), 1)", (None, None, None), ["hang"]),
}


def processes_in(folder):
    def is_there(process):
        return process.info["cwd"] == str(folder) and process.pid != os.getpid()

    deadline = time.monotonic() + 30  # A process that has been killed takes a moment to go.
    while (
        left := [*filter(is_there, psutil.process_iter(["cwd"]))]
    ) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


@slow
@pytest.mark.parametrize(("last_line", "batches", "found"), STARTS.values(), ids=STARTS)
def test_a_script_that_does_not_expect_torchrun(last_line, batches, found, tmp_path):
    Path("train.py").write_text(TRAIN + last_line)
    report = rehearse("train.py")
    assert (sizes(report), codes(report)) == (batches, found), f"{report}\n{report.traceback}"
    assert processes_in(tmp_path) == []


WHAT_A_SPAWNED_RANK_SEES = """
def check(rank, world_size, queue):
    assert torch.initial_seed() != 7 and torch.get_default_dtype() == torch.float32
    assert __name__ == "__mp_main__" and "only_in_main" not in globals()
    assert (os.environ["SET_IN_MAIN"], os.path.basename(os.getcwd())) == ("1", "data")
    assert queue.get() == "sent"
    open("result.txt" + str(rank), "w").close()
    run(rank, world_size)

if __name__ == "__main__":
    only_in_main = torch.manual_seed(7), torch.set_default_dtype(torch.float64), os.chdir("data")
    os.environ["SET_IN_MAIN"], queue = "1", mp.get_context("spawn").Queue()
    [queue.put("sent") for _ in range(gpus)]
    mp.spawn(check, (gpus, queue), gpus)
"""


@slow
def test_a_spawned_rank_inherits_only_what_a_new_python_would_and_is_guarded():
    os.mkdir("data")
    Path("train.py").write_text(f"{TRAIN}pass{WHAT_A_SPAWNED_RANK_SEES}")
    report = rehearse("train.py")
    assert codes(report) == [] and report.gradient_gap < 1e-4, f"{report}\n{report.traceback}"
    assert os.listdir("data") == []


OTHER_LAUNCHERS = """
parser = __import__("argparse").ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
assert parser.parse_args().local_rank == rank
assert "SLURM_LOCALID" not in os.environ and not os.getenv("SLURM_JOB_ID")
assert int(os.getenv("SLURM_LOCALID")) == rank
assert os.popen("scontrol show hostnames " + os.environ["SLURM_NODELIST"]).read().split()"""


@slow
def test_a_script_that_joins_through_a_device_mesh_and_expects_other_launchers():
    mesh = "dist.init_device_mesh('cuda', (int(os.environ['WORLD_SIZE']),))"
    edits = {'dist.init_process_group("nccl")': mesh, "\ndata = ": f"{OTHER_LAUNCHERS}\ndata = "}
    Path("train.py").write_text(edited(edits))
    report = rehearse("train.py")
    assert (sizes(report), codes(report)) == ((8, 16, 8), []), report
    assert "as from torch.distributed.launch" in report.remarks[0] and "srun" in report.remarks[1]


@slow
def test_a_module_of_a_package(capsys):
    os.mkdir("project")
    Path("project/settings.py").write_text("BATCH = 12")
    edits = {
        "import torch\n": "import torch\nfrom .settings import BATCH\n",
        "data, 8": "data, BATCH",
    }
    Path("project/train.py").write_text(edited(edits))
    assert "rehearse it with -m" in rehearse("project/train.py", devices=1).findings[0].fix
    assert main(["rehearse", "-m", "project.train"]) == 0
    assert "global batch 12 24" in " ".join(capsys.readouterr().out.split())


@pytest.fixture
def is_waiting(monkeypatch):
    """Write a script that makes two steps, and then waits. Return a way to ask whether it does."""
    wait = "if i == 2: open(os.environ['TMPDIR'] + '/waiting', 'w'); __import__('time').sleep(600)"
    detached = "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True)"
    edits = {MOVE: wait, "data = Data(640)": f"data = Data(640); {detached}"}
    # These tests have one rank, which must do without HashStore, as on Windows.
    edits["dist.init_process"] = "vars(dist).pop('HashStore', None); dist.init_process"
    Path("train.py").write_text(edited(edits))
    with tempfile.TemporaryDirectory() as folder:  # The scratch folder will be in it.
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield lambda: bool(glob.glob("*/t/waiting", root_dir=folder))


def start_command(is_waiting, *arguments):
    command = subprocess.Popen(
        [sys.executable, "-m", "helpers.cli", "rehearse", *arguments, "train.py"],
        stdout=subprocess.PIPE,
        text=True,
    )
    while not is_waiting() and command.poll() is None:
        time.sleep(0.1)
    return command


@slow
@pytest.mark.skipif(os.name == "nt", reason="sends signals")
def test_an_interrupt_gives_a_report_of_what_was_seen(tmp_path, is_waiting):
    command = start_command(is_waiting, "--devices", "1", "--json", "report.json")
    command.send_signal(signal.SIGTERM)
    assert "Not checked: everything after step 2; the gradient" in command.communicate()[0]
    report = json.loads(Path("report.json").read_text())
    assert (command.returncode, report["per_device_batch"], report["findings"]) == (3, 8, [])
    assert processes_in(tmp_path) == []


@slow
def test_an_interrupt_keeps_the_steps_that_the_progress_bar_had_not_shown(monkeypatch, is_waiting):
    def interrupt_late(bar, text):
        while not is_waiting():
            time.sleep(0.1)
        raise KeyboardInterrupt

    monkeypatch.setattr("helpers.workers.bars.Bar.show", interrupt_late)
    report = rehearse("train.py", devices=1)
    assert (report.steps, report.per_device_batch, report.complete) == (2, 8, False)


@slow
@pytest.mark.skipif(os.name == "nt", reason="sends signals")
def test_no_process_outlives_a_killed_command(tmp_path, is_waiting):
    command = start_command(is_waiting, "--devices", "1")
    command.kill()
    command.communicate()
    assert processes_in(tmp_path) == []
    assert is_waiting()  # Its scratch folder is left, until the next rehearsal.
    rehearse(print, devices=1)
    assert not is_waiting()


@slow
@pytest.mark.parametrize(
    ("file", "start"),
    [("helpers.py", ""), ("helpers/__init__.py", "")]
    + [("helpers/memory.py", start) for start in ("", "spawn")],
)
def test_a_script_gets_its_own_helpers_from_a_folder_that_it_adds(file, start, monkeypatch):
    monkeypatch.setenv("BATCHLAB_START_METHOD", start)
    for folder in ("scripts", os.path.dirname(file) or "."):
        os.makedirs(folder, exist_ok=True)
    Path(file).write_text("BATCH = 12")
    name = "helpers.memory" if "memory" in file else "helpers"
    load = f"import sys; sys.path.append(sys.path[0] + '/..')\nfrom {name} import BATCH\n"
    Path("scripts/train.py").write_text(load + edited({"data, 8": "data, BATCH"}))
    report = rehearse("scripts/train.py", devices=1, steps=1)
    assert (report.per_device_batch, report.findings) == (12, []), report


@slow
def test_libraries_that_are_imported_ahead_do_not_change_what_a_script_sees():
    Path("settings.py").write_text("import os; os.environ['MPLBACKEND'] = 'svg'")
    Path("tqdm.py").write_text("MINE = True")  # torchvision imports the installed one.
    start = "import torchvision, tqdm, settings, matplotlib\n"
    start += "assert matplotlib.get_backend() == 'svg' and tqdm.MINE\n"
    unseeded = {"torch.manual_seed(rank)": "", MOVE: "x += torch.randn(8, 4) * np.random.rand(4)"}
    Path("train.py").write_text(start + edited(unseeded))
    assert rehearse("train.py").findings == []  # So each fork has its own random numbers, too.


@slow
def test_ranks_that_join_while_others_are_still_being_forked():
    Path("train.py").write_text(edited())
    report = rehearse("train.py", devices=8, steps=2)
    assert (report.global_batch, report.findings) == (64, []) and report.gradient_gap < 1e-4


def test_more_ranks_than_the_memory_holds_are_refused(monkeypatch):
    monkeypatch.setattr("helpers.rehearsal.rehearsing.free_memory", lambda: 2**30)
    with pytest.raises(ValueError, match=r"64 ranks need at least .* 1.0 GiB is free"):
        rehearse(print, devices=64)


@slow
def test_the_time_limit_ends_a_function(tmp_path):
    report = rehearse(time.sleep, 600, timeout=0.5)
    assert not report.complete and "the time limit" in report.unchecked[0]
    assert "Not checked: the training" in repr(report).splitlines()[1]
    assert "nothing to draw" in views.rehearsal(report).axes[0].texts[0].get_text()


@slow
def test_a_rank_that_dies_is_a_crash():
    report = rehearse_edited({MOVE: "if rank and i: os.kill(os.getpid(), 9)"})
    assert codes(report) == ["crash"] and report.findings[0].message.startswith("Rank 1 "), report


@slow
def test_a_script_that_refuses_its_arguments(capsys):
    Path("train.py").write_text("import argparse; argparse.ArgumentParser().parse_args()")
    assert main(["rehearse", "--devices", "1", "train.py", "--steps", "3"]) == 1
    assert "unrecognized arguments: --steps 3" in capsys.readouterr().out


@slow
def test_the_report_is_the_same_each_time_and_the_figure_shows_it(tmp_path):
    faults = {
        "sampler=sampler": "",
        "entropy(model(x)": "entropy(net(x)",
        MOVE: "x += torch.randn(8, 4)",
    }
    report = rehearse_edited(faults)
    assert repr(report) == repr(rehearse_edited(faults)) and str(tmp_path) not in repr(report)
    assert report.samples == [list(range(24))] * 2
    alt = views.rehearsal(report).alt
    assert "The same on all ranks: learning rate, samples. Different: weights, random draws." in alt


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script 'missing.py'"),
        (["-m", "project.train"], "there is no module 'project.train'"),
        (["run.sh"], "not a Python script"),
        (["--devices", "0", "train.py"], "devices must be a whole number"),
        (["--timeout", "-1", "train.py"], "timeout must be a positive number"),
        (["--json", "train.py", "run.sh"], "would replace train.py"),
        (["--json", "nowhere/report.json", "train.py"], "does not exist"),
    ],
)
def test_bad_arguments_are_named_before_anything_starts(arguments, message, capsys):
    for name in ("train.py", "run.sh"):
        Path(name).write_text("print()")
    assert main(["rehearse", *arguments]) == 2
    assert message in capsys.readouterr().err and Path("train.py").read_text() == "print()"


def test_the_result_of_a_call_is_not_a_target():
    with pytest.raises(TypeError, match=r"rehearse\(train, x\)"):
        rehearse(None)
