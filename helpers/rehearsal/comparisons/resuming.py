"""Holding a run that was started on the script's own save against the run that went on."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from helpers.comparing.gaps import ROUNDING
from helpers.findings.codes import counted, finding
from helpers.findings.outcome import Outcome
from helpers.rehearsal import events
from helpers.rehearsal.rules import failures
from helpers.rehearsal.rules.sizes import backwards_of_each_step, batches_of_each_step, measure
from helpers.rehearsal.run import Log, Run

STEPS = 2  # To compare. A scheduler that has lost its place shows only in the second.
_SAMPLES = "the samples"


@dataclass
class Result(Outcome):
    traceback: str = ""  # Of the resumed run's crash, if there is a finding.
    # What differs, but may differ only because we cut an epoch of the run that saved.
    unclear: list[str] = field(default_factory=list)


def compare_resuming(run: Run, resumed: Run, saved: events.Snapshot, name: str) -> Result:
    """Compare the steps after the checkpoint `name` in both runs."""
    result = Result(traceback=crash[1].traceback if (crash := resumed.crash()) else "")
    if why := _why_not_compared(resumed):
        result.skip("Resuming", why)
        return result
    other_devices = resumed.plan.devices != run.plan.devices
    where = f" on {counted(resumed.plan.devices, 'device')}" if other_devices else ""
    start = f"The script was started again{where} on its own `{name}`, from step {saved.steps}."
    if not resumed.steps():
        failure = failures.about_failure(resumed)[-1]
        fix = _how_to_load(crash[1].text if crash else "") or failure.fix
        problem = f"{start}\n{failure.problem}"
        result.findings.append(finding("resume-fails", problem, fix, line=failure.line))
        return result

    result.notes.append(f"It was also resumed{where} from its own `{name}`.")
    comparer = _Comparer(run, resumed, saved.steps)
    lost, result.unclear = comparer.differences()
    notes = [] if result.unclear else comparer.notes()
    if lost:
        listed = [f"{part}, on {_name_ranks(ranks, resumed)}" for part, ranks in lost.items()]
        problem = f"{start} These differ from the run that went on:\n- " + "\n- ".join(listed)
        problem += "".join(f"\n{note}" for note, _ in notes if other_devices)
        readers = [rank for rank, log in enumerate(resumed.ranks()) if log.observed("loaded")]
        if readers and all(set(ranks).isdisjoint(readers) for ranks in lost.values()):
            problem += f"\nOnly {_name_ranks(readers, resumed)} read the checkpoint."
            fix = "Load it on every rank. DDP copies only the weights, and only as it wraps them."
        elif all(part.startswith(_SAMPLES) for part in lost):
            fix = (
                "Save the epoch and the samples done in it. On resuming, set the sampler to that "
                "epoch, and skip those samples."
            )
        else:
            fix = (
                "The cause is unknown. Check that each of these is in the checkpoint, is loaded "
                "under the keys that it was saved with, and does not change before the next step."
            )
        result.findings.append(finding("resume-differs", problem, fix))
    elif notes:
        problem, fix = (" ".join(texts) for texts in zip(*notes, strict=True))
        problem = f"{start} {problem}"
        result.findings.append(finding("resume-differs", problem, fix, severity="note"))
    if result.unclear and not lost:
        why = (
            f"the resumed run differs in {' and '.join(result.unclear)}, but the rehearsal cut "
            "the epoch before the save short, which may be the cause. Rehearse with a smaller "
            "data set, so that an epoch can run to its end"
        )
        result.skip("The place at which it resumes", why)
    if saved.steps >= run.steps():
        why = "the run that saved made no further step to compare. Raise --steps"
        result.skip("The steps after resuming", why)
    if other_devices and any(w.sharded for w in run.weights()):
        why = "shards for another number of devices cannot be held against the saved ones"
        result.skip("The resumed weights", why)
    return result


def _why_not_compared(resumed: Run) -> str:
    if resumed.stopped_early:
        return f"{resumed.stopped_early} ended the rehearsal"
    if not resumed.observed("loaded"):
        failure = failures.about_failure(resumed) if resumed.hang or resumed.crash() else []
        ending = "".join(f". {' '.join(found.problem.split())}" for found in failure[-1:])
        return f"started again, the script did not load what it had saved{ending}"
    if not (resumed.steps() or resumed.hang or resumed.crash()):
        return "the script loaded its own save, but had no step left to compare"
    return ""


class _Comparer:
    """Finds what differs in the steps after a save, between a run and its resumed twin."""

    def __init__(self, run: Run, resumed: Run, saved_at: int) -> None:
        self._run, self._resumed, self._saved_at = run, resumed, saved_at
        self._other_devices = len(run.ranks()) != len(resumed.ranks())
        self._other_devices |= run.plan.devices != resumed.plan.devices
        self._follows_a_cut = saved_at >= run.steps_before_a_cut()
        last = run.steps() if self._follows_a_cut else run.steps_before_a_cut()
        # With another global batch, only the first step starts at the same place.
        self._steps = min(1 if self._other_devices else STEPS, last - saved_at, resumed.steps())
        # On another number of devices, each rank is held against rank 0.
        befores = run.ranks()[:1] * len(resumed.ranks()) if self._other_devices else run.ranks()
        self._pairs = list(zip(befores, resumed.ranks(), strict=False))
        self._batches = [_global_batch(one) for one in (run, resumed)]

    def differences(self) -> tuple[dict[str, list[int]], list[str]]:
        """Return what surely differs, each with its ranks, and what our cut may have changed."""
        lost: dict[str, list[int]] = {}
        unclear: dict[str, None] = {}
        for rank, (before, after) in enumerate(self._pairs):
            for part, is_certain in dict(self._of_the_optimizers(before, after)).items():
                if is_certain:
                    lost.setdefault(part, []).append(rank)
                else:
                    unclear[part] = None
        everyone = list(range(len(self._pairs)))
        if _are_in_different_epochs(self._resumed) and not _are_in_different_epochs(self._run):
            lost["the sampler's epoch"] = everyone[1:]
        elif (samples := self._other_samples()) and not self._has_only_another_shuffle():
            if self._follows_a_cut:
                unclear[_SAMPLES] = None
            else:
                lost[samples] = everyone
        elif not (lost or unclear or samples) and self._only_the_gradient_differs():
            if self._follows_a_cut:
                unclear["the gradient"] = None
            else:
                lost["the gradient, although the weights and the samples are the same"] = everyone
        return lost, list(unclear)

    def notes(self) -> list[tuple[str, str]]:
        """List the differences that do little harm, each with its fix."""
        before, after = self._batches
        if before and after and before != after:
            fix = "To go on with the same training, change the per-device batch or accumulation."
            return [(f"Its global batch changes from {before:,} to {after:,}.", fix)]
        if not self._other_devices and (self._other_samples() or self._has_other_noise()):
            fix = "To repeat a run exactly, save each rank's random state, and load it again."
            return [("It has other noise, or another shuffle, than the run that went on.", fix)]
        return []

    def _of_the_optimizers(self, before: Log, after: Log) -> Iterator[tuple[str, bool]]:
        """Yield how the weights and the optimizers differ, as `_of_the_schedule` does."""
        # Optimizers may step at different rates, so find each one's place by the order of events.
        in_order = before.of(events.Step)
        made = in_order[: _place_of(in_order, self._saved_at + 1)]
        for optimizer in sorted({step.optimizer for step in after.of(events.Step)}):
            if not (earlier := [step for step in made if step.optimizer == optimizer]):
                continue
            resumed, following = after.steps(optimizer), before.steps(optimizer)[len(earlier) :]
            digests = {weight.name: weight.digest for weight in earlier[-1].weights}
            state = earlier[-1].state_after
            if following:  # The better measure, since a script may clamp a weight after its step.
                digests = {weight.name: weight.before for weight in following[0].weights}
                state = following[0].state_before
            if not (self._other_devices and any(w.sharded for w in resumed[0].weights)):
                owned = (weight for weight in resumed[0].weights if weight.owned)
                if any(digests.get(w.name, w.before) != w.before for w in owned):
                    yield "the weights", True
                if resumed[0].state_before != state:
                    empty = " (empty)" if resumed[0].state_before is None else ""
                    yield f"the optimizer's state{empty}", True
            for right, step in list(zip(following, resumed, strict=False))[: self._steps]:
                if found := list(self._of_the_schedule(earlier[0], right, step)):
                    yield from found
                    break

    def _of_the_schedule(
        self, first: events.Step, right: events.Step, resumed: events.Step
    ) -> Iterator[tuple[str, bool]]:
        """Yield how the schedule differs, each with whether that is surely the script's doing."""
        # A script may work its place out from the epoch. After a cut one, it is rightly ahead.
        place, expected = (sum(s.schedule_positions[:1]) for s in (resumed, right))
        is_certain = not self._follows_a_cut or (place < expected and not self._other_devices)
        if place != expected and not self._other_devices:
            yield f"the scheduler's position ({place} in place of {expected})", is_certain
        is_certain |= resumed.learning_rates == first.learning_rates and not self._other_devices
        # A recipe may scale its rate with the global batch, or with its square root.
        growth = self._batches[1] / self._batches[0] if all(self._batches) else 1
        for rate, other in zip(resumed.learning_rates, right.learning_rates, strict=False):
            if not any(math.isclose(rate, other * growth**power) for power in (0, 0.5, 1)):
                yield f"the learning rate ({rate:.6g} in place of {other:.6g})", is_certain
                return

    def _passes(self) -> Iterator[tuple[list[events.Backward], list[events.Backward]]]:
        """Pair the backward passes of each step that is compared, for each rank."""
        for before, after in self._pairs:
            going_on = backwards_of_each_step(before)[self._saved_at :][: self._steps]
            yield from zip(going_on, backwards_of_each_step(after), strict=False)

    def _have_the_same_input(self) -> bool:
        def rows(step: list[events.Backward]) -> list[list[int]]:
            return [forward.rows for backward in step for forward in backward.forwards[-1:]]

        return all(rows(right) == rows(step) for right, step in self._passes())

    def _batches_of(self, run: Run) -> list[list[events.Batch]]:
        """List each step's batches, over all ranks."""
        loading = [log for log in run.ranks() if log.trained_batches()]
        each_rank = [batches_of_each_step(log, self._run.ranks()[0]) for log in loading]
        return [sum(step, []) for step in zip(*each_rank, strict=False)]

    def _other_samples(self) -> str:
        """Describe the first step that has other samples than it should, if there is one."""
        if not self._other_devices and self._have_the_same_input():
            return ""
        steps = self._batches_of(self._run)
        going_on = steps[self._saved_at :][: self._steps]
        for right, step in zip(going_on, self._batches_of(self._resumed), strict=False):
            wanted, got = _samples_in(right), _samples_in(step)
            # With another global batch, the smaller step must be part of the larger one.
            if not wanted or not got or wanted <= got or (self._other_devices and got <= wanted):
                continue
            same_epoch = [
                b for s in steps[: self._saved_at] for b in s if b.epoch == right[0].epoch
            ]
            if again := len(got & _samples_in(same_epoch)):
                return (
                    f"{_SAMPLES} ({again} of a step's {len(got)} were already used in this epoch)"
                )
            return f"{_SAMPLES} ({len(got - wanted)} of a step's {len(got)} are other ones)"
        return ""

    def _has_only_another_shuffle(self) -> bool:
        """Return whether both runs start an epoch, and nothing shows that it is another one."""
        steps = self._batches_of(self._run)[self._saved_at], self._batches_of(self._resumed)[0]
        if not all(step and step[0].position == 0 for step in steps):
            return False
        right, epoch = (
            run.ranks()[0].of_epoch(step[0].epoch)
            for run, step in zip((self._run, self._resumed), steps, strict=True)
        )
        if not epoch.shuffled or not (epoch.length == right.length or self._other_devices):
            return False
        # Lightning sets the right epoch, but only after its loader's workers have started.
        told = [seen.detail for seen in self._resumed.observed("set_epoch")[:1]]
        return not epoch.follows_the_epoch or told == [str((right.sampler or {}).get("epoch"))]

    def _has_other_noise(self) -> bool:
        def states(step: list[events.Backward]) -> list[dict[str, int]]:
            # The first pass of a run also has what the script drew as it started.
            return [{site: draw.host_state for site, draw in b.draws.items()} for b in step]

        pairs = [zip(states(a), states(b), strict=False) for a, b in self._passes()]
        differ = any(a[s] != b[s] for pair in pairs for a, b in pair for s in a.keys() & b)
        return differ or not self._have_the_same_input()

    def _only_the_gradient_differs(self) -> bool:
        """Return whether the first step has the same noise, and yet another gradient."""
        # Compare lengths and not bits, since DDP adds in another order in a run's first step.
        if self._other_devices or self._steps < 1 or self._has_other_noise():
            return False
        before, after = self._pairs[0]
        steps = before.steps()[self._saved_at], after.steps()[0]
        right, got = ([weight.gradient_length for weight in step.weights] for step in steps)
        return len(right) == len(got) and math.dist(right, got) > ROUNDING * math.hypot(*right)


def _samples_in(batches: list[events.Batch]) -> set[int]:
    return {sample for batch in batches for sample in batch.samples}


def _global_batch(run: Run) -> int:
    # A resumed run's first step also has the batches that it fetched only to skip them.
    sizes = measure(run.after_steps(1) if run.steps() > 1 else run)
    return sizes.global_batch if sizes else 0


def _place_of(steps: list[events.Step], number: int) -> int:
    """Find where any optimizer makes its step of this number. If none does, that is the end."""
    made: Counter[int] = Counter()
    for place, step in enumerate(steps):
        made[step.optimizer] += 1
        if made[step.optimizer] == number:
            return place
    return len(steps)


def _are_in_different_epochs(run: Run) -> bool:
    """Return whether the ranks start in different epochs, and so share out different shuffles."""
    epochs = [log.of(events.Epoch) for log in run.ranks()]
    firsts = ([epoch.sampler["epoch"] for epoch in own if epoch.sampler][:1] for own in epochs)
    return len({number for first in firsts for number in first}) > 1


def _name_ranks(ranks: list[int], run: Run) -> str:
    if len(ranks) == len(run.ranks()):
        return "every rank"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _how_to_load(error: str) -> str:
    """Return the fix for an error of `load_state_dict` about DDP's `module.`, or else ""."""
    missing, _, unexpected = error.partition("Unexpected key(s)")
    if '"module.' in unexpected and '"module.' not in missing:
        return (
            "The file has DDP's `module.` before each key, and is loaded into the bare model. "
            "Load it into the wrapper, or save model.module.state_dict()."
        )
    if '"module.' in missing and unexpected:
        return "The file has the bare model's keys. Load it into model.module, not the wrapper."
    return ""
