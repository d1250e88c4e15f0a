"""Does the step fit, and if not, what helps?"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from helpers.auditing.loading import Samples
from helpers.auditing.plan import Job
from helpers.auditing.ranks import predict_in_a_rank
from helpers.auditing.sizing import Limit, Predictor, predict_precisions
from helpers.auditing.steps import UserCode
from helpers.comparing.gaps import percent
from helpers.findings.codes import Finding, finding
from helpers.findings.outcome import RUN_FAILED, Outcome, short_reason
from helpers.memory.events import describe_bytes
from helpers.memory.remedies import Remedy, Settings, find_remedies, with_effect
from helpers.memory.report import PLAIN_SGD, Prediction
from helpers.usercode.samples import sizes_vary


@dataclass(frozen=True)
class Search:
    """What the search for remedies found."""

    remedies: list[Remedy]  # Lowest peak first.
    largest_batches: tuple[int, int] | None  # Per device, in fp32 and with AMP.


def search_remedies(
    code: UserCode, samples: Samples, limit: Limit, job: Settings, amp_helps: bool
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
    """Report a step that does not fit, with the largest batches and the remedies."""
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


class MemoryChecks:
    """Predicts the step's memory when it is made, and judges that in `check_fit`.

    Call `check_fit` last, since its advice depends on the other checks.
    """

    def __init__(self, job: Job, limit: Limit, outcome: Outcome) -> None:
        self._job, self._limit, self._outcome = job, limit, outcome
        self._samples = job.reader.survey()
        self._settings = Settings(job.step, job.loader_batch)
        self._precision = "AMP" if job.step.amp else "fp32"
        self.predictions: dict[str, Prediction] = {}
        try:
            arguments = job.code, self._samples, limit, job.step, job.loader_batch
            self.predictions, refusals = predict_in_a_rank(predict_precisions, *arguments)
            self._refusal = refusals.get(self._precision, "")
        except RUN_FAILED as error:
            self._refusal = short_reason(error)

    @property
    def activations_per_sample(self) -> float | None:
        """The bytes of activations for one sample, without AMP. None if there is no prediction."""
        if "fp32" not in self.predictions:
            return None
        activations = self.predictions["fp32"].timeline.get("activations", [0])
        return max(activations) / self._job.epoch.shares[0]

    @property
    def fits(self) -> bool | None:
        prediction = self.predictions.get(self._precision)
        return None if prediction is None else self._limit.fits(prediction)

    def check_fit(
        self, has_batchnorm: bool | None, gap_from_accumulation: Callable[[], float | None]
    ) -> list[Remedy]:
        """Add `out-of-memory` if it applies, and return the remedies."""
        prediction = self.predictions.get(self._precision)
        if prediction is None:
            if "unsafe to autocast" in self._refusal:
                problem = "With AMP, CUDA refuses binary_cross_entropy as unsafe to autocast."
                fix = "Have the model return logits, and use binary_cross_entropy_with_logits."
                self._outcome.findings.append(finding("crash", problem, fix))
            self._outcome.skip("Memory", self._refusal)
            return []
        self._outcome.notes += prediction.notes
        self._note_varying_sizes(prediction)
        if self.fits is None:
            why = 'pass gpu, such as gpu="A100 40GB", or pass gpu_memory, in bytes'
            self._outcome.skip("Whether it fits", why)
        if self.fits:
            self._say_what_was_assumed(prediction)
        if self.fits is not False:
            return []

        search = Search([], None)
        with self._outcome.checking("The remedies for out-of-memory"):
            amp_helps = "AMP" in self.predictions and not self._job.step.amp
            amp_helps &= not self._job.has_16_bit_weights
            job = self._job.code, self._samples, self._limit, self._settings, amp_helps
            search = predict_in_a_rank(search_remedies, *job)
        gap = gap_from_accumulation()
        moved = None if gap is None else percent(gap) if gap else ""
        ranked = [
            with_effect(remedy, self._settings, has_batchnorm, moved) for remedy in search.remedies
        ]
        search = replace(search, remedies=ranked)
        found = out_of_memory(prediction, self._limit, self._settings, search)
        self._outcome.findings.append(found)
        return ranked

    def _say_what_was_assumed(self, prediction: Prediction) -> None:
        note = f"It fits with {prediction.optimizer}."
        if prediction.optimizer == PLAIN_SGD:
            note += " Any other optimizer needs more: pass yours as `optimizer`."
        self._outcome.notes.append(f"{note} Not counted: {'; '.join(prediction.leaves_out)}.")

    def _note_varying_sizes(self, prediction: Prediction) -> None:
        """Say that samples which were not read may be larger, if the sizes vary."""
        if not sizes_vary(self._samples):
            return
        read = f"the largest of the {len(self._samples):,} samples that were read"
        self._outcome.notes.append(f"Samples differ in size. Memory is for a batch with {read}.")
        close = self.fits and 2 * prediction.peak_allocated > (self._limit.capacity or 0)
        if close and not self._job.reader.has_read_all:
            why = f"{read} takes over half of the memory. Truncate, or audit your largest samples"
            self._outcome.skip("Whether larger samples fit", why)
