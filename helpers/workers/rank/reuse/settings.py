"""State that lives in C, where `heap` cannot see it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setting:
    """One piece of state, with how to read it and, if possible, how to write it back.

    If a launch changes one that has no `write`, the rank is replaced.
    """

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    in_python: bool = False  # Then the rollback would erase the evidence, so it is read before.


def count_calls(owners: list[Any], name: str) -> Setting:
    """For a function whose effect cannot be read: make its number of calls the setting."""
    # A cache of size 0 keeps nothing and counts its calls, and adds no frame to tracebacks.
    counted = functools.lru_cache(maxsize=0)(getattr(owners[0], name))
    for owner in owners:
        setattr(owner, name, counted)
    return Setting(f"what {name} sets", lambda: counted.cache_info().misses)
