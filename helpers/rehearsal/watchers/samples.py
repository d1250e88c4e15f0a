"""Telling which samples a loader's indices stand for."""

import operator
import time
import zlib
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
from torch.utils import data

from helpers.usercode.generators import generators_of, random_state_kept, seed_everything
from helpers.usercode.ownership import is_users
from helpers.usercode.samples import fingerprint, leaves

_FINGERPRINT_SAMPLES = 6
# A whole epoch is read only if it takes no more than this.
MOST_SAMPLES, MOST_SECONDS = 20_000, 3.0


def behind_subsets(dataset: Any, keys: Sequence[Any] = ()) -> tuple[Any, np.ndarray]:
    """Return the data set that any `Subset`s take from, and the indices that `keys` have in it."""
    while isinstance(dataset, data.Subset):
        keys, dataset = [dataset.indices[key] for key in keys], dataset.dataset
    return dataset, np.fromiter(map(_as_number, keys), np.int64, len(keys))


def _as_number(key: Any) -> int:
    try:
        return operator.index(key)
    except TypeError:  # A sampler may yield file names, or tuples.
        return zlib.crc32(repr(key).encode())


def samplers_of(loader: data.DataLoader) -> list[object]:
    """List a loader's samplers, the outermost first. Frameworks wrap one in another."""
    chain: list[object] = []
    inner: object = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while inner is not None and len(chain) < 8:
        chain.append(inner)
        wrapped = (getattr(inner, name, None) for name in ("batch_sampler", "sampler"))
        inner = next((sampler for sampler in wrapped if sampler is not None), None)
    return chain


def stream_shuffles(stream: object) -> bool:
    """Estimate whether an `IterableDataset` shuffles its samples."""
    # A stream has no sampler to ask. So see whether the user's methods name a way to shuffle.
    methods = (method for kind in type(stream).__mro__ for method in vars(kind).values())
    codes = [method.__code__ for method in methods if isinstance(method, FunctionType)]
    names = {name for code in codes if is_users(code.co_filename) for name in code.co_names}
    is_off = getattr(stream, "shuffle", None) is False
    return not is_off and not names.isdisjoint(("shuffle", "permutation", "randperm"))


def identify_dataset(dataset: Any) -> int | None:
    """Digest a few samples, leaving out the parts that augmentation changes.

    Equal indices are not equal samples if each rank has loaded its own shard. And equal samples
    look different after augmentation. So each is read twice from the same seed, and only the parts
    that come out the same count.
    """
    try:
        places = sorted({int(i) for i in np.linspace(0, len(dataset) - 1, _FINGERPRINT_SAMPLES)})
        with random_state_kept(*generators_of(dataset).values()):
            first, second = (_read_parts(dataset, places) for _ in range(2))
    except Exception:  # Its keys are not numbers, say. The report lists the samples as unchecked.
        return None
    stable = [part for part, again in zip(first, second, strict=False) if part == again]
    return hash((len(dataset), *stable)) if stable else None


def _read_parts(dataset: Any, places: list[int]) -> list[int]:
    seed_everything(0)
    return [fingerprint(part) for place in places for part in leaves(dataset[place])]


def read_contents(dataset: Any, keys: Sequence[object]) -> list[int] | None:
    """Digest each of these samples, with the same augmentation. None if that takes too long."""
    if len(keys) > MOST_SAMPLES:
        return None
    start, digests = time.process_time(), list[int]()
    try:
        with random_state_kept(*generators_of(dataset).values()):
            for key in keys:
                seed_everything(0)
                digests.append(fingerprint(dataset[key]))
                projected = (time.process_time() - start) * len(keys) / len(digests)
                if len(digests) >= _FINGERPRINT_SAMPLES and projected > MOST_SECONDS:
                    return None
    except Exception:  # A sample far ahead is broken, say. The rehearsal's steps never met it.
        return None
    return digests
