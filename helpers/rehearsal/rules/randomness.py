"""Rules about random numbers that repeat between ranks, loader workers or epochs."""

from collections.abc import Iterator
from dataclasses import dataclass

from helpers.findings.codes import Finding, finding, most_serious_first
from helpers.rehearsal import events
from helpers.rehearsal.rules.sizes import Sizes, backwards_of_each_step
from helpers.rehearsal.run import Log, Run

_SEEDING = {
    "torch": "torch.manual_seed(seed + rank)",
    "np.random": "np.random.seed(seed + rank)",
    "random": "random.seed(seed + rank)",
    "own": "seed + rank as the seed of this generator",
}
_FIX_RANKS = "Once the model is built and the data is split, seed each rank differently: use {}."
_FIX_SHIFTED = (
    "A seed such as epoch + rank does this. Give each pair its own, as with "
    "seed + epoch * world_size + rank."
)
_FIX_OWN_GENERATOR = (
    "Each worker gets a copy of the data set, with its generator. Draw from PyTorch's generator "
    "instead, or seed yours from get_worker_info().seed in a worker_init_fn."
)
_FIX_SEED_ONCE = "Seed once, before the loop, or add the epoch and the step to the seed."


@dataclass(frozen=True)
class _Seen:
    """A draw, and who made it when."""

    draw: events.Draw
    rank: int
    time: int  # The epoch for a loader's draw, and otherwise the step.
    worker: int | None = None
    line: str | None = None


def about_randomness(run: Run, sizes: Sizes | None) -> list[Finding]:
    """Report repeated random numbers: at most one finding for the loader, and one for the step."""
    ranks = run.ranks()
    in_steps = _group([s for n, log in enumerate(ranks) for s in _step_draws(n, log)])
    in_loaders = _group([s for n, log in enumerate(ranks) for s in _loader_draws(n, log)])
    shared_out = sizes and sizes.strategy != "dp" and sizes.devices > 1
    global_batch = sum(sizes.shares) if sizes and shared_out else 0
    found = [*_in_loaders(in_loaders)][:1]
    found += most_serious_first(_in_steps(in_steps, len(ranks), global_batch))[:1]
    return [one for one in found if one.severity != "note"] or found


def ranks_repeat(run: Run) -> bool | None:
    """Return whether ranks repeat each other's draws of any kind. None if they drew nothing."""
    seen = [
        draw
        for rank, log in enumerate(run.ranks())
        for draw in (*_step_draws(rank, log), *_loader_draws(rank, log))
    ]
    return any(_repeats(draws, "rank") for draws in _group(seen)) if seen else None


def _step_draws(rank: int, log: Log) -> Iterator[_Seen]:
    steps = backwards_of_each_step(log)
    by_step = [{site: d for b in step[::-1] for site, d in b.draws.items()} for step in steps]
    for number, draws in enumerate(by_step):
        for site, draw in draws.items():
            # What is drawn only now and then, such as the first weights, may well be shared.
            if sum(site in others for others in by_step) > max(1, len(steps) // 2):
                yield _Seen(draw, rank, number, line=draw.line)


def _loader_draws(rank: int, log: Log) -> Iterator[_Seen]:
    for epochs in log.trained_epochs()[:1]:
        for number, epoch in enumerate(epochs):
            for batch in log.trained_batches():
                for draw in batch.draws if batch.epoch == epoch.number else []:
                    yield _Seen(draw, rank, number, batch.worker, epoch.line)


def _group(seen: list[_Seen]) -> list[list[_Seen]]:
    by_site: dict[str, list[_Seen]] = {}
    for one in seen:
        by_site.setdefault(one.draw.site, []).append(one)
    return list(by_site.values())


def _repeats(draws: list[_Seen], field: str) -> bool:
    """Return whether one state was used by two ranks, by two workers or at two times."""
    users: dict[tuple[int, int], set[int | None]] = {}
    for seen in draws:
        key = seen.draw.state, 0 if field == "rank" else seen.rank
        users.setdefault(key, set()).add(getattr(seen, field))
    return any(len(values) > 1 for values in users.values())


def _is_shifted(draws: list[_Seen]) -> bool:
    """Return whether ranks repeat each other, but never at the same time."""
    at_each_time = ([d for d in draws if d.time == time] for time in {d.time for d in draws})
    return _repeats(draws, "rank") and not any(_repeats(now, "rank") for now in at_each_time)


def _fix_for_ranks(draws: list[_Seen]) -> str:
    return _FIX_RANKS.format(_SEEDING[draws[0].draw.generator])


def _in_loaders(sites: list[list[_Seen]]) -> Iterator[Finding]:
    """Report each generator of the data set whose states repeat."""
    for draws in sites:
        site = draws[0].draw.site
        who = {"rank": "the ranks", "worker": "the loader's workers", "time": "the epochs"}
        repeated = [field for field in who if _repeats(draws, field)]
        if not repeated:
            continue
        distinct = len({seen.draw.state for seen in draws})
        problem = (
            f"The data set draws its augmentations from {site}, and "
            f"{' and '.join(who[field] for field in repeated)} repeat each other's: of "
            f"{len(draws)} batches, {distinct} started from distinct random states."
        )
        if repeated == ["rank"] and _is_shifted(draws):
            problem, fix = f"{problem} One rank repeats another's earlier epoch.", _FIX_SHIFTED
        elif repeated == ["rank"]:
            fix = _fix_for_ranks(draws)
        elif draws[0].worker is None:
            fix = _FIX_SEED_ONCE + (" Add the rank too." if "rank" in repeated else "")
        elif site.startswith("`dataset"):
            fix = _FIX_OWN_GENERATOR
        else:
            fix = "In worker_init_fn, seed from get_worker_info().seed, and not from a constant."
        # Generators with one seed soon differ if the batches differ in size, and few draws repeat.
        severity = "note" if 10 * distinct > 9 * len(draws) else None
        yield finding("same-randomness", problem, fix, line=draws[0].line, severity=severity)


def _in_steps(sites: list[list[_Seen]], ranks: int, global_batch: int) -> Iterator[Finding]:
    """Report each line of the training step whose random numbers repeat."""
    for draws in sites:
        first, distinct = draws[0], len({seen.draw.state for seen in draws})
        what = "dropout masks" if first.draw.dropout else f"`{first.draw.site.split()[0]}` values"
        counts = f"of {len(draws)} draws, {distinct} are distinct."
        if _is_shifted(draws):
            problem = f"One rank repeats the {what} of another's earlier epoch or step: {counts}"
            fix = _FIX_SHIFTED
        elif _repeats(draws, "rank"):
            problem = f"The {ranks} ranks draw the same {what}: {counts}"
            fix = _fix_for_ranks(draws)
        elif _repeats(draws, "time"):
            problem, fix = f"Later steps draw the same {what} again: {counts}", _FIX_SEED_ONCE
        else:
            continue
        severity = None
        if first.draw.dropout:
            severity, problem = "note", f"{problem} On different samples, this does little harm."
        elif first.draw.rows == global_batch and not _repeats(draws, "time"):
            problem += (
                " Each is the size of the global batch: that is right if each rank takes its part."
            )
            severity = "note"
        yield finding("same-randomness", problem, fix, line=first.line, severity=severity)
