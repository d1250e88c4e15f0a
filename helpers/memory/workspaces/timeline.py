"""Putting a kernel's own buffers in between the events of a trace."""

from collections.abc import Callable, Sequence
from itertools import count

from helpers.memory.events import Event
from helpers.memory.gpus import GPU
from helpers.memory.workspaces.calls import Call


class Timeline:
    """Copies a trace's events in order, and lets rules add theirs in between.

    A rule calls `result`, `hold`, `scratch` and `keep` in the order in which its kernel allocates.
    """

    call: Call

    def __init__(self, events: Sequence[Event], gpu: GPU) -> None:
        self.gpu = gpu
        self._source, self._copied = events, 0
        self._events: list[Event] = []
        self._numbers = count(max(event.tensor for event in events) + 1)
        self._held: list[Event] = []
        self._kept: set[object] = set()
        self._enlarged: dict[int, int] = {}  # Results that CUDA gives more bytes, by number.

    def replay(self, call: Call, rule: Callable[..., None]) -> None:
        self._copy_until(call.start)
        self.call = call
        rule(self, *call.args)
        self.results()
        while self._held:
            self._release(self._held.pop())

    def finish(self) -> list[Event]:
        self._copy_until(len(self._source))
        return self._events

    def result(self, nbytes: int = 0) -> None:
        """Allocate the operator's next result, with a storage of `nbytes` if that is given."""
        if self._copied < self.call.stop:
            if nbytes:
                self._enlarged[self._source[self._copied].tensor] = nbytes
            self._copy_until(self._copied + 1)

    def results(self) -> None:
        """Allocate the results that are left."""
        self._copy_until(self.call.stop)

    def hold(self, nbytes: int, what: str = "") -> None:
        """Allocate a buffer that lives until the operator returns."""
        if nbytes:
            self._held.append(self._allocate(nbytes, what))

    def scratch(self, nbytes: int, what: str = "") -> None:
        """Allocate a buffer, and release it before the operator's next allocation."""
        if nbytes:
            self._release(self._allocate(nbytes, what))

    def keep(self, key: object, nbytes: int, what: str) -> None:
        """Allocate a buffer that is never released, the first time that `key` is seen."""
        if key not in self._kept:
            self._kept.add(key)
            self._allocate(nbytes, what)

    def _allocate(self, nbytes: int, what: str) -> Event:
        name, phase, step = what or f"inside {self.call.name}", self.call.phase, self.call.step
        self._events.append(Event(next(self._numbers), nbytes, "workspaces", phase, name, step))
        return self._events[-1]

    def _release(self, event: Event) -> None:
        self._events.append(event._replace(nbytes=-event.nbytes, op=""))

    def _copy_until(self, stop: int) -> None:
        for event in self._source[self._copied : stop]:
            if event.tensor in self._enlarged:
                nbytes = self._enlarged[event.tensor]
                event = event._replace(nbytes=nbytes if event.nbytes > 0 else -nbytes)
            self._events.append(event)
        self._copied = stop
