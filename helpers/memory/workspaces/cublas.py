"""Matrix products. The rules follow PyTorch's CublasHandlePool.cpp and Blas.cpp."""

import os
from collections.abc import Callable

import torch

from helpers.memory.allocator import MiB
from helpers.memory.workspaces.calls import Layout
from helpers.memory.workspaces.timeline import Timeline


def product(timeline: Timeline, *args: object) -> None:
    """Add cuBLAS's workspace, and a copy of each factor that it cannot read as it is."""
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


RULES: dict[str, Callable[..., None]] = dict.fromkeys(
    ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"), product
)
