"""The rest of a script's job: its process group, and what each wrapper adds to rank 0."""

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer
from wrapt import register_post_import_hook

from helpers.emulation.cuda_answers import Event, Stream
from helpers.emulation.stores import StoreForOneRank
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.step import TrainingStep
from helpers.memory.strategies import STRATEGIES, Strategy, replicated
from helpers.memory.tracking import Tracker
from helpers.usercode.patching import Patches, Stock

# Module -> the function with which a script would begin, and what that is.
_NOT_FOLLOWED = {
    "deepspeed": ("initialize", "DeepSpeed"),
    "bitsandbytes.optim.optimizer": ("Optimizer8bit.__init__", "an optimizer of bitsandbytes"),
    "bitsandbytes.nn": ("Linear4bit.__init__", "4-bit weights"),
    "torch.distributed.tensor.parallel": ("parallelize_module", "tensor parallelism"),
    "torch.distributed.pipelining": ("PipelineStage.__init__", "pipeline parallelism"),
}


class Wrappers:
    """Stands in for whatever would reach another rank or GPU.

    Attributes:
        strategies: `predict`'s model of each DataParallel or DDP that the script has made.
        name: "dp", "ddp", "zero1" or "fsdp", once the script has chosen one.
        devices: How many GPUs the script uses, of the `available` ones.
    """

    def __init__(self, tracker: Tracker, available: int) -> None:
        self._tracker, self._available = tracker, available
        self.strategies: list[Strategy] = []
        self.name: str | None = None
        self.devices = 1

    def install(self, patches: Patches) -> None:
        self._pretend_other_ranks(patches)
        self._model_replicas(patches)
        self._run_stock_fsdp(patches)
        for module, (function, what) in _NOT_FOLLOWED.items():
            register_post_import_hook(partial(_refuse_calls, patches, function, what), module)
        register_post_import_hook(
            lambda jit: patches.wrap(jit.JITFunction, "run", _launch_triton), "triton.runtime.jit"
        )

    def _pretend_other_ranks(self, patches: Patches) -> None:
        c10d = dist.distributed_c10d
        patches.wrap(c10d, "init_process_group", self._join, dist, dist.device_mesh)
        patches.wrap(c10d, "new_group", _new_group, dist, dist.device_mesh)
        patches.wrap(c10d, "all_gather_object", _gather_objects, dist)
        for name in ("barrier", "monitored_barrier", "broadcast_object_list"):
            patches.wrap(c10d, name, _do_nothing, dist)
        patches.set(dist.ProcessGroup, "monitored_barrier", _do_nothing)
        spawning = import_module("torch.multiprocessing.spawn")  # A function shadows its name.
        patches.wrap(spawning, "start_processes", _run_rank_0, torch.multiprocessing)

    def _model_replicas(self, patches: Patches) -> None:
        """Use `predict`'s models of DataParallel and DDP, since the stock ones need data."""
        patches.wrap(nn.DataParallel, "__init__", self._wrap_in_dp)
        patches.wrap(DDP, "__init__", self._wrap_in_ddp)
        for wrapper in (nn.DataParallel, DDP):
            patches.set(wrapper, "forward", lambda self, *a, **k: self.module(*a, **k))
        patches.set(DDP, "train", nn.Module.train)
        for name in ("no_sync", "join"):
            patches.set(DDP, name, lambda *_, **__: contextlib.nullcontext())
        for name in ("register_comm_hook", "_set_static_graph"):
            patches.set(DDP, name, _do_nothing)
        patches.wrap(ZeroRedundancyOptimizer, "_init_local_optimizer", self._take_fullest_share)
        patches.set(ZeroRedundancyOptimizer, "_sync_params", _do_nothing)

    def replace_ddp(
        self, step: TrainingStep, optimizers: list[Optimizer], keeps_gradients: bool
    ) -> None:
        """Try ZeRO or FSDP as a remedy, with `predict`'s model of it."""
        if self.name != "ddp" or len(self.strategies) != 1:
            raise PredictionError("only one model under DDP can be sharded in its place")
        model = self.strategies.pop().model
        whole = list(model.parameters())
        self.strategies = [strategy := STRATEGIES[step.strategy](step, model, self._tracker)]
        kept = list(strategy.optimizer_parameters())
        # FSDP replaces each parameter by its shard. ZeRO keeps some, and drops the others.
        swap = dict(zip(whole if step.strategy == "fsdp" else kept, kept, strict=True))
        strategy.attach()

        def clear_gradients(*_: object) -> None:
            for parameter in whole + kept:
                parameter.grad = None

        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["params"] = [swap[p] for p in group["params"] if p in swap]
            optimizer.state.clear()
            if not keeps_gradients:
                optimizer.register_step_post_hook(clear_gradients)

    def _run_stock_fsdp(self, patches: Patches) -> None:
        """Let the stock `fully_shard` run on meta tensors, so that all its settings count."""
        streams = SimpleNamespace(Stream=Stream, Event=Event, current_stream=Stream)
        streams.stream = lambda _: contextlib.nullcontext()
        streams.current_device, streams.is_available = lambda: None, lambda: False
        streams.device_count = lambda: self._available
        patches.add(torch, "meta", streams)  # FSDP finds a device's streams by its name.
        patches.wrap(DeviceMesh, "__init__", _mesh_on_meta)
        group = import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
        patches.set(group.FSDPParamGroup, "_validate_no_meta_params", _do_nothing)
        patches.wrap(group.FSDPParam, "reset_sharded_param", _reset_as_if_on_a_gpu)
        collectives = import_module("torch.distributed.fsdp._fully_shard._fsdp_collectives")
        patches.wrap(collectives, "record_grad_output_stream", _do_nothing, since="2.16")
        patches.wrap(fsdp, "fully_shard", self._fully_shard)

    def _join(self, stock: Stock, *_: object, world_size: int = -1, **__: object) -> None:
        """Join a group of PyTorch's fake backend, whatever backend and address the script names."""
        self.devices = world_size if world_size > 0 else self._available
        create = torch._C._distributed_c10d.FakeProcessGroup._create_internal  # type: ignore[attr-defined]
        dist.Backend.register_backend(
            "fake", lambda _store, rank, size, _timeout: create(rank, size), False, ["cpu", "meta"]
        )
        self._store = StoreForOneRank()  # C++ does not keep its Python half alive.
        stock("fake", rank=0, world_size=self.devices, store=self._store)

    def _attach(self, name: str, wrapper: nn.Module, module: nn.Module) -> Strategy:
        nn.Module.__init__(wrapper)
        wrapper.module, self.name = module, self.name or name
        step = TrainingStep(strategy=name, devices=self.devices)
        strategy = STRATEGIES[name](step, module, self._tracker)
        strategy.attach()
        self.strategies.append(strategy)
        return strategy

    def _wrap_in_dp(
        self,
        _: Stock,
        wrapper: nn.Module,
        module: nn.Module,
        device_ids: Sequence[int] | None = None,
        *a: object,
        **k: object,
    ) -> None:
        device_ids = list(device_ids or range(self._available))
        self.devices = len(device_ids)
        self._attach("dp", wrapper, module.cuda() if self.devices == 1 else module)
        vars(wrapper).update(device_ids=device_ids)

    def _wrap_in_ddp(
        self, _: Stock, wrapper: DDP, module: nn.Module, *a: object, **k: object
    ) -> None:
        group = dist.distributed_c10d._get_default_group()  # It raises if there is none.
        strategy = self._attach("ddp", wrapper, module)
        settings = {"process_group": group, "device_ids": [0], "static_graph": True}
        vars(wrapper).update(settings, require_backward_grad_sync=True)
        if k.get("gradient_as_bucket_view") and isinstance(strategy, replicated.DDP):
            strategy.make_gradients_views()

    def _take_fullest_share(self, stock: Stock, optimizer: Any) -> None:
        """Make ZeRO take the share of the rank that has the most to train."""
        shares = [
            replicated.trained_bytes(p for group in groups for p in group["params"])
            for groups in optimizer._partition_parameters()
        ]
        self.name, optimizer.rank = "zero1", shares.index(max(shares))
        stock(optimizer)

    def _fully_shard(
        self, stock: Stock, module: nn.Module | list[nn.Module], **options: object
    ) -> object:
        if isinstance(options.get("offload_policy"), fsdp.CPUOffloadPolicy):
            raise PredictionError("it uses FSDP's offloading to the CPU, which is not followed")
        self.name = "fsdp"
        # FSDP moves each unit to the GPU, but leaves alone what it finds on the meta device.
        for part in module if isinstance(module, list) else [module]:
            for parameter in part.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.cuda()
            for layer in part.modules():
                for name, buffer in layer.named_buffers(recurse=False):
                    layer._buffers[name] = buffer.cuda()
        return stock(module, **options)


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _new_group(stock: Stock, ranks: object = None, *_: object, **__: object) -> object:
    return stock(ranks)


def _gather_objects(
    _stock: Stock, object_list: list[object], obj: object, *_: object, **__: object
) -> None:
    object_list[:] = [obj] * len(object_list)


def _run_rank_0(
    _stock: Stock, fn: Stock, args: Sequence[object] = (), *_: object, **__: object
) -> None:
    fn(0, *args)


def _mesh_on_meta(
    stock: Stock, mesh: DeviceMesh, device_type: str, *a: object, **k: object
) -> None:
    stock(mesh, "meta", *a, **k)


def _reset_as_if_on_a_gpu(stock: Stock, parameter: object) -> None:
    """Let FSDP drop its old shard after `to_empty`. It would keep it, for a new one on meta."""
    truth: Any = torch.Tensor.is_meta

    def is_meta(tensor: torch.Tensor) -> bool:
        return truth.__get__(tensor) and sys._getframe(1).f_code.co_name != stock.__name__

    with Patches() as patches:
        patches.set(torch.Tensor, "is_meta", property(is_meta))
        stock(parameter)


def _launch_triton(_stock: Stock, kernel: Any, *_: object, **__: object) -> None:
    """Skip TRL's kernels, which only fill in a loss. Another's results might decide a shape."""
    if not kernel.fn.__module__.startswith("trl."):
        raise PredictionError(f"`fit` cannot follow the custom kernel `{kernel.fn.__name__}`")


def _refuse_calls(patches: Patches, function: str, what: str, module: ModuleType) -> None:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise PredictionError(f"`fit` cannot follow {what}")

    owner, _, name = function.rpartition(".")
    patches.wrap(getattr(module, owner) if owner else module, name, refuse)
