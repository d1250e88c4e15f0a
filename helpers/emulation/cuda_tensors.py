"""Tensors that code sends to a GPU go to another device instead."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from helpers.usercode.patching import Patches

LEGACY_TYPES = ("Bool", "Byte", "Char", "Short", "Int", "Long")
LEGACY_TYPES += ("Half", "BFloat16", "Float", "Double")  # type: ignore[assignment]


def names_a_gpu(device: Any) -> bool:
    """Return whether a device argument means a GPU. A bare number does, as in `model.to(rank)`."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


@contextmanager
def redirect_cuda(to: str = "cpu") -> Iterator[None]:
    """In this block, `.cuda()`, `.to("cuda")` and `device="cuda"` mean the device `to`."""

    def default_device(stock: Callable[..., None], context: Any, device: Any) -> None:
        stock(context, to if names_a_gpu(device) else device)

    def load(
        stock: Callable[..., Any], file: Any, map_location: Any = None, *a: Any, **k: Any
    ) -> Any:
        return stock(file, "meta" if str(map_location) == "meta" else "cpu", *a, **k)

    with Patches() as patches:
        keep_active(_Redirect(to), patches)
        patches.wrap(DeviceContext, "__init__", default_device)  # `with torch.device("cuda"):`
        patches.wrap(torch, "load", load)
        patches.wrap(torch, "set_default_tensor_type", lambda stock, kind: stock(_on_cpu(kind)))
        patches.set(torch, "Generator", _Generator)
        # PyTorch checks that the argument is a real stream before any mode sees the call.
        patches.set(Tensor, "record_stream", lambda _tensor, _stream: None)
        for name in LEGACY_TYPES:
            patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
        yield


def _on_cpu(tensor_type: Any) -> Any:
    """Turn a name such as "torch.cuda.FloatTensor" into "torch.FloatTensor"."""
    return tensor_type.replace(".cuda.", ".") if isinstance(tensor_type, str) else tensor_type


def keep_active(mode: TorchFunctionMode, patches: Patches) -> None:
    """Enter `mode`, also in the two places where PyTorch would run code without it.

    A mode belongs to one thread. It is also off while it handles `loss.backward()`, and so for
    the code that a backward pass runs: hooks, and the blocks that checkpointing computes again.
    """

    def in_mode(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if mode in _get_current_function_mode_stack():
            return stock(*args, **kwargs)
        with mode:
            return stock(*args, **kwargs)

    patches.enter_context(mode)
    patches.wrap(threading.Thread, "_bootstrap_inner", in_mode)
    patches.wrap(torch.autograd, "_engine_run_backward", in_mode)


class _Redirect(TorchFunctionMode):
    """Replaces a GPU by the device `to` in the arguments of every PyTorch call."""

    def __init__(self, to: str) -> None:
        super().__init__()
        self.to = to

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            layout = kwargs.get("memory_format", torch.preserve_format)
            return args[0].to(self.to, memory_format=layout)
        if func is Tensor.pin_memory:
            return args[0]
        if func is torch.device:
            # The value stays "cuda", so a script that branches on it takes its GPU branch.
            numbered = len(args) == 1 and type(args[0]) is int
            return func("cuda", *args) if numbered else func(*args, **kwargs)
        if func is Tensor.to or func is torch._C._nn._parse_to:  # The latter serves `Module.to`.
            args = [self.to if names_a_gpu(value) else value for value in args]
        elif func is Tensor.type and isinstance(args[-1], str):
            args = args[0], _on_cpu(args[-1])
        if names_a_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": self.to}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


class _MakesStockGenerators(type):
    def __call__(cls, device: Any = "cpu") -> torch._C.Generator:
        return torch._C.Generator("cpu" if names_a_gpu(device) else device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(metaclass=_MakesStockGenerators):
    """Stands in for `torch.Generator`, whose constructor no mode sees."""
