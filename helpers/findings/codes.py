"""Findings, and how they are printed. `audit` and `rehearse` both report with these."""

import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

_TRAINING_LOOP = "11_the_training_loop"

# Code -> (severity, the lesson that explains it), most serious first.
CODES = {
    "files-changed": ("error", _TRAINING_LOOP),
    "crash": ("error", _TRAINING_LOOP),
    "hang": ("error", "02_ddp_per_process_batch"),
    "same-gpu": ("error", "00_start_here"),
    "cpu-tensor": ("error", _TRAINING_LOOP),
    "not-finite": ("error", _TRAINING_LOOP),
    "resume-fails": ("error", _TRAINING_LOOP),
    "batchnorm-single-value": ("error", "05_batchnorm_per_device"),
    "unused-parameters": ("error", "03_gradient_averaging"),
    "out-of-memory": ("error", "07_memory_dp_vs_ddp"),
    "ranks-diverge": ("warning", "03_gradient_averaging"),
    "differs-from-one-device": ("warning", "03_gradient_averaging"),
    "validation-leak": ("warning", _TRAINING_LOOP),
    "same-samples": ("warning", "02_ddp_per_process_batch"),
    "missed-samples": ("warning", "02_ddp_per_process_batch"),
    "same-order": ("warning", "02_ddp_per_process_batch"),
    "same-randomness": ("warning", _TRAINING_LOOP),
    "weights-stuck": ("warning", _TRAINING_LOOP),
    "gradients-not-cleared": ("warning", "03_gradient_averaging"),
    "gradients-discarded": ("warning", "03_gradient_averaging"),
    "clipped-while-scaled": ("warning", "08_amp_memory"),
    "partial-score": ("warning", "02_ddp_per_process_batch"),
    "resume-differs": ("warning", _TRAINING_LOOP),
    "training-in-eval-mode": ("warning", "05_batchnorm_per_device"),
    "checkpoint-race": ("warning", _TRAINING_LOOP),
    "idle-devices": ("warning", "01_dataparallel_chunking"),
    "batchnorm-small-batch": ("warning", "06_sync_batchnorm"),
    "loss-scale": ("warning", "03_gradient_averaging"),
    "cross-sample": ("warning", "01_dataparallel_chunking"),
    "duplicated-samples": ("note", "02_ddp_per_process_batch"),
    "batchnorm-updated-twice": ("note", "15_out_of_memory"),
    "batchnorm-not-frozen": ("note", "06_sync_batchnorm"),
    "redundant-sync": ("note", "03_gradient_averaging"),
    "schedule-ticks": ("note", "04_scaling_up"),
}
SEVERITIES = ("error", "warning", "note")
_WIDTH = 92


@dataclass(frozen=True)
class Finding:
    """Something that will go wrong, or change, on many devices."""

    code: str
    severity: str
    message: str  # The problem with its numbers, followed by the fix.
    lesson: str
    layer: str | None = None
    fix: str = ""  # The end of `message`.
    line: str | None = None  # In the user's code, as "train.py:42".

    @property
    def problem(self) -> str:
        """The message without its fix."""
        return self.message.removesuffix(self.fix).rstrip()

    def with_fix(self, fix: str) -> "Finding":
        return replace(self, message=f"{self.problem} {fix}", fix=fix)

    def __str__(self) -> str:
        where = f" at {self.line}" if self.line else ""
        lines = [f"{self.severity}: {self.code}{where} (lesson {self.lesson})"]
        lines.append(indented(self.problem))
        if self.fix:
            lines.append(indented(f"Fix: {self.fix}"))
        return "\n".join(lines)


def finding(
    code: str,
    problem: str,
    fix: str,
    *,
    layer: str | None = None,
    line: str | None = None,
    severity: str | None = None,
) -> Finding:
    """Make a finding with its code's lesson, and its code's severity unless one is given."""
    usual, lesson = CODES[code]
    return Finding(code, severity or usual, f"{problem} {fix}".rstrip(), lesson, layer, fix, line)


def name_place(place: tuple[str, int] | None) -> str | None:
    """Write a finding's `line`. A cell's file has a new name in every kernel, so it is left out."""
    if place is None:
        return None
    file, line = place
    in_cell = "ipykernel_" in file or "ipython-input-" in file
    return f"line {line} of its cell" if in_cell else f"{os.path.basename(file)}:{line}"


def most_serious_first(findings: Iterable[Finding]) -> list[Finding]:
    codes = list(CODES)
    return sorted(findings, key=lambda f: (SEVERITIES.index(f.severity), codes.index(f.code)))


def not_checked(what: str, why: str) -> str:
    """Write an entry of `unchecked`. `what` is a few words with no colon: the headline shows it."""
    return f"{what}: {why.rstrip('.')}."


def headline(findings: Sequence[Finding], unchecked: Sequence[str]) -> str:
    """Count the findings and name what was not checked, so that no all-clear is false."""
    counts = {name: sum(found.severity == name for found in findings) for name in SEVERITIES}
    found = ", ".join(counted(count, name) for name, count in counts.items() if count)
    if not unchecked:
        return f"{found or 'No findings'}."
    topics = dict.fromkeys(entry.partition(":")[0] for entry in unchecked)
    listed = "; ".join(_lower_first(topic) for topic in topics)
    return f"{found or 'No findings in what was checked'}. Not checked: {listed}."


def describe_findings(findings: Sequence[Finding], unchecked: Sequence[str]) -> list[str]:
    """Return the last lines of a report: each finding, and then what was not checked and why."""
    lines = []
    for found in findings:
        lines += ["", str(found)]
    if unchecked:
        lines += ["", "Not checked:", *(indented(f"- {entry}") for entry in unchecked)]
    return lines


def indented(text: str, indent: str = "  ") -> str:
    """Wrap each line of `text`. A line that starts with "- " hangs, as an item of a list does."""
    wrapped = [
        textwrap.fill(
            line,
            _WIDTH,
            initial_indent=indent,
            subsequent_indent=indent + "  " if line.startswith("- ") else indent,
            break_on_hyphens=False,
            break_long_words=False,
        )
        for line in text.splitlines()
    ]
    return "\n".join(wrapped)


def counted(count: int, noun: str) -> str:
    """Return "1 rank" or "3 ranks", "1 batch" or "2 batches"."""
    ending = "es" if noun.endswith(("ch", "s", "x")) else "s"
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{ending}"


def name_some(names: Sequence[str]) -> str:
    """Name the first two, and count the rest."""
    shown = ", ".join(f"`{name}`" if name else "the model itself" for name in names[:2])
    return f"{shown} and {len(names) - 2} more" if len(names) > 2 else shown


def name_layers(names: Sequence[str]) -> str:
    """Name some layers, as in "layers `0`, `3` and 2 more"."""
    # Say "layer" first: a bare name from a Sequential is a number, and would read as a count.
    if len(names) > 1:
        return f"layers {name_some(names)}"
    return f"layer {name_some(names)}" if any(names) else name_some(names)


def _lower_first(text: str) -> str:
    """Lower an ordinary first word, but not a name such as DDP or BatchNorm."""
    first = text.split(" ")[0]
    return text[0].lower() + text[1:] if first[1:] == first[1:].lower() else text
