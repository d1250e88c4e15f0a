"""Seeing every collective, including those that DDP's C++ code issues.

All of them pass through the dispatcher's `c10d::` operators, where a kernel of ours looks at the
arguments and then runs the real one. This is the one file of `workers` with private PyTorch names.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

# Operator -> (name shown, the argument that holds this rank's data, whether its size must agree).
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors", True),
    "allreduce_coalesced_": ("all_reduce", "tensors", True),
    "broadcast_": ("broadcast", "tensors", True),
    "reduce_": ("reduce", "tensors", True),
    "allgather_": ("all_gather", "input_tensors", True),
    "allgather_coalesced_": ("all_gather", "input_list", True),
    "_allgather_base_": ("all_gather", "input_tensor", True),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs", True),
    "gather_": ("gather", "input_tensors", True),
    "gather_into_tensor_": ("gather", "input_tensor", True),
    "scatter_": ("scatter", "output_tensors", True),
    "reduce_scatter_": ("reduce_scatter", "output_tensors", False),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", True),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs", True),
    "alltoall_": ("all_to_all", "input_tensors", False),
    "alltoall_base_": ("all_to_all", "input", False),
    "barrier": ("barrier", None, False),
    "send": ("send", "tensors", True),
    "recv_": ("recv", "tensors", True),
    "recv_any_source_": ("recv", "tensors", True),
}

# Called with the name, this rank's tensors, whether their size must agree, and all arguments.
Listener = Callable[[str, list[torch.Tensor], bool, dict[str, Any]], None]
listeners: list[Listener] = []


@dataclass(frozen=True)
class Collective:
    """One recorded call. `nbytes` is the size of this rank's tensor, not the wire's traffic."""

    name: str
    nbytes: int


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """In a rank, list the collectives that the block issues, DDP's own included."""
    if not dist.is_initialized():
        raise RuntimeError(
            "record_collectives() works in a rank. Put it inside the function that you launch."
        )
    log: list[Collective] = []

    def record(name: str, tensors: list[torch.Tensor], *_: Any) -> None:
        values = (tensor._values() if tensor.is_sparse else tensor for tensor in tensors)
        log.append(Collective(name, sum(tensor.nbytes for tensor in values)))

    intercept()
    listeners.append(record)
    try:
        yield log
    finally:
        listeners.remove(record)


@functools.cache  # Also keeps the library alive: collecting it would remove the kernels.
def intercept() -> torch.library.Library:
    """Show every collective of this process to the `listeners`, from now on."""
    library = torch.library.Library("c10d", "IMPL")
    for name in OPERATORS:
        if hasattr(torch.ops.c10d, name):  # Older versions lack `gather_into_tensor_`.
            library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    return library


def _kernel(operator_name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, operator_name).default
    parameters = [parameter.name for parameter in operator._schema.arguments]
    backends = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
    name, data, must_agree = OPERATORS[operator_name]

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        named = dict(zip(parameters, args, strict=False))
        tensors = named[data] if data else []
        for listener in listeners:
            listener(name, tensors if isinstance(tensors, list) else [tensors], must_agree, named)
        return operator.redispatch(keys & backends, *args)

    return torch.compiler.disable(kernel)


def group_of(arguments: dict[str, Any]) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(arguments["process_group"])


def reduction_of(arguments: dict[str, Any]) -> int:
    """Return the number of the call's `ReduceOp`; a call that reduces nothing counts as SUM, 0."""
    return arguments["reduce_op"].op() if "reduce_op" in arguments else 0
