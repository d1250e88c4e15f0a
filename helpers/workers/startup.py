"""How a rank's process starts: by fork or spawn, with which variables, and with which libraries."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

START_METHOD = "BATCHLAB_START_METHOD"
# Python, PyTorch and its math libraries read these once, as they start or are imported.
_READ_AT_STARTUP = (
    *("PYTHON", "LANG", "LC_", "TZ"),
    *("TORCH", "PYTORCH_", "ATEN_", "GLOO_", "CUDA_"),
    *("MKL_", "OMP_", "KMP_", "OPENBLAS_", "ONEDNN_", "NPY_", "NUMPY_"),
)
_SET_BY_PYTORCH = "TORCHINDUCTOR_CACHE_DIR"  # In the caller, when it first makes an optimizer.

preloaded_modules: ContextVar[tuple[str, ...]] = ContextVar("preloaded_modules", default=())


def start_method(backend: str) -> str:
    """Return "fork" for gloo ranks on Linux, and otherwise "spawn".

    Windows cannot fork, and on macOS, or with CUDA, forking is not safe.
    """
    chosen = os.environ.get(START_METHOD, "")
    if chosen not in ("", "spawn"):
        raise ValueError(f"{START_METHOD} must be 'spawn' or unset, not {chosen!r}")
    return "fork" if sys.platform == "linux" and backend == "gloo" and not chosen else "spawn"


def startup_environment() -> dict[str, str]:
    """Return the environment variables whose change calls for a new Python."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_READ_AT_STARTUP) and name != _SET_BY_PYTORCH
    }


@contextlib.contextmanager
def preloaded(module_names: Iterable[str]) -> Iterator[None]:
    """In this block, gloo ranks start with these modules imported, once for many launches.

    Such ranks come from a fork server or a pool of their own, which plain launches never use.
    Name installed libraries only: a rank would not see later edits to the user's own files.
    """
    token = preloaded_modules.set(tuple(sorted({*preloaded_modules.get(), *module_names})))
    try:
        yield
    finally:
        preloaded_modules.reset(token)


def import_all(module_names: Iterable[str]) -> None:
    for name in module_names:
        with contextlib.suppress(Exception):  # A rank that needs it reports the error.
            importlib.import_module(name)
