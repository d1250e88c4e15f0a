"""What a trace tells the user: its assumptions and its refusals, each with the user's line."""

import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from helpers.usercode.ownership import is_internal, is_library, module_of


class PredictionError(RuntimeError):
    """The step's memory cannot be told, or CUDA would refuse the step. It names the line."""


class Notes:
    """The sentences for a report. Each is said once, with the first line that it applies to."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}

    def add(self, sentence: str, names_line: bool = True) -> None:
        """Add a sentence, which has no full stop."""
        if sentence not in self._places:
            self._places[sentence] = current_line() if names_line else ""

    def __iter__(self) -> Iterator[str]:
        for sentence, line in self._places.items():
            yield f"{sentence}, at {line}." if line else f"{sentence}."


def current_line() -> str:
    """Name the user's line that is running."""
    return _describe(traceback.walk_stack(sys._getframe(1)))


def line_of(error: BaseException) -> str:
    """Name the user's line that raised `error`."""
    return _describe(reversed(list(traceback.walk_tb(error.__traceback__))))


def _describe(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Name the user's line, given the frames from the innermost outwards.

    If the innermost line belongs to a library such as transformers, both are named.
    """
    library = ""
    for frame, number in frames:
        if module_of(frame) == "helpers.memory.tracing":  # The step's frames end here.
            break
        if is_internal(frame) or module_of(frame) == "contextlib":
            continue
        path = frame.f_code.co_filename
        line = f"{Path(path).name}, line {number}"
        if not is_library(path):
            if source := linecache.getline(path, number).strip():
                line += f" (`{source}`)"
            return f"{library}, called from {line}" if library else line
        library = library or line
    return library
