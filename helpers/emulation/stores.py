"""The key-value store of a process group that has no other process."""

from typing import Any

import torch.distributed as dist


class StoreForOneRank(dist.Store):
    """A store that keeps its values in a dict.

    PyTorch's own `HashStore` is missing on Windows, as is `FakeStore` before 2.14.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, value: int) -> int:
        self._values[key] = b"%d" % (total := int(self._values.get(key, 0)) + value)
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        """Return at once, since no other process could set a key."""

    def clone(self) -> "StoreForOneRank":
        return self
