"""Noting where models and tensors would be. They cannot say, since they all stay on the CPU."""

# ruff: noqa: SIM905  (the lists of names would take a line for each)

import os
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from helpers.emulation.cuda_tensors import DeviceContext, names_a_gpu
from helpers.rehearsal.events import Placed
from helpers.rehearsal.watchers.state import Training, is_called_by_user, users_line
from helpers.usercode import ownership
from helpers.usercode.patching import Patches, Stock
from helpers.usercode.tensors import is_plain, tensors_in
from helpers.workers.collectives import operators

_FACTORIES = set("tensor as_tensor zeros ones empty full arange rand randn randint".split())
_MOVES = {"to", "cuda", "type", "type_as", "__set__"}  # The last is `tensor.data = ...`.


def watch_placement(patches: Patches) -> None:
    """Note on each layer which GPU the script sends it to. `places_of` reads that."""
    patches.before(nn.Module, "cuda", _see_cuda)
    patches.before(nn.Module, "to", _see_to)
    patches.after(DeviceMesh, "__init__", _select_for_mesh)


def places_of(model: nn.Module) -> list[Placed]:
    return list({place: None for layer in model.modules() if (place := vars(layer).get("placed"))})


def _select_for_mesh(_mesh: DeviceMesh) -> None:
    """Select this rank's pretend GPU if the script has selected none, as a mesh does on GPUs."""
    if torch.cuda.current_device() == 0:
        torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())


def _see_cuda(module: nn.Module, device: object = None) -> None:
    _note(module, "cuda" if device is None else device)


def _see_to(module: nn.Module, *args: object, **kwargs: object) -> None:
    target = kwargs.get("device", args[0] if args else None)
    if not isinstance(target, torch.dtype | None):
        _note(module, target)


def _note(module: nn.Module, device: Any) -> None:
    """Mark each layer with the GPU that it was sent to, and the line that sent it."""
    place = None  # `model.to(x.device)` names the CPU here, so its GPU is unknown.
    if names_a_gpu(device) and device != -1:  # -1 is what `x.get_device()` says here.
        index = torch.device(device).index
        index = torch.cuda.current_device() if index is None else index
        # The rehearsal leaves this empty. A script may fill it, to give each rank its own GPU 0.
        visible = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
        place = Placed(visible[index] if index < len(visible) else str(index), users_line())
    for layer in module.modules():
        vars(layer)["placed"] = place


class HostTensors(TorchFunctionMode):
    """Follows the tensors that would surely be on the CPU, since nccl refuses those.

    They are what the user's code makes with no device or gets from `.cpu()`, and whatever is
    computed from such tensors alone. In any doubt, a tensor counts as being on a GPU.
    """

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training, self._has_default_device = training, False
        self._on_host: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # A function's group is ready. It counts as nccl's if the function trains on a GPU.
        self._backend = "ready" if dist.is_initialized() else ""
        patches = training.patches
        patches.enter_context(self)
        patches.before(dist, "init_process_group", self._note_backend)
        patches.before(DeviceContext, "__init__", self._note_default_device)
        patches.before(torch, "set_default_tensor_type", self._note_default_device)
        patches.set(Tensor, "is_cuda", property(self._is_cuda))
        operators.listeners.append(self._check_collective)

    def __torch_function__(self, func: Stock, _: object, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "")
        first = args[0] if args else None
        if name in _MOVES and not (len(args) == 2 and isinstance(args[1], torch.dtype)):
            self._on_host.pop(id(first), None)  # Here `.cuda()` returns the very same tensor.
        elif type(result) is not Tensor:
            pass
        elif "device" in kwargs and kwargs["device"] != "cpu":
            self._on_host.pop(id(result), None)
        elif name == "cpu" and is_plain(result) and self._is_users_own():
            result = result.view_as(result)  # The tensor that it came from stays on its GPU.
            self._on_host[id(result)] = result
        elif name in _FACTORIES or id(first) in self._on_host:
            inputs = tensors_in((args, kwargs))
            is_new = not (inputs or self._has_default_device) and self._is_users_own()
            if is_new or (inputs and all(id(t) in self._on_host for t in inputs)):
                self._on_host[id(result)] = result
        return result

    def _is_users_own(self) -> bool:
        """Return whether the user's code made this call, outside a loader."""
        # A loader's batches are not followed, since a library may move them.
        return not self._training.is_in("load") and is_called_by_user()

    def _is_cuda(self, tensor: Tensor) -> bool:
        """Answer `tensor.is_cuda` as pretend CUDA does, but with False for a tensor on the host.

        This makes `if not x.is_cuda: x = x.cuda()` work.
        """
        is_users = not ownership.is_library(sys._getframe(1).f_code.co_filename)
        return is_users and id(tensor) not in self._on_host

    def _note_backend(self, backend: object = None, *_: object, **__: object) -> None:
        self._backend = str(backend).lower()

    def _note_default_device(self, *_: object, **__: object) -> None:
        self._has_default_device = True

    def _check_collective(self, call: operators.OperatorCall) -> None:
        on_host = {id(tensor) for tensor in call.tensors if id(tensor) in self._on_host}
        # On real GPUs, FSDP moves a model's buffers itself.
        buffers = (id(buffer) for model in self._training.models for buffer in model.buffers())
        if not on_host or not on_host.isdisjoint(buffers):
            return
        on_gpu = self._backend == "ready" and any(map(places_of, self._training.models))
        # Another group may well be gloo's, made for just this purpose.
        is_world = call.group.group_name == dist.group.WORLD.group_name  # type: ignore[union-attr]
        if (on_gpu or self._backend == "nccl") and is_world:
            self._training.observe("cpu tensor", call.name, users_line())
