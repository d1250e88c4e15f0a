"""Holding the first step's gradient against one device's. No rule here knows a particular bug.

The main test gives one device all the samples of the step as one batch. If that leaves a gap, a
second test gives every rank, every micro-batch and the one device the *same* samples. A gap that
stays then is a fault in the averaging. One that goes comes from how the samples were split.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from helpers.comparing import gaps
from helpers.comparing.gaps import Gap, describe_factor, measure_gap, percent
from helpers.findings.codes import counted, finding, name_layers, name_some
from helpers.findings.outcome import CannotCheck, Outcome
from helpers.rehearsal import events
from helpers.rehearsal.comparisons import records
from helpers.rehearsal.comparisons.records import Share, StepPair, is_near, records_of, unclipped
from helpers.rehearsal.replay import LossTerm, Record, Replay, assemble
from helpers.rehearsal.rules.sizes import Sizes
from helpers.rehearsal.run import Run
from helpers.usercode.machine import free_memory

CODE = "differs-from-one-device"
# Each micro-batch on one device holds the whole step's samples. With more micro-batches than this,
# the batches are made smaller, so that the comparison costs about as much as this many steps.
_MOST_MICRO_BATCHES = 8
_Rerun = Callable[[int, events.Probe, Replay | None], Run]  # It takes the number of devices.


class GradientComparison:
    """Measures the first step's gap from one device, and adds its findings to an outcome."""

    def __init__(self, run: Run, sizes: Sizes, rerun: _Rerun, outcome: Outcome) -> None:
        self.gap: Gap | None = None
        self.rounding = gaps.ROUNDING
        self.one_device: Run | None = None  # It went on with its own batches, which show its sizes.
        self.has_tried_one_device = False
        self._run, self._sizes, self._rerun, self._outcome = run, sizes, rerun, outcome
        self._probe = events.Probe(fixed_statistics=bool(sizes.norms))
        # What one process gets from its loader.
        self._batch = sum(sizes.shares) if sizes.strategy == "dp" else max(sizes.shares)
        self._line = run.ranks()[0].backwards()[0].line

    def compare(self, explain: bool) -> None:
        """Measure the gap. Without `explain`, another finding has already said what is wrong."""
        try:
            self._compare(explain)
        except CannotCheck as reason:
            self.gap = None
            self._outcome.skip("The gradient", str(reason))

    def _compare(self, explain: bool) -> None:
        ranks = self._first_step_of_the_ranks()
        if any(record.in_16_bits for record in ranks):
            self.rounding = gaps.ROUNDING_IN_16_BITS
        shares = records.shares_of(ranks)
        try:
            whole = self._pair_up(ranks, self._as_one_batch(ranks, shares))
        except CannotCheck as reason:
            with contextlib.suppress(CannotCheck):  # If this fails too, the first reason says more.
                if explain:
                    equal = self._equal_shares(ranks, shares)
                    return self._compare_equal_shares_only(equal, reason)
            raise
        self.gap = whole.gap
        if not explain:
            return None
        if not self._exceeds_rounding(whole.gap):
            self._compare_clipping(whole)
        elif unequal := records.unequal_weights(ranks):
            cause = f"The ranks start with different values of {name_some(unequal)}."
            fix = (
                "Load or seed them alike on all ranks. Only DDP copies rank 0's, of what it wraps."
            )
            self._warn(whole.gap, cause, fix)
        else:
            self._explain(whole, self._equal_shares(ranks, shares), len(shares))
        return self._look_for_added_micro_batches(whole)

    def _first_step_of_the_ranks(self) -> list[Record]:
        """Return the ranks' first step. It is run again if it has BatchNorm, or is too large."""
        ranks, batch = records_of(self._run, "the ranks"), max(self._sizes.shares)
        needed = _bytes_as_one_batch(ranks, len(records.shares_of(ranks)))
        part = min(free_memory() / 2 / max(needed, 1), _MOST_MICRO_BATCHES / self._sizes.accumulate)
        if part < 1 and ranks[0].batches:
            least = self._sizes.devices if self._sizes.strategy == "dp" else 1
            self._probe = replace(self._probe, most_samples=least * max(1, int(batch * part)))
        if self._probe == events.Probe():
            return ranks
        return records_of(self._rerun(self._run.plan.devices, self._probe, None), "the ranks")

    def _as_one_batch(self, ranks: list[Record], shares: list[Share]) -> Replay:
        if _bytes_as_one_batch(ranks, len(shares)) > free_memory():
            raise CannotCheck("the samples of a step do not fit in memory as one batch")
        batches = {key: [share.batches[key] for share in shares] for key in shares[0].batches}
        try:
            tensors = [torch.cat(same) for same in zip(*(s.tensors for s in shares), strict=True)]
        except (RuntimeError, ValueError):
            raise CannotCheck("there is no DataLoader, and the batches differ in shape") from None
        samples = len(shares) * (self._probe.most_samples or self._batch)
        weights = assemble([record.weights for record in ranks])
        return Replay(weights, batches, tensors, samples, ranks[0].noise)

    def _equal_shares(self, ranks: list[Record], shares: list[Share]) -> StepPair:
        """Run the second test, in which every micro-batch of every device is the first share."""
        replay = self._as_one_batch(ranks, shares[:1])
        run = self._rerun(self._run.plan.devices, self._probe, replay)
        equal = records_of(run, "the ranks, given equal batches,")
        if not records.losses_agree(equal):
            raise CannotCheck(
                "equal batches give the ranks different losses. The step has random numbers or "
                "data that a rehearsal cannot repeat"
            )
        return self._pair_up(equal, replay)

    def _pair_up(self, ranks: list[Record], replay: Replay) -> StepPair:
        one = self._on_one_device(replay)
        right, gradient = unclipped([one]), unclipped(ranks)
        if not records.is_usable(right) or not all(
            part.isfinite().all() for part in gradient.values()
        ):
            raise CannotCheck("the first step's gradient is zero, or is not finite")
        if any(right[name].shape != gradient[name].shape for name in right.keys() & gradient):
            raise CannotCheck("the weights have other shapes on one device")
        return StepPair(ranks, one, replay, measure_gap(gradient, right))

    def _on_one_device(self, replay: Replay) -> Record:
        run = self._rerun(1, self._probe, replay)
        self.has_tried_one_device = True
        if len(run.joined()) > 1:
            raise CannotCheck("the script sets its number of ranks itself, so it cannot run on one")
        if run.steps():
            self.one_device = self.one_device or run
        return records_of(run, "one device")[0]

    def _exceeds_rounding(self, gap: Gap) -> bool:
        return gap.exceeds(self.rounding)

    def _is_a_factor(self, gap: Gap) -> bool:
        return gap.turn <= self.rounding

    def _explain(self, whole: StepPair, equal: StepPair, shares: int) -> None:
        """Name the cause of the gap in `whole`, from whether it stays in `equal`."""
        devices = self._sizes.devices
        # With `shares` times the samples, a mean stays as it is, and a sum grows by that much.
        grows = shares > 1 and is_near(equal.gap.factor, whole.gap.factor * shares, 0.2)
        is_summed = grows and self._is_a_factor(equal.gap)
        is_summed &= any(is_near(equal.gap.factor, right) for right in (1, devices))
        uneven = records.uneven_terms(whole.ranks)
        if is_summed and self._is_a_factor(whole.gap):
            self._note_the_sum(whole)
        elif self._exceeds_rounding(equal.gap) and not is_summed:
            self._blame_the_averaging(whole.gap, equal, uneven)
        elif whole.ranks[0].clipped_early:
            cause = "It is clipped after each micro-batch, before the rest has been added."
            self._warn(whole.gap, cause, "Clip once, just before optimizer.step().")
        elif uneven and (records.counts_differ(uneven) or records.had_the_same_input(whole)):
            fix = (
                "Sum the loss over its items, and divide by their count in the whole step: over "
                "all micro-batches and, by all_reduce, all ranks. Then multiply by the world "
                "size, since the ranks' gradients are averaged."
            )
            cause = "With the same samples in every batch, the gap goes. "
            cause += records.describe_uneven(uneven)
            self._warn(whole.gap, cause, fix, uneven[0].line)
        else:
            self._blame_the_split(whole)

    def _note_the_sum(self, whole: StepPair) -> None:
        first = whole.ranks[0]
        if is_near(sum(term.weight_as_a_mean for term in first.terms) * whole.one.rescaled, 1):
            # It is a mean, written as a sum over the batch size that the script expects.
            self.gap = records.gap_from_multiple(whole, 1 / len(records.shares_of(whole.ranks)))
            return
        cause = "The loss is a sum over the samples, or is divided by a fixed number."
        fix = "If that is not meant, take the mean, or allow for it in the learning rate."
        self._warn(whole.gap, cause, fix, severity="note")

    def _blame_the_averaging(self, gap: Gap, equal: StepPair, uneven: list[LossTerm]) -> None:
        """Report a gap that stays when every batch has the same samples."""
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
        cause += f" {records.describe_uneven(uneven)}" if records.counts_differ(uneven) else ""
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

    def _blame_the_split(self, whole: StepPair) -> None:
        """Report a gap that comes only with unequal batches, if both runs had the same input."""
        has_noise = any(record.has_other_noise for record in (*whole.ranks, whole.one))
        if has_noise or not records.had_the_same_input(whole) or not whole.ranks[0].batches:
            self.gap = None
            why = (
                "one device could not be given exactly the ranks' inputs and noise. Mixup does "
                "that, and so do NumPy's random numbers. With equal batches, the gradient is right"
            )
            self._outcome.skip("The gradient of unequal batches", why)
            return
        self._require_a_repeat(whole)
        cause = (
            "With the same samples in every batch, the gap goes. So a sample's gradient depends "
            "on the others in its batch, as with a contrastive loss, a statistic of the batch or "
            "padding that is not masked."
        )
        fix = "Take each count and statistic over the global batch, and mask the padding."
        self._warn(whole.gap, cause, fix)

    def _require_a_repeat(self, pair: StepPair) -> None:
        """Check that one device agrees with itself, before reporting a gap with no known cause."""
        again = measure_gap(unclipped([self._on_one_device(pair.replay)]), unclipped([pair.one]))
        if again.size > pair.gap.size / 4:
            raise CannotCheck(f"two runs on one device already differ by {percent(again.size)}")

    def _compare_equal_shares_only(self, equal: StepPair, reason: CannotCheck) -> None:
        may_be_summed = not all(term.is_mean for term in equal.one.terms)
        if not self._exceeds_rounding(equal.gap):
            self._compare_clipping(equal)
        elif not (may_be_summed and is_near(equal.gap.factor, self._sizes.devices)):
            self.gap = equal.gap
            self._blame_the_averaging(equal.gap, equal, [])
        self._look_for_added_micro_batches(equal)
        self._outcome.skip("The gradient of unequal batches", str(reason))

    def _compare_clipping(self, pair: StepPair) -> None:
        """Compare the clipped gradients, and the norms that the clipping measured."""
        # A wrong norm may be under the limit in this step, and yet clip a later one wrongly.
        gradient, right = (assemble([r.gradient for r in rs]) for rs in (pair.ranks, [pair.one]))
        if not records.is_usable(right):
            return
        gap = measure_gap(gradient, right)
        norm, right_norm = pair.ranks[0].clipping_norm, pair.one.clipping_norm
        fix = (
            "Clip by the norm of the whole gradient, after the ranks have averaged it. Under "
            "FSDP1, call the model's own clip_grad_norm_."
        )
        if norm and right_norm and not is_near(norm, right_norm, 2 * self.rounding):
            problem = (
                f"Clipping measures a gradient of length {norm:.3g} on rank 0, and of "
                f"{right_norm:.3g} on one device with the same samples."
            )
            self._outcome.findings.append(finding(CODE, problem, fix, line=self._line))
        elif self._exceeds_rounding(gap):
            self._warn(gap, "It was right before clipping.", fix)
        if self._exceeds_rounding(gap):
            self.gap = gap

    def _look_for_added_micro_batches(self, pair: StepPair) -> None:
        """Report micro-batches whose mean losses are added, and not averaged."""
        # One device does the same, so there is no gap. But each mean then has the weight 1.
        count = min(self._sizes.accumulate, pair.one.passes)
        weights = [term.weight_as_a_mean * pair.one.rescaled for term in pair.one.terms]
        whole = [t for t, w in zip(pair.one.terms, weights, strict=True) if is_near(w, 1, 1e-4)]
        if count < 2 or len(whole) < count or any(is_near(w, 1 / count) for w in weights):
            return
        if all(found.severity == "note" for found in self._outcome.findings):
            # It looks like a summed loss if the script cuts a larger batch into more micro-batches.
            added = pair.one.passes if self._outcome.findings else count
            self.gap, self._outcome.findings = records.gap_from_multiple(pair, 1 / added), []
        problem = (
            f"The mean losses of a step's {count} micro-batches are added, and not averaged. So "
            f"the gradient is {describe_factor(float(count))} that of their samples as one batch, "
            "on one device too."
        )
        fix = (
            f"Divide each by {count}, or divide a summed loss by the count of the whole step. In "
            "a Trainer's compute_loss, that count is num_items_in_batch."
        )
        self._outcome.findings.append(finding(CODE, problem, fix, line=whole[0].line))

    def _warn(
        self, gap: Gap, cause: str, fix: str, line: str | None = None, severity: str | None = None
    ) -> None:
        """Add a finding that says whether the gap is a factor, a direction or only some layers."""
        wrong = gap.wrong_layers(self.rounding)
        is_local = wrong and all(
            size <= self.rounding for name, size in gap.layers.items() if name not in wrong
        )
        if self._is_a_factor(gap) and gap.size > self.rounding:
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
        self._outcome.findings.append(
            finding(CODE, problem, fix, layer=layer, line=line or self._line, severity=severity)
        )


def _bytes_as_one_batch(ranks: list[Record], shares: int) -> int:
    """Estimate what one device needs: the activations of every share, and their gradients."""
    return 2 * shares * max(record.activation_bytes for record in ranks)
