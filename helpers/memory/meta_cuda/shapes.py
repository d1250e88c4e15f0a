"""Meta tensors, which have shapes but no data: copying a model to them, and running operators."""

import copy
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

T = TypeVar("T")
_MOST_REMEMBERED = 50_000
_remembered: dict[tuple[Any, ...], Any] = {}


class PredictionError(RuntimeError):
    """The step's memory cannot be told, or CUDA would refuse the step. It names the line."""


class _CopyWith(TorchFunctionMode):
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self.convert(args[0])
        return func(*args, **(kwargs or {}))


def map_tensors(convert: Callable[[Tensor], Tensor], value: T) -> T:
    """Copy any object, a batch or a model, with each tensor in it replaced by `convert(tensor)`."""
    memo: dict[int, Any] = {}
    if isinstance(value, nn.Module):  # Parameters copy themselves without asking the mode.
        for p in value.parameters():
            memo[id(p)] = nn.Parameter(convert(p.detach()), p.requires_grad)
    with _CopyWith(convert):
        return copy.deepcopy(value, memo)


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors anywhere in a batch or an output."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def without_data(tensor: Tensor) -> Tensor:
    wants_gradient = tensor.requires_grad and tensor.is_leaf
    options: dict[str, Any] = {"device": "meta", "requires_grad": wants_gradient}
    if tensor.layout == torch.strided and tensor.is_contiguous() and tensor.dim() < 4:
        return torch.empty(tensor.shape, dtype=tensor.dtype, **options)  # Several times faster.
    return torch.empty_like(tensor, **options)


def tensor_arguments(values: Iterable[Any]) -> list[Tensor]:
    """List the tensors among an operator's arguments or results, faster than `tree_leaves`."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += tensor_arguments(value)
    return found


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not value.is_meta:
            raise LookupError
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


@cache
def _has_aliases(op: OpOverload) -> bool:
    return op._schema.is_mutable or any(result.alias_info for result in op._schema.returns)


@cache
def _is_pointwise_in_place(op: OpOverload) -> bool:
    return (
        torch.Tag.pointwise in op.tags
        and op.overloadpacket.__name__.endswith("_")
        and _has_aliases(op)
    )


def run_on_shapes(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run an operator on meta tensors, and remember the layouts of its results.

    Many shape rules are slow Python, and a model repeats the same shapes.
    """
    in_place = _is_pointwise_in_place(op)
    if not in_place and _has_aliases(op):
        return op(*args, **kwargs)
    try:
        key = op, _signature(args), _signature(list(kwargs.items())), torch.get_default_dtype()
        known = _remembered.get(key)
    except (LookupError, TypeError):
        return op(*args, **kwargs)
    if in_place:  # Only its checks matter, and these inputs may have passed them before.
        if not known:
            op(*args, **kwargs)
            _remembered[key] = True
        return args[0]
    if known:
        single, layouts = known
        made = [x and torch.empty_strided(x[0], x[1], dtype=x[2], device="meta") for x in layouts]
        return made[0] if single else tuple(made)

    result = op(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    taken = [t.untyped_storage() for t in tensor_arguments((*args, *kwargs.values()))]
    if all(x is None or _is_fresh(x, taken) for x in outputs):
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        layouts = [None if x is None else _signature(x) for x in outputs]
        _remembered[key] = outputs is not result, layouts
    return result


def _is_fresh(output: Any, taken: list[torch.UntypedStorage]) -> bool:
    if not (isinstance(output, Tensor) and output.is_meta and output.layout == torch.strided):
        return False
    storage = output.untyped_storage()
    fresh = storage.nbytes() == output.nbytes and all(storage is not other for other in taken)
    taken.append(storage)
    return fresh
