"""`record_collectives`: a rank's own list of what it sends."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist

from helpers.workers.collectives import operators


@dataclass(frozen=True)
class Collective:
    """One recorded call. `nbytes` is the size of this rank's tensor, not the network's traffic.

    For `all_gather` that is the rank's own shard, and for `reduce_scatter` the whole input.
    """

    name: str
    nbytes: int


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """In a rank, list the collectives that the block issues, those of DDP and FSDP2 included."""
    if not dist.is_initialized():
        raise RuntimeError(
            "record_collectives() works in a rank. Put it inside the function that you launch."
        )
    log: list[Collective] = []

    def record(call: operators.OperatorCall) -> None:
        values = (tensor._values() if tensor.is_sparse else tensor for tensor in call.tensors)
        log.append(Collective(call.name, sum(tensor.nbytes for tensor in values)))

    with operators.listening(record):
        yield log
