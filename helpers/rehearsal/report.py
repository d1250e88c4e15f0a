"""A rehearsal's result: plain data that prints as text."""

import dataclasses
import json
from collections.abc import Hashable
from dataclasses import dataclass, field

from helpers.comparing.gaps import ROUNDING
from helpers.findings.codes import (
    Finding,
    counted,
    describe_findings,
    headline,
    indented,
    most_serious_first,
)
from helpers.rehearsal import events
from helpers.rehearsal.comparisons.runs import Compared
from helpers.rehearsal.rules import failures, loop, randomness, samples, unchecked, weights
from helpers.rehearsal.rules.sizes import Sizes, about_sizes, backwards_of_each_step, measure, usual
from helpers.rehearsal.run import Run

_STRATEGIES = {"ddp": "DDP", "dp": "DataParallel", "fsdp": "FSDP"}


@dataclass(frozen=True)
class Comparison:
    """Something that should be the same on all ranks, or should differ between them."""

    what: str
    should_agree: bool
    agreed: list[bool]  # In each step, or one value for the whole run.


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a script does on some number of devices. None means that the run did not show it."""

    per_device_batch: int | None = None  # The largest, if devices differ.
    accumulate: int | None = None
    global_batch: int | None = None
    normalization_batch: int | None = None  # Also None if no BatchNorm is training.
    tokens_per_step: int | None = None  # The mean of the steps that ran, without padding.
    padding: float | None = None  # As a fraction of all positions.
    steps_per_epoch: int | None = None
    # By group, in each step before the first cut epoch. A later rate might follow from our cut.
    learning_rates: list[list[float]] = field(default_factory=list)

    def rows(self, steps: int) -> dict[str, str]:
        """Write each figure that is known. The rate is that of step 1, and of step `steps`."""
        counts = {
            "per-device batch": self.per_device_batch,
            "accumulation": self.accumulate,
            "global batch": self.global_batch,
            "normalization batch": self.normalization_batch,
            "tokens per step": self.tokens_per_step,
        }
        rows = {name: f"{count:,}" for name, count in counts.items() if count}
        if self.padding:
            rows["padding"] = f"{self.padding:.0%}"
        if self.steps_per_epoch:
            rows["steps per epoch"] = f"{self.steps_per_epoch:,}"
        for step in dict.fromkeys((1, steps)):
            if 0 < step <= len(self.learning_rates) and (rates := self.learning_rates[step - 1]):
                name = "learning rate" + f", step {step}" * (steps > 1)
                rows[name] = ", ".join(list(dict.fromkeys(f"{rate:.4g}" for rate in rates))[:3])
        return rows


@dataclass(frozen=True)
class Rehearsal(Figures):
    """What `rehearse` saw, with the `Figures` of all its devices."""

    target: str
    devices: int  # As many as the script really used.
    steps: int  # Optimizer steps that every rank made.
    complete: bool  # False if no step could be judged, or the run was stopped early.
    findings: list[Finding]
    unchecked: list[str]
    strategy: str | None = None  # "ddp", "dp" or "fsdp".
    one_device: Figures | None = None  # The same script's, when it is started on one device.
    gradient_gap: float | None = None  # From one device's gradient, as a fraction of its length.
    layer_gaps: dict[str, float] = field(default_factory=dict)
    rounding: float = ROUNDING  # A gap up to this is no finding.
    samples: list[list[int]] = field(default_factory=list)  # Each device's, in the first steps.
    comparisons: list[Comparison] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    output: str = ""  # What the first process printed.
    traceback: str = ""  # Of a crash.

    def __repr__(self) -> str:
        strategy = f" with {_STRATEGIES[self.strategy]}" if self.strategy else ""
        lines = [
            f"Rehearsal of {self.target} on {counted(self.devices, 'device')}{strategy}",
            indented(headline(self.findings, self.unchecked), ""),
        ]
        if self.per_device_batch:
            lines += ["", *self._table()]
        measured = f"Measured on a CPU, in the first {counted(self.steps, 'step')}."
        lines += [indented(" ".join([measured, *self.remarks]))] if self.steps else []
        return "\n".join(lines + describe_findings(self.findings, self.unchecked))

    def _table(self) -> list[str]:
        both = len(self.one_device.learning_rates) if self.one_device else None
        rates = self.learning_rates[:both]
        last = len(rates) if rates and rates[0] != rates[-1] else 1
        columns = {counted(self.devices, "device"): self.rows(last)}
        if self.gradient_gap is not None:
            columns[counted(self.devices, "device")]["gradient gap"] = f"{self.gradient_gap:.1%}"
        if self.one_device and self.devices > 1:
            columns = {"1 device": self.one_device.rows(last)} | columns
        table = [["", *columns]]
        names = list(columns.values())[-1]
        table += [[name, *(column.get(name, "") for column in columns.values())] for name in names]
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        return [
            f"  {name:{widths[0]}}"
            + "".join(f"   {c:>{w}}" for c, w in zip(cells, widths[1:], strict=True))
            for name, *cells in table
        ]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)


def write_report(target: str, run: Run, compared: Compared, changed_files: list[str]) -> Rehearsal:
    """Apply the rules to `run`, and join their findings with those of the comparisons."""
    # The rules below take every rank for a data-parallel one, with a batch of its own.
    judged = not run.splits_the_model()
    ranks, steps, sizes = run.ranks(), run.steps(), measure(run) if judged else None
    found = failures.about_failure(run) + failures.about_changed_files(changed_files)
    found += loop.about_files(run) + weights.about_nan(run) + compared.findings
    codes = {one.code for one in found}
    if sizes:
        found += [one for one in about_sizes(run, sizes) if one.code not in codes]
        # Ranks that split the data differently share samples too, and one fix ends both.
        leaks = "validation-leak" in codes
        found += [
            one for one in samples.about_samples(run) if not leaks or one.code != "same-samples"
        ]
        found += loop.about_the_loop(run, sizes)
    if steps and judged:
        found += weights.about_stuck_weights(run) + randomness.about_randomness(run, sizes)
        # After these, divergence would only be a symptom.
        if codes.isdisjoint(("hang", "unused-parameters", "not-finite")):
            found += weights.about_divergence(run)
    crash = run.crash()
    report = Rehearsal(
        target=target,
        devices=sizes.devices if sizes else len(run.joined()) or run.plan.devices,
        steps=steps,
        complete=bool(steps) and judged and not (run.stopped_early or compared.stopped_early),
        findings=most_serious_first(found),
        unchecked=unchecked.list_unchecked(run, sizes, compared.unchecked),
        output=run.output,
        traceback=crash[1].traceback if crash else compared.traceback,
    )
    if not sizes:
        return report
    gap = compared.gap
    return dataclasses.replace(
        report,
        **vars(_figures(run, sizes)),
        strategy=sizes.strategy or None,
        one_device=_figures_of_one_device(compared.one_device),
        gradient_gap=gap.size if gap else None,
        layer_gaps=gap.layers if gap else {},
        rounding=compared.rounding,
        samples=_first_samples(run, sizes),
        comparisons=_compare_the_ranks(run, found) if len(ranks) > 1 else [],
        remarks=_remarks(run, sizes) + compared.notes,
    )


def _figures(run: Run, sizes: Sizes) -> Figures:
    real_steps = run.ranks()[0].steps()[: run.steps_before_a_cut()]
    return Figures(
        per_device_batch=max(sizes.shares),
        accumulate=sizes.accumulate if run.steps() else None,
        global_batch=sizes.global_batch if run.steps() else None,
        normalization_batch=min((norm.samples for norm in sizes.norms), default=None),
        tokens_per_step=sizes.tokens if run.steps() else None,
        padding=sizes.padding,
        steps_per_epoch=sizes.steps_per_epoch,
        learning_rates=[step.learning_rates for step in real_steps],
    )


def _figures_of_one_device(run: Run | None) -> Figures | None:
    """Return what the script does on one device, with its own batches."""
    if run is None:
        return None
    # Its first step had the ranks' samples, as did a batch that was read ahead for the second.
    own = run.after_steps(2 if run.plan.probe else 0)
    if not own.steps() or not (sizes := measure(own)):
        return None
    rates = [step.learning_rates for step in run.ranks()[0].steps()]
    return dataclasses.replace(_figures(own, sizes), learning_rates=rates)


def _remarks(run: Run, sizes: Sizes) -> list[str]:
    """List what a reader needs to know about the figures."""
    remarks = []
    if not sizes.from_loader:
        remarks.append("The batch is read from the shape of the model's input.")
    if len(set(sizes.shares)) > 1:
        remarks.append(f"The devices get {', '.join(map(str, sizes.shares))} samples.")
    if run.observed("local_rank"):
        remarks.append(
            "It got --local_rank, as from torch.distributed.launch. torchrun passes none."
        )
    if run.observed("srun"):
        remarks.append("It got Slurm's variables, as from srun.")
    passes = [len(step) for step in backwards_of_each_step(run.ranks()[0])]
    is_uneven = not passes[0] == usual(passes) == max(passes)  # A short last step is usual.
    if is_uneven and not run.ranks()[0].steps(optimizer=1):
        listed = ", ".join(map(str, passes[:12])) + " ..." * (len(passes) > 12)
        remarks.append(f"The accumulation changes: the steps had {listed} backward passes.")
    seen = {batch.size for batch in run.ranks()[0].trained_batches() if batch.size}
    if sizes.strategy == "dp" and seen and sum(sizes.shares) > max(seen):
        rows = sum(sizes.shares)
        remarks.append(
            f"DataParallel splits {rows} rows, made from a batch of {max(seen)} samples."
        )
    if len(seen) > 2:
        remarks.append(f"Batches vary from {min(seen)} to {max(seen)} samples.")
    return remarks


def _first_samples(run: Run, sizes: Sizes) -> list[list[int]]:
    """Number the samples of the first three batches: by index, or else in order of appearance."""
    seen = samples.seen_by_each_rank(run.ranks())
    if sizes.strategy == "dp":
        batch, rest = sum(sizes.shares), list(seen[0])
        starts = [sum(sizes.shares[:device]) for device in range(len(sizes.shares))]
        seen = [
            [s for step in range(3) for s in rest[step * batch + start :][:share]]
            for start, share in zip(starts, sizes.shares, strict=True)
        ]
    rows = [list(own[: 3 * share]) for own, share in zip(seen, sizes.shares, strict=True)]
    epochs = samples.first_epochs(run.ranks())
    if epochs and epochs[0][0].indices is not None and all(type(r[0]) is int for r in rows if r):
        return rows  # type: ignore[return-value]
    numbers: dict[Hashable, int] = {}
    return [[numbers.setdefault(sample, len(numbers)) for sample in row] for row in rows]


def _compare_the_ranks(run: Run, found: list[Finding]) -> list[Comparison]:
    """Say, for the figure, in which things the ranks agreed with each other."""
    steps = [steps for _, steps in weights.steps_side_by_side(run) if steps[0].optimizer == 0]
    comparisons = []
    if any(not weight.sharded for weight in run.weights()):
        same_weights = [not weights.differing_weights(step) for step in steps]
        comparisons.append(Comparison("weights", True, same_weights))
    if steps:
        same_rates = [not weights.learning_rates_differ(step) for step in steps]
        comparisons.append(Comparison("learning rate", True, same_rates))
    if run.of(events.Plateau):
        same_metric = not weights.unequal_plateau_metrics(run)
        comparisons.append(Comparison("scheduler's metric", True, [same_metric]))
    if samples.can_be_compared(run.ranks()):
        shared = any(one.code == "same-samples" for one in found)
        comparisons.append(Comparison("samples", False, [shared]))
    if (repeated := randomness.ranks_repeat(run)) is not None:
        comparisons.append(Comparison("random draws", False, [repeated]))
    return comparisons
