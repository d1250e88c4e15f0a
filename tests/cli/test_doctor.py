import json
import sys
from importlib import metadata
from types import SimpleNamespace

import psutil
import pytest

from helpers.cli import doctor


@pytest.mark.slow
def test_a_sound_installation(capsys, monkeypatch):
    monkeypatch.delitem(doctor.EXAMINATIONS, "kernel")  # This machine's user may have their own.
    monkeypatch.delitem(doctor.EXAMINATIONS, "memory")
    monkeypatch.delitem(doctor.EXAMINATIONS, "versions")  # A weekly run tries the newest PyTorch.
    assert doctor.examine() == 0
    assert capsys.readouterr().out.count("ok  ") == 4


def test_a_file_that_hides_the_package(tmp_path, monkeypatch):
    (tmp_path / "labs").mkdir()
    (tmp_path / "labs" / "helpers.py").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(doctor.Trouble, match="helpers.py hides"):
        doctor.the_package()


def test_a_folder_named_helpers_with_no_init_file(tmp_path, monkeypatch):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "plots.py").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(doctor.Trouble, match="imports only one of them"):
        doctor.the_package()


def test_a_kernel_from_another_environment(tmp_path, monkeypatch):
    (folder := tmp_path / "kernels" / "python3").mkdir(parents=True)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    (folder / "kernel.json").write_text(json.dumps({"argv": [doctor.sys.executable]}))
    assert "this environment's" in doctor.the_kernel()
    (folder / "kernel.json").write_text(json.dumps({"argv": [str(tmp_path / "bin" / "python")]}))
    with pytest.raises(doctor.Trouble, match="ipykernel install"):
        doctor.the_kernel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "examination", "words"),
    [
        ("torchvision", doctor.pytorch, "versions must match"),
        ("ipywidgets", doctor.the_widgets, "upgrade ipywidgets"),
        ("torch", doctor.a_launch, "two ranks could not"),
    ],
)
def test_a_broken_package(module, examination, words, tmp_path, monkeypatch):
    (tmp_path / f"{module}.py").write_text("raise RuntimeError('operator does not exist')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(doctor.Trouble, match=words) as caught:
        examination()
    assert "(RuntimeError: operator does not exist)" in str(caught.value)


def test_an_untested_pytorch(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 12, 0))
    monkeypatch.setattr(metadata, "version", lambda _: "2.11.0+cpu")
    assert "tested on these" in doctor.the_versions()
    monkeypatch.setattr(metadata, "version", lambda _: "2.100.0a0+git1234")
    with pytest.raises(doctor.Trouble, match=r"^PyTorch 2.100: untested.*PyTorch 2.11 to 2.16"):
        doctor.the_versions()


def test_too_little_memory(capsys, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**29))
    monkeypatch.setattr(doctor, "EXAMINATIONS", {"memory": doctor.the_memory})
    assert doctor.examine() == 1
    assert "TROUBLE  memory: only 0.5 GiB" in capsys.readouterr().out
