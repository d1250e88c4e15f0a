"""Letting code that was written for a GPU run on meta tensors, unchanged.

The user's code and its libraries hear that their tensors are on "cuda:0", and whatever they send
there goes to the meta device. PyTorch's own code hears the truth, or it would look for a driver.
"""

import dis
import sys
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from helpers.emulation.cuda_tensors import GeneratorOnCPU, keep_active
from helpers.memory.meta_cuda.tracer import Tracer
from helpers.memory.tracking import Args, Kwargs
from helpers.usercode.ownership import is_internal, is_library, module_of
from helpers.usercode.patching import Patches, Stock

META, CUDA = torch.device("meta"), torch.device("cuda", 0)
_true_device = vars(torch._C.TensorBase)["device"].__get__  # `Tensor.device` is patched below.
_FORWARDING_MODULES = ("torch.overrides", "torch._tensor", "torch.utils._device", __name__)
_PYTORCHS_AND_OURS = ("torch.", "helpers.emulation.", "helpers.usercode.", "helpers.memory.")
_FROM_PYTHON_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
# A step is taken to be healthy, so `if loss.isnan()` needs no values.
_HEALTH_CHECKS = {
    getattr(owner, name): answer
    for name, answer in (("isnan", False), ("isinf", False), ("isfinite", True))
    for owner in (torch, Tensor)
}
_SIZE_READS = {
    *(Tensor.size, Tensor.__len__, Tensor.numel, Tensor.nelement, Tensor.stride, torch.numel),
    *(Tensor.shape.__get__, Tensor.nbytes.__get__, Tensor.is_same_size),  # type: ignore[attr-defined]
}


class MetaAsCuda(TorchFunctionMode):
    """Rewrites the devices in calls, before PyTorch's argument parser starts CUDA for them.

    Some functions have a handler, which is called with the stock function and its arguments. The
    mode is off while a handler runs.

    Attributes:
        read_sizes: Whether code outside PyTorch looked at the size of a tensor.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.read_sizes = False
        self._tracer, self._is_on_host = tracer, tracer.is_on_host
        self._handlers: dict[object, Stock] = {
            Tensor.cuda: self._cuda,
            Tensor.cpu: self._cpu,
            Tensor.to: self._to,
            torch._C._nn._parse_to: self._parse_to,
            Tensor.type: _type,
            torch.device: _name_device,
            Tensor.new_tensor: _new_tensor,
            Tensor.pin_memory: lambda _, tensor, *args, **kwargs: tensor,
            Tensor.record_stream: lambda *_: None,
            Tensor.__format__: _format,
            **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.tolist), self._on_a_host_copy),
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index),
            **dict.fromkeys(_HEALTH_CHECKS, self._health_check),
        }

    def install(self, patches: Patches) -> None:
        """Enter this mode, and patch what no mode can change."""
        patches.set(torch, "Generator", GeneratorOnCPU)
        patches.set(Tensor, "device", property(lambda t: self._device(t, sys._getframe(1))))
        patches.set(Tensor, "is_cuda", property(lambda t: self._is_cuda(t, sys._getframe(1))))
        patches.before(nn.Module, "_apply", partial(_put_real_tensors_back_later, patches))
        # A scaler adds only a few scalars, and checks that its tensors are really on a GPU.
        disabled = property(lambda _: False, lambda scaler, _: vars(scaler).update(_enabled=False))
        patches.add(torch.amp.GradScaler, "_enabled", disabled)
        patches.set(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        keep_active(self, patches)

    def __torch_function__(
        self, func: Stock, _types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _SIZE_READS:
            self.read_sizes |= not module_of(_caller()).startswith(_PYTORCHS_AND_OURS)
            return func(*args, **kwargs)
        if func in self._handlers:
            return self._handlers[func](func, *args, **kwargs)
        if func in _FROM_PYTHON_DATA and args and isinstance(args[0], list | tuple):
            # PyTorch would ask the tensors in a list for their values behind the modes' backs.
            args = tree_map_only(Tensor, lambda t: t.detach().cpu(), args[0]), *args[1:]
        if kwargs.get("device") is not None and self._means_gpu(kwargs["device"]):
            if func in _FROM_PYTHON_DATA:
                return _from_python_data(func, *args, **kwargs)
            kwargs = {**kwargs, "device": META}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def _device(self, tensor: Tensor, caller: FrameType) -> torch.device:
        """Answer `tensor.device`."""
        device = _true_device(tensor)
        # `custom_fwd` casts only the tensors that are on its device.
        hears_cuda = not is_internal(caller) or module_of(caller) == "torch.amp.autocast_mode"
        # Inside an operator, as in a custom one's shape rule, no mode would turn "cuda" back.
        if device.type == "meta" and hears_cuda and torch._C._is_torch_function_mode_enabled():
            return CUDA
        return device

    def _is_cuda(self, tensor: Tensor, caller: FrameType) -> bool:
        kind = _true_device(tensor).type
        return kind == "cuda" or (kind == "meta" and not is_internal(caller))

    def _means_gpu(self, device: object) -> bool:
        """Return whether a device argument stands for the GPU.

        On a laptop, the user's `device` variable holds "cpu", and stands for the GPU. Only a "cpu"
        that is written in the call itself, or that a library's function spells, means the CPU.
        """
        if not str(device).startswith("cpu"):
            return True
        caller = _caller()
        code = caller.f_code
        if is_internal(caller) or "cpu" not in code.co_consts:
            return not is_internal(caller)
        if is_library(code.co_filename) or _call_spells_cpu(code, caller.f_lasti):
            return False
        self._tracer.notes.add('Assumed: a variable that holds "cpu" stands for the GPU')
        return True

    def _cuda(self, _: Stock, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
        layout = kwargs.get("memory_format", torch.preserve_format)
        return self._to(Tensor.to, tensor, CUDA, memory_format=layout)

    def _cpu(self, stock: Stock, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
        # Autograd could not send a gradient from the CPU back to a meta tensor.
        if tensor.is_meta and tensor.requires_grad and torch.is_grad_enabled():
            self._tracer.notes.add("Assumed: a tensor that needs a gradient stays on the GPU")
            return tensor
        return stock(tensor, *args, **kwargs)

    def _to(self, stock: Stock, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
        named = args[0] if args else kwargs.get("device")
        if not isinstance(named, str | int | torch.device):
            return stock(tensor, *args, **kwargs)
        kwargs.pop("device", None)
        if not self._means_gpu(named):
            tensor = self._cpu(Tensor.cpu, tensor)
            return stock(tensor, _true_device(tensor), *args[1:], **kwargs)
        if self._is_on_host(tensor) and len(args) < 4:  # The fourth argument is `copy`.
            kwargs["copy"] = True  # From meta to meta, PyTorch would return the tensor itself.
        return stock(tensor, META, *args[1:], **kwargs)

    def _parse_to(self, stock: Stock, *args: object, **kwargs: object) -> tuple[object, ...]:
        """Make `module.to(device)` choose the meta device. It parses its arguments with this."""
        device, *rest = stock(*(META if type(arg) is int else arg for arg in args), **kwargs)
        return device and self._device_for_modules(device), *rest

    def _device_for_modules(self, named: torch.device) -> torch.device:
        return META

    def _on_a_host_copy(self, stock: Stock, tensor: Tensor, *a: object, **k: object) -> object:
        return stock(tensor.detach().cpu() if tensor.is_meta else tensor, *a, **k)

    def _index(self, stock: Stock, tensor: Tensor, index: object, *value: object) -> object:
        """Index a tensor. PyTorch would put a list of positions on meta, and lose its values."""

        def keep_on_cpu(part: object) -> object:
            is_positions = type(part) is list and part and type(part[0]) in (int, bool)
            return torch.tensor(part, device="cpu") if is_positions else part

        if tensor.is_meta:
            index = tuple(map(keep_on_cpu, index)) if type(index) is tuple else keep_on_cpu(index)
        return stock(tensor, index, *value)

    def _health_check(self, stock: Stock, *args: object, **kwargs: object) -> Tensor:
        result, values = stock(*args, **kwargs), self._tracer.runner.values
        # Known values keep their true answer, since a mask may hold infinities on purpose.
        if values.uncertainty(result):
            values.assume(result, _HEALTH_CHECKS[stock])
        return result


def _name_device(stock: Stock, *args: object, **kwargs: object) -> torch.device:
    return CUDA if args and type(args[0]) is int else stock(*args, **kwargs)


def _type(stock: Stock, tensor: Tensor, *args: Any, **kwargs: object) -> object:
    """Handle `x.type(...)` as a change of dtype only."""
    # `x.type(torch.cuda.FloatTensor)` and `x.type(y.type())` name a device too.
    if not args or isinstance(args[0], torch.dtype) or not tensor.is_meta:
        return stock(tensor, *args, **kwargs)
    legacy = getattr(torch, args[0].split(".")[-1]) if isinstance(args[0], str) else args[0]
    return tensor.to(legacy.dtype)


def _new_tensor(stock: Stock, tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    if not tensor.is_meta:
        return stock(tensor, *args, **kwargs)
    return _from_python_data(torch.tensor, *args, **{"dtype": tensor.dtype} | kwargs)


def _format(stock: Stock, tensor: Tensor, spec: str) -> str:
    is_number = tensor.is_meta and tensor.dim() == 0
    return format(tensor.item(), spec) if is_number else stock(tensor, spec)


def _from_python_data(make: Stock, *args: object, **kwargs: object) -> Tensor:
    """Make a tensor on the CPU, and move it. On meta, its values would be lost at once."""
    if args and isinstance(args[0], Tensor):
        return make(*args, **{**kwargs, "device": META})
    wants_gradient = kwargs.pop("requires_grad", False)
    return make(*args, **{**kwargs, "device": "cpu"}).to(META).requires_grad_(wants_gradient)


def _caller() -> FrameType:
    """Return the frame that made the call, past those that only pass it on to this mode."""
    frame = sys._getframe(2)
    while frame.f_back and module_of(frame) in _FORWARDING_MODULES:
        frame = frame.f_back
    return frame


@cache
def _call_spells_cpu(code: CodeType, offset: int) -> bool:
    """Whether "cpu" is written among the arguments of the call at this place in the bytecode."""

    def start_in_source(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    before = [step for step in dis.get_instructions(code) if step.offset <= offset]
    for step in reversed(before):
        if step.argval == "cpu":
            return True
        # The call begins at its `.to`, or else where its source does.
        begins_call = step.argval == "to" or start_in_source(step) == start_in_source(before[-1])
        # From Python 3.13 on, the keywords' names are a constant with the position of the call.
        if step.opname.startswith("LOAD") and step.opname != "LOAD_CONST" and begins_call:
            break
    return False


def _put_real_tensors_back_later(
    patches: Patches, module: nn.Module, *_: object, **__: object
) -> None:
    """See to it that `teacher.cuda()` in a step does not leave the user's module on meta."""
    tables: Any = module._parameters, module._buffers
    for table in tables:
        real = {name: t for name, t in table.items() if t is not None and not t.is_meta}
        if real:
            patches.callback(table.update, real)
