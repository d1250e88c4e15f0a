"""Pretend devices for the stock `nn.DataParallel`.

Only the copies between devices and the threads are replaced. The copies are ordinary
differentiable operations, so `backward()` needs no patch and also works after the block.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from numbers import Integral
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._utils import ExceptionWrapper

_blocks: list[int] = []  # The device count of each open block, innermost last.


@contextmanager
def virtual_devices(n: int) -> Iterator[None]:
    """Give `nn.DataParallel` `n` pretend devices on the CPU; replicas run one by one, in order.

    Build the wrapper and call it inside such a block. Anything else raises `RuntimeError`,
    because without a GPU the stock class would pass the whole batch through in silence.
    """
    if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
        raise ValueError(f"virtual_devices needs a whole number of at least 1, not {n!r}")
    with ExitStack() as stack:
        if not _blocks:
            for owner, name, replacement in replacements():
                stack.enter_context(patch.object(owner, name, replacement))
        _blocks.append(int(n))
        stack.callback(_blocks.pop)
        yield


def replacements() -> list[tuple[object, str, object]]:
    """List what a block replaces, as (owner, name, replacement)."""
    stock_init, stock_forward = nn.DataParallel.__init__, nn.DataParallel.forward

    def init(self: nn.DataParallel, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        _require_devices(self)
        self.src_device_obj = torch.device("cpu")  # A CPU tensor's device never equals "cpu:0".
        # On the instance, since the class is stock again once the block has ended.
        vars(self)["forward"] = partial(_forward_in_a_block, self)

    def forward(self: nn.DataParallel, *args: object, **kwargs: object) -> object:
        if getattr(self, "src_device_obj", None) != torch.device("cpu"):
            raise RuntimeError(
                "This DataParallel was built outside `with virtual_devices(n):`, so it knows "
                "nothing of the pretend devices. Build it inside the block."
            )
        return stock_forward(self, *args, **kwargs)

    # By name, because functions shadow these modules as attributes of their package.
    wrapper, replicate, copies = (
        import_module(f"torch.nn.parallel.{name}")
        for name in ("data_parallel", "replicate", "scatter_gather")
    )
    return [
        (nn.DataParallel, "__init__", init),
        (nn.DataParallel, "forward", forward),
        (wrapper, "_get_available_device_type", lambda: "cpu"),
        (wrapper, "_get_all_device_indices", lambda: list(range(_blocks[-1]))),
        (wrapper, "parallel_apply", _apply_in_turn),
        (replicate, "_broadcast_coalesced_reshape", _broadcast),
        (copies, "Scatter", SimpleNamespace(apply=_scatter)),
        (copies, "Gather", SimpleNamespace(apply=_gather)),
    ]


def _require_devices(wrapper: nn.DataParallel) -> None:
    needed = max(wrapper.device_ids) + 1
    if not _blocks or _blocks[-1] < needed:
        found = f"this block has {_blocks[-1]}" if _blocks else "it was called outside the block"
        raise RuntimeError(
            f"This DataParallel needs {needed} pretend devices, but {found}. "
            f"Use it inside `with virtual_devices({needed}):`, or call its `.module`."
        )


def _forward_in_a_block(wrapper: nn.DataParallel, /, *args: object, **kwargs: object) -> object:
    _require_devices(wrapper)
    return type(wrapper).forward(wrapper, *args, **kwargs)


def _scatter(devices: Sequence[int], _sizes: None, dim: int, batch: Tensor) -> tuple[Tensor, ...]:
    return tuple(chunk.clone() for chunk in batch.chunk(len(devices), dim))


def _gather(_device: int, dim: int, *outputs: Tensor) -> Tensor:
    if dim == 0 and all(output.dim() == 0 for output in outputs):
        warnings.warn("Every replica returned a scalar; gathering a vector.", stacklevel=2)
        return torch.stack(outputs)
    return torch.cat(outputs, dim)


def _broadcast(
    tensors: Sequence[Tensor], devices: Sequence[int], detach: bool = False
) -> list[list[Tensor]]:
    """Copy tensors to each pretend device.

    Replica 0 shares the original's memory, as on GPUs; the others get copies.
    """
    shared = [tensor.detach() if detach else tensor.view_as(tensor) for tensor in tensors]
    return [shared] + [[tensor.clone() for tensor in shared] for _ in devices[1:]]


def _apply_in_turn(
    replicas: Sequence[nn.Module],
    inputs: Sequence[Sequence[object]],
    kwargs: Sequence[dict[str, object]],
    devices: list[int],
) -> list[object]:
    outputs = []
    for index, replica in enumerate(replicas):
        try:
            outputs.append(replica(*inputs[index], **kwargs[index]))
        except Exception:
            outputs.append(ExceptionWrapper(where=f"in replica {index} on device {devices[index]}"))
    for output in outputs:
        if isinstance(output, ExceptionWrapper):
            output.reraise()
    return outputs
