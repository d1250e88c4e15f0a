"""Everything that the caller and a rank say to each other."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from helpers.workers.logs import LoggerSettings

Stream = Literal["stdout", "stderr", "raw"]  # "raw" is what C code and child processes print.
StoreAction = Literal["set", "get", "add", "check", "delete"]


# From the caller to a rank.


@dataclass(frozen=True)
class Job:
    """Everything that a process needs to become a rank, besides its number."""

    call: bytes  # The pickled function and arguments.
    world_size: int
    backend: str
    start_method: str
    threads: int
    watch: bool  # Whether the ranks announce their collectives, so that hangs are found.
    cwd: str
    path: list[str]
    environ: dict[str, str]
    loggers: list[LoggerSettings]
    cell_sources: dict[str, Any]
    scratch: str  # A folder that the ranks make, and whoever outlives the other side removes.

    def crash_log(self, rank: int) -> str:
        """Return the file to which a rank writes its stack if it crashes."""
        return os.path.join(self.scratch, f"crash-{rank}.txt")


@dataclass(frozen=True)
class Start:
    """Follows the `Job`, which may be large, and so is pickled only once for all ranks."""

    rank: int


@dataclass(frozen=True)
class StoreAnswer:
    request_id: int
    value: bytes | int | None


@dataclass(frozen=True)
class AskStatus:
    """Asks for a `Status`."""


@dataclass(frozen=True)
class Reset:
    """Every rank has returned. Asks a warm rank to get ready for another launch."""


ToRank = Job | Start | StoreAnswer | AskStatus | Reset


# From a rank to the caller.


@dataclass(frozen=True)
class Ready:
    """The process group is up, and the function is about to start."""


@dataclass(frozen=True)
class Printed:
    stream: Stream
    text: str


@dataclass(frozen=True)
class Displayed:
    """What `display()` or `plt.show()` shows, by MIME type."""

    data: dict[str, object]


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Notice:
    """Why a launch takes long. Unlike a print, it is shown at once, whichever rank sends it."""

    text: str


@dataclass(frozen=True)
class StoreRequest:
    request_id: int
    action: StoreAction
    key: str
    value: Any  # Bytes for "set", a number for "add", and otherwise None.
    activity: str  # What the rank is doing, for the report if the key never comes.
    where: str


@dataclass(frozen=True)
class Call:
    """A collective, a send or a receive, as a rank announces it before issuing it."""

    name: str
    payload: str  # What must be the same on every rank: size, dtype, operation, root.
    group: str
    members: tuple[int, ...]
    where: str  # The user's innermost line, quoted.
    stack: tuple[tuple[str, int], ...] = ()  # File and line of the user's frames, innermost first.
    peer: int | None = None  # For send and recv. None in a recv from any rank.
    tag: int = 0
    sends: tuple[int, ...] = ()  # For all_to_all: how many elements go to each member.
    receives: tuple[int, ...] = ()  # For all_to_all: how many are expected from each member.
    by_ddp: bool = False  # DDP or SyncBatchNorm issued it, so the user's line does not name it.
    in_backward: bool = False
    backward_passes: int = 0  # How many this rank has begun since its previous call.

    def __str__(self) -> str:
        if self.name in ("send", "recv"):
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            tag = f", tag {self.tag}" if self.tag else ""
            direction = "to" if self.name == "send" else "from"
            return f"{self.name}({self.payload}, {direction} {peer}{tag})"
        if self.sends:
            sizes = f"sends {list(self.sends)}, expects {list(self.receives)}"
            return f"{self.name}({self.payload}, {sizes})"
        return f"{self.name}({self.payload})"


@dataclass(frozen=True)
class NewGroup:
    """A rank is about to create a process group. It need not be one of the members."""

    name: str
    members: tuple[int, ...]
    where: str


@dataclass(frozen=True)
class DroppedRequest:
    """The request of an isend or irecv was thrown away, and nobody had waited for it."""

    where: str


@dataclass(frozen=True)
class Status:
    """A rank's answer when asked what it is doing."""

    where: str
    communicating: bool  # Some thread is in code that may wait for other ranks.
    in_wait: bool  # Some thread is in a call that does nothing but wait for other ranks.
    working_threads: tuple[str, ...]  # Those that could still issue a call.
    main_thread_working: bool
    cpu_seconds: float
    when: float


@dataclass(frozen=True)
class Returned:
    result: bytes
    backward_passes: int = 0  # How many this rank has begun since its last call.
    reusable: bool = False  # It is a warm rank, and has left no thread or process running.


@dataclass(frozen=True)
class Failed:
    when: float
    lost_a_peer: bool  # Then some other rank failed first, and this error only follows from it.
    message: str
    reason: str = ""  # This and the next two become the fields of `WorkerError`.
    death: str = ""
    place: tuple[str, int] | None = None


@dataclass(frozen=True)
class ResetDone:
    problem: str  # Why the rank cannot be used again. Empty if it can.


@dataclass(frozen=True)
class Disconnected:
    """The rank's pipe has closed. The caller's own thread reports this."""


ToCaller = (
    Ready
    | Printed
    | Displayed
    | Progress
    | Notice
    | StoreRequest
    | Call
    | NewGroup
    | DroppedRequest
    | Status
    | Returned
    | Failed
    | ResetDone
    | Disconnected
)
