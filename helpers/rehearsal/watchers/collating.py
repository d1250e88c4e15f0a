"""Watching a batch being loaded, in whichever process loads it."""

from dataclasses import dataclass
from typing import Any

from torch.utils import data

from helpers.rehearsal import events
from helpers.rehearsal.replay import pack_samples
from helpers.rehearsal.watchers.randomness import LoadingDraws
from helpers.usercode.samples import fingerprint
from helpers.usercode.tensors import describe_rows


@dataclass(frozen=True)
class Loaded:
    """A batch, with what was seen while it was loaded."""

    batch: object
    size: int | None
    worker: int | None
    draws: list[events.Draw]
    digests: list[int]  # Of a stream's samples.
    packed: bytes | None  # The samples themselves, for the first step's record.


class Collate:
    """Stands in for a loader's `collate_fn`, and returns each batch as a `Loaded`.

    It runs wherever the batch is loaded, so what it sees in a worker travels back with the batch.
    """

    def __init__(self, loader: data.DataLoader, packs: bool) -> None:
        self._packs, self._is_stream = packs, isinstance(loader.dataset, data.IterableDataset)
        self._collate, self._start_worker = loader.collate_fn, loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._draws = None if loader.num_workers else LoadingDraws(loader.dataset)

    def start_worker(self, worker: int) -> None:
        if self._start_worker:
            self._start_worker(worker)
        self._draws = LoadingDraws(data.get_worker_info().dataset)  # type: ignore[union-attr]

    def start(self) -> None:
        if self._draws:
            self._draws.start()

    def __call__(self, fetched: Any) -> Loaded:
        size = len(fetched) if self._batched and isinstance(fetched, list) else None
        # Before `collate_fn`, which may change the samples, and pads each to its neighbours.
        packed = pack_samples(fetched) if self._packs else None
        digests = list(map(fingerprint, fetched)) if size and self._is_stream else []
        batch, worker = self._collate(fetched), data.get_worker_info()
        if size is None:
            size, digests = describe_rows(batch)
        draws = self._draws.finish() if self._draws else []
        return Loaded(batch, size, worker and worker.id, draws, digests, packed)  # type: ignore[arg-type]
