"""Running an answer on one case, and saying what is wrong with the result."""

import math
import reprlib
import textwrap
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from helpers.workers import source
from helpers.workers.errors import CollectiveError, WorkerError
from helpers.workers.launcher import launch

RANK_SECONDS = 30


class Wrong(Exception):
    """The feedback for a wrong answer."""

    def __init__(self, feedback: str, figure: Any = None) -> None:
        super().__init__(feedback)
        self.figure = figure


class Case:
    """One input. `text` tells the learner what it was."""

    def __init__(self, text: str) -> None:
        self.text = text

    def wrong(self, *lines: str, figure: Any = None) -> Wrong:
        body = textwrap.indent("\n".join(filter(None, lines)), "  ")
        return Wrong(f"With {self.text}:\n{body}", figure)

    def require(self, condition: Any, feedback: str) -> None:
        if not condition:
            raise self.wrong(feedback)

    def run(self, answer: Callable[..., Any], *args: Any) -> Any:
        try:
            return answer(*args)
        except NotImplementedError:
            raise
        except (Exception, SystemExit) as error:
            last = str(error).strip().rpartition("\n")[2].removeprefix(f"{type(error).__name__}: ")
            where = source.name_origin(error)
            raise self.wrong(f"it raised {type(error).__name__}: {last}", where) from None

    def launch(self, work: Callable[[], Any], world_size: int) -> list[Any]:
        try:
            return launch(work, world_size=world_size, timeout=RANK_SECONDS)
        except WorkerError as error:
            if error.reason.startswith("NotImplementedError"):
                raise NotImplementedError from None
            if not error.reason:
                raise self.wrong(str(error)) from None
            raise self.wrong(str(error).partition("\n")[0], error.reason) from None
        except (CollectiveError, TimeoutError, TypeError) as error:
            raise self.wrong(str(error)) from None

    def expect(
        self,
        actual: Any,
        expected: Any,
        what: str = "",
        *,
        known: Mapping[str, Any] | None = None,
        tolerance: float = 1e-8,
        draw: Callable[[Any], Any] | None = None,
    ) -> None:
        """Compare. `known` maps a misconception to the value that it would give."""
        problem = mismatch(actual, expected, tolerance)
        if problem is None:
            return
        slips = (
            text for text, v in (known or {}).items() if mismatch(actual, v, tolerance) is None
        )
        try:
            figure = draw(actual) if draw and not problem else None
        except (ValueError, TypeError, IndexError, RuntimeError, OverflowError):
            figure = None  # The answer is too odd to draw. The text still says what it was.
        lines = f"expected {show(expected)}", f"got      {show(actual)}", problem, next(slips, "")
        raise self.wrong(what and f"{what}:", *lines, figure=figure)


def mismatch(actual: Any, expected: Any, tolerance: float) -> str | None:
    """Return None if they agree, or else what is wrong with the form, which may be nothing."""
    if actual is None and expected is not None:
        return "That is None. Is a `return` missing?"
    if isinstance(expected, Tensor):
        if not isinstance(actual, Tensor):
            return f"It should be a tensor, not {type(actual).__name__}."
        if actual.shape != expected.shape:
            return f"Its shape should be {tuple(expected.shape)}, not {tuple(actual.shape)}."
        actual, expected = actual.flatten().tolist(), expected.flatten().tolist()
    elif hasattr(actual, "tolist"):
        actual = actual.tolist()

    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or set(actual) != set(expected):
            return f"It should be a dict with the keys {', '.join(expected)}."
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple | range):
            return f"It should be a {type(expected).__name__}, not {type(actual).__name__}."
        if len(actual) != len(expected):
            return ""
        problems = (mismatch(a, e, tolerance) for a, e in zip(actual, expected, strict=True))
        return next((problem for problem in problems if problem is not None), None)
    if isinstance(expected, Real):
        if not isinstance(actual, Real):
            return f"It should be a number, not {type(actual).__name__}."
        if isinstance(expected, int):
            return None if actual == expected else ""
        return None if math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance) else ""
    return None if type(actual) is type(expected) and actual == expected else ""


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxdict = 12
        self.maxother = 60

    def repr1(self, value: Any, level: int) -> str:
        if hasattr(value, "tolist"):
            value = value.squeeze().tolist()
        return f"{value:.6g}" if isinstance(value, float) else super().repr1(value, level)


show = _Brief().repr
