"""Sending Python's file operations through the overlay."""

import errno
import glob
import io
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

from helpers.guards import real_files
from helpers.guards.switch import Change, Guard, RefusedError, Stock, unguarded, wrap

T = TypeVar("T")
PathArgument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit event -> the positions of the paths that it changes.
_CHANGES = {f"os.{name}": [0] for name in ("remove", "rmdir", "mkdir", "truncate")}
_CHANGES |= {"os.chmod": [0], "os.chown": [0], "os.utime": [0], "sqlite3.connect": [0]}
_CHANGES |= {"os.rename": [0, 1], "os.link": [0, 1], "os.symlink": [1]}
AUDIT_EVENTS = {"open", *_CHANGES}
# The names under which the functions below take their paths, in order.
_PATH_KEYWORDS = ("path", "src", "dst")


def wrap_file_operations() -> None:
    def wrap_paths(owner: object, names: str, change: Change) -> None:
        wrap(owner, names, partial(_call_with_path, change))

    wrap(io, "open", _open)
    wrap(tempfile, "NamedTemporaryFile", _temporary_file)
    wrap(tempfile, "_sanitize_params", _choose_temporary_folder)
    wrap(os, "getcwd", _working_folder)
    wrap_paths(os, "open", _open_descriptor)
    wrap_paths(os, "stat access", _probe)
    wrap_paths(os, "chdir statvfs getxattr listxattr", _read)
    wrap_paths(os.path, "exists isfile isdir", _probe)  # Native code on Windows.
    wrap_paths(os.path, "lexists islink", _read_link)
    wrap_paths(os, "lstat readlink", _read_link)
    wrap_paths(os, "listdir", lambda *args: [entry.name for entry in _list(*args)])
    wrap_paths(os, "scandir", _list)
    wrap_paths(os, "chmod chown lchown utime truncate setxattr removexattr chflags", _modify)
    wrap_paths(os, "mkdir mkfifo", _create)
    wrap_paths(os, "symlink", _symlink)
    wrap_paths(os, "link", _link)
    wrap_paths(os, "rename replace", _rename)
    wrap_paths(os, "remove unlink", _remove)
    wrap_paths(os, "rmdir", _remove_folder)
    wrap_paths(shutil, "rmtree", _remove_tree)
    globber = getattr(glob, "_StringGlobber", None)  # `Path.glob` keeps these, from Python 3.13 on.
    wrap_paths(globber, "lstat lexists", _read_link)
    if getattr(globber, "scandir", None) is os.scandir:
        wrap_paths(globber, "scandir", _list)


def redirect(guard: Guard, given: T, mode: str) -> T | str:
    """Return what to open in place of a path, for a mode as `open` takes it."""
    if not is_path(given):
        return given  # A descriptor, or a file that is already open.
    with unguarded():
        found = guard.overlay.to_read(path := os.fsdecode(given))
        if not set(mode) & set("wxa+") or os.path.isdir(found):
            guard.on_use("read", path)
            return found
        copy = guard.overlay.to_write(path, keep_content="w" not in mode)
        if set(mode) & set("wx"):
            _report_write(guard, path)
        return copy


def refuse_bypass(guard: Guard, event: str, args: tuple[Any, ...]) -> None:
    """Stop a change that does not come through the wrappers, such as `io.FileIO`'s."""
    if event != "open":
        paths = [args[place] for place in _CHANGES[event] if args[place] != ":memory:"]
    elif args[2] & _WRITING:
        paths = [args[0]]
    else:
        return
    with unguarded():
        for path in map(os.fsdecode, filter(is_path, paths)):
            if event == "open" and os.path.isdir(path):  # `tempfile` has an opener of its own.
                continue
            if not guard.overlay.is_writable(Path(os.path.realpath(path))):
                raise RefusedError(f"a write to {path}")


def is_path(value: object) -> TypeGuard[PathArgument]:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _call_with_path(
    change: Change, guard: Guard, stock: Stock, /, *args: Any, **kwargs: object
) -> object:
    """Call `change` with a path that is a string, and with the guards off for its own work."""
    args += tuple(kwargs.pop(name) for name in _PATH_KEYWORDS if name in kwargs)
    if not args and stock.__name__ in ("listdir", "scandir"):
        args = (".",)
    if not (args and is_path(args[0])):
        return stock(*args, **kwargs)
    if any(value is not None for key, value in kwargs.items() if "dir_fd" in key):
        # The path starts at an open folder, whose name we do not know. So it can only be read.
        name = stock.__name__
        if args[1] & _WRITING if name == "open" else name not in ("stat", "lstat", "readlink"):
            raise RefusedError(f"a write to {os.fsdecode(args[0])}")
        return stock(*args, **kwargs)
    with unguarded():
        return change(guard, stock, os.fsdecode(args[0]), *args[1:], **kwargs)


def _open(
    guard: Guard, stock: Stock, file: object, mode: str = "r", *args: object, **kwargs: object
) -> object:
    return stock(redirect(guard, file, mode), mode, *args, **kwargs)


def _open_descriptor(
    guard: Guard, stock: Stock, path: str, flags: int, *args: object, **kwargs: object
) -> int:
    found = guard.overlay.to_read(path)
    if flags & _WRITING and not os.path.isdir(found):
        found = guard.overlay.to_write(path)
    return stock(found, flags, *args, **kwargs)


def _read(guard: Guard, stock: Stock, path: str, *args: object, **kwargs: object) -> object:
    follow = bool(kwargs.get("follow_symlinks", True))
    return stock(guard.overlay.to_read(path, follow), *args, **kwargs)


def _read_link(guard: Guard, stock: Stock, path: str, *args: object, **kwargs: object) -> object:
    return stock(guard.overlay.to_read(path, follow=False), *args, **kwargs)


def _probe(guard: Guard, stock: Stock, path: str, *args: object, **kwargs: object) -> object:
    guard.on_use("probe", path)
    return _read(guard, stock, path, *args, **kwargs)


def _list(guard: Guard, _stock: Stock, path: str) -> "_Listing":
    guard.on_use("list", path)
    return _Listing([_Entry(path, entry) for entry in guard.overlay.entries(path)])


def _modify(guard: Guard, stock: Stock, path: str, *args: object, **kwargs: object) -> None:
    if not os.path.isdir(guard.overlay.to_read(path)):  # A folder's date is not worth a copy.
        follow = bool(kwargs.get("follow_symlinks", True))
        stock(guard.overlay.to_write(path, follow=follow), *args, **kwargs)


def _create(guard: Guard, stock: Stock, path: str, *args: object, **kwargs: object) -> None:
    guard.on_use("make", path)
    stock(_place_for_new(guard, path), *args, **kwargs)


def _symlink(
    guard: Guard, stock: Stock, target: str, path: PathArgument, *args: object, **kwargs: object
) -> None:
    stock(target, _place_for_new(guard, os.fsdecode(path)), *args, **kwargs)


def _link(guard: Guard, _stock: Stock, source: str, path: PathArgument, **_: object) -> None:
    """Make a copy in place of a hard link, since a write through one would reach the real file."""
    shutil.copy2(guard.overlay.to_read(source), _place_for_new(guard, os.fsdecode(path)))


def _place_for_new(guard: Guard, path: str) -> str:
    """Return where to create `path`, which must not exist yet."""
    if os.path.lexists(guard.overlay.to_read(path, follow=False)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    return guard.overlay.to_write(path, follow=False)


def _rename(guard: Guard, stock: Stock, source: str, path: PathArgument, **_: object) -> None:
    os.lstat(guard.overlay.to_read(source, follow=False))  # Raises if it is missing.
    old, new = (guard.overlay.to_write(os.fsdecode(p), follow=False) for p in (source, path))
    stock(old, new)
    _report_write(guard, os.fsdecode(path))


def _remove(guard: Guard, stock: Stock, path: str, **_: object) -> None:
    found = guard.overlay.to_read(path, follow=False)
    os.lstat(found)  # Raises if it is missing.
    if os.path.isdir(found) and not os.path.islink(found):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if os.path.lexists(copy := guard.overlay.to_write(path, keep_content=False, follow=False)):
        stock(copy)


def _remove_folder(guard: Guard, _stock: Stock, path: str, **_: object) -> None:
    if guard.overlay.entries(path):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    _remove_tree(guard, shutil.rmtree, path)


def _remove_tree(guard: Guard, stock: Stock, path: str, *args: object, **kwargs: object) -> None:
    found = guard.overlay.to_read(path, follow=False)
    if os.path.isdir(found) and not os.path.islink(found):
        found = guard.overlay.to_write(path, keep_content=False)
        os.makedirs(found, exist_ok=True)
    stock(found, *args, **kwargs)  # For anything but a folder, this gives the stock error.


def _working_folder(guard: Guard, stock: Stock) -> str:
    """Return the folder's real name, even if it exists only in the overlay."""
    return str(guard.overlay.original(Path(stock())))


def _report_write(guard: Guard, path: str) -> None:
    if not guard.overlay.is_writable(real := guard.overlay.resolve(path)):
        real_files.note_write(guard.scratch, real)
        guard.on_use("write", str(real))


def _temporary_file(_guard: Guard, stock: Stock, *args: object, **kwargs: object) -> object:
    """Keep a file that deletes itself out of the overlay, since it uses the stock `os.unlink`."""
    if kwargs.get("delete", True):
        kwargs.pop("dir", None)
    return stock(*args, **kwargs)


def _choose_temporary_folder(
    guard: Guard, stock: Stock, prefix: object, suffix: object, folder: object
) -> object:
    """Make temporary files in the scratch folder, where native code finds them too."""
    if folder is None:
        is_bytes = isinstance(prefix or suffix, bytes)
        folder = (os.fsencode if is_bytes else os.fsdecode)(guard.scratch / "t")
    return stock(prefix, suffix, folder)


class _Entry:
    """An `os.DirEntry` with the path that the script expects, wherever the file really is."""

    def __init__(self, folder: str, entry: os.DirEntry[str]) -> None:
        self.name, self.path, self._entry = entry.name, os.path.join(folder, entry.name), entry

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> object:
        return getattr(self._entry, name)


class _Listing:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __iter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close
