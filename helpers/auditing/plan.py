"""Choosing how much of the user's job this machine runs."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from helpers.auditing.loading import Epoch, Item, SampleReader, Samples
from helpers.auditing.probes import FirstLook
from helpers.auditing.rare_labels import with_a_rare_sample
from helpers.auditing.steps import Trial, UserCode
from helpers.memory.step import TrainingStep
from helpers.usercode.machine import free_memory
from helpers.usercode.samples import sample_bytes
from helpers.usercode.tensors import chunk_sizes

MOST_DEVICES, MOST_PER_DEVICE = 4, 32
FLOPS, INPUT_BYTES = 100e9, 32 * 2**20  # What one pass over all the probe's samples may cost.
# A rank holds the model as it was sent, as it was pickled, the copy that runs, its gradients and
# DDP's buckets.
_COPIES_IN_A_RANK = 5


@dataclass(frozen=True)
class Job:
    """What the user plans to run."""

    model: nn.Module  # The user's own, which is only looked at. Ranks run the copy in `code`.
    code: UserCode
    step: TrainingStep
    ddp_options: dict[str, Any]
    epoch: Epoch
    reader: SampleReader
    most_ranks: int  # That this machine has the memory for.

    @property
    def loader_batch(self) -> int:
        """The number of samples that the loss gets at once."""
        return sum(self.epoch.shares) if self.step.strategy == "dp" else self.epoch.shares[0]

    @property
    def has_16_bit_weights(self) -> bool:
        return any(p.is_floating_point() and p.itemsize == 2 for p in self.model.parameters())


@dataclass(frozen=True)
class Plan(Job):
    """The job, with the small version of it that the probes run."""

    look: FirstLook
    affordable: int  # The samples in one pass.
    few_samples: Samples  # The fewest that the step is known to accept.
    shares: list[Samples]
    indices: list[list[int]]  # Of the samples in `shares`.

    @property
    def per_device_batch(self) -> int:
        """The batch of each device in the real job. The probes may use a smaller one."""
        return self.epoch.shares[0]

    @property
    def is_reduced(self) -> bool:
        return len(self.shares[0]) < self.per_device_batch

    @property
    def trial(self) -> Trial:
        return Trial(self.code, self.look.conditions, self.shares).under(period=len(self.shares[0]))


def ranks_that_fit(model: nn.Module) -> int:
    """Return how many ranks this machine's free memory holds, with the weights in fp32."""
    weights = 4 * sum(parameter.numel() for parameter in model.parameters())
    in_the_caller = 2
    return (free_memory() // weights - in_the_caller) // _COPIES_IN_A_RANK


def samples_that_fit(activations_per_sample: float) -> int:
    """Return how many samples this machine's free memory can run in one pass."""
    # The CPU has no fused attention with dropout, and so keeps more than a GPU. Leave room.
    return int(free_memory() / max(1, 4 * activations_per_sample))


def make_plan(job: Job, look: FirstLook, few_samples: Samples, most_samples: int | None) -> Plan:
    """Choose the samples that each device gets in the probes, within this machine's means."""
    mean_bytes = sum(map(sample_bytes, few_samples)) / len(few_samples)
    affordable = int(min(FLOPS / max(1, look.flops_per_sample), INPUT_BYTES / mean_bytes))
    affordable = min(affordable, most_samples or affordable)
    if job.step.strategy == "dp" and len(few_samples) > 2:
        sizes = job.epoch.shares  # The loss accepts nothing but the whole batch.
    else:
        sizes = _probe_sizes(job.epoch, affordable, max(2, len(few_samples)), job.most_ranks)
    dealt = _share_out(job.reader.first(sum(sizes)), sizes, job.step.strategy)
    dealt = with_a_rare_sample(dealt, job.reader.survey_labels())
    return Plan(
        **vars(job),
        look=look,
        affordable=affordable,
        few_samples=few_samples,
        shares=[[sample for _, sample in share] for share in dealt],
        indices=[[index for index, _ in share] for share in dealt],
    )


def _probe_sizes(epoch: Epoch, affordable: int, fewest: int, most_ranks: int) -> list[int]:
    """Choose the number of samples on each device: the real numbers, if they are affordable."""
    devices = min(len(epoch.shares), MOST_DEVICES, most_ranks, max(2, affordable // fewest))
    each = min(epoch.shares[0], max(fewest, min(MOST_PER_DEVICE, affordable // devices)))
    if (devices, each) == (len(epoch.shares), epoch.shares[0]):
        return epoch.shares
    total = devices * each
    if epoch.shares[-1] < epoch.shares[0] and each > fewest:
        total -= 1  # The real chunks are uneven, which can matter, so these are too.
    return chunk_sizes(total, devices)


def _share_out(items: list[Item], sizes: list[int], strategy: str | None) -> list[list[Item]]:
    """Share out items as DataParallel's chunks, or as a DistributedSampler does."""
    if strategy == "dp":
        return [items[start : start + sizes[0]] for start in range(0, len(items), sizes[0])]
    return [items[rank :: len(sizes)] for rank in range(len(sizes))]
