"""An audit's result: plain data that prints as text."""

from dataclasses import dataclass, field

from helpers.comparing.gaps import percent
from helpers.findings.codes import (
    Finding,
    counted,
    describe_findings,
    headline,
    indented,
    name_layers,
)
from helpers.findings.rules import BatchNorm
from helpers.memory.events import describe_bytes
from helpers.memory.gpus import GPU
from helpers.memory.remedies import Remedy
from helpers.memory.report import Prediction

_STRATEGY_NAMES = {"dp": "DP", "ddp": "DDP", "zero1": "DDP with ZeRO", "fsdp": "FSDP"}
_MOST_BATCHNORM_LINES = 3


@dataclass(frozen=True)
class Report:
    """What `audit` returns. docs/audit.md describes each field."""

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
    accumulate: int = 1
    gpu: GPU | None = None
    fits: bool | None = None  # With the `amp` that was asked for. None if that is unknown.
    units: list[str] | None = None  # FSDP's, besides the root.
    remedies: list[Remedy] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What the figures assume.

    @property
    def set_up(self) -> str:
        """Such as "DDP on 8 devices"."""
        where = f"{self.devices} × {self.gpu.name}" if self.gpu else counted(self.devices, "device")
        return f"{_STRATEGY_NAMES[self.strategy]} on {where}"

    @property
    def headline(self) -> str:
        """How many findings there are, and what was not checked."""
        return headline(self.findings, self.unchecked)

    def __repr__(self) -> str:
        lines = [indented(f"Audit of {self.set_up}. {self.headline}", "")]
        lines += [f"  {name:21}{value}" for name, value in self._rows().items()]
        lines += [indented(line) for line in self._batchnorms() + self.notes]
        return "\n".join(lines + describe_findings(self.findings, self.unchecked))

    def _rows(self) -> dict[str, object]:
        no_batchnorm = "no BatchNorm is training"
        if any(entry.startswith("BatchNorm") for entry in self.unchecked):
            no_batchnorm = "unknown"
        rows: dict[str, object] = {
            "per-device batch": self.per_device_batch,
            "global batch": self.global_batch,
            "normalization batch": self.normalization_batch or no_batchnorm,
            "steps per epoch": self.steps_per_epoch or "unknown",
            "gradient gap": self._gap(),
        }
        if self.accumulate > 1:
            rows["global batch"] = f"{self.global_batch} (accumulating {self.accumulate} batches)"
        for name, prediction in self.memory.items():
            rows[f"memory, {name}"] = self._memory(prediction)
        return rows

    def _memory(self, prediction: Prediction) -> str:
        text = f"{describe_bytes(prediction.peak_allocated)} (predicted)"
        if self.gpu and prediction.fits:
            used, total = describe_bytes(prediction.nvidia_smi or 0), self.gpu.memory
            return f"{text}, fits: nvidia-smi would show {used} of {describe_bytes(total)}"
        return f"{text}, does not fit" if self.gpu else text

    def _gap(self) -> str:
        if self.gradient_gap is None:
            return "not measured"
        sizes = " + ".join(str(len(share)) for share in self.gap_shares)
        return f"{percent(self.gradient_gap)} (measured on {sizes} samples, with dropout off)"

    def _batchnorms(self) -> list[str]:
        """Give a line to each group of like layers, those with the fewest values first."""
        alike: dict[tuple[int, int, bool], list[str]] = {}
        for norm in self.batchnorms:
            key = norm.values_per_channel, norm.samples, norm.synced
            alike.setdefault(key, []).append(norm.layer)
        groups = sorted(alike.items())
        lines = []
        for (values, samples, synced), layers in groups[:_MOST_BATCHNORM_LINES]:
            line = f"BatchNorm in {name_layers(layers)}: {counted(values, 'value')} per channel, "
            line += f"from {counted(samples, 'sample')}"
            lines.append(f"{line}, synced" if synced else line)
        if others := sum(len(layers) for _, layers in groups[_MOST_BATCHNORM_LINES:]):
            lines.append(f"BatchNorm in {counted(others, 'other layer')}: at least as many values")
        if self.gradient_gap and any(not norm.synced for norm in self.batchnorms):
            line = "BatchNorm that is not synced always leaves a gap, which is no fault by itself."
            if len(self.gap_shares[0]) < self.per_device_batch:
                line += " Expect a smaller gap at your batch size."
            lines.append(line)
        return lines
