"""Finding out why a split batch gives another gradient than the whole batch, BatchNorm aside."""

import contextlib
import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from helpers.auditing.loading import Samples
from helpers.auditing.probes import Gradient
from helpers.auditing.steps import Trial
from helpers.comparing.gaps import distance, percent
from helpers.findings.codes import Finding, finding, name_layers
from helpers.memory.meta_cuda.shapes import list_tensors, map_tensors
from helpers.usercode.samples import largest_first, sample_bytes


@dataclass(frozen=True)
class Evidence:
    """What the experiments of `gather_evidence` showed about the cause of a gap."""

    mixing_layer: str | None
    growth: str  # How the loss answers to copies of a batch: "none", "sum", "part sum" or "other".
    padding_matters: bool | None  # None if the samples differ in size, and we could not test it.


@dataclass(frozen=True)
class Split:
    """Gradients with BatchNorm frozen, from one batch and from its parts."""

    by: str  # "ranks", "dp" or "accumulation"
    whole: Tensor
    combined: Tensor
    parts: list[Gradient]

    @property
    def gap(self) -> float:
        return distance(self.combined, self.whole)


def gather_evidence(trial: Trial) -> Evidence:
    """Run the experiments that tell the causes of a gap apart. Call it in one rank.

    Every sample gets the same noise here, so that its place in the batch does not matter.
    """
    trial = trial.under(period=1)
    return Evidence(_first_mixing_layer(trial), _growth_with_copies(trial), _padding_matters(trial))


def _first_mixing_layer(trial: Trial) -> str | None:
    """Name the first layer whose output for one sample depends on another sample.

    The batches (a, b, b) and (a, c, c) hold the same samples as (a, b, c) and (a, c, b). A layer
    that treats each sample alone puts out the same values for both pairs, in another order. We
    need not know where its batch dimension is, or whether it sorts or packs the samples. The
    largest sample, a, is in every batch, so that the padding stays the same.
    """
    ordered = largest_first(trial.samples)
    a, b, c = ordered[0], ordered[len(ordered) // 2], ordered[-1]
    apart = _sorted_outputs(trial, [[a, b, b], [a, c, c]])
    together = _sorted_outputs(trial, [[a, b, c], [a, c, b]])
    for layer, values in apart.items():
        others = together.get(layer, values[:0])
        # fp32's rounding is 1e-7, and a deep network multiplies it by up to about a thousand.
        if len(values) == len(others) and (values - others).norm() > 1e-4 * values.norm():
            return layer
    return None


def _sorted_outputs(trial: Trial, batches: list[Samples]) -> dict[str, Tensor]:
    """Return an even selection of each layer's sorted output, in the order that they finish."""
    outputs: dict[str, list[Tensor]] = {}

    def add(layer: str, output: object) -> None:
        tensors = list_tensors(output)
        if not layer and any(tensor.numel() == 1 and tensor.requires_grad for tensor in tensors):
            return  # The model returns its loss, and its other outputs may be CLIP's scores.
        for tensor in tensors:
            if tensor.is_floating_point() and tensor.numel() > 1:  # A single value is a loss.
                values = tensor.detach().to_dense().float().nan_to_num(0).flatten()
                # Larger values are an attention mask's.
                outputs.setdefault(layer, []).append(values[values.abs() < 1e9])

    for batch in batches:
        runner = trial.runner()
        runner.layers.on_output = add
        runner.loss(batch)
    kept = {}
    for layer in list(outputs):
        values = torch.cat(outputs.pop(layer)).numpy()
        values.sort()  # NumPy's sort is many times quicker than PyTorch's.
        kept[layer] = torch.tensor(values[:: 1 + len(values) // 2**16])
    return kept


def _growth_with_copies(trial: Trial) -> str:
    """Say how the loss changes when its batch is repeated, as `Evidence.growth`.

    A mean stays the same, a sum grows in equal steps, and InfoNCE grows as a logarithm.
    """
    once, twice, thrice = (
        trial.runner().loss(trial.samples[:2] * copies).item() for copies in (1, 2, 3)
    )
    if math.isclose(once, twice, rel_tol=1e-4):
        return "none"
    if math.isclose(twice, 2 * once, rel_tol=1e-4):
        return "sum"
    return "part sum" if math.isclose(thrice - twice, twice - once, rel_tol=0.01) else "other"


def _padding_matters(trial: Trial) -> bool | None:
    """Compare the smallest sample's loss with its loss when it is padded to the largest."""
    small, large = min(trial.samples, key=sample_bytes), max(trial.samples, key=sample_bytes)
    if sample_bytes(small) == sample_bytes(large):
        return False
    # This cuts the large sample out of the collated batch again, which not every batch allows.
    with contextlib.suppress(Exception):
        runner = trial.runner()
        two = runner.batch([large, small])
        cut = partial(_keep_last_two, [tensor.shape for tensor in list_tensors(two)])
        padded = runner.loss([large, small, small], cut).item()
        plain = trial.runner().loss([small, small]).item()
        return not math.isclose(padded, plain, rel_tol=1e-5)
    return None


def _keep_last_two(shapes_for_two: list[torch.Size], batch_of_three: object) -> object:
    """Cut the first sample out of a collated batch of three, and keep the padding."""
    shapes = iter(shapes_for_two)

    def cut(tensor: Tensor) -> Tensor:
        for dim, sizes in enumerate(zip(next(shapes), tensor.shape, strict=True)):
            if sizes == (2, 3):
                tensor = tensor.narrow(dim, 1, 2).contiguous()
            elif sizes[0] != sizes[1]:
                raise ValueError("this tensor has no row for each sample")
        return tensor

    if len(list_tensors(batch_of_three)) != len(shapes_for_two):
        raise ValueError("the batch is a list of samples")
    return map_tensors(cut, batch_of_three)


def explain_gap(split: Split, evidence: Evidence, model: nn.Module) -> list[Finding]:
    """Turn the evidence into `loss-scale` and `cross-sample` findings."""
    parts = len(split.parts)
    if split.by == "accumulation":
        moved = f"accumulated over {parts} batches, the gradient is {percent(split.gap)} away from "
        moved += "one large batch's"
    else:
        moved = f"on {parts} devices the gradient is {percent(split.gap)} away from one device's"
    layer = evidence.mixing_layer
    # DataParallel computes the loss once, after the gather, unless the model itself returns it.
    # So a sum is only to blame there if no layer is.
    summed = evidence.growth in ("sum", "part sum") and (split.by != "dp" or layer is None)

    findings = [_summed_loss(evidence.growth, moved)] if summed else []
    if layer is not None:
        problem = (
            f"The output of {name_layers([layer])} for one sample depends on the others in its "
            f"batch, so {moved}, BatchNorm aside."
        )
        fix = "Compute it from each sample alone, or use fixed statistics."
        if hasattr(model.get_submodule(layer), "batch_first"):
            fix = "Check its batch_first argument: it seems to take the samples for a sequence."
        elif evidence.growth == "other" and not any(part.gathers for part in split.parts):
            fix += f" If it is part of a contrastive loss, {_GATHER[split.by]}."
        return [*findings, finding("cross-sample", problem, fix, layer=layer)]
    if summed:
        return findings
    weights = _weights_that_close_the_gap(split)
    if weights is None:
        return [_samples_interact(split, evidence, moved)]
    return [_wrong_weights(split, weights, moved)]


def _weights_that_close_the_gap(split: Split) -> Tensor | None:
    """Look for a weighted sum of the parts' gradients that gives the whole batch's gradient.

    If there is one, then each sample's gradient is right, and only the averaging is wrong. Least
    squares finds it. Gradients have thousands of values and there are at most four weights, so a
    fit that removes nine tenths of the gap is no accident.
    """
    columns = torch.stack([part.vector for part in split.parts], dim=1)
    weights = torch.linalg.lstsq(columns, split.whole[:, None], driver="gelsd").solution.flatten()
    return weights if distance(columns @ weights, split.whole) < split.gap / 10 else None


def _summed_loss(growth: str, moved: str) -> Finding:
    what = "The loss" if growth == "sum" else "One term of the loss"
    problem = f"{what} is a sum over samples, and the devices' losses are averaged: {moved}."
    return finding("loss-scale", problem, "Use a mean, or multiply the sum by the world size.")


def _wrong_weights(split: Split, weights: Tensor, moved: str) -> Finding:
    """Report a gap that goes once the parts' gradients are averaged with `weights`."""
    parts = len(split.parts)
    if weights.std() < 0.01 * weights.mean():
        problem = f"Every device's loss is off by the same factor: {moved}."
        fix = (
            f"The devices' losses are averaged, so multiply yours by {parts * weights.mean():.3g} "
            f"on {parts} devices. If you divide by a count over all ranks, or gather features "
            "without their gradients, that factor is the world size."
        )
        return finding("loss-scale", problem, fix)
    whose = "batches'" if split.by == "accumulation" else "devices'"
    needed = ", ".join(f"{weight:.2f}" for weight in weights.tolist())
    why = "so each seems to divide by a total of its own, such as its tokens or its sum of weights"
    divisor = "same total"
    if any(part.class_weights for part in split.parts):
        why, divisor = (
            "since each divides by the sum of its own class weights",
            "sum of the weights",
        )
    problem = f"The {whose} losses get equal weights, but they need {needed}, {why}: {moved}."
    return finding("loss-scale", problem, _DIVIDE_OVER_THE_GLOBAL_BATCH[split.by].format(divisor))


_DIVIDE_OVER_THE_GLOBAL_BATCH = {
    "ranks": "Divide each rank's summed loss by the {} over all ranks (all_reduce it), and "
    "multiply by the world size.",
    "dp": "Return the summed loss and the {} from the model, and divide after the gather.",
    "accumulation": "In your loop, first take the {} over all the batches of a step, and divide "
    "each batch's summed loss by it. The audit cannot see your loop, and will still report it.",
}
_GATHER = {
    "ranks": "gather the features with a differentiable all_gather (lesson 03)",
    "dp": "compute the loss outside the model, after the gather",
    "accumulation": "use a larger per-device batch in place of accumulation",
}


def _samples_interact(split: Split, evidence: Evidence, moved: str) -> Finding:
    """Report a gap that no weighting closes, and that no layer is known to cause."""
    if split.by == "ranks" and any(part.gathers for part in split.parts):
        problem = f"The step gathers from all ranks, and yet {moved}. The cause is unknown."
        fix = (
            "Check that the targets point at this rank's rows of what was gathered, and that "
            "gradients flow back through the gather."
        )
    elif evidence.growth == "other":
        problem = f"The loss compares samples with each other, as a contrastive loss does: {moved}."
        fix = f"To compare them over the global batch, {_GATHER[split.by]}."
    elif evidence.padding_matters:
        problem = f"A sample's loss depends on how much it is padded: {moved}."
        fix = "Mask the padding in attention, in pooling and in the loss, or pad to a fixed length."
    else:
        causes = [
            "has terms that are divided by different counts",
            "uses a statistic of the whole batch, as Dice and a router's balancing loss do",
        ]
        if evidence.padding_matters is None:
            causes.append("depends on how the batch is padded")
        problem = (
            f"A sample's gradient depends on the rest of its batch: {moved}, and no weighting "
            f"closes that gap. The cause is unknown. Maybe the step {', or '.join(causes)}."
        )
        fix = (
            "Many recipes accept this, but results then depend on the per-device batch. To remove "
            "it, take each count and statistic over the global batch"
        )
        fix += ", and pad every batch alike." if evidence.padding_matters is None else "."
    return finding("cross-sample", problem, fix)
