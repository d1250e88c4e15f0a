"""From the ranks' times to the bottleneck, and to the most that fixing it could gain."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean, median

from helpers.findings.codes import Finding, counted, describe_findings, headline, indented
from helpers.timing.times import RankTimes

LESSON = "13_why_is_it_slow"
MOSTLY = 0.6  # With this share of the step in compute, the GPU itself is the bottleneck.
WORTH_FIXING = 0.1  # A smaller share of the step gets no finding.
TIMES = "step", "compute", "communication", "exposed", "loader"

# A cause of lost time -> the finding's code, what was seen, and what to try.
_LOSSES = {
    "communication": (
        "exposed-communication",
        "The GPU communicates with no compute beside it",
        "Give each rank more compute for each all-reduce: a larger per-device batch, or "
        "accumulation with no_sync(). Look for collectives that block, such as SyncBatchNorm's "
        "or a log's. Then try another bucket size, or a faster link.",
    ),
    "loader": (
        "slow-loader",
        "The GPU waits for the DataLoader",
        "Raise num_workers while there are free cores. Otherwise make each sample cheaper to "
        "read and to decode.",
    ),
    "cpu": (
        "idle-gpu",
        "The GPU has no work, and waits neither for a collective nor for a DataLoader",
        "These times do not show the cause. The usual ones are many small kernels (try a larger "
        "per-device batch, or torch.compile), and calls such as .item() that make the CPU wait.",
    ),
}


@dataclass(frozen=True, repr=False)
class Report:
    """Where the time of a step went. Make one from what `slow_hardware` recorded in each rank."""

    ranks: Sequence[RankTimes]
    unchecked: Sequence[str] = ()
    profiled: bool = False  # The times are from `torch.profiler`, and not from slow hardware.

    @cached_property
    def step(self) -> float:
        """The median step of all ranks, in seconds. Unlike a mean, one hiccup does not move it."""
        return median(step.seconds for rank in self.ranks for step in rank.timeline)

    @cached_property
    def parts(self) -> dict[str, float]:
        """The mean seconds of compute, exposed communication, the loader, and the rest ("cpu")."""
        return {name: fmean(r.part(name) for r in self.ranks) for name in ("compute", *_LOSSES)}

    @property
    def bottleneck(self) -> str:
        """What limits the job's speed.

        It is one of "compute", "communication", "slow rank", "uneven ranks", "loader" and "cpu".
        """
        # A slow rank's extra compute is lost time too, so go by the rank that computes least.
        if min(rank.compute for rank in self.ranks) >= MOSTLY * sum(self.parts.values()):
            return "compute"
        losses = self._losses()
        largest = max(losses, key=losses.__getitem__)
        if largest != "waiting":
            return largest
        return "uneven ranks" if self.slow_rank is None else "slow rank"

    def _losses(self) -> dict[str, float]:
        """Split the lost seconds by cause. Waiting for a rank is no fault of the link."""
        losses = {name: seconds for name, seconds in self.parts.items() if name in _LOSSES}
        # All ranks but the last one wait, so the mean over all of them has this much waiting.
        losses["communication"] -= self.waiting * (1 - 1 / len(self.ranks))
        return losses | {"waiting": self.waiting}

    @cached_property
    def slow_rank(self) -> int | None:
        """The rank that causes four fifths of the waiting or more, if that is worth fixing."""
        caused: defaultdict[int, float] = defaultdict(float)
        for last, seconds in self._waits:
            caused[last] += seconds
        if not caused or not self._is_worth_fixing(self.waiting):
            return None
        rank = max(caused, key=caused.__getitem__)
        return rank if caused[rank] >= 0.8 * sum(caused.values()) else None

    @cached_property
    def waiting(self) -> float:
        """The mean seconds of a step in which the other ranks wait for the last one."""
        return fmean([seconds for _, seconds in self._waits] or [0])

    @cached_property
    def _waits(self) -> list[tuple[int, float]]:
        """For each step that all ranks recorded: the last rank, and how long the others wait.

        A collective starts when a rank arrives, and ends for all ranks together. So the rank that
        arrives last spends the least time in it. This needs no clock that the ranks share.
        """
        exposed: dict[int, list[tuple[float, int]]] = {}
        for rank in self.ranks:
            for step in rank.timeline:
                exposed.setdefault(step.number, []).append((step.parts["communication"], rank.rank))
        shared = [sorted(times) for times in exposed.values() if len(times) == len(self.ranks) > 1]
        return [
            (last, fmean(seconds for seconds, _ in others) - least)
            for (least, last), *others in shared
        ]

    @property
    def findings(self) -> list[Finding]:
        """A finding for each cause that takes a tenth of the step or more, the largest first."""
        described = _LOSSES | {"waiting": self._describe_waiting()}
        causes = [(seconds, described[name]) for name, seconds in self._losses().items()]
        findings = []
        for seconds, (code, seen, fix) in sorted(causes, reverse=True):
            if self._is_worth_fixing(seconds):
                problem = f"{seen}, for {1000 * seconds:.1f} ms of a step. {self._gain(seconds)}"
                findings.append(Finding(code, "warning", f"{problem} {fix}", LESSON, fix=fix))
        return findings

    def _describe_waiting(self) -> tuple[str, str, str]:
        if self.slow_rank is None:
            return (
                "uneven-ranks",
                "The ranks wait for each other, and the last one changes from step to step",
                "Give the ranks equal work in each step, such as equal numbers of tokens. A "
                "loader with a few slow samples has the same effect.",
            )
        return (
            "slow-rank",
            f"The other ranks wait for rank {self.slow_rank}, inside their collectives",
            f"A faster link will not help. Compare rank {self.slow_rank}'s row with the others, "
            "to see whether its compute, its loader or its CPU takes longer.",
        )

    def _is_worth_fixing(self, seconds: float) -> bool:
        return seconds >= WORTH_FIXING * sum(self.parts.values())

    def _gain(self, seconds: float) -> str:
        step = sum(self.parts.values())
        faster = step / max(step - seconds, 1e-9)
        return f"Without that, the job could be at most {faster:.2f} times as fast."

    def __str__(self) -> str:
        parts = self.parts
        step = sum(parts.values())
        lines = [f"Bottleneck: {self.bottleneck}", headline(self.findings, self.unchecked), ""]
        lines.append("  rank  steps" + "".join(f"{name:>15}" for name in TIMES))
        for rank in self.ranks:
            times = "".join(f"{1000 * getattr(rank, name):12.1f} ms" for name in TIMES)
            lines.append(f"{rank.rank:6}{rank.steps:7}{times}")
        note = (
            f"These are means, {'measured' if self.profiled else 'simulated'} on "
            f"{counted(len(self.ranks), 'rank')}. Exposed is "
            f"communication with no compute beside it. Compute takes {parts['compute'] / step:.0%} "
            f"of a step. Lesson {LESSON} explains these times. "
        )
        if self.profiled:
            note += "The profiler itself slows the CPU's side, so a GPU idles more while it runs."
        else:
            note += "The GPU, the link and the clock were simulated."
        lines += ["", indented(note), *describe_findings(self.findings, self.unchecked)]
        return "\n".join(lines)

    __repr__ = __str__

    def to_json(self) -> str:
        fields = "rank", "steps", *TIMES
        report = {
            "bottleneck": self.bottleneck,
            "slow_rank": self.slow_rank,
            "ranks": [{name: getattr(rank, name) for name in fields} for rank in self.ranks],
            "findings": [asdict(found) for found in self.findings],
            "unchecked": list(self.unchecked),
        }
        return json.dumps(report, indent=2)
