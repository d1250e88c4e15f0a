"""The GPUs that `predict` knows by name. docs/memory.md has the source of each figure."""

import re
from dataclasses import dataclass
from numbers import Real

from helpers.memory.allocator import MiB

GiB = 2**30


@dataclass(frozen=True)
class GPU:
    """What a prediction needs to know about a GPU: `GPU("A40", memory=44 * 2**30)`.

    Attributes:
        name: For reports.
        memory: The bytes that CUDA can use: `torch.cuda.get_device_properties().total_memory`.
            That is a little less than nvidia-smi's total.
        context: The bytes that a process takes outside PyTorch's allocator.
        capability: The compute capability. It decides the kernels and cuBLAS's workspace.
        multiprocessors: Their number decides the scratch memory of large sums.
    """

    name: str
    memory: int
    context: int = 500 * MiB
    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a GPU's first argument is its name, not {self.name!r}")
        for field in ("memory", "context"):
            value = getattr(self, field)
            if not isinstance(value, Real) or not 0 <= float(value) < float("inf"):
                raise ValueError(f"{field} must be a number of bytes, not {value!r}")
            object.__setattr__(self, field, int(float(value)))
        if self.memory <= self.context:
            raise ValueError(
                f"memory ({self.memory:,}) must be more than context ({self.context:,}). "
                "Both are in bytes: 24 GiB is 24 * 2**30."
            )
        if not (isinstance(self.capability, tuple) and len(self.capability) == 2):
            raise ValueError(f"capability must be a pair such as (8, 6), not {self.capability!r}")

    @property
    def capacity(self) -> int:
        """The bytes that PyTorch's allocator can reserve."""
        return self.memory - self.context

    @property
    def threads_per_multiprocessor(self) -> int:
        """From the table of compute capabilities in NVIDIA's CUDA Programming Guide."""
        if self.capability == (7, 5):
            return 1024
        return 1536 if (8, 0) < self.capability < (9, 0) or self.capability >= (11, 0) else 2048


GPUS = {
    gpu.name: gpu
    for gpu in (
        GPU("T4", int(14.56 * GiB), 135 * MiB, (7, 5), 40),
        GPU("V100", 16_130 * MiB, capability=(7, 0), multiprocessors=80),
        GPU("V100 32GB", 34_084_028_416, capability=(7, 0), multiprocessors=80),
        GPU("L4", int(22.03 * GiB), 236 * MiB, (8, 9), 58),
        GPU("A10G", 22_587 * MiB, capability=(8, 6), multiprocessors=80),
        GPU("L40S", int(44.42 * GiB), 420 * MiB, (8, 9), 142),
        GPU("RTX 3060", 12_037 * MiB, 130 * MiB, (8, 6), 28),
        GPU("RTX 3090", int(23.70 * GiB), capability=(8, 6), multiprocessors=82),
        GPU("RTX 4060", 7_932 * MiB, 130 * MiB, (8, 9), 24),
        GPU("RTX 4090", int(23.64 * GiB), 504 * MiB, (8, 9), 128),
        GPU("RTX 5090", 32_117 * MiB, capability=(12, 0), multiprocessors=170),
        GPU("A100 40GB", int(39.50 * GiB), 501 * MiB, (8, 0), 108),
        GPU("A100 80GB", int(79.14 * GiB), 503 * MiB, (8, 0), 108),
        GPU("H100", int(79.11 * GiB), 765 * MiB, (9, 0), 132),
        GPU("H200", 143_156 * MiB, 765 * MiB, (9, 0), 132),
        GPU("B200", 182_631 * MiB, 765 * MiB, (10, 0), 148),
        GPU("MI300X", 196_592 * MiB, 765 * MiB, (9, 4), 304),
    )
}


def find_gpu(gpu: str | GPU | None) -> GPU | None:
    """Look a name up in `GPUS`, also as nvidia-smi writes it: "Tesla V100-SXM2-32GB"."""
    if gpu is None or isinstance(gpu, GPU):
        return gpu
    for name, known in GPUS.items():
        if _simplified(name) == _simplified(str(gpu)):
            return known
    raise ValueError(
        f"gpu must be one of {', '.join(map(repr, GPUS))}, not {gpu!r}. "
        'For another one, pass memory.GPU("its name", memory=24 * 2**30).'
    )


def _simplified(name: str) -> str:
    """Drop the brand, the kind of board, and a size that our name leaves out."""
    name = re.sub(
        r"nvidia|amd|instinct|geforce|tesla|sxm\d?\b|pcie|dgxs|hbm\de?|[\W_]", "", name.lower()
    )
    return {"v10016gb": "v100", "h10080gb": "h100"}.get(name, name)
