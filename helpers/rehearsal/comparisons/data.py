"""Holding an epoch's samples, over all ranks, against one device's and against the validation's."""

from collections.abc import Iterator, Sequence

from helpers.findings.codes import Finding, finding
from helpers.rehearsal import events
from helpers.rehearsal.rules.samples import fingerprints, first_epochs
from helpers.rehearsal.rules.sizes import Sizes
from helpers.rehearsal.run import Log, Run


def missed_samples(run: Run, sizes: Sizes, one_device: Run | None) -> list[Finding]:
    """Find samples that one device reads, or that the sampler was given, and no rank gets."""
    loading = [log for log in run.ranks() if log.trained_batches()]
    alone = first_epochs(one_device.ranks()) if one_device else []
    for number, epochs in enumerate(first_epochs(loading)):
        counts = [_count(log, number) for log in loading]
        if None in counts:
            continue
        read, whose = sum(filter(None, counts)), "the data set's {:,} samples"
        total = epochs[0].shared_out or 0
        if one_device and alone[number:] and (_count(one_device.ranks()[0], number) or 0) > total:
            total = _count(one_device.ranks()[0], number) or 0
            whose = "the {:,} samples that one device reads"
        # Less than a step may be dropped on purpose, and by each worker of a stream.
        workers = {batch.worker for batch in loading[0].trained_batches()}
        step = sizes.global_batch
        if total - read < step * (len(workers) if epochs[0].source == "stream" else 1):
            continue
        problem = (
            f"In an epoch the ranks together read {read:,} of {whose.format(total)}. No rank "
            "trains on the rest."
        )
        fix = (
            "Share the data out exactly once, among the ranks that there are. Leave num_replicas "
            "and rank to DistributedSampler. If a library shares out the loader, as accelerate's "
            "prepare() does, take no share yourself."
        )
        return [finding("missed-samples", problem, fix, line=epochs[0].line)]
    return []


def _count(log: Log, dataset: int) -> int | None:
    """Count a rank's samples in a whole epoch. None if its end was not seen."""
    epochs = log.trained_epochs()[dataset]
    if epochs[0].indices is not None:
        return len(epochs[0].indices) if epochs[0].length else None
    whole = log.whole_epoch(epochs)
    return len(whole.samples) if whole else None


def validation_leak(run: Run) -> list[Finding]:
    """Find validation samples that a rank keeps out of its own training, and another trains on.

    One device has only its own split. So a script that validates on its training data on purpose
    is not reported: there, each rank trains on its own validation samples too.
    """
    ranks = run.ranks()
    if len(ranks) < 2 or not (loaders := first_epochs(ranks)):
        return []
    for trained, validated, line in _ways_to_match(ranks, loaders[0]):
        everything, held_out = set().union(*trained), set().union(*validated)
        leaked = len(everything & held_out)
        own = sum(len(mine & held) for mine, held in zip(trained, validated, strict=True))
        # Real data has a few duplicates. A split that differs by rank leaks a third or more.
        if leaked and 10 * leaked >= len(held_out) and 4 * len(ranks) * own <= leaked:
            problem = (
                f"The ranks split the data differently: {leaked:,} of the {len(held_out):,} "
                "validation samples are trained on by another rank. So the score is too good."
            )
            fix = (
                "Seed the split alike on all ranks, as with random_split(..., generator="
                "torch.Generator().manual_seed(seed)). Give each rank its own seed only afterwards."
            )
            return [finding("validation-leak", problem, fix, line=line)]
    return []


def can_see_a_leak(run: Run) -> bool:
    """Return False if the ranks' data sets differ, and were too large to be read in full."""
    ranks = run.ranks()
    if (
        len(ranks) < 2
        or not (loaders := first_epochs(ranks))
        or not any(map(Log.validations, ranks))
    ):
        return True
    are_alike = loaders[0][0].indices is not None and len(fingerprints(ranks, loaders[0])) == 1
    return are_alike or any(_ways_to_match(ranks, loaders[0]))


def _ways_to_match(
    ranks: list[Log], epochs: Sequence[events.Epoch]
) -> Iterator[tuple[list[set[int]], list[set[int]], str | None]]:
    """Yield each rank's training and validation samples, by index and by content.

    Indices match across two transforms of the same files. Contents match across copies.
    """
    validations = [log.validations() for log in ranks]
    for kind in dict.fromkeys((e.line, e.dataset_length) for own in validations for e in own):
        chosen = [[e for e in own if (e.line, e.dataset_length) == kind] for own in validations]
        is_one_set = kind[1] is not None and kind[1] == epochs[0].dataset_length
        if is_one_set and len(fingerprints(ranks, epochs)) == 1:
            indices = [_indices(log.trained_epochs()[0]) for log in ranks]
            yield indices, [*map(_indices, chosen)], kind[0]
        trained = [log.whole_epoch(log.trained_epochs()[0]) for log in ranks]
        held = [log.whole_epoch(own) for log, own in zip(ranks, chosen, strict=True)]
        if all(trained) and any(held):
            yield [*map(_contents, trained)], [*map(_contents, held)], kind[0]


def _indices(epochs: list[events.Epoch]) -> set[int]:
    return {index for e in epochs if e.indices is not None for index in e.indices.tolist()}


def _contents(whole: events.WholeEpoch | None) -> set[int]:
    return set(whole.samples) if whole else set()
