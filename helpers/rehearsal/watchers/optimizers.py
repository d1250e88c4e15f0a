"""Watching optimizers, their weights and their schedulers."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from helpers.rehearsal import events
from helpers.rehearsal.watchers.state import Training, is_called_by_user, plain_name, users_line
from helpers.rehearsal.watchers.weights import describe_gradient, gradient_length
from helpers.usercode.tensors import digest, tensors_in


class Optimizers:
    """Sends a `Step` event, with the weights and learning rates, after each optimizer step."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._schedulers: list[lr_scheduler.LRScheduler] = []
        self._scheduled_by_library = False
        self._steps: Counter[Optimizer] = Counter()
        self._digests_before: dict[Tensor, int] = {}
        self._latest_digests: dict[Tensor, int] = {}
        # For each optimizer, a weight whose gradient has not been cleared since its last step.
        self._uncleared: dict[Optimizer, Tensor] = {}
        self._added_to: set[Optimizer] = set()  # Those for which a backward pass has followed.
        self._open_steps = 0  # ZeroRedundancyOptimizer's step calls that of an inner optimizer.
        self._state_before: int | None = None
        self._in_ddp: set[Tensor] = set()  # The weights whose gradients a DDP averages.
        patches = training.patches
        patches.after(Optimizer, "add_param_group", training.optimizers.add)
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            patches.after(kind, "__init__", self._schedulers.append)
        patches.before(lr_scheduler.LRScheduler, "step", self._see_scheduler_step)
        patches.before(lr_scheduler.ReduceLROnPlateau, "step", self._see_plateau_step)
        patches.after(torch.nn.parallel.DistributedDataParallel, "__init__", self._see_ddp)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self._training.before_fetch.append(self._look_for_a_step_by_hand)
        self._training.before_backward += [self._look_for_a_step_by_hand, self._look_for_clearing]

    def _look_for_clearing(self) -> None:
        for optimizer, weight in list(self._uncleared.items()):
            if describe_gradient(weight) != "nonzero":
                del self._uncleared[optimizer]
        self._added_to = set(self._uncleared)

    def _follow_gradient(self, optimizer: Optimizer) -> None:
        """Pick a gradient by which to see whether the script clears them before the next step."""
        # It must belong to a model's own weight. A script that keeps fp32 copies of its weights
        # overwrites their gradients, and need not clear them.
        names = self._names()
        self._added_to.discard(optimizer)
        self._uncleared.pop(optimizer, None)
        for weight in _weights_of(optimizer):
            if weight in names and describe_gradient(weight) == "nonzero":
                self._uncleared[optimizer] = weight
                return

    def _look_for_a_step_by_hand(self) -> None:
        """Count a change of weights as a step, if the script has no optimizer.

        Such a script updates them itself, as in `p.data -= lr * p.grad`.
        """
        if self._training.optimizers or self._steps:
            return
        training, before = self._training, self._latest_digests
        names = {weight: name for weight, name in self._names().items() if weight.requires_grad}
        now = self._latest_digests = {weight: digest(weight) for weight in names}
        self._digests_before = now | self._digests_before
        if training.backwards_since_step and any(before.get(w, now[w]) != now[w] for w in now):
            training.steps, training.backwards_since_step = training.steps + 1, 0
            weights = self._describe_weights(list(names))
            # The gradients have been cleared by now.
            weights = [replace(weight, gradient="nonzero") for weight in weights if weight.owned]
            training.send(events.Step(0, None, [], weights, []))

    def _see_ddp(self, wrapper: torch.nn.Module) -> None:
        self._in_ddp.update(weight for weight in wrapper.parameters() if weight.requires_grad)

    def _see_scheduler_step(self, *_: object, **__: object) -> None:
        self._scheduled_by_library = not is_called_by_user()

    def _see_plateau_step(
        self, _scheduler: object, metrics: float, *_: object, **__: object
    ) -> None:
        self._training.send(events.Plateau(float(torch.as_tensor(metrics).detach()), users_line()))

    def _only_creates_state(self, optimizer: Optimizer) -> bool:
        """Return whether this step only creates the optimizer's state, and trains nothing."""
        # To have a state to load into, `distributed.checkpoint` makes a step with a rate of 0.
        is_zero = all(group.get("lr") == 0 for group in optimizer.param_groups)
        return is_zero and not self._training.models

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._open_steps += 1
        if self._only_creates_state(optimizer):
            return
        if self._open_steps == 1:
            self._training.note_saves()
            self._state_before = _digest_state(optimizer)
            self._digests_before |= {w: digest(w) for w in _weights_of(optimizer)}

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._open_steps -= 1
        if self._open_steps or self._only_creates_state(optimizer):
            return
        training, groups = self._training, optimizer.param_groups
        self._steps[optimizer] += 1
        training.steps, training.backwards_since_step = max(self._steps.values()), 0
        # By the groups, because accelerate and Lightning wrap the optimizer.
        schedulers = [s for s in self._schedulers if s.optimizer.param_groups is groups]
        lengths = (getattr(s, name, None) for s in schedulers for name in ("T_max", "total_steps"))
        step = events.Step(
            optimizer=list(self._steps).index(optimizer),
            line=users_line(),
            learning_rates=[float(g["lr"]) for g in groups if g.get("lr") is not None],
            weights=self._describe_weights(_weights_of(optimizer)),
            schedule_positions=[scheduler.last_epoch for scheduler in schedulers],
            schedule_length=next(filter(None, lengths), None),
            scheduled_by_library=self._scheduled_by_library,
            reused_gradients=optimizer in self._added_to,
            state_before=self._state_before,
            state_after=_digest_state(optimizer),
        )
        training.send(step)
        self._follow_gradient(optimizer)
        # A script may get its gradients without `backward`, where a rehearsal usually stops.
        if training.steps >= (training.plan.stop_after or training.plan.steps + 1):
            training.end(events.Stopped())

    def _describe_weights(self, owned: list[Tensor]) -> list[events.Weight]:
        """Describe an optimizer's weights, and then the trainable ones that no optimizer owns."""
        names = self._names()
        anyones = {weight for other in self._training.optimizers for weight in _weights_of(other)}
        # A model in eval mode, such as a perceptual loss, is not meant to be trained.
        ownerless = {
            weight: None
            for model in self._training.models
            for layer in model.modules()
            for weight in layer.parameters(recurse=False)
            if layer.training and weight.requires_grad and weight not in anyones
        }
        described = []
        for position, weight in enumerate([*owned, *ownerless]):
            now = digest(weight)
            described.append(
                events.Weight(
                    name=names.get(weight, f"parameter {position}"),
                    digest=now,
                    dtype=str(weight.dtype).removeprefix("torch."),
                    before=self._digests_before.get(weight, now),
                    gradient=describe_gradient(weight),
                    gradient_length=gradient_length(weight),
                    owned=position < len(owned),
                    in_model=weight in names,
                    sharded=_is_sharded(weight),
                    in_ddp=weight in self._in_ddp,
                )
            )
            self._digests_before[weight] = now
        return described

    def _names(self) -> dict[Tensor, str]:
        """Name each weight. A second model's names start with its class, if they would clash."""
        names: dict[Tensor, str] = {}
        for number, model in enumerate(self._training.models):
            own = {w: plain_name(name) for name, w in model.named_parameters() if w not in names}
            if not set(names.values()).isdisjoint(own.values()):
                prefix = f"{type(getattr(model, 'module', model)).__name__} (model {number + 1})"
                own = {weight: f"{prefix}.{name}" for weight, name in own.items()}
            names.update(own.items())
        return names


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [w for w in weights if w.requires_grad and not torch.nn.parameter.is_lazy(w)]


def _digest_state(optimizer: Optimizer) -> int | None:
    """Return a digest of the optimizer's state, or None if it has none."""
    # A state is loaded whole or not at all, so that of a few weights is enough.
    states = [optimizer.state[w] for w in _weights_of(optimizer) if optimizer.state.get(w)]
    tensors = [t for state in states[:4] for t in tensors_in(state)]
    return hash(tuple(sorted(digest(t) for t in tensors))) if tensors else None


def _is_sharded(weight: Tensor) -> bool:
    if hasattr(weight, "_is_flat_param") or hasattr(weight, "_fsdp_flattened"):  # FSDP1's marks.
        return True
    return any(not placement.is_replicate() for placement in getattr(weight, "placements", ()))
