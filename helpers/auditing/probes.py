"""The experiments of an audit. Each runs in real ranks, so a loss may use collectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from helpers.auditing.loading import sample_bytes
from helpers.auditing.subject import Subject
from helpers.emulation.devices import virtual_devices
from helpers.emulation.randomness import random_state, random_state_kept
from helpers.emulation.shapes import tensors_in
from helpers.emulation.statistics import Statistics

MakeSubject = Callable[[], Subject]
_SKETCH = 2**16


@dataclass(frozen=True)
class FirstLook:
    flops_per_sample: float
    values_per_sample: dict[str, float]  # For each BatchNorm that is training.
    unused: list[str]
    random_layers: list[str]
    still_random: bool  # Even with those layers out of training mode.


@dataclass(frozen=True)
class Gradients:
    """A step's gradient, and sketches of it with every BatchNorm frozen."""

    plain: Tensor | None
    frozen: Tensor
    frozen_shares: list[Tensor]
    unused: list[str]
    statistics: dict[tuple[str, int], Statistics]


def first_look(make: MakeSubject, samples: list[Any]) -> FirstLook:
    subject = make()
    with subject.noting_random_layers() as random_layers:
        subject.gradient(samples)
    unused = subject.unused()
    subject.calm(random_layers)
    before = random_state()
    with FlopCounterMode(display=False) as counter:
        subject.value(samples)
    values = {name: count / len(samples) for name, count in subject.values_per_channel.items()}
    flops = 3 * counter.get_total_flops() / len(samples)  # Backward costs twice the forward pass.
    return FirstLook(flops, values, unused, random_layers, random_state() != before)


def on_one_device(make: MakeSubject, look: FirstLook, samples: list[Any]) -> Gradients:
    (subject := make()).calm(look.random_layers)
    plain = frozen = subject.gradient(samples)
    if statistics := dict(subject.statistics):
        subject.freeze(statistics)
        frozen = subject.gradient(samples)
    return Gradients(plain, _sketch(frozen), [], [], statistics)


def under_ddp(
    make: MakeSubject, look: FirstLook, shares: list[list[Any]], statistics: dict[Any, Statistics]
) -> Gradients:
    """Average by hand, as lesson 03 does: the wrapper would stop at an unused parameter."""
    (subject := make()).calm(look.random_layers)
    mine = shares[dist.get_rank()]
    plain = subject.gradient(mine)
    unused, frozen = subject.unused(), _sketch(plain)
    dist.all_reduce(plain)
    if statistics:
        subject.freeze(statistics)
        frozen = _sketch(subject.gradient(mine))
    sketches = [torch.empty_like(frozen) for _ in shares]
    dist.all_gather(sketches, frozen)
    mean = plain / len(shares) if dist.get_rank() == 0 else None
    return Gradients(mean, torch.stack(sketches).mean(0), sketches, unused, {})


def under_dp(
    make: MakeSubject, look: FirstLook, shares: list[list[Any]], statistics: dict[Any, Statistics]
) -> Gradients:
    (subject := make()).calm(look.random_layers)
    samples = [sample for share in shares for sample in share]
    with virtual_devices(len(shares)):
        wrapper = nn.DataParallel(subject.model)
        plain = frozen = subject.gradient(samples, wrapper)
        if statistics:
            subject.freeze(statistics)
            frozen = subject.gradient(samples, wrapper)
    sketches = [_sketch(subject.gradient(share)) for share in shares]
    return Gradients(plain, _sketch(frozen), sketches, [], {})


def explain_gap(
    make: MakeSubject, look: FirstLook, samples: list[Any], statistics: dict[Any, Statistics]
) -> tuple[str | None, bool]:
    """Return the first layer that mixes samples, if any, and whether the loss is a sum."""
    (subject := make()).calm(look.random_layers)
    subject.freeze(statistics)
    once, twice = subject.value(samples[:2]), subject.value(samples[:2] * 2)
    summed = once != 0 and abs(twice / once - 2) < 0.01

    # The largest sample stays in every batch, so that padding keeps the shapes equal.
    ranked = sorted(samples, key=sample_bytes, reverse=True)
    a, b, c = ranked[0], ranked[len(ranked) // 2], ranked[-1]
    runs = [_outputs(subject, batch) for batch in ([a, b, c], [a, a, c], [a, b, a])]
    for (name, base), (_, without_b), (_, without_c) in zip(*runs, strict=False):
        if base.shape == without_b.shape == without_c.shape and base.numel() > 1:
            noise = 1e-5 * base.abs().max()
            if (((base - without_b).abs() > noise) & ((base - without_c).abs() > noise)).any():
                return name, summed  # One value depends on two samples.
    return None, summed


def _outputs(subject: Subject, samples: list[Any]) -> list[tuple[str, Tensor]]:
    seen: list[tuple[str, Tensor]] = []
    subject.on_output = lambda name, output: seen.extend(
        (name, tensor.detach().clone())
        for tensor in tensors_in(output)
        if tensor.is_floating_point()
    )
    with random_state_kept():
        subject.value(samples)
    return seen


def _sketch(gradient: Tensor) -> Tensor:
    """Fold a long vector into a short one. Sums are kept exactly, and lengths very nearly."""
    rows = nn.functional.pad(gradient, (0, -len(gradient) % _SKETCH)).view(-1, _SKETCH)
    signs = torch.randint(2, (len(rows),), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (signs.to(rows.dtype) @ rows).double()
