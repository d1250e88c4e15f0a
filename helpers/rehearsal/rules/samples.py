"""Rules about which samples the ranks get, and in what order."""

from collections.abc import Hashable, Sequence
from itertools import takewhile

import numpy as np

from helpers.findings import rules
from helpers.findings.codes import Finding, finding
from helpers.rehearsal import events
from helpers.rehearsal.rules.sizes import main_forward
from helpers.rehearsal.run import Log, Run

_AFTER_A_VALIDATION = (events.Backward, events.Finished)


def first_epochs(ranks: list[Log]) -> list[tuple[events.Epoch, ...]]:
    """List each data set's first epoch on every rank. It is empty if some rank has no loader."""
    firsts = ([epochs[0] for epochs in log.trained_epochs()] for log in ranks)
    return list(zip(*firsts, strict=False))


def fingerprints(ranks: list[Log], epochs: Sequence[events.Epoch]) -> set[int | None]:
    return {
        next((f.digest for f in log.of(events.Fingerprint) if f.dataset == epoch.dataset), None)
        for log, epoch in zip(ranks, epochs, strict=True)
    }


def can_be_compared(ranks: list[Log]) -> bool:
    indexed = [epochs for epochs in first_epochs(ranks) if epochs[0].indices is not None]
    return all(None not in fingerprints(ranks, epochs) for epochs in indexed)


def seen_by_each_rank(ranks: list[Log], dataset: int = 0) -> list[Sequence[Hashable]]:
    """List each rank's samples, so that equal entries are equal samples.

    These are a whole epoch's indices if the ranks have the same data set. Otherwise they are
    digests: of a whole epoch if that could be read, and else of what was trained on.
    """
    if not (loaders := first_epochs(ranks)):
        return [
            [row for b in log.backwards() if b.forwards for row in main_forward(b).rows]
            for log in ranks
        ]
    epochs = loaders[dataset]
    is_indexed = all(epoch.indices is not None for epoch in epochs)
    indices = [np.asarray(epoch.indices).tolist() for epoch in epochs]
    if is_indexed and len(found := fingerprints(ranks, epochs)) == 1 and None not in found:
        return list(indices)
    wholes = [log.whole_epoch(log.trained_epochs()[dataset]) for log in ranks]
    if all(wholes):
        return [whole.samples for whole in wholes if whole]
    if is_indexed:
        return [[(rank, index) for index in own] for rank, own in enumerate(indices)]
    return [_order(log, epoch) for log, epoch in zip(ranks, epochs, strict=True)]


def about_samples(run: Run) -> list[Finding]:
    """Report shared or padded samples, a repeated order, and a score from one rank's share."""
    ranks = run.ranks()
    found = _same_samples(ranks) or _same_in_workers(ranks[0])
    found += _same_order(ranks) + _partial_score(ranks)
    padded = [epoch for epoch in ranks[0].of(events.Epoch) if epoch.padded_from]
    for samples, line in {epoch.padded_from or 0: epoch.line for epoch in padded}.items():
        found += rules.duplicated_samples(samples, len(ranks), line=line)
    return found


def _same_samples(ranks: list[Log]) -> list[Finding]:
    """Report ranks that train on the same samples, in the same order or in another."""
    if not (loaders := first_epochs(ranks)):
        forwards = ranks[0].forwards()
        line = forwards[0].line if forwards else None
        fix = "Give each rank its own part of the data, or draw the samples with seed + rank."
        found = rules.same_samples(seen_by_each_rank(ranks), line=line)
        return [one.with_fix(fix) for one in found]
    found = []
    for number, epochs in enumerate(loaders):
        epoch = epochs[0]
        seen = seen_by_each_rank(ranks, number)
        repeats_itself = len(set(seen[0])) < len(seen[0])
        # A sampler for repeated augmentation gives some samples to several ranks on purpose.
        if epoch.source == "sampler" and repeats_itself and seen[0] not in seen[1:]:
            continue
        in_step = rules.same_samples(seen, source=epoch.source, line=epoch.line)
        for one in in_step or ([] if epoch.source == "weighted" else _overlap(seen, epoch)):
            found.append(one.with_fix(_why_samplers_overlap(epochs) or one.fix))
    return found


def _why_samplers_overlap(epochs: Sequence[events.Epoch]) -> str:
    """Return the fix for ranks whose DistributedSamplers overlap, or "" if they use none."""
    if not (samplers := [epoch.sampler for epoch in epochs if epoch.sampler]):
        return ""
    if len({sampler["rank"] for sampler in samplers}) < len(samplers):
        return "Several ranks give DistributedSampler the same `rank`. Leave that argument out."
    for name in ("seed", "epoch"):
        if len({sampler[name] for sampler in samplers}) > 1:
            return f"The ranks give DistributedSampler a different {name}. Give all the same one."
    return (
        "The samplers agree, so the data set differs between the ranks. If you split or shuffle "
        "it, as random_split does, use one seed for all ranks."
    )


def _overlap(seen: list[Sequence[Hashable]], epoch: events.Epoch) -> list[Finding]:
    """Find ranks that share samples in different orders, as with `shuffle=True` and no sampler."""
    if any(len(set(own)) < len(own) for own in seen):
        return []  # Drawn with replacement, or samples that look alike.
    total, distinct = sum(map(len, seen)), len(set().union(*seen))
    # Padding repeats samples too, but only to fill the ranks' last batches.
    padding = max(len(seen) - 1, (epoch.last_batch or 0) * len(seen) - 1)
    whole_copies = distinct == len(seen[0]) > len(seen) and len(seen) > 1
    if not whole_copies and total - distinct <= max(padding, total // 20):
        return []
    problem = (
        f"The ranks share samples: of the {total:,} that they read in an epoch, {distinct:,} are "
        "distinct."
    )
    fix = "Give the DataLoader sampler=DistributedSampler(dataset), with one seed for all ranks."
    if not whole_copies and epoch.dataset_length and 2 * len(seen[0]) <= epoch.dataset_length + 1:
        fix = "Each rank reads only a share, but of another order or split. Seed that alike on all."
    elif epoch.source == "stream":
        fix = "Shard the stream by dist.get_rank(), and shuffle it with one seed for all ranks."
    return [finding("same-samples", problem, fix, line=epoch.line)]


def _same_in_workers(log: Log) -> list[Finding]:
    """Report a stream that gives each of the loader's workers the same samples."""
    for epoch, *_ in log.trained_epochs():
        batches = [batch for batch in log.trained_batches() if batch.epoch == epoch.number][:2]
        if epoch.source != "stream" or len({batch.worker for batch in batches}) < 2:
            continue
        if batches[0].samples == batches[1].samples and len(set(batches[0].samples)) > 1:
            problem = (
                f"Workers 0 and 1 of the DataLoader yield the same {batches[0].size} samples, so "
                "each batch is trained on once for each worker."
            )
            fix = "In the IterableDataset's __iter__, shard by get_worker_info().id too."
            return [finding("same-samples", problem, fix, line=epoch.line)]
    return []


def _same_order(ranks: list[Log]) -> list[Finding]:
    """Report a second epoch that has the order of the first."""
    found = []
    for passes in zip(*(log.trained_epochs() for log in ranks), strict=False):
        first = passes[0][0]
        if min(map(len, passes)) < 2 or not (first.shuffled or first.source == "stream"):
            continue
        pairs = [
            list(zip(_order(log, own[0]), _order(log, own[1]), strict=False))
            for log, own in zip(ranks, passes, strict=True)
        ]
        # A few samples could repeat by chance, and constant dummy data always do.
        if any(a != b for own in pairs for a, b in own) or len(set().union(*pairs)) < 8:
            continue
        problem = (
            f"The loader is shuffled, but its second epoch has the order of its first: "
            f"{len(pairs[0]):,} samples of rank 0 come in the same batches again."
        )
        fix = "Add the epoch to the seed of the shuffle. Do not reset that seed between epochs."
        if first.sampler and not ranks[0].observed("set_epoch"):
            fix = "Call sampler.set_epoch(epoch) before each epoch."
        elif first.sampler:
            fix = (
                f"set_epoch is called, but this loader's sampler was at epoch "
                f"{first.sampler['epoch']} both times. Give this sampler each epoch's number."
            )
        elif not first.shuffled:
            problem = "The stream gives its samples in the same order in each epoch."
            fix = "If it is meant to shuffle, give it a new seed in each epoch."
        severity = None if first.shuffled else "note"
        found.append(finding("same-order", problem, fix, line=first.line, severity=severity))
    return found


def _order(log: Log, epoch: events.Epoch) -> list[int]:
    if epoch.indices is not None:
        return epoch.indices.tolist()
    return [row for b in log.trained_batches() if b.epoch == epoch.number for row in b.samples]


def _partial_score(ranks: list[Log]) -> list[Finding]:
    """Find a validation that is shared out, and whose results the ranks never put together."""
    log = ranks[0]
    for epoch in (epoch for epoch in log.validations() if _is_a_share(epoch, ranks[1:])):
        rest = log.entries[log.position_of(epoch) :]
        after = Log(list(takewhile(lambda e: type(e) not in _AFTER_A_VALIDATION, rest)))
        # Ranks that each write their results may combine them through those files.
        through_files = any(other.of(events.Wrote) for other in ranks[1:])
        if len(after.entries) == len(rest) or after.of(events.Combined):
            continue
        problem = (
            f"Rank 0 evaluates only its share of the data, {len(_order(log, epoch)):,} samples, "
            "and no collective adds the other ranks' results. So its score is that of the share."
        )
        saved = [w.path.name for w in after.of(events.Wrote) if events.is_checkpoint(w.path)]
        if saved:
            problem += f" It then saves `{saved[0]}`, which that score may have chosen."
        fix = "all_reduce the sum and the count before you use the score."
        severity = None if saved and not through_files else "note"
        return [finding("partial-score", problem, fix, line=epoch.line, severity=severity)]
    return []


def is_score_combined(ranks: list[Log]) -> bool:
    """Return whether a validation is shared out, and the ranks do reduce or gather something."""
    epochs = ranks[0].evaluated_epochs()
    return any(_is_a_share(epoch, ranks[1:]) for epoch in epochs) and not _partial_score(ranks)


def _is_a_share(epoch: events.Epoch, others: list[Log]) -> bool:
    """Return whether rank 0 read only a part of the data set in this epoch."""
    if epoch.indices is None:
        return False
    if epoch.shared_out:
        return len(epoch.indices) < epoch.shared_out
    passes = (other for log in others for other in log.of(events.Epoch))
    twins = [other for other in passes if (other.line, other.number) == (epoch.line, epoch.number)]
    return any(e.indices is not None and not np.isin(e.indices, epoch.indices).any() for e in twins)
