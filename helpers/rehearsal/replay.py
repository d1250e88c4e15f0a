"""What a rank records of its first optimizer step, and what a later run needs to repeat it."""

import io
import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from helpers.comparing.noise import Shapes


@dataclass(frozen=True)
class Piece:
    """The part of a flattened weight or gradient that one rank holds."""

    name: str
    start: int
    values: Tensor


@dataclass
class LossTerm:
    """A mean or a sum over the batch, through which the gradient flowed."""

    site: tuple[str, int]
    line: str | None
    is_mean: bool
    count: float  # Its items: samples, tokens, or the sum of their class weights.
    value: float
    coefficient: float = 0.0  # The gradient that reached it.

    @property
    def weight_of_an_item(self) -> float:
        return self.coefficient / self.count if self.is_mean else self.coefficient

    @property
    def weight_as_a_mean(self) -> float:
        return self.weight_of_an_item * self.count


@dataclass
class FirstLayerInput:
    """Enough of what entered the model to tell whether two runs had the same samples there."""

    squares: float = 0.0  # Their sum, for floats. Padding with zeros adds nothing.
    counts: Counter[int] = field(default_factory=Counter)  # How often each token came.


@dataclass
class Record:
    """One rank's first step."""

    weights: list[Piece] = field(default_factory=list)  # With the buffers, before the step.
    digests: dict[tuple[str, int], int] = field(default_factory=dict)  # By piece, on every rank.
    gradient: list[Piece] = field(default_factory=list)  # As the optimizer got it.
    unclipped: list[Piece] | None = None  # As the last clipping got it.
    clipping_norm: float | None = None  # The length that this clipping measured.
    clipped_early: bool = False  # Whether a backward pass followed a clipping.
    rescaled: float = 1.0  # By what the script multiplied the gradient after its backward passes.
    passes: int = 0  # Backward passes.
    # The packed samples of each batch that was fetched, for each data set, in order of first use.
    batches: dict[int, list[bytes | None]] = field(default_factory=dict)
    # With no loader: for each backward pass, the tensors that entered the models and the loss.
    tensors: list[list[Tensor]] = field(default_factory=list)
    terms: list[LossTerm] = field(default_factory=list)
    entered: FirstLayerInput = field(default_factory=FirstLayerInput)
    noise: Shapes = field(default_factory=dict)
    has_other_noise: bool = False  # Whether it drew numbers that another run cannot repeat.
    in_16_bits: bool = False
    activation_bytes: int = 0
    obstacle: str = ""  # Why it cannot be compared, if so.

    def micro_batches(self) -> int:
        return min([self.passes, *map(len, self.batches.values())])


@dataclass(frozen=True)
class Replay:
    """A first step that starts from `weights`, and in which every micro-batch is the same one."""

    weights: dict[str, Tensor]
    batches: dict[int, list[bytes]]  # For each data set, the packed batches that are joined.
    tensors: list[Tensor]  # With no loader, these stand in for a `Record`'s.
    samples: int  # In all of them.
    noise: Shapes


def assemble(ranks: Sequence[Sequence[Piece]]) -> dict[str, Tensor]:
    """Join the ranks' pieces into whole flat tensors. Of copies, the first rank's counts."""
    parts: dict[str, dict[int, Tensor]] = {}
    for piece in (piece for pieces in ranks for piece in pieces):
        parts.setdefault(piece.name, {}).setdefault(piece.start, piece.values)
    return {name: torch.cat([own[at] for at in sorted(own)]) for name, own in parts.items()}


class _SamplePickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        # A sample is often a view of the whole data set, all of which pickle would store.
        if type(value) is Tensor and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pack_samples(samples: object) -> bytes | None:
    """Copy a batch's samples before `collate_fn` can change them. None if pickle refuses."""
    try:
        _SamplePickler(file := io.BytesIO()).dump(samples)
    except Exception:
        return None
    return file.getvalue()


def join_samples(packed: Sequence[bytes], are_lists: bool) -> Any:
    """Make one batch of several. A data set may return whole batches in place of samples."""
    batches = [pickle.loads(batch) for batch in packed]
    if are_lists:
        return [sample for batch in batches for sample in batch]
    return tree_map(_concatenate, *batches)


def _concatenate(*parts: Any) -> Any:
    if getattr(parts[0], "ndim", 0) == 0:
        return parts[0]
    return torch.cat(parts) if torch.is_tensor(parts[0]) else np.concatenate(parts)
