"""Finding a model's weights under the same names, however it is wrapped or sharded.

Gathering shards would take collectives that the script does not make. So each rank gives only its
own pieces, and the caller joins them.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard

from helpers.rehearsal.replay import Piece
from helpers.rehearsal.watchers.state import plain_name
from helpers.usercode.tensors import local_part


class UnknownLayout(Exception):
    """A weight is split in a way that leaves a rank's values not next to each other."""


@dataclass(frozen=True)
class WeightPart:
    """Where this rank keeps its part of one weight or buffer."""

    name: str
    tensor: Tensor  # Under FSDP1, the flat weight of a whole unit.
    owner: Tensor  # What an optimizer would have been given.
    start: int = 0  # In the whole flattened weight.
    within: slice | None = None  # In `tensor`, for FSDP1.
    is_sharded: bool = False

    def values(self, tensor: Tensor) -> Tensor:
        """Return this part of the weight or of its gradient, as a view."""
        local = local_part(tensor).data
        return local if self.within is None else local[self.within]

    def piece(self, tensor: Tensor) -> Piece:
        values = self.values(tensor).to_dense().flatten().clone()
        return Piece(self.name, self.start, values)

    def load(self, whole: Tensor) -> None:
        own = self.values(self.tensor)
        own.copy_(whole[self.start : self.start + own.numel()].view(own.shape))


class Parents:
    """Knows the whole model that a layer is part of.

    Lightning calls its module through DDP on several devices, but only the module's children on
    one. Names must start from the same place in both runs.
    """

    def __init__(self) -> None:
        self._of: dict[int, weakref.ref[nn.Module]] = {}
        nn.modules.module.register_module_module_registration_hook(self._note)

    def _note(self, parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        self._of[id(child)] = weakref.ref(parent)

    def root(self, layer: nn.Module) -> nn.Module:
        path = [layer]
        while (known := self._of.get(id(path[-1]))) and (parent := known()) is not None:
            is_child = any(child is path[-1] for child in parent.children())
            if not is_child or any(parent is below for below in path):
                break
            path.append(parent)
        return path[-1]


def parts_of(model: nn.Module, prefix: str) -> Iterator[WeightPart]:
    """List the weights and buffers. Call it between passes, when FSDP holds them as shards."""
    paths = {id(layer): path for path, layer in model.named_modules()}
    flattened: set[int] = set()
    units = (layer for layer in model.modules() if isinstance(layer, FullyShardedDataParallel))
    for unit in (unit for unit in units if unit._handle):
        flat: Any = unit._handle.flat_param  # type: ignore[union-attr]
        originals = flat._params or [flat] * len(flat._param_infos)
        flattened |= {id(flat), *map(id, originals)}
        for info, shard, owner in zip(
            flat._param_infos, flat._shard_param_infos, originals, strict=True
        ):
            if shard.in_shard:
                name = prefix + plain_name(f"{paths[id(info.module)]}.{info.param_name}")
                within = slice(shard.offset_in_shard, shard.offset_in_shard + shard.numel_in_shard)
                yield WeightPart(name, flat, owner, shard.intra_param_start_idx, within, True)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) in flattened or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        if not isinstance(tensor, DTensor):
            yield WeightPart(prefix + plain_name(name), tensor, tensor)
        elif local_part(tensor).numel():
            yield WeightPart(prefix + plain_name(name), tensor, tensor, _start(tensor), None, True)


def _start(weight: DTensor) -> int:
    """Return where this rank's shard starts in the flattened weight."""
    # FSDP2 cuts a weight into rows, as `torch.chunk` does, along one dimension of its mesh.
    cuts = [(dim, how) for dim, how in enumerate(weight.placements) if not how.is_replicate()]
    if not cuts:
        return 0
    if len(cuts) > 1 or cuts[0][1] != Shard(0):
        raise UnknownLayout
    mesh, dim = weight.device_mesh, cuts[0][0]
    rows = math.ceil(len(weight) / mesh.size(dim))
    return mesh.get_local_rank(dim) * rows * math.prod(weight.shape[1:])


def describe_gradient(weight: Tensor) -> str:
    """Return "none", "nan", "zero" or "nonzero", for the part that this rank holds."""
    if weight.grad is None:
        return "none"
    gradient = local_part(weight.grad)
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if values.isnan().any():
        return "nan"
    return "nonzero" if values.any() else "zero"


def gradient_length(*weights: Tensor) -> float:
    """Return the length of these weights' gradient, as far as this rank holds it."""
    gradients = (weight.grad for weight in weights if weight.grad is not None)
    return math.hypot(*(local_part(gradient).norm().item() for gradient in gradients))
