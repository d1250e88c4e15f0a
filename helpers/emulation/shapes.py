"""Running a model on meta tensors, which have shapes but no data."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")
_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # type: ignore[attr-defined]
_MOST_REMEMBERED = 50_000
_remembered: dict[tuple[Any, ...], Any] = {}


class PredictionError(RuntimeError):
    """The step's memory cannot be told from shapes alone. The message names the layer."""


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
    return torch.empty_like(tensor, device="meta", requires_grad=wants_gradient)


class ShapeRunner:
    """Runs one operator on meta tensors, or says why shapes are not enough.

    A tensor with data that meets them, such as a loss's class weights, is taken to be on the
    device, and is reported to `on_upload`.
    """

    def __init__(self, on_upload: Callable[[Tensor], None]) -> None:
        self.guess_scalars = (
            False  # An optimizer reads values, but its shapes never depend on them.
        )
        self._on_upload = on_upload
        self._uploads: dict[Tensor, Tensor] = {}

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(t.requires_grad and not t.is_meta for t in tensors):
            raise PredictionError(
                f"`{name}` uses a trainable tensor from outside the model. Make it a parameter, "
                "and have the loss use the model that it is given"
            )
        if not any(t.is_meta for t in tensors):
            return op(*args, **kwargs)
        if op.namespace == "c10d":  # A collective writes into tensors that exist already.
            args = tree_map_only(Tensor, partial(torch.zeros_like, device="cpu"), args)
            return op(*args, **kwargs)
        if name.startswith("_sparse") or any(t.is_sparse for t in tensors):
            raise PredictionError(f"`{name}` makes a sparse tensor, whose size depends on the data")
        if self.guess_scalars and name == "_local_scalar_dense":
            return 1.0
        if name.startswith(("_fused_", "_foreach_")) and name.endswith("_"):
            return None  # In place, so there is nothing to count.
        if any(not t.is_meta and t.dim() for t in tensors):
            args, kwargs = tree_map_only(Tensor, self._upload, (args, kwargs))
        try:
            return _run_remembering(op, args, kwargs)
        except (RuntimeError, TypeError) as error:
            if _NEEDS_DATA & set(op.tags) or "meta tensor" in str(error):
                what = "`.item()` or an `if` on a tensor" if "scalar" in name else f"`{name}`"
                raise PredictionError(f"{what} needs the data, not only its shape") from None
            if isinstance(error, NotImplementedError):
                raise PredictionError(f"`{name}` has no rule for shapes alone") from None
            raise

    def _upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta or not tensor.dim() or tensor.dtype == torch.bool:
            return tensor  # A mask with data can still select from a meta tensor.
        if tensor not in self._uploads:
            self._uploads[tensor] = without_data(tensor)
            self._on_upload(self._uploads[tensor])
        return self._uploads[tensor]


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not value.is_meta:
            raise LookupError
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _run_remembering(op: Any, args: Any, kwargs: Any) -> Any:
    """Many shape rules are slow Python, and a model repeats the same shapes."""
    schema = op._schema
    if schema.is_mutable or any(result.alias_info for result in schema.returns):
        return op(*args, **kwargs)
    try:
        key = op, _signature(args), _signature(list(kwargs.items())), torch.get_default_dtype()
        known = _remembered.get(key)
    except (LookupError, TypeError):
        return op(*args, **kwargs)
    if known:
        single, layouts = known
        made = [x and torch.empty_strided(x[0], x[1], dtype=x[2], device="meta") for x in layouts]
        return made[0] if single else tuple(made)

    result = op(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    taken = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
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
