"""Noticing when an answer uses a tensor that, on real GPUs, would be on the wrong device.

On pretend devices every tensor is on the CPU, so such a mistake raises nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from helpers.emulation.cuda_tensors import names_a_gpu
from helpers.usercode.patching import Stock
from helpers.usercode.tensors import tensors_in


class DeviceWatcher(TorchFunctionMode):
    """Follows which tensors are on the running replica's device.

    Those are its inputs, its parameters and buffers, whatever is computed from them, and whatever
    is moved or made with an explicit device. `mixed` is set if one of them meets any other tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mixed = False
        self._in_replica = False
        self._local: dict[int, Tensor] = {}  # Holding each tensor keeps its id from being reused.

    @contextmanager
    def watching(self) -> Iterator[None]:
        stock_call = nn.Module.__call__

        # Not a global forward hook, since that is not shown the keyword arguments.
        def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            if self._in_replica or not getattr(module, "_is_replica", False):
                return stock_call(module, *args, **kwargs)
            # `replicate` turns parameters into plain attributes, and lists them under this name.
            parameters = [dict(part._former_parameters) for part in module.modules()]  # type: ignore[arg-type]
            self._add([args, kwargs, parameters, list(module.buffers())])
            self._in_replica = True
            try:
                return stock_call(module, *args, **kwargs)
            finally:
                self._in_replica = False
                self._local.clear()

        with patch.object(nn.Module, "__call__", call), self:
            yield

    def _add(self, tree: object) -> None:
        self._local.update({id(tensor): tensor for tensor in tensors_in(tree)})

    def __torch_function__(
        self,
        func: Stock,
        _: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._in_replica:
            return result
        if _chooses_a_device(func, args, kwargs):
            result = result.clone()  # On the CPU, `to` returns the very same tensor.
            self._add(result)
            return result
        # CUDA accepts a tensor without dimensions from the CPU, as it does a Python number.
        tensors = tensors_in([args, kwargs])
        if any(id(tensor) in self._local for tensor in tensors):
            self.mixed |= any(id(t) not in self._local and t.dim() > 0 for t in tensors)
            self._add(result)
        return result


class CpuWatcher(TorchFunctionMode):
    """Under pretend CUDA, follows which tensors were made on the CPU and never moved."""

    def __init__(self) -> None:
        super().__init__()
        self._on_cpu: dict[int, Tensor] = {}

    def saw_on_cpu(self, tree: object) -> bool:
        return any(id(tensor) in self._on_cpu for tensor in tensors_in(tree))

    def __torch_function__(
        self,
        func: Stock,
        _: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        # `x.device` is the CPU here even for a tensor "on the GPU", so only the word counts.
        places = [v for v in (*args[1:], kwargs.get("device")) if isinstance(v, str | int)]
        to_cpu = func is Tensor.cpu or "cpu" in places
        to_gpu = func is Tensor.cuda or (func is Tensor.to and any(map(names_a_gpu, places)))
        if to_cpu or to_gpu or _chooses_a_device(func, args, kwargs):
            if to_cpu != (id(result) in self._on_cpu):
                result = result.clone()  # A move returned the very same tensor.
        else:
            to_cpu = all(id(tensor) in self._on_cpu for tensor in tensors_in([args, kwargs]))
        if to_cpu:
            self._on_cpu[id(result)] = result
        return result


def _chooses_a_device(func: object, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    if func in (Tensor.type_as, Tensor.new_tensor) or kwargs.get("device") is not None:
        return True
    return func is Tensor.to and any(isinstance(arg, torch.device | Tensor) for arg in args[1:])
