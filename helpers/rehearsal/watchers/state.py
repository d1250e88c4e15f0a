"""What the watchers of one process share: how far its training has come, and the user's lines."""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from types import FrameType
from typing import Literal, NoReturn

import torch

from helpers.findings.codes import name_place
from helpers.rehearsal import events
from helpers.usercode import ownership
from helpers.usercode.patching import Patches
from helpers.workers.errors import Place

Activity = Literal["load", "collate", "forward", "backward"]


class Training:
    """How far this process's training has come."""

    def __init__(self, plan: events.Plan) -> None:
        self.plan = plan
        self.patches = Patches()  # Never closed: the process ends with the rehearsal.
        self.steps = 0
        self.backwards = self.backwards_since_step = 0
        self.pending = events.Backward()  # Sent if a backward pass follows, and otherwise dropped.
        self.only_evaluated = False  # Whether the pending batches have only been evaluated.
        self.trained_epochs: set[int] = set()
        self.trained_datasets: set[int] = set()  # By id.
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.models: list[torch.nn.Module] = []
        self.collectives: Sized = []
        # Watchers add to these lists what has to run at each of these moments.
        self.before_fetch: list[Callable[[], None]] = []  # From a loader.
        self.before_backward: list[Callable[[], None]] = []
        self.after_saving: list[Callable[[], None]] = []  # Before a step, and at the run's end.
        self.after_training: list[Callable[[], None]] = []  # Once, when they can change nothing.
        self._observed: set[events.Observation] = set()
        self._thread = threading.local()

    def send(self, event: object) -> None:
        events.send(self.plan, event)

    def observe(self, what: events.Fact, detail: str = "", line: str | None = None) -> None:
        """Send an observation to the caller, unless the same one has been sent already."""
        if (observation := events.Observation(what, detail, line)) not in self._observed:
            self._observed.add(observation)
            self.send(observation)

    def observe_calls(self, owner: object, name: str, what: events.Fact) -> None:
        """Send the observation `what` when the script calls `owner.name`."""
        self.patches.before(owner, name, lambda *_, **__: self.observe(what))

    def is_in(self, *activities: Activity) -> bool:
        """Return whether this thread is doing any of these."""
        return any(getattr(self._thread, activity, False) for activity in activities)

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self.is_in(activity)
        setattr(self._thread, activity, True)
        try:
            yield
        finally:
            setattr(self._thread, activity, before)

    def note_saves(self) -> None:
        """Tell the watchers that any save which the script has begun is complete."""
        for note in self.after_saving:
            note()

    def finish_training(self) -> None:
        self.note_saves()
        while self.after_training:
            self.after_training.pop()()

    def end(self, last_event: events.Ending) -> NoReturn:
        """Send the last event, and wait to be killed.

        Exiting would break the connections of the ranks that are still at work.
        """
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "flush") and not getattr(stream, "closed", False):
                stream.flush()
        # A rank that gets its batches from rank 0 may crash when we empty rank 0's epoch.
        has_no_loader = self.steps >= self.plan.steps and not self.trained_epochs
        if has_no_loader and self.plan.has_flag("epochs-are-empty"):
            last_event = events.Stopped()
        if not isinstance(last_event, events.Crashed):
            self.finish_training()
        self.send(last_event)
        while True:
            time.sleep(60)


def users_frames() -> list[FrameType]:
    return [f for f in ownership.calling_frames() if ownership.is_users(f.f_code.co_filename)]


def users_place() -> Place | None:
    frame = ownership.users_frame(sys._getframe(1))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def users_line() -> str | None:
    return name_place(users_place())


def is_called_by_user() -> bool:
    """Return whether the user's own line made this call, and not a library on its behalf."""
    files = (frame.f_code.co_filename for frame in ownership.calling_frames())
    return ownership.is_users(next(f for f in files if not f.startswith(ownership.HELPERS)))


def calling_functions() -> list[str]:
    """Name each function on the stack, with its module and its class."""
    return [f"{ownership.module_of(f)}.{f.f_code.co_qualname}" for f in ownership.calling_frames()]


def plain_name(name: str) -> str:
    """Leave out what DDP, DataParallel, `torch.compile` and FSDP add to a name."""
    wrappers = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part and part not in wrappers)
