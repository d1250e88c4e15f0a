"""The kernels that PyTorch chooses only on CUDA, where that choice changes what a step holds."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor

from helpers.emulation.shapes import PredictionError

aten = torch.ops.aten

# cuDNN and CUDA's fused cells keep a reserve whose size only they know.
RECURRENT = (
    *(
        f"{name}.{form}"
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form in ("input", "data")
    ),
    "lstm_cell",
    "gru_cell",
)
OPTIMIZER_DEVICE_LISTS = (
    "_get_foreach_kernels_supported_devices",
    "_get_fused_kernels_supported_devices",
)


@contextmanager
def cuda_kernels() -> Iterator[None]:
    """Inside this block, meta tensors take the paths that CUDA tensors would."""
    with ExitStack() as stack:
        ops = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        ops.impl("dropout", _dropout, "AutogradMeta")
        ops.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        ops.impl("rms_norm", _rms_norm, "AutogradMeta")
        for name in RECURRENT:
            ops.impl(name, partial(_refuse_recurrent, name), "AutogradMeta")
        optimizers = import_module("torch.optim.optimizer")
        for name in OPTIMIZER_DEVICE_LISTS:
            stack.enter_context(patch.object(optimizers, name, lambda: ["meta"]))
        stack.enter_context(patch.object(Tensor, "is_cuda", property(_is_cuda)))
        yield


def _is_cuda(tensor: Tensor) -> bool:
    """A model that asks takes its GPU branch. PyTorch's own code must still hear the truth."""
    asker = sys._getframe(1).f_globals.get("__name__", "")
    return tensor.device.type == "cuda" or (tensor.is_meta and asker.split(".")[0] != "torch")


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """CUDA keeps a one-byte mask where other devices keep a full tensor of noise."""
    return aten.native_dropout(x, p, train)[0] if train and p > 0 else x


def _attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's fused kernels never hold the matrix of scores; other inputs take the math path."""
    options = dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False), **kwargs)
    if options.get("enable_gqa") and q.size(-3) != k.size(-3):
        raise PredictionError(
            "grouped-query attention uses a kernel that depends on the card. Repeat the keys and "
            "values for each head to predict an upper bound"
        )
    fusable = (
        q.dim() == 4
        and q.dtype != torch.float64
        and q.shape[:2] == k.shape[:2]
        and q.size(-1) * q.itemsize % 16 == 0
    )
    if not (fusable and torch.backends.cuda.mem_efficient_sdp_enabled()):
        return aten.scaled_dot_product_attention.default.decompose(q, k, v, **options)
    if (mask := options.get("attn_mask")) is not None:
        mask = mask.to(q.dtype).expand(*q.shape[:3], k.size(2))
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True)[0]


class _FusedRMSNorm(torch.autograd.Function):
    """Only the shapes: CUDA's kernel keeps its input and one fp32 number for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, dims: int) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-dims], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), None if weight is None else torch.empty_like(weight), None


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:  # CUDA does not fuse this either.
        return aten.rms_norm.default.decompose(x, shape, weight, eps)
    return _FusedRMSNorm.apply(x, weight, len(shape))


def _refuse_recurrent(name: str, *_: Any, **__: Any) -> NoReturn:
    raise PredictionError(
        f"`{name.partition('.')[0]}` runs in a fused GPU kernel (cuDNN's, for RNN layers) that "
        "keeps a reserve of unknown size. Measure it on a GPU"
    )
