"""A rank tells the caller of each collective before it is issued, since a bad one may abort it."""

import functools
import math
import os
import sys
import weakref
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from helpers.usercode import ownership, source
from helpers.workers.collectives import operators, waits
from helpers.workers.messages import Call, DroppedRequest, NewGroup, Returned
from helpers.workers.pipes import Sender, encode

_REDUCTIONS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}  # type: ignore[attr-defined]
_DDP = (
    os.path.join(ownership.TORCH, "nn", "parallel", "distributed.py"),
    os.path.join(ownership.TORCH, "nn", "modules", "_functions.py"),  # SyncBatchNorm
)
_MOST_REMEMBERED = 4096


class _Arguments(NamedTuple):
    """What other ranks must agree with. It is a tuple because each call hashes it."""

    sizes: tuple[tuple[int, torch.dtype], ...]
    reduction: int
    root: int | None
    peer: int | None
    tag: int
    splits: tuple[tuple[int, ...], tuple[int, ...]]


class Announcer:
    """Tells the caller of this rank's collectives, new groups and dropped requests."""

    def __init__(self, caller: Sender) -> None:
        self._caller = caller
        # A training loop repeats a handful of calls, so each is described and pickled only once.
        self._encoded: dict[tuple[object, ...], bytes] = {}
        self._backward_passes = operators.count_backward_passes()
        self._passes_announced = 0
        # By the id of each request, until somebody waits for it.
        self._requests: dict[int, weakref.finalize[..., dist.Work]] = {}
        operators.intercept()
        operators.listeners.append(self._announce_call)
        operators.on_new_group(self._announce_group)
        for name in ("send", "recv", "recv_anysource"):
            self._watch_requests(name)
        waits.make_waits_visible(on_wait=self._note_wait)

    def returned(self, result: bytes) -> Returned:
        return Returned(result, self._new_backward_passes())

    def _watch_requests(self, method: str) -> None:
        """Report any request from this send or receive method that is freed before its `wait()`."""
        # gloo frees a message's buffer along with its request, so a dropped one never arrives.
        stock = getattr(dist.ProcessGroup, method)

        @functools.wraps(stock)
        def issue(*args: object, **kwargs: object) -> dist.Work:
            request = stock(*args, **kwargs)
            dropped = DroppedRequest(source.name_frame(sys._getframe()))
            self._requests[id(request)] = weakref.finalize(request, self._caller.send, dropped)
            return request

        setattr(dist.ProcessGroup, method, issue)

    def _note_wait(self, request: object) -> None:
        if finalizer := self._requests.pop(id(request), None):
            finalizer.detach()

    def _new_backward_passes(self) -> int:
        before, self._passes_announced = self._passes_announced, self._backward_passes()
        return self._passes_announced - before

    def _announce_group(self, name: str, members: list[int]) -> None:
        self._encoded.clear()  # After destroy_process_group, an old name can mean new members.
        self._caller.send(NewGroup(name, tuple(members), source.name_frame(sys._getframe())))

    def _announce_call(self, call: operators.OperatorCall) -> None:
        # Without this frame, which would hold itself, and so keep the call's tensors alive.
        group, stack = call.group, list(ownership.calling_frames())[1:]
        arguments = _arguments(call, group)
        backward = operators.in_backward(), self._new_backward_passes()
        # Hashing a code object reads all of it. Its file name and an offset are much quicker.
        place = [(f.f_code.co_filename, f.f_code.co_firstlineno, f.f_lasti) for f in stack]
        key = call.name, group.group_name, arguments, backward, *place
        if key not in self._encoded:
            if len(self._encoded) > _MOST_REMEMBERED:
                self._encoded.clear()
            self._encoded[key] = encode(_describe(call.name, group, arguments, stack, *backward))
        self._caller.send_encoded(self._encoded[key])


def _arguments(call: operators.OperatorCall, group: dist.ProcessGroup) -> _Arguments:
    named = call.arguments
    return _Arguments(
        sizes=tuple((tensor.numel(), tensor.dtype) for tensor in call.tensors),
        reduction=call.reduction,
        root=named.get("root_rank"),
        peer=named.get("dst", named.get("src")),
        tag=named.get("tag", 0),
        splits=_splits(call, group.size()) if call.name == "all_to_all" else ((), ()),
    )


def _splits(call: operators.OperatorCall, members: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Count the elements that an all_to_all sends to each member, and expects from each."""
    named = call.arguments

    def elements(side: str) -> tuple[int, ...]:
        if f"{side}_tensors" in named:
            return tuple(tensor.numel() for tensor in named[f"{side}_tensors"])
        tensor, rows = named[side], named[f"{side}_split_sizes"]
        if not rows:  # Then the tensor is split evenly.
            return (tensor.numel() // members,) * members
        return tuple(count * math.prod(tensor.shape[1:]) for count in rows)

    return elements("input"), elements("output")


def _describe(
    name: str,
    group: dist.ProcessGroup,
    arguments: _Arguments,
    stack: list[FrameType],
    in_backward: bool,
    backward_passes: int,
) -> Call:
    members = tuple(dist.get_process_group_ranks(group))
    peer = arguments.peer
    if peer is not None and 0 <= peer < len(members):
        peer = members[peer]  # The operator counts within the group.
    files = [frame.f_code.co_filename for frame in stack]
    users = [frame for frame in stack if ownership.is_users(frame.f_code.co_filename)]
    below_the_user = files[: stack.index(users[0])] if users else files
    return Call(
        name=name,
        payload=_payload(name, arguments, members),
        group=group.group_name,
        members=members,
        where=source.name_frame(stack[0]),
        stack=tuple((frame.f_code.co_filename, frame.f_lineno) for frame in users),
        peer=peer,
        tag=arguments.tag,
        sends=arguments.splits[0],
        receives=arguments.splits[1],
        by_ddp=in_backward or any(file in _DDP for file in below_the_user),
        in_backward=in_backward,
        backward_passes=backward_passes,
    )


def _payload(name: str, arguments: _Arguments, members: tuple[int, ...]) -> str:
    """Describe what must be the same on every rank, as in "8 x float32, op=MAX, to rank 0"."""
    sizes = [(count, str(dtype).removeprefix("torch.")) for count, dtype in arguments.sizes]
    if name == "all_to_all":  # Its sizes may differ between ranks, and are compared pair by pair.
        return ", ".join(sorted({dtype for _, dtype in sizes}))
    facts = [f"{count} x {dtype}" for count, dtype in sizes]
    if arguments.reduction:
        facts.append(f"op={_REDUCTIONS[arguments.reduction]}")
    if arguments.root is not None and 0 <= arguments.root < len(members):
        direction = "from" if name in ("broadcast", "scatter") else "to"
        facts.append(f"{direction} rank {members[arguments.root]}")
    return ", ".join(facts)
