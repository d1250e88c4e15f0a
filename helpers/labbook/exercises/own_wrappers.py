"""Running a learner's own DDP beside stock DDP in a rank, and noting the order of its events."""

import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from helpers.labbook.judging import Case, Wrong
from helpers.usercode.ownership import TORCH
from helpers.usercode.patching import Patches, Stock
from helpers.workers.collectives import operators

_STOCK_CODE = (
    os.path.join(TORCH, "nn", "parallel", ""),
    os.path.join(TORCH, "nn", "modules", "_functions.py"),  # SyncBatchNorm's autograd function.
    os.path.join(TORCH, "distributed", "fsdp", ""),
    os.path.join(TORCH, "distributed", "nn", ""),  # Collectives that have a backward pass.
)

Gradients = dict[str, Tensor | None]  # By the parameter's name.


@contextmanager
def without_stock_code(case: Case) -> Iterator[None]:
    """Reject an answer that runs PyTorch's own version, under whichever name it was imported."""
    seen = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(_STOCK_CODE):
            seen.append(frame.f_code.co_qualname)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(before)
        # Also after an exception: that the stock code has failed is not the point.
        case.require(not seen, f"It calls PyTorch's own {''.join(seen[:1])}. Write that yourself.")


@dataclass
class StepEvents:
    """What one rank did in one optimizer step."""

    ready: list[int] = field(default_factory=list)  # The bytes of each gradient, as it is computed.
    # For each all-reduce: how many gradients had been computed when it started, and its bytes.
    all_reduces: list[tuple[int, int]] = field(default_factory=list)
    under_no_sync: int = 0  # All-reduces.
    waited_in_backward: bool = False
    never_waited: int = 0
    changed_before_wait: bool = False
    waited_for_earlier_step: bool = False
    gradients: Gradients = field(default_factory=dict)
    stock_gradients: Gradients = field(default_factory=dict)
    local_gradients: Gradients = field(default_factory=dict)

    @property
    def unsent_advice(self) -> str:
        """Say which gradients no all-reduce has carried, if there are any."""
        unsent = sum(self.ready) - sum(nbytes for _, nbytes in self.all_reduces)
        if unsent <= 0 or not self.all_reduces:
            return ""
        return (
            "Some gradients were never all-reduced. If you use buckets: the last one may not fill, "
            "so send it in finish(). And a bucket must not wait for a frozen parameter, which gets "
            "no gradient."
        )


class _Watcher:
    """Notes each all-reduce, and holds its result back until the answer asks for it.

    gloo may write the result at any moment before `wait` returns. A missing `wait` would then pass
    on most runs. Here the result always comes at the last moment, so the mistake always shows.
    """

    def __init__(self, patches: Patches) -> None:
        self.events, self.in_backward = StepEvents(), False
        # For each all-reduce that nobody has waited for: each tensor, its input and its result.
        self.held: dict[dist.Work, list[tuple[Tensor, Tensor, Tensor]]] = {}
        self._steps: dict[dist.Work, StepEvents] = {}
        self._inputs: list[Tensor] = []
        operators.intercept()
        for hooks, hook in (operators.listeners, self._before), (operators.delays, self._after):
            hooks.append(hook)  # type: ignore[arg-type]
            patches.callback(hooks.remove, hook)  # type: ignore[arg-type]
        patches.wrap(dist.Work, "wait", self._wait)
        for name in "get_future", "is_completed":
            patches.wrap(dist.Work, name, self._deliver)

    def _before(self, call: operators.OperatorCall) -> None:
        self._inputs = [tensor.detach().clone() for tensor in call.tensors]

    def _after(self, call: operators.OperatorCall, work: dist.Work) -> dist.Work:
        if call.name == "all_reduce":
            nbytes = sum(tensor.nbytes for tensor in call.tensors)
            self.events.all_reduces.append((len(self.events.ready), nbytes))
            work.get_future().wait()
            self.held[work], self._steps[work] = [], self.events
            for tensor, before in zip(call.tensors, self._inputs, strict=True):
                self.held[work].append((tensor.data, before, tensor.data.clone()))
                tensor.data.copy_(before)
        return work

    def _wait(self, stock: Stock, work: dist.Work, *args: object, **kwargs: object) -> object:
        self.events.waited_in_backward |= self.in_backward
        return self._deliver(stock, work, *args, **kwargs)

    def _deliver(self, stock: Stock, work: dist.Work, *args: object, **kwargs: object) -> object:
        self.events.waited_for_earlier_step |= self._steps.get(work, self.events) is not self.events
        for tensor, before, result in self.held.pop(work, []):
            # The result is about to replace any change, which would hide a race with the link.
            self.events.changed_before_wait |= not tensor.allclose(before, 0, 0, equal_nan=True)
            tensor.copy_(result)
        return stock(work, *args, **kwargs)


@dataclass(frozen=True)
class Outcome:
    """`state` and `stock_state` are from just after wrapping: the parameters, and the buffers."""

    state: tuple[Tensor, Tensor]
    stock_state: tuple[Tensor, Tensor]
    steps: list[StepEvents]
    trainable: list[int]  # Their bytes, in the order of `parameters()`.


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *(tensor.detach().double().flatten() for tensor in tensors)])


def _gradients(model: nn.Module) -> Gradients:
    named = model.named_parameters()
    return {name: None if p.grad is None else p.grad.detach().clone() for name, p in named}


def train_beside_stock(
    case: Case,
    wrap: Callable[[nn.Module], nn.Module],
    make: Callable[[], nn.Module],
    micro_batches: int,
) -> Outcome:
    """Take three steps. Each rank has its own initial weights, and its own number of samples."""
    torch.manual_seed(1 + dist.get_rank())
    model = make().double()
    stock = DistributedDataParallel(copy.deepcopy(model))
    alone = copy.deepcopy(stock.module)
    stock_state = _flat(stock.parameters()), _flat(stock.buffers())
    data = torch.randn(3, micro_batches, 3 + 2 * dist.get_rank(), 3, dtype=torch.float64)
    expected = [_reference_step(stock, alone, batches) for batches in data]

    with Patches() as patches, without_stock_code(case):
        watcher = _Watcher(patches)
        trainable = [p for p in model.parameters() if p.requires_grad]
        for parameter in trainable:
            patches.callback(_drop_hooks, parameter)
        own = wrap(model)
        # After wrapping, since a collective on a parameter itself detaches its earlier hooks.
        for parameter in trainable:
            parameter.register_hook(lambda gradient: watcher.events.ready.append(gradient.nbytes))
        needed = ["forward", "finish"] + ["no_sync"] * (micro_batches > 1)
        case.require(all(hasattr(own, name) for name in needed), f"It needs the methods {needed}.")
        state, steps = (_flat(model.parameters()), _flat(model.buffers())), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number, batches in enumerate(data):
            optimizer.zero_grad(set_to_none=number != 1)  # Both kinds are in use.
            steps.append(events := _own_step(case, own, watcher, batches))
            events.gradients = _gradients(model)
            events.stock_gradients, events.local_gradients = expected[number]
            if events.unsent_advice:
                break  # Half-filled buckets would crash the next step, and hide the cause.
            optimizer.step()
    return Outcome(state, stock_state, steps, [p.nbytes for p in trainable])


def _drop_hooks(parameter: Any) -> None:
    """Remove a parameter's hooks, so that a warm rank can be used again."""
    # A hook that refers back to its parameter is never freed.
    for hooks in parameter._backward_hooks, parameter._post_accumulate_grad_hooks:
        if hooks:
            hooks.clear()


def _reference_step(
    stock: DistributedDataParallel, alone: nn.Module, batches: Tensor
) -> tuple[Gradients, Gradients]:
    """Return stock DDP's gradients, and those from this rank's samples alone."""
    alone.load_state_dict(stock.module.state_dict())
    for model in stock, alone:
        model.zero_grad()
        for x in batches:
            model(x).square().mean().backward()
    found = _gradients(stock.module), _gradients(alone)
    torch.optim.SGD(stock.parameters(), lr=0.1).step()
    return found


def _own_step(case: Case, own: Any, watcher: _Watcher, batches: Tensor) -> StepEvents:
    events = watcher.events = StepEvents()
    for number, x in enumerate(batches, 1):
        events.ready.clear()
        events.under_no_sync = len(events.all_reduces)
        with nullcontext() if number == len(batches) else case.run(own.no_sync):
            output = case.run(own, x)
            case.require(isinstance(output, Tensor), "forward must return the module's output.")
            watcher.in_backward = True
            case.run(output.square().mean().backward)
            watcher.in_backward = False
    try:
        case.run(own.finish)
    except Wrong as wrong:
        raise Wrong(f"{wrong}\n  {events.unsent_advice}".rstrip()) from None
    events.never_waited = len(watcher.held)
    return events
