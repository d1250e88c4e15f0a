"""Matching the calls that ranks announce. A mismatch is found by comparing, never by waiting."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from helpers.workers.messages import Call


@dataclass(frozen=True)
class Dispute:
    """Calls that had to match and cannot. `number` counts a group's collectives from 1."""

    calls: dict[int, Call]
    members: tuple[int, ...]
    number: int | None  # None for a send and its receive.


class Ledger:
    """Holds each announced call until all its counterparts have been announced too."""

    def __init__(self) -> None:
        self.last: dict[int, Call] = {}
        self._issued: Counter[tuple[str, int]] = Counter()
        self._open: dict[tuple[str, tuple[int, ...], int], dict[int, Call]] = {}
        self._transfers: list[tuple[int, Call]] = []
        self._ambiguous: set[str] = set()  # Groups with a receive from any rank.
        self._bad_transfer: Dispute | None = None

    def add(self, rank: int, call: Call) -> None:
        self.last[rank] = call
        if call.name in ("send", "recv"):
            self._add_transfer(rank, call)
            return
        self._issued[call.group, rank] += 1
        key = call.group, call.members, self._issued[call.group, rank]
        calls = self._open.setdefault(key, {})
        calls[rank] = call
        if len(calls) == len(call.members) and _agree(calls):
            del self._open[key]

    def _add_transfer(self, rank: int, call: Call) -> None:
        if call.peer is None:
            self._ambiguous.add(call.group)
        for index, (other, theirs) in enumerate(self._transfers):
            if (
                (theirs.group, theirs.tag) == (call.group, call.tag)
                and theirs.name != call.name
                and theirs.peer in (rank, None)
                and call.peer in (other, None)
            ):
                del self._transfers[index]
                if theirs.payload != call.payload and call.group not in self._ambiguous:
                    pair = Dispute({rank: call, other: theirs}, tuple(sorted((rank, other))), None)
                    self._bad_transfer = self._bad_transfer or pair
                return
        self._transfers.append((rank, call))

    def dispute(self, returned: Collection[int]) -> Dispute | None:
        """Find the earliest calls that differ, or that a rank has left for good."""
        for (_, members, number), calls in self._open.items():
            if not _agree(calls) or any(r in returned and r not in calls for r in members):
                return Dispute(calls, members, number)
        return self._bad_transfer

    def unanswered(self) -> dict[int, Call]:
        """Map each rank to its earliest call that still lacks a counterpart."""
        pending = [item for calls in self._open.values() for item in calls.items()]
        return dict(reversed(pending + self._transfers))


def _agree(calls: dict[int, Call]) -> bool:
    return len({(call.name, call.payload) for call in calls.values()}) == 1
