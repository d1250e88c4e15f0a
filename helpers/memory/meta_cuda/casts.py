"""CUDA's autocast policy, applied to meta tensors.

The list of operators comes from PyTorch's own `AutocastCUDA` registrations, which CPU-only builds
have too. Our rules hang on a dispatch key that PyTorch leaves unused, so no kernel is replaced.
"""

import ast
import contextlib
import inspect
import linecache
import sys
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._library.utils import lookup_op
from torch._ops import OpOverload
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers.memory.meta_cuda.notes import PredictionError
from helpers.usercode.ownership import is_internal
from helpers.usercode.patching import Patches, Stock, caller_of_patch
from helpers.usercode.source import cell_sources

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
    _follow_earlier_autocasts(patches, made_here)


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


def _follow_earlier_autocasts(patches: Patches, made_later: Container[torch.autocast]) -> None:
    """Enter a new autocast in place of each that was made before the prediction, as a decorator is.

    With no GPU, its constructor turned it off, and kept no trace of whether it was asked to be on.
    `autocast("cuda")` and `autocast("cuda", enabled=False)` then look alike. Only the source tells.
    The user's object stays as it was.
    """
    stand_ins: list[torch.autocast] = []
    had_a_gpu = torch.cuda.is_available()

    def enter(stock: Stock, old: torch.autocast) -> torch.autocast:
        new = old
        if old not in made_later and old.device in ("cuda", "cpu"):
            is_known = old._enabled or had_a_gpu or old.device == "cpu"
            enabled = old._enabled if is_known else _was_asked_to_be_on(old, caller_of_patch())
            new = torch.autocast("cuda", old.fast_dtype, enabled, old._cache_enabled)
        stand_ins.append(new)
        stock(new)
        return old

    patches.wrap(torch.autocast, "__enter__", enter)
    patches.wrap(
        torch.autocast, "__exit__", lambda stock, _, *error: stock(stand_ins.pop(), *error)
    )


def _was_asked_to_be_on(old: torch.autocast, frame: FrameType) -> bool:
    """Read from the source whether an earlier autocast was made with `enabled=True`."""
    is_legacy = isinstance(old, torch.cuda.amp.autocast)
    if is_legacy and frame.f_back:  # Its own `__enter__` has called its parent's.
        frame = frame.f_back
    if frame.f_code.co_name == "decorate_autocast":
        function = inspect.unwrap(frame.f_locals["func"])
        calls, variables = _decorators_of(function.__code__), function.__globals__
    else:
        calls, variables = _assigned_to_what_is_entered(frame), frame.f_globals
    answers = {_enabled(call, 0 if is_legacy else 2, variables) for call in calls}
    if answers not in ({True}, {False}):
        raise PredictionError(
            "it enters an autocast that was made before the prediction. With no GPU, PyTorch has "
            "turned that off, and its source does not show whether it should be on. Write "
            '`with torch.autocast("cuda", ...)` where it is used'
        )
    return answers == {True}


def _nodes(lines: list[str]) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError):  # A cell may be unfinished.
        yield from ast.walk(ast.parse("".join(lines)))


def _autocast_calls(*expressions: ast.AST) -> Iterator[ast.Call]:
    for node in (node for expression in expressions for node in ast.walk(expression)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("autocast"):
            yield node


def _decorators_of(code: CodeType) -> Iterator[ast.Call]:
    for node in _nodes(linecache.getlines(code.co_filename)):
        # A decorated function's first line is that of its first decorator.
        decorators = getattr(node, "decorator_list", None)
        if decorators and decorators[0].lineno == code.co_firstlineno:
            yield from _autocast_calls(*decorators)


def _assigned_to_what_is_entered(frame: FrameType) -> Iterator[ast.Call]:
    """For `with self.amp:`, find each `self.amp = ...` in that file, and in the notebook."""
    here = linecache.getlines(frame.f_code.co_filename)
    entered = {
        ast.unparse(item.context_expr)
        for node in _nodes(here)
        if isinstance(node, ast.With) and node.lineno == frame.f_lineno
        for item in node.items
    }
    for lines in [here, *(entry[2] for entry in cell_sources().values())]:
        for node in _nodes(lines):
            if isinstance(node, ast.Assign) and entered & set(map(ast.unparse, node.targets)):
                yield from _autocast_calls(node.value)


def _enabled(call: ast.Call, position: int, variables: dict[str, object]) -> bool | None:
    """Return the call's `enabled` argument, or None if that is more than a constant or a global."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if None in keywords or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    match call.args[position] if len(call.args) > position else keywords.get("enabled"):
        case None:
            return True
        case ast.Constant(value=value):
            return bool(value)
        case ast.Name(id=name) if isinstance(variables.get(name), bool):
            return bool(variables[name])
    return None
