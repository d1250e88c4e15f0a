"""The loops that a trace runs: the one that `predict`'s arguments describe, or the user's own.

Each is set up by its constructor, outside the trace, and then traced while it runs.
"""

from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from helpers.memory.events import STEADY_STEP
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.meta_cuda.shapes import list_tensors
from helpers.memory.meta_cuda.tracer import EnoughSteps, Tracer
from helpers.memory.step import cross_entropy, scalar
from helpers.memory.strategies import Strategy
from helpers.memory.tracking import is_in_backward, parameters_of
from helpers.usercode.patching import Patches, Stock

# A user's loop carries tensors from one step to the next, and the third step shows if they pile up.
USER_STEPS = 3
_MOST_BATCHES_IN_A_STEP = 128


class StandardLoop:
    """The default loop: `loss` and `backward()` for each batch, then `step()` and `zero_grad()`."""

    def __init__(
        self, strategy: Strategy, tracer: Tracer, make_batch: Callable[[], object]
    ) -> None:
        self._strategy = strategy
        self._optimizer = strategy.step.optimizer(strategy.optimizer_parameters())
        ours = set(strategy.optimizer_parameters())
        if not ours.issuperset(parameters_of(self._optimizer)):
            raise ValueError("optimizer(parameters) must use the parameters that it is given")
        self._other_ranks_parameters = [p for p in strategy.model.parameters() if p not in ours]
        tracer.follow(strategy.model)
        tracer.follow_optimizer(self._optimizer)
        strategy.attach()
        self._batch = make_batch()
        tracer.count(list_tensors(self._batch), "inputs")

    def run(self) -> None:
        step, model = self._strategy.step, self._strategy.model
        loss = step.loss or cross_entropy
        batches = min(step.accumulate, 3)  # The first, the last, and one for all in between.
        for _step in range(STEADY_STEP):
            for _batch in range(batches):
                with torch.autocast("cuda", step.amp, enabled=step.amp is not None):
                    value = loss(model, self._batch)
                scalar(value).backward()
                del value
                self._strategy.after_backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            for parameter in self._other_ranks_parameters:  # ZeRO clears their gradients too.
                parameter.grad = None


class UserLoop:
    """Runs `loop(model, batches)`, and is itself `batches`.

    The loop is stopped with an exception, and is not allowed to finish: what follows a training
    loop usually saves the model, which here has no weights.
    """

    def __init__(
        self, strategy: Strategy, tracer: Tracer, make_batch: Callable[[], object]
    ) -> None:
        self._strategy, self._tracer, self._make_batch = strategy, tracer, make_batch
        self._optimizers: list[Optimizer] = []
        self._served = 0
        tracer.last_step = USER_STEPS
        tracer.follow(strategy.model)
        strategy.attach()

    def __len__(self) -> int:
        """Give progress bars and learning rate schedules a length."""
        return 1000

    def __iter__(self) -> Iterator[object]:
        while True:
            self._served += 1
            if self._served > _MOST_BATCHES_IN_A_STEP * self._tracer.step + 1:
                raise ValueError(
                    f"loop took {_MOST_BATCHES_IN_A_STEP} batches without an optimizer step. It "
                    "must iterate over `batches`, and call `step()` on an optimizer that it makes."
                )
            versions = self._versions()
            yield self._tracer.make_on_host(self._make_batch, list_tensors)
            if not self._optimizers and self._versions() != versions:  # Updated by hand.
                self._tracer.end_step()

    def _versions(self) -> list[int]:
        """Return how often each parameter has been changed in place."""
        return [parameter._version for parameter in self._strategy.model.parameters()]

    def run(self) -> None:
        loop = self._strategy.step.loop
        assert loop is not None
        with Patches() as patches:
            patches.after(Optimizer, "__init__", self._follow_optimizer)
            patches.wrap(torch.autograd, "backward", self._backward)
            for wrapper in (nn.DataParallel, nn.parallel.DistributedDataParallel):
                patches.set(wrapper, "__init__", _refuse_wrapper)
            patches.set(torch, "compile", _refuse_compile)
            patches.enter_context(register_optimizer_step_pre_hook(self._check_optimizer))
            try:
                loop(self._strategy.model, self)
            except EnoughSteps:
                return
        if self._tracer.last_backward_step() < STEADY_STEP:
            raise ValueError(
                "loop returned before its second optimizer step. Let it run with "
                "`for batch in batches:`; the prediction stops it when it has seen enough."
            )

    def _follow_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        self._tracer.follow_optimizer(optimizer)

    def _check_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        is_on_meta = all(parameter.is_meta for parameter in parameters_of(optimizer))
        if optimizer not in self._optimizers or not is_on_meta:
            raise PredictionError(
                "this optimizer belongs to your real model, and the loop is given a copy. "
                "Make the optimizer inside the loop, from the `model` that the loop is given"
            )

    def _backward(self, stock: Stock, *args: object, **kwargs: object) -> None:
        stock(*args, **kwargs)
        if not is_in_backward():  # A reentrant checkpoint calls backward inside backward.
            self._strategy.after_backward()


def _refuse_wrapper(wrapper: nn.Module, *_: object, **__: object) -> NoReturn:
    raise PredictionError(
        f"the loop wraps the model in {type(wrapper).__name__}. Leave that line out, and pass "
        "`strategy` and `devices`"
    )


def _refuse_compile(*_: object, **__: object) -> NoReturn:
    raise PredictionError(
        "`torch.compile` changes what a step keeps. Leave it out, to predict the eager step"
    )
