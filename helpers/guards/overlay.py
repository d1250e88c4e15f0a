"""A copy-on-write view of the file system, shared by all processes of a guarded run.

The script has to see its own writes, since it may save a checkpoint, rename it and load it again.
So the first change to a path *claims* it. From then on that path, with everything below it, lives
in a scratch folder: it exists there, or it counts as deleted. The real file is only ever read.
"""

import errno
import json
import os
import shutil
from pathlib import Path

_MOST_LINKS = 40


class Overlay:
    """Maps the paths that a script names to the paths that it really gets."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self.copies = scratch, scratch / "files"
        # Each process appends its claims to this file, and reads the others' from it.
        self.copies.mkdir(exist_ok=True)
        self._journal = self.copies / "claims"
        self._journal.touch()
        self._journal_read = 0
        self._claimed: set[Path] = set()
        self._claimed_names: set[str] = set()

    def to_read(self, path: str, follow: bool = True) -> str:
        """Return where to read `path`: in the scratch folder if it is claimed, or else in place."""
        self._read_new_claims()
        if self._claimed_names.isdisjoint(names_in(os.path.join(os.getcwd(), path))):
            return path  # The quick way, for a data set of a million files.
        return str(self._locate(self.resolve(path, follow)))

    def to_write(self, path: str, keep_content: bool = True, follow: bool = True) -> str:
        """Claim `path`, and return the scratch path at which to change it."""
        real = self.resolve(path, follow)
        if self.is_writable(real) or self._is_claimed(real):
            return str(self._locate(real))
        if not self._locate(real.parent).is_dir():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        self._copy_of(real).parent.mkdir(parents=True, exist_ok=True)
        if keep_content:
            self._copy(real)
        with self._journal.open("a") as journal:
            journal.write(json.dumps(str(real)) + "\n")
        return str(self._copy_of(real))

    def entries(self, path: str) -> list[os.DirEntry[str]]:
        """List a folder as the script sees it."""
        self._read_new_claims()
        with os.scandir(self.to_read(path)) as listing:
            entries = list(listing)
        real = self.resolve(path)
        claimed = {child.name for child in self._claimed if child.parent == real}
        if not claimed or self._is_claimed(real):
            return entries
        with os.scandir(self._copy_of(real)) as listing:
            changed = [entry for entry in listing if entry.name in claimed]
        return [entry for entry in entries if entry.name not in claimed] + changed

    def resolve(self, path: str, follow: bool = True) -> Path:
        """Do what `os.path.realpath` does, counting the links that the script has made."""
        self._read_new_claims()
        parts = list(self.original(Path(os.getcwd(), path)).parts)
        real, links = Path(), 0
        while parts:
            part = parts.pop(0)
            real = real.parent if part == ".." else real / part
            if (parts or follow) and not _is_device(real) and self._locate(real).is_symlink():
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                parts[:0] = self._locate(real).readlink().parts
                real = real.parent
        return real

    def original(self, path: Path) -> Path:
        """Undo `_copy_of`, for a scratch path that has reached the script."""
        if not path.is_relative_to(self.copies) or path == self.copies:
            return path
        drive, *rest = path.relative_to(self.copies).parts
        return Path(bytes.fromhex(drive).decode(), *rest)

    def is_writable(self, real: Path) -> bool:
        return _is_device(real) or real.is_relative_to(self._scratch)

    def _copy_of(self, real: Path) -> Path:
        return copy_of(self._scratch, real)

    def _locate(self, real: Path) -> Path:
        return self._copy_of(real) if self._is_claimed(real) else real

    def _is_claimed(self, real: Path) -> bool:
        return real in self._claimed or not self._claimed.isdisjoint(real.parents)

    def _copy(self, real: Path) -> None:
        if real in self._claimed:
            return
        if real.is_dir() and not real.is_symlink():
            self._copy_of(real).mkdir(exist_ok=True)
            for child in real.iterdir():
                self._copy(child)
        elif os.path.lexists(real):
            shutil.copy2(real, self._copy_of(real), follow_symlinks=False)

    def _read_new_claims(self) -> None:
        """Take in the claims that any process has added to the journal."""
        if os.path.getsize(self._journal) == self._journal_read:
            return
        with self._journal.open("rb") as journal:
            journal.seek(start := self._journal_read)
            whole_lines = [line for line in journal if line.endswith(b"\n")]
        for line in whole_lines:
            self._claimed.add(claim := Path(json.loads(line)))
            self._claimed_names.add(os.path.normcase(claim.name))
        self._journal_read = start + sum(map(len, whole_lines))


def copy_of(scratch: Path, real: Path) -> Path:
    """Return where a real path lives in the scratch folder, once it is claimed."""
    # The anchor, "/" or "C:\", cannot be a folder's name, so it is written in hexadecimal.
    return Path(scratch, "files", real.anchor.encode().hex(), *real.parts[1:])


def names_in(path: str) -> list[str]:
    """Split a path into its names."""
    # Windows takes either kind of slash, and either case. `normcase` leaves one of each.
    return os.path.normcase(path).split(os.path.sep)


def _is_device(path: Path) -> bool:
    """Return whether a path is no real file, such as /dev/null. Those in /dev/shm are real."""
    in_system = path.parts[1:2] in (("dev",), ("proc",), ("sys",))
    return (in_system and path.parts[2:3] != ("shm",)) or (
        os.name == "nt" and path.name.lower() == "nul"
    )
