"""The rules that `audit` and `rehearse` share.

Each takes plain observations, and returns a list with one finding or none. `shares` is always the
number of samples that each device gets of one batch, leaving out devices that get none.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import nn

from helpers.findings.codes import Finding, counted, finding, name_layers, name_some

FEW_SAMPLES = 8


@dataclass(frozen=True)
class BatchNorm:
    """What one BatchNorm layer in training mode sees of a full batch."""

    layer: str
    synced: bool
    samples: int
    values_per_channel: int
    custom_class: str | None = None  # See `custom_batchnorm_class`.


def custom_batchnorm_class(module: nn.Module) -> str | None:
    """Name the class of a BatchNorm that has its own `forward`, as timm's `BatchNormAct2d` does.

    `convert_sync_batchnorm` replaces every subclass by a plain SyncBatchNorm, so whatever else that
    `forward` did is silently lost.
    """
    stock = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    if isinstance(module, stock) and type(module).forward is not nn.BatchNorm2d.forward:
        return type(module).__name__
    return None


def idle_devices(shares: Sequence[int], devices: int, *, line: str | None = None) -> list[Finding]:
    """Report devices that get no chunk of a batch."""
    idle = devices - len(shares)
    if idle <= 0:
        return []
    problem = (
        f"A batch of {sum(shares)} is cut into {counted(len(shares), 'chunk')} of at most "
        f"{max(shares)}, which leaves {idle} of {devices} devices idle."
    )
    fix = f"Use a batch_size that is a multiple of {devices}."
    return [finding("idle-devices", problem, fix, line=line)]


def duplicated_samples(samples: int, ranks: int, *, line: str | None = None) -> list[Finding]:
    """Report the padding of a `DistributedSampler` with `drop_last=False`, over `samples`."""
    padding = -samples % ranks
    if not padding:
        return []
    problem = (
        f"DistributedSampler pads {samples:,} samples by {padding}, to share them among {ranks} "
        "ranks. That is harmless in training."
    )
    fix = "In evaluation, count each index once."
    return [finding("duplicated-samples", problem, fix, line=line)]


def same_samples(
    seen: Sequence[Sequence[Hashable]], *, source: str = "sampler", line: str | None = None
) -> list[Finding]:
    """Find ranks that train on the same samples.

    Args:
        seen: For each rank, its samples in order, as indices or as hashes of their contents.
        source: What chose them: "sampler", "weighted" (a `WeightedRandomSampler`) or "stream" (an
            `IterableDataset`). It decides the fix.
    """
    # Compare position by position. Ranks that draw with replacement, or a padded last batch, share
    # some samples by chance, but seldom at the same position. If a rank's own samples are mostly
    # alike, as with constant dummy data, a match says nothing.
    first = seen[0] if seen else []
    if 2 * len(set(first)) <= len(first) and len(set(first)) < FEW_SAMPLES:
        return []
    copies = [
        rank
        for rank, other in enumerate(seen[1:], start=1)
        if 2 * sum(a == b for a, b in zip(first, other, strict=False)) > len(first)
    ]
    if not copies:
        return []
    total = sum(len(samples) for samples in seen)
    distinct = len({sample for samples in seen for sample in samples})
    problem = (
        f"{len(copies) + 1} of {len(seen)} ranks get the same samples in the same order: of the "
        f"{total} samples that they read, {distinct} are distinct. The extra ranks repeat rank 0's "
        "work, so the global batch is smaller than it seems."
    )
    fixes = {
        "sampler": "Give the DataLoader sampler=DistributedSampler(dataset), or make your own "
        "sampler yield indices[rank::world_size].",
        "weighted": "Give each rank's sampler generator=torch.Generator().manual_seed(seed + "
        "rank), and divide its num_samples by the world size.",
        "stream": "An IterableDataset has to shard itself. In __iter__, keep every world_size-th "
        "sample, starting at dist.get_rank(), or give each rank its own files.",
    }
    return [finding("same-samples", problem, fixes[source], line=line)]


def batchnorm_single_value(
    norms: Sequence[BatchNorm],
    shares: Sequence[int],
    last_shares: Sequence[int] | None = None,
    *,
    line: str | None = None,
) -> list[Finding]:
    """Report an unsynced BatchNorm that would get one value per channel, and so raise.

    `last_shares` is for the epoch's last batch, or None if that is unknown.
    """
    single = [n.layer for n in norms if not n.synced and n.values_per_channel <= n.samples]
    if not single or 1 not in [*shares, *(last_shares or [])]:
        return []
    if 1 in shares:
        which = "every full"
        fix = "Choose a batch_size that gives each device at least 2, and pass drop_last=True"
    else:
        which, fix = "the last", "Pass drop_last=True"
    problem = (
        f"In {which} batch of the epoch a device gets 1 sample, so {name_layers(single)} will "
        "raise 'Expected more than 1 value per channel'."
    )
    fix += " to the DataLoader."
    return [finding("batchnorm-single-value", problem, fix, layer=single[0], line=line)]


def batchnorm_small_batch(
    norms: Sequence[BatchNorm],
    shares: Sequence[int],
    strategy: str,
    *,
    accumulate: int = 1,
    line: str | None = None,
) -> list[Finding]:
    """Report an unsynced BatchNorm on a device that gets fewer than `FEW_SAMPLES` samples."""
    unsynced = sorted((n for n in norms if not n.synced), key=lambda n: n.values_per_channel)
    if not unsynced or min(shares) >= FEW_SAMPLES:
        return []
    problem = (
        f"BatchNorm in {name_layers([norm.layer for norm in unsynced])} sees as few as "
        f"{min(norm.samples for norm in unsynced)} of the global batch's "
        f"{sum(shares) * accumulate} samples."
    )
    if accumulate > 1:
        problem += " Gradient accumulation does not give it more."
    sync = "use DDP with SyncBatchNorm" if strategy == "dp" else "convert to SyncBatchNorm"
    more = f"Give each device at least {FEW_SAMPLES}, or {sync}"
    if len(shares) == 1:  # There is no other device to take statistics from.
        more = f"Use a batch of at least {FEW_SAMPLES}"
    fix = f"{more}, or use GroupNorm, or freeze it if it is already trained."
    custom = next((norm.custom_class for norm in unsynced if norm.custom_class), None)
    if custom and len(shares) > 1:
        fix += (
            f" Do not use PyTorch's convert_sync_batchnorm here: it drops what {custom} adds to "
            "BatchNorm, such as an activation. For timm, use timm.layers.convert_sync_batchnorm."
        )
    return [finding("batchnorm-small-batch", problem, fix, layer=unsynced[0].layer, line=line)]


def unused_parameters(names: Sequence[str], *, line: str | None = None) -> list[Finding]:
    """Report trainable parameters that got no gradient in a step, under DDP with its defaults."""
    if not names:
        return []
    problem = (
        f"No gradient reaches {name_some(names)} ({len(names)} in all), so DDP will raise in the "
        "next step."
    )
    fix = "Remove or freeze them, or pass find_unused_parameters=True to DDP."
    layer = names[0].rpartition(".")[0]
    return [finding("unused-parameters", problem, fix, layer=layer, line=line)]
