"""All kernels but convolutions. Each rule names the file in aten/src/ATen that it follows."""

import math
import os
from collections.abc import Callable

import torch

from helpers.memory.allocator import MiB
from helpers.memory.gpus import GPU
from helpers.memory.workspaces.timeline import Layout, Timeline

_NO_REDUCTION = 0


def product(timeline: Timeline, *args: object) -> None:
    """Blas.cpp copies a factor that cuBLAS cannot read. CublasHandlePool.cpp adds a workspace."""
    timeline.results()
    for factor in [arg for arg in args if isinstance(arg, Layout)][-2:]:
        if not _has_dense_rows_or_columns(factor):
            timeline.hold(factor.nbytes)
    nbytes = 32 * MiB if timeline.gpu.capability >= (9, 0) else 8 * MiB + 128 * 1024
    # From PyTorch 2.16 on, each product allocates its workspace and frees it (pytorch#194311).
    if torch.__version__ >= "2.16" and os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") != "1":
        timeline.hold(nbytes, "cuBLAS's workspace")
        return
    # Each thread has its own handle and workspace, and backward runs in a thread of its own.
    timeline.keep(("cuBLAS", timeline.call.phase == "backward"), nbytes, "cuBLAS's workspace")
    if timeline.call.name == "addmm":
        timeline.keep("cuBLASLt", MiB, "cuBLASLt's workspace")


def _has_dense_rows_or_columns(matrix: Layout) -> bool:
    """Return whether cuBLAS can read this matrix as it is."""
    if len(matrix.shape) < 2:
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or (down == 1 and across >= rows)


def needs_contiguous(timeline: Timeline, *args: object) -> None:
    """These kernels begin with `.contiguous()` on each input."""
    for arg in args:
        if isinstance(arg, Layout) and not arg.is_contiguous:
            timeline.hold(arg.nbytes)


def needs_one_image_layout(timeline: Timeline, *args: object) -> None:
    """These take channels-first or channels-last, and copy a gradient to the input's layout."""
    images = [arg for arg in args[:2] if isinstance(arg, Layout) and len(arg.shape) >= 3]
    for image in images:
        channels_last = images[-1].suggests_channels_last
        if not (image.is_channels_last if channels_last else image.is_contiguous):
            timeline.hold(image.nbytes)


def softmax_backward(timeline: Timeline, gradient: Layout, *_: object) -> None:
    """SoftMax.cu multiplies the gradient by the output first."""
    timeline.results()
    timeline.hold(gradient.nbytes)


def safe_softmax(timeline: Timeline, scores: Layout, *_: object) -> None:
    """attention.cpp looks for rows that are wholly masked."""
    timeline.results()
    timeline.hold(scores.numel)


def elementwise_loss(timeline: Timeline, x: Layout, _: Layout, reduction: int, *__: object) -> None:
    """Loss.cpp reduces each element's loss into a scalar that keeps a storage of the full size."""
    if reduction != _NO_REDUCTION:
        timeline.result(x.nbytes)
        timeline.hold(x.nbytes)


def loss_with_logits(timeline: Timeline, logits: Layout, *args: object) -> None:
    """Loss.cpp holds the log-sigmoid, and each element's loss if that is not the result."""
    timeline.hold(logits.nbytes)
    if args[-1] != _NO_REDUCTION:
        timeline.hold(logits.nbytes)


def embedding_backward(
    timeline: Timeline, gradient: Layout, ids: Layout, rows: int, *_: object
) -> None:
    """Above 3,072 ids, EmbeddingBackwardKernel.cu sums each row's gradients in groups of ten."""
    needs_contiguous(timeline, gradient)
    timeline.results()
    if ids.numel > 3072:
        groups = ids.numel // 10 + min(ids.numel, rows)
        timeline.hold(groups * gradient.shape[-1] * 4)


def reduction(timeline: Timeline, x: Layout, dims: object = None, *_: object) -> None:
    timeline.results()
    if isinstance(dims, tuple):
        timeline.hold(staging_bytes(x, dims, timeline.gpu))


def staging_bytes(x: Layout, dims: tuple[int, ...], gpu: GPU) -> int:
    """A long sum is split between thread blocks, which keep their partial sums (Reduce.cuh).

    That buffer is large only if the sum runs across memory, as a `Linear` bias's gradient does.
    """
    reduced = {dim % len(x.shape) for dim in dims} if x.shape else set()
    spread = [dim for dim, size in enumerate(x.shape) if size > 1]
    if not (reduced and spread and x.numel):
        return 0
    innermost = min(spread, key=x.stride.__getitem__)
    if innermost in reduced:
        return 0
    inputs = math.prod(x.shape[dim] for dim in reduced)
    outputs = x.numel // inputs

    vector = math.gcd(x.shape[innermost], 4)  # Outputs for each thread.
    threads = 512 // vector
    across, down = (min(threads, 1 << n.bit_length() - 1) for n in (outputs // vector, inputs))
    height = min(down, threads // min(across, 32))
    width = min(across, threads // height)
    each, grid = math.ceil(inputs / height), math.ceil(outputs // vector / width)
    wanted = gpu.multiprocessors * (gpu.threads_per_multiprocessor // (width * height))
    if each < 256 or grid > wanted:
        return 0
    blocks = max(min(math.ceil(wanted / grid), math.ceil(each / 16)), math.ceil(each / 256))
    return 4 * outputs * blocks * width * vector if blocks > 1 else 0


def efficient_attention_backward(
    timeline: Timeline, gradient: Layout, q: Layout, *_: object
) -> None:
    """attention_backward.cu adds up the queries' gradient in fp32, in tiles of 64 by 64."""
    if not gradient.is_dense_in([0, 2, 1, 3]):
        timeline.hold(gradient.nbytes)
    timeline.results()
    if q.dtype.itemsize == 4:  # The fp32 kernel is given the sums of gradient times output.
        timeline.scratch(gradient.nbytes)
    timeline.hold(_fp32_tiles(q, 64, 64))


def flash_attention_backward(
    timeline: Timeline, gradient: Layout, q: Layout, k: Layout, *_: object
) -> None:
    """flash_api.cpp does too, and makes grouped keys' and values' gradients for every head."""
    if not gradient.is_dense_in([0, 2, 1, 3]):
        timeline.hold(gradient.nbytes)
    timeline.results()
    timeline.hold(_fp32_tiles(q, 128, 32))
    if k.shape[1] != q.shape[1]:
        for _gradient in ("keys", "values"):
            timeline.hold(k.nbytes // k.shape[1] * q.shape[1])


def _fp32_tiles(q: Layout, rows: int, columns: int) -> int:
    samples, heads, length, width = q.shape
    return 4 * samples * heads * (length + -length % rows) * (width + -width % columns)


_CONTIGUOUS = """_softmax _log_softmax _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward nll_loss2d_forward"""
_IMAGES = """native_batch_norm native_batch_norm_backward max_pool2d_with_indices avg_pool2d
    max_pool2d_with_indices_backward avg_pool2d_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward upsample_nearest2d_backward upsample_bilinear2d_backward"""
RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"), product),
    **dict.fromkeys(_CONTIGUOUS.split(), needs_contiguous),
    **dict.fromkeys(_IMAGES.split(), needs_one_image_layout),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss"), elementwise_loss),
    **dict.fromkeys(("sum", "mean"), reduction),
    "_softmax_backward_data": softmax_backward,
    "_safe_softmax": safe_softmax,
    "binary_cross_entropy_with_logits": loss_with_logits,
    "embedding_dense_backward": embedding_backward,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
}
