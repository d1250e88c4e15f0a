"""Letting code that was written for a GPU run on meta tensors, unchanged.

The user's code and its libraries hear that their tensors are on "cuda:0", and whatever they send
there goes to the meta device. PyTorch's own code hears the truth, or it would look for a driver.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from helpers.emulation.cuda_answers import GPU, pretend_answers
from helpers.emulation.cuda_tensors import _Generator, keep_active
from helpers.memory.meta_cuda.operators import Runner
from helpers.usercode.ownership import is_internal, is_library, module_of
from helpers.usercode.patching import Patches

META, CUDA = torch.device("meta"), torch.device("cuda", 0)
_TRUE_DEVICE: Any = torch._C.TensorBase.device  # type: ignore[attr-defined]
_TRUE_ANSWERS = {
    (owner, name): getattr(owner, name)
    for owner in (torch.cuda, torch.accelerator)
    for name in ("is_available", "device_count", "current_accelerator")
    if hasattr(owner, name)
}
# transformers chooses a kernel for a mixture of experts by the bandwidth: kHz, and bits.
_A100_MEMORY = {"memory_clock_rate": 1_215_000, "memory_bus_width": 5120}
_FORWARDING_MODULES = ("torch.overrides", "torch._tensor", "torch.utils._device")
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

    Attributes:
        read_sizes: Whether code outside PyTorch looked at the size of a tensor.
    """

    def __init__(self, runner: Runner, is_on_host: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.read_sizes = False
        self._runner, self._is_on_host = runner, is_on_host
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.cuda: self._cuda,
            Tensor.cpu: self._cpu,
            Tensor.to: self._to,
            torch._C._nn._parse_to: self._parse_to,
            Tensor.type: self._type,
            torch.device: self._name_device,
            Tensor.new_tensor: self._new_tensor,
            Tensor.pin_memory: lambda _, __, tensor, *a, **k: tensor,
            Tensor.record_stream: lambda *_: None,
            **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.tolist), self._on_a_host_copy),
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index),
            **dict.fromkeys(_HEALTH_CHECKS, self._health_check),
            Tensor.__format__: self._format,
        }

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SIZE_READS:
            self.read_sizes = self.read_sizes or not _is_pytorchs_or_ours(_caller())
            return func(*args, **kwargs)
        if func in self._handlers:
            return self._handlers[func](func, _caller(), *args, **kwargs)
        if func in _FROM_PYTHON_DATA and args and isinstance(args[0], list | tuple):
            # PyTorch would ask the tensors in a list for their values behind the modes' backs.
            args = tree_map_only(Tensor, lambda t: t.detach().cpu(), args[0]), *args[1:]
        if kwargs.get("device") is not None and self._means_gpu(kwargs["device"], _caller()):
            if func in _FROM_PYTHON_DATA:
                return _from_python_data(func, *args, **kwargs)
            kwargs = {**kwargs, "device": META}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def _means_gpu(self, device: Any, caller: FrameType) -> bool:
        """Return whether a device argument stands for the GPU."""
        # On a laptop, the user's `device` variable holds "cpu", and stands for the GPU.
        if not str(device).startswith("cpu"):
            return True
        code = caller.f_code
        if is_internal(caller) or "cpu" not in code.co_consts:
            return not is_internal(caller)
        if is_library(code.co_filename) or _call_spells_cpu(code, caller.f_lasti):
            return False
        self._runner.note("device", 'Assumed: a variable that holds "cpu" stands for the GPU')
        return True

    def _cuda(self, _: Any, __: FrameType, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layout = kwargs.get("memory_format", torch.preserve_format)
        return tensor.to(META, copy=self._is_on_host(tensor), memory_format=layout)

    def _cpu(self, func: Any, _: FrameType, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if tensor.is_meta and tensor.requires_grad and torch.is_grad_enabled():
            sentence = "Assumed: a tensor that needs a gradient stays on the GPU"
            self._runner.note("cpu", sentence)
            return tensor
        return func(tensor, *args, **kwargs)

    def _to(self, func: Any, caller: FrameType, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        named = args[0] if args else kwargs.get("device")
        if not isinstance(named, str | int | torch.device):
            return func(tensor, *args, **kwargs)
        kwargs.pop("device", None)
        if not self._means_gpu(named, caller):
            tensor = self._cpu(Tensor.cpu, caller, tensor)
            return func(tensor, _TRUE_DEVICE.__get__(tensor), *args[1:], **kwargs)
        if self._is_on_host(tensor) and len(args) < 4:
            kwargs["copy"] = True
        return func(tensor, META, *args[1:], **kwargs)

    def _parse_to(self, func: Any, _: FrameType, *args: Any, **kwargs: Any) -> Any:
        """Make `module.to(device)` choose the meta device. It parses its arguments with this."""
        args = tuple(META if type(arg) is int else arg for arg in args)
        device, *rest = func(*args, **kwargs)
        return None if device is None else META, *rest

    def _name_device(self, func: Any, _: FrameType, *args: Any, **kwargs: Any) -> torch.device:
        return CUDA if args and type(args[0]) is int else func(*args, **kwargs)

    def _type(self, func: Any, _: FrameType, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Handle `x.type(...)` as a change of dtype only."""
        # `x.type(torch.cuda.FloatTensor)` and `x.type(y.type())` name a device too.
        if not args or isinstance(args[0], torch.dtype) or not tensor.is_meta:
            return func(tensor, *args, **kwargs)
        legacy = getattr(torch, args[0].split(".")[-1]) if isinstance(args[0], str) else args[0]
        return tensor.to(legacy.dtype)

    def _new_tensor(
        self, func: Any, _: FrameType, tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not tensor.is_meta:
            return func(tensor, *args, **kwargs)
        return _from_python_data(torch.tensor, *args, **{"dtype": tensor.dtype} | kwargs)

    def _on_a_host_copy(self, func: Any, _: FrameType, tensor: Tensor, *a: Any, **k: Any) -> Any:
        return func(tensor.detach().cpu() if tensor.is_meta else tensor, *a, **k)

    def _format(self, func: Any, _: FrameType, tensor: Tensor, spec: str) -> str:
        is_number = tensor.is_meta and tensor.dim() == 0
        return format(tensor.item(), spec) if is_number else func(tensor, spec)

    def _index(self, func: Any, _: FrameType, tensor: Tensor, index: Any, *value: Any) -> Any:
        """Index a tensor, and keep any list of positions on the CPU."""
        # PyTorch would turn a list of positions into a meta tensor, and lose its values.

        def convert(part: Any) -> Any:
            is_positions = type(part) is list and part and type(part[0]) in (int, bool)
            return torch.tensor(part, device="cpu") if is_positions else part

        if tensor.is_meta:
            index = tuple(map(convert, index)) if type(index) is tuple else convert(index)
        return func(tensor, index, *value)

    def _health_check(self, func: Any, _: FrameType, *args: Any, **kwargs: Any) -> Tensor:
        result = func(*args, **kwargs)
        # Known values keep their true answer, since a mask may hold infinities on purpose.
        if result.is_meta and self._runner.values.uncertainty(result):
            self._runner.values.assume(result, _HEALTH_CHECKS[func])
        return result


def _caller() -> FrameType:
    """The frame that made the call, past those that only pass it on to a mode."""
    frame = sys._getframe(2)
    while frame.f_back and module_of(frame) in _FORWARDING_MODULES:
        frame = frame.f_back
    return frame


def _is_pytorchs_or_ours(frame: FrameType) -> bool:
    return module_of(frame).startswith(
        ("torch.", "helpers.emulation.", "helpers.usercode.", "helpers.memory.")
    )


@cache
def _call_spells_cpu(code: CodeType, offset: int) -> bool:
    """Whether "cpu" is written among the arguments of the call at this place in the bytecode."""
    before = [step for step in dis.get_instructions(code) if step.offset <= offset]
    call: Any = before[-1].positions
    for step in reversed(before):
        place: Any = step.positions
        if step.argval == "cpu":
            return True
        # The call begins at its `.to`, or else where its source does.
        starts = (place.lineno, place.col_offset) == (call.lineno, call.col_offset)
        if step.opname.startswith("LOAD") and (step.argval == "to" or starts):
            break
    return False


def _from_python_data(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([...], device="meta")` would drop the values before any mode sees them."""
    if args and isinstance(args[0], Tensor):
        return func(*args, **{**kwargs, "device": META})
    wants_gradient = kwargs.pop("requires_grad", False)
    return func(*args, **{**kwargs, "device": "cpu"}).to(META).requires_grad_(wants_gradient)


@contextmanager
def meta_as_cuda(mode: MetaAsCuda, capability: tuple[int, int]) -> Iterator[None]:
    """Enter `mode`, and make `torch.cuda` describe one GPU of this capability."""
    with Patches() as patches:
        describe_gpus(1, capability, patches)
        for (owner, name), truth in _TRUE_ANSWERS.items():
            patches.set(owner, name, partial(_truth_for_libraries, truth, getattr(owner, name)))
        patches.set(torch, "Generator", _Generator)
        patches.set(Tensor, "device", property(_device))
        patches.set(Tensor, "is_cuda", property(_is_cuda))
        patches.wrap(nn.Module, "_apply", partial(_apply_until_trace_ends, patches))
        # A scaler adds only a few scalars, and checks that its tensors are really on a GPU.
        patches.add(torch.amp.GradScaler, "_enabled", property(lambda _: False, _stay_disabled))
        patches.set(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        keep_active(mode, patches)
        yield


def describe_gpus(
    devices: int,
    capability: tuple[int, int],
    patches: Patches,
    name: str = GPU.name,
    memory: int = GPU.total_memory,
) -> None:
    """Make `torch.cuda` describe these GPUs. Scripts choose their types by what it says."""
    pretend_answers(devices, patches)
    properties = SimpleNamespace(
        **vars(GPU) | _A100_MEMORY | {"name": name, "total_memory": memory}
    )
    patches.wrap(torch.cuda, "get_device_name", lambda *_, **__: name)
    properties.major, properties.minor = capability
    patches.wrap(torch.cuda, "get_device_capability", lambda *_, **__: capability)
    patches.wrap(torch.cuda, "get_device_properties", lambda *_, **__: properties)


def _truth_for_libraries(truth: Any, pretended: Any, *args: Any, **kwargs: Any) -> Any:
    """Answer a question about GPUs: truly to a library, and as pretended to the user's code."""
    # transformers caches whether there is a GPU, and would believe in ours after the trace.
    caller = sys._getframe(1)
    if module_of(caller).startswith("torch."):  # It never has a GPU here, even if there is one.
        return None if truth is _TRUE_ANSWERS[torch.accelerator, "current_accelerator"] else False
    return (truth if is_library(caller.f_code.co_filename) else pretended)(*args, **kwargs)


def _device(tensor: Tensor, caller: FrameType | None = None) -> torch.device:
    device, caller = _TRUE_DEVICE.__get__(tensor), caller or sys._getframe(1)
    # `custom_fwd` casts only the tensors that are on its device.
    hears_cuda = not is_internal(caller) or module_of(caller) == "torch.amp.autocast_mode"
    # Inside an operator, as in a custom one's shape rule, no mode would turn "cuda" back.
    if device.type == "meta" and hears_cuda and torch._C._is_torch_function_mode_enabled():
        return CUDA
    return device


def _is_cuda(tensor: Tensor) -> bool:
    kind = _TRUE_DEVICE.__get__(tensor).type
    return kind == "cuda" or (kind == "meta" and not is_internal(sys._getframe(1)))


def _stay_disabled(scaler: Any, _: bool) -> None:
    vars(scaler)["_enabled"] = False


def _apply_until_trace_ends(
    patches: Patches, stock: Callable[..., Any], module: nn.Module, *a: Any, **k: Any
) -> Any:
    """Convert a module's tensors, and put the real ones back when the trace ends."""
    # `teacher.cuda()` in a step must not leave the user's module without its weights.
    tables: Any = module._parameters, module._buffers
    for table in tables:
        real = {name: t for name, t in table.items() if t is not None and not t.is_meta}
        if real:
            patches.callback(table.update, real)
    return stock(module, *a, **k)
