import copy
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from helpers import course
from helpers.auditing.auditor import audit
from helpers.auditing.report import Report
from helpers.labbook import blame
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.judging import Case, Wrong, require_working_ranks

_BATCHNORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm
_NORMS = *_BATCHNORMS, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.InstanceNorm2d
_WITH_WEIGHTS = nn.Linear, nn.Conv2d, nn.Embedding


def _set_up(
    case: Case, answer: Answer, dataset: TensorDataset, original: nn.Module
) -> dict[str, Any]:
    """Call the answer, and see that it still trains the original model on this dataset."""
    set_up = case.run(answer, dataset)
    case.require(
        isinstance(set_up, dict)
        and isinstance(set_up.get("model"), nn.Module)
        and isinstance(set_up.get("loader"), DataLoader),
        "It should return a dict of audit's arguments, with a model and a loader.",
    )
    case.require(set_up["loader"].dataset is dataset, "The loader must use the dataset given.")
    x = dataset.tensors[0][:4]
    used = case.run(_layers_that_run, set_up["model"], x)
    lost = Counter(map(_kind, _layers_that_run(original, x))) - Counter(map(_kind, used))
    case.require(
        "normalization" not in lost,
        "Keep the model: you may replace BatchNorm with another normalization, but not remove it.",
    )
    case.require(not lost, f"Keep the model: it no longer runs its {', '.join(lost)}.")
    case.require(
        all(parameter.requires_grad for layer in used for parameter in layer.parameters()),
        "Keep the model: a layer that it uses has a frozen parameter. All must stay trainable.",
    )
    return set_up


def _layers_that_run(model: nn.Module, x: Tensor) -> list[nn.Module]:
    """Run a copy of the model. A layer that is only stored in it does not count."""
    model, ran = copy.deepcopy(model).eval(), []
    for layer in model.modules():
        if isinstance(layer, (*_NORMS, *_WITH_WEIGHTS, nn.ReLU)):
            layer.register_forward_hook(lambda layer, *_: ran.append(layer))
    with torch.no_grad():
        model(x.clone())
    return ran


def _kind(layer: nn.Module) -> str:
    if isinstance(layer, _WITH_WEIGHTS):
        return f"layer with weights of {list(layer.weight.shape)}"
    return "normalization" if isinstance(layer, _NORMS) else "ReLU"


def _audit(case: Case, set_up: dict[str, Any], **cluster: object) -> Report:
    """Require an audit that has measured what matters here, and finds nothing above a note."""
    try:
        report = _complete_audit(case, set_up | cluster)
    except Wrong:  # A rank that the machine has killed looks the same, so try once more.
        require_working_ranks(2)
        report = _complete_audit(case, set_up | cluster)
    serious = _serious_findings(report)
    case.require(not serious, "\n".join(serious))
    batchnorms = sum(isinstance(layer, _BATCHNORMS) for layer in set_up["model"].modules())
    case.require(
        len(report.batchnorms) >= batchnorms,
        "This model is untrained, so a frozen BatchNorm has no statistics to use.",
    )
    return report


def _complete_audit(case: Case, arguments: dict[str, Any]) -> Report:
    try:
        report = audit(**arguments)
    except (TypeError, ValueError) as error:  # That is how `audit` refuses its arguments.
        raise case.wrong(f"audit raised {blame.describe(error)}") from None
    measured = report.gradient_gap is not None and (
        report.fits is not None or not report.gpu_memory
    )
    if not measured and not _serious_findings(report):
        raise case.wrong("The audit could not check everything.", *report.unchecked)
    return report


def _serious_findings(report: Report) -> list[str]:
    return [f"{f.code}: {f.message}" for f in report.findings if f.severity != "note"]


def _images(samples: int) -> TensorDataset:
    return TensorDataset(torch.rand(samples, 1, 28, 28), torch.randint(10, (samples,)))


@exercise(
    "Take the findings one at a time. All three come from how the batch is cut.",
    "Give each of the four devices at least 8 samples, and think of the epoch's last batch.",
)
def mend_classifier(answer: Answer) -> None:
    original, images = course.mlp(), _images(230)
    case = Case("193 images, under DP on 4 devices")
    set_up = _set_up(case, answer, TensorDataset(*images[:193]), original)
    report = _audit(case, set_up, strategy="dp", devices=4)
    case.require(report.global_batch <= 64, "Keep the global batch at 64 or below.")

    # An audit for every size would take minutes. Only the last batch differs, so look at that.
    case = Case("another number of images", hidden=True)
    for samples in [*range(100, 230), 1025, 60_001]:
        repeated = (tensor[:1].expand(samples, *tensor.shape[1:]) for tensor in images.tensors)
        set_up = _set_up(case, answer, TensorDataset(*repeated), original)
        batches = case.run(list, set_up["loader"].batch_sampler)
        sizes = [len(batch) for batch in batches]
        case.require(
            samples - len(set().union(*batches)) < max(sizes, default=0),
            "An epoch may leave out less than one batch of the images, and no more.",
        )
        global_batch = max(sizes) * set_up.get("accumulate", 1)
        case.require(global_batch <= 64, "Keep the global batch at 64 or below.")
        shortest = min(len(torch.arange(size).chunk(4)[-1]) for size in set(sizes))
        case.require(
            shortest > 1 or not report.batchnorms,
            "batchnorm-single-value: a device gets one sample in the epoch's last batch.\n"
            "It must work for any number of images.",
        )


@exercise(
    "One finding is about a layer that forward never calls. The other is about the loss.",
    "Remove or freeze the unused layer. For the loss, see token_loss in lab 03.",
    "Use reduction='sum', all_reduce the count of real tokens, and multiply by the world size.",
)
def mend_tagger(answer: Answer) -> None:
    def on_one_rank(case: Case, set_up: dict[str, Any], batch: tuple[Tensor, ...]) -> None:
        model = set_up["model"].eval()
        logits = case.run(model, batch[0])
        fits = isinstance(logits, Tensor) and logits.shape == (*batch[0].shape, 5)
        case.require(fits, "Keep the model: it should give five scores for each token.")
        mean = nn.functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten()).item()
        actual = case.run(set_up["loss"], model, batch)
        case.expect(actual, mean, "on one rank, the mean over real tokens")

    original = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 5))
    for longest, case in [
        (6, Case("sentences of up to 6 tokens, under DDP on 4 devices")),
        (20, Case("longer sentences, and another number of devices", hidden=True)),
    ]:
        tokens = torch.randint(1, 50, (60 if case.hidden else 64, longest))
        tokens[torch.arange(longest) > torch.randint(longest, (len(tokens), 1))] = 0
        dataset = TensorDataset(tokens, torch.where(tokens == 0, -100, tokens % 5))
        set_up = _set_up(case, answer, dataset, original)
        case.require(callable(set_up.get("loss")), 'Keep the "loss" in the dict.')
        # First, because the audit takes the loss on one rank to be the intended one.
        case.launch(partial(on_one_rank, case, set_up, dataset[:8]), 1)
        _audit(case, set_up, strategy="ddp", devices=3 if case.hidden else 4)


@exercise(
    "The report names the layer that mixes samples, and lists ways to make the step fit.",
    "Subtract each image's own mean, or a constant. Then use a smaller per-device batch, with "
    "AMP or with accumulation.",
)
def mend_convnet(answer: Answer) -> None:
    case, images = Case("8,192 images, under DDP on 8 devices of 12 MiB"), _images(8192)
    set_up = _set_up(case, answer, images, course.convnet())
    _require_centering(case, copy.deepcopy(set_up["model"]), images[:16][0])
    report = _audit(case, set_up, strategy="ddp", devices=8, gpu_memory=12 * 2**20)
    case.require(report.global_batch >= 4096, "Keep the global batch at 4,096 or more.")


def _require_centering(case: Case, model: nn.Module, x: Tensor) -> None:
    inputs: list[Tensor] = []
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().float()))
    case.run(model.train(), x.clone())
    seen = inputs[0]
    # Shifting and scaling leave a correlation near 1. A constant has none: nan.
    case.require(
        seen.shape == x.shape and torch.stack([x, seen]).flatten(1).corrcoef()[0, 1] > 0.5,
        "The first convolution no longer gets the picture. An image has one channel, so the mean\n"
        "over dim=1 is the pixel itself.",
    )
    # Measured against the spread, since dividing by 255 also makes the mean small. Subtracting
    # any usual constant, from MNIST's 0.13 to 0.5, takes at least a quarter off these images' 0.5.
    case.require(
        seen.mean().abs() / seen.std() < 0.8 * x.mean() / x.std(),
        "Keep centering the pixels: subtract each image's own mean, or a constant.",
    )
