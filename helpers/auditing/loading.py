"""How the user's loader would fill an epoch, and its first samples, read without disturbing it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from math import ceil
from typing import Any

import torch
from torch.utils import data

from helpers.emulation.cuda_tensors import redirect_cuda
from helpers.memory.meta_cuda.groups import pretend_process_group
from helpers.usercode.samples import labels_of, sample_bytes, sizes_vary
from helpers.usercode.tensors import chunk_sizes

Samples = list[object]
Item = tuple[int, object]  # A sample's index, and the sample.

# Outside a job nobody can build a DistributedSampler without naming a rank. So a loader with one
# of these stands for the same loader with a DistributedSampler.
_PLAIN_SAMPLERS = data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler
_SURVEYED, _SURVEYED_AT_MOST, _SURVEYED_BYTES = 128, 1024, 32 * 2**20


@dataclass(frozen=True)
class Epoch:
    """How an epoch is shared among the devices. What depends on an unknown length is None."""

    shares: list[int]  # Of a full batch, for each device that gets samples.
    last_shares: list[int] | None = None
    batches: int | None = None  # On each device.
    padded_samples: int | None = None  # The data set's length, if DistributedSampler may pad it.


def sampler_of(loader: data.DataLoader) -> Any:
    """Return what chooses the samples: a sampler, the user's batch sampler, or the stream."""
    if isinstance(loader.dataset, data.IterableDataset):
        return loader.dataset
    batcher: Any = loader.batch_sampler
    return batcher.sampler if type(batcher) is data.BatchSampler else batcher


def assumes_distributed_sampler(loader: data.DataLoader) -> bool:
    return type(sampler_of(loader)) in _PLAIN_SAMPLERS


def plan_epoch(loader: data.DataLoader, strategy: str, devices: int, sharded: bool) -> Epoch:
    """Work out the batches that each device would get in an epoch.

    `sharded` says whether a stream or a custom sampler gives each rank only its own part.
    """

    def share_out(size: int) -> list[int]:
        return chunk_sizes(size, devices) if strategy == "dp" else [size] * devices

    batcher: Any = loader.batch_sampler
    if type(batcher) is not data.BatchSampler:
        return Epoch(share_out(max(first_batch_sizes(loader), default=1)))
    sampler, batch = sampler_of(loader), batcher.batch_size
    distributed = isinstance(sampler, data.DistributedSampler)
    try:
        with pretend_process_group(1):
            samples = len(loader.dataset if distributed else sampler)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return Epoch(share_out(batch))

    each, padded = samples, None
    if strategy != "dp" and distributed and sampler.drop_last:
        each = samples // devices
    elif strategy != "dp" and (distributed or assumes_distributed_sampler(loader)):
        each, padded = ceil(samples / devices), samples
    elif sharded:
        each = ceil(samples / devices)
    batches = each // batch if batcher.drop_last else ceil(each / batch)
    if batches == 0:
        raise ValueError(
            f"an epoch would have no step: each loader gets {each} samples, for batch_size={batch}"
        )
    last = batch if batcher.drop_last else each % batch or batch
    # The user's own sharding decides how the rest is shared, and each worker ends its own batches.
    in_workers = isinstance(sampler, data.IterableDataset) and loader.num_workers > 1
    unknown_end = in_workers or (sharded and samples % devices)
    last_shares = None if unknown_end else share_out(last)
    return Epoch(share_out(min(batch, each)), last_shares, batches, padded)


def first_batch_sizes(loader: data.DataLoader) -> list[int]:
    with pretend_process_group(1):
        return [len(batch) for batch in islice(copy_of(loader.batch_sampler, loader), 16)]


def copy_of(source: Any, loader: data.DataLoader) -> Any:
    """Copy a sampler or a stream, so that reading it leaves the user's generator as it was."""
    if not isinstance(source, data.IterableDataset):
        return copy.deepcopy(source, {id(loader.dataset): loader.dataset})
    parts = source, *vars(source).values()
    if not any(isinstance(part, Iterator | torch.Generator) for part in parts):
        return copy.copy(source)
    try:
        return copy.deepcopy(source)
    except TypeError:
        raise ValueError(
            "the data set can be read only once, so the audit would use up your samples. "
            "Open its source in __iter__."
        ) from None


class SampleReader:
    """Reads samples in an order that the loader might use, and only as many as are asked for."""

    def __init__(self, loader: data.DataLoader) -> None:
        self._source = _indexed_samples(loader)
        self._read: list[Item] = []
        self.has_read_all = False

    def first(self, count: int) -> list[Item]:
        """Return (index, sample) pairs. A tiny data set repeats, as it would with padding."""
        if count > len(self._read) and not self.has_read_all:
            # A stream may ask for its rank, or call `.cuda()`.
            with pretend_process_group(1), redirect_cuda():
                self._read += islice(self._source, count - len(self._read))
            self.has_read_all = len(self._read) < count
        if not self._read:
            raise ValueError("the loader yields no samples")
        return [self._read[position % len(self._read)] for position in range(count)]

    def samples(self, count: int) -> Samples:
        return [sample for _, sample in self.first(count)]

    def survey(self) -> Samples:
        """Read enough samples to find a large one, and more of them if their sizes vary."""
        self.first(2)
        self._read_up_to(_SURVEYED)
        if sizes_vary([sample for _, sample in self._read]):
            self._read_up_to(_SURVEYED_AT_MOST)
        return [sample for _, sample in self._read]

    def survey_labels(self) -> list[Item]:
        """Read enough samples to find one of a rare class, if the samples have labels."""
        if labels_of(self.samples(1)[0]):
            self._read_up_to(_SURVEYED_AT_MOST)
        return self._read

    def _read_up_to(self, most: int) -> None:
        mean_bytes = sum(sample_bytes(sample) for _, sample in self._read) / len(self._read)
        self.first(min(most, int(_SURVEYED_BYTES / mean_bytes)))


def _indexed_samples(loader: data.DataLoader) -> Iterator[Item]:
    """Yield the samples of all ranks with their indices, in an order that the loader might use."""
    dataset: Any = loader.dataset
    sampler = sampler_of(loader)
    if sampler is dataset:
        yield from enumerate(copy_of(dataset, loader))
        return
    indices: Any
    if isinstance(sampler, data.DistributedSampler):  # It would yield one rank's samples only.
        indices = data.RandomSampler(dataset) if sampler.shuffle else range(len(dataset))
    else:
        indices = chain.from_iterable(copy_of(loader.batch_sampler, loader))
    read_many = getattr(dataset, "__getitems__", None)
    for index in indices:
        yield index, read_many([index])[0] if read_many else dataset[index]
