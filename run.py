"""Install Batch Lab in `.venv`, and open it.

    python run.py [JupyterLab's options]      opens your own copy of the course, in batchlab/
    python run.py --update                    first gets the notebooks that have a newer version
    python run.py test [pytest's options]     runs the lessons, the solutions and the quick tests
    python run.py COMMAND ...                 status, doctor, grade, rehearse, fit or trace

On Linux, `--torch=cpu` or `--torch=cuda` chooses PyTorch's build. Write it first.
"""

# This file uses only the standard library, and syntax that an old Python can still read.

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON = (3, 14)  # The newest that has been tested.
LAST_WITH_PYTORCH = (3, 15)  # It is let through, and `batchlab doctor` says that it is untested.
OLDEST_GLIBC = (2, 28)
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# pip 23.0 rejects `typing_extensions` on that index, for its spelling (pypa/pip#12038).
PIP_THAT_WORKS = "pip>=24"
COMMANDS = "status", "doctor", "grade", "rehearse", "fit", "trace"
ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
STAMP = VENV / "batchlab-installed"  # Written last, so that an interrupted install is repeated.


def fingerprint() -> str:
    """Change when the dependencies do, or when the folder moves."""
    names = "requirements.txt", "constraints.txt", "pyproject.toml"
    files = [(ROOT / name).read_bytes() for name in names]
    return hashlib.sha256(b"".join(files) + os.fsencode(ROOT)).hexdigest()


def succeeds(*command: object) -> bool:
    try:
        return subprocess.call([str(part) for part in command], cwd=ROOT) == 0
    except OSError:
        return False


def pip_install(*arguments: object) -> bool:
    return succeeds(PYTHON, "-m", "pip", "install", "--constraint=constraints.txt", *arguments)


def why_unsupported() -> "str | None":
    """Say why PyTorch has no build for this Python on this machine, and what to do instead."""
    elsewhere = "Use Google Colab or another computer, or read the course's site."
    if not OLDEST_PYTHON <= sys.version_info[:2] <= LAST_WITH_PYTORCH:
        return (
            "Batch Lab needs Python {}.{} to {}.{}, and this is {}.{}. Install Python 3.13 from "
            "python.org, and run this file with it."
        ).format(*OLDEST_PYTHON + NEWEST_PYTHON + sys.version_info[:2])
    if sys.maxsize < 2**32:
        return "PyTorch has no build for a 32-bit Python. Install a 64-bit one from python.org."
    if sysconfig.get_platform() == "win-arm64":
        return (
            "PyPI has no build of PyTorch for Windows on ARM. Install Ubuntu with `wsl --install`, "
            "and run this file there. Or use Google Colab."
        )
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        if "ARM64" in platform.version():  # The kernel's own name. Rosetta hides it from `machine`.
            return (
                "This Python is for Intel Macs, for which PyTorch has no build, but your Mac has "
                "Apple silicon. Install Python from python.org, and run this file with it."
            )
        return f"PyTorch has no build for Intel Macs after version 2.2. {elsewhere}"
    if sys.platform == "linux" and "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
        return f"PyTorch has no build for a Linux with musl, such as Alpine. {elsewhere}"
    library, version = platform.libc_ver() if sys.platform == "linux" else ("", "")
    if library == "glibc" and tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC:
        return (
            "PyTorch needs glibc {}.{} or later, and this Linux has {}. Use a container with a "
            "newer Linux, Google Colab or another computer, or read the course's site."
        ).format(*OLDEST_GLIBC + (version,))
    if sys.platform not in ("linux", "darwin", "win32"):
        return f"PyTorch has no build for {platform.system()}. {elsewhere}"
    return None


def set_up(build: "str | None" = None) -> None:
    """Install what is missing. `build` is "cpu" or "cuda", or None to suit the machine."""
    if sys.platform != "linux":
        if build == "cuda":
            sys.exit("--torch=cuda is for Linux. See pytorch.org for this system's builds.")
        build = None  # PyPI has the CPU build for macOS and Windows.
    installed = PYTHON.exists() and STAMP.exists() and STAMP.read_text() == fingerprint()
    if installed and build in (None, installed_build()):
        return
    # A .venv that the user made may hold another Python, or a PyTorch from elsewhere.
    reason = None if installed_build() else why_unsupported()
    if reason:
        sys.exit(f"{reason} Nothing was installed.")
    prepare_environment()
    unfinished = VENV / "batchlab-unfinished"
    if unfinished.exists():
        discard_half_installed(since=unfinished.stat().st_mtime)
    print("Installing. The first time takes some minutes ...", flush=True)
    STAMP.unlink(missing_ok=True)
    unfinished.touch()
    if not (install_pytorch(build) and pip_install("--editable", ROOT)):
        sys.exit("The install failed; pip says why above. Run this command again to finish it.")
    unfinished.unlink()
    STAMP.write_text(fingerprint())
    if build not in (None, installed_build()):
        print(f"You asked for the {build} build, but pip installed the {installed_build()} build.")


def prepare_environment() -> None:
    """Make `.venv`, or use the one that is there. Only one that this file made is ever cleared."""
    made_here = VENV / "batchlab-made"
    if not succeeds(PYTHON, "-c", ""):
        if VENV.exists() and not made_here.exists() and (VENV.is_file() or any(VENV.iterdir())):
            sys.exit(
                f"{VENV} has no working Python. It may be yours, so it was left as it is. "
                "Rename or delete it, and run this command again."
            )
        print("Making .venv ...", flush=True)
        try:
            made = succeeds(sys.executable, "-m", "venv", "--clear", VENV)
        finally:
            if VENV.is_dir():
                made_here.touch()
        if not made:
            sys.exit("Could not make .venv. On Debian or Ubuntu, install python3-venv first.")
    elif not installed_files("pip-*.dist-info") and not succeeds(PYTHON, "-m", "ensurepip"):
        sys.exit(
            f"{VENV} has no pip, and pip could not be added. Nothing was deleted. On Debian or "
            "Ubuntu, install python3-venv. With uv, run `uv pip install pip`."
        )


def installed_files(pattern: str) -> "list[Path]":
    folders = "Lib/site-packages", "lib/python*/site-packages"
    return sorted({path for folder in folders for path in VENV.glob(f"{folder}/{pattern}")})


def discard_half_installed(since: float) -> None:
    """pip writes a package's RECORD last, but takes any `.dist-info` for a whole package."""
    for info in installed_files("*.dist-info"):
        whole = (info / "RECORD").exists() and (info / "INSTALLER").exists()
        if not whole and info.stat().st_mtime >= since:
            shutil.rmtree(info)


def installed_build() -> "str | None":
    """On Linux, the CPU build has a version such as 2.14.1+cpu, and PyPI's build is for CUDA."""
    for info in installed_files("torch-*.dist-info"):
        return "cpu" if "+cpu" in info.name else "cuda"
    return None


def install_pytorch(build: "str | None") -> bool:
    """Install a build that the course's own install would not pick. Return False if pip failed."""
    present = installed_build()
    if build is None and present is None and prefers_cpu_build():
        build = "cpu"
    if build is None or build == present:
        return True
    requirements = (ROOT / "requirements.txt").read_text().split()
    packages = [line for line in requirements if line.startswith("torch")]
    replace = ["--force-reinstall"] if present else []
    if build == "cuda":
        return pip_install(*replace, *packages)
    print(f"Taking PyTorch's CPU build from {CPU_INDEX} ...", flush=True)
    pip_install("--quiet", PIP_THAT_WORKS)
    if not pip_install(*replace, "--retries=1", "--index-url", CPU_INDEX, *packages):
        print(
            "Could not get PyTorch's CPU build. Going on with the CUDA build, which also works "
            "without a GPU, but needs about 6 GB of disk.",
            flush=True,
        )
    return True


def prefers_cpu_build() -> bool:
    return sys.platform == "linux" and not has_nvidia_driver() and not pip_has_own_sources()


def has_nvidia_driver() -> bool:
    """Under WSL the driver is Windows's, and only its nvidia-smi shows."""
    return Path("/proc/driver/nvidia").exists() or shutil.which("nvidia-smi") is not None


def pip_has_own_sources() -> bool:
    """Say whether pip's files or variables name an index or links. `pip config` reads both."""
    command = [str(PYTHON), "-m", "pip", "config", "list"]
    settings = subprocess.run(command, capture_output=True).stdout
    source = rb"(?m)^(global|install|:env:)\.(index-url|extra-index-url|find-links|no-index)='[^']"
    return re.search(source, settings) is not None


def split_off_build(arguments: "list[str]") -> "tuple[str | None, list[str]]":
    if arguments[:1] == ["--torch"]:
        arguments = ["=".join(arguments[:2]), *arguments[2:]]
    if not arguments or not arguments[0].startswith("--torch"):
        if set(arguments).isdisjoint(COMMANDS) and any(a.startswith("--torch") for a in arguments):
            sys.exit("Write --torch first, as in: python run.py --torch=cpu test")
        return None, arguments
    if arguments[0] not in ("--torch=cpu", "--torch=cuda"):
        sys.exit(f"Write --torch=cpu or --torch=cuda, and not {arguments[0]}.")
    return arguments[0].partition("=")[2], arguments[1:]


def command_for(arguments: "list[str]") -> "list[str]":
    if arguments[:1] == ["test"]:
        # Two files at a time. A notebook's cells must stay together, and in order.
        options = ["--nbval", "-m", "not slow", "-n", "2", "--dist", "loadfile"]
        return [str(PYTHON), "-m", "pytest", *options, *arguments[1:]]
    batchlab = [str(PYTHON), "-P", "-m", "helpers.cli"]  # -P: a learner may have a helpers.py.
    if arguments and arguments[0] in COMMANDS:
        return [*batchlab, *arguments]
    return [*batchlab, "start", "batchlab", *arguments]


def main() -> int:
    build, arguments = split_off_build(sys.argv[1:])
    if arguments in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    try:
        set_up(build)
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. Run this command again to finish the install.")
    os.environ["PATH"] = str(BIN) + os.pathsep + os.environ.get("PATH", "")
    os.environ["BATCHLAB_STARTED_BY"] = "python run.py"  # So that advice names this command.
    if not (arguments and arguments[0] in COMMANDS):  # Those take paths from where the user is.
        os.chdir(ROOT)
    if arguments[:1] == ["test"]:  # Idle OpenMP threads would spin on the other worker's core.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    command = command_for(arguments)
    if os.name != "nt":
        sys.stdout.flush()
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the program's to answer.
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
