"""The loops that a trace runs: the one that `predict`'s arguments describe, or the user's own."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from helpers.memory.meta_cuda.operators import Runner
from helpers.memory.meta_cuda.shapes import PredictionError, tensors_in
from helpers.memory.replay import STEADY_STEP
from helpers.memory.step import TrainingStep, cross_entropy, scalar
from helpers.memory.strategies import Strategy
from helpers.memory.tensors import EnoughSteps
from helpers.usercode.patching import Patches

# A user's loop carries tensors from one step to the next, and the third step shows if they pile up.
USER_STEPS = 3
_MOST_BATCHES_IN_A_STEP = 128


class StandardLoop:
    """The default loop: `loss` and `backward()` for each batch, then `step()` and `zero_grad()`."""

    def __init__(
        self, step: TrainingStep, strategy: Strategy, runner: Runner, make_batch: Callable[[], Any]
    ) -> None:
        self.step, self.strategy, self.runner = step, strategy, runner
        self.optimizer = step.optimizer(strategy.optimizer_parameters())
        ours = set(strategy.optimizer_parameters())
        if any(p not in ours for group in self.optimizer.param_groups for p in group["params"]):
            raise ValueError("optimizer(parameters) must use the parameters that it is given")
        self._other_ranks_parameters = [p for p in strategy.model.parameters() if p not in ours]
        strategy.tracker.follow(strategy.model)
        follow_optimizer(self.optimizer, strategy, runner)
        strategy.attach()
        self.batch = make_batch()
        strategy.tracker.count(tensors_in(self.batch), "inputs")

    def run(self) -> None:
        step, model = self.step, self.strategy.model
        loss = step.loss or cross_entropy
        batches = min(step.accumulate, 3)  # The first, the last, and one for all in between.
        for _ in range(STEADY_STEP):
            for index in range(batches):
                syncs = index == batches - 1
                self.strategy.before_batch(syncs)
                with torch.autocast("cuda", step.amp, enabled=step.amp is not None):
                    value = loss(model, self.batch)
                scalar(value).backward()
                del value
                self.strategy.after_backward(syncs)
            self.optimizer.step()
            self.optimizer.zero_grad()
            for parameter in self._other_ranks_parameters:  # ZeRO clears their gradients too.
                parameter.grad = None


class UserLoop:
    """Runs `loop(model, batches)`, and is itself `batches`.

    The loop is stopped with an exception, and is not allowed to finish: what follows a training
    loop usually saves the model, which here has no weights.
    """

    def __init__(
        self, step: TrainingStep, strategy: Strategy, runner: Runner, make_batch: Callable[[], Any]
    ) -> None:
        self._strategy, self._runner, self._make_batch = strategy, runner, make_batch
        self._loop = step.loop
        self._optimizers: list[Optimizer] = []
        self._served = self._backward_depth = 0
        strategy.tracker.follow(strategy.model)
        strategy.attach()

    def __len__(self) -> int:
        """For progress bars and learning rate schedules."""
        return 1000

    def __iter__(self) -> Iterator[Any]:
        tracker = self._strategy.tracker
        while True:
            self._served += 1
            if self._served > _MOST_BATCHES_IN_A_STEP * tracker.step + 1:
                raise ValueError(
                    f"loop took {_MOST_BATCHES_IN_A_STEP} batches without an optimizer step. It "
                    "must iterate over `batches`, and call `step()` on an optimizer that it makes."
                )
            self._strategy.before_batch(True)
            versions = self._versions()
            yield tracker.make_on_host(self._make_batch)
            if not self._optimizers and self._versions() != versions:  # Updated by hand.
                tracker.end_step()

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._strategy.model.parameters()]

    def run(self) -> None:
        tracker, loop = self._strategy.tracker, self._loop
        assert loop is not None
        tracker.last_step = USER_STEPS
        with Patches() as patches:
            patches.wrap(Optimizer, "__init__", self._make_optimizer)
            patches.wrap(torch.autograd, "backward", self._backward)
            for wrapper in (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel):
                patches.set(wrapper, "__init__", _refuse_wrapper)
            patches.set(torch, "compile", _refuse_compile)
            patches.enter_context(register_optimizer_step_pre_hook(self._check_optimizer))
            try:
                loop(self._strategy.model, self)
            except EnoughSteps:
                return
        if not any(e.step >= STEADY_STEP and e.phase == "backward" for e in tracker.usage.events):
            raise ValueError(
                "loop returned before its second optimizer step. Let it run with "
                "`for batch in batches:`; the prediction stops it when it has seen enough."
            )

    def _make_optimizer(
        self, stock: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        stock(optimizer, *args, **kwargs)
        self._optimizers.append(optimizer)
        follow_optimizer(optimizer, self._strategy, self._runner)

    def _check_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if optimizer not in self._optimizers or not all(p.is_meta for p in parameters):
            raise PredictionError(
                "this optimizer belongs to your real model, and the loop is given a copy. "
                "Make the optimizer inside the loop, from the `model` that the loop is given"
            )

    def _backward(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._backward_depth += 1  # A reentrant checkpoint calls backward inside backward.
        try:
            stock(*args, **kwargs)
        finally:
            self._backward_depth -= 1
        if not self._backward_depth:
            self._strategy.after_backward(True)


def follow_optimizer(optimizer: Optimizer, strategy: Strategy, runner: Runner) -> None:
    """Hook into an optimizer, so that the trace knows when it steps and counts its state."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise PredictionError(
            "LBFGS keeps a history whose length depends on the data. Predict with SGD, and add "
            "two copies of the parameters for each step of `history_size`"
        )
    for group in optimizer.param_groups:
        if group.get("capturable"):
            group["capturable"] = False  # It refuses meta tensors, and only moves a few scalars.

    def outside_the_optimizer(closure: Callable[[], Any]) -> Any:
        runner.in_optimizer, strategy.tracker.phase = False, "forward"
        loss = closure()
        runner.in_optimizer, strategy.tracker.phase = True, "optimizer"
        return loss

    def before_step(_: Optimizer, args: Any, kwargs: Any) -> Any:
        """Enter the optimizer's phase, but leave it while a closure runs the model."""
        runner.in_optimizer = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return None
        return args[:1], kwargs | {"closure": partial(outside_the_optimizer, closure)}

    def after_step(*_: Any) -> None:
        runner.in_optimizer = False
        strategy.after_optimizer_step()
        gc.collect()

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(after_step)
    strategy.tracker.follow(optimizer)


def _refuse_wrapper(wrapper: torch.nn.Module, *_: Any, **__: Any) -> NoReturn:
    raise PredictionError(
        f"the loop wraps the model in {type(wrapper).__name__}. Leave that line out, and pass "
        "`strategy` and `devices`"
    )


def _refuse_compile(*_: Any, **__: Any) -> NoReturn:
    raise PredictionError(
        "`torch.compile` changes what a step keeps. Leave it out, to predict the eager step"
    )
