"""Watching each pass over a DataLoader, and ending it early."""

import itertools
import math
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils import data

from helpers.rehearsal import events
from helpers.rehearsal.watchers import samples
from helpers.rehearsal.watchers.collating import Collate, Loaded
from helpers.rehearsal.watchers.first_step import FirstStep
from helpers.rehearsal.watchers.state import Training, is_called_by_user, users_line
from helpers.usercode.generators import state_of
from helpers.usercode.patching import Patches, Stock
from helpers.workers import pickling

VALIDATION_BATCHES = 3
MOST_EMPTY_EPOCHS = 20
# Of a sampler that has a length, and of one that has none. That often has no end either.
MOST_INDICES, MOST_INDICES_UNSIZED = 2_000_000, 50_000


class Loaders:
    """Patches `DataLoader`, so that each pass over one is reported and can be cut short."""

    def __init__(self, training: Training, first_step: FirstStep) -> None:
        self.training, self.first_step = training, first_step
        self.epochs: list[_Epoch] = []
        self._fingerprinted: set[int] = set()
        self._empty_epochs = 0
        patches = training.patches
        patches.after(data.DataLoader, "__init__", _note_line)
        patches.wrap(data.DataLoader, "__iter__", self._start_epoch)
        patches.before(data.DistributedSampler, "__init__", self._see_sampler)
        patches.before(data.DistributedSampler, "set_epoch", self._see_set_epoch)
        self.training.before_fetch.append(self._drop_untrained)
        self.training.before_backward.append(self._mark_trained)
        self.training.after_training.append(self._read_whole_epochs)

    def _see_sampler(self, *args: object, **kwargs: object) -> None:
        if kwargs.get("rank", args[3] if args[3:] else None) is not None and is_called_by_user():
            self.training.observe("rank by hand", line=users_line())

    def _see_set_epoch(self, _sampler: data.DistributedSampler, epoch: int) -> None:
        self.training.observe("set_epoch", str(epoch))

    def _start_epoch(self, stock: Stock, loader: data.DataLoader) -> Iterator[object]:
        """Stand in for `iter(loader)`, with a sampler and a `collate_fn` that we watch."""
        if self.training.is_in("load"):  # A data set that reads from a loader of its own.
            return stock(loader)
        if self._is_past_the_last_step(loader):
            return self._empty_epoch()
        self._drop_untrained(restarted=loader)
        self.first_step.see_epoch(loader.dataset)
        for earlier in (e for e in self.epochs if e.loader.dataset is loader.dataset):
            earlier.rest = None  # Its workers end with it.
        self.epochs.append(epoch := _Epoch(self, loader))
        # The iterator takes these from the loader as it is made, so they are swapped only for that
        # moment. They are set in `vars`, since a DataLoader refuses a new sampler.
        swapped: dict[str, object] = {"collate_fn": epoch.collate}
        swapped["worker_init_fn"] = epoch.collate.start_worker
        if epoch.source != "stream":
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            swapped[name] = _ListedSampler(self, loader, getattr(loader, name))
        has_default_workers = loader.num_workers and loader.multiprocessing_context is None
        if has_default_workers and sys.platform == "linux":
            # Ranks from `mp.spawn` would spawn their workers too, which takes seconds for each.
            swapped["_DataLoader__multiprocessing_context"] = multiprocessing.get_context("fork")
        with patch.dict(vars(loader), swapped), _as_if_forking(), self.training.doing("load"):
            batches = stock(loader)
            kept = {name: value for name, value in vars(loader).items() if name not in swapped}
        vars(loader).update(kept)  # Such as the iterator that persistent workers belong to.
        if epoch.source == "stream":
            epoch.announce(shuffled=samples.stream_shuffles(loader.dataset))
            epoch.rest = batches
        return _WatchedIterator(epoch, batches)

    def _is_past_the_last_step(self, loader: data.DataLoader) -> bool:
        training = self.training
        trained = (self.epochs[number].loader.dataset for number in training.trained_epochs)
        return (
            training.steps >= training.plan.steps
            and any(loader.dataset is dataset for dataset in trained)
            and any(model.training for model in training.models)  # Otherwise it is evaluated.
        )

    def _empty_epoch(self) -> Iterator[object]:
        """Return an epoch with no batches, in place of one after the last step."""
        # Hurry the script towards its end, where many scripts save for the first time.
        self._empty_epochs += 1
        if self._empty_epochs == 1:
            self.training.finish_training()
            self.training.plan.set_flag("epochs-are-empty")
            self.training.send(events.Stopped(runs_empty_epochs=True))
        elif self._empty_epochs > MOST_EMPTY_EPOCHS:
            self.training.end(events.Stopped())
        return iter(())

    def _drop_untrained(self, restarted: data.DataLoader | None = None) -> None:
        """Forget the pending batches that no backward pass will use."""
        training = self.training
        if training.only_evaluated:
            for batch in training.pending.batches:
                self.epochs[batch.epoch].evaluated += 1
                training.observe("validation", str(batch.epoch))
            training.pending, training.only_evaluated = events.Backward(), False
        elif restarted is not None:  # After a look at one batch, or a pass to compute statistics.
            earlier = [self.epochs[batch.epoch] for batch in training.pending.batches]
            if any(epoch.ended or epoch.loader is restarted for epoch in earlier):
                training.pending = events.Backward()

    def _mark_trained(self) -> None:
        for batch in self.training.pending.batches:
            self.training.trained_epochs.add(batch.epoch)
            epoch = self.epochs[batch.epoch]
            self.training.trained_datasets.add(id(epoch.loader.dataset))
            if epoch.source != "stream" and id(epoch.dataset) not in self._fingerprinted:
                self._fingerprinted.add(id(epoch.dataset))
                with self.training.doing("load"):
                    digest = samples.identify_dataset(epoch.dataset)
                self.training.send(events.Fingerprint(id(epoch.dataset), digest))

    def _read_whole_epochs(self) -> None:
        """Read what the cuts left out, of one pass over each data set that a model has seen."""
        training, done = self.training, set[tuple[int, bool]]()
        if training.plan.resume_from or (training.plan.stop_after and training.plan.devices > 1):
            return
        self._drop_untrained()
        # A stream that came to its own end needs no more reading.
        for epoch in sorted(self.epochs, key=lambda epoch: epoch.was_cut is not False):
            is_trained = epoch.number in training.trained_epochs
            kind = id(epoch.loader.dataset), is_trained
            if kind not in done and (is_trained or epoch.evaluated) and epoch.can_be_read():
                done.add(kind)
                with training.doing("load"):
                    epoch.read_whole()


@contextmanager
def _as_if_forking() -> Iterator[None]:
    """Let a script for Linux start its loader's workers on macOS and Windows, which spawn them.

    A spawned worker would run the script again, and could not receive a lambda. So it is not told
    of the script, and gets the script's classes and functions by value, as it does a cell's.
    """
    with Patches() as patches:
        for name in ("__file__", "__spec__"):
            patches.add(sys.modules["__main__"], name, None)
        patches.add(ForkingPickler, "reducer_override", None)
        pickling.send_cell_classes_by_value()
        yield


def _note_line(loader: data.DataLoader) -> None:
    vars(loader)["made_at_line"] = users_line()


class _Epoch:
    """One pass over a loader: what it has given so far, and when to end it."""

    def __init__(self, loaders: Loaders, loader: data.DataLoader) -> None:
        self.training, self.loader = loaders.training, loader
        self.first_step = loaders.first_step
        self.number, self.steps_before = len(loaders.epochs), self.training.steps
        self.dataset = samples.behind_subsets(loader.dataset)[0]
        self.collate = Collate(loader, packs=self.first_step.is_on)
        self.samplers = samples.samplers_of(loader)
        self.source = "sampler"
        if isinstance(loader.dataset, data.IterableDataset):
            self.source = "stream"
        elif any(getattr(s, "replacement", False) is True for s in self.samplers):
            self.source = "weighted"
        self.length: int | None = None
        self.collectives_at_fetch: list[int] = []
        self.evaluated, self._backwards_before = 0, self.training.backwards
        self._cut_at: int | None = None  # In batches.
        self.was_cut: bool | None = None  # None until it has ended.
        self.keys: list[object] = []  # Of the whole pass, as the sampler gave them.
        self.indices: list[np.ndarray] = []  # Of each batch, in the data set behind any `Subset`.
        self.rest: Iterator[Loaded] | None = None  # Of a stream.
        self.digests: list[int] = []  # Of a stream's samples so far.

    @property
    def ended(self) -> bool:
        return self.was_cut is not None

    def announce(self, **facts: Any) -> None:
        line = vars(self.loader).get("made_at_line")
        if self.source != "stream" and isinstance(self.dataset, Sized):
            facts["dataset_length"] = len(self.dataset)
        self.training.send(
            events.Epoch(self.number, id(self.dataset), line, self.length, self.source, **facts)
        )

    def can_be_read(self) -> bool:
        if self.source == "stream":
            return self.was_cut is False or self.rest is not None
        return bool(self.length) and self.training.plan.devices > 1  # One device has its indices.

    def read_whole(self) -> None:
        """Send the whole pass's contents, unless they are too many or too slow to read."""
        batches, deadline = len(self.collectives_at_fetch), time.monotonic() + samples.MOST_SECONDS
        if self.source != "stream":
            if digests := samples.read_contents(self.loader.dataset, self.keys):
                self.training.send(events.WholeEpoch(self.number, digests, self.length or 0))
            return
        with suppress(Exception):  # What a stream raises far ahead is not the rehearsal's subject.
            for loaded in [] if self.rest is None or self.was_cut is False else self.rest:
                self.digests += loaded.digests
                batches += 1
                if len(self.digests) > samples.MOST_SAMPLES or time.monotonic() > deadline:
                    return
            self.training.send(events.WholeEpoch(self.number, self.digests, batches))

    def should_be_cut(self) -> bool:
        """Return whether to end this pass before its next batch."""
        plan, fetched = self.training.plan, len(self.collectives_at_fetch)
        left = math.inf if self.length is None else self.length - fetched
        if left == 0:
            return False
        if self.number not in self.training.trained_epochs:
            return plan.cut_validation and self.evaluated >= VALIDATION_BATCHES
        steps = self.training.steps - self.steps_before
        if self._cut_at is not None:
            return fetched >= self._cut_at
        if not plan.cut_training or self.training.backwards_since_step or not steps:
            return False
        if self.training.steps >= plan.steps:
            return True
        # Half of the steps go to each of two epochs. One more is allowed if it ends the epoch.
        if 2 * steps < plan.steps or left <= fetched / steps:
            return False
        # accelerate reads one batch ahead. Alone, it would make a step that the real run has not.
        each = (self.training.backwards - self._backwards_before) // steps
        self._cut_at = fetched + (each - 1) * (fetched == each * steps + 1 and each > 1)
        return fetched >= self._cut_at

    def end(self, cut: bool) -> None:
        if not self.ended:
            self.was_cut, counts = cut, self.collectives_at_fetch
            # DDP broadcasts its buffers at the first batch of a validation, but only there.
            communicates = len(counts) > 1 and len(self.training.collectives) > counts[:3][-1]
            self.training.send(events.EpochEnded(self.number, cut, len(counts), communicates))


class _ListedSampler:
    """Reads a sampler's whole epoch at its first batch, since few batches will be loaded."""

    def __init__(self, loaders: Loaders, loader: data.DataLoader, sampler: Any) -> None:
        self._loaders, self._loader, self._sampler = loaders, loader, sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[object]:
        # Persistent workers keep this object from their first epoch, so look the epoch up.
        epoch = next(e for e in reversed(self._loaders.epochs) if e.loader is self._loader)
        before, rest = state_of(torch.default_generator), iter(self._sampler)
        batches, keys, ends, size = [], epoch.keys, [0], None
        most = MOST_INDICES if isinstance(self._sampler, Sized) else MOST_INDICES_UNSIZED
        for batch in rest:
            batches.append(batch)
            is_list = isinstance(batch, list) or getattr(batch, "ndim", 0) > 0
            keys += list(batch) if is_list else [batch]
            ends.append(len(keys))
            size = len(batch) if is_list else None
            if len(keys) >= most:
                size = None
                break
        else:
            epoch.length = len(batches)
        drew = state_of(torch.default_generator) != before
        padding = [
            len(sampler.dataset)  # type: ignore[arg-type]
            for sampler in epoch.samplers
            if isinstance(sampler, data.DistributedSampler)
            and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]
            and len(sampler) == len(keys)
        ]
        # Not a subclass, which may leave samples out on purpose.
        stock: Any = next((s for s in epoch.samplers if type(s) is data.DistributedSampler), None)
        settings = ("rank", "seed", "epoch")
        indices = samples.behind_subsets(self._loader.dataset, keys)[1]
        epoch.indices = [indices[start:end] for start, end in itertools.pairwise(ends)]
        epoch.announce(
            indices=indices,
            follows_the_epoch=hasattr(epoch.samplers[-1], "set_epoch"),
            last_batch=size,
            shuffled=drew or any(map(_shuffles, epoch.samplers)),
            shared_out=None if stock is None else len(stock.dataset),
            sampler=None if stock is None else {name: getattr(stock, name) for name in settings},
            padded_from=padding[0] if padding else None,
        )
        epoch.collate.start()  # The sampler's draws are no augmentation.
        yield from itertools.chain(batches, rest)


def _shuffles(sampler: object) -> bool:
    return getattr(sampler, "shuffle", None) is True or "Random" in type(sampler).__name__


class _WatchedIterator:
    """The iterator that the script gets. It notes each batch, and ends early at a cut."""

    def __init__(self, epoch: _Epoch, batches: Iterator[Loaded]) -> None:
        self._epoch, self._batches = epoch, batches

    def __iter__(self) -> "_WatchedIterator":
        return self

    def __len__(self) -> int:
        return len(self._epoch.loader)

    def __getattr__(self, name: str) -> object:
        return getattr(self._batches, name)

    def __next__(self) -> object:
        epoch, training = self._epoch, self._epoch.training
        for prepare in training.before_fetch:
            prepare()
        if epoch.ended or epoch.should_be_cut():
            epoch.end(cut=True)
            raise StopIteration
        epoch.collate.start()
        with training.doing("load"):
            try:
                loaded = next(self._batches)
            except StopIteration:
                epoch.end(cut=False)
                raise
            batch = loaded.batch
            if epoch.first_step.is_on:
                batch = epoch.first_step.collate(epoch.loader, loaded.packed, batch)
        position = len(epoch.collectives_at_fetch)
        is_listed = position < len(epoch.indices)
        names = epoch.indices[position].tolist() if is_listed else loaded.digests
        epoch.digests += loaded.digests
        epoch.collectives_at_fetch.append(len(training.collectives))
        training.pending.batches.append(
            events.Batch(epoch.number, loaded.size, loaded.worker, loaded.draws, names, position)
        )
        return batch
