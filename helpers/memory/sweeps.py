"""Predictions at many batch sizes, and the largest batch that fits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import nn

from helpers.guards.guarding import guarded
from helpers.memory.events import Event
from helpers.memory.gpus import GPU, find_gpu
from helpers.memory.meta_cuda.shapes import resizer
from helpers.memory.prediction import evaluate, fits_on
from helpers.memory.report import Prediction
from helpers.memory.step import TrainingStep
from helpers.memory.tracing import Trace, trace_step

# The sizes between which a `Sweep` tests for a line. It starts at two samples, because PyTorch
# skips some copies for a single one.
_SMALLEST, _DISTANT_SIZE = 2, 4099
_LARGEST = 2**31
_TRIED_ONE_BY_ONE = 48


class _NoLine(Exception):
    """Two traces differ by more than sizes that grow evenly with the batch."""


@dataclass(frozen=True)
class _TraceLine:
    """Two traces, between which every size is taken to grow in a straight line with the batch."""

    small: tuple[int, Trace]
    large: tuple[int, Trace]

    def at(self, size: int) -> Trace | None:
        """The trace at this batch size, or None if the two traces show that there is no line."""
        (start, first), (end, last) = self.small, self.large
        if len(first.events) != len(last.events) or len(first.calls) != len(last.calls):
            return None

        def between(a: Any, b: Any) -> Any:
            if a == b:
                return a
            if type(a) is type(b) is int and (b - a) % (end - start) == 0:
                return a + (b - a) // (end - start) * (size - start)
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                items = map(between, a, b)
                return tuple(items) if type(a) is tuple else type(a)(*items)
            raise _NoLine

        def event_between(a: Event, b: Event) -> Event:
            if a.tensor != b.tensor or a[2:] != b[2:]:
                raise _NoLine
            return Event(a.tensor, between(a.nbytes, b.nbytes), *a[2:])

        try:
            events = list(map(event_between, first.events, last.events))
            calls = list(map(between, first.calls, last.calls))
        except _NoLine:
            return None
        return replace(first, events=events, calls=calls)


class BatchSizes:
    """Predictions at any per-device batch, from a function that traces one size.

    Where `_line` is set, sizes on it are interpolated and not traced.
    """

    def __init__(self, trace: Callable[[int], Trace], gpu: GPU | None) -> None:
        self.gpu = gpu
        self._trace = lru_cache(maxsize=8)(trace)
        self._at = lru_cache(maxsize=64)(self._predict)
        self._line: _TraceLine | None = None

    def assume_line(self, size: int) -> None:
        """Interpolate from two samples and `size`. `largest_batch` still traces its answer."""
        size = max(size, _SMALLEST + 1)
        line = _TraceLine((_SMALLEST, self._trace(_SMALLEST)), (size, self._trace(size)))
        self._line = line if line.at(size + 1) else None

    def __call__(self, per_device_batch: int) -> Prediction:
        if per_device_batch < 1 or per_device_batch != int(per_device_batch):
            raise ValueError(f"the batch must be a whole number from 1, not {per_device_batch!r}")
        return self._at(int(per_device_batch))

    def largest_batch(self, nbytes: float | None = None) -> int:
        """Find the largest per-device batch that `.fits` on the GPU; 0 if none does.

        With `nbytes`, find the largest whose `peak_allocated` is at most that. This ignores
        fragmentation and the CUDA context, so a GPU of that size is not enough.
        """
        if nbytes is not None:
            return self._largest_under(nbytes)
        if self.gpu is None:
            raise ValueError("largest_batch needs a limit: pass gpu= to Sweep, or a byte count")
        size = self._largest_that_fits(self.gpu, self._largest_under(self.gpu.capacity))
        if self._line and size >= _SMALLEST and self._is_off_the_line(self._line, size):
            self._line = None
            self._at.cache_clear()
            return self.largest_batch()
        return size

    def _is_off_the_line(self, line: _TraceLine, size: int) -> bool:
        guess, traced = line.at(size), self._trace(size)
        return not guess or (guess.events, guess.calls) != (traced.events, traced.calls)

    def _predict(self, size: int) -> Prediction:
        trace = self._line.at(size) if self._line and size >= _SMALLEST else None
        return evaluate(trace or self._trace(size), self.gpu)

    def _predict_or_use_two(self, size: int) -> Prediction:
        """Predict this size or, if the model refuses a single sample, a batch of two."""
        try:
            return self(size)
        except ValueError:
            if size > 1:
                raise
            return self(2)  # BatchNorm may refuse a single sample.

    def _largest_under(self, nbytes: float) -> int:
        """Find the largest batch whose allocated peak is at most `nbytes`.

        Each try may cost a trace, so it aims where the last two tries point (the secant method).
        """

        def peak(size: int) -> int:
            return self._predict_or_use_two(size).peak_allocated

        if peak(_SMALLEST) > nbytes:
            return int(peak(1) <= nbytes)
        low, high = _SMALLEST, _LARGEST
        previous, size, tries = _SMALLEST, 8 * _SMALLEST, 0
        while high - low > 1:
            low, high = (size, high) if peak(size) <= nbytes else (low, size)
            slope = (peak(size) - peak(previous)) / (size - previous)
            aim = size + (nbytes - peak(size)) / slope if slope > 0 else float("inf")
            tries += high < _LARGEST
            if tries > 4 or (high < _LARGEST and slope <= 0):  # The peak is no line: bisect.
                aim = (low + high) / 2
            previous, size = size, int(max(low + 1, min(aim, high - 1, 16 * low)))
        return low

    def _largest_that_fits(self, gpu: GPU, upper: int) -> int:
        """Find the largest batch that the allocator has room for, searching down from `upper`.

        Fragmentation is erratic: a batch can fit where a smaller one does not. So the sizes just
        under `upper` are tried one by one, if a line between two traces can rule most of them out
        cheaply. A size is accepted only after its own prediction.
        """
        guide = self._line
        if guide is None and upper >= 4 * _SMALLEST:
            guide = _TraceLine((upper // 2, self._trace(upper // 2)), (upper, self._trace(upper)))

        def fits(size: int) -> bool:
            guess = guide.at(size) if guide and size >= _SMALLEST else None
            if guess is not None and not fits_on(gpu, guess):
                return False
            return bool(self._predict_or_use_two(size).fits)

        is_cheap = guide and guide.at(upper)
        found = _search_down(upper, fits, _TRIED_ONE_BY_ONE if is_cheap else 4)
        # The guide may have ruled out a size that fits.
        while found + 1 < _LARGEST and self._predict_or_use_two(found + 1).fits:
            found += 1
        return found


class Sweep(BatchSizes):
    """One set-up at any per-device batch: `Sweep(model, batch, ...)(64)` is a `Prediction`.

    The arguments are `predict`'s, and so are the results. `batch` has its samples along
    dimension 0, or else is a function that makes a batch of a given number of samples.

    A size is traced, unless it is safe to interpolate: no code outside PyTorch reads a size or a
    value, and a small, a second and a larger trace lie on one line. Then it takes milliseconds.
    """

    def __init__(
        self, model: nn.Module, batch: object, *, gpu: str | GPU | None = None, **options: Any
    ) -> None:
        super().__init__(self._trace_now, find_gpu(gpu))
        self._model, self._step = model, TrainingStep(**options)
        self._batch_of = batch if callable(batch) else resizer(batch)
        if self._trace(_SMALLEST).ignores_sizes_and_values and not callable(batch):
            self.assume_line(_SMALLEST + 1)
            self._extend_line(_DISTANT_SIZE)

    def __repr__(self) -> str:
        return f"Sweep({type(self._model).__name__})"

    def _trace_now(self, size: int) -> Trace:
        with guarded():
            batch = self._batch_of(size * self._step.chunks)
            return trace_step(self._model, batch, self._step, self.gpu)

    def _extend_line(self, size: int) -> None:
        """Trace this size. The line then reaches it, or else is not used again."""
        line, self._line = self._line, None
        if line is None or (expected := line.at(size)) is None:
            return
        try:
            traced = self._trace(size)
        except (RuntimeError, IndexError, ValueError):  # The model has a largest batch of its own.
            return
        if traced == expected:
            self._line = _TraceLine(line.small, (size, traced))

    def _predict(self, size: int) -> Prediction:
        if self._line and size > self._line.large[0]:
            self._extend_line(size)
        return super()._predict(size)


def _search_down(upper: int, fits: Callable[[int], bool], one_by_one: int) -> int:
    """Try a few sizes in turn, then take longer and longer strides, and bisect the last one."""
    size, stride = upper, 1
    while size > 0 and not fits(size):
        if upper - size >= one_by_one:
            stride *= 2
        size -= stride
    if size == upper:
        return size
    skipped = range(max(size, 0) + 1, size + stride)
    return max(size, 0) + bisect_left(skipped, True, key=lambda n: not fits(n))
