"""The key-value store through which ranks find each other. The caller keeps its values.

Unlike PyTorch's stores, it needs no port and no file, answers without polling, and lets the caller
see a rank that waits for a group which the others never create.
"""

import itertools
import queue
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from helpers.usercode import source
from helpers.workers.messages import StoreAction, StoreAnswer, StoreRequest
from helpers.workers.pipes import Sender


class CallerStore:
    """In the caller: the values, and the ranks that wait for one."""

    def __init__(self, send: Callable[[int, StoreAnswer], None]) -> None:
        self._send = send
        self._values: dict[str, bytes] = {}
        self._readers: dict[str, list[tuple[int, StoreRequest]]] = {}

    def handle(self, rank: int, request: StoreRequest) -> None:
        """Answer a request. A "get" is answered only once its key has a value."""
        if request.action == "get":
            self._readers.setdefault(request.key, []).append((rank, request))
        else:
            self._send(rank, StoreAnswer(request.request_id, self._apply(request)))
        if request.key in self._values:
            for reader, waiting in self._readers.pop(request.key, []):
                self._send(reader, StoreAnswer(waiting.request_id, self._values[request.key]))

    def _apply(self, request: StoreRequest) -> int | None:
        if request.action == "set":
            self._values[request.key] = request.value
            return None
        if request.action == "add":
            total = int(self._values.get(request.key, 0)) + request.value
            self._values[request.key] = str(total).encode()
            return total
        if request.action == "check":
            return request.key in self._values
        return self._values.pop(request.key, None) is not None

    def waiting(self) -> dict[int, StoreRequest]:
        """Map each rank that waits for a key to its request."""
        return {rank: request for readers in self._readers.values() for rank, request in readers}


class RankStore(dist.Store):
    """In a rank: a `dist.Store` that sends each request to the caller, and waits for the answer.

    Answers arrive through `answer`, from the listening thread.
    """

    def __init__(self, caller: Sender) -> None:
        super().__init__()
        self._caller = caller
        self._request_ids = itertools.count()
        self._answers: dict[int, queue.SimpleQueue[object]] = {}  # By the id of each open request.

    def _ask(self, action: StoreAction, key: str, value: bytes | int | None = None) -> Any:
        """Send a request, with what a report would say if the answer never came, and wait."""
        request_id, asker = next(self._request_ids), sys._getframe(2)
        answer = self._answers[request_id] = queue.SimpleQueue()
        while asker.f_code.co_filename == __file__ and asker.f_back:
            asker = asker.f_back
        if asker.f_code.co_filename.endswith("distributed_c10d.py"):
            activity = "new_group()"
        else:
            activity = f"waits for the store's key {key.rpartition('/')[2]!r}"
        where = source.name_frame(asker)
        self._caller.send(StoreRequest(request_id, action, key, value, activity, where))
        # `collectives/waits.py` knows this wait by the file of the innermost frame. That is this
        # file, because a `SimpleQueue` is written in C.
        return answer.get()

    def answer(self, answer: StoreAnswer) -> None:
        self._answers.pop(answer.request_id).put(answer.value)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._ask("get", key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def add(self, key: str, value: int) -> int:
        return self._ask("add", key, value)

    def check(self, keys: list[str]) -> bool:
        return all(self._ask("check", key) for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key)

    def clone(self) -> "RankStore":
        return self
