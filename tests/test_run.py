"""run.py, with a stand-in for pip: the real install is what .ci/run starts with."""

import re
import sys
from pathlib import Path

import pytest

import run

ROOT = Path(__file__).parents[1]


@pytest.fixture
def commands(tmp_path, monkeypatch):
    venv = tmp_path / ".venv"
    places = {"ROOT": tmp_path, "VENV": venv, "PYTHON": venv / "python", "STAMP": venv / "stamp"}
    for name, place in places.items():
        monkeypatch.setattr(run, name, place)
    for name in ("requirements.txt", "pyproject.toml"):
        (tmp_path / name).write_text("one")
    seen = []

    def succeeds(*command):
        seen.append(command[2] if command[2] == "venv" else command[3])
        venv.mkdir(exist_ok=True)
        run.PYTHON.touch()
        return not (seen[-1] == "install" and (tmp_path / "offline").exists())

    monkeypatch.setattr(run, "succeeds", succeeds)
    return seen


def test_a_second_run_installs_nothing_until_the_requirements_change(commands):
    run.set_up()
    run.set_up()
    assert commands == ["venv", "install"]
    (run.ROOT / "requirements.txt").write_text("two")
    run.set_up()
    assert commands[2:] == ["--version", "install"]


def test_an_unfinished_install_is_finished(commands):
    (run.ROOT / "offline").touch()
    with pytest.raises(SystemExit, match="again to finish"):
        run.set_up()
    half, whole = (run.VENV / f"lib/site-packages/{name}-1.dist-info" for name in ("half", "whole"))
    for file in (half / "RECORD", whole / "RECORD", whole / "INSTALLER"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (run.ROOT / "offline").unlink()
    run.set_up()
    assert commands == ["venv", "install", "--version", "install"]
    assert whole.exists() and not half.exists()


def test_an_old_python_is_told_so(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 8, 10))
    with pytest.raises(SystemExit, match="needs Python 3.11 or newer, and this is 3.8"):
        run.main()


def test_further_arguments_are_passed_on():
    assert run.command_for(["test", "-x"])[1:] == ["-m", "pytest", "--nbval", "-x"]
    lab = run.command_for(["--port=9"])
    assert lab[-1] == "--port=9" and "--ip=localhost" in lab and "token" not in " ".join(lab[1:])


def test_the_conda_environment_has_the_same_dependencies():
    conda_names = {"torch": "pytorch", "matplotlib": "matplotlib-base"}
    wanted = {
        re.sub(r"^[\w-]+", lambda name: conda_names.get(name[0], name[0]), line)
        for line in (ROOT / "requirements.txt").read_text().split()
    }
    channels, dependencies = (ROOT / "environment.yml").read_text().split("dependencies:")
    assert re.findall("- (.*)", channels) == ["conda-forge", "nodefaults"]
    assert set(re.findall("- (.*)", dependencies)) == wanted | {
        "python>=3.11",
        "pip",
        "pip:",
        "-e .",
    }
