"""Findings that follow from how the epoch falls on the devices."""

from collections.abc import Iterator

from helpers.auditing.loading import Epoch
from helpers.auditing.report import BatchNorm, Finding, finding, name_layers, name_some

FEW_SAMPLES = 8


def about_the_epoch(epoch: Epoch) -> Iterator[Finding]:
    if idle := epoch.devices - len(epoch.shares):
        yield finding(
            "idle-devices",
            f"A batch of {sum(epoch.shares)} is cut into {len(epoch.shares)} chunks of at most "
            f"{epoch.shares[0]}, which leaves {idle} of {epoch.devices} devices idle. Use a "
            f"batch_size that is a multiple of {epoch.devices}.",
        )
    if epoch.padding:
        yield finding(
            "duplicated-samples",
            f"DistributedSampler pads {epoch.samples:,} samples by {epoch.padding}, to share them "
            f"among {epoch.devices} ranks. That is harmless in training. In evaluation, count "
            "each index once.",
        )


def about_batchnorm(epoch: Epoch, norms: list[BatchNorm]) -> Iterator[Finding]:
    unsynced = [norm for norm in norms if not norm.synced]
    unsynced.sort(key=lambda norm: norm.values_per_channel)
    single = [norm.layer for norm in unsynced if norm.values_per_channel <= norm.samples]
    if single and 1 in epoch.shares + (epoch.last_shares or []):
        always = 1 in epoch.shares
        yield finding(
            "batchnorm-single-value",
            f"In {'every full' if always else 'the last'} batch of the epoch a device gets 1 "
            f"sample, so {name_layers(single)} will raise "
            "'Expected more than 1 value per channel'. "
            + (
                "Choose a batch_size that gives each device at least 2, and pass"
                if always
                else "Pass"
            )
            + " drop_last=True to the DataLoader.",
            single[0],
        )
    if unsynced and min(epoch.shares) < FEW_SAMPLES:
        sync = "convert to SyncBatchNorm" + " and use DDP" * (epoch.strategy == "dp")
        yield finding(
            "batchnorm-small-batch",
            f"BatchNorm in {name_layers([norm.layer for norm in unsynced])} sees as few as "
            f"{min(epoch.shares)} of the global batch's {sum(epoch.shares)} samples. Give each "
            f"device at least {FEW_SAMPLES}, or {sync}, or use GroupNorm, or freeze it if it is "
            "already trained.",
            unsynced[0].layer,
        )


def about_unused(epoch: Epoch, names: list[str]) -> Iterator[Finding]:
    if names and epoch.strategy == "ddp":
        yield finding(
            "unused-parameters",
            f"No gradient reaches {name_some(names)} ({len(names)} in all), so DDP will raise in "
            "the second step. Remove or freeze them, or pass find_unused_parameters=True to DDP "
            "in your script (the audit cannot see that, and will still report them).",
            names[0].rpartition(".")[0],
        )
