"""The key-value store through which ranks find each other, kept by the caller.

It needs no port and no file, answers without polling, and lets the caller see a rank that waits
for a group which the others never create.
"""

import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from helpers.workers import source
from helpers.workers.messages import Sender


class RankStore(dist.Store):
    """A rank's view of the store. Answers arrive through `answer`, from the listening thread."""

    def __init__(self, caller: Sender) -> None:
        super().__init__()
        self._caller = caller
        self._tickets = itertools.count()
        self._waiting: dict[int, threading.Lock] = {}
        self._answers: dict[int, Any] = {}

    def _ask(self, *request: Any) -> Any:
        ticket = next(self._tickets)
        answered = self._waiting[ticket] = threading.Lock()
        answered.acquire()
        self._caller.send("store", ticket, source.name_frame(sys._getframe()), *request)
        answered.acquire()  # A bare lock keeps the innermost frame in this file: see `watching`.
        return self._answers.pop(ticket)

    def answer(self, ticket: int, value: Any) -> None:
        self._answers[ticket] = value
        self._waiting.pop(ticket).release()

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._ask("get", key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def add(self, key: str, value: int) -> int:
        return self._ask("add", key, value)

    def check(self, keys: list[str]) -> bool:
        return all(self._ask("has", key) for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key)

    def clone(self) -> "RankStore":
        return self


class CallerStore:
    """The values themselves, and the ranks that wait for one."""

    def __init__(self, reply: Callable[[int, int, Any], None]) -> None:
        self._reply = reply
        self._values: dict[str, bytes] = {}
        self._readers: dict[str, list[tuple[int, int, str]]] = {}

    def handle(
        self, rank: int, ticket: int, where: str, verb: str, key: str, value: Any = None
    ) -> None:
        if verb == "get":
            self._readers.setdefault(key, []).append((rank, ticket, where))
        elif verb == "set":
            self._values[key] = value
            self._reply(rank, ticket, None)
        elif verb == "add":
            total = int(self._values.get(key, 0)) + value
            self._values[key] = str(total).encode()
            self._reply(rank, ticket, total)
        elif verb == "has":
            self._reply(rank, ticket, key in self._values)
        else:
            self._reply(rank, ticket, self._values.pop(key, None) is not None)
        if key in self._values:
            for reader, their_ticket, _ in self._readers.pop(key, []):
                self._reply(reader, their_ticket, self._values[key])

    def waiting(self) -> dict[int, str]:
        """Map each rank that waits for a key to the learner's line where it does."""
        return {rank: where for readers in self._readers.values() for rank, _, where in readers}
