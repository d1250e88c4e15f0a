from collections.abc import Sequence
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from helpers.emulation.devices import virtual_devices
from helpers.labbook.comparing import show
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import pick, real_chunks
from helpers.labbook.exercises.replicas import DeviceWatcher
from helpers.labbook.judging import Case


@exercise(
    "DataParallel first chooses one length for the chunks, and then cuts the batch.",
    "That length is batch / devices, rounded up. Take chunks of it until no sample is left.",
    "With length = math.ceil(batch / devices), the chunks start at range(0, batch, length).",
)
def chunk_sizes(answer: Answer) -> None:
    def compare(case: Case, batch: int, devices: int) -> None:
        sizes = real_chunks(batch, devices)
        even = [len(part) for part in torch.arange(batch).tensor_split(devices)]
        known = {
            "Leave out the devices that get nothing.": sizes + [0] * (devices - len(sizes)),
            "Leave out an empty last chunk.": sizes + [0],
            "DataParallel does not spread the samples evenly. It chooses a length first.": even,
        }
        actual = case.run(answer, batch, devices)
        case.expect(actual, sizes, known=known, draw=partial(_draw_chunks, sizes))

    first = [(4, 2), (5, 2), (2, 4), (9, 4), (10, 4)]
    for batch, devices in first + [(b, d) for b in range(1, 25) for d in range(1, 9)]:
        compare(Case(f"batch={batch}, devices={devices}"), batch, devices)
    for _ in range(30):
        compare(Case("a larger batch and more devices", hidden=True), pick(25, 999), pick(2, 32))


def _draw_chunks(sizes: list[int], actual: Sequence[int]) -> object:
    from helpers import views

    if len(actual) > 16 or sum(actual) > 99:
        return None
    panels = {"DataParallel": sizes, "your answer": list(actual)}
    rows = {name: torch.arange(sum(cut)).split(cut) for name, cut in panels.items()}
    return views.shares(rows, "Where the samples go", unit="device")


@exercise(
    "A mean over three samples should count three times as much as a mean over one.",
    "Turn each mean back into a sum, add the sums, and divide by the number of all samples.",
)
def combine_losses(answer: Answer) -> None:
    for batch, devices, hidden in [
        (3, 2, False),
        (4, 2, False),
        (10, 4, False),
        (pick(40, 60), 7, True),
        (pick(70, 99), 16, True),
    ]:
        losses, cut = torch.rand(batch, requires_grad=True), real_chunks(batch, devices)
        means = torch.stack([chunk.mean() for chunk in losses.split(cut)])
        text = "more replicas" if hidden else f"means of {show(means)}, from chunks of {cut}"
        case = Case(text, hidden=hidden)
        known = {
            "The plain mean of the means gives too much weight to a short chunk.": means.mean()
        }
        actual = case.run(answer, means, torch.tensor(cut))
        case.expect(actual, losses.double().mean(), known=known)
        if actual.requires_grad:
            case.run(actual.backward)
        case.require(
            losses.grad is not None,
            "The value is right, but backward() cannot reach the replicas' losses from it.\n"
            "Compute with the tensors themselves: no item(), detach() or torch.tensor().",
        )
        case.expect(losses.grad, torch.full([batch], 1 / batch), "each sample's gradient")


@exercise(
    "Print the shape of what the wrapper returns. How many rows went in?",
    "DataParallel cuts every tensor argument, and the offset has only one row to cut.",
    "Make the offset a buffer of the module, with register_buffer, so that it is replicated.",
)
def offset_gradient(answer: Answer) -> None:
    def compare(case: Case, batch: int, devices: int, width: int) -> None:
        layer, x, offset = nn.Linear(2, width), torch.randn(batch, 2), torch.randn(1, width)
        sizes = real_chunks(batch, devices)

        def gradient(rows: Tensor, offset: Tensor) -> Tensor:
            return torch.autograd.grad((layer(rows) + offset).square().mean(), layer.weight)[0]

        expected = gradient(x, offset)
        known = {
            "Only the first chunk was used. The rest were lost.": gradient(x[: sizes[0]], offset),
            "The offset was not added.": gradient(x, 0 * offset),
        }
        seen: list[int] = []
        layer.register_forward_hook(lambda _, __, output: seen.append(len(output)))
        watcher = DeviceWatcher()
        counting = patch("torch.cuda.device_count", return_value=devices)  # As on real GPUs.
        with virtual_devices(devices), counting, watcher.watching():
            actual = case.run(answer, layer, x, offset)
        case.expect(actual, expected, "the gradient", known=known)
        case.require(
            not watcher.mixed,
            "The value is right on a CPU. But a replica used a tensor that would stay on device 0\n"
            "on real GPUs, so it would raise there. Only a module's parameters and buffers are\n"
            "copied to each device.",
        )
        case.expect(seen, sizes, "the chunks that the layer got (keep DataParallel)")

    for batch, devices in [(4, 2), (8, 4), (10, 4)]:
        compare(Case(f"{batch} samples on {devices} devices"), batch, devices, 2)
    compare(Case("another layer and batch", hidden=True), pick(20, 40), 3, pick(3, 6))
