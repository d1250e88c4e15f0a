"""What the learner's loader would yield, and a few of its samples, read without disturbing it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data

from helpers.emulation.shapes import tensors_in


@dataclass(frozen=True)
class Epoch:
    """How an epoch falls on the devices. What depends on an unknown length is None."""

    strategy: str
    devices: int
    shares: list[int]  # Of a full batch, for each device that gets samples.
    last_shares: list[int] | None
    steps: int | None
    samples: int | None
    padding: int | None


def chunk_sizes(batch: int, devices: int) -> list[int]:
    return [len(part) for part in torch.empty(batch, device="meta").chunk(devices)]


def plan_epoch(loader: data.DataLoader[Any], strategy: str, devices: int) -> Epoch:
    def share_out(size: int) -> list[int]:
        return chunk_sizes(size, devices) if strategy == "dp" else [size] * devices

    batch, drop_last, samples = _settings(loader)
    if samples is None:
        return Epoch(strategy, devices, share_out(batch), None, None, None, None)
    each, padding = samples, 0
    if strategy == "ddp":
        trimmed = isinstance(loader.sampler, data.DistributedSampler) and loader.sampler.drop_last
        each = samples // devices if trimmed else -(-samples // devices)
        padding = max(0, each * devices - samples)
    steps = each // batch if drop_last else -(-each // batch)
    if steps == 0:
        raise ValueError(
            f"an epoch would have no step: each loader gets {each} samples, for batch_size={batch}"
        )
    last = batch if drop_last else each % batch or batch
    stream = isinstance(loader.dataset, data.IterableDataset)
    if stream and (padding or loader.num_workers > 1):  # Its own sharding decides how it ends.
        return Epoch(strategy, devices, share_out(min(batch, each)), None, steps, samples, None)
    shares = share_out(min(batch, each))
    return Epoch(strategy, devices, shares, share_out(last), steps, samples, padding)


def _settings(loader: data.DataLoader[Any]) -> tuple[int, bool, int | None]:
    """Return the batch size, `drop_last`, and the samples in an epoch."""
    batcher: Any = loader.batch_sampler
    if batcher is None:
        raise ValueError(
            "the loader has batch_size=None, so its batches cannot be shared out. Give it a data "
            "set of single samples, and a batch_size."
        )
    if type(batcher) is not data.BatchSampler:
        return len(next(iter(_copied(batcher, loader)), [])) or 1, False, None
    whole = isinstance(loader.dataset, data.IterableDataset) or isinstance(
        batcher.sampler, data.DistributedSampler
    )
    try:
        samples = len(loader.dataset if whole else batcher.sampler)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        samples = None
    return batcher.batch_size, batcher.drop_last, samples


def _copied(source: Any, loader: data.DataLoader[Any]) -> Any:
    """Copy a sampler with its generator, but not its data set."""
    return copy.deepcopy(source, {id(loader.dataset): loader.dataset})


def read_samples(loader: data.DataLoader[Any]) -> Iterator[tuple[int, Any]]:
    """Yield (index, sample) in an order that the loader might use, reading only on demand."""
    dataset: Any = loader.dataset
    if isinstance(dataset, data.IterableDataset):
        yield from enumerate(_restartable(dataset))
        return
    indices: Any = chain.from_iterable(_copied(loader.batch_sampler, loader))
    if isinstance(loader.sampler, data.DistributedSampler):  # It would yield one rank's only.
        indices = torch.randperm(len(dataset)) if loader.sampler.shuffle else range(len(dataset))
        indices = map(int, islice(indices, len(dataset)))
    for index in indices:
        batched = getattr(dataset, "__getitems__", None)
        yield index, batched([index])[0] if batched else dataset[index]


def _restartable(stream: data.IterableDataset[Any]) -> data.IterableDataset[Any]:
    if not any(
        isinstance(part, Iterator | torch.Generator) for part in (stream, *vars(stream).values())
    ):
        return copy.copy(stream)
    try:
        return copy.deepcopy(stream)
    except TypeError:
        raise ValueError(
            "the data set can be read only once, so the audit would use up your samples. "
            "Open its source in __iter__."
        ) from None


def sample_bytes(sample: Any) -> int:
    parts = sample if isinstance(sample, list | tuple) else [sample]
    return len(parts) + sum(tensor.nbytes for tensor in tensors_in(sample))
