"""Making each comparison, and starting the further runs that it needs."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from helpers.comparing.gaps import ROUNDING, Gap
from helpers.findings.outcome import Outcome
from helpers.rehearsal import events
from helpers.rehearsal.comparisons import data, gradient, resuming
from helpers.rehearsal.job import Job
from helpers.rehearsal.replay import Replay
from helpers.rehearsal.rules import loop, weights
from helpers.rehearsal.rules.sizes import Sizes, measure
from helpers.rehearsal.run import Log, Run

_STEPS_ON_ONE_DEVICE = 4  # Two may hold the ranks' samples. The others show the script's own sizes.
_SECONDS_FOR_WHOLE_EPOCHS = 60


@dataclass
class Compared(Outcome):
    """What all the comparisons of one rehearsal have shown."""

    gap: Gap | None = None
    rounding: float = ROUNDING
    one_device: Run | None = None
    traceback: str = ""  # Of the resumed run.
    stopped_early: str = ""


def compare(job: Job, run: Run, resume_with: list[str], resume_devices: int) -> Compared:
    """Hold `run` against one device, and against a run that resumes from its first save."""
    compared = Compared()
    sizes = None if run.splits_the_model() or not run.steps() else measure(run)
    if sizes and run.ended_early():
        compared.skip("The gradient", "the rehearsal did not come to its end")
    elif sizes:
        _compare_with_one_device(job, run, sizes, compared)
    if run.snapshot() and not run.ended_early():
        result = _resume(job, run, resume_with, resume_devices)
        if result.unclear and not result.findings and (whole := _with_whole_epochs(job, run)):
            result = _resume(job, whole, resume_with, resume_devices)
        compared.findings += result.findings
        compared.unchecked += result.unchecked
        compared.notes += result.notes
        compared.traceback = result.traceback if result.findings else ""
    compared.stopped_early = job.stopped_early
    return compared


def _compare_with_one_device(job: Job, run: Run, sizes: Sizes, compared: Compared) -> None:
    """Compare the gradient and the data, and list what could not be compared."""

    def rerun(devices: int, probe: events.Probe | None, replay: Replay | None) -> Run:
        steps = _STEPS_ON_ONE_DEVICE if devices == 1 else 1
        plan = replace(run.plan, devices=devices, probe=probe, cut_training=False)
        plan = replace(plan, steps=steps, stop_after=steps, resumes_by_flag=False)
        label = "On one device" if devices == 1 else "Comparing the gradient"
        return job.run(plan, run.as_torchrun, label, replay=replay)

    firsts = [steps for number, steps in weights.steps_side_by_side(run) if number == 1]
    is_explained = any(map(weights.differing_weights, firsts))
    is_explained |= loop.spoils_the_gradient(run, sizes)
    result = gradient.GradientComparison(run, sizes, rerun, compared)
    result.compare(explain=not is_explained)
    compared.gap, compared.rounding = result.gap, result.rounding
    one = result.one_device
    if one is None and not result.has_tried_one_device:
        one = rerun(1, None, None)
    compared.one_device = one if one and one.steps() and len(one.joined()) < 2 else None
    compared.findings += data.validation_leak(run)
    compared.findings += data.missed_samples(run, sizes, compared.one_device)
    if compared.one_device is None and sizes.devices > 1 and not job.stopped_early:
        why = "the script made no step there, so the figures and the data were not compared"
        compared.skip("One device", why)
    if result.gap and _has_a_later_network(run.ranks()[0]):
        why = "only the backward passes before the first optimizer's step are compared"
        compared.skip("The gradient of the other optimizers", why)
    if not data.can_see_a_leak(run):
        why = "the ranks' data sets differ, and are too large to read. Seed any split alike on all"
        compared.skip("Whether validation samples are trained on", why)
    if result.gap and sizes.norms:
        compared.notes.append("For the gap, BatchNorm's statistics were fixed.")
    if result.gap and result.rounding > ROUNDING:
        compared.notes.append(f"In 16 bits, a gap of up to {result.rounding:.0%} may be rounding.")


def _has_a_later_network(log: Log) -> bool:
    """Return whether a second optimizer has a backward pass of its own, as in a GAN."""
    order = [e for e in log.entries if isinstance(e, events.Backward | events.Step)]
    pairs = (pair for pair in pairwise(order) if isinstance(pair[0], events.Backward))
    return any(isinstance(after, events.Step) and after.optimizer for _, after in pairs)


def _resume(job: Job, run: Run, flags: list[str], devices: int) -> resuming.Result:
    """Start the script again on its first save. With `{}`, try each thing that it may stand for."""
    saved = run.snapshot()
    assert saved
    plan = replace(run.plan, devices=devices, probe=None, resume_from=saved.folder)
    plan = replace(plan, stop_after=resuming.STEPS)
    has_a_place = any("{}" in flag for flag in flags)
    results = []
    paths = _checkpoints(run, saved.steps)
    for path in paths if has_a_place else [paths[0] if not paths[0].suffix else Path(saved.name)]:
        arguments = tuple(flag.replace("{}", str(path)) for flag in flags)
        resumed = job.run(plan, run.as_torchrun, "Resuming", arguments)
        results.append(resuming.compare_resuming(run, resumed, saved, path.name))
        if resumed.observed("loaded"):
            return results[-1]
    return results[0]


def _checkpoints(run: Run, steps: int) -> list[Path]:
    """List the file and the folder of a save, the likelier first."""
    sizes = {
        f: n for s in run.of(events.Snapshot) if s.steps == steps for f, n in s.checkpoints.items()
    }
    # Of several files, the one to resume from is the latest, and has the optimizer's state too.
    file = max(sizes, key=lambda f: ("best" not in f.name, "last" in f.name, sizes[f], f.name))
    are_parts = any(path.parent == file.parent and path.suffix != file.suffix for path in sizes)
    return [file.parent, file] if are_parts else [file, file.parent]


def _with_whole_epochs(job: Job, run: Run) -> Run | None:
    """Run up to the same save again with no cut, if that is quick enough."""
    saved, sizes, log = run.snapshot(), measure(run), run.ranks()[0]
    if not (saved and sizes and sizes.steps_per_epoch):
        return None
    epochs = math.ceil(saved.steps / max(1, run.steps_before_a_cut()))
    steps = epochs * sizes.steps_per_epoch + resuming.STEPS
    seconds = statistics.median(b.when - a.when for a, b in pairwise(log.steps()))
    if steps * seconds > min(_SECONDS_FOR_WHOLE_EPOCHS, (job.deadline - time.monotonic()) / 3):
        return None
    plan = replace(run.plan, steps=steps, stop_after=steps, cut_training=False, probe=None)
    whole = job.run(plan, run.as_torchrun, "With whole epochs")
    return whole if whole.snapshot() and not whole.ended_early() else None
