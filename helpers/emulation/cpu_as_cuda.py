"""Pretend CUDA: code that was written for GPUs runs unchanged on the CPU, in fp32.

Tensors really are on the CPU, and `x.device` says so. `x.is_cuda` is True for the user's own code,
which then takes its GPU branch. It is False for installed libraries, so one that has a CUDA kernel
and a plain version of it takes the plain one.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from helpers.emulation.batchnorm import enable_sync_batchnorm_on_cpu
from helpers.emulation.cuda_answers import pretend_answers
from helpers.emulation.cuda_tensors import keep_active, redirect_cuda
from helpers.emulation.devices import virtual_devices
from helpers.usercode.ownership import is_library
from helpers.usercode.patching import Patches, Stock, caller_of_patch

_FLAT_COLLECTIVES = {  # Name -> the version of PyTorch that added it, if that is a recent one.
    **dict.fromkeys(("all_gather_into_tensor", "reduce_scatter_tensor"), ""),
    **dict.fromkeys(("all_gather_single", "reduce_scatter_single"), "2.13"),
}


@contextmanager
def cpu_as_cuda(devices: int = 1) -> Iterator[None]:
    """In this block there seem to be `devices` GPUs. No real one is touched.

    `DataParallel` gets that many `virtual_devices`, and "nccl" means gloo on this machine's
    loopback. If a process group is ready already, as under `launch`, the block's own
    `init_process_group` and `destroy_process_group` leave it as it is.
    """
    with Patches() as patches:
        patches.enter_context(virtual_devices(devices))
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.enter_context(redirect_cuda())
        pretend_answers(devices, patches)
        _compute_in_fp32(patches)
        _communicate_with_gloo(patches)
        patches.wrap(DataLoader, "__init__", _with_arguments(pin_memory=False))
        patches.wrap(nn.parallel, "data_parallel", _data_parallel)
        patches.wrap(torch.optim.Optimizer, "__init__", _not_capturable)
        patches.set(Tensor, "is_cuda", property(partial(_is_cuda, Tensor.is_cuda)))
        # Code may allow attention only its GPU kernels. The CPU then needs the plain one.
        patches.wrap(torch._C, "_set_sdp_use_math", lambda stock, _enabled: stock(True))
        yield


def _is_cuda(stock: Any, tensor: Tensor) -> bool:
    """Answer `tensor.is_cuda`: the truth for a library, and True for the user's own code."""
    return stock.__get__(tensor) if is_library(sys._getframe(1).f_code.co_filename) else True


def _not_capturable(
    stock: Stock, optimizer: torch.optim.Optimizer, params: object, defaults: dict[str, object]
) -> None:
    """Build an optimizer with `capturable=False`."""
    # `capturable=True` prepares for CUDA graphs. It changes no result, and refuses the CPU.
    stock(optimizer, params, {k: False if k == "capturable" else v for k, v in defaults.items()})


def _data_parallel(
    _stock: Stock,
    module: nn.Module,
    inputs: object,
    device_ids: Sequence[int] | None = None,
    output_device: int | None = None,
    dim: int = 0,
    module_kwargs: dict[str, object] | None = None,
) -> object:
    """Stand in for `nn.parallel.data_parallel`, with the class that `virtual_devices` serves."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return nn.DataParallel(module, device_ids, output_device, dim)(*inputs, **module_kwargs or {})


def _with_arguments(**forced: object) -> Callable[..., object]:
    """Make a patch that forces these arguments, however the caller passed its own."""

    def call(stock: Stock, *args: object, **kwargs: object) -> object:
        bound = inspect.signature(stock).bind(*args, **kwargs)
        bound.arguments.update({k: v for k, v in forced.items() if k in bound.signature.parameters})
        return stock(*bound.args, **bound.kwargs)

    return call


def _compute_in_fp32(patches: Patches) -> None:
    """Turn autocast off: on most CPUs, 16-bit kernels are many times slower."""
    mixed = _MixedDtypes()

    def init(
        stock: Stock,
        autocast: torch.autocast,
        device_type: str,
        dtype: object = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        stock(autocast, "cpu", enabled=False)
        vars(autocast)["was_asked_for"] = bool(enabled)
        mixed.was_used |= bool(enabled)

    def enter(autocast: torch.autocast) -> None:
        mixed.open_blocks += getattr(autocast, "was_asked_for", False)

    def leave(autocast: torch.autocast, *_error: object) -> None:
        mixed.open_blocks -= getattr(autocast, "was_asked_for", False)

    keep_active(mixed, patches)
    patches.wrap(torch.autocast, "__init__", init)
    patches.before(torch.autocast, "__enter__", enter)
    patches.before(torch.autocast, "__exit__", leave)
    patches.wrap(torch.amp.GradScaler, "__init__", _with_arguments(device="cpu"))


class _MixedDtypes(TorchFunctionMode):
    """Repeats in fp32 a call that fails on mixed dtypes, where autocast would have cast them.

    Autocast is off here, so a 16-bit input may meet an fp32 weight.
    """

    open_blocks, was_used = 0, False

    def __torch_function__(
        self,
        func: Stock,
        _types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            in_place = getattr(func, "__name__", "").endswith("_")
            # Checkpointing would turn autocast on again in the backward pass, had it been on.
            recomputing = self.was_used and torch._C._current_graph_task_id() != -1
            if not (self.open_blocks or recomputing) or in_place or "type" not in str(error):
                raise
        args, kwargs = tree_map_only(Tensor, _in_fp32, (args, kwargs or {}))
        return func(*args, **kwargs)


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _communicate_with_gloo(patches: Patches) -> None:
    """Turn every request for nccl, or for a GPU's device id, into one for gloo on the CPU."""
    was_ready, named_backend = dist.is_initialized(), "nccl"

    def init(
        stock: Stock,
        backend: str | None = None,
        init_method: str | None = None,
        *a: object,
        **k: object,
    ) -> None:
        nonlocal named_backend
        named_backend = backend or "nccl"
        enable_sync_batchnorm_on_cpu()
        if was_ready:
            return
        if init_method and init_method.startswith("tcp://"):  # Scripts name their cluster's hosts.
            init_method = f"tcp://127.0.0.1:{init_method.rpartition(':')[2]}"
        with patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
            _with_arguments(device_id=None, pg_options=None)(stock, "gloo", init_method, *a, **k)

    def destroy(stock: Stock, group: dist.ProcessGroup | None = None) -> None:
        if not was_ready or group not in (None, dist.group.WORLD):
            stock(group)

    def get_backend(stock: Stock, group: dist.ProcessGroup | None = None) -> str:
        backend = stock(group)
        return backend if is_library(caller_of_patch().f_code.co_filename) else named_backend

    new_group = _with_arguments(backend="gloo", pg_options=None, device_id=None)
    # A device mesh joins the group itself if it has to, through its own copy of the name.
    patches.wrap(dist, "init_process_group", init, distributed_c10d, device_mesh)
    patches.wrap(dist, "destroy_process_group", destroy, distributed_c10d)
    patches.wrap(dist, "get_backend", get_backend)
    patches.wrap(dist, "new_group", new_group, distributed_c10d)
    patches.wrap(dist, "barrier", _with_arguments(device_ids=None), distributed_c10d)
    for name, since in _FLAT_COLLECTIVES.items():
        patches.wrap(dist, name, _on_flat_tensors, since=since)
    patches.wrap(device_mesh.DeviceMesh, "__init__", _with_arguments(device_type="cpu"))
    on_cpu = _with_arguments(device_id=torch.device("cpu"))
    patches.wrap(FullyShardedDataParallel, "__init__", on_cpu)
    ddp = _with_arguments(device_ids=None, output_device=None)
    patches.wrap(DistributedDataParallel, "__init__", ddp)
    patches.wrap(DistributedDataParallel, "_check_comm_hook", _allow_bf16_hooks)


def _allow_bf16_hooks(
    stock: Stock, model: DistributedDataParallel, hook: Callable[..., object]
) -> None:
    """Check a communication hook as DDP does, but accept those that compress to bf16."""
    # DDP allows its bf16 hooks only under nccl, although gloo can reduce bf16 too.
    if not hook.__name__.startswith("bf16_compress"):
        stock(model, hook)


def _on_flat_tensors(stock: Stock, *args: object, **kwargs: object) -> object:
    """Run a collective on flat views of its tensors."""
    # nccl only counts these collectives' elements. gloo also wants their shapes to fit.
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.reshape(-1), (args, kwargs))
    return stock(*args, **kwargs)
