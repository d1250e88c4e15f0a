"""The wording of a launch that cannot go on: one line for each rank, and then the fix."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from helpers.workers.collectives import advice
from helpers.workers.collectives.matching import Mismatch
from helpers.workers.errors import CollectiveError, Place
from helpers.workers.messages import Call

RETURNED = "has returned"


@dataclass(frozen=True)
class Wait:
    """What a rank waits in, and the user's line that led there."""

    what: str
    where: str
    place: Place | None = None

    def __str__(self) -> str:
        return f"{self.what}  {self.where}".rstrip()


def in_call(call: Call, world_size: int) -> Wait:
    what = str(call)
    if 0 < len(call.members) < world_size:
        what += f" in the group of ranks {_listed(call.members)}"
    return Wait(what, call.where, call.stack[0] if call.stack else None)


def table(states: Mapping[int, object]) -> str:
    """List what each rank is doing. Ranks that do the same share an entry."""
    ranks_by_state: dict[str, list[int]] = {}
    for rank in sorted(states):
        ranks_by_state.setdefault(str(states[rank]), []).append(rank)
    return "\n".join(f"  {_ranks(ranks)}: {state}" for state, ranks in ranks_by_state.items())


def _ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 3 and ranks == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"ranks {_listed(ranks)}"


def _listed(ranks: Iterable[int]) -> str:
    return ", ".join(map(str, ranks))


def ordinal(number: int) -> str:
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{'th' if 11 <= number % 100 <= 13 else suffix}"


def mismatch_error(
    mismatch: Mismatch, returned: Collection[int], world_size: int
) -> CollectiveError:
    headline = {
        "collective": f"the ranks disagree about their {ordinal(mismatch.number)} collective.",
        "message": "the ranks disagree about a message.",
        "group": "the ranks disagree about the members of a new group.",
        "dropped-request": "a rank returned without waiting for its isend.",
    }[mismatch.kind]
    waits = {rank: in_call(call, world_size) for rank, call in mismatch.calls.items()}
    others = {rank: RETURNED if rank in returned else "is elsewhere" for rank in mismatch.members}
    return _error(headline, waits, others, advice.for_mismatch(mismatch))


def deadlock_error(
    unanswered: Mapping[int, Wait],
    lines: Mapping[int, str],
    returned: Collection[int],
    dropped: Mapping[int, str],
) -> CollectiveError:
    """Build the error for ranks that all wait for each other.

    `lines` has the current line of every running rank, and `dropped` the dropped requests.
    """
    waits = {rank: unanswered.get(rank) or Wait("waits", line) for rank, line in lines.items()}
    headline = "every rank that is still running waits for another, so none can go on."
    others = dict.fromkeys(returned, RETURNED)
    return _error(headline, waits, others, advice.for_deadlock(dropped))


def _error(
    headline: str, waits: Mapping[int, Wait], others: Mapping[int, str], fix: advice.Advice
) -> CollectiveError:
    problem = f"{headline}\n{table({**others, **waits})}"
    lines = {rank: wait.where for rank, wait in sorted(waits.items())}
    place = next((waits[rank].place for rank in lines if waits[rank].place), None)
    return CollectiveError(problem, fix.cause, fix.text, lines, place)


def thread_notice(waits: Mapping[int, Wait], threads: Mapping[int, tuple[str, ...]]) -> str:
    names = "; ".join(f"{', '.join(names)} on rank {rank}" for rank, names in threads.items())
    return (
        f"Every rank waits for another, and only these threads are still running: {names}.\n"
        f"{table(waits)}\nIf those threads never communicate, this is a deadlock: interrupt it."
    )
