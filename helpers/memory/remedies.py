"""When a step does not fit: what would make it fit, and what that does to the training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Protocol

import torch

from helpers.memory.events import describe_bytes
from helpers.memory.report import Prediction
from helpers.memory.step import TrainingStep

_STRATEGY_NAMES = {"zero1": "ZeRO", "fsdp": "FSDP"}


@dataclass(frozen=True)
class Remedy:
    """One way to need less memory.

    Attributes:
        name: "accumulation", "AMP", "ZeRO" or "FSDP", or several of them joined by " + ".
        settings: What to change: `audit`'s arguments, and the loader's `batch_size`.
        peak_allocated: The predicted peak on one device, in bytes.
        fits: Whether the step then fits.
        changes_training: False if the weights get the same updates, apart from the order of
            additions. None if that could not be checked.
        effect: The same in words.
    """

    name: str
    settings: dict[str, Any]
    peak_allocated: int
    fits: bool
    changes_training: bool | None = None
    effect: str = ""

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={_as_code(value)}" for name, value in self.settings.items())
        verdict = "fits" if self.fits else "does not fit"
        peak = describe_bytes(self.peak_allocated)
        return f"{self.name} ({settings}): {peak}, {verdict}. {self.effect}"


def _as_code(value: object) -> str:
    if hasattr(value, "param_dtype"):  # A policy's own text lists every default.
        return f"MixedPrecisionPolicy(param_dtype={value.param_dtype})"
    return repr(value)


@dataclass(frozen=True)
class Settings:
    """The settings that a remedy may change."""

    step: TrainingStep
    batch_size: int  # As typed: under DataParallel, the global batch.


class Predictor(Protocol):
    """Predicts one job under any settings: `audit`'s model, or `fit`'s script."""

    def predict(self, step: TrainingStep, batch_size: int, /) -> Prediction: ...

    def largest_batch(self, step: TrainingStep, /) -> int: ...

    def fits(self, prediction: Prediction, /) -> bool: ...


def find_remedies(predictor: Predictor, job: Settings, amp_helps: bool) -> list[Remedy]:
    """Try each remedy alone, and combine them only if none is enough. The lowest peak is first."""
    amp = replace(job, step=replace(job.step, amp=torch.float16))
    alone = [amp] if amp_helps else []
    alone += list(_sharded(job))
    found = [_predicted(predictor, job, other) for other in alone]
    found.append(_with_accumulation(predictor, job, job))

    def nothing_fits() -> bool:
        return not any(remedy and remedy.fits for remedy in found)

    most_sharded = [job, *_sharded(job)][-1]
    if nothing_fits() and most_sharded != job:
        found.append(_with_accumulation(predictor, job, most_sharded))
    if nothing_fits() and amp_helps:
        everything = [amp, *_sharded(amp)][-1]
        found.append(_with_accumulation(predictor, job, everything))

    return sorted(filter(None, found), key=lambda remedy: remedy.peak_allocated)


def _sharded(job: Settings) -> Iterator[Settings]:
    """Yield the job under each strategy that shards more than its own."""
    more = {"zero1": ["fsdp"], "fsdp": []}.get(job.step.strategy or "", ["zero1", "fsdp"])
    per_device = ceil(job.batch_size / job.step.chunks)
    for strategy in more if job.step.devices > 1 else []:
        step = replace(job.step, strategy=strategy)
        if strategy == "fsdp" and step.amp == torch.bfloat16:  # Autocast's copies are not sharded.
            from torch.distributed.fsdp import MixedPrecisionPolicy

            step = replace(step, mp_policy=MixedPrecisionPolicy(param_dtype=step.amp))
        yield Settings(step, per_device)


def _with_accumulation(predictor: Predictor, original: Settings, job: Settings) -> Remedy | None:
    """Keep the global batch, in as few batches as fit. If none does, show the smallest."""
    chunks = job.step.chunks
    per_device = ceil(job.batch_size / chunks)
    if per_device == 1:
        return None if job == original else _predicted(predictor, original, job)
    # From the second batch of a step on, the gradients stay alive through the forward pass. So the
    # largest batch is smaller with accumulation than without.
    try:
        largest = predictor.largest_batch(replace(job.step, accumulate=2))
    except Exception:
        return None
    total = per_device * job.step.accumulate
    sizes = range(max(1, min(largest, per_device - 1)), 0, -1)
    # A divisor keeps the global batch exactly, but is not worth less than half of the batch.
    size = next(size for size in sizes if total % size == 0)
    if 2 * size < sizes[0]:
        size = ceil(total / ceil(total / sizes[0]))
    smaller = Settings(replace(job.step, accumulate=ceil(total / size)), size * chunks)
    return _predicted(predictor, original, smaller)


def _predicted(predictor: Predictor, original: Settings, job: Settings) -> Remedy | None:
    """Predict the job under other settings, and name what they change.

    Return None if the step cannot run that way: FSDP, for one, refuses some models.
    """
    try:
        prediction = predictor.predict(job.step, job.batch_size)
    except Exception:
        return None
    names, settings = [], dict[str, object]()
    if job.step.strategy != original.step.strategy:
        names.append(_STRATEGY_NAMES[job.step.strategy or ""])
        settings["strategy"] = job.step.strategy
    if job.step.mp_policy != original.step.mp_policy:
        settings["mp_policy"] = job.step.mp_policy
    if job.step.amp != original.step.amp:
        names.append("AMP")
        settings["amp"] = job.step.amp
    if job.batch_size != original.batch_size:
        settings["batch_size"] = job.batch_size
    if job.step.accumulate != original.step.accumulate:
        names.append("accumulation")
        settings["accumulate"] = job.step.accumulate
    fits = predictor.fits(prediction)
    return Remedy(" + ".join(names), settings, prediction.peak_allocated, fits)


def with_effect(
    remedy: Remedy, job: Settings, has_batchnorm: bool | None, accumulation_gap: str | None
) -> Remedy:
    """Say whether a remedy changes the training.

    `accumulation_gap` is how far the gradient moves when the loss sees a batch in parts, BatchNorm
    aside: "3%", or "" if it does not move. It and `has_batchnorm` are None if they are unknown.
    """
    settings, step = remedy.settings, job.step
    batch_size = settings.get("batch_size", job.batch_size)
    loaders = step.devices if "strategy" in settings or step.strategy != "dp" else 1
    before = step.global_batch(job.batch_size)
    after = batch_size * settings.get("accumulate", step.accumulate) * loaders

    changes = []
    if "amp" in settings:
        changes.append("it computes in 16 bits, which usually trains as well")
    if "accumulate" in settings and has_batchnorm:
        changes.append("BatchNorm's statistics come from the smaller batch")
    if after != before:
        changes.append(f"the global batch becomes {after:,}")
    # Under DataParallel the loss sees the global batch, and under the others one device's.
    loss_sees_less = "batch_size" in settings
    if loss_sees_less and accumulation_gap:
        changes.append(
            "your loss is not a plain mean over samples, and a split batch moved its gradient by "
            f"{accumulation_gap}"
        )
    unknown = loss_sees_less and (accumulation_gap is None or has_batchnorm is None)
    if changes:
        effect = f"It changes the training: {'; '.join(changes)}."
        return replace(remedy, changes_training=True, effect=effect)
    if unknown:
        effect = "The training stays the same if the loss is a mean over samples (not checked)."
        return replace(remedy, changes_training=None, effect=effect)
    return replace(remedy, changes_training=False, effect="The training stays the same.")
