"""The finding for a step that does not fit, with the remedies that `memory` finds for it."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from helpers.auditing.sizing import Limit, Predictor
from helpers.auditing.steps import UserCode
from helpers.findings.codes import Finding, finding
from helpers.guards.guarding import guarded
from helpers.memory.events import describe_bytes
from helpers.memory.remedies import Remedy, Settings, find_remedies
from helpers.memory.report import Prediction


@dataclass(frozen=True)
class Search:
    remedies: list[Remedy]  # Lowest peak first.
    largest_batches: tuple[int, int] | None  # Per device, in fp32 and with AMP.


@guarded()
def search_remedies(
    code: UserCode, samples: list[Any], limit: Limit, job: Settings, amp_helps: bool
) -> Search:
    """Find the remedies and the largest batches. It runs in one rank."""
    predictor, largest = Predictor(code, samples, limit), None
    remedies = find_remedies(predictor, job, amp_helps)
    with contextlib.suppress(Exception):  # A step may refuse other batch sizes, or AMP.
        plain = predictor.largest_batch(replace(job.step, amp=None))
        mixed = predictor.largest_batch(replace(job.step, amp=job.step.amp or torch.float16))
        largest = plain, mixed
    return Search(remedies, largest)


def out_of_memory(prediction: Prediction, limit: Limit, job: Settings, search: Search) -> Finding:
    peak = describe_bytes(prediction.peak_allocated)
    problem = f"A step needs {peak} (predicted), and {limit}."
    if prediction.peak_allocated <= (limit.capacity or 0):
        problem += " That is too little, because the free memory is fragmented."
    if search.largest_batches and max(search.largest_batches):
        plain, mixed = search.largest_batches
        start = "Without accumulation, the" if job.step.accumulate == 1 else "The"
        problem += f" {start} largest per-device batch that fits is {plain} in fp32 and {mixed} "
        problem += "with AMP."
        if job.step.chunks > 1:
            problem += f" Under DataParallel, batch_size is {job.step.chunks} times that."
    elif search.largest_batches:
        problem += " Not even one sample fits."

    listed = [f"- {remedy}" for remedy in search.remedies]
    if any(remedy.fits for remedy in search.remedies):
        fix = "Choose a remedy that fits. The lowest predicted memory comes first:"
    else:
        fix = "Use activation checkpointing, more or larger GPUs, or a smaller model or optimizer."
        if listed:
            fix += " These remedies are not enough:"
    return finding("out-of-memory", problem, "\n".join([fix, *listed]))
