"""`record_holdings`: what a rank holds at each moment of a step, for `views.who_holds_what`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.workers.collectives import operators

Blocks = list[float | None]  # One number for each block. None is a block that the rank lacks.


@dataclass(frozen=True)
class Moment:
    """What one rank holds at one moment, and the collective that has just ended, if any."""

    stage: str  # One or two words, for the row of stages above the diagram.
    caption: str
    columns: dict[str, Blocks]
    collective: str = ""
    into: str = ""  # The column that the collective wrote to.
    sources: tuple[int, ...] = ()  # The ranks whose values it brought here.


@dataclass(frozen=True)
class Call:
    """A collective that this rank made."""

    name: str
    sent: Tensor  # A flat copy of this rank's input.
    outputs: list[Tensor]  # They have the result once the collective has ended.
    sources: tuple[int, ...]

    @property
    def received(self) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in self.outputs])


class Holdings:
    """What `record_holdings` gives to its block. Return `moments` from the rank."""

    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self.calls: list[Call] = []
        self._not_drawn: list[Call] = []

    def note(
        self,
        stage: str,
        caption: str,
        columns: dict[str, Tensor | Blocks],
        *,
        after: str = "",
        into: str = "",
        calls: int | None = None,
    ) -> None:
        """Record a moment. A column that is not given keeps the values of the moment before.

        `after` names the collective whose result has just arrived in the column `into`. It stands
        for all such calls since the last one that was noted, or for the first `calls` of them.
        The diagram draws no arrow that the rank did not make, so it is an error if there is none.
        """
        drawn = [call for call in self._not_drawn if call.name == after][:calls]
        if after and not drawn:
            made = ", ".join(call.name for call in self._not_drawn) or "none"
            raise ValueError(f"This rank has made no new {after}. Its new collectives: {made}.")
        self._not_drawn = [c for c in self._not_drawn if not any(c is done for done in drawn)]
        held = dict(self.moments[-1].columns) if self.moments else {}
        for name, values in columns.items():
            held[name] = values.flatten().tolist() if isinstance(values, Tensor) else list(values)
        if after and into not in held:
            raise ValueError(f"`into` must name one of the columns: {', '.join(held)}.")
        sources = tuple(sorted({rank for call in drawn for rank in call.sources}))
        self.moments.append(Moment(stage, caption, held, after, into, sources))

    def _record(self, call: operators.OperatorCall) -> None:
        if not call.tensors:
            return  # A barrier moves no data.
        members = dist.get_process_group_ranks(call.group)
        # A broadcast and a receive have one source. All the others take a value from each member.
        only = call.arguments.get("root_rank", call.arguments.get("src"))
        sources = tuple(members if only is None else [members[only]])
        outputs = call.arguments.get("output_tensors", call.arguments.get("output_tensor"))
        outputs = call.tensors if outputs is None else operators.flatten(outputs)
        sent = torch.cat([tensor.detach().flatten() for tensor in call.tensors])
        self.calls.append(Call(call.name, sent, outputs, sources))
        self._not_drawn.append(self.calls[-1])


@contextmanager
def record_holdings() -> Iterator[Holdings]:
    """In a rank, record the block's collectives, and the moments that it marks with `note`."""
    holdings = Holdings()
    with operators.listening(holdings._record):
        yield holdings


def training_state(
    model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Tensor | Blocks]:
    """Return the weights, gradients and optimizer state that this rank really stores right now.

    Of an optimizer with several tensors for each parameter, such as Adam, it takes the first.
    """
    weights = list(model.parameters())  # FSDP swaps these between shards and whole tensors.
    columns: dict[str, Tensor | Blocks] = {
        "weights": _blocks(weights, weights),
        "gradients": _blocks([weight.grad for weight in weights], weights),
    }
    if optimizer:
        state = getattr(optimizer, "optim", optimizer).state  # ZeRO keeps a local one inside.
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        first = [
            next((value for key, value in state.get(p, {}).items() if key != "step"), None)
            for p in parameters
        ]
        columns["optimizer state"] = _blocks(first, parameters)
    return columns


def _blocks(tensors: Iterable[Tensor | None], parameters: Iterable[Tensor]) -> Blocks:
    """Line up the tensors' values, with None for a missing tensor or for another rank's shard."""
    blocks: Blocks = []
    for tensor, parameter in zip(tensors, parameters, strict=True):
        whole: Blocks = [None] * parameter.numel()
        if tensor is not None:
            start = 0
            if mesh := getattr(tensor, "device_mesh", None):  # FSDP cuts rows as torch.chunk does.
                rows_each = -(-len(tensor) // mesh.size())
                start = mesh.get_local_rank() * rows_each * (tensor.numel() // len(tensor))
                tensor = tensor.to_local()  # type: ignore[attr-defined]
            whole[start : start + tensor.numel()] = tensor.flatten().tolist()
        blocks += whole
    return blocks
