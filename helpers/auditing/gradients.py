"""The checks that run the user's step: the gradient gap, unused parameters and the real wrapper."""

from dataclasses import replace

import torch
from torch import Tensor

from helpers.auditing import probes
from helpers.auditing.buffers import state_from_one_device
from helpers.auditing.causes import Evidence, Split, explain_gap, gather_evidence
from helpers.auditing.plan import Plan
from helpers.auditing.probes import Gradient, OneDevice
from helpers.auditing.ranks import on_one_rank, on_ranks
from helpers.auditing.steps import Trial
from helpers.auditing.unused import WHAT as UNUSED
from helpers.auditing.unused import check_unused
from helpers.auditing.wrappers import check_wrapper
from helpers.comparing.gaps import ROUNDING, distance, percent
from helpers.findings.outcome import RUN_FAILED, CannotCheck, Outcome, short_reason

GAP = "The gradient gap"


class GradientChecks:
    """Compares the gradient of a split batch with one device's gradient of the same samples.

    BatchNorm's share of the gap is expected, and would hide any other cause. So the causes are
    sought with every BatchNorm frozen at the statistics of the whole batch.
    """

    def __init__(self, plan: Plan, outcome: Outcome, obstacle: str | None) -> None:
        """Run the step on one device, unless an `obstacle` already rules out measuring a gap."""
        self._plan, self._outcome = plan, outcome
        self._one: OneDevice | None = None
        self._frozen = plan.trial
        with outcome.checking(GAP):
            if obstacle:
                raise CannotCheck(obstacle)
            self._one = _on_one_device(plan)
            self._frozen = plan.trial.under(statistics=self._one.statistics)

    def run(self) -> float | None:
        """Add the findings to the outcome, and return the gap, if it can be measured."""
        plan, outcome = self._plan, self._outcome
        parts: list[Gradient] = []
        failure, by_rank = "", [plan.look.unused]
        try:
            parts = self._gradients_of_the_shares(self._frozen)
            by_rank, states = [part.unused for part in parts], [part.state for part in parts]
            outcome.findings += state_from_one_device(states, plan.step.strategy)
        except RUN_FAILED as error:
            failure = short_reason(error)
        with outcome.checking(UNUSED):
            check_unused(plan, by_rank, outcome)
        unused = [] if plan.step.strategy == "dp" else sorted(set().union(*by_rank))
        wrapped = check_wrapper(plan, unused, outcome)

        if self._one is not None:
            with outcome.checking(GAP):
                if not parts:
                    raise CannotCheck(f"the step fails on {len(plan.shares)} devices: {failure}")
                return self._measure_gap(self._one, parts, wrapped)
        return None

    def gap_from_accumulation(self) -> float | None:
        """Return how far accumulation moves the gradient, BatchNorm aside. None if unknown."""
        try:
            split = self._accumulated()
            return split.gap if self._exceeds_noise(split) else 0.0
        except (CannotCheck, *RUN_FAILED):
            return None

    def _measure_gap(self, one: OneDevice, parts: list[Gradient], wrapped: Tensor | None) -> float:
        """Return the gap under the real wrapper, and report any that BatchNorm does not explain."""
        plan = self._plan
        if plan.step.strategy != "dp":
            split = Split("ranks", one.frozen, _mean(parts), parts)
        elif wrapped is None:
            raise CannotCheck("the step fails under DataParallel")
        elif one.statistics:
            frozen = on_one_rank(probes.under_data_parallel, self._frozen)
            split = Split("dp", one.frozen, frozen, parts)
        else:
            split = Split("dp", one.frozen, wrapped, parts)
        if wrapped is None:  # Average by hand, as lesson 03 does.
            if one.statistics:
                parts = self._gradients_of_the_shares(plan.trial)
            wrapped = _mean(parts)

        if self._exceeds_noise(split):
            self._explain(split)
        elif plan.step.accumulate > 1:
            with self._outcome.checking("The gradient under accumulation"):
                accumulated = self._accumulated()
                if self._exceeds_noise(accumulated):
                    self._explain(accumulated)
        self._skip_equal_class_weights(split)
        return distance(wrapped, one.plain)

    def _skip_equal_class_weights(self, split: Split) -> None:
        """List class weights as not checked if every device happened to get the same ones.

        This applies under DataParallel too, since its loss may be inside the model.
        """
        means = {round(mean, 6) for part in split.parts for mean in part.class_weights[:1]}
        if len(means) == 1 and len(split.parts) > 1 and split.gap <= ROUNDING:
            why = "the loss divides by the sum of its class weights, and the few samples here gave "
            why += "each device the same sum. Audit a shuffled loader that has the heavier classes"
            self._outcome.skip("Class weights", why)

    def _gradients_of_the_shares(self, trial: Trial) -> list[Gradient]:
        if self._plan.step.strategy == "dp":
            return on_one_rank(probes.on_each_share, trial)
        return on_ranks(len(trial.shares), probes.on_own_share, trial)

    def _accumulated(self) -> Split:
        """Return the gradient of accumulated batches, beside that of one large batch."""
        # Take the shares in turn on one rank, so that the loss's collectives cannot join them.
        trial, samples = self._frozen, self._frozen.samples
        if self._one is None or len(samples) < 2:
            raise CannotCheck("there is no gradient of a larger batch to compare with")
        whole = self._one.frozen
        if len(trial.shares) == 1 or len(trial.shares[-1]) < len(trial.shares[0]):
            half = len(samples) // 2  # Make two equal batches.
            trial = replace(
                trial.under(period=half), shares=[samples[:half], samples[half:][:half]]
            )
        trial = replace(trial, shares=trial.shares[: max(2, self._plan.step.accumulate)])
        if len(trial.samples) < len(samples) or len(trial.shares[0]) != len(self._frozen.shares[0]):
            [both] = on_one_rank(probes.on_each_share, replace(trial, shares=[trial.samples]))
            whole = both.vector
        parts = on_one_rank(probes.on_each_share, trial)
        # The user's loop may add the batches' losses or average them. Allow for either.
        combined = min(_mean(parts), len(parts) * _mean(parts), key=lambda g: distance(g, whole))
        return Split("accumulation", whole, combined, parts)

    def _exceeds_noise(self, split: Split) -> bool:
        """Tell a gap that the split causes from one that any two runs would show."""
        if not torch.isfinite(split.combined).all():
            raise CannotCheck("a device's gradient is not finite, as when its share has no labels")
        if split.gap <= ROUNDING:
            return False
        assert self._one is not None
        plan = self._plan
        again = on_one_rank(probes.with_other_rounding, self._frozen)
        noise = distance(again, self._one.frozen)
        # NumPy's noise differs between the whole batch and its parts, so it needs more margin.
        if noise < split.gap / (10 if plan.look.draws_outside_pytorch else 4):
            return True
        cause = "rounding, or random numbers that the audit cannot repeat"
        if plan.look.draws_outside_pytorch:
            cause = "the random numbers that the step draws from NumPy or `random`"
        raise CannotCheck(
            f"the gap is {percent(split.gap)}, but two runs on one device already differ by "
            f"{percent(noise)}, because of {cause}"
        )

    def _explain(self, split: Split) -> None:
        plan = self._plan
        try:
            evidence = on_one_rank(gather_evidence, self._frozen)
        except RUN_FAILED:  # The gap is real, even if the step refuses these tiny batches.
            evidence = Evidence(mixing_layer=None, growth="unknown", padding_matters=None)
        self._outcome.findings += explain_gap(split, evidence, plan.model)


def _on_one_device(plan: Plan) -> OneDevice:
    try:
        one = on_one_rank(probes.on_one_device, plan.trial)
    except RUN_FAILED as error:
        raise CannotCheck(
            f"it needs one device's gradient of {len(plan.trial.samples)} samples, and that step "
            f"raises {short_reason(error)}"
        ) from error
    if not (0 < one.plain.norm() < torch.inf and 0 < one.frozen.norm() < torch.inf):
        raise CannotCheck("one device's gradient is zero, or is not finite")
    return one


def _mean(parts: list[Gradient]) -> Tensor:
    return torch.stack([part.vector for part in parts]).mean(0)
