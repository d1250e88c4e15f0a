"""The one definition of "the user's code": whatever is not Python's, a library's or ours."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from types import FrameType

_torch = find_spec("torch")  # Importing it would cost each guarded child process a second.
assert _torch and _torch.origin
TORCH = os.path.dirname(_torch.origin) + os.sep
HELPERS = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Homebrew's Python loads the standard library from Cellar/, while sysconfig names a link in opt/.
# So the folder is taken from a module that was really loaded.
_STANDARD_LIBRARY = os.path.dirname(sysconfig.__file__).removesuffix(os.sep + "sysconfig")
_BESIDE_TORCH = os.path.dirname(os.path.dirname(TORCH))  # `pip install --target` gives it any name.
_LIBRARY_FOLDERS = tuple(
    os.path.normcase(os.path.join(folder, ""))
    for folder in (_STANDARD_LIBRARY, _BESIDE_TORCH, HELPERS)
)


@cache
def is_library(file: str) -> bool:
    """Return whether this file is part of Python, of an installed package, or of `helpers`."""
    file = os.path.normcase(file)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return installed or file.startswith(("<frozen", *_LIBRARY_FOLDERS))


def is_users(file: str) -> bool:
    """Return whether the user wrote this file. Generated code, as of a dataclass, is nobody's."""
    return file != "<string>" and not is_library(file)


def calling_frames() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, from the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def users_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's own code, from `frame` outwards."""
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_internal(frame: FrameType) -> bool:
    """Return whether this is PyTorch's code or ours."""
    return module_of(frame).partition(".")[0] in ("torch", "helpers")
