"""RNN layers and cells on meta tensors, holding what their fused CUDA kernels hold.

A cell's buffer follows PyTorch's RNN.cu. A layer runs in cuDNN, which keeps a reserve for backward
and does not publish its size. The estimate is a few values for each token, layer and direction (the
gates and the state), and the outputs between layers. That gives the ratio of the sizes that cuDNN
reported for a four-layer LSTM and GRU, 23 to 27, in https://github.com/pytorch/pytorch/issues/2895.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.memory.meta_cuda.casts import no_casts
from helpers.memory.meta_cuda.notes import Notes

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_RESERVED = {"lstm": 5, "gru": 6, "rnn_tanh": 1, "rnn_relu": 1}  # Times the hidden size.
_ESTIMATE = "Estimate: cuDNN does not publish how much an RNN layer keeps for backward"


def padded_layer(notes: Notes, kind: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    settings, batch_first = args[:-1], args[-1]
    if not batch_first:
        return _layer(notes, kind, x, *settings)
    output, *states = _layer(notes, kind, x.transpose(0, 1), *settings)  # cuDNN puts time first.
    return output.transpose(0, 1), *states


def packed_layer(
    notes: Notes, kind: str, x: Tensor, _batch_sizes: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    return _layer(notes, kind, x, *settings)


def _layer(
    notes: Notes,
    kind: str,
    x: Tensor,
    state: Tensor | list[Tensor],
    weights: list[Tensor],
    _has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    if not train and torch.is_grad_enabled() and any(w.requires_grad for w in weights):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    notes.add(_ESTIMATE)
    states = [state] if isinstance(state, Tensor) else state  # An LSTM has two.
    directions, hidden = 1 + bidirectional, states[-1].size(-1)
    tokens = x.numel() // x.size(-1)
    for_each_layer = tokens * directions * hidden
    reserve = for_each_layer * (layers * _RESERVED[kind] + layers - 1)
    if dropout:
        reserve += for_each_layer * (layers - 1)
    shapes = [(*x.shape[:-1], directions * states[0].size(-1)), *(s.shape for s in states)]
    scratch = for_each_layer * GATES[kind]  # One layer's gates, or their gradients.
    with no_casts():
        inputs = [x, *states, *weights]
        if torch.is_autocast_enabled("cuda"):
            inputs = [tensor.to(torch.get_autocast_dtype("cuda")) for tensor in inputs]
        return _Layer.apply(shapes, reserve if train else 0, scratch, *inputs)


class _Layer(torch.autograd.Function):
    """A kernel with the given results, which keeps its inputs, its first result and a reserve."""

    @staticmethod
    def forward(
        ctx: Any, shapes: list[Sequence[int]], reserve: int, scratch: int, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results = tuple(inputs[0].new_empty(shape) for shape in shapes)
        ctx.save_for_backward(*inputs, results[0], inputs[0].new_empty(reserve))
        ctx.scratch = scratch
        inputs[0].new_empty(scratch)  # It is counted, and released at once.
        return results

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, _ = ctx.saved_tensors
        wanted = zip(inputs, ctx.needs_input_grad[3:], strict=True)
        gradients = [torch.empty_like(x) if is_wanted else None for x, is_wanted in wanted]
        output.new_empty(ctx.scratch)
        return None, None, None, *gradients


def lstm_cell(
    x: Tensor, states: list[Tensor], w_ih: Tensor, w_hh: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor]:
    gates = F.linear(x, w_ih), F.linear(states[0], w_hh)
    return _Cell.apply(2, 4, *gates, states[1], *biases)


def gru_cell(
    x: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor | None
) -> Tensor:
    gates = F.linear(x, w_ih), F.linear(state, w_hh)
    return _Cell.apply(1, 5, *gates, state, *biases)[0]


class _Cell(torch.autograd.Function):
    """A kernel that makes some new `states`, and keeps a `buffer` of that many times their size."""

    @staticmethod
    def forward(ctx: Any, states: int, buffer: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = inputs[2]
        results = tuple(torch.empty_like(state) for _ in range(states))
        # derivatives.yaml saves both gates' products, though backward reads only the buffer.
        ctx.save_for_backward(*inputs, state.new_empty(state.numel() * buffer))
        return results

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[:-1]
        return None, None, *(None if x is None else torch.empty_like(x) for x in inputs)
