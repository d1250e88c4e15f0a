"""What `torch.cuda` and `torch.accelerator` answer when the GPUs are pretended.

A script and its libraries hear of GPUs. PyTorch's own code hears that there is none, even on a
machine that has one, so it takes its CPU paths and never starts CUDA.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType, SimpleNamespace
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.types import Device

from helpers.usercode.ownership import is_library, module_of
from helpers.usercode.patching import Patches, Stock, caller_of_patch

_DO_NOTHING = """synchronize empty_cache init ipc_collect set_stream set_rng_state set_rng_state_all
    reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached
    reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode
    _record_memory_history _dump_snapshot"""
_ANSWER_ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved
    memory_cached max_memory_cached utilization memory_usage temperature power_draw"""
_WITHOUT_A_GPU = {"is_available": False, "device_count": 0, "current_accelerator": None}


@dataclass(frozen=True)
class PretendGPU:
    """What `torch.cuda.get_device_properties` answers. The defaults are an A100's."""

    name: str = "pretend GPU"
    total_memory: int = 80 * 2**30
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    # transformers chooses a kernel for a mixture of experts by the bandwidth: kHz, and bits.
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120

    @property
    def capability(self) -> tuple[int, int]:
        return self.major, self.minor


class NeedsRealGPU(RuntimeError):
    """Code asked for something that pretend CUDA cannot supply."""


class Stream:
    """Stands in for a CUDA stream. The CPU runs in order, so there is nothing to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        self._when = time.perf_counter()

    def __enter__(self) -> "Stream":
        return self

    def wait(self, *_: object, **__: object) -> None:
        pass

    __exit__ = wait_stream = wait_event = synchronize = wait

    def query(self) -> bool:
        return True

    def record_event(self, *_: object) -> "Event":
        return Event()


class Event(Stream):
    """Stands in for a CUDA event, and measures time with the host's clock."""

    def record(self, *_: object, **__: object) -> None:
        self._when = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._when - self._when)


class _Select(nullcontext[None]):
    """Stands in for the blocks that select a stream, or a tensor's device."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()


def pretend_answers(
    devices: int, patches: Patches, gpu: PretendGPU | None = None, for_libraries: bool = True
) -> None:
    """Patch `torch.cuda` and `torch.accelerator` to describe `devices` GPUs.

    Without `for_libraries`, an installed library hears the truth about whether there is a GPU.
    """
    gpu = gpu or PretendGPU()
    selected = SimpleNamespace(index=0)

    def select(device: Device) -> None:
        index = device if isinstance(device, int | None) else torch.device(device).index
        if index is None or index < 0:  # "cuda" means the current GPU, and -1 the CPU.
            return
        if index >= devices:
            raise RuntimeError(f"invalid device ordinal: asked for GPU {index}, of {devices} GPUs")
        selected.index = index

    @contextmanager
    def selecting(device: Device) -> Iterator[None]:
        before = selected.index
        select(device)
        try:
            yield
        finally:
            selected.index = before

    answers: dict[str, object] = {
        **dict.fromkeys(_DO_NOTHING.split()),
        **dict.fromkeys(_ANSWER_ZERO.split(), 0),
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        "can_device_access_peer": True,
        **dict.fromkeys(("current_device", "current_device_index"), lambda: selected.index),
        **dict.fromkeys(("set_device", "set_device_index"), select),
        **dict.fromkeys(("current_stream", "default_stream"), Stream),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (gpu.total_memory,) * 2),
        "device_count": devices,
        "current_accelerator": torch.device("cuda"),
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.name,
        "get_device_properties": gpu,
        "is_current_stream_capturing": False,
        "memory_summary": "",
        "memory_stats": lambda *_, **__: defaultdict(int),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * devices,
        "stream": _Select,
        "initial_seed": torch.initial_seed,
    }

    def reply(name: str, stock: Stock, *args: object, **kwargs: object) -> object:
        if name in _WITHOUT_A_GPU:
            caller = caller_of_patch()
            if _is_pytorchs(caller):
                return _WITHOUT_A_GPU[name]
            if not for_libraries and is_library(caller.f_code.co_filename):
                return stock(*args, **kwargs)
        answer = answers[name]
        return answer(*args, **kwargs) if callable(answer) else answer

    for name in answers:
        modules = torch.cuda, torch.cuda.memory, torch.accelerator
        # Each of them has some of the names. If none has this one, `wrap` raises.
        for module in [module for module in modules if hasattr(module, name)] or [torch.cuda]:
            patches.wrap(module, name, partial(reply, name))
    for name in ("range_push", "range_pop", "mark"):
        patches.wrap(torch.cuda.nvtx, name, lambda *_, **__: None)
    for name in ("start", "stop"):
        patches.wrap(torch.cuda.profiler, name, lambda _stock: None)
    patches.wrap(torch.cuda.nccl, "version", lambda _stock: (2, 27, 0))  # CPU builds have none.
    patches.wrap(dist, "is_nccl_available", lambda _stock: not _is_pytorchs(caller_of_patch()))
    for other in (torch.backends.mps, torch.mps, torch.xpu):  # A library may prefer these to CUDA.
        patches.wrap(other, "is_available", lambda _stock: False)
    patches.set(torch.cuda, "Stream", Stream)
    patches.set(torch.cuda, "Event", Event)
    patches.set(torch.cuda, "device", selecting)
    patches.set(torch.cuda, "device_of", _Select)
    patches.set(torch.accelerator, "device_index", selecting)
    # Every way into CUDA starts here, from C++ too.
    patches.wrap(torch.cuda, "_lazy_init", _refuse)
    # `torch.manual_seed` would seed a real GPU through this, at once or when CUDA starts.
    patches.wrap(torch.cuda.random, "_lazy_call", lambda *_, **__: None)
    # `fully_shard` and `barrier` choose their device by this, which names CUDA in a CUDA build.
    patches.wrap(torch._C, "_get_accelerator", lambda *_, **__: torch.device("cpu"))


def _is_pytorchs(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] == "torch"


def _refuse(_stock: Stock) -> NoReturn:
    raise NeedsRealGPU("this call needs a real GPU, and pretend CUDA has no stand-in for it")
