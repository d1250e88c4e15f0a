"""How a message crosses a pipe: its length, and then its pickle."""

import contextlib
import io
import pickle
import struct
import threading
from collections.abc import Iterator
from typing import IO, Any

from helpers.workers.messages import ToCaller, ToRank

_LENGTH = struct.Struct("<Q")
# A warm rank's pipes stay open, so it ends a launch's raw output with this unused character.
END_OF_RAW_OUTPUT = "\U0010fffd"


def encode(message: ToCaller | ToRank) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def read_batches(pipe: io.BufferedIOBase) -> Iterator[list[Any]]:
    """Yield the messages that have arrived on a buffered pipe, until the other side has gone."""
    data = bytearray()
    while chunk := pipe.read1(1 << 16):
        data += chunk
        batch, start = [], 0
        while (body := start + _LENGTH.size) <= len(data):
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            batch.append(pickle.loads(memoryview(data)[body:end]))
            start = end
        del data[:start]
        if batch:
            yield batch


class Sender:
    """The writing end of a pipe, for any number of threads."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.pipe = pipe
        self._lock = threading.RLock()  # A finalizer that prints may run in the middle of a send.

    def send(self, message: ToCaller | ToRank) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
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
