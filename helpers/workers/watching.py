"""A rank's side of the diagnosis: it announces each collective, and says what it is doing."""

import os
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from helpers.workers import collectives, source, store
from helpers.workers.messages import Call, Position, Sender, frame

# A thread whose innermost frame is in one of these, and that uses no CPU, waits for other ranks.
_COMMUNICATING = (
    *(
        source.TORCH + os.path.join(*part.split())
        for part in ("distributed", "autograd", "nn parallel")
    ),
    store.__file__,
    __file__,
)
_REDUCTIONS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}  # type: ignore[attr-defined]
_MOST_REMEMBERED = 4096


def announce_collectives(caller: Sender) -> None:
    """Tell the caller of each collective before it is issued, since a bad one may abort us."""
    known: dict[tuple[Any, ...], bytes] = {}  # A training loop repeats a handful of calls.

    def announce(
        name: str, tensors: list[torch.Tensor], must_agree: bool, arguments: dict[str, Any]
    ) -> None:
        group, line = collectives.group_of(arguments), source.learners_frame(sys._getframe(1))
        sizes = tuple((t.numel(), t.dtype) for t in tensors) if must_agree else ()
        facts = (
            sizes,
            collectives.reduction_of(arguments),
            arguments.get("root_rank"),
            arguments.get("dst", arguments.get("src")),
            arguments.get("tag", 0),
        )
        key = name, facts, group.group_name, line and (line.f_code, line.f_lasti)
        if key not in known:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            known[key] = frame(("call", _describe(name, group, source.name_frame(line), *facts)))
        caller.send_framed(known[key])

    collectives.intercept()
    collectives.listeners.append(announce)
    _make_waits_visible()


def _describe(
    name: str,
    group: dist.ProcessGroup,
    where: str,
    sizes: tuple[tuple[int, torch.dtype], ...],
    reduction: int,
    root: int | None,
    peer: int | None,
    tag: int,
) -> Call:
    members = tuple(dist.get_process_group_ranks(group))
    facts = [f"{count} x {str(dtype).removeprefix('torch.')}" for count, dtype in sizes]
    if reduction:
        facts.append(f"op={_REDUCTIONS[reduction]}")
    if root is not None and 0 <= root < len(members):
        facts.append(f"{'from' if name in ('broadcast', 'scatter') else 'to'} rank {members[root]}")
    if peer is not None and 0 <= peer < len(members):
        peer = members[peer]
    return Call(name, ", ".join(facts), group.group_name, members, peer, tag, where)


def _make_waits_visible() -> None:
    """Give `work.wait()` a frame in this file, which tells it apart from a rank that sleeps."""
    stock_wait = dist.Work.wait

    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        return stock_wait(work, *args, **kwargs)

    dist.Work.wait = wait  # type: ignore[assignment, method-assign]


def position() -> Position:
    """Say what this rank's main thread is doing; called from another thread."""
    top = sys._current_frames()[threading.main_thread().ident or 0]
    communicating = top.f_code.co_filename.startswith(_COMMUNICATING)
    return Position(source.name_frame(top), communicating, time.process_time(), time.monotonic())
