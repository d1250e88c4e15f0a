"""`batchlab start`: make or complete the learner's copy of the course, and open it."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from helpers.labbook.carrying_over import carry_over
from helpers.labbook.working_copy import FIRST_LESSON, WorkingCopy, copy_around

HELP = "copy the course to a folder and open it"
_OWN_FLAGS = "--no-open", "--no-solutions", "--update", "--help"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Files that are there already are kept. Further options go to JupyterLab."
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=Path,
        nargs="?",
        help="default: the copy that you are in, or else batchlab/",
    )
    parser.add_argument("--no-open", action="store_true", help="only copy")
    parser.add_argument(
        "--update",
        action="store_true",
        help="get the newer versions; a file that you changed is kept as 'NAME (yours)'",
    )
    parser.add_argument(
        "--no-solutions", action="store_true", help="leave out the solutions, for a class"
    )


def split_off_lab_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return our own arguments, and JupyterLab's.

    argparse cannot do this: it does not know that 8889 in `--port 8889` is a value, and would take
    it for the folder.
    """
    ours: list[str] = []
    theirs: list[str] = []
    free_places = 2  # For the word "start", and for the folder.
    for previous, word in zip(["", *arguments], arguments, strict=False):
        if word.startswith("-"):
            (ours if _is_ours(word) else theirs).append(word)
        elif _takes_a_value(previous) or not free_places:
            theirs.append(word)
        else:
            ours.append(word)
            free_places -= 1
    return ours, theirs


def _is_ours(option: str) -> bool:
    """Say whether this is one of our flags. As in argparse, the start of its name is enough."""
    return option == "-h" or any(flag.startswith(option) for flag in _OWN_FLAGS)


def _takes_a_value(word: str) -> bool:
    if not word.startswith("-") or "=" in word or _is_ours(word):
        return False
    from jupyterlab.labapp import LabApp

    return word.lstrip("-") not in LabApp.flags


def run(options: argparse.Namespace) -> int:
    folder = options.folder or copy_around(Path.cwd()) or Path("batchlab")
    if options.no_solutions and any(folder.glob("labs/solutions/*")):
        raise ValueError(f"{folder} has solutions in it already. Choose a new folder.")
    copy = WorkingCopy(folder, solutions=not options.no_solutions)
    _carry_over(copy)
    copied, kept = copy.add_missing()
    print(f"Copied {copied} files to {folder}, and kept {kept} that were there.")
    if options.update:
        _update(copy)
    else:
        _announce_newer_versions(copy)
    return 0 if options.no_open else open_jupyterlab(folder, options.lab_options)


def _carry_over(copy: WorkingCopy) -> None:
    is_in_clone = copy.folder.resolve() == (copy.root / "batchlab").resolve()
    if is_in_clone and (copy.root / ".git").exists() and shutil.which("git"):
        placed = carry_over(copy)
        for path in placed:
            print(f"Your work from the clone has been copied to {path}")
        if placed and copy.originals:
            print("The clone still has those changes. If they stop `git pull`, run `git stash`.")


def _update(copy: WorkingCopy) -> None:
    updated = copy.update()
    print(f"Updated {len(updated)} files.")
    for file, kept in updated.items():
        if kept:
            print(f"  {file}: the one that you changed is beside it, as '{kept.name}'")


def _announce_newer_versions(copy: WorkingCopy) -> None:
    if not (outdated := copy.outdated()):
        return
    command = os.environ.get("BATCHLAB_STARTED_BY") or shlex.join(
        ["batchlab", "start", str(copy.folder)]
    )
    lines = ["The course has a newer version of these files:", *(f"  {f}" for f in outdated)]
    lines.append(f"To get them, stop JupyterLab and run: {command} --update")
    lines.append("Nothing is lost: each file that you changed stays, as 'NAME (yours)'.")
    print("\n".join(lines))


def lab_command(lab_options: list[str]) -> list[str]:
    given = {option.partition("=")[0] for option in lab_options}
    command = [sys.executable, "-m", "jupyterlab"]
    if "--LabApp.default_url" not in given:
        command.append(f"--LabApp.default_url=/lab/tree/{FIRST_LESSON}")
    if given.isdisjoint({"--ip", "--ServerApp.ip"}):
        command.append("--ip=localhost")
    if sys.platform != "win32" and os.geteuid() == 0 and "--allow-root" not in given:
        command.append("--allow-root")  # In a container, root is often the only user.
    return [*command, *lab_options]


def open_jupyterlab(folder: Path, lab_options: list[str]) -> int:
    command = lab_command(lab_options)
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
    os.chdir(folder)
    sys.stdout.flush()
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is JupyterLab's to answer.
    return subprocess.call(command)
