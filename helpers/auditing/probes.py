"""The runs that an audit measures. They are launched in ranks, so a loss may use collectives."""

import contextlib
import math
import random
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from helpers.auditing.buffers import describe_state
from helpers.auditing.loading import Samples
from helpers.auditing.rare_labels import class_weights_seen
from helpers.auditing.steps import (
    Conditions,
    LayerStatistics,
    StepRunner,
    Trial,
    UserCode,
)
from helpers.emulation.devices import virtual_devices
from helpers.usercode.generators import seed_everything
from helpers.workers.collectives import record_collectives


@dataclass(frozen=True)
class FirstLook:
    """What a step on a few samples shows."""

    conditions: Conditions  # Under which later runs can be compared.
    flops_per_sample: float
    values_per_sample: dict[str, float]  # In each channel, for each BatchNorm that is training.
    unused: list[str]
    outside_parameters: int  # Trainable, used by the loss, and not the model's.
    shuffles_batch: bool  # With `randperm`, as mixup does.
    draws_single_numbers: bool  # As LayerDrop does.
    draws_outside_pytorch: bool  # From `random` or NumPy.


@dataclass(frozen=True)
class Gradient:
    vector: Tensor  # Compressed.
    unused: list[str]
    state: dict[str, float]  # After the step. See `buffers.describe_state`.
    gathers: bool  # The step calls all_gather.
    class_weights: list[float]  # See `rare_labels.class_weights_seen`.


@dataclass(frozen=True)
class OneDevice:
    plain: Tensor  # The compressed gradient.
    frozen: Tensor  # The same, with BatchNorm frozen at `statistics`.
    statistics: LayerStatistics


def first_look(code: UserCode, samples: Samples, in_fp32: bool) -> FirstLook:
    """Run a step on a few samples, to learn its cost, its randomness and what it leaves unused."""
    conditions = Conditions(in_fp32, period=len(samples))
    runner = StepRunner(code, conditions)
    outside = _count_outside_parameters(runner.loss(samples), runner.model)
    runner = StepRunner(code, conditions)
    runner.gradient(samples)
    after = random.random(), np.random.random()
    seed_everything(conditions.seed)
    draws_outside_pytorch = after != (random.random(), np.random.random())
    counts = runner.layers.values_per_channel
    values = {layer: count / len(samples) for layer, count in counts.items()}

    # Both runs below only refine what we know, so the audit goes on if the model refuses them.
    # The first shows which dimensions of the random draws grow with the batch.
    draws = {len(samples): runner.noise.shapes}
    if runner.noise.shapes:
        with contextlib.suppress(Exception):
            larger = StepRunner(code, conditions)
            larger.loss([*samples, samples[0]])
            draws[len(samples) + 1] = larger.noise.shapes
    conditions = replace(conditions, draws=draws)
    flops = 2 * sum(p.numel() for p in runner.model.parameters()) * len(samples)
    with contextlib.suppress(Exception), FlopCounterMode(display=False) as counter:
        StepRunner(code, conditions).loss(samples)
        flops = counter.get_total_flops() or flops

    shuffles = len(draws) > 1 and any(
        site[2] == "randperm" and all(shapes.get(site) == (n,) for n, shapes in draws.items())
        for site in runner.noise.shapes
    )
    return FirstLook(
        conditions=conditions,
        flops_per_sample=3 * flops / len(samples),  # Backward costs twice as much as forward.
        values_per_sample=values,
        unused=runner.unused(),
        outside_parameters=outside,
        shuffles_batch=shuffles,
        draws_single_numbers=any(math.prod(shape) == 1 for shape in runner.noise.shapes.values()),
        draws_outside_pytorch=draws_outside_pytorch,
    )


def _count_outside_parameters(loss: Tensor, model: nn.Module) -> int:
    """Count the trainable parameters that the loss uses and the model does not hold."""
    # Walk the autograd graph to its leaves. Each holds its tensor as `variable`.
    if not loss.requires_grad:
        raise ValueError("the loss has no gradient. Compute it from the model, with no detach()")
    own, outside = set(model.parameters()), 0
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            outside += isinstance(leaf, nn.Parameter) and leaf not in own
    return outside


def on_one_device(trial: Trial) -> OneDevice:
    """Return the gradient of all the samples as one batch, plain and with BatchNorm frozen."""
    runner = trial.runner()
    plain = frozen = runner.gradient(trial.samples)
    if statistics := runner.statistics:
        frozen = trial.under(statistics=statistics).runner().gradient(trial.samples)
    return OneDevice(plain, frozen, statistics)


def on_own_share(trial: Trial) -> Gradient:
    """Return this rank's gradient, before any averaging."""
    return _gradient(trial.runner(), trial.shares[dist.get_rank()])


def on_each_share(trial: Trial) -> list[Gradient]:
    """Take the shares in turn on one device, as gradient accumulation does."""
    return [_gradient(trial.runner(), share) for share in trial.shares]


def _gradient(runner: StepRunner, samples: Samples) -> Gradient:
    with record_collectives() as calls, class_weights_seen() as weights:
        vector = runner.gradient(samples)
    gathers = any(call.name == "all_gather" for call in calls)
    return Gradient(vector, runner.unused(), describe_state(runner.model), gathers, weights)


def under_data_parallel(trial: Trial) -> Tensor:
    runner = trial.runner()
    with virtual_devices(len(trial.shares)):
        return runner.gradient(trial.samples, nn.DataParallel(runner.model))


def with_other_rounding(trial: Trial) -> Tensor:
    """Repeat one device's run with another seed, and each weight changed in its last few bits.

    However far the gradient moves here, a gap of that size says nothing about the devices.
    """
    runner = trial.under(seed=1).runner()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in runner.model.parameters():
            if parameter.is_floating_point():
                parameter.mul_(1 + 2e-7 * torch.randn(parameter.shape, generator=generator))
    return runner.gradient(trial.samples)
