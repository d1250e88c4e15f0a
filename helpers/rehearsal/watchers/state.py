"""What the watchers of one process share, and the small tools that they all use."""

import dataclasses
import sys
import threading
import time
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from helpers.findings.codes import name_place
from helpers.rehearsal import events
from helpers.usercode import ownership
from helpers.workers.errors import Place

Stock = Callable[..., Any]  # The original function, which `Patches.wrap` passes to its patch.


class Training:
    """How far this process's training has come."""

    def __init__(self, plan: events.Plan) -> None:
        self.plan = plan
        self.steps = 0
        self.backwards = self.backwards_since_step = 0
        self.pending = events.Backward()  # Sent if a backward pass follows, and otherwise dropped.
        self.only_evaluated = False  # Whether the pending batches have only been evaluated.
        self.trained_epochs: set[int] = set()
        self.trained_datasets: set[int] = set()  # By id.
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.models: list[torch.nn.Module] = []
        self.collectives: Sized = []
        # Watchers add to these what has to run before each fetch from a loader, or backward pass.
        self.before_fetch: list[Callable[[], None]] = []
        self.before_backward: list[Callable[[], None]] = []
        # And before an optimizer's step or the run's end. By then, a save is complete.
        self.after_saving: list[Callable[[], None]] = []
        # And once, when the training is over and nothing that they do can change it.
        self.after_training: list[Callable[[], None]] = []
        self._noticed: set[events.Observation] = set()
        self._thread = threading.local()

    def send(self, event: Any) -> None:
        events.send(self.plan, event)

    def notice(self, what: str, detail: str = "", line: str | None = None) -> None:
        """Send an observation to the caller, unless the same one has been sent already."""
        if (noticed := events.Observation(what, detail, line)) not in self._noticed:
            self._noticed.add(noticed)
            self.send(noticed)

    def is_in(self, activity: str) -> bool:
        """Say whether this thread is in a "load", a "collate", a "forward" or a "backward"."""
        return getattr(self._thread, activity, False)

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        before = self.is_in(activity)
        setattr(self._thread, activity, True)
        try:
            yield
        finally:
            setattr(self._thread, activity, before)

    def note_saves(self) -> None:
        for note in self.after_saving:
            note()

    def finish_training(self) -> None:
        self.note_saves()
        while self.after_training:
            self.after_training.pop()()

    def end(self, last_event: Any) -> NoReturn:
        """Send the last event, and wait to be killed.

        Exiting would break the connections of the ranks that are still at work.
        """
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "flush") and not getattr(stream, "closed", False):
                stream.flush()
        # A rank that gets its batches from rank 0 cannot know that we have emptied an epoch.
        is_fed = self.steps >= self.plan.steps and not self.trained_epochs
        if is_fed and (self.plan.scratch / "empty-epochs").exists():
            last_event = events.Stopped()
        if not isinstance(last_event, events.Crashed):
            self.finish_training()
        self.send(last_event)
        while True:
            time.sleep(60)


def users_place() -> Place | None:
    frame = ownership.users_frame(sys._getframe(1))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def users_frames() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if ownership.is_users(frame.f_code.co_filename)]


def is_called_by_user() -> bool:
    """Whether the user's own line made this call, and not PyTorch or a library on its behalf."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(f for f in frames if not f.f_code.co_filename.startswith(ownership.HELPERS))
    return ownership.is_users(caller.f_code.co_filename)


def users_line() -> str | None:
    return name_place(users_place())


def plain_name(name: str) -> str:
    """Leave out what DDP, DataParallel, `torch.compile` and FSDP add to a name."""
    wrappers = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part and part not in wrappers)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    parts = value if isinstance(value, list | tuple) else []
    return [tensor for part in parts for tensor in tensors_in(part)]


def digest(tensor: Tensor) -> int:
    """A checksum of every bit. Unlike a sum, it changes when values swap places or cancel."""
    flat = tensor.detach().to_dense().reshape(-1).contiguous()
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0


def local_part(tensor: Any) -> Tensor:
    """Return this rank's part of a `DTensor`, as FSDP2 holds them. It causes no collective."""
    return tensor.detach().to_local() if hasattr(tensor, "placements") else tensor.detach()


def describe_rows(batch: Any, dim: int = 0) -> tuple[int | None, list[int]]:
    """Return the number of samples in a batch of tensors, and a digest of each."""
    tensors = [t for t in tensors_in(batch) if t.dim() > dim and is_plain(t)]
    if not tensors:
        return None, []
    size = tensors[0].size(dim)
    columns = [map(digest, t.detach().unbind(dim)) for t in tensors if t.size(dim) == size]
    return size, [hash(row) for row in zip(*columns, strict=True)]


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, has values, and is not a `DTensor`."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and not hasattr(tensor, "placements")
