"""The older `FullyShardedDataParallel`, followed as `fully_shard` with the same units and types.

The stock class tells storages apart by their addresses, and meta tensors have none.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.optim import Optimizer

from helpers.memory.meta_cuda.notes import Notes, PredictionError
from helpers.usercode.patching import Patches, Stock

_NOTE = "Estimate: FullyShardedDataParallel is traced as fully_shard, with the same units and types"


def follow_as_fully_shard(patches: Patches, notes: Notes, optimizers: list[Optimizer]) -> None:
    """Make the class's constructor shard its module, and its methods pass on to that module."""

    def wrap(stock: Stock, *args: object, **kwargs: object) -> None:
        notes.add(_NOTE)
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        nn.Module.__init__(wrapper := given["self"])
        before = list(given["module"].parameters())
        wrapper._fsdp_wrapped_module = _shard(given["module"], given)
        # With `use_orig_params`, an optimizer that was made earlier goes on to train the shards.
        shards = dict(zip(before, wrapper.module.parameters(), strict=True))
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [shards.get(parameter, parameter) for parameter in group["params"]]

    patches.wrap(FSDP, "__init__", wrap)
    patches.set(FSDP, "forward", lambda self, *a, **k: self.module(*a, **k))
    patches.set(FSDP, "no_sync", contextlib.contextmanager(_no_sync))
    clip = nn.utils.clip_grad_norm_
    patches.set(FSDP, "clip_grad_norm_", lambda self, *a, **k: clip(self.parameters(), *a, **k))
    for name in ("apply", "named_parameters", "named_buffers"):
        patches.set(FSDP, name, getattr(nn.Module, name))


def _shard(module: nn.Module, given: dict[str, Any]) -> nn.Module:
    """Call `fully_shard` as the arguments that were `given` to the older class ask."""
    kind = getattr(given.get("sharding_strategy"), "name", "FULL_SHARD")
    offloads = getattr(given.get("cpu_offload"), "offload_params", False)
    ignores = given.get("ignored_modules") or given.get("ignored_states")
    mesh = given.get("device_mesh")
    if offloads or ignores or kind == "NO_SHARD" or ("HYBRID" in kind and mesh is None):
        raise PredictionError(
            "`fit` cannot follow FullyShardedDataParallel with offloading, ignored modules, "
            "NO_SHARD, or hybrid sharding without a device_mesh"
        )
    types = given.get("mixed_precision") or fsdp.MixedPrecision()
    options: dict[str, Any] = {
        "mesh": mesh or init_device_mesh("cuda", (dist.get_world_size(),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(
            types.param_dtype, types.reduce_dtype or types.param_dtype
        ),
    }
    if kind not in ("FULL_SHARD", "HYBRID_SHARD"):
        options["reshard_after_forward"] = False
    for unit in [*_units(module, given.get("auto_wrap_policy")), module]:
        fsdp.fully_shard(unit, **options)
    return module


def _units(root: nn.Module, policy: Any) -> list[nn.Module]:
    """List the modules that an `auto_wrap_policy` wraps, with the inner ones first."""
    chosen = policy._run_policy(root, set(), {}) if hasattr(policy, "_run_policy") else None
    units: list[nn.Module] = []

    def visit(module: nn.Module) -> int:
        """Return how many weights are wrapped inside, as PyTorch's `_recursive_wrap` does."""
        total = sum(parameter.numel() for parameter in module.parameters())
        if chosen is None and not policy(module=module, recurse=True, nonwrapped_numel=total):
            return 0
        left = total - sum(map(visit, module.children()))
        is_unit = module in chosen if chosen is not None else policy(module, False, left)
        if is_unit and module is not root and module not in units:
            units.append(module)
            return total
        return total - left

    if policy:
        visit(root)
    return units


def _no_sync(wrapper: Any) -> Iterator[None]:
    wrapper.module.set_requires_gradient_sync(False)
    yield
    wrapper.module.set_requires_gradient_sync(True)
