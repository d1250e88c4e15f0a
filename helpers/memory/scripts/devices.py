"""Telling a script's CPU tensors from its GPU tensors, when both are on the meta device.

`predict` takes every meta tensor to be on the GPU. A script also builds, casts and copies models on
the CPU, which costs the GPU nothing. The tracker calls those tensors "on the host".
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _device as default_device
from torch.utils._pytree import tree_leaves

from helpers.memory.meta_cuda.meta_as_cuda import META, MetaAsCuda
from helpers.memory.meta_cuda.operators import Runner
from helpers.memory.meta_cuda.shapes import tensor_arguments, without_data
from helpers.memory.tensors import Tracker
from helpers.usercode.ownership import is_internal, module_of
from helpers.usercode.patching import Patches

_MOST_REAL_VALUES = 2**16  # A larger tensor of floats stays on meta when it goes to the CPU.
_READS = {Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__repr__}
_CPU = torch.device("cpu")


class ScriptDevices(MetaAsCuda):
    """`MetaAsCuda` for a whole script. Here "cpu" means the CPU, as the script sees GPUs.

    Attributes:
        before_upload: May replace a tensor on its way to the GPU.
    """

    def __init__(self, runner: Runner, tracker: Tracker) -> None:
        super().__init__(runner, tracker.is_on_host)
        self._tracker, self.before_upload = tracker, lambda tensor: tensor
        self._handlers |= {Tensor.data.__set__: self._set_data, Tensor.copy_: self._copy}  # type: ignore[attr-defined]

    def install(self, patches: Patches) -> None:
        """Patch how weights are made, and what tensors say of their device.

        Call it inside `meta_as_cuda`.
        """
        patches.wrap(nn.Module, "register_parameter", self._register_parameter)
        on_gpu: Any = vars(Tensor)["device"].fget
        patches.set(Tensor, "device", property(lambda t: self._device(t, on_gpu)))
        patches.set(Tensor, "is_cuda", property(self._is_cuda))
        # Libraries would take a weight on meta for one that has yet to be loaded.
        truth: Any = Tensor.is_meta
        is_meta = property(lambda weight: is_internal(sys._getframe(1)) and truth.__get__(weight))
        patches.set(nn.Parameter, "is_meta", is_meta)

    def on_host(self, make: Callable[[], Any]) -> Any:
        return self._tracker.make_on_host(make, tree_leaves)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in self._handlers or func in _READS:
            return super().__torch_function__(func, _, args, kwargs)
        device = kwargs.get("device")
        # The mode of `with torch.device(...)` comes after this one, and would start CUDA.
        default = default_device.CURRENT_DEVICE
        if device is None and default and func in default_device._device_constructors():
            device = kwargs["device"] = str(default)
        # A script's "meta" is not the GPU. PyTorch passes a GPU tensor's device, and no string.
        if device == "meta" and not module_of(sys._getframe(1)).startswith("helpers."):
            return self.on_host(partial(func, *args, **kwargs))
        if device is None:
            metas = [t for t in tensor_arguments((*args, *kwargs.values())) if t.is_meta]
            if metas and all(map(self._is_on_host, metas)):
                return self._on_host_if_shapes_do(func, args, kwargs)
        return super().__torch_function__(func, _, args, kwargs)

    def _on_host_if_shapes_do(self, func: Any, args: Any, kwargs: Any) -> Any:
        def convert(value: Any) -> Any:
            is_real = isinstance(value, Tensor) and not value.is_meta
            return without_data(value) if is_real else value

        return self.on_host(lambda: func(*map(convert, args), **kwargs))

    def _means_gpu(self, device: Any, caller: FrameType) -> bool:
        return not str(device).startswith("cpu")

    def _parse_to(self, func: Any, _: FrameType, *args: Any, **kwargs: Any) -> Any:
        device, *rest = func(*(META if type(arg) is int else arg for arg in args), **kwargs)
        return META if device and device.type == "cuda" else device, *rest

    def _upload(
        self, move: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        moved = move(self.before_upload(tensor), *args, **kwargs)
        if not tensor.is_meta:
            self._tracker.count(moved, "inputs")
        return moved

    def _cuda(self, func: Any, caller: FrameType, /, tensor: Tensor, *a: Any, **k: Any) -> Tensor:
        return self._upload(partial(super()._cuda, func, caller), tensor, *a, **k)

    def _cpu(self, func: Any, caller: FrameType, /, tensor: Tensor, *a: Any, **k: Any) -> Tensor:
        if self._is_on_host(tensor):
            return tensor
        is_large = tensor.is_floating_point() and tensor.numel() > _MOST_REAL_VALUES
        stays = tensor.requires_grad and torch.is_grad_enabled()
        if tensor.is_meta and (is_large or isinstance(tensor, nn.Parameter)) and not stays:
            return self.on_host(lambda: torch.empty_like(tensor))
        return super()._cpu(func, caller, tensor, *a, **k)

    def _to(self, func: Any, caller: FrameType, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        named = args[0] if args else kwargs.get("device")
        if isinstance(named, Tensor):
            is_there = named.is_meta and not self._is_on_host(named)
            args = META if is_there else _CPU, named.dtype
            named = args[0]
        has_device = isinstance(named, str | int | torch.device)
        if has_device and self._means_gpu(named, caller):
            return self._upload(partial(super()._to, func, caller), tensor, *args, **kwargs)
        if has_device:
            tensor = self._cpu(Tensor.cpu, caller, tensor)
        move = partial(super()._to, func, caller, tensor, *args, **kwargs)
        return self.on_host(move) if self._is_on_host(tensor) else move()

    def _on_a_host_copy(self, func: Any, _: FrameType, tensor: Tensor, *a: Any, **k: Any) -> Any:
        if self._is_on_host(tensor):  # Its values are never known.
            return func(torch.ones((), dtype=tensor.dtype).expand(tensor.shape), *a, **k)
        return func(tensor.detach().cpu() if tensor.is_meta else tensor, *a, **k)

    def _index(self, func: Any, caller: FrameType, tensor: Tensor, *args: Any) -> Any:
        index = partial(super()._index, func, caller, tensor, *args)
        return self.on_host(index) if self._is_on_host(tensor) else index()

    def _copy(self, func: Any, _: FrameType, tensor: Tensor, source: Any, *a: Any, **k: Any) -> Any:
        is_from_host = isinstance(source, Tensor) and self._is_on_host(source)
        return tensor if is_from_host or self._is_on_host(tensor) else func(tensor, source, *a, **k)

    def _set_data(self, func: Any, _: FrameType, tensor: Tensor, data: Tensor) -> None:
        is_real = tensor.is_meta and not data.is_meta
        func(tensor, self.on_host(partial(without_data, data)) if is_real else data)

    def _register_parameter(
        self, stock: Callable[..., Any], module: nn.Module, name: str, weight: Any
    ) -> None:
        """Drop a weight's data. `torch.empty` has not touched its pages, so it took no memory."""
        if type(weight) is nn.Parameter and not weight.is_meta:
            if "_without_data" not in vars(weight):  # Two modules may share it.
                meta = self.on_host(partial(without_data, weight.detach()))
                vars(meta := nn.Parameter(meta, weight.requires_grad)).update(vars(weight))
                vars(weight)["_without_data"] = meta
            weight = vars(weight)["_without_data"]
        stock(module, name, weight)

    def _device(self, tensor: Tensor, on_gpu: Any) -> torch.device:
        caller = sys._getframe(2)
        with torch._C.DisableTorchFunction():
            is_on_host = self._is_on_host(tensor)
        return _CPU if is_on_host and not is_internal(caller) else on_gpu(tensor, caller)

    def _is_cuda(self, tensor: Tensor) -> bool:
        return tensor.is_meta and not (is_internal(sys._getframe(1)) or self._is_on_host(tensor))
