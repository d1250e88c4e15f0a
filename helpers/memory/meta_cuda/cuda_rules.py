"""Operators for which PyTorch's rule for meta tensors differs from CUDA's kernel.

A result's layout decides whether a later `reshape` or `contiguous` copies, and so what a step
holds. And some meta rules accept inputs that CUDA refuses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from helpers.memory.meta_cuda.shapes import run_on_shapes

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _convolution_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """Return the memory format of a convolution's results."""
    # cuDNN works in channels-last if the input or the weight is (ConvUtils.h).
    suggest = torch._prims_common.suggest_memory_format
    if x.dim() in _CHANNELS_LAST and _CHANNELS_LAST[x.dim()] in (suggest(x), suggest(weight)):
        return _CHANNELS_LAST[x.dim()]
    return torch.contiguous_format


def _laid_out(tensor: Tensor | None, layout: torch.memory_format) -> Tensor | None:
    if tensor is None or tensor.is_contiguous(memory_format=layout):
        return tensor
    return torch.empty_like(tensor, memory_format=layout)


def _convolution(op: OpOverload, args: Any, kwargs: Any) -> Any:
    x, weight = args[:2]
    if x.dtype != weight.dtype:  # The meta rule lets this pass.
        raise RuntimeError(
            f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same"
        )
    return _laid_out(run_on_shapes(op, args, kwargs), _convolution_format(x, weight))


def _convolution_backward(op: OpOverload, args: Any, kwargs: Any) -> Any:
    layout = _convolution_format(*args[1:3])
    results = run_on_shapes(op, args, kwargs)
    for_input, for_weight, for_bias = (
        r if w else None for r, w in zip(results, args[10], strict=True)
    )
    return _laid_out(for_input, layout), _laid_out(for_weight, layout), for_bias


def _like_an_image(x: Tensor) -> Tensor:
    layout = torch._prims_common.suggest_memory_format(x)
    return torch.empty(x.shape, dtype=x.dtype, device="meta", memory_format=layout)


def _batch_norm(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Make BatchNorm's three results directly: the output, the mean and the inverse deviation."""
    # The meta rule computes the whole formula on shapes, which is most of a ResNet's trace.
    x = args[0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    return (
        _like_an_image(x),
        x.new_empty(x.size(1), dtype=dtype),
        x.new_empty(x.size(1), dtype=dtype),
    )


def _batch_norm_backward(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Make the gradients of BatchNorm's input, weight and bias."""
    # The input's gradient has the input's layout, whatever the output's gradient has.
    x, weight, (for_input, *for_weight_and_bias) = args[1], args[2], args[9]
    others = [weight.new_empty(weight.shape) if wanted else None for wanted in for_weight_and_bias]
    return _like_an_image(x) if for_input else None, *others


def _product(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run a matrix product, and raise if its factors have different dtypes."""
    # The meta rules accept factors of two types, which CUDA refuses.
    left, right = [arg for arg in args if isinstance(arg, Tensor)][-2:]
    if left.dtype != right.dtype:
        raise RuntimeError(
            f"mat1 and mat2 must have the same dtype, but got {left.dtype} and {right.dtype}"
        )
    return run_on_shapes(op, args, kwargs)


def _grouped_product(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run a grouped matrix product in any dtype."""
    # The meta rule takes only bf16, and CUDA falls back to one product for each group.
    halves = [
        torch.empty_strided(t.shape, t.stride(), dtype=torch.bfloat16, device="meta")
        for t in args[:2]
    ]
    return run_on_shapes(op, (*halves, *args[2:]), kwargs).to(args[0].dtype)


CUDA_RULES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "_grouped_mm": _grouped_product,
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
}
