"""CUDA's autocast policy, applied to meta tensors.

The list of operators comes from PyTorch's own `AutocastCUDA` registrations, which CPU-only builds
have too. Our rules hang on a dispatch key that PyTorch leaves unused, so no kernel is replaced.
"""

import sys
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._library.utils import lookup_op
from torch._ops import OpOverload
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers.memory.meta_cuda.earlier_autocasts import follow_earlier_autocasts
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.usercode.ownership import is_internal
from helpers.usercode.patching import Patches, Stock, caller_of_patch

aten = torch.ops.aten
SPARE_KEY = torch.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)

# Any other operator on CUDA's list takes fp32 inputs.
LOW_PRECISION = frozenset(
    """_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d linear matmul mm mv bmm addmm addmv addr addbmm baddbmm einsum chain_matmul
    linalg_multi_dot linalg_vecdot prelu lstm_cell gru_cell rnn_relu_cell rnn_tanh_cell
    _thnn_fused_lstm_cell _thnn_fused_gru_cell scaled_dot_product_attention
    _scaled_dot_product_flash_attention cudnn_convolution cudnn_convolution_transpose
    _cudnn_rnn""".split()  # noqa: SIM905
)
FP32_RESULT = frozenset(
    """softmax log_softmax sum prod cumsum cumprod linalg_vector_norm
    linalg_matrix_norm""".split()  # noqa: SIM905
)
WIDEST_INPUT = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()  # noqa: SIM905
)


def cast_as_cuda(patches: Patches) -> None:
    """Make `torch.autocast("cuda")` cast meta tensors as it would cast CUDA's."""
    _keep_autocast_on(patches)
    weights: dict[Tensor, Tensor] = {}
    patches.set(torch, "clear_autocast_cache", weights.clear)
    # A checkpoint restores the autocast state of its inputs' device, and meta has none.
    patches.set(checkpoint, "_infer_device_type", lambda *_: "cuda")

    # Every operator now passes the spare key. Those with no rule there fall through it.
    patches.enter_context(torch._C._PreserveDispatchKeyGuard())  # type: ignore[attr-defined]
    others = patches.enter_context(torch.library._scoped_library("_", "IMPL"))
    others.fallback(torch.library.fallthrough_kernel, SPARE_KEY.name)
    rules: dict[str, Stock] = {"aten": partial(_run_cast, weights), "torchvision": _run_in_fp32}
    for namespace, rule in rules.items():
        library = patches.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        for op in _cuda_autocast_list(namespace, namespace in sys.modules):
            library.impl(op, partial(rule, op), SPARE_KEY.name)
    torch._C._dispatch_tls_set_dispatch_key_included(SPARE_KEY, True)
    torch._C._dispatch_tls_set_dispatch_key_excluded(SPARE_KEY, False)


def _keep_autocast_on(patches: Patches) -> None:
    """Build each autocast as the CPU's, and relabel it. CUDA's turns itself off without a GPU."""
    made_here = WeakSet[torch.autocast]()

    def init(
        stock: Stock,
        self: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        made_here.add(self)
        # A user's `autocast(device.type)` says "cpu" on a laptop, and stands for the GPU's.
        if device_type == "cpu" and is_internal(caller_of_patch()):
            stock(self, device_type, dtype, *args, **kwargs)
        else:
            stock(self, "cpu", dtype or torch.get_autocast_dtype("cuda"), *args, **kwargs)
            self.device = "cuda"

    patches.wrap(torch.autocast, "__init__", init)
    follow_earlier_autocasts(patches, made_here)


def no_casts() -> AbstractContextManager[object]:
    """Return a block in which our casting rules are skipped."""
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(SPARE_KEY))


@cache
def _cuda_autocast_list(namespace: str, is_imported: bool) -> list[OpOverload]:
    """List a namespace's operators that have an autocast rule on CUDA."""
    # A library's operators exist only once it is imported, so that is in the cache's key.
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return [lookup_op(name) for name in names if name.startswith(f"{namespace}::")]


def _is_castable(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta and value.dtype in _CASTABLE


def _run_in_fp32(op: OpOverload, /, *args: Any) -> object:
    """Follow torchvision's rule for its operators: compute in fp32, return the input's type."""
    with no_casts():
        if not torch.is_autocast_enabled("cuda"):
            return op(*args)
        result = op(*(arg.float() if _is_castable(arg) else arg for arg in args))
        return tree_map_only(
            Tensor, lambda x: x.to(args[0].dtype) if _is_castable(x) else x, result
        )


def _run_cast(
    weights: dict[Tensor, Tensor], op: OpOverload, /, *args: Any, **kwargs: object
) -> object:
    """Run one operator with its inputs cast as CUDA's autocast would cast them.

    `weights` is autocast's cache of 16-bit copies, which live until the block ends.
    """
    name, low = op.overloadpacket.__name__, torch.get_autocast_dtype("cuda")

    def cast(dtype: torch.dtype, x: Tensor) -> Tensor:
        if not _is_castable(x) or x.dtype == dtype:
            return x
        is_weight = x.requires_grad and x.is_leaf and not x._is_view()
        if dtype == low and is_weight and torch.is_autocast_cache_enabled():
            return weights[x] if x in weights else weights.setdefault(x, x.to(dtype))
        return x.to(dtype)

    # The Python calls below would each pass through any function mode, which only takes time.
    with no_casts(), torch._C.DisableTorchFunction():
        if not torch.is_autocast_enabled("cuda"):
            return op(*args, **kwargs)
        if name == "binary_cross_entropy":
            raise PredictionError(
                "CUDA refuses this step: `binary_cross_entropy` and `BCELoss` are unsafe to "
                "autocast. Remove the sigmoid, and use `binary_cross_entropy_with_logits` or "
                "`BCEWithLogitsLoss`"
            )
        if name in FP32_RESULT:
            has_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
            if _is_castable(args[0]) and not has_dtype:
                if "softmax" in name and args[0].dtype == torch.float16:
                    return getattr(aten, f"_{name}")(*args[:2], True)  # Widens without a copy.
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)
        all_low = all(x.dtype == low for x in tree_leaves(args) if _is_castable(x))
        stays_low = name in LOW_PRECISION or (name in WIDEST_INPUT and all_low)
        dtype = low if stays_low else torch.float32
        args, kwargs = tree_map_only(Tensor, partial(cast, dtype), (args, kwargs))
        return op(*args, **kwargs)
