"""The result of a prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from helpers.memory.events import Event, describe_bytes, describe_split, timeline
from helpers.memory.gpus import GPU

WARNING = "Warning:"  # A note that starts with this is printed before the figures.
PLAIN_SGD = "SGD without momentum"
_CLOSE = 0.9  # Nearly all of the runs in docs/benchmarks.md are predicted within 10%.


class Convolution(NamedTuple):
    """One convolution of the steady step, and the room that it has for a workspace."""

    phase: str  # "forward" or "backward".
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    live: int  # The bytes of the tensors that are alive while it runs, with its results.
    headroom: int  # How far that is below the step's peak of tensors.

    def spike(self, workspace: int) -> int:
        """The bytes by which a workspace of this size would raise the step's peak."""
        return max(0, workspace - self.headroom)


@dataclass(frozen=True)
class Prediction:
    """A steady training step on the fullest CUDA device, in bytes.

    Attributes:
        peak_allocated: What `torch.cuda.max_memory_allocated()` would say.
        peak_reserved: What `max_memory_reserved()` would say. If the step does not fit, what it
            would say on a GPU that is large enough.
        by_kind: The allocated peak, split by what the tensors are for.
        events: Each allocation and release, from an empty device. Step 2 is the steady one.
        leaves_out: What is not counted.
        gpu: The GPU that was named, or None.
        fits: Whether the allocator finds room for every request. None without a GPU.
        notes: What was estimated or assumed, and what the strategy chose.
        convolutions: Each convolution of the steady step, with its headroom below the peak.
        optimizer: The optimizer that the figures are for, such as "AdamW".
    """

    peak_allocated: int
    peak_reserved: int
    by_kind: dict[str, int]
    events: Sequence[Event]
    leaves_out: tuple[str, ...]
    gpu: GPU | None = None
    fits: bool | None = None
    notes: tuple[str, ...] = field(default=(), compare=False)
    convolutions: tuple[Convolution, ...] = ()
    optimizer: str = ""

    @property
    def nvidia_smi(self) -> int | None:
        """What nvidia-smi would show for the process: reserved plus context. None without a GPU."""
        return None if self.gpu is None else self.peak_reserved + self.gpu.context

    @property
    def timeline(self) -> dict[str, list[int]]:
        """The requested bytes of each kind that are alive after each event."""
        return timeline(self.events)

    def __repr__(self) -> str:
        lines = [note for note in self.notes if note.startswith(WARNING)]
        lines += [
            f"Predicted peak: {describe_bytes(self.peak_allocated)} allocated, "
            f"{describe_bytes(self.peak_reserved)} reserved{describe_split(self.by_kind)}"
        ]
        if self.gpu is not None:
            lines.append(self._verdict(self.gpu))
        lines += [note for note in self.notes if not note.startswith(WARNING)]
        if self.leaves_out:
            lines.append(f"Not counted: {'; '.join(self.leaves_out)}.")
        return "\n".join(lines)

    def _verdict(self, gpu: GPU) -> str:
        total, used = describe_bytes(gpu.memory), describe_bytes(self.peak_reserved + gpu.context)
        if self.fits:
            verdict = f"It fits on the {gpu.name} with {self.optimizer}: "
            verdict += f"nvidia-smi would show {used} of {total}."
            if self.optimizer == PLAIN_SGD:
                verdict += " Adam needs two more copies of the trained weights."
            if self.peak_allocated > _CLOSE * gpu.capacity:
                verdict += " That is close, and a real run can need a few percent more."
            return verdict
        needed = describe_bytes(self.peak_allocated + gpu.context)
        if self.peak_allocated > gpu.capacity:
            reason = f"with the CUDA context it needs at least {needed} of {total}"
        else:
            reason = f"it needs only {needed} of {total}, but the free memory is too fragmented"
        return f"It does not fit on the {gpu.name} with {self.optimizer}: {reason}."
