"""Telling a script's CPU tensors from its GPU tensors, when both are on the meta device.

`predict` takes every meta tensor to be on the GPU. A script also builds, casts and copies models on
the CPU, which costs the GPU nothing. The tracer calls those tensors "on the host".
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn
from torch.utils import _device as default_device

from helpers.memory.meta_cuda.meta_as_cuda import META, MetaAsCuda
from helpers.memory.meta_cuda.shapes import without_data
from helpers.memory.meta_cuda.tracer import Tracer
from helpers.memory.tracking import Args, Kwargs, tensors_among
from helpers.usercode.ownership import is_internal, module_of
from helpers.usercode.patching import Patches, Stock

_MOST_REAL_VALUES = 2**16  # A larger tensor of floats stays on meta when it goes to the CPU.
_READS = {Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__repr__}
_CPU = torch.device("cpu")
_true_is_meta = vars(torch._C.TensorBase)["is_meta"].__get__


class ScriptDevices(MetaAsCuda):
    """`MetaAsCuda` for a whole script. Here "cpu" means the CPU, as the script sees GPUs.

    Attributes:
        before_upload: May replace a tensor on its way to the GPU.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.before_upload: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self._on_host = tracer.make_on_host
        self._handlers |= {Tensor.data.__set__: self._set_data, Tensor.copy_: self._copy}  # type: ignore[attr-defined]

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.wrap(nn.Module, "register_parameter", self._register_parameter)
        # Libraries would take a weight on meta for one that has yet to be loaded.
        is_meta = property(lambda weight: is_internal(sys._getframe(1)) and _true_is_meta(weight))
        patches.set(nn.Parameter, "is_meta", is_meta)

    def __torch_function__(
        self, func: Stock, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        """Keep a call on the host if it names "meta", or if all of its meta tensors are there."""
        kwargs = dict(kwargs or {})
        if func in self._handlers or func in _READS:
            return super().__torch_function__(func, types, args, kwargs)
        device = kwargs.get("device")
        # The mode of `with torch.device(...)` comes after this one, and would start CUDA.
        default = default_device.CURRENT_DEVICE
        if device is None and default and func in default_device._device_constructors():
            device = kwargs["device"] = str(default)
        # A script's "meta" is not the GPU. PyTorch passes a GPU tensor's device, and no string.
        if device == "meta" and not module_of(sys._getframe(1)).startswith("helpers."):
            return self._on_host(partial(func, *args, **kwargs))
        if device is None:
            metas = [tensor for tensor in tensors_among(*args, *kwargs.values()) if tensor.is_meta]
            if metas and all(map(self._is_on_host, metas)):
                return self._on_host(lambda: func(*map(_drop_data, args), **kwargs))
        return super().__torch_function__(func, types, args, kwargs)

    def _device(self, tensor: Tensor, caller: FrameType) -> torch.device:
        with torch._C.DisableTorchFunction():
            is_on_host = self._is_on_host(tensor)
        return _CPU if is_on_host and not is_internal(caller) else super()._device(tensor, caller)

    def _is_cuda(self, tensor: Tensor, caller: FrameType) -> bool:
        return tensor.is_meta and not (is_internal(caller) or self._is_on_host(tensor))

    def _means_gpu(self, device: object) -> bool:
        return not str(device).startswith("cpu")

    def _device_for_modules(self, named: torch.device) -> torch.device:
        return META if named.type == "cuda" else named

    def _cpu(self, stock: Stock, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
        if self._is_on_host(tensor):
            return tensor
        is_large = tensor.is_floating_point() and tensor.numel() > _MOST_REAL_VALUES
        stays = tensor.requires_grad and torch.is_grad_enabled()
        if tensor.is_meta and (is_large or isinstance(tensor, nn.Parameter)) and not stays:
            return self._on_host(lambda: torch.empty_like(tensor))
        return super()._cpu(stock, tensor, *args, **kwargs)

    def _to(self, stock: Stock, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
        named = args[0] if args else kwargs.get("device")
        if isinstance(named, Tensor):  # `x.to(y)` takes the device and the dtype of `y`.
            is_on_gpu = named.is_meta and not self._is_on_host(named)
            args = META if is_on_gpu else _CPU, named.dtype
            named = args[0]
        if isinstance(named, str | int | torch.device):
            if self._means_gpu(named):
                moved = super()._to(stock, self.before_upload(tensor), *args, **kwargs)
                if not tensor.is_meta:
                    self._tracer.count(moved, "inputs")
                return moved
            tensor = self._cpu(Tensor.cpu, tensor)
        move = partial(super()._to, stock, tensor, *args, **kwargs)
        return self._on_host(move) if self._is_on_host(tensor) else move()

    def _on_a_host_copy(self, stock: Stock, tensor: Tensor, *a: object, **k: object) -> object:
        if self._is_on_host(tensor):  # Its values are never known.
            tensor = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        return super()._on_a_host_copy(stock, tensor, *a, **k)

    def _index(self, stock: Stock, tensor: Tensor, index: object, *value: object) -> object:
        run = partial(super()._index, stock, tensor, index, *value)
        return self._on_host(run) if self._is_on_host(tensor) else run()

    def _copy(
        self, stock: Stock, tensor: Tensor, source: object, *a: object, **k: object
    ) -> Tensor:
        """Skip a copy to or from the host, as in `load_state_dict`. It allocates nothing."""
        if any(map(self._is_on_host, tensors_among(tensor, source))):
            return tensor
        return stock(tensor, source, *a, **k)

    def _set_data(self, stock: Stock, tensor: Tensor, data: Tensor) -> None:
        is_real = tensor.is_meta and not data.is_meta
        stock(tensor, self._on_host(partial(without_data, data)) if is_real else data)

    def _register_parameter(
        self, stock: Stock, module: nn.Module, name: str, weight: nn.Parameter | None
    ) -> None:
        """Drop a weight's data. `torch.empty` has not touched its pages, so it took no memory."""
        if type(weight) is nn.Parameter and not weight.is_meta:
            if "_without_data" not in vars(weight):  # Two modules may share it.
                data = self._on_host(partial(without_data, weight.detach()))
                meta = nn.Parameter(data, weight.requires_grad)
                vars(meta).update(vars(weight))
                vars(weight)["_without_data"] = meta
            weight = vars(weight)["_without_data"]
        stock(module, name, weight)


def _drop_data(value: object) -> object:
    return without_data(value) if isinstance(value, Tensor) and not value.is_meta else value
