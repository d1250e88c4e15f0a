"""Predicting the memory of the user's real batch, from the samples that were read."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from helpers.auditing.loading import Samples
from helpers.auditing.steps import LayerWatcher, UserCode, accept_dot_module, collate_copies
from helpers.comparing.statistics import batch_norm_calls
from helpers.emulation.cuda_tensors import redirect_cuda
from helpers.memory.events import describe_bytes
from helpers.memory.gpus import GPU
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.meta_cuda.shapes import list_tensors, map_tensors
from helpers.memory.prediction import predict_step
from helpers.memory.report import Prediction
from helpers.memory.step import Loss, TrainingStep
from helpers.memory.sweeps import Sweep
from helpers.usercode.generators import seed_everything
from helpers.usercode.samples import largest_first, sample_bytes

_LARGEST_REAL_BATCH = 128 * 2**20  # Bytes. A larger one gets shapes without values.


@dataclass(frozen=True)
class Limit:
    """What a step has to fit in: a named GPU, a number of bytes for tensors, or nothing."""

    gpu: GPU | None
    nbytes: float | None

    @property
    def capacity(self) -> float | None:
        return self.gpu.capacity if self.gpu else self.nbytes

    def fits(self, prediction: Prediction) -> bool | None:
        return prediction.fits if self.nbytes is None else prediction.peak_allocated <= self.nbytes

    def __str__(self) -> str:
        if self.gpu:
            return f"the {self.gpu.name} has {describe_bytes(self.gpu.capacity)} for PyTorch"
        return f"a device has {describe_bytes(self.nbytes or 0)}"


class Predictor:
    """Predicts the user's step under any settings, at any batch size. It lives in a rank."""

    def __init__(self, code: UserCode, samples: Samples, limit: Limit) -> None:
        self.model, loss, self._collate = code.load()
        self.limit = limit
        self.loss = partial(_with_dot_module, loss)
        self._samples = largest_first(samples)
        self._mean_bytes = sum(map(sample_bytes, samples)) / len(samples)

    def predict(self, step: TrainingStep, samples: int) -> Prediction:
        """Predict the memory of `step` on a batch of `samples`.

        `samples` is the loader's batch size: under DataParallel, that is the global batch.
        """
        seed_everything(0)  # A step may skip layers at random. The report must not change.
        step = replace(step, loss=self.loss)
        return predict_step(self.model, self.batch_of(samples), step, self.limit.gpu)

    def fits(self, prediction: Prediction) -> bool:
        return bool(self.limit.fits(prediction))

    def largest_batch(self, step: TrainingStep) -> int:
        """Return the largest per-device batch that fits, or 0."""
        options = vars(replace(step, loss=self.loss))
        sweep = Sweep(self.model, self.batch_of, gpu=self.limit.gpu, **options)
        return sweep.largest_batch(self.limit.nbytes)

    def batch_of(self, count: int) -> object:
        """Make a batch with the largest samples in it.

        The others are real too, since a padded batch needs a mask that an unpadded one may not.
        """
        if count * self._mean_bytes > _LARGEST_REAL_BATCH and count > 3:
            two, three = (self._collated([self._samples[0]] * copies) for copies in (2, 3))
            if len(list_tensors(two)) == len(list_tensors(three)):  # Not so for a list of images.
                return _grown(two, three, count)
        return self._collated(list(islice(cycle(self._samples), count)))

    def _collated(self, samples: Samples) -> object:
        with redirect_cuda():
            return collate_copies(self._collate, samples)


def _with_dot_module(loss: Loss, model: nn.Module, batch: object) -> Tensor:
    return loss(accept_dot_module(model), batch)


def _grown(two: object, three: object, count: int) -> object:
    """Extend the dimensions that grow from two samples to three, wherever they are."""
    larger = iter(list_tensors(three))

    def grow(tensor: Tensor) -> Tensor:
        pairs = zip(tensor.shape, next(larger).shape, strict=True)
        shape = [at_two + (at_three - at_two) * (count - 2) for at_two, at_three in pairs]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    return map_tensors(grow, two)


def predict_precisions(
    code: UserCode, samples: Samples, limit: Limit, step: TrainingStep, batch_size: int
) -> tuple[dict[str, Prediction], dict[str, str]]:
    """Predict the step without AMP and with it. Return the predictions, and the refusals."""
    predictor = Predictor(code, samples, limit)
    predictions, refusals = {}, {}
    for name, amp in {"fp32": None, "AMP": step.amp or torch.float16}.items():
        try:
            predictions[name] = predictor.predict(replace(step, amp=amp), batch_size)
        except PredictionError as error:
            refusals[name] = str(error)
        except Exception as error:  # The user's own code may fail in one precision only.
            refusals[name] = f"the step raises {type(error).__name__}: {error}"
    return predictions, refusals


def batchnorm_values_from_shapes(code: UserCode, samples: Samples) -> dict[str, float]:
    """Count each BatchNorm's values per channel and sample, for a model that cannot be run."""
    predictor = Predictor(code, samples, Limit(None, None))
    watchers: dict[nn.Module, LayerWatcher] = {}

    def watched_loss(model: nn.Module, batch: object) -> Tensor:
        if model not in watchers:  # The prediction runs on its own copy of the model.
            watchers[model] = LayerWatcher(model)
        with batch_norm_calls(watchers[model].count_values):
            return predictor.loss(model, batch)

    predict_step(predictor.model, predictor.batch_of(2), TrainingStep(loss=watched_loss))
    counts = (watcher.values_per_channel for watcher in watchers.values())
    return {layer: values / 2 for own in counts for layer, values in own.items()}
