"""The `Tracker` of a prediction, for which the meta device is the GPU."""

import gc
from collections.abc import Callable, Container
from functools import partial
from typing import NoReturn, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from helpers.memory.meta_cuda.notes import Notes, PredictionError
from helpers.memory.meta_cuda.operators import Runner
from helpers.memory.tracking import Args, Kwargs, Operation, Tracker
from helpers.memory.workspaces import RULES
from helpers.memory.workspaces.timeline import Call, describe_call

T = TypeVar("T")


class EnoughSteps(BaseException):
    """Stops a user's loop. It is no `Exception`, so that the loop's own `except` lets it pass."""


class Tracer(Tracker):
    """Has a `Runner` run each operator on meta tensors, and logs what a GPU would allocate.

    Some meta tensors stand for CPU tensors, such as a batch before its `.cuda()`. They are said to
    be "on the host", and count only once an operator on the GPU uses them.

    Attributes:
        calls: Those of the `watched` operators, whose kernels' own memory `workspaces` adds later.
        last_step: The first operator after this step calls `stop`. None lets the step run on.
    """

    counts_meta = True

    def __init__(self, stand_in: int = 1, watched: Container[str] = RULES) -> None:
        super().__init__()
        self.notes = Notes()
        self.runner = Runner(stand_in, self.notes, on_upload=partial(self.count, kind="inputs"))
        self.calls: list[Call] = []
        self.last_step: int | None = None
        self.stop: Callable[[], NoReturn] = _raise_enough_steps
        self._watched = watched
        self._on_host = WeakSet[UntypedStorage]()
        self._is_making_on_host = False

    def make_on_host(
        self, make: Callable[[], T], find: Callable[[T], list[Tensor]] = tree_leaves
    ) -> T:
        """Call `make` without counting, and take the tensors in its result to be on the host."""
        before, self._is_making_on_host = self._is_making_on_host, True
        try:
            made = make()
            self._on_host.update(self._storages(find(made)))
        finally:
            self._is_making_on_host = before
        return made

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_meta and tensor.untyped_storage() in self._on_host

    def last_backward_step(self) -> int:
        """Return the last step that had a backward pass on the GPU, or 0."""
        return max((e.step for e in self.usage.events if e.phase == "backward"), default=0)

    def _log_storage(self, storage: UntypedStorage, kind: str, op: str = "") -> None:
        if op or storage not in self._on_host:  # `count` must not bring it to the GPU.
            super()._log_storage(storage, kind, op)

    def _dispatch(self, call: Operation) -> object:
        if self._is_making_on_host:
            return call.run()
        if self.last_step and self.steps_made >= self.last_step:
            self._live.clear()  # What is released from here on is no part of a step.
            self.stop()
        self._update_phase()
        inputs = self._storages(call.tensors)
        is_upload = call.name == "_to_copy" and any(each in self._on_host for each in inputs)
        # Any other input is on the GPU, also one that we have not seen, such as a teacher's weight.
        # A view reads nothing, and neither does the `empty_like` in `to_empty`.
        if not (is_upload or call.op.is_view or call.name == "empty_like"):
            for storage in inputs:
                if id(storage) not in self._live:
                    self._on_host.discard(storage)
                    self._log_storage(storage, "inputs")

        result = self.runner.run(call)
        start = len(self.usage._log)
        self._log_results(call, inputs, result, "inputs" if is_upload else "")
        if call.name in self._watched and inputs:
            events = start, len(self.usage._log)
            self.calls.append(describe_call(call, result, *events, self.phase, self.step))
        return result

    def follow_optimizer(self, optimizer: Optimizer) -> None:
        """Make an optimizer work on meta tensors, and count its state."""
        if isinstance(optimizer, torch.optim.LBFGS):
            raise PredictionError(
                "LBFGS keeps a history whose length depends on the data. Predict with SGD, and add "
                "two copies of the parameters for each step of `history_size`"
            )
        for group in optimizer.param_groups:
            if group.get("capturable"):
                group["capturable"] = False  # It refuses meta tensors, and moves only scalars.
        optimizer.register_step_pre_hook(self._enter_optimizer)
        self.follow(optimizer)

    def _enter_optimizer(
        self, _: Optimizer, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        """Tell the runner of the optimizer's phase, but leave it while a closure runs the model."""
        self.runner.in_optimizer = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # `args[0]` is the optimizer.
        if not callable(closure):
            return None
        return args[:1], kwargs | {"closure": partial(self._run_closure, closure)}

    def _run_closure(self, closure: Callable[[], T]) -> T:
        self.runner.in_optimizer, self.phase = False, "forward"
        loss = closure()
        self.runner.in_optimizer, self.phase = True, "optimizer"
        return loss

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.runner.in_optimizer = False
        gc.collect()  # A trace turns the automatic collection off, since it is not repeatable.
        super()._after_step(optimizer)


def _raise_enough_steps() -> NoReturn:
    raise EnoughSteps
