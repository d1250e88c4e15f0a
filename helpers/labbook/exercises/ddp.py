"""The scaffold for checks that hand the answer a DDP wrapper."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from helpers.labbook.exercises.oracles import gradients, my_chunk, weights
from helpers.labbook.judging import Case
from helpers.workers.collectives import operators, record_collectives

DIVIDED_TWICE = "The loss was divided by the world size. DDP divides the gradients by it already."
_REDUCED_THE_LOSS = (
    "The loss went through all_reduce before backward(). No gradient flows between the ranks\n"
    "that way. DDP averages the gradients, so each rank keeps its own loss."
)
MULTIPLIED = "The loss was multiplied by the world size. With a mean loss, DDP's average is right."


@dataclass(frozen=True)
class Rank:
    """What a rank works with. `x` and `y` are its own chunks."""

    model: DistributedDataParallel
    optimizer: torch.optim.Optimizer
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Outcome:
    """What a rank ends with. `value` is what its step returned."""

    value: Any
    weights: Tensor
    gradients: Tensor | None
    collectives: list[str]
    learning_rate: float
    reduced_the_loss: bool

    def seen_mistakes(self, result: Tensor | None) -> dict[str, Tensor | None]:
        """Return advice for the mistakes that the rank was seen to make, to pass as `known`."""
        return {_REDUCED_THE_LOSS: result} if self.reduced_the_loss else {}


def run_ddp(
    case: Case,
    world_size: int,
    model: nn.Module,
    data: tuple[Tensor, Tensor],
    step: Callable[[Rank], object],
    **sgd: Any,
) -> list[Outcome]:
    """Call `step` once on each rank. The optimizer is SGD, with `lr=0.1` unless `sgd` has one."""
    return case.launch(partial(_work, model, data, step, {"lr": 0.1} | sgd), world_size)


def _work(
    model: nn.Module,
    data: tuple[Tensor, Tensor],
    step: Callable[[Rank], object],
    sgd: dict[str, Any],
) -> Outcome:
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    rank = Rank(DistributedDataParallel(model), optimizer, *map(my_chunk, data))
    with record_collectives() as log, _watch_for_a_reduced_loss() as reduced:
        value = step(rank)
    names, lr = [call.name for call in log], optimizer.param_groups[0]["lr"]
    return Outcome(value, weights(model), gradients(model), names, lr, bool(reduced))


@contextmanager
def _watch_for_a_reduced_loss() -> Iterator[list[Tensor]]:
    """List the gradients that backward() sends into a tensor that has been through all_reduce."""
    arrived: list[Tensor] = []

    def watch(call: operators.OperatorCall, work: dist.Work) -> dist.Work:
        for tensor in call.tensors:
            if call.name == "all_reduce" and tensor.grad_fn is not None:
                tensor.register_hook(arrived.append)
        return work

    operators.delays.append(watch)
    try:
        yield arrived
    finally:
        operators.delays.remove(watch)
