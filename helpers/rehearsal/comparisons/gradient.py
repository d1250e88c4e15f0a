"""Holding the first step's gradient against one device's. No rule here knows a particular bug.

The main test gives one device all the samples of the step as one batch. If that leaves a gap, a
second test gives every rank, every micro-batch and the one device the *same* samples. A gap that
stays then is a fault in the averaging. One that goes comes from how the samples were split.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from helpers.comparing import gaps
from helpers.comparing.gaps import Gap, describe_factor, measure_gap, percent
from helpers.findings.codes import Finding, counted, finding, name_layers, name_some
from helpers.rehearsal import events
from helpers.rehearsal.comparisons.records import (
    NotCompared,
    Share,
    Test,
    counts_differ,
    describe_uneven,
    gap_from_multiple,
    had_the_same_input,
    is_near,
    is_usable,
    losses_agree,
    records_of,
    shares_of,
    unclipped,
    unequal_weights,
    uneven_terms,
)
from helpers.rehearsal.replay import LossTerm, Record, Replay, assemble
from helpers.rehearsal.rules.sizes import Sizes
from helpers.rehearsal.run import Run
from helpers.usercode.machine import free_memory

CODE = "differs-from-one-device"
# Each micro-batch on one device holds the whole step's samples. With more micro-batches than this,
# the batches are made smaller, so that the comparison costs about as much as this many steps.
_MOST_MICRO_BATCHES = 8
_Rerun = Callable[[int, events.Probe, Replay | None], Run]  # It takes the number of devices.


@dataclass
class Result:
    gap: Gap | None = None
    rounding: float = gaps.ROUNDING
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[tuple[str, str]] = field(default_factory=list)
    fixed_statistics: bool = False
    one_device: Run | None = None  # It went on with its own batches, which show its sizes.
    has_tried_one_device: bool = False


def compare_gradient(run: Run, sizes: Sizes, rerun: _Rerun, explain: bool) -> Result:
    """Measure the gap. Without `explain`, another finding has already said what is wrong."""
    comparer = _Comparer(run, sizes, rerun)
    try:
        comparer.compare(explain)
    except NotCompared as reason:
        comparer.result.gap = None
        comparer.result.unchecked.append(("The gradient", str(reason)))
    return comparer.result


class _Comparer:
    def __init__(self, run: Run, sizes: Sizes, rerun: _Rerun) -> None:
        self._run, self._sizes, self._rerun = run, sizes, rerun
        self._probe = events.Probe(fixed_statistics=bool(sizes.norms))
        self.result = Result(fixed_statistics=self._probe.fixed_statistics)
        # What one process gets from its loader.
        self._batch = sum(sizes.shares) if sizes.strategy == "dp" else max(sizes.shares)
        self._line = run.ranks()[0].of(events.Backward)[0].line

    def compare(self, explain: bool) -> None:
        ranks = self._ranks_as_they_are()
        if any(record.in_16_bits for record in ranks):
            self.result.rounding = gaps.ROUNDING_IN_16_BITS
        shares = shares_of(ranks)
        try:
            whole = self._test(ranks, self._joined(ranks, shares))
        except NotCompared as reason:
            with contextlib.suppress(NotCompared):  # If this fails too, the first reason says more.
                if explain:
                    return self._compare_equal_shares_only(
                        self._equal_shares(ranks, shares), reason
                    )
            raise
        self.result.gap = whole.gap
        if not explain:
            return None
        if not self._is_real(whole.gap):
            self._compare_clipping(whole)
        elif unequal := unequal_weights(ranks):
            cause = f"The ranks start with different values of {name_some(unequal)}."
            fix = (
                "Load or seed them alike on all ranks. Only DDP copies rank 0's, of what it wraps."
            )
            self._warn(whole.gap, cause, fix)
        else:
            self._explain(whole, self._equal_shares(ranks, shares), len(shares))
        return self._look_for_added_micro_batches(whole)

    def _ranks_as_they_are(self) -> list[Record]:
        """The rehearsal's own first step will do, unless BatchNorm or its size is in the way."""
        ranks, batch = records_of(self._run, "the ranks"), max(self._sizes.shares)
        needed = _bytes_as_one_batch(ranks, len(shares_of(ranks)))
        part = min(free_memory() / 2 / max(needed, 1), _MOST_MICRO_BATCHES / self._sizes.accumulate)
        if part < 1 and ranks[0].batches:
            least = self._sizes.devices if self._sizes.strategy == "dp" else 1
            self._probe = replace(self._probe, most_samples=least * max(1, int(batch * part)))
        if self._probe == events.Probe():
            return ranks
        return records_of(self._rerun(self._run.plan.devices, self._probe, None), "the ranks")

    def _joined(self, ranks: list[Record], shares: list[Share]) -> Replay:
        if _bytes_as_one_batch(ranks, len(shares)) > free_memory():
            raise NotCompared("the samples of a step do not fit in memory as one batch")
        batches = {key: [share.batches[key] for share in shares] for key in shares[0].batches}
        try:
            tensors = [torch.cat(same) for same in zip(*(s.tensors for s in shares), strict=True)]
        except (RuntimeError, ValueError):
            raise NotCompared("there is no DataLoader, and the batches differ in shape") from None
        samples = len(shares) * (self._probe.most_samples or self._batch)
        weights = assemble([record.weights for record in ranks])
        return Replay(weights, batches, tensors, samples, ranks[0].noise)

    def _equal_shares(self, ranks: list[Record], shares: list[Share]) -> Test:
        replay = self._joined(ranks, shares[:1])
        run = self._rerun(self._run.plan.devices, self._probe, replay)
        equal = records_of(run, "the ranks, given equal batches,")
        if not losses_agree(equal):
            raise NotCompared(
                "equal batches give the ranks different losses. The step has random numbers or "
                "data that a rehearsal cannot repeat"
            )
        return self._test(equal, replay)

    def _test(self, ranks: list[Record], replay: Replay) -> Test:
        one = self._on_one_device(replay)
        right, gradient = unclipped([one]), unclipped(ranks)
        if not is_usable(right) or not all(part.isfinite().all() for part in gradient.values()):
            raise NotCompared("the first step's gradient is zero, or is not finite")
        if any(right[name].shape != gradient[name].shape for name in right.keys() & gradient):
            raise NotCompared("the weights have other shapes on one device")
        return Test(ranks, one, replay, measure_gap(gradient, right))

    def _on_one_device(self, replay: Replay) -> Record:
        run = self._rerun(1, self._probe, replay)
        self.result.has_tried_one_device = True
        if len(run.joined()) > 1:
            raise NotCompared("the script sets its number of ranks itself, so it cannot run on one")
        if run.steps():
            self.result.one_device = self.result.one_device or run
        return records_of(run, "one device")[0]

    def _is_real(self, gap: Gap) -> bool:
        return gap.exceeds(self.result.rounding)

    def _is_a_factor(self, gap: Gap) -> bool:
        return gap.turn <= self.result.rounding

    def _explain(self, whole: Test, equal: Test, shares: int) -> None:
        devices = self._sizes.devices
        # With `shares` times the samples, a mean stays as it is, and a sum grows by that much.
        grows = shares > 1 and is_near(equal.gap.factor, whole.gap.factor * shares, 0.2)
        is_summed = grows and self._is_a_factor(equal.gap)
        is_summed &= any(is_near(equal.gap.factor, right) for right in (1, devices))
        uneven = uneven_terms(whole.ranks)
        if is_summed and self._is_a_factor(whole.gap):
            self._note_the_sum(whole)
        elif self._is_real(equal.gap) and not is_summed:
            self._blame_the_averaging(whole.gap, equal, uneven)
        elif whole.ranks[0].clipped_early:
            cause = "It is clipped after each micro-batch, before the rest has been added."
            self._warn(whole.gap, cause, "Clip once, just before optimizer.step().")
        elif uneven and (counts_differ(uneven) or had_the_same_input(whole)):
            fix = (
                "Sum the loss over its items, and divide by their count in the whole step: over "
                "all micro-batches and, by all_reduce, all ranks. Then multiply by the world "
                "size, since the ranks' gradients are averaged."
            )
            cause = f"With the same samples in every batch, the gap goes. {describe_uneven(uneven)}"
            self._warn(whole.gap, cause, fix, uneven[0].line)
        else:
            self._blame_the_split(whole)

    def _note_the_sum(self, whole: Test) -> None:
        first = whole.ranks[0]
        if is_near(sum(term.weight_as_a_mean for term in first.terms) * whole.one.rescaled, 1):
            # It is a mean, written as a sum over the batch size that the script expects.
            self.result.gap = gap_from_multiple(whole, 1 / len(shares_of(whole.ranks)))
            return
        cause = "The loss is a sum over the samples, or is divided by a fixed number."
        fix = "If that is not meant, take the mean, or allow for it in the learning rate."
        self._warn(whole.gap, cause, fix, severity="note")

    def _blame_the_averaging(self, gap: Gap, equal: Test, uneven: list[LossTerm]) -> None:
        factor, devices = equal.gap.factor, self._sizes.devices
        if not self._is_a_factor(equal.gap):
            self._require_a_repeat(equal)
            cause = "A gap stays with the same samples in every batch. The cause is unknown."
            fix = (
                "Check what the step does only on several devices: what it gathers or reduces, "
                "whether gradients flow back through that, and what depends on the rank."
            )
            return self._warn(gap, cause, fix)
        cause = "That factor stays with the same samples in every batch."
        if not (self._is_a_factor(gap) and is_near(gap.factor, factor)):
            cause = f"With the same samples in every batch, it is {describe_factor(factor)} that."
        cause += f" {describe_uneven(uneven)}" if counts_differ(uneven) else ""
        fix = "Check each division by the world size and by the number of micro-batches."
        if is_near(factor, 1 / devices):
            fix = (
                "The ranks' gradients are already averaged, so do not divide by the world size "
                "again. If you divide by a count over all ranks, or gather features without "
                "their gradients, multiply the loss by the world size."
            )
        elif is_near(factor, devices):
            fix = (
                "Average over the ranks exactly once. Look for an all_reduce of the gradients "
                "with no division, or for a mean that is multiplied by the world size. In a "
                "Trainer's compute_loss, divide the summed loss by num_items_in_batch."
            )
        return self._warn(gap, cause, fix)

    def _blame_the_split(self, whole: Test) -> None:
        has_noise = any(record.has_other_noise for record in (*whole.ranks, whole.one))
        if has_noise or not had_the_same_input(whole) or not whole.ranks[0].batches:
            self.result.gap = None
            why = (
                "one device could not be given exactly the ranks' inputs and noise. Mixup does "
                "that, and so do NumPy's random numbers. With equal batches, the gradient is right"
            )
            self.result.unchecked.append(("The gradient of unequal batches", why))
            return
        self._require_a_repeat(whole)
        cause = (
            "With the same samples in every batch, the gap goes. So a sample's gradient depends "
            "on the others in its batch, as with a contrastive loss, a statistic of the batch or "
            "padding that is not masked."
        )
        fix = "Take each count and statistic over the global batch, and mask the padding."
        self._warn(whole.gap, cause, fix)

    def _require_a_repeat(self, test: Test) -> None:
        """Before a gap with no known cause is reported, one device must agree with itself."""
        again = measure_gap(unclipped([self._on_one_device(test.replay)]), unclipped([test.one]))
        if again.size > test.gap.size / 4:
            raise NotCompared(f"two runs on one device already differ by {percent(again.size)}")

    def _compare_equal_shares_only(self, equal: Test, reason: NotCompared) -> None:
        may_be_summed = not all(term.is_mean for term in equal.one.terms)
        if not self._is_real(equal.gap):
            self._compare_clipping(equal)
        elif not (may_be_summed and is_near(equal.gap.factor, self._sizes.devices)):
            self.result.gap = equal.gap
            self._blame_the_averaging(equal.gap, equal, [])
        self._look_for_added_micro_batches(equal)
        self.result.unchecked.append(("The gradient of unequal batches", str(reason)))

    def _compare_clipping(self, test: Test) -> None:
        """The gradient was right before clipping. A norm that is wrong will show in later steps."""
        gradient, right = (assemble([r.gradient for r in rs]) for rs in (test.ranks, [test.one]))
        if not is_usable(right):
            return
        gap, norms = (
            measure_gap(gradient, right),
            (test.ranks[0].clipping_norm, test.one.clipping_norm),
        )
        fix = (
            "Clip by the norm of the whole gradient, after the ranks have averaged it. Under "
            "FSDP1, call the model's own clip_grad_norm_."
        )
        if norms[0] and norms[1] and not is_near(*norms, 2 * self.result.rounding):  # type: ignore[arg-type]
            problem = (
                f"Clipping measures a gradient of length {norms[0]:.3g} on rank 0, and of "
                f"{norms[1]:.3g} on one device with the same samples."
            )
            self.result.findings.append(finding(CODE, problem, fix, line=self._line))
        elif self._is_real(gap):
            self._warn(gap, "It was right before clipping.", fix)
        if self._is_real(gap):
            self.result.gap = gap

    def _look_for_added_micro_batches(self, test: Test) -> None:
        """This fault is the same on one device. It shows in the gradient that reaches each mean."""
        count = min(self._sizes.accumulate, test.one.passes)
        weights = [term.weight_as_a_mean * test.one.rescaled for term in test.one.terms]
        whole = [t for t, w in zip(test.one.terms, weights, strict=True) if is_near(w, 1, 1e-4)]
        if count < 2 or len(whole) < count or any(is_near(w, 1 / count) for w in weights):
            return
        if all(found.severity == "note" for found in self.result.findings):
            # It looks like a summed loss if the script cuts a larger batch into more micro-batches.
            added = test.one.passes if self.result.findings else count
            self.result.gap, self.result.findings = gap_from_multiple(test, 1 / added), []
        problem = (
            f"The mean losses of a step's {count} micro-batches are added, and not averaged. So "
            f"the gradient is {describe_factor(float(count))} that of their samples as one batch, "
            "on one device too."
        )
        fix = (
            f"Divide each by {count}, or divide a summed loss by the count of the whole step. In "
            "a Trainer's compute_loss, that count is num_items_in_batch."
        )
        self.result.findings.append(finding(CODE, problem, fix, line=whole[0].line))

    def _warn(
        self, gap: Gap, cause: str, fix: str, line: str | None = None, severity: str | None = None
    ) -> None:
        wrong = gap.wrong_layers(self.result.rounding)
        is_local = wrong and all(
            size <= self.result.rounding for name, size in gap.layers.items() if name not in wrong
        )
        if self._is_a_factor(gap) and gap.size > self.result.rounding:
            shape = f"is {describe_factor(gap.factor)}"
        elif is_local and len(wrong) < len(gap.layers):
            most = percent(max(gap.layers.values()))
            shape = f"of {name_layers(wrong)}, and of no other layer, is up to {most} away from"
        elif is_near(gap.factor, 1, 0.1):
            shape = f"is {gap.size:.1%} away, in another direction, from"
        else:
            shape = f"points in another direction, and is about {gap.factor:.2g} times"
        problem = (
            f"On {counted(self._sizes.devices, 'device')}, the gradient {shape} the gradient that "
            f"one device gets from the step's samples as one batch. {cause}"
        )
        layer = wrong[0] if is_local else None
        self.result.findings.append(
            finding(CODE, problem, fix, layer=layer, line=line or self._line, severity=severity)
        )


def _bytes_as_one_batch(ranks: list[Record], shares: int) -> int:
    """Estimate what one device needs: the activations of every share, and their gradients."""
    return 2 * shares * max(record.activation_bytes for record in ranks)
