"""`claim`: checking a statement of a lesson, with a message that a learner can act on."""

import math
import operator
import reprlib
from collections.abc import Mapping
from typing import Any, SupportsFloat

NOT_FOR_YOUR_NUMBERS = "The text describes the lesson's own numbers. For yours, go by the result."
_NOT_GIVEN = object()
_noted_runs: set[int] = set()
_BOUNDS = {
    "more than": operator.gt,
    "at least": operator.ge,
    "less than": operator.lt,
    "at most": operator.le,
}


def claim(
    statement: str,
    got: Any,
    *,
    equals: object = _NOT_GIVEN,
    above: SupportsFloat | None = None,
    at_least: SupportsFloat | None = None,
    below: SupportsFloat | None = None,
    at_most: SupportsFloat | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    only_if: bool = True,
) -> None:
    """Check `statement`, which says that `got` equals a value or lies within bounds.

    A true claim prints nothing. A false one raises an `AssertionError` that says what was expected
    and what was found. `equals` takes numbers, strings and tensors, also nested in lists, tuples
    and dicts, and allows a difference of `atol + rtol * abs(expected)`. Bounds take one number.

    `only_if` is for a statement that depends on the lesson's own numbers, as in
    `only_if=world_size == 3`. Where that is false, a false claim does not raise, and its cell
    prints one sentence.
    """
    limits = zip(_BOUNDS, (above, at_least, below, at_most), strict=True)
    bounds = {words: _plain(limit) for words, limit in limits if limit is not None}
    if equals is _NOT_GIVEN and not bounds:
        raise TypeError("claim needs one of equals, above, at_least, below and at_most")

    got = _plain(got)
    holds = all(_BOUNDS[words](got, limit) for words, limit in bounds.items())
    expected = [f"{words} {_show(limit)}" for words, limit in bounds.items()]
    where = ""
    if equals is not _NOT_GIVEN:
        equals = _plain(equals)
        expected.append(_show(equals) + _show_tolerance(atol, rtol))
        if difference := _first_difference(got, equals, atol, rtol):
            holds = False
            path, found, wanted = difference
            if path:
                where = f"\n  first difference, at {path}: expected {_show(wanted)}"
                where += f", got {_show(found)}"
    if holds:
        return

    if not only_if:
        _note_other_numbers()
        return
    message = f"{statement}\n  expected: {' and '.join(expected)}\n  got:      {_show(got)}{where}"
    raise AssertionError(f"this claim is false: {message}")


def _note_other_numbers() -> None:
    """Print the note once in each run of a cell, however many of its claims no longer apply."""
    from IPython.core.getipython import get_ipython  # Ranks and scripts need not import IPython.

    if shell := get_ipython():
        if shell.execution_count in _noted_runs:
            return
        _noted_runs.add(shell.execution_count)
    print(NOT_FOR_YOUR_NUMBERS)


def _plain(value: object) -> Any:
    """Turn tensors, arrays, tuples and ranges into lists, so that only the values are compared."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value


def _first_difference(
    got: object, expected: object, atol: float, rtol: float, path: str = ""
) -> tuple[str, object, object] | None:
    """Return the indices of the first place where the two differ, and both values there."""
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        keys: Any = range(len(got))
    elif isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        keys = got.keys()
    else:
        if got == expected or _is_close(got, expected, atol, rtol):
            return None
        return path, got, expected
    for key in keys:
        if found := _first_difference(got[key], expected[key], atol, rtol, f"{path}[{key!r}]"):
            return found
    return None


def _is_close(got: object, expected: object, atol: float, rtol: float) -> bool:
    if not (isinstance(got, int | float) and isinstance(expected, int | float)):
        return False
    return math.isfinite(expected) and abs(got - expected) <= atol + rtol * abs(expected)


def _show(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxlist = shortener.maxdict = shortener.maxset = 12
    shortener.maxstring = shortener.maxother = 200
    return shortener.repr(value)


def _show_tolerance(atol: float, rtol: float) -> str:
    given = [f"{name}={value:g}" for name, value in (("atol", atol), ("rtol", rtol)) if value]
    return f" (within {', '.join(given)})" if given else ""
