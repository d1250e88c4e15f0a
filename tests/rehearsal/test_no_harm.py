"""A rehearsal changes no file, leaves no process, and contacts nobody."""

import ctypes
import io
import ntpath
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import rehearse
from helpers.guards import kernel, overlay
from tests.rehearsal.script import codes, contents

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_landlock(request, monkeypatch):
    """As on Windows. The kernel would hide a hole in the other guards."""
    if "kernel" not in request.node.name:
        monkeypatch.setattr(kernel, "has_landlock", lambda: False)


def make_earlier_run(folder):
    (folder / "out/step-100").mkdir(parents=True)
    torch.save(torch.zeros(2), folder / "out/step-100/model.pt")
    for name in ("last.pt", "best.pt", "log.txt", "weights.safetensors", "data.npy"):
        (folder / "out" / name).write_text(f"the real {name}\n")
    if os.name != "nt":
        (folder / "latest").symlink_to("out/step-100")


def use_files(root):
    """Save, rotate and load as training scripts do, and print all that can be seen of it."""
    os.chdir(root)
    out, one = Path("out"), torch.ones(2)

    def show():
        walked = [(top, sorted(folders), sorted(files)) for top, folders, files in os.walk(".")]
        print(sorted(walked), sorted(map(str, out.rglob("*.pt"))))
        print(sorted(map(str, [*out.glob("*.pt"), *out.iterdir()])))
        print(sorted(entry.path for entry in os.scandir("out")))

    torch.save(one, out / "last.pt")
    print(torch.load("out/last.pt"), torch.load("out/last.pt", mmap=True))
    shutil.copyfile("out/last.pt", "out/best.pt")
    with open("out/log.txt", "a") as log:
        log.write("one more line\n")
    with open("out/log.txt", "r+") as log:
        log.write("THE")
    print((out / "log.txt").read_text().split(), os.path.getsize("out/log.txt"))
    np.savetxt("out/losses.txt", one)
    print(np.loadtxt("out/losses.txt"))
    torch.save(one, "out/e1.pt")
    torch.from_file("out/weights.safetensors", shared=True, size=2, dtype=torch.uint8).fill_(65)
    torch.UntypedStorage.from_file("out/weights.safetensors", True, 1).fill_(66)
    print((out / "weights.safetensors").read_text().split())
    np.save("out/data.npy", np.arange(3))
    print(np.load("out/data.npy", mmap_mode="r+"))
    if os.name != "nt":
        torch.save(2 * one, "latest/model.pt")
        print(torch.load("out/step-100/model.pt"))
        os.remove("latest")
        os.symlink("weights.safetensors", "out/link")
        (out / "link").write_text("through a link")
        print((out / "weights.safetensors").read_text(), os.readlink("out/link"))
    os.makedirs("out/new/tmp-3")
    torch.save(-one, "out/new/tmp-3/model.pt")
    os.replace("out/new/tmp-3", "out/step-3")
    print(torch.load("out/step-3/model.pt"))
    os.rename("out/step-100", "out/old")
    show()
    shutil.copytree("out/old", "out/step-100")
    shutil.rmtree("out/old")
    (out / "best.pt").unlink()
    with tempfile.NamedTemporaryFile(dir=out, delete=False) as part:
        part.write(b"whole")
    Path(part.name).rename(out / "data.npy")
    with tempfile.NamedTemporaryFile(dir=out), tempfile.TemporaryDirectory(dir=out):
        pass
    with tarfile.open("out/all.tar", "w") as archive:
        archive.add("out/step-3")
    sqlite3.connect("out/runs.db").execute("create table runs (loss)").connection.close()
    os.chdir("out/new")
    Path("../log.txt").write_text(str(Path.cwd().relative_to(root)))
    os.chdir(root)
    print((out / "log.txt").read_text())
    show()
    for mistake in (
        "os.mkdir('out')",
        "open('nowhere/a', 'w')",
        "os.rmdir('out')",
        "os.remove('x')",
    ):
        with pytest.raises(OSError) as caught:
            eval(mistake)
        print(caught.type.__name__)
    shutil.rmtree(out)
    out.mkdir()
    show()


def test_the_script_sees_its_own_changes_and_the_user_sees_none(tmp_path, capsys):
    for name in ("plain", "rehearsed"):
        make_earlier_run(tmp_path / name)
    before = contents(tmp_path / "rehearsed")
    report = rehearse(use_files, tmp_path / "rehearsed", devices=1)
    assert report.findings == [], report.traceback
    assert contents(tmp_path / "rehearsed") == before
    use_files(tmp_path / "plain")
    shown = [
        line for line in report.output.splitlines() if "Warning" not in line and line[:1] != " "
    ]
    assert shown == capsys.readouterr().out.splitlines()


def save_from_native_code():
    import safetensors.torch
    import tokenizers
    import torchvision

    safetensors.torch.save_file({"w": torch.ones(1)}, "out/weights.safetensors")
    assert safetensors.torch.load_file("out/weights.safetensors", device="cuda:0") == {"w": 1}
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("out/log.txt")
    tokenizers.Tokenizer.from_file("out/log.txt")
    torchvision.io.write_png(torch.zeros(1, 2, 2, dtype=torch.uint8), "out/best.pt")


def test_libraries_that_write_from_native_code(tmp_path):
    for library in ("safetensors", "tokenizers", "torchvision"):
        pytest.importorskip(library)
    make_earlier_run(tmp_path)
    before = contents(tmp_path)
    report = rehearse(save_from_native_code)
    assert codes(report) == ["checkpoint-race"], report.traceback
    assert "`weights.safetensors` and 2 more" in report.findings[0].message
    assert contents(tmp_path) == before


def write_past_python():
    libc = ctypes.cdll.msvcrt if os.name == "nt" else ctypes.CDLL(None)
    libc.fopen(b"out/last.pt", b"w")
    libc.remove(b"out/best.pt")


@pytest.mark.skipif(not kernel.has_landlock(), reason="needs Linux 6.2 with Landlock")
def test_the_kernel_refuses_a_native_write_that_we_do_not_know(tmp_path):
    make_earlier_run(tmp_path)
    before = contents(tmp_path)
    assert rehearse(write_past_python, devices=1).findings == []
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform == "darwin", reason="its sandbox refuses the write")
def test_a_native_write_that_nothing_can_stop_is_an_error(tmp_path):
    make_earlier_run(tmp_path)
    [found] = rehearse(write_past_python, devices=1).findings
    assert (found.code, found.severity) == ("files-changed", "error")
    assert "last.pt" in found.message and "best.pt" in found.message


def save_inside_a_cache(weights):
    torch.hub.load_state_dict_from_url(weights)
    for name in ("last.pt", "new.pt", "hub/checkpoints/old.pt", "hub/checkpoints/mine.pt"):
        torch.save(torch.ones(1), f"out/{name}")
    shutil.rmtree("out/step-100")


def test_a_cache_above_the_checkpoints_gains_only_the_download(tmp_path, monkeypatch):
    make_earlier_run(tmp_path)
    os.makedirs(downloads := tmp_path / "out/hub/checkpoints")
    for file in (downloads / "old.pt", tmp_path / "resnet.pt"):
        torch.save({}, file)
    for variable in ("TORCH_HOME", "HF_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "out"))
    before = contents(tmp_path)
    report = rehearse(save_inside_a_cache, (tmp_path / "resnet.pt").as_uri(), devices=1)
    assert report.findings == [], report.traceback
    after = contents(tmp_path)
    assert after.pop(downloads / "resnet.pt")[0] == before[tmp_path / "resnet.pt"][0]
    assert after == before


def test_windows_paths_are_matched_with_either_slash(monkeypatch):
    monkeypatch.setattr(overlay, "os", SimpleNamespace(path=ntpath))
    assert overlay.names_in("C:\\job\\checkpoints/Last.pt")[-2:] == ["checkpoints", "last.pt"]


def test_a_write_that_cannot_be_redirected_is_refused_and_explained(tmp_path):
    make_earlier_run(tmp_path)
    before = contents(tmp_path)
    report = rehearse(io.FileIO, "out/last.pt", "w", devices=1)
    assert "It is no fault in your code" in report.findings[0].message
    assert contents(tmp_path) == before


SKIPPED = [
    "cd out && rm last.pt",
    "ls out/last.pt | xargs rm",
    "nohup rm out/last.pt",
    "echo gone > out/log.txt",
    "echo $(rm out/last.pt)",
    "git diff --output=out/log.txt",
    "git describe --dirt",
    "git describe '--dirty'",
    "date +%F --set=nonsense",
    "./ls",
    f"{sys.executable} -I remove.py",
]


def use_the_shell():
    assert os.system("mkdir -p out/a/b") == 0 and os.path.isdir("out/a/b")
    assert not any(map(os.system, SKIPPED))
    subprocess.run(["cp", "out/log.txt", "out/best.pt"], check=True)
    with pytest.raises(PermissionError):
        os.execv("/bin/rm", ["rm", "out/last.pt"])
    with pytest.raises(PermissionError):
        os.unlink("last.pt", dir_fd=os.open("out", os.O_RDONLY))
    assert subprocess.getoutput("echo harmless 2>/dev/null | cut -c1-4") == "harm"
    subprocess.run([sys.executable, "remove.py"], env={}, check=True)  # It is guarded itself.
    assert not os.path.exists("out/last.pt")


@pytest.mark.skipif(os.name == "nt", reason="uses a POSIX shell")
def test_only_guarded_or_read_only_commands_are_run(tmp_path):
    make_earlier_run(tmp_path)
    Path("remove.py").write_text("import os; os.remove('out/last.pt')")
    Path("ls").write_text("#!/bin/sh\nrm out/last.pt")
    Path("ls").chmod(0o755)
    before = contents(tmp_path)
    report = rehearse(use_the_shell, devices=1)
    assert report.findings == [], report.traceback
    listed = [entry.split("`")[1] for entry in report.unchecked if entry.startswith("Shell")]
    assert listed == [*SKIPPED, "cp out/log.txt out/best.pt", "rm out/last.pt"]
    assert contents(tmp_path) == before


def upload(endpoint):
    import huggingface_hub

    api = huggingface_hub.HfApi(endpoint=endpoint, token="none")
    api.upload_folder(folder_path=".", repo_id=api.create_repo("me/model").repo_id)


def test_no_address_that_the_script_names_is_dialled(tmp_path):
    """The address is a socket of this test, which would show any connection."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        script = f"""
            import os, torch.distributed as dist
            from helpers import greeting  # The script's own module of that name.
            rank = int(os.environ["RANK"])
            os.environ.update(MASTER_PORT="{port}", GLOO_SOCKET_IFNAME="no-such-interface")
            dist.init_process_group("nccl", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            dist.destroy_process_group()
            store = dist.TCPStore("127.0.0.1", {port}, 2, rank == 0)
            store.set(str(rank), greeting)
            dist.init_process_group("nccl")
            dist.barrier()
            print(store.get("1").decode())
        """
        Path("train.py").write_text(textwrap.dedent(script))
        Path("helpers.py").write_text("greeting = 'hello'")
        report = rehearse("train.py")
        assert report.findings == [] and report.output.endswith("hello\n"), report.traceback
        if find_spec("huggingface_hub"):
            assert (
                rehearse(upload, f"http://127.0.0.1:{port}", devices=1, timeout=120).findings == []
            )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert sorted(os.listdir()) == ["helpers.py", "train.py"]
