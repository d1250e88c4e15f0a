"""Reading one file of `torch.profiler`, and keeping only the events that say where time went."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from helpers.timing.times import Span

LARGEST = 10**9  # Bytes of JSON. Reading takes about twice as much memory as that.
_RECORD_LESS = "Record fewer steps, and leave with_stack and profile_memory off."

# Categories. PyTorch 1.9 and 1.10 use the ones with a capital letter.
_KERNELS = {"kernel", "Kernel"}
_ON_THE_CPU = {"cpu_op", "user_annotation", "Operator"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "Runtime"}  # ROCm uses these names too.
_NOT_WORK = {"Trace", "python_function", "overhead", "cpu_instant_event", "Python", "cuda_sync"}
# nccl's, ROCm's two libraries', and those of PyTorch's symmetric memory, NVSHMEM and DeepEP.
_COLLECTIVE_KERNEL = re.compile(
    r"\b(nccl|rccl|msccl|multimem_|(one|two)_shot_|nvshmem|deep_ep::)|symmetric_memory::"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all",
    re.IGNORECASE,
)
_COLLECTIVE_CALLS = "c10d::", "_c10d_functional::", "record_param_comms"
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

Events = dict[tuple[str, object], list[Span]]  # By kind, and by GPU or thread. In microseconds.


class NotATraceError(ValueError):
    """The file is whole JSON of another kind, such as a config or a report."""


@dataclass
class TraceFile:
    """The events of one file, sorted by what they mean for a step."""

    path: Path
    rank: int = 0
    world_size: int | None = None
    events: Events = field(default_factory=lambda: defaultdict(list))
    # A kernel and the CPU's call that launched it have the same correlation number.
    launch_times: dict[int, float] = field(default_factory=dict)
    kernel_ends: dict[object, list[tuple[int, float]]] = field(default_factory=dict)  # By GPU.
    other_categories: set[str] = field(default_factory=set)  # As another accelerator has.

    def of_kind(self, kind: str) -> list[Span]:
        return [span for key, spans in self.events.items() if key[0] == kind for span in spans]

    def add(self, event: dict[str, Any]) -> None:
        category, start = str(event.get("cat")), float(event["ts"])
        end, correlation = start + float(event["dur"]), (event.get("args") or {}).get("correlation")
        if category.endswith("_runtime") and category not in _LAUNCHES:
            self.other_categories.add(category)
        if key := _kind_and_place(event):
            self.events[key].append(Span(start, end, event["name"] if key[0] == "step" else ""))
            if correlation is not None and key[0] == "gpu call":
                self.launch_times[int(correlation)] = start
            elif correlation is not None and category in _KERNELS:
                self.kernel_ends.setdefault(key[1], []).append((int(correlation), end))
        elif category not in _ON_THE_CPU and category not in _NOT_WORK:
            self.other_categories.add(category)


def read_file(path: Path) -> TraceFile:
    trace = TraceFile(path)

    def keep_if_needed(item: dict[str, Any]) -> dict[str, Any] | None:
        """Take an event from the parser, and drop it at once, which saves most of the memory."""
        if "ph" not in item:
            return item
        if item["ph"] == "X":
            trace.add(item)
        return None

    try:
        # A kernel's name can have any bytes in it, and the profiler does not escape them.
        text = _read_bytes(path).decode("utf-8-sig", errors="replace")
        rest = json.loads(text, object_hook=keep_if_needed, strict=False)
    except (json.JSONDecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(
            f"{path} is cut off, or is not JSON ({error}). If the job was stopped while it wrote "
            "the trace, record it again. If you copied the file, copy it again."
        ) from None
    except MemoryError:
        raise ValueError(f"there is too little memory to read {path}. {_RECORD_LESS}") from None
    except (KeyError, TypeError, AttributeError):
        rest = None
    if not (trace.events and rest):
        raise NotATraceError(
            f"{path} is JSON, but has no events of torch.profiler. Pass the file that "
            "export_chrome_trace or tensorboard_trace_handler wrote."
        )
    if isinstance(rest, dict) and isinstance(job := rest.get("distributedInfo"), dict):
        trace.rank, trace.world_size = job.get("rank") or 0, job.get("world_size")
    return trace


def _read_bytes(path: Path) -> bytearray:
    """Return a file's JSON. It is unpacked in pieces, since a small file can hold any amount."""
    data = bytearray()
    with path.open("rb") as file:
        start = file.peek(4)  # A browser may unpack a file, and keep its name.
        if start.startswith(_ZSTD):
            pieces = _unpack_zstd(path, file)
        else:
            source = gzip.GzipFile(fileobj=file) if start.startswith(_GZIP) else file
            pieces = iter(partial(source.read, 2**20), b"")
        while max(len(data), path.stat().st_size) <= LARGEST:
            if not (piece := next(pieces, b"")):
                return data
            data += piece
    raise ValueError(
        f"{path} has more than {LARGEST / 10**9:g} GB of JSON, and was not read. {_RECORD_LESS}"
    )


def _unpack_zstd(path: Path, file: BinaryIO) -> Iterator[bytes]:
    if not find_spec("zstandard"):
        raise ValueError(f"{path} is packed with zstd. To read it, run `pip install zstandard`.")
    import zstandard

    try:
        yield from zstandard.ZstdDecompressor().read_to_iter(file)
    except zstandard.ZstdError as error:
        raise EOFError(error) from None


@cache
def _is_collective(kernel: str) -> bool:
    """Say whether a kernel's name is that of a collective."""
    # Leave out its arguments, whose types may have any word in them.
    name = re.split(r"[<(]", kernel.replace("(anonymous namespace)", ""))[0]
    return bool(_COLLECTIVE_KERNEL.search(name))


def _kind_and_place(event: dict[str, Any]) -> tuple[str, object] | None:
    """Return an event's key in `TraceFile.events`, or None if the event is not needed."""
    category, name = str(event.get("cat")), event["name"]
    if category in _KERNELS:
        communicates = _is_collective(name) or "Collective name" in (event.get("args") or ())
        return "collective kernel" if communicates else "kernel", event["pid"]
    if category not in _ON_THE_CPU:  # Such as the copy of a step's mark on a GPU's row.
        return ("gpu call", None) if category in _LAUNCHES or "_runtime" in category else None
    if name.startswith("ProfilerStep#"):
        return "step", event["pid"]
    if name.startswith("enumerate(DataLoader)#"):
        return "loader", None
    if name.startswith("gloo:"):
        return "gloo", None
    if name.startswith("nccl:"):
        return "gpu call", None
    if name.startswith(_COLLECTIVE_CALLS):
        return "collective call", event["tid"]
    return None if category == "user_annotation" else ("operator", event["tid"])
