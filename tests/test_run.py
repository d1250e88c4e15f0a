"""run.py's arguments and decisions. test_run_install.py runs the real pip."""

import os
import re
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

import run
from helpers import versions

ROOT = Path(__file__).parents[1]


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Stand in for venv and pip, and list what they were asked to do."""
    venv = tmp_path / ".venv"
    places = {"ROOT": tmp_path, "VENV": venv, "PYTHON": venv / "python", "STAMP": venv / "stamp"}
    for name, place in places.items():
        monkeypatch.setattr(run, name, place)
    for name in ("requirements.txt", "constraints.txt", "pyproject.toml"):
        (tmp_path / name).write_text("one")
    seen = []

    def succeeds(*command):
        if command[1] == "-c":
            return run.PYTHON.exists()
        seen.append(command[3] if command[2] == "pip" else command[2])
        if seen[-1] == "venv":
            add_package("pip-1", "RECORD", "INSTALLER")
            run.PYTHON.touch()
        return not (seen[-1] == "install" and (tmp_path / "offline").exists())

    monkeypatch.setattr(run, "succeeds", succeeds)
    monkeypatch.setattr(run, "prefers_cpu_build", lambda: False)
    return seen


def add_package(name, *files):
    (folder := run.VENV / f"lib/python3/site-packages/{name}.dist-info").mkdir(
        parents=True, exist_ok=True
    )
    for file in files:
        (folder / file).touch()
    return folder


def test_a_second_run_installs_nothing_until_the_requirements_change(commands):
    run.set_up()
    run.set_up()
    assert commands == ["venv", "install"]
    (run.ROOT / "requirements.txt").write_text("two")
    run.set_up()
    assert commands[2:] == ["install"]


def test_an_unfinished_install_is_finished(commands):
    (run.ROOT / "offline").touch()
    with pytest.raises(SystemExit, match="again to finish"):
        run.set_up()
    half, whole = add_package("half-1", "RECORD"), add_package("whole-1", "RECORD", "INSTALLER")
    os.utime(older := add_package("theirs-1"), (0, 0))
    (run.ROOT / "offline").unlink()
    run.set_up()
    assert commands == ["venv", "install", "install"]
    assert whole.exists() and older.exists() and not half.exists()


def test_a_broken_environment_is_made_again_only_if_it_is_ours(commands):
    run.set_up()
    run.PYTHON.unlink()
    run.set_up()
    assert commands == ["venv", "install"] * 2
    run.PYTHON.unlink()
    (run.VENV / "batchlab-made").unlink()
    with pytest.raises(SystemExit, match="left as it is"):
        run.set_up()
    assert len(commands) == 4


INTEL_MAC = {"sys.platform": "darwin", "platform.machine": lambda: "x86_64"}
UNSUPPORTED = {
    "needs Python 3.11 to 3.14, and this is 3.8": {"sys.version_info": (3, 8, 10)},
    "and this is 3.16": {"sys.version_info": (3, 16, 0)},
    "32-bit Python": {"sys.maxsize": 2**31 - 1},
    "Windows on ARM.*wsl --install": {"sysconfig.get_platform": lambda: "win-arm64"},
    "no build for Intel Macs.*Colab": INTEL_MAC | {"platform.version": lambda: "RELEASE_X86_64"},
    "your Mac has Apple silicon": INTEL_MAC | {"platform.version": lambda: "RELEASE_ARM64_T8103"},
    "glibc 2.28 or later, and this Linux has 2.17": {
        "sys.platform": "linux",
        "platform.libc_ver": lambda: ("glibc", "2.17"),
    },
    "Alpine": {"sys.platform": "linux", "sysconfig.get_config_var": lambda _: "x86_64-linux-musl"},
}


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_a_machine_without_pytorch_is_told_so_before_any_install(words, commands, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        for name, value in UNSUPPORTED[words].items():
            patch.setattr(name, value)
        run.set_up()
    assert re.search(words, str(caught.value)) and commands == [] and not run.VENV.exists()


def test_further_arguments_are_passed_on():
    command = run.command_for(["test", "-n", "0"])
    assert command[2:6] == ["pytest", "--nbval", "-m", "not slow"] and command[-2:] == ["-n", "0"]
    assert run.command_for(["--port=9"])[-3:] == ["start", "batchlab", "--port=9"]
    assert run.command_for(["grade", "class"])[-3:] == ["helpers.cli", "grade", "class"]


def test_the_flag_for_the_build():
    assert run.split_off_build(["--torch=cpu", "test"]) == ("cpu", ["test"])
    assert run.split_off_build(["--torch", "cuda"]) == ("cuda", [])
    theirs = ["rehearse", "train.py", "--torchscript"]
    assert run.split_off_build(theirs) == (None, theirs)
    for wrong in (["--torch=gpu"], ["--torch"], ["test", "--torch=cpu"]):
        with pytest.raises(SystemExit, match="--torch=cpu"):
            run.split_off_build(wrong)


def versions_in(*files):
    """Map each package that these requirements files name to its bounds."""
    bounds = {}
    for file in files:
        for name, bound in re.findall(r"(?m)^([\w-]+)(.*)", (ROOT / file).read_text()):
            bounds[name] = ",".join(filter(None, [bounds.get(name), bound]))
    return bounds


def test_the_conda_environment_has_the_same_dependencies():
    conda_names = {"torch": "pytorch", "matplotlib": "matplotlib-base"}
    bounds = versions_in("requirements.txt", "constraints.txt")
    wanted = {conda_names.get(name, name) + bound for name, bound in bounds.items()}
    oldest, (major, minor) = versions.PYTHON
    wanted |= {"python>={}.{},<{}.{}".format(*oldest, major, minor + 1), "pip", "pip:", "-e ."}
    channels, dependencies = (ROOT / "environment.yml").read_text().split("dependencies:")
    assert re.findall("- (.*)", channels) == ["conda-forge", "nodefaults"]
    assert set(re.findall("- (.*)", dependencies)) == wanted


def test_every_file_names_the_same_tested_versions():
    oldest, newest = ("{}.{}".format(*version) for version in versions.PYTORCH)
    assert versions_in("requirements.txt")["torch"] == f">={oldest}"  # A plain install has no cap.
    caps = versions_in("constraints.txt")
    assert caps["torch"].startswith(f"<={newest}.")
    for name, pinned in versions_in("requirements-ci.txt").items():
        assert pinned.replace("==", "<=") == caps[name]


def test_every_file_names_the_same_pythons():
    """environment.yml is held to them above."""
    assert (run.OLDEST_PYTHON, run.NEWEST_PYTHON) == versions.PYTHON
    names = [f"3.{minor}" for minor in range(run.OLDEST_PYTHON[1], run.NEWEST_PYTHON[1] + 1)]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={names[0]}"  # As with PyTorch, pip has no cap.
    assert project["classifiers"] == [f"Programming Language :: Python :: {n}" for n in names]
    pages = "".join(p.read_text("utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    ranges = re.findall(r"Python\s+(3\.\d+\s+(?:to|or)\s+[\w.]*\w)", pages)
    assert set(ranges) == {f"{names[0]} to {names[-1]}"}


def test_installing_on_colab_replaces_nothing():
    """These versions are from googlecolab/backend-info."""
    colab = {"torch": "2.11.0", "torchvision": "0.26.0", "ipywidgets": "7.7.1", "pytest": "8.4.2"}
    colab |= {"ipython": "7.34.0", "ipykernel": "6.17.1", "jupyter_client": "7.4.9"}
    colab |= {"traitlets": "5.7.1", "psutil": "5.9.5", "numpy": "2.1.3", "matplotlib": "3.10.0"}
    bounds = versions_in("requirements.txt")
    assert [name for name in colab if colab[name] not in SpecifierSet(bounds[name])] == []
