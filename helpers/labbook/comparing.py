"""Comparing a learner's result with the right one, and showing both in short."""

import math
import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor


def mismatch(actual: Any, expected: object, tolerance: float) -> str | None:
    """Return None if the two agree, and otherwise a text for the learner.

    The text says what is wrong with the type or the shape. It is empty if only the values, or the
    lengths of two lists, differ.
    """
    if actual is None and expected is not None:
        return "That is None. Is a `return` missing?"
    if isinstance(expected, Tensor):
        if not isinstance(actual, Tensor):
            return f"It should be a tensor, not {type(actual).__name__}."
        if actual.shape != expected.shape and not actual.numel() == expected.numel() == 1:
            return f"Its shape should be {tuple(expected.shape)}, not {tuple(actual.shape)}."
        actual, expected = actual.flatten().tolist(), expected.flatten().tolist()
    elif hasattr(actual, "tolist"):
        one_number = isinstance(expected, Real) and math.prod(getattr(actual, "shape", [0])) == 1
        actual = actual.item() if one_number else actual.tolist()

    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or not set(expected) <= set(actual):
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
        if hasattr(value, "squeeze") and hasattr(value, "tolist"):
            value = value.squeeze().tolist()
        if isinstance(value, tuple):  # The brackets are no part of what is compared.
            value = list(value)
        return f"{value:.6g}" if isinstance(value, float) else super().repr1(value, level)


show = _Brief().repr
