"""Seeing every collective, including those that DDP's C++ code issues.

All of them pass through the dispatcher's `c10d::` operators, where a kernel of ours looks at the
arguments and then runs the real one. The private PyTorch names that checking needs are all here.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Operator:
    name: str  # As in `torch.distributed`.
    data: str | None = None  # The argument that holds this rank's tensors.


OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors"),
    "allreduce_coalesced_": Operator("all_reduce", "tensors"),
    "broadcast_": Operator("broadcast", "tensors"),
    "reduce_": Operator("reduce", "tensors"),
    "allgather_": Operator("all_gather", "input_tensors"),
    "allgather_coalesced_": Operator("all_gather", "input_list"),
    "_allgather_base_": Operator("all_gather", "input_tensor"),
    "allgather_into_tensor_coalesced_": Operator("all_gather", "inputs"),
    "gather_": Operator("gather", "input_tensors"),
    "gather_into_tensor_": Operator("gather", "input_tensor"),
    "scatter_": Operator("scatter", "output_tensors"),
    "reduce_scatter_": Operator("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": Operator("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter", "inputs"),
    "alltoall_": Operator("all_to_all", "input_tensors"),
    "alltoall_base_": Operator("all_to_all", "input"),
    "barrier": Operator("barrier"),
    "monitored_barrier_": Operator("monitored_barrier"),
    "send": Operator("send", "tensors"),
    "recv_": Operator("recv", "tensors"),
    "recv_any_source_": Operator("recv", "tensors"),
}


@dataclass(frozen=True)
class OperatorCall:
    """One call of an operator, with its arguments by name."""

    name: str
    tensors: list[torch.Tensor]  # This rank's own.
    arguments: dict[str, Any]

    @property
    def group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(self.arguments["process_group"])

    @property
    def reduction(self) -> int:
        """The number of the call's `ReduceOp`. A call that reduces nothing counts as SUM, 0."""
        return self.arguments["reduce_op"].op() if "reduce_op" in self.arguments else 0


listeners: list[Callable[[OperatorCall], None]] = []
# Each gets a collective that has just started, and returns the work that its caller will wait for.
delays: list[Callable[[OperatorCall, dist.Work], dist.Work]] = []

# The classes whose `wait` blocks until other ranks have done their part.
WAITABLE: tuple[Any, ...] = (dist.Work, torch._C.Future)


def pytorchs_operators() -> dict[str, list[str]]:
    """Map each of this PyTorch's operators that takes a process group to its arguments' names."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            name = qualified.removeprefix("c10d::")
            arguments = [a.name for a in getattr(torch.ops.c10d, name).default._schema.arguments]
            if "process_group" in arguments:
                found[name] = arguments
    return found


@functools.cache  # Also keeps the library alive: collecting it would remove the kernels.
def intercept() -> torch.library.Library:
    """Show every collective of this process to the `listeners`, from now on."""
    library = torch.library.Library("c10d", "IMPL")
    for name, parameters in pytorchs_operators().items():
        # Every call passes the BackendSelect key just before its real kernel, and c10d registers
        # nothing there. So ours replaces no kernel, and sees calls from C++ as well as Python.
        library.impl(name, _kernel(name, parameters), "BackendSelect", with_keyset=True)
    return library


@contextmanager
def listening(listener: Callable[[OperatorCall], None]) -> Iterator[None]:
    """In this block, show each collective to `listener`, just before it is issued."""
    intercept()
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def _kernel(name: str, parameters: list[str]) -> Callable[..., object]:
    """Return the kernel for one operator. It tells the listeners, and then runs the real one."""
    stock = getattr(torch.ops.c10d, name).default
    backends = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
    # One that a newer PyTorch has added is still matched by its name, though not by its size.
    operator = OPERATORS.get(name, Operator(name.strip("_")))

    def kernel(keys: torch.DispatchKeySet, *args: object) -> object:
        arguments = dict(zip(parameters, args, strict=False))
        tensors = flatten(arguments[operator.data]) if operator.data else []
        call = OperatorCall(operator.name, tensors, arguments)
        for listener in listeners:
            listener(call)
        result = stock.redispatch(keys & backends, *args)
        for delay in delays:  # An operator returns its work, either alone or after its tensors.
            *tensors, work = result if isinstance(result, tuple) else [result]
            work = delay(call, dist.Work.unbox(work)).boxed()  # type: ignore[attr-defined]
            result = (*tensors, work) if tensors else work
        return result

    return torch.compiler.disable(kernel)


def unseen_maximum(value: float, group: dist.ProcessGroup) -> Callable[[], float]:
    """Start an all-reduce that no listener sees, and return a function that waits for it."""
    tensor, options = torch.tensor([value], dtype=torch.float64), dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
    work = group._get_backend(tensor.device).allreduce([tensor], options)  # type: ignore[attr-defined]
    return lambda: float(work.get_future().wait()[0])


def flatten(tensors: Any) -> list[torch.Tensor]:
    """Return an operator's tensors, which may be one tensor, a list, or a list inside a list."""
    if not isinstance(tensors, list):
        return [tensors]
    return tensors[0] if tensors and isinstance(tensors[0], list) else tensors


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def count_calls(name: str, *owners: object) -> Callable[[], int]:
    """Start counting the calls of the function that `owners` have as `name`. Return the counter."""
    # A cache of size 0 keeps nothing and counts its calls. It is written in C, so unlike a wrapper
    # of ours it adds no frame to tracebacks, and none for torch.compile to trace.
    counted = functools.lru_cache(maxsize=0)(getattr(owners[0], name))
    for owner in owners:
        setattr(owner, name, counted)
    return lambda: counted.cache_info().misses


def count_backward_passes() -> Callable[[], int]:
    return count_calls("_engine_run_backward", torch.autograd)


def on_new_group(listener: Callable[[str, list[int]], None]) -> None:
    """Call `listener(name, members)` before each process group is made, on members or not."""
    c10d: Any = torch.distributed.distributed_c10d
    stock = c10d._new_process_group_helper

    @functools.wraps(stock)
    def helper(size: int, rank: int, members: list[int], *args: object, **kwargs: object) -> object:
        name = kwargs["group_name"] if "group_name" in kwargs else args[2]
        listener(str(name), members or list(range(size)))  # The default group has an empty list.
        return stock(size, rank, members, *args, **kwargs)

    c10d._new_process_group_helper = helper
