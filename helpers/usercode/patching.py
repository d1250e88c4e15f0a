"""Replacing attributes of other libraries for the length of a block.

A patch whose target is missing raises. Skipping it would leave the stock function running, and
give a wrong result in silence when a library renames something.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

# The original function, which `Patches.wrap` passes to its replacement.
Stock = Callable[..., Any]


class Patches(ExitStack):
    """Replacements that are undone when this closes, or kept for good if it never does."""

    def __init__(self) -> None:
        super().__init__()
        self._open = True
        self.callback(setattr, self, "_open", False)

    def set(self, owner: object, name: str, value: object) -> None:
        _require(owner, name)
        self.add(owner, name, value)

    def add(self, owner: object, name: str, value: object) -> None:
        """Set an attribute that need not exist yet."""
        self.enter_context(patch.object(owner, name, value, create=True))

    def wrap(
        self,
        owner: object,
        name: str,
        change: Callable[..., object],
        *aliases: object,
        since: str = "",
    ) -> None:
        """Turn a call of `owner.name(...)` into `change(stock, ...)`.

        `aliases` are other modules that export the same function. `since` is the version of
        PyTorch that added the name: an older one may lack it.
        """
        if since and not hasattr(owner, name) and torch.__version__ < since:
            return
        _require(owner, name)
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def wrapper(*args: object, **kwargs: object) -> object:
            # A module that did `from torch.cuda import ...` in the block keeps this wrapper.
            return change(stock, *args, **kwargs) if self._open else stock(*args, **kwargs)

        for place in (owner, *aliases):
            self.set(place, name, wrapper)

    def before(
        self, owner: object, name: str, watch: Callable[..., object], *aliases: object
    ) -> None:
        """Call `watch(...)` before each call of `owner.name(...)`, with the same arguments."""

        def watch_and_call(stock: Stock, /, *args: object, **kwargs: object) -> object:
            watch(*args, **kwargs)
            return stock(*args, **kwargs)

        self.wrap(owner, name, watch_and_call, *aliases)

    def after(self, owner: object, name: str, watch: Callable[..., object]) -> None:
        """Call `watch(self)` after each call of a method, such as a class's `__init__`."""

        def call_and_watch(stock: Stock, /, *args: object, **kwargs: object) -> object:
            result = stock(*args, **kwargs)
            watch(args[0])
            return result

        self.wrap(owner, name, call_and_watch)


def _require(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        raise AttributeError(
            f"Batch Lab must replace {getattr(owner, '__name__', owner)}.{name}, and the installed "
            "version has no such name. Run `batchlab doctor`, which names the tested versions."
        )


def caller_of_patch() -> FrameType:
    """From inside the `change` of `Patches.wrap`, find who called the wrapped function."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    return frame
