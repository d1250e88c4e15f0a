"""An audit's result: plain data that prints as text."""

import textwrap
from dataclasses import dataclass

from helpers.memory.events import describe_bytes
from helpers.memory.prediction import Prediction

# Code -> (severity, the lesson that explains it), gravest first.
CODES = {
    "batchnorm-single-value": ("error", "05_batchnorm_per_device"),
    "unused-parameters": ("error", "03_gradient_averaging"),
    "out-of-memory": ("error", "07_memory_dp_vs_ddp"),
    "idle-devices": ("warning", "01_dataparallel_chunking"),
    "batchnorm-small-batch": ("warning", "06_sync_batchnorm"),
    "loss-scale": ("warning", "03_gradient_averaging"),
    "cross-sample": ("warning", "01_dataparallel_chunking"),
    "duplicated-samples": ("note", "02_ddp_per_process_batch"),
}


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str  # The numbers, and the mend.
    lesson: str
    layer: str | None = None


def finding(code: str, message: str, layer: str | None = None) -> Finding:
    severity, lesson = CODES[code]
    return Finding(code, severity, message, lesson, layer)


@dataclass(frozen=True)
class BatchNorm:
    """What one BatchNorm layer in training mode sees of a full batch."""

    layer: str
    synced: bool
    samples: int
    values_per_channel: int


@dataclass(frozen=True)
class Report:
    strategy: str
    devices: int
    per_device_batch: int
    global_batch: int
    normalization_batch: int | None  # None if no BatchNorm uses the batch's statistics.
    steps_per_epoch: int | None  # None if the loader has no length.
    batchnorms: list[BatchNorm]
    gradient_gap: float | None  # None if it could not be measured; `unchecked` says why.
    gap_shares: list[list[int]]  # The samples that each device had for that measurement.
    memory: dict[str, Prediction]  # "fp32" and "AMP", as far as they could be predicted.
    gpu_memory: float | None
    findings: list[Finding]
    unchecked: list[str]
    batch_size: int | None  # The loader's own.

    def __repr__(self) -> str:
        rows = {
            "per-device batch": self.per_device_batch,
            "global batch": self.global_batch,
            "normalization batch": self.normalization_batch or "no BatchNorm is training",
            "steps per epoch": self.steps_per_epoch or "unknown",
            "gradient gap": self._gap(),
        }
        for name, prediction in self.memory.items():
            rows[f"memory, {name}"] = f"{describe_bytes(prediction.peak_allocated)} (predicted)"
        lines = [f"Audit of {self.strategy.upper()} on {self.devices} devices"]
        lines += [f"  {name:21}{value}" for name, value in rows.items()]
        lines += self._batchnorms()
        unsynced = any(not norm.synced for norm in self.batchnorms)
        if self.gradient_gap and unsynced:
            smaller = len(self.gap_shares[0]) < self.per_device_batch
            outlook = "Expect a smaller one at your batch." if smaller else "Go by the findings."
            lines.append(f"  Unsynced BatchNorm always leaves a gap. {outlook}")
        loaded = self.global_batch if self.strategy == "dp" else self.per_device_batch
        if self.batch_size and self.batch_size > loaded:
            lines.append(
                f"  batch_size is {self.batch_size}, but a loader has only {loaded} samples."
            )
        for found in self.findings:
            lines += ["", f"{found.severity}: {found.code} (lesson {found.lesson})"]
            lines.append(_indented(found.message))
        if not self.findings:
            lines += ["", "No findings."]
        if self.unchecked:
            lines += ["", "Not checked:", *map(_indented, self.unchecked)]
        return "\n".join(lines)

    def _gap(self) -> str:
        if self.gradient_gap is None:
            return "not measured"
        sizes = " + ".join(str(len(share)) for share in self.gap_shares)
        return f"{self.gradient_gap:.0%} (measured on {sizes} samples, with dropout off)"

    def _batchnorms(self) -> list[str]:
        alike: dict[tuple[int, int, bool], list[str]] = {}
        for norm in self.batchnorms:
            alike.setdefault((norm.values_per_channel, norm.samples, norm.synced), []).append(
                norm.layer
            )
        return [
            f"  BatchNorm in {name_layers(layers)}: {values:,} values per channel, "
            f"from {samples} samples{', synced' * synced}"
            for (values, samples, synced), layers in sorted(alike.items())
        ]


def name_some(names: list[str]) -> str:
    shown = ", ".join(f"`{name}`" if name else "the model itself" for name in names[:2])
    return shown + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def name_layers(names: list[str]) -> str:
    """A bare name from a Sequential is a number, and would read as a count."""
    return ("layers " if len(names) > 1 else "layer " * any(names)) + name_some(names)


def _indented(text: str) -> str:
    return textwrap.fill(text, 92, initial_indent="  ", subsequent_indent="  ")
