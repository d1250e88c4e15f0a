"""Sending a cell's functions, classes and data to other processes, and results back."""

import copyreg
import importlib
import inspect
import io
import marshal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType, ModuleType

import cloudpickle
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from helpers.usercode import ownership


def _is_slice(obj: torch.Tensor) -> bool:
    """Return whether a plain tensor uses only a part of its storage."""
    if type(obj) is not torch.Tensor or obj.layout != torch.strided or obj.is_nested:
        return False
    return obj.untyped_storage().nbytes() > obj.nbytes


def _recordable_outputs() -> dict[str, object]:
    """Return transformers' table of the outputs that each model class can record."""
    # transformers fills this table as it builds a model. Without it, `hidden_states` is None.
    return getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})


class _WithGlobalState:
    """Wraps a value with the global state that it needs in another process.

    Unpickling it gives the value itself, and restores that state: the number of the next hook, and
    transformers' table of outputs.
    """

    def __init__(self, value: object, outputs: dict[str, object]) -> None:
        self.value, self.outputs = value, outputs

    def __reduce__(self) -> tuple[object, ...]:
        # In this order: `outputs` is filled while `value` is pickled.
        return _unwrap, (self.value, self.outputs, RemovableHandle.next_id)


def _unwrap(value: object, outputs: dict[str, object], next_hook_id: int) -> object:
    # A module keeps its hooks by number, so a new hook with an old number would replace one.
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook_id)
    _recordable_outputs().update(outputs)
    return value


def _library_global(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, corrected for the objects that it would refuse, bloat or copy wrongly."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.outputs: dict[str, object] = {}
        self._library_globals: dict[int, tuple[str, str]] = {}

    def _note_library_globals(self, function: FunctionType) -> None:
        """Note the globals of a library's inner function, so that they are sent by name.

        cloudpickle sends such a function, a hook for example, by value. It would send copies of the
        globals too, and the function would then no longer share them with its library.
        """
        code, known = function.__code__, function.__globals__
        if "<locals>" in function.__qualname__ and not ownership.is_users(code.co_filename):
            for name in known.keys() & code.co_names if known.get("__spec__") else ():
                if not callable(known[name]) and not isinstance(known[name], ModuleType):
                    self._library_globals[id(known[name])] = known["__name__"], name

    def reducer_override(self, obj: object) -> object:
        if place := self._library_globals.get(id(obj)):
            return _library_global, place
        if isinstance(obj, FunctionType):
            self._note_library_globals(obj)
        if isinstance(obj, nn.Module) and (key := str(type(obj))) in _recordable_outputs():
            self.outputs[key] = _recordable_outputs()[key]
        if isinstance(obj, CodeType):  # cloudpickle would erase the file name that errors quote.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, torch.Tensor) and _is_slice(obj):
            # Each slice of a data set would otherwise carry the whole of it.
            return obj.detach().clone().requires_grad_(obj.requires_grad).__reduce_ex__(self.proto)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            return importlib.import_module, (obj.__name__,)  # Such as `torch.backends.cudnn`.
        if isinstance(obj, nn.Module) and parametrize.is_parametrized(obj):
            # PyTorch refuses to pickle these, as their class is made at run time. cloudpickle can
            # send such a class, so we go around the refusal.
            return copyreg.__newobj__, (type(obj),), nn.Module.__getstate__(obj)  # type: ignore[attr-defined]
        return super().reducer_override(obj)


class _ResultPickler(_Pickler):
    """Pickles a rank's result, and moves its tensors to the CPU."""

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, DistributedDataParallel):
            raise TypeError("a DDP wrapper cannot leave its process group; return its `.module`")
        if isinstance(obj, torch.Tensor) and obj.is_cuda:
            if isinstance(obj, nn.Parameter):
                return nn.Parameter, (obj.detach().cpu(), obj.requires_grad)
            return torch.as_tensor, (obj.detach().cpu(),)
        return super().reducer_override(obj)


def _dumps(value: object, kind: type[_Pickler] = _Pickler) -> bytes:
    pickler = kind(buffer := io.BytesIO())
    pickler.dump(_WithGlobalState(value, pickler.outputs))
    return buffer.getvalue()


def pack_call(fn: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """Pickle a call, or say which part of it cannot be sent."""
    try:
        return _dumps((fn, args))
    except Exception as error:
        culprit = next((name for name, part in _parts(fn, args) if not _can_send(part)), "fn")
        raise TypeError(
            f"launch cannot send {culprit} to the ranks, because it cannot be pickled: {error}.\n"
            "Create it inside the function, or pass plain data from which to create it."
        ) from None


def _parts(fn: Callable[..., object], args: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    """Yield each argument and each variable that `fn` uses, with words that name it."""
    for position, argument in enumerate(args, 1):
        yield f"argument {position} (a {type(argument).__name__})", argument
    if isinstance(fn, FunctionType):
        used = inspect.getclosurevars(fn)
        for name, value in {**used.globals, **used.nonlocals}.items():
            yield f"`{name}`, which {fn.__name__} uses,", value


def _can_send(value: object) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True


def pack_result(value: object) -> bytes:
    """Pickle what a rank returned, with its tensors on the CPU."""
    try:
        return _dumps(value, _ResultPickler)
    except Exception as error:
        raise TypeError(
            f"its result (a {type(value).__name__}) cannot be pickled: {error}. "
            "Return numbers, tensors or a state_dict."
        ) from None


def send_cell_classes_by_value() -> None:
    """Let DataLoader workers exchange classes from cells, which no process can import."""

    def reducer_override(_pickler: ForkingPickler, obj: object) -> object:
        if isinstance(obj, type | FunctionType):
            home = None if obj.__module__ == "__main__" else sys.modules.get(obj.__module__)
            if getattr(home, obj.__qualname__, None) is not obj:
                return _load_by_value, (_dumps(obj),)
        return NotImplemented

    ForkingPickler.reducer_override = reducer_override  # type: ignore[assignment, method-assign]


def _load_by_value(data: bytes) -> object:
    send_cell_classes_by_value()  # A spawned DataLoader worker has to send its samples back.
    return cloudpickle.loads(data)
