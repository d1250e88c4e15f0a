"""Do the ranks, and a stream's loader workers, get different samples?"""

import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import data
from torch.utils.data._utils import worker as loader_worker

from helpers.auditing.loading import assumes_distributed_sampler, copy_of, sampler_of
from helpers.emulation.cuda_tensors import redirect_cuda
from helpers.findings import rules
from helpers.findings.codes import finding
from helpers.findings.outcome import Outcome
from helpers.memory.meta_cuda.groups import pretend_process_group
from helpers.usercode.generators import seed_everything
from helpers.usercode.launchers import torchrun_variables
from helpers.usercode.samples import fingerprint

_READ = 16
_RANKS = "Whether ranks get different samples"
_WORKERS = "Whether loader workers get different samples"
_ABOUT_RANKS = re.compile(r"(^|_)(rank|world_size|replicas|shards?|process_index|distributed)($|_)")


def check_ranks(loader: data.DataLoader, devices: int, outcome: Outcome) -> bool:
    """Ask the sampler or stream what it would give two ranks. Return whether it shards itself."""
    source = sampler_of(loader)
    name = type(source).__name__
    if isinstance(source, data.SubsetRandomSampler):
        why = f"a {name} does not shard. We assumed DistributedSampler(Subset(dataset, indices))"
        outcome.skip(_RANKS, f"{why} in its place. Without that, ranks share their samples")
    if isinstance(source, data.DistributedSampler) or assumes_distributed_sampler(loader):
        return False
    try:
        seen = [_first_samples(loader, rank, devices) for rank in (0, 1)]
        follows_seed = _first_samples(loader, 1, devices, seed=1) != seen[1]
    except Exception as error:
        outcome.skip(_RANKS, f"reading the {name} as one of {devices} ranks raised {error!r}")
        return False
    if seen[0] != seen[1]:
        return True

    kind = "stream" if source is loader.dataset else "sampler"
    if isinstance(source, data.WeightedRandomSampler):
        kind = "weighted"
    found = rules.same_samples(seen, source=kind)
    # We hold one object, while each rank of a real job builds its own, perhaps differently.
    attributes = getattr(source, "__dict__", {})
    if told := next(filter(_ABOUT_RANKS.search, attributes), None):
        why = f"this {name} was given its `{told}` when it was built, so we see only one rank's"
        outcome.skip(_RANKS, f"{why} samples. `rehearse` runs your script, and sees them all")
    elif not found:
        outcome.skip(_RANKS, f"the first samples of this {name} are too much alike to tell")
    elif follows_seed or any(isinstance(part, torch.Generator) for part in attributes.values()):
        why = f"with one seed on every rank, this {name} gives all of them the same samples"
        fix = found[0].fix if kind == "weighted" else "Shard it, or seed it with seed + rank"
        outcome.skip(_RANKS, f"{why} (same-samples), and the audit cannot see your seeds. {fix}")
    else:
        fix = f"{found[0].fix} If your script builds a different {name} on each rank, check it "
        outcome.findings.append(found[0].with_fix(f"{fix}with `rehearse`."))
    return False


def check_workers(loader: data.DataLoader, outcome: Outcome) -> None:
    """Report a stream that gives every loader worker the same samples."""
    # Each loader worker runs the whole of a stream's `__iter__`, unless that asks who it is.
    if not isinstance(loader.dataset, data.IterableDataset) or loader.num_workers < 2:
        return
    try:
        # A DataLoader gives each worker its own seed.
        seen = [_first_samples(loader, 0, 1, seed=worker, worker=worker) for worker in (0, 1)]
    except Exception as error:
        outcome.skip(_WORKERS, f"reading the stream as a loader worker raised {error!r}")
        return
    if rules.same_samples(seen):
        problem = (
            f"Each of the loader's {loader.num_workers} workers reads the same stream, so every "
            f"sample comes {loader.num_workers} times in an epoch."
        )
        fix = "In __iter__, split the samples by torch.utils.data.get_worker_info()."
        outcome.findings.append(finding("same-samples", problem, fix))


def _first_samples(
    loader: data.DataLoader, rank: int, ranks: int, seed: int = 0, worker: int | None = None
) -> list[Hashable]:
    """Return what tells apart the first samples that one rank, or one of its workers, would get."""
    source = copy_of(sampler_of(loader), loader)
    seed_everything(seed)
    with (
        pretend_process_group(ranks, rank),
        patch.dict(os.environ, torchrun_variables(rank, ranks)),
        redirect_cuda(),
        nullcontext() if worker is None else _as_loader_worker(loader, source, worker),
    ):
        if sampler_of(loader) is loader.batch_sampler:
            source = chain.from_iterable(source)
        return [fingerprint(item) for item in islice(source, _READ)]


@contextmanager
def _as_loader_worker(loader: data.DataLoader, dataset: Any, number: int) -> Iterator[None]:
    """Make `get_worker_info()` answer as in one of the loader's workers, and start no process.

    PyTorch's `_worker_loop` sets the same global, and then calls `worker_init_fn`.
    """
    info = loader_worker.WorkerInfo(
        id=number, num_workers=loader.num_workers, seed=number, dataset=dataset
    )
    with patch.object(loader_worker, "_worker_info", info):
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(number)
        yield
