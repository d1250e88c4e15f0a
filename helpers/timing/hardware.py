"""A slow GPU and a slow link for a CPU rank, on a simulated clock.

The arithmetic and gloo's collectives really run, and stock PyTorch decides their order. But nothing
sleeps and no real clock is read, so a timeline is the same on any machine, however busy it is.

Each rank has three clocks: Python's, its GPU's and its link's. As with CUDA, the GPU and the link
are queues that work beside Python. A layer returns at once, and a collective starts when the GPU
has finished what was queued before it. As under nccl, waiting for a collective stops the GPU, and
Python stops only when it reads a value.
"""

import copy
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from helpers.timing.times import RankTimes, Span, Step, inside
from helpers.usercode.patching import Patches, Stock
from helpers.workers.collectives import operators

# How many times a ring sends a rank's own tensor over its link, with n ranks.
_TRAFFIC: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_gather": lambda n: n - 1,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
    "barrier": lambda n: 0,
}
_READS_A_VALUE = "item", "tolist", "cpu", "__bool__", "__float__", "__int__"


class Run:
    """What `slow_hardware` gives to its block."""

    def __init__(self, gpu_seconds: float, latency: float, bandwidth: float, warm_up: int) -> None:
        self._gpu_seconds, self._latency, self._bandwidth = gpu_seconds, latency, bandwidth
        # Python's present time, and the times at which the two queues will be empty.
        self._python = self._gpu = self._link = 0.0
        self._computed: list[Span] = []
        self._sent: list[Span] = []
        self._loaded: list[Span] = []
        self._ends: dict[dist.Work, float] = {}  # Of this step's collectives.
        self._warm_up, self._marks = warm_up, [0.0]
        # Other threads, such as the one that watches for a hang, keep the real clock.
        self._thread, self._real_start = threading.current_thread(), time.perf_counter()

    def step(self) -> None:
        """End a step, as `profiler.step()` does. It waits for the GPU first."""
        self._synchronize()
        self._marks.append(self._python)
        self._ends.clear()

    @property
    def times(self) -> RankTimes:
        """What this rank did. Read it after the block, and return it from the rank."""
        marks = self._marks[self._warm_up :]
        if len(marks) < 2:
            raise ValueError(
                f"No step was recorded: run.step() was called {len(self._marks) - 1} times, and "
                f"the first {self._warm_up} steps are a warm-up."
            )
        groups = self._computed, self._sent, self._loaded
        timeline = [
            Step(number, step.end - step.start, *(inside(spans, step) for spans in groups))
            for number, step in enumerate(map(Span, marks, marks[1:]))
        ]
        return RankTimes(dist.get_rank(), timeline)

    # Each method that takes `stock` replaces that function of Python or PyTorch in the block.

    def _sleep(self, stock: Callable[[float], None], seconds: float) -> None:
        if threading.current_thread() is self._thread and seconds >= 0:
            self._python += seconds
        else:
            stock(seconds)

    def _read_clock(self, stock: Callable[[], float]) -> float:
        is_simulated = threading.current_thread() is self._thread
        return self._real_start + self._python if is_simulated else stock()

    def _synchronize(self) -> None:
        self._python = max(self._python, self._gpu, self._link)

    def _read_value(self, stock: Stock, *args: object, **kwargs: object) -> object:
        self._python = max(self._python, self._gpu)
        return stock(*args, **kwargs)

    def _compute(self, name: str, seconds: float) -> None:
        start = max(self._python, self._gpu)
        self._gpu = start + seconds
        self._computed.append(Span(start, self._gpu, name))

    def _after_forward(self, layer: nn.Module, _: object, output: object) -> None:
        if not isinstance(output, torch.Tensor):
            raise TypeError(f"slow_hardware cannot time {type(layer).__name__}: it has no tensor")
        samples = math.prod(output.shape[:-1]) if isinstance(layer, nn.Linear) else len(output)
        seconds = samples * self._gpu_seconds
        self._compute("forward", seconds)
        if output.requires_grad:  # This hook runs just before the layer's own gradients are made.
            output.register_hook(lambda _: self._compute("backward", 2 * seconds))

    def _send(self, call: operators.OperatorCall, work: dist.Work) -> dist.Work:
        """Put a collective that gloo has just started into the link's queue."""
        if (ranks := call.group.size()) == 1:
            return work
        # As with nccl's kernels, the span includes waiting for the other ranks. They learn when
        # the last one arrives from one more all-reduce, which nothing records.
        start = max(self._python, self._gpu, self._link)
        clocks = self._python, self._gpu
        last_start = operators.unseen_maximum(start, call.group)()
        self._python, self._gpu = clocks  # That wait was ours, and takes no simulated time.
        nbytes = _TRAFFIC[call.name](ranks) * sum(tensor.nbytes for tensor in call.tensors)
        self._link = self._ends[work] = last_start + self._latency + nbytes / self._bandwidth
        self._sent.append(Span(start, self._link, call.name))
        if call.name == "broadcast":  # DDP waits for its buffers in C++, where we cannot see it.
            self._gpu = self._link
        elif call.name == "barrier":
            self._synchronize()
        return work

    def _wait(self, stock: Stock, waited: object, *args: object, **kwargs: object) -> object:
        if threading.current_thread() is self._thread:
            # A future does not say which collective it belongs to, so it waits for all of them.
            end = self._ends.get(waited, 0.0) if isinstance(waited, dist.Work) else self._link
            self._gpu = max(self._gpu, end)
        return stock(waited, *args, **kwargs)

    def _backward(self, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        before = self._link
        stock(*args, **kwargs)
        if self._link > before:  # DDP waits for its buckets at the end of backward, also in C++.
            self._gpu = max(self._gpu, self._link)

    def _load(
        self, stock: Callable[..., Iterator[object]], loader: DataLoader[object]
    ) -> Iterator[object]:
        """Make each batch in this process, and hand it over when its worker would have it ready."""
        workers, ahead = loader.num_workers, loader.num_workers * (loader.prefetch_factor or 0)
        if workers and isinstance(loader.dataset, IterableDataset):
            raise ValueError("slow_hardware cannot simulate the workers of an IterableDataset.")
        alone = copy.copy(loader)
        vars(alone).update(num_workers=0, persistent_workers=False, timeout=0)
        batches = stock(alone)
        # A DataLoader asks for `ahead` batches at first, and for one more whenever it yields one.
        asked, free = [self._python] * ahead, [self._python] * workers
        for index in count():
            start = self._python
            try:
                batch = next(batches)
            except StopIteration:
                return
            if workers:
                seconds, worker = self._python - start, index % workers
                free[worker] = max(free[worker], asked[index]) + seconds
                self._python = max(start, free[worker])
                asked.append(self._python)
            if self._python > start:
                self._loaded.append(Span(start, self._python))
            yield batch


def _refuse_what_has_no_time(call: operators.OperatorCall) -> None:
    if call.name not in _TRAFFIC:
        raise ValueError(f"The slow link carries {', '.join(_TRAFFIC)}, but not {call.name}.")


@contextmanager
def slow_hardware(
    model: nn.Module,
    *,
    gpu_seconds: float = 0.001,
    latency: float = 0.0,
    bandwidth: float = math.inf,
    warm_up: int = 2,
) -> Iterator[Run]:
    """In a rank, simulate `model` on a GPU and every collective on a link, and record both.

    Call `run.step()` after each step, and return `run.times`. Inside the block, `time.sleep` and
    `time.perf_counter` use the simulated clock. All other Python code takes no time, so give a slow
    dataset a `time.sleep`. Waiting for any `DataLoader` is recorded, and its workers load ahead.
    `torch.cuda.synchronize()`, `.item()`, `.tolist()`, `.cpu()` and `if tensor:` wait for the GPU.

    Args:
        model: Each of its layers that has parameters takes time.
        gpu_seconds: For one sample or token, in one layer's forward. Backward takes twice as long.
        latency: The seconds that every collective takes, however small it is.
        bandwidth: The bytes that a rank can send in a second.
        warm_up: These first steps are not recorded. DDP needs two steps to arrange its buckets.
    """
    if not dist.is_initialized() or dist.get_backend() != "gloo":
        raise RuntimeError("slow_hardware works in a gloo rank. Use it in the function you launch.")
    if not (0 <= gpu_seconds < math.inf and 0 <= latency < math.inf and bandwidth > 0):
        raise ValueError("gpu_seconds and latency must be 0 or more, and bandwidth more than 0.")
    run = Run(gpu_seconds, latency, bandwidth, warm_up)
    operators.intercept()
    with Patches() as patches:
        for layer in model.modules():
            if list(layer.parameters(recurse=False)):
                patches.enter_context(layer.register_forward_hook(run._after_forward))
        operators.listeners.append(_refuse_what_has_no_time)
        patches.callback(operators.listeners.remove, _refuse_what_has_no_time)
        operators.delays.append(run._send)
        patches.callback(operators.delays.remove, run._send)
        for waitable in operators.WAITABLE:
            patches.wrap(waitable, "wait", run._wait)
        patches.wrap(torch.autograd, "backward", run._backward)
        patches.wrap(DataLoader, "__iter__", run._load)
        patches.wrap(time, "sleep", run._sleep)
        patches.wrap(time, "perf_counter", run._read_clock)
        patches.set(torch.cuda, "synchronize", lambda device=None: run._synchronize())
        for name in _READS_A_VALUE:
            patches.wrap(torch.Tensor, name, run._read_value)
        yield run
