"""Set Batch Lab up in `.venv`, and open it.

    python run.py [JupyterLab's arguments]     opens lesson 00
    python run.py test [pytest's arguments]    runs `pytest --nbval`

This file uses only the standard library, and syntax that an old Python can still read.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

OLDEST_PYTHON = (3, 11)
ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
STAMP = VENV / "batchlab-installed"  # Written last, so that an interrupted install is repeated.


def fingerprint() -> str:
    """Change when the dependencies do, or when the folder moves."""
    files = [(ROOT / name).read_bytes() for name in ("requirements.txt", "pyproject.toml")]
    return hashlib.sha256(b"".join(files) + os.fsencode(ROOT)).hexdigest()


def succeeds(*command: object) -> bool:
    try:
        return subprocess.call([str(part) for part in command], cwd=ROOT) == 0
    except OSError:
        return False


def set_up() -> None:
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == fingerprint():
        return
    unfinished = VENV / "batchlab-unfinished"
    if not (PYTHON.exists() and succeeds(PYTHON, "-m", "pip", "--version")):
        print("Making .venv ...", flush=True)
        if not succeeds(sys.executable, "-m", "venv", "--clear", VENV):
            sys.exit("Could not make .venv. On Debian or Ubuntu, install python3-venv first.")
    elif unfinished.exists():
        discard_half_installed()
    print("Installing. The first time takes some minutes, and up to 6 GB of disk ...", flush=True)
    unfinished.touch()
    if not succeeds(PYTHON, "-m", "pip", "install", "--editable", ROOT):
        sys.exit("The install failed; pip says why above. Run this command again to finish it.")
    unfinished.unlink()
    STAMP.write_text(fingerprint())


def discard_half_installed() -> None:
    """pip writes a package's RECORD last, but takes any `.dist-info` for a whole package."""
    for info in VENV.glob("**/site-packages/*.dist-info"):
        if not (info / "RECORD").exists() or not (info / "INSTALLER").exists():
            shutil.rmtree(info)


def command_for(arguments: "list[str]") -> "list[str]":
    if arguments[:1] == ["test"]:
        return [str(PYTHON), "-m", "pytest", "--nbval", *arguments[1:]]
    lesson = "--LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb"
    return [str(PYTHON), "-m", "jupyterlab", "--ip=localhost", lesson, *arguments]


def main() -> int:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            "Batch Lab needs Python {}.{} or newer, and this is {}.{}. Install a newer one from "
            "python.org, and run this file with it.".format(*OLDEST_PYTHON + sys.version_info[:2])
        )
    try:
        set_up()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. Run this command again to finish the install.")
    os.environ["PATH"] = str(BIN) + os.pathsep + os.environ.get("PATH", "")
    os.chdir(ROOT)
    command = command_for(sys.argv[1:])
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the program's to answer.
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
