"""Predictions at many batch sizes, for the price of three."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn

from helpers.emulation.shapes import map_tensors, tensors_in, without_data
from helpers.memory.events import Event
from helpers.memory.prediction import Prediction, predict, replay

_PROBES = (2, 3, 5)
_LARGEST = 2**31


class Sweep:
    """One set-up at any per-device batch: `Sweep(model, batch, ...)(64)` is a `Prediction`.

    The arguments are `predict`'s. `batch` has its samples along dimension 0, or else is a
    function that makes a batch of a given number of samples.
    If three small steps show that each tensor grows in a straight line with the batch, other
    steps are worked out from them, in milliseconds. If not, each is traced.
    """

    def __init__(self, model: nn.Module, batch: Any, **options: Any) -> None:
        self._model, self._options = model, options
        self._batch_of = batch if callable(batch) else _resizer(batch)
        self._chunks = options.get("devices", 1) if options.get("strategy") == "dp" else 1
        self._base, *others = map(self._trace, _PROBES)
        self._slopes = _slopes(self._base, *others)
        self._at = lru_cache(maxsize=64)(self._work_out)

    def __call__(self, per_device_batch: int) -> Prediction:
        if per_device_batch < 1 or per_device_batch != int(per_device_batch):
            raise ValueError(f"the batch must be a whole number from 1, not {per_device_batch!r}")
        return self._at(int(per_device_batch))

    def __repr__(self) -> str:
        return f"Sweep({type(self._model).__name__})"

    def largest_batch(self, nbytes: float) -> int:
        """Find the largest per-device batch whose `peak_allocated` fits; 0 if none does.

        A real card needs room besides, for what a prediction leaves out.
        """

        def peak(size: int) -> int:
            try:
                return self(size).peak_allocated
            except ValueError:
                if size > 1:
                    raise
                return self(2).peak_allocated  # BatchNorm may refuse a single sample.

        too_large = 2
        while too_large < _LARGEST and peak(too_large) <= nbytes:
            too_large *= 4
        return bisect_right(range(1, too_large), nbytes, too_large // 4, key=peak)

    def _trace(self, size: int) -> Prediction:
        return predict(self._model, self._batch_of(size * self._chunks), **self._options)

    def _work_out(self, size: int) -> Prediction:
        if self._slopes is None or size < _PROBES[0]:  # One sample needs no copy where two do.
            return self._trace(size)
        return replay(_extend(self._base, self._slopes, size), self._base.leaves_out)


def _resizer(batch: Any) -> Callable[[int], Any]:
    shapes = map_tensors(without_data, batch)
    lengths = [len(tensor) for tensor in tensors_in(shapes) if tensor.dim()]
    if not lengths:
        raise ValueError("the batch holds no tensor with a dimension for its samples")

    def resize(samples: int, tensor: Tensor) -> Tensor:
        per_sample = tensor.dim() and len(tensor) == lengths[0]
        return tensor.new_empty(samples, *tensor.shape[1:]) if per_sample else tensor

    return lambda samples: map_tensors(partial(resize, samples), shapes)


def _slopes(first: Prediction, second: Prediction, third: Prediction) -> list[int] | None:
    if len(first.events) != len(second.events):
        return None
    slopes = [b.nbytes - a.nbytes for a, b in zip(first.events, second.events, strict=True)]
    return slopes if _extend(first, slopes, _PROBES[2]) == third.events else None


def _extend(base: Prediction, slopes: list[int], size: int) -> list[Event]:
    more = size - _PROBES[0]
    return [
        Event(event.tensor, event.nbytes + slope * more, *event[2:]) if slope else event
        for event, slope in zip(base.events, slopes, strict=True)
    ]
