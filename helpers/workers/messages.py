"""What the caller and a rank say to each other, and how it crosses a pipe."""

import contextlib
import pickle
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Job:
    """Everything that a fresh process needs to become a rank, besides its number."""

    call: bytes
    world_size: int
    backend: str
    start_method: str
    threads: int
    watch: bool
    cwd: str
    path: list[str]
    environ: dict[str, str]
    cell_sources: dict[str, Any]
    scratch: str  # A folder that the ranks make, and whoever outlives the other side removes.


class Call(NamedTuple):
    """A collective, a send or a receive, as a rank announces it before issuing it."""

    name: str
    payload: str  # What must be the same on every rank: size, dtype, operation, root.
    group: str
    members: tuple[int, ...]
    peer: int | None  # For send and recv. None in a recv from any rank.
    tag: int
    where: str

    def __str__(self) -> str:
        if self.name in ("send", "recv"):
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            tag = f", tag {self.tag}" if self.tag else ""
            direction = "to" if self.name == "send" else "from"
            return f"{self.name}({self.payload}, {direction} {peer}{tag})"
        return f"{self.name}({self.payload})"


class Failure(NamedTuple):
    when: float
    lost_a_peer: bool  # Then this is the echo of some other rank's failure.
    message: str
    reason: str = ""


class Position(NamedTuple):
    """A rank's answer when asked what it is doing."""

    where: str
    communicating: bool
    cpu_seconds: float
    when: float


def frame(message: tuple[Any, ...]) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def bursts(pipe: Any) -> Iterator[list[tuple[Any, ...]]]:
    """Yield the messages that have arrived on a buffered pipe, until the other side has gone."""
    data = bytearray()
    while chunk := pipe.read1(1 << 16):
        data += chunk
        burst, start = [], 0
        while (body := start + _LENGTH.size) <= len(data):
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            burst.append(pickle.loads(memoryview(data)[body:end]))
            start = end
        del data[:start]
        if burst:
            yield burst


class Sender:
    """The writing end of a pipe, for any number of threads."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.pipe = pipe
        self._lock = threading.RLock()  # A finalizer that prints may run in the middle of a send.

    def send(self, *message: Any) -> None:
        self.send_framed(frame(message))

    def send_framed(self, data: bytes) -> None:
        with self._lock:
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[self.pipe.write(rest) :]
                self.pipe.flush()
            except (OSError, ValueError):
                pass  # The other side has gone, which whoever reads from it will notice.

    def close(self) -> None:
        if self._lock.acquire(blocking=False):  # Otherwise a send still waits for a late reader.
            with contextlib.suppress(OSError):
                self.pipe.close()
            self._lock.release()
