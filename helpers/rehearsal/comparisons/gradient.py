"""Holding the first step's gradient against one device's. No rule here knows a particular bug.

The main test gives one device all the samples of the step as one batch. If that leaves a gap, a
second test gives every rank, every micro-batch and the one device the *same* samples. A gap that
stays then is a fault in the averaging. One that goes comes from how the samples were split.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from textwrap import shorten

import torch
from torch import Tensor

from helpers.comparing import gaps
from helpers.comparing.gaps import Gap, describe_factor, measure_gap, percent
from helpers.findings.codes import Finding, counted, finding, name_layers
from helpers.rehearsal import events
from helpers.rehearsal.replay import FirstLayerInput, LossTerm, Record, Replay, assemble
from helpers.rehearsal.rules.sizes import Sizes
from helpers.rehearsal.run import Run
from helpers.usercode.machine import free_memory

CODE = "differs-from-one-device"
# Each micro-batch on one device holds the whole step's samples. With more micro-batches than this,
# the batches are made smaller, so that the comparison costs about as much as this many steps.
_MOST_MICRO_BATCHES = 8
_Rerun = Callable[[int, events.Probe, Replay | None], Run]  # It takes the number of devices.


class NotCompared(Exception):
    """Its argument says why."""


@dataclass
class Result:
    gap: Gap | None = None
    rounding: float = gaps.ROUNDING
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[tuple[str, str]] = field(default_factory=list)
    fixed_statistics: bool = False
    one_device: Run | None = None  # It went on with its own batches, which show its sizes.
    has_tried_one_device: bool = False


@dataclass(frozen=True)
class _Test:
    """The same step on the ranks and on one device."""

    ranks: list[Record]
    one: Record
    replay: Replay
    gap: Gap  # Before clipping, which would hide a wrong scale.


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
        shares = _shares(ranks)
        try:
            whole = self._test(ranks, self._joined(ranks, shares))
        except NotCompared as reason:
            if not explain:
                raise
            return self._compare_equal_shares_only(self._equal_shares(ranks, shares), str(reason))
        self.result.gap = whole.gap
        if not explain:
            return None
        if not self._is_real(whole.gap):
            self._compare_clipping(whole)
        else:
            self._explain(whole, self._equal_shares(ranks, shares), len(shares))
        return self._look_for_added_micro_batches(whole)

    def _ranks_as_they_are(self) -> list[Record]:
        """The rehearsal's own first step will do, unless BatchNorm or its size is in the way."""
        ranks, batch = _records(self._run, "the ranks"), max(self._sizes.shares)
        # One device holds the activations of every share at once, and their gradients.
        needed = 2 * len(_shares(ranks)) * max(record.activation_bytes for record in ranks)
        part = min(free_memory() / 2 / max(needed, 1), _MOST_MICRO_BATCHES / self._sizes.accumulate)
        if part < 1 and ranks[0].batches:
            least = self._sizes.devices if self._sizes.strategy == "dp" else 1
            self._probe = replace(self._probe, most_samples=least * max(1, int(batch * part)))
        if self._probe == events.Probe():
            return ranks
        return _records(self._rerun(self._run.plan.devices, self._probe, None), "the ranks")

    def _joined(self, ranks: list[Record], shares: list["_Share"]) -> Replay:
        needed = 2 * len(shares) * max(record.activation_bytes for record in ranks)
        if needed > free_memory():
            raise NotCompared("the samples of a step do not fit in memory as one batch")
        batches = {key: [share.batches[key] for share in shares] for key in shares[0].batches}
        try:
            tensors = [torch.cat(same) for same in zip(*(s.tensors for s in shares), strict=True)]
        except (RuntimeError, ValueError):
            raise NotCompared("there is no DataLoader, and the batches differ in shape") from None
        samples = len(shares) * (self._probe.most_samples or self._batch)
        weights = assemble([record.weights for record in ranks])
        return Replay(weights, batches, tensors, samples, ranks[0].noise)

    def _equal_shares(self, ranks: list[Record], shares: list["_Share"]) -> _Test:
        replay = self._joined(ranks, shares[:1])
        run = self._rerun(self._run.plan.devices, self._probe, replay)
        equal = _records(run, "the ranks, given equal batches,")
        if not _losses_agree(equal):
            raise NotCompared(
                "equal batches give the ranks different losses. The step has random numbers or "
                "data that a rehearsal cannot repeat"
            )
        return self._test(equal, replay)

    def _test(self, ranks: list[Record], replay: Replay) -> _Test:
        one = self._on_one_device(replay)
        right, gradient = _unclipped([one]), _unclipped(ranks)
        if not _is_usable(right) or not all(part.isfinite().all() for part in gradient.values()):
            raise NotCompared("the first step's gradient is zero, or is not finite")
        if any(right[name].shape != gradient[name].shape for name in right.keys() & gradient):
            raise NotCompared("the weights have other shapes on one device")
        return _Test(ranks, one, replay, measure_gap(gradient, right))

    def _on_one_device(self, replay: Replay) -> Record:
        run = self._rerun(1, self._probe, replay)
        self.result.has_tried_one_device = True
        if len(run.joined()) > 1:
            raise NotCompared("the script sets its number of ranks itself, so it cannot run on one")
        if run.steps():
            self.result.one_device = self.result.one_device or run
        return _records(run, "one device")[0]

    def _is_real(self, gap: Gap) -> bool:
        return gap.exceeds(self.result.rounding)

    def _is_a_factor(self, gap: Gap) -> bool:
        return gap.turn <= self.result.rounding

    def _explain(self, whole: _Test, equal: _Test, shares: int) -> None:
        devices = self._sizes.devices
        # With `shares` times the samples, a mean stays as it is, and a sum grows by that much.
        grows = shares > 1 and _is_near(equal.gap.factor, whole.gap.factor * shares, 0.2)
        is_summed = grows and self._is_a_factor(equal.gap)
        is_summed &= any(_is_near(equal.gap.factor, right) for right in (1, devices))
        uneven = _uneven_terms(whole.ranks)
        if is_summed and self._is_a_factor(whole.gap):
            self._note_the_sum(whole)
        elif self._is_real(equal.gap) and not is_summed:
            self._blame_the_averaging(whole.gap, equal, uneven)
        elif whole.ranks[0].clipped_early:
            cause = "It is clipped after each micro-batch, before the rest has been added."
            self._warn(whole.gap, cause, "Clip once, just before optimizer.step().")
        elif uneven and (_counts_differ(uneven) or _had_the_same_input(whole)):
            fix = (
                "Sum the loss over its items, and divide by their count in the whole step: over "
                "all micro-batches and, by all_reduce, all ranks. Then multiply by the world "
                "size, since the ranks' gradients are averaged."
            )
            cause = f"With the same samples in every batch, the gap goes. {_describe(uneven)}"
            self._warn(whole.gap, cause, fix, uneven[0].line)
        else:
            self._blame_the_split(whole)

    def _note_the_sum(self, whole: _Test) -> None:
        first = whole.ranks[0]
        if _is_near(sum(term.weight_as_a_mean for term in first.terms) * whole.one.rescaled, 1):
            # It is a mean, written as a sum over the batch size that the script expects.
            self.result.gap = _gap_from_multiple(whole, 1 / len(_shares(whole.ranks)))
            return
        cause = "The loss is a sum over the samples, or is divided by a fixed number."
        fix = "If that is not meant, take the mean, or allow for it in the learning rate."
        self._warn(whole.gap, cause, fix, severity="note")

    def _blame_the_averaging(self, gap: Gap, equal: _Test, uneven: list[LossTerm]) -> None:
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
        if not (self._is_a_factor(gap) and _is_near(gap.factor, factor)):
            cause = f"With the same samples in every batch, it is {describe_factor(factor)} that."
        cause += f" {_describe(uneven)}" if _counts_differ(uneven) else ""
        fix = "Check each division by the world size and by the number of micro-batches."
        if _is_near(factor, 1 / devices):
            fix = (
                "The ranks' gradients are already averaged, so do not divide by the world size "
                "again. If you divide by a count over all ranks, or gather features without "
                "their gradients, multiply the loss by the world size."
            )
        elif _is_near(factor, devices):
            fix = (
                "Average over the ranks exactly once. Look for an all_reduce of the gradients "
                "with no division, or for a mean that is multiplied by the world size. In a "
                "Trainer's compute_loss, divide the summed loss by num_items_in_batch."
            )
        return self._warn(gap, cause, fix)

    def _blame_the_split(self, whole: _Test) -> None:
        has_noise = any(record.has_other_noise for record in (*whole.ranks, whole.one))
        if has_noise or not _had_the_same_input(whole) or not whole.ranks[0].batches:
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

    def _require_a_repeat(self, test: _Test) -> None:
        """Before a gap with no known cause is reported, one device must agree with itself."""
        again = measure_gap(_unclipped([self._on_one_device(test.replay)]), _unclipped([test.one]))
        if again.size > test.gap.size / 4:
            raise NotCompared(f"two runs on one device already differ by {percent(again.size)}")

    def _compare_equal_shares_only(self, equal: _Test, reason: str) -> None:
        self.result.unchecked.append(("The gradient of unequal batches", reason))
        may_be_summed = not all(term.is_mean for term in equal.one.terms)
        if not self._is_real(equal.gap):
            self._compare_clipping(equal)
        elif not (may_be_summed and _is_near(equal.gap.factor, self._sizes.devices)):
            self.result.gap = equal.gap
            self._blame_the_averaging(equal.gap, equal, [])
        self._look_for_added_micro_batches(equal)

    def _compare_clipping(self, test: _Test) -> None:
        """The gradient was right before clipping. A norm that is wrong will show in later steps."""
        gradient, right = (assemble([r.gradient for r in rs]) for rs in (test.ranks, [test.one]))
        if not _is_usable(right):
            return
        gap, norms = (
            measure_gap(gradient, right),
            (test.ranks[0].clipping_norm, test.one.clipping_norm),
        )
        fix = (
            "Clip by the norm of the whole gradient, after the ranks have averaged it. Under "
            "FSDP1, call the model's own clip_grad_norm_."
        )
        if norms[0] and norms[1] and not _is_near(*norms, 2 * self.result.rounding):  # type: ignore[arg-type]
            problem = (
                f"Clipping measures a gradient of length {norms[0]:.3g} on rank 0, and of "
                f"{norms[1]:.3g} on one device with the same samples."
            )
            self.result.findings.append(finding(CODE, problem, fix, line=self._line))
        elif self._is_real(gap):
            self._warn(gap, "It was right before clipping.", fix)
        if self._is_real(gap):
            self.result.gap = gap

    def _look_for_added_micro_batches(self, test: _Test) -> None:
        """This fault is the same on one device. It shows in the gradient that reaches each mean."""
        count = min(self._sizes.accumulate, test.one.passes)
        weights = [term.weight_as_a_mean * test.one.rescaled for term in test.one.terms]
        whole = [t for t, w in zip(test.one.terms, weights, strict=True) if _is_near(w, 1, 1e-4)]
        if count < 2 or len(whole) < count or any(_is_near(w, 1 / count) for w in weights):
            return
        if all(found.severity == "note" for found in self.result.findings):
            # It looks like a summed loss if the script cuts a larger batch into more micro-batches.
            added = test.one.passes if self.result.findings else count
            self.result.gap, self.result.findings = _gap_from_multiple(test, 1 / added), []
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
        elif _is_near(gap.factor, 1, 0.1):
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


@dataclass(frozen=True)
class _Share:
    """One micro-batch of one rank."""

    batches: dict[int, bytes]  # Its packed samples, from each data set.
    tensors: list[Tensor]  # With no loader.


def _shares(ranks: list[Record]) -> list[_Share]:
    loading = [record for record in ranks if record.batches]
    if not loading:
        shares = [_Share({}, tensors) for record in ranks for tensors in record.tensors if tensors]
        if not shares:
            raise NotCompared("no DataLoader and no model's input showed the step's samples")
        return shares
    shares, keys = [], list(loading[0].batches)
    for record in loading:
        # A loader may have read ahead. And accelerate can load on rank 0 for all the ranks.
        used = record.passes * len(ranks) // len(loading)
        for packed in list(zip(*record.batches.values(), strict=False))[:used]:
            if None in packed or len(packed) != len(keys):
                raise NotCompared("the samples cannot be pickled, or the ranks have other loaders")
            shares.append(_Share(dict(zip(keys, packed, strict=True)), []))  # type: ignore[arg-type]
    return shares


def _records(run: Run, who: str) -> list[Record]:
    records = [run.records.get(log.pid) for log in run.ranks()]
    if records and all(records):
        if obstacle := next((r.obstacle for r in records if r and r.obstacle), None):
            raise NotCompared(obstacle)
        return [record for record in records if record]
    if run.stopped_early:
        raise NotCompared(f"{run.stopped_early} ended the rehearsal")
    if found := run.crash():
        crash = found[1]
        what = shorten(f"{crash.kind}: {crash.text}".strip(": "), 160)
        raise NotCompared(f"{who} stopped{f' at {crash.line}' if crash.line else ''} with {what}")
    raise NotCompared(f"{who} made no step with a torch.optim.Optimizer")


def _unclipped(records: list[Record]) -> dict[str, Tensor]:
    return assemble([r.gradient if r.unclipped is None else r.unclipped for r in records])


def _gap_from_multiple(test: _Test, factor: float) -> Gap:
    right = {name: factor * part for name, part in _unclipped([test.one]).items()}
    return measure_gap(_unclipped(test.ranks), right)


def _is_usable(gradient: dict[str, Tensor]) -> bool:
    return 0 < sum(part.double().square().sum().item() for part in gradient.values()) < math.inf


def _is_near(value: float, other: float, fraction: float = 0.01) -> bool:
    return math.isclose(value, other, rel_tol=fraction)


def _by_site(terms: Iterable[LossTerm]) -> list[list[LossTerm]]:
    sites: dict[tuple[str, int], list[LossTerm]] = {}
    for term in terms:
        sites.setdefault(term.site, []).append(term)
    return list(sites.values())


def _same_terms(ranks: list[Record]) -> Iterable[list[LossTerm]]:
    """Yield each term of the loss, as it was in every micro-batch of every rank."""
    shares = len(_shares(ranks))
    for terms in _by_site(term for record in ranks for term in record.terms):
        if len(terms) % shares == 0:  # One line may compute several terms.
            each = len(terms) // shares
            yield from (terms[position::each] for position in range(each))


def _losses_agree(ranks: list[Record]) -> bool:
    return all(_is_near(t.value, same[0].value, 1e-3) for same in _same_terms(ranks) for t in same)


def _uneven_terms(ranks: list[Record]) -> list[LossTerm]:
    """Find a term whose items count for more in some micro-batches than in others."""
    for terms in _same_terms(ranks):
        if not all(_is_near(t.weight_of_an_item, terms[0].weight_of_an_item, 1e-3) for t in terms):
            return terms
    return []


def _counts_differ(terms: list[LossTerm]) -> bool:
    return len({term.count for term in terms}) > 1


def _describe(uneven: list[LossTerm]) -> str:
    weights = [abs(term.weight_of_an_item) for term in uneven if term.coefficient]
    counts = [term.count for term in uneven]
    sizes = f"The batches have {min(counts):g} to {max(counts):g} tokens or other items. "
    return (
        f"{sizes if _counts_differ(uneven) else ''}An item in one batch counts up to "
        f"{max(weights) / min(weights):.2f} times as much as one in another."
    )


def _had_the_same_input(test: _Test) -> bool:
    """Whether the same values entered the model. Padding may add more of one token."""
    ranks = [record.entered for record in test.ranks]
    one: FirstLayerInput = test.one.entered
    repeats = test.one.micro_batches()
    tokens = {token for entered in (*ranks, one) for token in entered.counts}
    differing = sum(
        repeats * sum(entered.counts.get(token, 0) for entered in ranks) != one.counts.get(token, 0)
        for token in tokens
    )
    squares = repeats * sum(entered.squares for entered in ranks)
    return differing <= 1 and _is_near(squares, one.squares, 1e-6)
