"""`guarded`, and `predict` under it: nothing changes, and the notebook then writes as before."""

import builtins
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from helpers import memory
from helpers.guards import commands, real_files
from helpers.guards.guarding import guarded
from helpers.guards.overlay import Overlay

BATCH = torch.ones(4, 2), torch.zeros(4, dtype=torch.long)


@pytest.fixture(autouse=True)
def real():
    (file := Path("ck.pt")).write_text("real")
    return file


def save_through_open(model):
    with open("ck.pt", "wb") as file:
        torch.save(model.state_dict(), file)


def save_and_rename(model):
    torch.save(model.state_dict(), "ck.tmp")
    os.replace("ck.tmp", "ck.pt")


def save_safetensors(model):
    pytest.importorskip("safetensors.torch").save_file({"w": torch.ones(1)}, "ck.pt")


def delete(model):
    Path("ck.pt").touch()
    remove("ck.pt")  # Imported before the guards were.


@pytest.mark.parametrize("save", [save_through_open, save_and_rename, save_safetensors, delete])
def test_a_predicted_loop_changes_no_file(save, real):
    def loop(model, batches):
        optimizer = torch.optim.SGD(model.parameters())
        for x, _ in batches:
            model(x.cuda()).sum().backward()
            optimizer.step()
            save(model)

    memory.predict(nn.Linear(2, 2), BATCH, loop=loop)
    assert real.read_text() == "real" and os.listdir() == ["ck.pt"]


def test_a_sweep_guards_the_loss_and_the_batch_and_lists_what_it_skipped(real):
    def loss(model, batch):
        os.system("rm ck.pt")
        return model(batch).sum()

    sweep = memory.Sweep(
        nn.Linear(2, 2), lambda n: real.write_text("") + torch.ones(n, 2), loss=loss
    )
    assert "`rm ck.pt` was skipped" in repr(sweep(3)) and real.read_text() == "real"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_notebook_writes_normally_afterwards(error, real):
    stock, folder = (builtins.open, os.stat, shutil.rmtree, subprocess.Popen.__init__), os.getcwd()
    with pytest.raises(error), guarded() as guard:
        real.write_text("pretended")
        os.mkdir("new")
        os.chdir("new")
        raise error
    assert (builtins.open, os.stat, shutil.rmtree, subprocess.Popen.__init__) == stock
    assert os.getcwd() == folder and real.read_text() == "real" and not guard.scratch.exists()
    torch.save(1, real)
    assert torch.load(real) == 1


def test_a_function_that_was_kept_in_one_block_is_guarded_in_the_next(real):
    with guarded():
        kept = open
    with guarded():
        kept(real, "w").close()
    assert real.read_text() == "real"
    kept(real, "w").close()
    assert real.read_text() == ""


def test_a_save_in_the_background_stays_guarded_and_other_threads_do_not_become_so(real):
    go, ended = threading.Event(), threading.Event()
    mine = threading.Thread(target=lambda: go.wait() and Path("mine").touch())
    mine.start()
    with ThreadPoolExecutor(1) as pool:
        with guarded() as guard:
            saver = threading.Thread(target=lambda: ended.wait() and real.write_text("late"))
            saver.start()
            pool.submit(lambda: ended.wait() and real.write_text("late"))
            go.set()
            mine.join()
        ended.set()
        saver.join()
        pool.submit(Path("later").touch).result()
    assert real.read_text() == "real" and sorted(os.listdir()) == ["ck.pt", "later", "mine"]
    assert not guard.scratch.exists()


def collate_and_log(samples):
    Path("ck.pt").write_text("a log")
    return len(samples)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn"] + ["fork"] * (sys.platform == "linux"))
def test_a_loaders_workers_are_guarded(method, real):
    options = {"num_workers": 1, "multiprocessing_context": method}
    with guarded():
        assert list(DataLoader([1, 2], 2, collate_fn=collate_and_log, **options)) == [2]
        assert real.read_text() == "a log"
    assert real.read_text() == "real"


def read_the_file(_):
    return Path("ck.pt").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_workers_that_outlive_the_block_go_on_reading():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader([1], collate_fn=read_the_file, **options)
    with guarded():
        assert list(loader) == ["real"]
    assert list(loader) == ["real"]


@pytest.mark.parametrize(
    "command",
    [
        "nvidia-smi -i 0 --query-gpu=memory.used,name --format=csv,noheader",
        "git config --get user.name",
        "git describe --always --tags",
        "git log -1 --format=%H",
        "git rev-parse --abbrev-ref HEAD",
        "date +%F",
    ],
)
def test_commands_that_only_read(command):
    assert commands._may_run(command.split())


@pytest.mark.parametrize(
    "command",
    [
        "nvidia-smi -i 0 -pl 100",
        "git config user.name x",
        "git config --unset user.name",
        "git log --outp=x",
        "git describe --broken",
        "date +%F -s now",
    ],
)
def test_commands_that_may_not(command):
    assert not commands._may_run(command.split())


def test_only_the_scratch_folder_of_a_dead_process_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dead, mine = tmp_path / "bl999999999-abcdefgh", tmp_path / "bl999999999-my_notes"
    alive = real_files.make_scratch()
    for folder in (dead, mine):
        folder.mkdir()
    for folder in (dead, alive):
        Overlay(folder)
    real_files.remove_abandoned_folders()
    assert alive.exists() and mine.exists() and not dead.exists()
