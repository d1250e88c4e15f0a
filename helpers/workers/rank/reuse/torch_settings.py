"""The settings that PyTorch keeps in C++. The private names that reuse needs are all here."""

import contextlib
import re
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from helpers.workers.collectives.operators import count_calls
from helpers.workers.rank.reuse.settings import Setting

_C: Any = torch._C
_SETTER = re.compile(r"(^|_)(set|enable|override_can_fuse)(_|[A-Z]|$)")
# Ordinary code calls these setters, so `_read_settings` reads what they set.
_READ_BELOW = re.compile(
    r"_set_(grad_enabled|fwd_grad_enabled|multithreading_enabled|view_replay_enabled)$"
    r"|_set_(default_dtype|deterministic_algorithms)$"
    r"|_set_(cudnn_enabled|cudnn_benchmark|cudnn_deterministic)$"
    r"|_set_(check_sparse_tensor_invariants|dispatch_mode|torch_function_state)$"
    r"|_set_(only_lift_cpu_tensors|meta_in_tls_dispatch_include)$"
    r"|set_autocast_|set_anomaly_enabled$|set_num_threads$|_dispatch_tls_"
)
# These change one tensor, only read, or count what is used (`DataLoader` calls `set_vital`).
_HARMLESS = re.compile(
    r"_set_(conj|neg|tensor_metadata|storage_\w+|\w+_data_ptr)$|.*_set$|set_vital$"
)


def torch_settings() -> list[Setting]:
    """Start watching what has to be watched, and list the settings."""
    _create_all_operators()
    return [*_read_settings(), *_other_flags(), *_other_setters()]


def _create_all_operators() -> None:
    """Make the Python object of every operator now, before the snapshot.

    `torch.ops` makes an operator's object on first use, and C++ then keeps a bare pointer to it. If
    a rollback freed that object, the next launch would crash.
    """
    for qualified in _C._dispatch_get_all_op_names():
        namespace, name, overload = re.split(r"::|\.", f"{qualified}.default")[:3]
        with contextlib.suppress(AttributeError):  # Python cannot call a few of them.
            getattr(getattr(getattr(torch.ops, namespace), name), overload)


def _read_settings() -> list[Setting]:
    return [
        Setting("CUDA's state", torch.cuda.is_initialized, in_python=True),
        Setting("the XPU's state", torch.xpu.is_initialized, in_python=True),
        Setting("the default dtype", torch.get_default_dtype, torch.set_default_dtype),
        Setting("grad mode", torch.is_grad_enabled, _C._set_grad_enabled),
        Setting("forward grad mode", _C._is_fwd_grad_enabled),
        Setting("inference mode", torch.is_inference_mode_enabled),
        Setting("autograd's threads", _C._is_multithreading_enabled),
        Setting("view replay", _C._is_view_replay_enabled),
        Setting(
            "anomaly detection",
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda values: torch.set_anomaly_enabled(*values),
        ),
        Setting(
            "deterministic algorithms",
            lambda: (
                _C._get_deterministic_algorithms(),
                _C._get_deterministic_algorithms_warn_only(),
            ),
            lambda values: _C._set_deterministic_algorithms(values[0], warn_only=values[1]),
        ),
        Setting("cudnn.enabled", _C._get_cudnn_enabled, _C._set_cudnn_enabled),
        Setting("cudnn.benchmark", _C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
        Setting("cudnn.deterministic", _C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
        Setting("the checks of sparse tensors", _C._check_sparse_tensor_invariants),
        Setting("the threads of operators", torch.get_num_threads, torch.set_num_threads),
        Setting("autocast", _autocast),
        Setting("a torch function mode", _C._len_torch_function_stack),
        Setting("torch functions", _C._is_torch_function_enabled),
        Setting("fake tensors' option", _C._only_lift_cpu_tensors),
        Setting("a dispatch mode", _C._len_torch_dispatch_stack),
        Setting("the included dispatch keys", lambda: str(_C._dispatch_tls_local_include_set())),
        Setting("the excluded dispatch keys", lambda: str(_C._dispatch_tls_local_exclude_set())),
        Setting("the list of operators", lambda: len(_C._dispatch_get_all_op_names())),
        Setting("saved tensor hooks", lambda: _C._autograd._top_saved_tensors_default_hooks(True)),
        Setting("the use of saved tensor hooks", _C._autograd._saved_tensors_hooks_is_enabled),
        Setting("a torch.func transform", _C._functorch.maybe_current_level),
        Setting(
            "forward-mode autograd",
            lambda: torch.autograd.forward_ad._current_level,
            in_python=True,
        ),
        Setting("the profiler", torch.autograd._profiler_enabled),
        Setting("TorchScript", lambda: len(torch.jit._state._python_cu.get_functions())),  # type: ignore[arg-type, func-returns-value]
        Setting("the debug level", torch.distributed.get_debug_level),
    ]


def _autocast() -> list[object]:
    torch.clear_autocast_cache()
    torch.autocast_increment_nesting()  # The depth can only be read by changing it.
    state: list[object] = [torch.autocast_decrement_nesting(), torch.is_autocast_cache_enabled()]
    for device in ("cpu", "cuda", "mps", "xpu"):
        state += [torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)]
    return state


def _other_flags() -> list[Setting]:
    """Return a setting for each flag that has a `_get_` and a `_set_`, as in `torch.backends`."""
    names = [name.removeprefix("_set_") for name in dir(_C) if name.startswith("_set_")]
    return [
        Setting(f"the flag {name}", partial(_read_flag, getattr(_C, f"_get_{name}")))
        for name in names
        # Asking for a preferred backend may start CUDA. `_other_setters` covers those.
        if hasattr(_C, f"_get_{name}") and "preferred" not in name
    ]


def _read_flag(getter: Callable[[], object]) -> str:
    try:
        return repr(getter())
    except (TypeError, RuntimeError) as error:  # It needs arguments, or refuses in this state.
        return type(error).__name__


def _other_setters() -> list[Setting]:
    """Return a setting for each remaining setter, which changes whenever the setter is called.

    They are found by their names, so those that a newer PyTorch adds are covered too.
    """
    found = []
    for name, function in list(vars(_C).items()):
        if type(function) is not types.BuiltinFunctionType or not _SETTER.search(name):
            continue
        if not (_READ_BELOW.match(name) or _HARMLESS.match(name)):
            owners = [module for module in (_C, torch) if vars(module).get(name) is function]
            found.append(Setting(f"what {name} sets", count_calls(name, *owners)))
    return found
