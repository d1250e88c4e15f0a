"""Libraries that open files from native code, where Python's `open` is never called."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import url2pathname

import numpy as np

from helpers.guards.files import PathArgument, is_path, redirect
from helpers.guards.switch import Change, Guard, Stock, unguarded

_LARGEST_COPY = 2**26  # Bytes, for a file that is mapped into memory.


def _path_at(position: int, keyword: str, mode: str) -> Change:
    """Return a change that redirects the path at this position, or with this keyword.

    `mode` is "r" or "w". Or it is "mode" or "shared": the name of the argument after the path,
    which then says whether the call writes.
    """

    def change(guard: Guard, stock: Stock, /, *args: Any, **kwargs: Any) -> object:
        wanted = mode
        if mode in ("mode", "shared"):
            given = args[position + 1] if len(args) > position + 1 else kwargs.get(mode)
            wanted = "r" if not given else "a" if mode == "shared" else given
        if keyword in kwargs:
            kwargs[keyword] = redirect(guard, kwargs[keyword], wanted)
        elif len(args) > position:
            path = redirect(guard, args[position], wanted)
            args = (*args[:position], path, *args[position + 1 :])
        return stock(*args, **kwargs)

    return change


def _connect_sqlite(
    guard: Guard, stock: Stock, database: PathArgument, *args: object, **kwargs: object
) -> object:
    """Open a copy of the database, or the real one if it is only read."""
    path, options = os.fsdecode(database), {}
    if path.startswith("file:"):
        url = urlsplit(path)
        path, options = url2pathname(url.path), dict(parse_qsl(url.query))
    if path not in ("", ":memory:") and options.get("mode") != "memory":
        only_reads = options.get("mode") == "ro" or "immutable" in options
        # Even a reader makes files beside a database, unless it is called immutable. But recent
        # rows may still be in the write-ahead log, which only a copy can then take in.
        has_log = os.path.exists(f"{path}-wal")
        if has_log:
            redirect(guard, f"{path}-wal", "a")
        elif only_reads:
            options["immutable"] = "1"
        found = Path(redirect(guard, path, "r" if only_reads and not has_log else "a"))
        database, kwargs["uri"] = f"{found.absolute().as_uri()}?{urlencode(options)}", True
    with unguarded():
        return stock(database, *args, **kwargs)


def _open_lmdb(
    guard: Guard, stock: Stock, path: PathArgument, *args: object, **kwargs: object
) -> object:
    with unguarded():
        if kwargs.get("readonly"):  # A reader would still write to the lock file.
            return stock(
                guard.overlay.to_read(os.fsdecode(path)), *args, **kwargs | {"lock": False}
            )
        return stock(guard.overlay.to_write(os.fsdecode(path)), *args, **kwargs)


def _map_array(
    guard: Guard,
    stock: Stock,
    cls: type,
    filename: object,
    dtype: object = np.uint8,
    mode: str = "r+",
    *args: object,
    **kwargs: object,
) -> object:
    """Map a large file copy-on-write. NumPy opens it for writing by default, even to read it."""
    if mode in ("r+", "readwrite") and is_path(filename):
        found = Path(redirect(guard, os.fsdecode(filename), "r"))
        if not found.is_relative_to(guard.scratch) and os.path.getsize(found) > _LARGEST_COPY:
            mode = "c"
    return stock(cls, filename, dtype, mode, *args, **kwargs)


def _open_for_numpy(
    guard: Guard, stock: Stock, path: PathArgument, mode: str = "r", *args: object, **kwargs: object
) -> object:
    """Redirect `np.savetxt` and `np.loadtxt`, which keep the stock `open` in a table."""
    return stock(path if "://" in str(path) else redirect(guard, path, mode), mode, *args, **kwargs)


def _copy_on_windows(guard: Guard, stock: Stock, source: str, path: str, *args: object) -> object:
    return stock(redirect(guard, source, "r"), redirect(guard, path, "w"), *args)


NATIVE_FUNCTIONS: dict[str, dict[str, Change]] = {
    "torch": {
        "PyTorchFileWriter.__init__": _path_at(1, "", "w"),  # `torch.save`
        "PyTorchFileReader.__init__": _path_at(1, "", "r"),
        "ScriptModule.save": _path_at(1, "filename", "w"),
        "ScriptFunction.save": _path_at(1, "filename", "w"),
        "jit.load": _path_at(0, "f", "r"),
        "UntypedStorage.from_file": _path_at(0, "filename", "shared"),  # `torch.load(mmap=True)`
        "from_file": _path_at(0, "filename", "shared"),
    },
    "numpy": {"memmap.__new__": _map_array},
    "numpy.lib._datasource": {"open": _open_for_numpy},
    "_winapi": {"CopyFile2": _copy_on_windows},  # `shutil.copy2`
    "safetensors": {
        "serialize_file": _path_at(1, "filename", "w"),
        "safe_open": _path_at(0, "filename", "r"),
    },
    "tokenizers": {
        "Tokenizer.save": _path_at(1, "path", "w"),
        "Tokenizer.from_file": _path_at(0, "path", "r"),
    },
    "torchvision.io.image": {
        "write_file": _path_at(0, "filename", "w"),
        "read_file": _path_at(0, "path", "r"),
    },
    "sqlite3.dbapi2": {"connect": _connect_sqlite},
    "lmdb": {"open": _open_lmdb, "Environment": _open_lmdb},
    "h5py": {"File.__init__": _path_at(1, "name", "mode")},
    "cv2": {"imwrite": _path_at(0, "filename", "w"), "imread": _path_at(0, "filename", "r")},
    "pyarrow": {"memory_map": _path_at(0, "path", "mode")},
    "pyarrow.parquet": {
        "ParquetWriter.__init__": _path_at(1, "where", "w"),
        "read_table": _path_at(0, "source", "r"),
    },
}
