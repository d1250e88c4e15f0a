"""`predict_script`: does the script fit, with which batch, and what helps if it does not?"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

from helpers.memory.gpus import GPU, GPUS, find_gpu
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.prediction import evaluate, fits_on
from helpers.memory.remedies import Remedy, Settings, find_remedies, with_effect
from helpers.memory.report import Prediction
from helpers.memory.scripts.process import Job, ScriptProcess, Traced, Variant
from helpers.memory.step import TrainingStep, check_count
from helpers.memory.sweeps import BatchSizes
from helpers.memory.tracing import Trace
from helpers.usercode.scripts import find_script


@dataclass(frozen=True, repr=False)
class ScriptPrediction(Prediction):
    """A `Prediction` of a script's own step.

    Attributes:
        largest_batch: The largest per-device batch that fits, with the script's other settings.
            It is 0 if none does, and None if the script's batch could not be changed.
        remedies: If the step does not fit, what would need less, with the lowest peak first.
        smallest_gpu: The smallest like GPU in `memory.GPUS` on which the step fits as it is.
        facts: What was found in the script: its model, optimizer, batch and so on.
        output: What the script printed.
    """

    largest_batch: int | None = None
    remedies: list[Remedy] = field(default_factory=list)
    smallest_gpu: str | None = None
    facts: dict[str, str] = field(default_factory=dict)
    output: str = ""

    def __repr__(self) -> str:
        lines = [f"{name:15}{value}" for name, value in self.facts.items()]
        lines += ["", super().__repr__(), ""]
        if self.largest_batch is not None:
            largest = f"The largest per-device batch that fits is {self.largest_batch:,}."
            lines.append(largest if self.largest_batch else "Not even one sample fits.")
        if self.smallest_gpu:
            lines.append(
                f"As it is, the smallest known GPU that it fits is the {self.smallest_gpu}."
            )
        if self.remedies:
            lines += ["Remedies, with the lowest peak first:", *(f"- {r}" for r in self.remedies)]
        if not (self.fits or any(remedy.fits for remedy in self.remedies)):
            lines.append("Use more or larger GPUs, checkpointing, or a smaller model or optimizer.")
        return "\n".join(lines).strip()

    def to_json(self) -> str:
        names = """fits peak_allocated peak_reserved nvidia_smi by_kind largest_batch smallest_gpu
            optimizer facts notes leaves_out"""
        report = {name: getattr(self, name) for name in names.split()}
        report |= {"gpu": self.gpu and self.gpu.name, "remedies": [*map(vars, self.remedies)]}
        return json.dumps(report, indent=2, default=str)


def predict_script(
    script: str | os.PathLike[str],
    *args: object,
    gpu: str | GPU,
    devices: int = 1,
    module: bool = False,
    on_progress: Callable[[str], None] = lambda text: None,
) -> ScriptPrediction:
    """Predict the GPU memory of an unchanged training script, at its real size, with no GPU.

    The script runs as rank 0, on tensors that have no data, for three optimizer steps. What it
    writes goes to a scratch folder, and only reads reach the network.

    Args:
        script: A Python file, as you would give it to `torchrun` or `python`.
        args: Its command-line arguments.
        gpu: A name in `memory.GPUS`, or a `memory.GPU`.
        devices: How many of those GPUs the job has.
        module: Whether `script` is a module's dotted name, to be run as by `python -m`.
        on_progress: Hears what is being done, and of large downloads.

    Raises:
        PredictionError: The script does something that cannot be followed, or fails.
    """
    check_count("devices", devices)
    if (known := find_gpu(gpu)) is None:
        raise ValueError(f"gpu must be one of {', '.join(GPUS)}, or a memory.GPU")
    path = os.fspath(script if module else find_script(script))
    job = Job([path, *map(str, args)], known, devices, module, as_torchrun=devices > 1)
    with ScriptProcess(job, on_progress) as process:
        return _Predictor(process).report()


class _Predictor:
    """Predicts the script under other settings, as `remedies.find_remedies` asks for them."""

    def __init__(self, process: ScriptProcess) -> None:
        self._process, self._gpu = process, process.job.gpu
        self._traced = cache(process.trace)
        self._own = self._trace_as_written()
        self.largest_batch = cache(self._find_largest_batch)

    def _trace_as_written(self) -> Traced:
        """Trace the script, and again with `torchrun`'s variables if it fails for lack of them."""
        process = self._process
        try:
            own = process.trace(Variant())
        except PredictionError as error:
            if process.job.as_torchrun or not re.search(r"RANK\b|WORLD_SIZE", str(error)):
                raise
            process.job, process.output = replace(process.job, as_torchrun=True), ""
            own = process.trace(Variant())
        # A count that only goes to a log gives the same step with any value.
        if own.unread_integers and self._traced(Variant(stand_in=2)).trace != own.trace:
            raise PredictionError(
                f"cannot predict the step at {' or '.join(own.unread_integers)}: a shape depends "
                "on a number that is too much to compute on the CPU."
            )
        return own

    def _trace(self, step: TrainingStep, batch_size: int | None) -> Trace:
        """Trace the variant in which the script has these settings."""
        own = self._own
        variant = Variant(
            None if batch_size == own.batch_size else batch_size,
            None if batch_size == own.batch_size or own.has_loader else own.batch_size,
            keeps_gradients=step.accumulate > own.step.accumulate == 1,
            adds_amp=step.amp != own.step.amp,
            sharding=replace(step, accumulate=1) if step.strategy != own.step.strategy else None,
        )
        traced = own if variant == Variant() else self._traced(variant)
        if traced.batch_size != batch_size:
            raise PredictionError("its batches come neither from a DataLoader nor from the CPU.")
        return traced.trace

    def predict(self, step: TrainingStep, batch_size: int) -> Prediction:
        return evaluate(self._trace(step, batch_size), self._gpu)

    def fits(self, prediction: Prediction) -> bool:
        return bool(prediction.fits)

    def _find_largest_batch(self, step: TrainingStep) -> int:
        own = self._own.batch_size or 1
        lasting = self.predict(step, own).by_kind
        if lasting["parameters"] + lasting["optimizer"] > self._gpu.capacity:
            return 0
        sizes = BatchSizes(lambda size: self._trace(step, size * step.chunks), self._gpu)
        if own > step.chunks or sizes(2).fits:  # Otherwise a third trace would be wasted.
            sizes.assume_line(own // step.chunks)
        return sizes.largest_batch()

    def report(self) -> ScriptPrediction:
        own, largest, remedies = self._own, None, []
        prediction = evaluate(own.trace, self._gpu)
        notes = prediction.notes
        try:
            largest = self.largest_batch(own.step)
        except PredictionError as error:
            notes += (f"Other batch sizes could not be tried: {error}",)
        if not prediction.fits and own.batch_size:
            job = Settings(own.step, own.batch_size)
            found = find_remedies(self, job, own.amp_helps)
            remedies = [with_effect(remedy, job, own.has_batchnorm, None) for remedy in found]
        return ScriptPrediction(
            **vars(replace(prediction, notes=notes)),
            largest_batch=largest,
            remedies=remedies,
            smallest_gpu=self._smallest_gpu(prediction),
            facts=own.facts,
            output=self._process.output,
        )

    def _smallest_gpu(self, prediction: Prediction) -> str | None:
        """Try the GPUs that take the traced kernels. Older ones lack bf16 and flash attention."""
        is_modern = self._gpu.capability >= (8, 0)
        for gpu in sorted(GPUS.values(), key=lambda gpu: gpu.capacity):
            has_room = gpu.capacity > prediction.peak_allocated - prediction.by_kind["workspaces"]
            is_alike = gpu.capability >= (8, 0) or not is_modern
            if has_room and is_alike and fits_on(gpu, self._own.trace):
                return gpu.name
        return None
