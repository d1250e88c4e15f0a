"""Running a learner's sharded layers in a rank, and measuring what that rank holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.labbook.exercises.own_wrappers import without_stock_code
from helpers.labbook.judging import Case
from helpers.workers.collectives import record_collectives


@dataclass(frozen=True)
class ShardedStep:
    """One rank's step. `held` has the bytes that it holds at each moment, beside its samples."""

    shard: Tensor
    output: Tensor
    input_gradient: Tensor | None
    shard_gradient: Tensor | None
    collectives: dict[str, list[str]]
    held: dict[str, int]


def _tensors_under(value: object) -> Iterator[Tensor]:
    """Yield the tensors in a module or an autograd context, also in its lists and dicts."""
    if isinstance(value, Tensor):
        yield from [value] if value.grad_fn or value.grad is None else [value, value.grad]
    elif isinstance(value, nn.Module | torch.autograd.function.FunctionCtx):
        yield from _tensors_under(vars(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_under(item)


def _contexts(node: torch.autograd.graph.Node | None) -> Iterator[torch.autograd.graph.Node]:
    if node is not None:
        yield node
        for earlier, _ in node.next_functions:
            yield from _contexts(earlier)


def _bytes_held(holders: list[object], x: Tensor) -> int:
    """Count storages, since a slice keeps the whole of its tensor alive."""
    storages = (tensor.untyped_storage() for tensor in _tensors_under(holders))
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(nbytes for address, nbytes in sizes.items() if address != x.data_ptr())


def step_sharded(
    case: Case, shard: Callable[[nn.Linear], nn.Module], linear: nn.Linear, parts: list[Tensor]
) -> ShardedStep:
    """Run the layer forward and backward on this rank's part. Its loss is the summed squares."""
    x, saved = parts[dist.get_rank()].clone().requires_grad_(), list[Tensor]()

    def note_saved(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with without_stock_code(case):
        layer = case.run(shard, linear)
        case.require(
            isinstance(getattr(layer, "shard", None), nn.Parameter),
            "It needs an nn.Parameter named `shard`.",
        )
        held = {"before forward": _bytes_held([layer], x)}
        hooks = torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor)
        with record_collectives() as forward, hooks:
            output = case.run(layer, x)
        case.require(
            isinstance(output, Tensor) and output.requires_grad,
            "forward must return the layer's output, in autograd's graph.",
        )
        held["after forward"] = _bytes_held([layer, saved, *_contexts(output.grad_fn)], x)
        with record_collectives() as backward:
            case.run(output.square().sum().backward)
        held["after backward"] = _bytes_held([layer], x)
    logs = {"forward": forward, "backward": backward}
    names = {when: [call.name for call in log] for when, log in logs.items()}
    return ShardedStep(layer.shard.detach(), output.detach(), x.grad, layer.shard.grad, names, held)
