"""Measuring the gap between two gradients, and saying what it looks like."""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

LENGTH = 2**16
ROUNDING = 5e-3  # In fp32, a deep network's gradient moves by up to about a tenth of this.
# bf16 keeps 8 bits, so each operation is off by up to 0.4%, and a network has dozens in a row.
ROUNDING_IN_16_BITS = 5e-2
_NEGLIGIBLE = 1e-3  # A layer with less of the gradient's length may hold nothing but rounding.


@dataclass(frozen=True)
class Gap:
    """How a gradient differs from the right one. Distances are fractions of the right length."""

    size: float
    factor: float  # The multiple of the right gradient that comes closest.
    turn: float  # What that multiple leaves over, as a fraction of the gradient's own length.
    layers: dict[str, float]  # The same distance for each layer that is not negligible.

    def wrong_layers(self, rounding: float) -> list[str]:
        """Name the layers whose gap is too large to be rounding."""
        # One layer has fewer values than the model, so its rounding evens out less.
        return [layer for layer, gap in self.layers.items() if gap > 10 * rounding]

    def exceeds(self, rounding: float) -> bool:
        return self.size > rounding or bool(self.wrong_layers(rounding))


def measure_gap(gradient: Mapping[str, Tensor], right: Mapping[str, Tensor]) -> Gap:
    """Compare flat gradients, by their weights' names. A missing one counts as zero."""
    # For each layer, the 2 x 2 matrix of the dot products between the two gradients.
    products: dict[str, Tensor] = {}
    for name in {**right, **gradient}:
        zeros = torch.zeros_like(right[name] if name in right else gradient[name])
        pair = torch.stack([gradient.get(name, zeros).double(), right.get(name, zeros).double()])
        layer = name.rpartition(".")[0] or name
        products[layer] = products.get(layer, 0) + pair @ pair.T
    (own, across), (_, reference) = torch.stack([*products.values()]).sum(0).tolist()
    layers = {}
    for layer, matrix in products.items():
        (a, b), (_, c) = matrix.tolist()
        if max(a, c) > _NEGLIGIBLE**2 * reference:
            layers[layer] = _root((a - 2 * b + c) / (c or a))
    return Gap(
        size=_root((own - 2 * across + reference) / reference),
        factor=across / reference,
        turn=_root(1 - across**2 / (own * reference)) if own else 0.0,
        layers=layers,
    )


def _root(square: float) -> float:
    return math.sqrt(max(square, 0))  # Rounding can take it just below zero.


def describe_factor(factor: float) -> str:
    """Write "1/8 of" or "4 times", to stand before "one device's gradient"."""
    if 0 < factor < 0.75 and math.isclose(1 / factor, round(1 / factor), rel_tol=0.01):
        return f"1/{round(1 / factor)} of"
    return f"{factor:.3g} times"


def compress(parts: Iterable[Tensor]) -> Tensor:
    """Fold tensors of any size into one vector of `LENGTH` numbers. This is a count sketch.

    The values are laid end to end, given random signs, cut into rows, and the rows are added. That
    is linear, so the average of compressed gradients is the compressed average. The signs make
    values that land in one place cancel as often as they add up, so distances are kept to about
    half a percent. Up to `LENGTH` values, nothing collides and they are exact.
    """
    generator, offsets = torch.Generator().manual_seed(0), random.Random(0)
    signs = torch.randint(2, (2 * LENGTH,), generator=generator).double() * 2 - 1
    folded, position = torch.zeros(LENGTH, dtype=torch.float64), 0
    for part in parts:
        rest = (torch.view_as_real(part) if part.is_complex() else part).detach().flatten()
        while len(rest):
            row, rest = rest[: LENGTH - position], rest[LENGTH - position :]
            start = offsets.randrange(LENGTH)  # Other signs for each row, since rows can be alike.
            folded[position : position + len(row)] += row * signs[start : start + len(row)]
            position = (position + len(row)) % LENGTH
    return folded


def distance(gradient: Tensor, reference: Tensor) -> float:
    """Return the length of the difference, as a fraction of the reference's length."""
    return ((gradient - reference).norm() / reference.norm()).item()


def percent(fraction: float) -> str:
    return f"{fraction:.1%}" if 0.0005 <= fraction < 0.02 else f"{fraction:.0%}"
