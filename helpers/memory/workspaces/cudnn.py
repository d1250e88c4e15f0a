"""Convolutions: the copies that PyTorch makes for cuDNN, and an estimate of cuDNN's workspace.

The copies and their order follow Convolution.cpp and ConvShared.cpp. cuDNN's source is closed, so
`workspace` reasons from what its algorithms need, with `cudnn.benchmark` off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from helpers.memory.events import CONVOLUTION_WORKSPACE
from helpers.memory.gpus import GPU
from helpers.memory.workspaces.native import staging_bytes
from helpers.memory.workspaces.timeline import Layout, Timeline


@dataclass(frozen=True)
class _Convolution:
    """A convolution's three tensors, and then its options in the operator's order."""

    x: Layout
    weight: Layout
    y: Layout
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @property
    def channels_last(self) -> bool:
        return self.x.suggests_channels_last or self.weight.suggests_channels_last

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.x.shape[1]

    @property
    def is_matrix_product(self) -> bool:
        pointwise = math.prod(self.weight.shape[2:]) == math.prod(self.stride) == 1
        return pointwise and self.groups == 1 and not any(self.padding)

    @property
    def suits_winograd(self) -> bool:
        is_plain = self.groups == math.prod(self.stride) == math.prod(self.dilation) == 1
        return is_plain and self.weight.shape[2:] == (3, 3) and self.x.dtype.itemsize == 4


def forward(timeline: Timeline, x: Layout, weight: Layout, _bias: object, *options: Any) -> None:
    conv = _Convolution(x, weight, timeline.call.result, *options)
    _copy_to_layout(timeline, conv, x, weight)
    timeline.result()
    timeline.scratch(workspace(conv, "output", timeline.gpu), CONVOLUTION_WORKSPACE)


def backward(
    timeline: Timeline, y: Layout, x: Layout, weight: Layout, _bias: object, *options: Any
) -> None:
    conv = _Convolution(x, weight, y, *options[:-1])
    for_input, for_weight, for_bias = options[-1]
    _copy_to_layout(timeline, conv, x, weight, y)
    for is_wanted, result in ((for_input, "input gradient"), (for_weight, "weight gradient")):
        if is_wanted:
            timeline.result()
            timeline.scratch(workspace(conv, result, timeline.gpu), CONVOLUTION_WORKSPACE)
    if for_bias:
        timeline.result()
        timeline.scratch(staging_bytes(y, (0, *range(2, len(y.shape))), timeline.gpu))


def _copy_to_layout(timeline: Timeline, conv: _Convolution, *tensors: Layout) -> None:
    for tensor in tensors:
        if not (tensor.is_channels_last if conv.channels_last else tensor.is_contiguous):
            timeline.hold(tensor.nbytes)


def workspace(conv: _Convolution, result: str, gpu: GPU) -> int:
    """Estimate the bytes that cuDNN asks for, to compute one of a convolution's three results.

    Tensor cores read channels-last data, so cuDNN transposes the two tensors that it reads and the
    one that it writes (NVIDIA's "Convolutional Layers User's Guide"). The exceptions come first.
    """
    if conv.channels_last or conv.is_depthwise:  # PyTorch has its own depthwise kernel.
        return 0
    if conv.is_matrix_product:
        # That works in any layout. Only a weight gradient with odd channels needs padded copies.
        is_aligned = all(_padded_bytes(t) == t.nbytes for t in (conv.x, conv.y))
        if is_aligned or result != "weight gradient":
            return 0
    if result != "weight gradient" and conv.suits_winograd and not _has_fast_tf32(gpu):
        return conv.weight.nbytes * 16 // 9  # Each 3×3 filter is transformed into a 4×4 one.
    return sum(map(_padded_bytes, (conv.x, conv.weight, conv.y)))


def _has_fast_tf32(gpu: GPU) -> bool:
    """A T4 has no TF32, and a GeForce runs it no faster than fp32. Winograd saves them more."""
    return gpu.capability in ((8, 0), (9, 0)) or gpu.capability[0] == 10


def _padded_bytes(tensor: Layout) -> int:
    """Tensor cores read 16 bytes of channels at a time. An image's three are padded to four."""
    unit, channels = 16 // tensor.dtype.itemsize, tensor.shape[1]
    padded = 4 if channels <= 4 else channels + -channels % unit
    return tensor.nbytes // channels * padded


RULES: dict[str, Callable[..., None]] = {"convolution": forward, "convolution_backward": backward}
