"""The caller's part in guarding files: the scratch folder, downloads, and what slipped through."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from helpers.guards.overlay import copy_of
from helpers.usercode.ownership import module_of

# Variable -> the folder under ~/.cache in which a library keeps its downloads.
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
_DOWNLOADERS = ("torch.hub", "huggingface_hub.")
MOST_WATCHED = 50_000  # A project's folder may hold a data set of millions of files.

Stamps = dict[str, tuple[int, int] | None]  # Each file's size and date.


def make_scratch() -> Path:
    """Make a scratch folder. Its name holds our process id, in case we are killed."""
    return Path(tempfile.mkdtemp(prefix=f"bl{os.getpid()}-")).resolve()


def remove_abandoned_folders() -> None:
    """Remove the scratch folders of processes that were killed before they could."""
    for folder in Path(tempfile.gettempdir()).glob("bl*-*"):
        name = re.fullmatch(r"bl(\d{1,9})-\w{8}", folder.name)
        is_ours = name and os.path.isfile(folder / "files" / "claims")
        if name and is_ours and not psutil.pid_exists(int(name[1])):
            shutil.rmtree(folder, ignore_errors=True)


def _download_folders() -> list[Path]:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folders = [Path(os.environ.get(name) or home / usual, "hub") for name, usual in _CACHES.items()]
    folders[0] = Path(os.environ.get("HF_HUB_CACHE") or folders[0])
    return [folder.expanduser().resolve() for folder in folders]


def note_write(scratch: Path, real: Path) -> None:
    """Remember a file that the user's code itself saved in a cache. It is not a download."""
    if any(map(real.is_relative_to, _download_folders())):
        frames = traceback.walk_stack(sys._getframe())
        if not any(module_of(frame).startswith(_DOWNLOADERS) for frame, _ in frames):
            with open(scratch / "not-downloads", "a", encoding="utf-8") as listing:
                print(real, file=listing)


def keep_downloads(scratch: Path) -> None:
    """Add new downloads to the caches, so that pretrained weights are fetched only once."""
    listing = scratch / "not-downloads"
    saved = listing.read_text("utf-8").splitlines() if listing.exists() else []
    for hub in _download_folders():
        for copy in sorted(copy_of(scratch, hub).rglob("*")):
            real = hub / copy.relative_to(copy_of(scratch, hub))
            is_file = copy.is_file() or copy.is_symlink()
            is_whole = is_file and copy.suffix not in (".incomplete", ".partial", ".lock")
            if is_whole and str(real) not in saved and not os.path.lexists(real):
                with contextlib.suppress(OSError):  # A cache may be read-only.
                    real.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(copy, part := f"{real}.{scratch.name}", follow_symlinks=False)
                    os.rename(part, real)  # An interrupt then leaves no half of a file there.


def stamp_files(places: Iterable[str]) -> Stamps:
    """Note the files that are in these folders, or are named themselves."""
    stamps: Stamps = {}
    for file in _files_in([os.path.abspath(place) for place in places if os.path.exists(place)]):
        if len(stamps) == MOST_WATCHED:
            break
        stamps[file] = _stamp(file)
    return stamps


def changed_files(stamps: Stamps) -> list[str]:
    return [file for file, stamp in stamps.items() if _stamp(file) != stamp]


def _files_in(paths: list[str]) -> Iterator[str]:
    """Yield the files level by level, so that a checkpoint comes before a data set's depths."""
    for path in paths:  # The list grows.
        if not os.path.isdir(path):
            yield path
            continue
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            # Jupyter, git and Python change theirs at any time. A link may lead in a circle.
            paths += [
                entry.path
                for entry in entries
                if not entry.name.startswith((".", "__pycache__"))
                and not entry.name.endswith(".ipynb")
                and not (entry.is_symlink() and path.startswith(os.path.realpath(entry)))
            ]


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
        is_our_output = any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
    except OSError:
        return None
    return None if is_our_output else (status.st_size, status.st_mtime_ns)
