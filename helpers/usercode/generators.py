"""One interface to the random generators of PyTorch, NumPy and Python."""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL = (random, np.random, torch.default_generator)  # The modules have a generator's methods.


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def state_of(generator: object) -> int:
    """Return a digest of a generator's state. `random` and `np.random` count as generators."""
    state = _get_state(generator)
    return zlib.crc32(state.numpy().data if torch.is_tensor(state) else pickle.dumps(state))


def random_state() -> list[int]:
    """Return the three global generators' states, in a form that can be compared."""
    return [state_of(generator) for generator in _GLOBAL]


@contextmanager
def random_state_kept(*others: object) -> Iterator[None]:
    """Put the three global generators, and any `others`, back to their states after the block."""
    before = [(generator, _get_state(generator)) for generator in (*_GLOBAL, *others)]
    try:
        yield
    finally:
        for generator, state in before:
            _set_state(generator, state)


def seed_everything(seed: int) -> None:
    """Seed the three global generators. Unlike `torch.manual_seed`, this touches no GPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def generators_of(dataset: object) -> dict[str, object]:
    """Find the random generators that a data set holds, by the path of attributes to each."""
    return dict(_generators_in(dataset, "dataset", set()))


def _generators_in(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Search a data set's attributes, and its transforms', but not its long lists of samples."""
    if id(value) in seen or name.count(".") > 4 or isinstance(value, random.SystemRandom):
        return
    seen.add(id(value))
    if isinstance(value, GENERATORS):
        yield f"`{name}`", value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value if len(value) <= 32 else []):
            yield from _generators_in(item, f"{name}[{index}]", seen)
    elif not isinstance(value, type | ModuleType):
        for key, item in list(getattr(value, "__dict__", {}).items()):
            yield from _generators_in(item, f"{name}.{key}", seen)
