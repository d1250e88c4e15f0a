"""Listing a folder of submissions, with each zip file read as if it were a folder.

Zip files are read in memory and never unpacked to disk, so no name in one can reach a real path.
"""

import io
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from helpers.grading import names

MOST_BYTES = 20 * 2**20  # For one notebook.
MOST_UNPACKED = 2**30  # For all that is read from one zip file, with the zip files inside it.
MOST_INNER_ZIP = 200 * 2**20
DEEPEST_ZIP = 3

_CLUTTER = {"__MACOSX", "__pycache__", "site-packages", "node_modules", "Thumbs.db", "desktop.ini"}
_NOT_WORK_IN_A_CLONE = {"helpers", "tests", "docs", "site", "build", "benchmarks", "scripts"}
_NBGRADER_OUTPUTS = {"source", "release", "autograded", "feedback", "solution"}
_DOCUMENT = re.compile(r"\.ipynb\b|\.(zip|html|pdf|rar|7z|tar|gz|tgz)$", re.IGNORECASE)
_BAD_ZIP = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError

Parts = tuple[str, ...]


@dataclass(frozen=True)
class File:
    """A file that may be a submission, or an empty folder that may be a learner's."""

    parts: Parts
    data: bytes = b""
    problem: str = ""  # Why it could not be read.
    is_folder: bool = False


@dataclass(frozen=True)
class _Entry:
    """A file or a folder that has not been read yet, on disk or in a zip file."""

    parts: Parts
    size: int
    open: Callable[[], IO[bytes]] | None  # None for a folder.
    problem: str = ""


@dataclass
class _Allowance:
    """How much more may be unpacked from one zip file, with the zip files inside it."""

    bytes_left: int


def list_files(root: Path) -> Iterator[File]:
    """List what a learner may have meant to submit, in a folder, a zip file or one notebook."""
    if root.is_dir():
        entries = list(_walk(root, ()))
    elif root.is_file() and root.suffix.lower() == ".zip":
        try:
            with zipfile.ZipFile(root) as archive:
                yield from _read_all(_members(archive, ()), 1, _Allowance(MOST_UNPACKED))
            return
        except _BAD_ZIP as error:
            raise ValueError(f"{root} cannot be unzipped: {error}") from None
    elif root.is_file() and root.suffix.lower() == ".ipynb":
        entries = [_Entry((tidy(root.name),), root.stat().st_size, partial(io.FileIO, root))]
    else:
        raise ValueError(f"{root} is not a folder, a zip file or a notebook")
    yield from _read_all(entries, 0, None)


def tidy(name: str) -> str:
    """Give one form to names that look the same, whatever their accents and spaces are made of."""
    name = re.sub("[\u200b\u200e\u200f\ufeff]", "", name.encode(errors="replace").decode())
    return " ".join(unicodedata.normalize("NFC", name).split())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _walk(folder: Path, parts: Parts, above: tuple[Path, ...] = ()) -> Iterator[_Entry]:
    """List a folder's tree. `above` has the folders on the way here, which a link may lead to."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if _is_hidden(path.name):
            continue
        here = (*parts, tidy(path.name))
        try:
            if path.is_symlink() and parts:
                # A learner's repository can hold a link to a classmate's work, or to a solution.
                yield _Entry(here, 0, io.BytesIO, "it is a link to another file")
            elif path.is_dir():
                if path.resolve() not in above and not (path / "pyvenv.cfg").exists():
                    yield from list(_walk(path, here, above))
                    yield _Entry(here, 0, None)
            elif path.is_file():
                yield _Entry(here, path.stat().st_size, partial(io.FileIO, path))
        except OSError as error:
            yield _Entry(here, 0, None, f"it cannot be opened ({error.strerror})")


def _members(archive: zipfile.ZipFile, parts: Parts) -> list[_Entry]:
    entries = []
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        path = member.filename.replace("\\", "/")  # Some Windows programs write these.
        inner = tuple(tidy(name) for name in path.split("/") if name not in ("", ".", ".."))
        if inner and not any(map(_is_hidden, inner)):
            opener = None if path.endswith("/") else partial(archive.open, member)
            entries.append(_Entry(parts + inner, member.file_size, opener))
    return entries


def _paths_to_skip(entries: list[_Entry]) -> set[Parts]:
    """Find the course's own source in each clone, and what a platform puts beside the work."""
    paths = {entry.parts[:end] for entry in entries for end in range(1, len(entry.parts) + 1)}
    skipped = set()
    for path in paths:
        if path[-2:] == ("helpers", "labbook"):
            skipped |= {(*path[:-2], name) for name in _NOT_WORK_IN_A_CLONE}
        if path[-1] == "submitted":
            skipped |= {(*path[:-1], name) for name in _NBGRADER_OUTPUTS}
        if (name := names.from_platform(path[-1])) and name.platform == "Brightspace":
            skipped.add((*path[:-1], "index.html"))
        if name and name.platform == "Blackboard" and re.search(r"\d-\d\d\.txt$", path[-1]):
            skipped.add(path)  # Its receipt.
    return skipped


def _read_all(entries: list[_Entry], depth: int, allowance: _Allowance | None) -> Iterator[File]:
    """Read the entries that look like work. They are inside `depth` zip files."""
    skipped = _paths_to_skip(entries)
    for entry in entries:
        parts, name = entry.parts, entry.parts[-1]
        if any(parts[:end] in skipped for end in range(1, len(parts) + 1)):
            continue
        if entry.open is None:
            yield File(parts, problem=entry.problem, is_folder=True)
        elif _DOCUMENT.search(name) or names.labs_named_in(name) or names.from_platform(name):
            try:
                yield from _read(entry, depth, allowance)
            except (OSError, ValueError) as error:
                yield File(parts, problem=str(error))
            except _BAD_ZIP as error:
                yield File(parts, problem=f"it cannot be unzipped ({error})")
        elif len(parts) > 1:
            yield File(parts[:-1], is_folder=True)  # A zip file need not list its folders.


def _read(entry: _Entry, depth: int, allowance: _Allowance | None) -> Iterator[File]:
    assert entry.open
    name = entry.parts[-1].lower()
    if entry.problem:
        raise ValueError(entry.problem)
    if name.endswith(".zip"):
        if depth >= DEEPEST_ZIP:
            raise ValueError(f"it is inside {depth} other zip files. Unzip it first")
        source = io.BytesIO(_content(entry, MOST_INNER_ZIP, allowance)) if depth else entry.open()
        with source, zipfile.ZipFile(source) as archive:
            members = _members(archive, entry.parts)
            yield from _read_all(members, depth + 1, allowance or _Allowance(MOST_UNPACKED))
        yield File(entry.parts, is_folder=True)
    elif re.search(r"\.ipynb(?!.*\.(html|pdf|py)$)", name):
        yield File(entry.parts, _content(entry, MOST_BYTES, allowance))
    else:
        raise ValueError("it is not a notebook. Only .ipynb files, zipped or not, can be graded")


def _content(entry: _Entry, most: int, allowance: _Allowance | None) -> bytes:
    assert entry.open
    if entry.size > most:
        raise ValueError(f"it has {entry.size / 2**20:.0f} MiB, and the limit is {most // 2**20}")
    if allowance:
        if entry.size > allowance.bytes_left:
            limit = MOST_UNPACKED // 2**20
            raise ValueError(f"its zip file unpacks to more than {limit} MiB. Unzip it first")
        allowance.bytes_left -= entry.size
    with entry.open() as file:
        return file.read(entry.size)  # No further, even if a zip file gives a false size.
