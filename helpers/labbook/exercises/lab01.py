from functools import partial
from typing import Any

import torch
from torch import Tensor

import helpers
from helpers.emulation.devices import virtual_devices
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import linear, numbers, real_chunks
from helpers.labbook.judging import Case


@exercise(
    "DataParallel fixes one length for the chunks before it cuts anything.",
    "That length is batch / devices, rounded up. Take it off the batch until nothing is left.",
    "With length = math.ceil(batch / devices), the chunks start at range(0, batch, length).",
)
def chunk_sizes(answer: Answer) -> None:
    first = [(4, 2), (5, 2), (2, 4), (9, 4), (10, 4)]
    for batch, devices in first + [(b, d) for b in range(1, 40) for d in range(1, 9)]:
        case, sizes = Case(f"batch={batch}, devices={devices}"), real_chunks(batch, devices)
        even = [len(part) for part in torch.arange(batch).tensor_split(devices)]
        known = {
            "Leave out the devices that get nothing.": sizes + [0] * (devices - len(sizes)),
            "DataParallel does not spread the samples evenly. It fixes a length first.": even,
        }
        actual = case.run(answer, batch, devices)
        case.expect(actual, sizes, known=known, draw=partial(_draw_chunks, sizes))


def _draw_chunks(sizes: list[int], actual: Any) -> Any:
    if len(actual) > 16 or sum(actual) > 99:
        return None
    panels = {"DataParallel": sizes, "your answer": list(actual)}
    rows = {name: torch.arange(sum(cut)).split(cut) for name, cut in panels.items()}
    return helpers.views.shares(rows, "Where the samples go", unit="device")


@exercise(
    "A mean over three samples should count three times as much as a mean over one.",
    "Turn each mean back into a sum, add the sums, and divide by the number of all samples.",
)
def combine_losses(answer: Answer) -> None:
    for batch, devices in [(3, 2), (4, 2), (10, 4), (23, 8)]:
        losses = numbers(batch).abs().requires_grad_()
        chunks = losses.split(real_chunks(batch, devices))
        means = torch.stack([chunk.mean() for chunk in chunks])
        sizes = torch.tensor([len(chunk) for chunk in chunks])
        case = Case(f"chunks of {sizes.tolist()}")
        known = {"The plain mean of the means favours the samples of a short chunk.": means.mean()}
        actual = case.run(answer, means, sizes)
        case.expect(actual, losses.mean(), known=known, tolerance=1e-6)
        case.require(actual.requires_grad, "The value is right, but backward() cannot reach it.")


@exercise(
    "Print the shape of what the wrapper returns. How many rows went in?",
    "DataParallel cuts every tensor argument, and the offset has only one row to cut.",
    "Make the offset a buffer of the module, with register_buffer, so that it is replicated.",
)
def offset_gradient(answer: Answer) -> None:
    for batch, devices in [(4, 2), (8, 4), (10, 4)]:
        layer, x, offset = linear(2, 2), numbers(batch, 2), numbers(1, 2)
        sizes = real_chunks(batch, devices)

        def gradient(rows: Tensor, layer: Any = layer, offset: Tensor = offset) -> Tensor:
            return torch.autograd.grad((layer(rows) + offset).square().mean(), layer.weight)[0]

        expected = gradient(x)
        known = {"Only the first chunk was used: the rest vanished.": gradient(x[: sizes[0]])}
        seen: list[int] = []
        layer.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(len(inputs[0])))  # type: ignore[misc]
        case = Case(f"{batch} samples on {devices} devices")
        with virtual_devices(devices):
            case.expect(case.run(answer, layer, x, offset), expected, "the gradient", known=known)
        case.expect(seen, sizes, "the chunks that the layer got (keep DataParallel)")
