"""Reading the records of a first step: its shares, its gradient and the terms of its loss."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from textwrap import shorten

from torch import Tensor

from helpers.comparing.gaps import Gap, measure_gap
from helpers.findings.outcome import CannotCheck
from helpers.rehearsal.replay import LossTerm, Record, Replay, assemble
from helpers.rehearsal.run import Run


@dataclass(frozen=True)
class StepPair:
    """The same step on the ranks and on one device."""

    ranks: list[Record]
    one: Record
    replay: Replay
    gap: Gap  # Before clipping, which would hide a wrong scale.


@dataclass(frozen=True)
class Share:
    """One micro-batch of one rank."""

    batches: dict[int, bytes]  # Its packed samples, from each data set.
    tensors: list[Tensor]  # With no loader.


def shares_of(ranks: list[Record]) -> list[Share]:
    """List the step's micro-batches, over all ranks."""
    loading = [record for record in ranks if record.batches]
    if not loading:
        shares = [Share({}, tensors) for record in ranks for tensors in record.tensors if tensors]
        if not shares:
            raise CannotCheck("no DataLoader and no model's input showed the step's samples")
        return shares
    shares, keys = [], list(loading[0].batches)
    for record in loading:
        # A loader may have read ahead. And accelerate can load on rank 0 for all the ranks.
        used = record.passes * len(ranks) // len(loading)
        for packed in list(zip(*record.batches.values(), strict=False))[:used]:
            if None in packed or len(packed) != len(keys):
                raise CannotCheck("the samples cannot be pickled, or the ranks have other loaders")
            shares.append(Share(dict(zip(keys, packed, strict=True)), []))  # type: ignore[arg-type]
    return shares


def records_of(run: Run, who: str) -> list[Record]:
    """Return each rank's first step, or raise `CannotCheck` with why `who` has none."""
    records = [run.records.get(log.pid) for log in run.ranks()]
    if records and all(records):
        if obstacle := next((r.obstacle for r in records if r and r.obstacle), None):
            raise CannotCheck(obstacle)
        return [record for record in records if record]
    if run.stopped_early:
        raise CannotCheck(f"{run.stopped_early} ended the rehearsal")
    if found := run.crash():
        crash = found[1]
        what = shorten(f"{crash.kind}: {crash.text}".strip(": "), 160)
        raise CannotCheck(f"{who} stopped{f' at {crash.line}' if crash.line else ''} with {what}")
    raise CannotCheck(f"{who} made no step with a torch.optim.Optimizer")


def unclipped(records: list[Record]) -> dict[str, Tensor]:
    return assemble([r.gradient if r.unclipped is None else r.unclipped for r in records])


def gap_from_multiple(pair: StepPair, factor: float) -> Gap:
    right = {name: factor * part for name, part in unclipped([pair.one]).items()}
    return measure_gap(unclipped(pair.ranks), right)


def is_usable(gradient: dict[str, Tensor]) -> bool:
    return 0 < sum(part.double().square().sum().item() for part in gradient.values()) < math.inf


def is_near(value: float, other: float, fraction: float = 0.01) -> bool:
    return math.isclose(value, other, rel_tol=fraction)


def _by_site(terms: Iterable[LossTerm]) -> list[list[LossTerm]]:
    sites: dict[tuple[str, int], list[LossTerm]] = {}
    for term in terms:
        sites.setdefault(term.site, []).append(term)
    return list(sites.values())


def _same_terms(ranks: list[Record]) -> Iterable[list[LossTerm]]:
    """Yield each term of the loss, as it was in every micro-batch of every rank."""
    shares = len(shares_of(ranks))
    for terms in _by_site(term for record in ranks for term in record.terms):
        if len(terms) % shares == 0:  # One line may compute several terms.
            each = len(terms) // shares
            yield from (terms[position::each] for position in range(each))


def losses_agree(ranks: list[Record]) -> bool:
    return all(is_near(t.value, same[0].value, 1e-3) for same in _same_terms(ranks) for t in same)


def uneven_terms(ranks: list[Record]) -> list[LossTerm]:
    """Find a term whose items count for more in some micro-batches than in others."""
    for terms in _same_terms(ranks):
        if not all(is_near(t.weight_of_an_item, terms[0].weight_of_an_item, 1e-3) for t in terms):
            return terms
    return []


def counts_differ(terms: list[LossTerm]) -> bool:
    return len({term.count for term in terms}) > 1


def describe_uneven(uneven: list[LossTerm]) -> str:
    weights = [abs(term.weight_of_an_item) for term in uneven if term.coefficient]
    counts = [term.count for term in uneven]
    sizes = f"The batches have {min(counts):g} to {max(counts):g} tokens or other items. "
    return (
        f"{sizes if counts_differ(uneven) else ''}An item in one batch counts up to "
        f"{max(weights) / min(weights):.2f} times as much as one in another."
    )


def had_the_same_input(pair: StepPair) -> bool:
    """Return whether the same values entered the model. Padding may add more of one token."""
    ranks = [record.entered for record in pair.ranks]
    one = pair.one.entered
    repeats = pair.one.micro_batches()
    tokens = {token for entered in (*ranks, one) for token in entered.counts}
    differing = sum(
        repeats * sum(entered.counts.get(token, 0) for entered in ranks) != one.counts.get(token, 0)
        for token in tokens
    )
    squares = repeats * sum(entered.squares for entered in ranks)
    return differing <= 1 and is_near(squares, one.squares, 1e-6)


def unequal_weights(ranks: list[Record]) -> list[str]:
    """Name the weights with which the ranks started differently. A replay hides that."""
    copies = {(piece, digest) for record in ranks for piece, digest in record.digests.items()}
    versions = Counter(piece for piece, _ in copies)
    return list({piece[0]: None for piece in ranks[0].digests if versions[piece] > 1})
