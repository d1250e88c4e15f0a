"""Running an operator on shapes alone, with the results that its CUDA kernel would give.

PyTorch has a rule for meta tensors for nearly every operator. A few differ from CUDA's kernels, and
are corrected here. A result's layout decides whether a later `reshape` or `contiguous` copies, and
so what a step holds. And some meta rules accept inputs that CUDA refuses.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from helpers.memory.tracking import Operation
from helpers.memory.workspaces.timeline import Layout

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MOST_REMEMBERED = 50_000
_remembered: dict[object, list[Layout | None]] = {}  # The results of each call that was seen.


def run_on_shapes(call: Operation) -> object:
    return _CORRECTED.get(call.name, _run_meta_rule)(call)


def _run_meta_rule(call: Operation) -> Any:
    """Run PyTorch's own rule, or make its results again if it has seen these shapes before.

    Many of the rules are slow Python, and a model repeats the same shapes in each layer and step.
    """
    in_place = _is_pointwise_in_place(call.op)
    if not in_place and _has_aliases(call.op):
        return call.run()
    try:
        arguments = _signature(call.args), _signature(list(call.kwargs.items()))
        key = call.op, arguments, torch.get_default_dtype()
        known = _remembered.get(key)
    except (LookupError, TypeError):  # A tensor has data, or an argument cannot be hashed.
        return call.run()
    if in_place:  # Only its checks matter, and these inputs may have passed them before.
        if known is None:
            call.run()
            _remembered[key] = []
        return call.args[0]
    if known is not None:
        made = tuple(layout and layout.make() for layout in known)
        return made[0] if len(made) == 1 else made

    result = call.run()
    outputs = result if isinstance(result, tuple) else (result,)
    taken = [tensor.untyped_storage() for tensor in call.tensors]
    if all(output is None or _has_its_own_storage(output, taken) for output in outputs):
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = [None if output is None else Layout.of(output) for output in outputs]
    return result


def _signature(value: object) -> object:
    """Reduce an argument to what a meta rule can see of it."""
    if isinstance(value, Tensor):
        if not value.is_meta:
            raise LookupError
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value  # 1, 1.0 and True are equal, and give results of different types.


@cache
def _has_aliases(op: OpOverload) -> bool:
    return op._schema.is_mutable or any(result.alias_info for result in op._schema.returns)


@cache
def _is_pointwise_in_place(op: OpOverload) -> bool:
    is_in_place = op.overloadpacket.__name__.endswith("_") and _has_aliases(op)
    return is_in_place and torch.Tag.pointwise in op.tags


def _has_its_own_storage(output: object, taken: list[UntypedStorage]) -> bool:
    """Return whether `output` fills a storage that is none of `taken`, and add that to `taken`."""
    if not (isinstance(output, Tensor) and output.is_meta and output.layout == torch.strided):
        return False
    storage = output.untyped_storage()
    is_own = storage.nbytes() == output.nbytes and all(storage is not other for other in taken)
    taken.append(storage)
    return is_own


def _convolution_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """Return the memory format of a convolution's results."""
    # cuDNN works in channels-last if the input or the weight is (ConvUtils.h).
    if _CHANNELS_LAST.get(x.dim()) in (suggest_memory_format(x), suggest_memory_format(weight)):
        return _CHANNELS_LAST[x.dim()]
    return torch.contiguous_format


def _laid_out(tensor: Tensor | None, layout: torch.memory_format) -> Tensor | None:
    if tensor is None or tensor.is_contiguous(memory_format=layout):
        return tensor
    return torch.empty_like(tensor, memory_format=layout)


def _convolution(call: Operation) -> Tensor | None:
    x, weight = call.args[:2]
    if x.dtype != weight.dtype:  # The meta rule lets this pass.
        raise RuntimeError(
            f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same"
        )
    return _laid_out(_run_meta_rule(call), _convolution_format(x, weight))


def _convolution_backward(call: Operation) -> tuple[Tensor | None, ...]:
    layout, wanted = _convolution_format(*call.args[1:3]), call.args[10]
    for_input, for_weight, for_bias = (
        gradient if is_wanted else None
        for gradient, is_wanted in zip(_run_meta_rule(call), wanted, strict=True)
    )
    return _laid_out(for_input, layout), _laid_out(for_weight, layout), for_bias


def _like_an_image(x: Tensor) -> Tensor:
    layout = suggest_memory_format(x)
    return torch.empty(x.shape, dtype=x.dtype, device="meta", memory_format=layout)


def _batch_norm(call: Operation) -> tuple[Tensor, ...]:
    """Make BatchNorm's three results directly: the output, the mean and the inverse deviation."""
    # The meta rule computes the whole formula on shapes, which is most of a ResNet's trace.
    x = call.args[0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, inverse_deviation = (x.new_empty(x.size(1), dtype=dtype) for _ in range(2))
    return _like_an_image(x), mean, inverse_deviation


def _batch_norm_backward(call: Operation) -> tuple[Tensor | None, ...]:
    """Make the gradients of BatchNorm's input, weight and bias."""
    # The input's gradient has the input's layout, whatever the output's gradient has.
    x, weight, (for_input, *for_weight_and_bias) = call.args[1], call.args[2], call.args[9]
    others = [weight.new_empty(weight.shape) if wanted else None for wanted in for_weight_and_bias]
    return _like_an_image(x) if for_input else None, *others


def _product(call: Operation) -> Tensor:
    """Run a matrix product. The meta rules accept factors of two types, which CUDA refuses."""
    left, right = [arg for arg in call.args if isinstance(arg, Tensor)][-2:]
    if left.dtype != right.dtype:
        raise RuntimeError(
            f"mat1 and mat2 must have the same dtype, but got {left.dtype} and {right.dtype}"
        )
    if isinstance(out_dtype := call.args[-1], torch.dtype):  # PyTorch 2.11's rule misreads this.
        return call.kwargs.get("out", torch.matmul(left, right).to(out_dtype))
    return _run_meta_rule(call)


def _grouped_product(call: Operation) -> Tensor:
    """Run a grouped matrix product in any dtype."""
    # The meta rule takes only bf16, and CUDA falls back to one product for each group.
    factors = [Layout.of(factor)._replace(dtype=torch.bfloat16).make() for factor in call.args[:2]]
    result = _run_meta_rule(Operation(call.op, (*factors, *call.args[2:]), call.kwargs))
    return result.to(call.args[0].dtype)


_CORRECTED: dict[str, Callable[[Operation], object]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "_grouped_mm": _grouped_product,
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
}
