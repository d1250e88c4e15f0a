"""The wording of a failed launch: one line for each rank, and then the mend."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from helpers.workers import advice, source
from helpers.workers.ledger import Dispute
from helpers.workers.messages import Call

RETURNED = "has returned"


def table(states: dict[int, str]) -> str:
    """List what each rank is doing. Ranks that do the same share an entry."""
    ranks_by_state: dict[str, list[int]] = {}
    for rank, state in sorted(states.items()):
        ranks_by_state.setdefault(state, []).append(rank)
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


def call_state(call: Call, world_size: int) -> str:
    group = f" in the group of ranks {_listed(call.members)}"
    return f"{call}{group if len(call.members) < world_size else ''}  {call.where}".rstrip()


def dispute_message(dispute: Dispute, returned: Collection[int], world_size: int) -> str:
    states = {rank: RETURNED if rank in returned else "is elsewhere" for rank in dispute.members}
    states |= {rank: call_state(call, world_size) for rank, call in dispute.calls.items()}
    subject = f"their {ordinal(dispute.number)} collective" if dispute.number else "a message"
    return f"the ranks disagree about {subject}.\n{table(states)}\n{advice.for_dispute(dispute)}"


def death_message(exit_code: int | None, crash_log: str, last: Call | None) -> str:
    how, mend = advice.for_death(exit_code)
    log = Path(crash_log).read_text(errors="replace") if Path(crash_log).exists() else ""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', log)
    where = source.name_innermost((file, int(line), name) for file, line, name in frames)
    if not where and last:
        where = f"after {last} {last.where}"
    return f"{how} {where}".strip() + f"\n{mend}"
