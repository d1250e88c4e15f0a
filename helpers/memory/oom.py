"""Reading the figures in a "CUDA out of memory" message, and naming the likely cause.

PyTorch has worded the message in three ways, all in `c10/cuda/CUDACachingAllocator.cpp`. The
oldest ends in "... cached)", the next in "... reserved in total by PyTorch)", and today's in
"... is reserved by PyTorch but unallocated."
"""

import re
import textwrap
from dataclasses import dataclass

from helpers.memory.gpus import GiB

# Two rules of thumb. Memory that could be won back counts as a cause from a tenth of the GPU on:
# less than that is there in healthy jobs too, and would only postpone the error.
SIGNIFICANT_SHARE, LARGE_REQUEST_SHARE = 0.1, 0.25
CONTEXT_ALLOWANCE = GiB  # Assumed where the message does not say what this process holds.
# The driver cannot hand out its last bytes, and the message rounds GiB to two places.
_UNUSABLE = 20 * 2**20

REMEDIES = {
    "full": (
        "Live tensors fill the GPU. Lower the per-device batch, or use AMP or activation "
        "checkpointing. If the error comes only after many steps, look for tensors that you keep, "
        "such as a sum of losses. If a batch of 1 does not fit, shard the model."
    ),
    "one large request": (
        "One tensor needs a large part of the GPU, or more than all of it. Check the shapes at "
        "the traceback's last line: a broadcast, an attention matrix, or a very large input. "
        "Compute it in chunks, or make the input smaller."
    ),
    "fragmentation": (
        "PyTorch holds enough unused memory, but in pieces that are too small. Set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before Python starts (PyTorch 2.1 or "
        "later, on Linux), or pad the inputs to a few shapes. empty_cache() will not help: "
        "PyTorch has already tried it."
    ),
    "memory outside PyTorch": (
        "Other processes, or another library in this one, hold the memory that is missing. Run "
        "nvidia-smi and look for an old notebook kernel or another job. Under DDP, check that "
        "each rank calls torch.cuda.set_device, and gives torch.load a map_location."
    ),
    "a limit": (
        "The process has reached the limit that set_per_process_memory_fraction gave it, though "
        "the GPU has room. Raise the limit, or lower the per-device batch."
    ),
    "unexplained": (
        "More is free than was asked for, so these figures do not explain the error. Another "
        "process may have held the memory a moment earlier. Watch nvidia-smi while the job runs."
    ),
}

_STILL_FRAGMENTED = (
    "PyTorch holds enough unused memory but cannot use it, though expandable segments are on. It "
    "may belong to other CUDA streams or to CUDA graphs. Lower the per-device batch, or pad the "
    "inputs to a few shapes."
)

# Errors that look similar, and lack the figures. The keys are matched as the message is: see below.
_OTHER_ERRORS = {
    "morethan1eb": "it asks for more than 1 EB, so a size is wrong: check the shapes at that line",
    "cudaerror:outofmemory": (
        "it comes from the CUDA driver and has no figures. Often the GPU was full before your "
        "job started: run nvidia-smi"
    ),
    "hiperror:outofmemory": (
        "it comes from the driver of an AMD GPU, and has no figures. Often the GPU was full before "
        "your job started: run rocm-smi"
    ),
    "cublas_status_alloc_failed": (
        "cuBLAS could not get memory of its own, outside PyTorch's allocator. Usually the GPU was "
        "almost full: run nvidia-smi, and lower the per-device batch. If there is room, an earlier "
        "kernel has failed: run with CUDA_LAUNCH_BLOCKING=1, and check the range of your labels"
    ),
    "mpsbackendoutofmemory": (
        "it comes from a Mac, whose GPU shares the computer's RAM. Your tensors and the "
        '"other allocations" have reached "max allowed". Lower the per-device batch, or close '
        "other programs. With PYTORCH_MPS_HIGH_WATERMARK_RATIO=0, the Mac may freeze"
    ),
    "wouldexceedallowedmemory": (
        "it comes from the cudaMallocAsync allocator, which does not report its cache. Run again "
        "without backend:cudaMallocAsync in PYTORCH_CUDA_ALLOC_CONF"
    ),
    "preemptivelyrejected": "the process has reached its per_process_memory_fraction limit",
    "defaultcpuallocator": "it is about the computer's RAM, and not the GPU's memory",
}
_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": GiB}
_SIZE = rf"(\d+(?:\.\d+)?)({'|'.join(_UNITS)})"


@dataclass(frozen=True)
class OutOfMemory:
    """The figures of one message, in bytes, with the likely `cause` and its `remedy`."""

    request: int
    capacity: int
    free: int
    allocated: int
    cached: int  # Reserved by PyTorch but unallocated.
    this_process: int | None = None  # With its context. Only some messages have it.
    allowed: int | None = None  # From `set_per_process_memory_fraction`.
    messages: int = 1  # How many the text held. These figures are the first one's.
    other_processes: tuple[int, ...] = ()  # What each holds, if the message lists them.
    expandable_segments: bool = False  # Whether the message says that they are on.

    @property
    def outside(self) -> int:
        """What is in use, but not by PyTorch's allocator: the context and other processes."""
        return max(0, self.capacity - self.free - self.allocated - self.cached)

    @property
    def cause(self) -> str:
        """The pattern that the figures show: a key of `REMEDIES`."""
        reserved = self.allocated + self.cached
        limited = self.allowed is not None and reserved + self.request > self.allowed
        if limited and self.request <= self.free:
            return "a limit"
        if self.request + _UNUSABLE <= self.free:
            return "unexplained"
        if self.allocated >= self.capacity:  # On Windows, the driver goes on into system RAM.
            return "full"
        context = CONTEXT_ALLOWANCE
        if self.this_process is not None:
            context = min(context, max(0, self.this_process - reserved))
        spare = {"fragmentation": self.cached, "memory outside PyTorch": self.outside - context}
        large = {name: n for name, n in spare.items() if n >= SIGNIFICANT_SHARE * self.capacity}
        room = min(self.free + sum(large.values()), self.capacity - self.allocated)
        if large and self.request <= room:
            return max(large, key=large.__getitem__)
        if self.request >= LARGE_REQUEST_SHARE * self.capacity:
            return "one large request"
        return "full"

    @property
    def remedy(self) -> str:
        remedy = REMEDIES[self.cause]
        if self.cause == "fragmentation" and self.expandable_segments:
            remedy = _STILL_FRAGMENTED
        contexts = [size for size in self.other_processes if size <= CONTEXT_ALLOWANCE]
        if len(contexts) < 2 or max(contexts) > 1.1 * min(contexts):
            return remedy
        return (
            f"{remedy} Also, {len(contexts)} other processes hold about "
            f"{max(contexts) / 2**20:.0f} MiB each, which is the size of a CUDA context. They are "
            "probably the other ranks. Call torch.cuda.set_device first in each, and give "
            f"torch.load a map_location, to get {sum(contexts) / GiB:.1f} GiB back."
        )

    def __repr__(self) -> str:
        rows = {
            "the GPU's capacity": self.capacity,
            "  allocated: live tensors": self.allocated,
            "  reserved but unallocated: the cache": self.cached,
            "  outside PyTorch: context, other processes": self.outside,
            "  free": self.free,
            "this process's limit": self.allowed,
            "the request that failed": self.request,
        }
        lines = [f"{name:44}{n / 2**20:12,.0f} MiB" for name, n in rows.items() if n is not None]
        if self.messages > 1:
            lines.insert(0, f"The text holds {self.messages} messages. This is the first.")
        if self.allocated + self.cached > self.capacity:
            lines.append("PyTorch holds more than the GPU has: the driver is using system RAM too.")
        return "\n".join([*lines, textwrap.fill(f"Likely cause: {self.cause}. {self.remedy}", 88)])


def read_oom(message: str | BaseException) -> OutOfMemory:
    """Read a "CUDA out of memory" error: the exception, its text, or a whole traceback.

    Raises:
        ValueError: The text lacks some figures. The error says which, or what else the text is.
    """
    # Terminals wrap lines in the middle of words, and logs add colours, frames and rank prefixes.
    # So all of those are removed, with every space, and the patterns are written without spaces.
    text = re.sub(r"\x1b\[[\d;]*m|\[rank\d+\]:|[\s│]", "", str(message)).lower()
    found = re.split(r"(?=triedtoallocate\d)", text)
    first = found[1] if len(found) > 1 else ""
    figures = {
        "request": _size(first, "triedtoallocate{}"),
        "capacity": _size(first, "{}totalcapacity", "totalcapaci?tyof{}"),  # 2.1 had "capacty".
        "free": _size(first, "{}(?:is)?free"),
        "allocated": _size(first, "{}alreadyallocated", "{}isallocatedbypytorch"),
        "cached": _size(first, "{}cached", "{}isreservedbypytorch"),
    }
    reserved = _size(first, "{}reservedintotal")
    if reserved is not None and figures["allocated"] is not None:
        figures["cached"] = max(0, reserved - figures["allocated"])
    known = {name: size for name, size in figures.items() if size is not None}
    if len(known) < len(figures):
        raise ValueError(f"cannot read this message: {_why_not(text, known)}.")
    return OutOfMemory(
        **known,
        this_process=_size(first, "thisprocesshas{}"),
        allowed=_size(first, "{}allowed"),
        expandable_segments="expandable_segmentsisenabled" in first,
        messages=len(found) - 1,
        other_processes=tuple(
            size
            for number, unit in re.findall(rf"process\d+has{_SIZE}", first)
            # In a container, this process is listed by its number too.
            if (size := round(float(number) * _UNITS[unit])) < known["allocated"]
        ),
    )


def _size(text: str, *patterns: str) -> int | None:
    """Return the bytes that stand in place of `{}`, in the first pattern that occurs."""
    for pattern in patterns:
        if match := re.search(pattern.format(_SIZE), text):
            return round(float(match[1]) * _UNITS[match[2]])
    return None


def _why_not(text: str, known: dict[str, int]) -> str:
    for sign, reason in _OTHER_ERRORS.items():
        if sign in text:
            return reason
    if not known:
        return 'it has no "Tried to allocate ..." with a size. Paste the whole error line'
    words = {"capacity": "total capacity", "free": "free", "allocated": "allocated"}
    words["cached"] = "reserved"
    missing = ", ".join(f'"{word}"' for name, word in words.items() if name not in known)
    return f"it is cut short, and has no figure for {missing}. Paste the whole error line"
