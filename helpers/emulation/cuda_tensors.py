"""Tensors that code sends to a GPU stay on the CPU instead."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from helpers.usercode.patching import Patches, Stock

_LEGACY_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"


def names_a_gpu(device: object) -> bool:
    """Return whether a device argument means a GPU. A bare number does, as in `model.to(rank)`."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


@contextmanager
def redirect_cuda() -> Iterator[None]:
    """In this block, `.cuda()`, `.to("cuda")` and `device="cuda"` mean the CPU."""

    def default_device(stock: Stock, context: DeviceContext, device: object) -> None:
        stock(context, _cpu_for_gpu(device))

    def load(
        stock: Stock, file: object, map_location: object = None, *a: object, **k: object
    ) -> object:
        return stock(file, "meta" if str(map_location) == "meta" else "cpu", *a, **k)

    with Patches() as patches:
        keep_active(_Redirect(), patches)
        patches.wrap(DeviceContext, "__init__", default_device)  # `with torch.device("cuda"):`
        patches.wrap(torch, "load", load)
        patches.wrap(
            torch, "set_default_tensor_type", lambda stock, kind: stock(_cpu_tensor_type(kind))
        )
        patches.set(torch, "Generator", GeneratorOnCPU)
        # PyTorch checks that the argument is a real stream before any mode sees the call.
        patches.set(Tensor, "record_stream", lambda _tensor, _stream: None)
        for name in _LEGACY_TYPES.split():
            patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
        yield


def _cpu_for_gpu(device: object) -> Any:
    return "cpu" if names_a_gpu(device) else device


def _cpu_tensor_type(tensor_type: object) -> object:
    """Turn a name such as "torch.cuda.FloatTensor" into "torch.FloatTensor"."""
    return tensor_type.replace(".cuda.", ".") if isinstance(tensor_type, str) else tensor_type


def keep_active(mode: TorchFunctionMode, patches: Patches) -> None:
    """Enter `mode`, also in the two places where PyTorch would run code without it.

    A mode belongs to one thread. It is also off while it handles `loss.backward()`, and so for
    the code that a backward pass runs: hooks, and the blocks that checkpointing computes again.
    """

    def in_mode(stock: Stock, *args: object, **kwargs: object) -> object:
        if mode in _get_current_function_mode_stack():
            return stock(*args, **kwargs)
        with mode:
            return stock(*args, **kwargs)

    patches.enter_context(mode)
    patches.wrap(threading.Thread, "_bootstrap_inner", in_mode)
    patches.wrap(torch.autograd, "_engine_run_backward", in_mode)


class _Redirect(TorchFunctionMode):
    """Replaces a GPU by the CPU in the arguments of every PyTorch call."""

    def __torch_function__(
        self,
        func: Stock,
        _types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            layout = kwargs.get("memory_format", torch.preserve_format)
            return args[0].to("cpu", memory_format=layout)
        if func is Tensor.pin_memory:
            return args[0]
        if func is torch.device:
            # The value stays "cuda", so a script that branches on it takes its GPU branch.
            numbered = len(args) == 1 and type(args[0]) is int
            return func("cuda", *args) if numbered else func(*args, **kwargs)
        if func is Tensor.to or func is torch._C._nn._parse_to:  # The latter serves `Module.to`.
            args = [_cpu_for_gpu(value) for value in args]
        elif func is Tensor.type and isinstance(args[-1], str):
            args = args[0], _cpu_tensor_type(args[-1])
        if names_a_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


class _MakesStockGenerators(type):
    def __call__(cls, device: object = "cpu") -> torch._C.Generator:
        return torch._C.Generator(_cpu_for_gpu(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class GeneratorOnCPU(metaclass=_MakesStockGenerators):
    """Stands in for `torch.Generator`, whose constructor no mode sees."""
