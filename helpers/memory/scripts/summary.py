"""Describing what a script did: the rows of the report, and a trace of its steps alone."""

import gc
import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from helpers.memory.events import Event
from helpers.memory.meta_cuda.tracer import Tracer
from helpers.memory.scripts.process import STRATEGY_NAMES
from helpers.memory.step import TrainingStep
from helpers.memory.tracing import name_optimizers
from helpers.memory.tracking import parameters_of
from helpers.memory.workspaces.timeline import Call


@dataclass
class Observed:
    """What the script has been seen to do."""

    optimizers: list[Optimizer] = field(default_factory=list)
    backwards: Counter[int] = field(default_factory=Counter)  # In each step.
    accumulate: int = 0  # A library's setting, where it was cut to two batches.
    amp: torch.dtype | None = None
    recomputes: bool = False
    batch_size: int | None = None
    batch_shapes: str = ""
    weights: str = ""
    weights_are_fp32: bool = False
    norms: list[_BatchNorm] = field(default_factory=list)

    def note_batch(self, size: int, tensors: list[Tensor]) -> None:
        shapes = dict.fromkeys(" × ".join(map(str, t.shape)) for t in tensors if t.dim())
        self.batch_size, self.batch_shapes = size, ", ".join(list(shapes)[:3]) or "no tensors"

    def find_weights(self, tracer: Tracer, is_zero: bool) -> None:
        """Find and name the weights on the GPU, also those of a frozen model or an EMA."""
        # A script passes us no model, so the garbage collector is asked for every module.
        modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
        modules = [module for module in modules if "_modules" in vars(module)]  # Whole ones.
        weights = {p for module in modules for p in module.parameters(recurse=False)}
        weights = {p for p in weights if p.is_meta and not tracer.is_on_host(p)}
        tracer.count([[*module.buffers(recurse=False)] for module in modules], "buffers")
        tracer.count(list(weights), "parameters")

        count, types = sum(p.numel() for p in weights), {p.dtype for p in weights}
        self.weights = f"{count:,} on the GPU, in {' and '.join(sorted(map(_short, types)))}"
        if not is_zero:  # Its optimizer has only one rank's share.
            trained = sum(p.numel() for p in {*parameters_of(*self.optimizers)} if p.requires_grad)
            self.weights += f"; {100 * trained / max(count, 1):.3g}% are trained"
        self.weights_are_fp32 = types == {torch.float32}
        self.norms = [module for module in modules if isinstance(module, _BatchNorm)]

    def facts(self, step: TrainingStep, optimizers: list[Optimizer], gpu: str) -> dict[str, str]:
        """Return the first rows of the report."""
        gpus, batch = f"{step.devices} × {gpu}", "unknown"
        if self.batch_size:
            batch = (
                f"{math.ceil(self.batch_size / step.chunks)} on each device ({self.batch_shapes}), "
                f"accumulating {step.accumulate}; "
                f"global batch {step.global_batch(self.batch_size):,}"
            )
        return {
            "weights": self.weights,
            "optimizer": name_optimizers(optimizers),
            "autocast": _short(self.amp) if self.amp else "off",
            "checkpointing": "on" if self.recomputes else "off",
            "strategy": f"{STRATEGY_NAMES[step.strategy]} on {gpus}" if step.strategy else gpus,
            "batch": batch,
        }


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cut_trace(tracer: Tracer, first_event: int, last_step: int) -> tuple[list[Event], list[Call]]:
    """Leave out later steps, and the tensors that were made and freed before `first_event`."""
    events = [event for event in tracer.usage.events if event.step <= last_step]
    gone = {event.tensor for event in events[:first_event] if event.nbytes < 0}
    shift = 2 * len(gone)
    calls = [
        call._replace(start=call.start - shift, stop=call.stop - shift)
        for call in tracer.calls
        if call.start >= first_event and call.step <= last_step
    ]
    return [event for event in events if event.tensor not in gone], calls


def name_gathered_weights(events: list[Event]) -> list[Event]:
    """Name what the stock FSDP gathers. It does so by resizing a weight's storage."""
    gathered = {event.tensor for event in events if event.op == "resize_"}
    return [e._replace(kind="gathered parameters") if e.tensor in gathered else e for e in events]
