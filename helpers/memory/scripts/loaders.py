"""Giving a script its largest batch, at the size that is being tried, and a short validation."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.meta_cuda.shapes import map_tensors, resizer
from helpers.usercode.patching import Patches, Stock
from helpers.usercode.samples import largest_first, sample_bytes

_MOST_SAMPLES, _MOST_BYTES, _MOST_SECONDS = 2000, 2**28, 10
_ENOUGH_IF_EQUAL = 64
VALIDATION_BATCHES = 2
_LARGEST_REAL_BATCH = 2**26  # Bytes. A larger one repeats its values without copying them.


@dataclass(frozen=True)
class Survey:
    """The samples that were read from one loader, with the largest first."""

    samples: list[Any]
    batch_size: int
    note: str  # How far it looked, if the samples differ in size.


def _read_in_this_process(loader: DataLoader[object], **changes: object) -> Iterator[Any]:
    """Iterate over a copy of the loader that has no workers, and pins no memory."""
    plain = copy.copy(loader)
    vars(plain).update(num_workers=0, pin_memory=False, timeout=0, **changes)
    return _SingleProcessDataLoaderIter(plain)


def survey(loader: DataLoader[object]) -> Survey:
    """Read a loader's first samples, to find the largest and the batch size."""
    batches: list[list[object]] = []
    samples: list[object] = []
    sizes: list[int] = []
    deadline, how_far = time.monotonic() + _MOST_SECONDS, "this rank reads."
    for batch in _read_in_this_process(loader, collate_fn=lambda samples: samples):
        batches.append(list(batch) if loader.batch_sampler is not None else [batch])
        samples += batches[-1]
        sizes += map(sample_bytes, batches[-1])
        are_equal = len(sizes) >= _ENOUGH_IF_EQUAL and min(sizes) == max(sizes)
        most_bytes = _MOST_BYTES / 16 if are_equal else _MOST_BYTES  # Images are slow to read.
        if len(sizes) >= _MOST_SAMPLES or sum(sizes) > most_bytes or time.monotonic() > deadline:
            how_far = "were read first. A larger one needs more."
            break
    if not samples:
        raise PredictionError(
            "its DataLoader gives no batch. With drop_last, each rank needs a whole batch of data"
        )

    note = ""
    if min(sizes) != max(sizes):
        note = f"Samples differ in size. This batch has the largest of the {len(samples):,} that "
        note += how_far
    size = len(batches[0])
    if len({len(batch) for batch in batches[:-1]}) > 1:  # The sampler fills each to a budget.
        samples = max(batches, key=lambda batch: len(batch) * max(map(sample_bytes, batch)))
        size = len(samples)
    # The shortest comes second, since padding needs a mask, which can cost memory.
    first, *others = largest_first(sorted(samples, key=sample_bytes, reverse=True))
    return Survey([first, *others[-1:], *others[:-1]], loader.batch_size or size, note)


def make_batch(loader: DataLoader[object], found: Survey, size: int) -> object:
    """Collate a batch of `size` from the surveyed samples, starting with the largest."""
    # A `collate_fn` may change its samples. `deepcopy` would copy all that a tensor is a view of.
    fresh = partial(map_tensors, Tensor.clone)
    if loader.batch_sampler is None:  # Each sample is a whole batch already.
        return loader.collate_fn(fresh(found.samples[0]))
    is_large = size * sample_bytes(found.samples[0]) > _LARGEST_REAL_BATCH and size > 2
    samples = [fresh(one) for one in islice(cycle(found.samples), 2 if is_large else size)]
    batch = loader.collate_fn(samples)
    return resizer(batch)(size) if is_large else batch


class Batches(_SingleProcessDataLoaderIter):
    """A loader's iterator, whose batches can be replaced.

    `replacement()` gives a function that makes the next batch, or None for the real one. Once
    `count_steps()` has risen, the epoch does not end, so a few samples are enough for a prediction.
    """

    def __init__(
        self,
        loader: DataLoader[object],
        replacement: Callable[[], Callable[[], object] | None],
        count_steps: Callable[[], int],
    ) -> None:
        vars(self).update(vars(_read_in_this_process(loader)))
        self._replacement, self._count_steps = replacement, count_steps
        self._steps_before = count_steps()

    def _next_data(self) -> Any:
        if (make := self._replacement()) is None:
            return super()._next_data()
        if self._count_steps() == self._steps_before:
            self._next_index()  # It raises `StopIteration` at the end of the epoch.
        return make()


class Validation:
    """Counts the passes without gradients since the last backward pass, to cut them short."""

    def __init__(self) -> None:
        self.passes, self._patches = 0, Patches()

    def note_pass(self, module: nn.Module, may_reuse: bool) -> None:
        if not self.passes:
            self._model = module  # The outermost module is called first.
        self.passes += module is self._model
        # A validation that uses no DataLoader cannot be ended, but its results can be reused.
        if may_reuse and module is self._model and self.passes == VALIDATION_BATCHES + 1:
            self._patches.wrap(module, "forward", partial(_reuse_result, {}))

    def stop_reusing(self) -> None:
        self._patches.close()
        self._patches = Patches()


def _reuse_result(last: dict[str, object], stock: Stock, *args: object, **kw: object) -> object:
    """Call a module, unless it needs no gradient, and its last call had the same shapes."""
    if torch.is_grad_enabled():
        return stock(*args, **kw)
    key = str([x.shape if isinstance(x, Tensor) else id(x) for x in tree_leaves((args, kw))])
    if key not in last:
        last.clear()
        last[key] = stock(*args, **kw)
    return last[key]
