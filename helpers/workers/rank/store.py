"""A rank's view of the key-value store that the caller keeps."""

import itertools
import sys
import threading
from typing import Any

import torch.distributed as dist

from helpers.usercode import source
from helpers.workers.messages import StoreAction, StoreAnswer, StoreRequest
from helpers.workers.pipes import Sender


class RankStore(dist.Store):
    """A `dist.Store` that sends each request to the caller, and waits for the answer.

    Answers arrive through `answer`, from the listening thread.
    """

    def __init__(self, caller: Sender) -> None:
        super().__init__()
        self._caller = caller
        self._request_ids = itertools.count()
        self._waiting: dict[int, threading.Lock] = {}
        self._answers: dict[int, Any] = {}

    def _ask(self, action: StoreAction, key: str, value: Any = None) -> Any:
        request_id, asker = next(self._request_ids), sys._getframe(2)
        answered = self._waiting[request_id] = threading.Lock()
        answered.acquire()
        while asker.f_code.co_filename == __file__ and asker.f_back:
            asker = asker.f_back
        if asker.f_code.co_filename.endswith("distributed_c10d.py"):
            activity = "new_group()"
        else:
            activity = f"waits for the store's key {key.rpartition('/')[2]!r}"
        where = source.name_frame(asker)
        self._caller.send(StoreRequest(request_id, action, key, value, activity, where))
        answered.acquire()  # A bare lock keeps the innermost frame in this file: see `waits`.
        return self._answers.pop(request_id)

    def answer(self, answer: StoreAnswer) -> None:
        self._answers[answer.request_id] = answer.value
        self._waiting.pop(answer.request_id).release()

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
        return all(self._ask("check", key) for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key)

    def clone(self) -> "RankStore":
        return self
