import copy
from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.emulation.devices import virtual_devices
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import Rank, run_ddp
from helpers.labbook.exercises.oracles import pick, weights
from helpers.labbook.judging import Case

# Both end in `torch.batch_norm`, under whatever name they were imported.
_NO_LAYER = "Use tensor arithmetic, not a BatchNorm layer or F.batch_norm."


def _under_dp(batches: list[Tensor], devices: int) -> tuple[Tensor, Tensor]:
    """Return the last output and the running mean of a fresh BatchNorm1d."""
    norm = nn.BatchNorm1d(batches[0].shape[1], affine=False).double()
    with virtual_devices(devices):
        outputs = [nn.DataParallel(norm)(batch.double()) for batch in batches]
    return outputs[-1], norm.get_buffer("running_mean")


@exercise(
    "Cut x as DataParallel does, normalize each chunk on its own, and join the results.",
    "The variance divides by n: var(dim=0, correction=0). Add 1e-5 before the square root.",
)
def per_device_norm(answer: Answer) -> None:
    def compare(case: Case, x: Tensor, devices: int) -> None:
        expected, chunks = _under_dp([x], devices)[0], x.chunk(devices)
        known = {
            "That is BatchNorm over the whole batch.": _under_dp([x], 1)[0],
            "var() and std() divide by n - 1. BatchNorm divides by n.": _by_hand(chunks, 1),
            "BatchNorm adds 1e-5 to the variance.": _by_hand(chunks, 0, 0),
            "Add 1e-5 before the square root, not after it.": torch.cat(
                [(c - c.mean(0)) / (c.std(0, correction=0) + 1e-5) for c in chunks]
            ),
            "DataParallel cuts as chunk() does, not evenly.": _by_hand(x.tensor_split(devices)),
        }
        with case.forbid(torch, "batch_norm", _NO_LAYER):
            actual = case.run(answer, x.clone(), devices)
        # E[x²] - E[x]² is a right formula, and in float32 it loses about three more digits.
        draw = partial(_draw, expected, devices)
        case.expect(actual, expected, known=known, tolerance=1e-3, draw=draw)

    for batch, channels, devices in [(4, 1, 2), (6, 2, 2), (11, 3, 4), (9, 2, 4), (32, 4, 1)]:
        case = Case(f"{batch} samples of {channels} channel(s) on {devices} devices")
        x = torch.stack([torch.randperm(batch) for _ in range(channels)], dim=1).float()
        compare(case, x, devices)
    compare(Case("8 samples that differ very little, on 2 devices"), torch.randn(8, 1) / 300, 2)
    for _ in range(5):
        x = 1 + torch.randn(pick(60, 99), pick(2, 6))
        compare(Case("a larger batch", hidden=True), x, pick(2, 6))


def _by_hand(chunks: Sequence[Tensor], correction: int = 0, epsilon: float = 1e-5) -> Tensor:
    return torch.cat(
        [(c - c.mean(0)) / (c.var(0, correction=correction) + epsilon).sqrt() for c in chunks]
    )


def _draw(expected: Tensor, devices: int, actual: Tensor) -> object:
    from helpers import views

    outputs = {"DataParallel": expected, "your answer": actual}
    panels = {name: output[:, 0].chunk(devices) for name, output in outputs.items()}
    return views.normalization(panels, "The output's first channel", unit="device")


@exercise(
    "Only one device's statistics are kept after a step. Which samples does that device get?",
    "Start from zeros. For each batch: running = 0.9 * running + 0.1 * the first chunk's mean.",
)
def running_mean(answer: Answer) -> None:
    def compare(case: Case, sizes: list[int], channels: int, devices: int) -> None:
        batches = [5 + torch.randn(size, channels) for size in sizes]
        expected = _under_dp(batches, devices)[1]
        first, last = _under_dp(batches[:1], devices)[1], _under_dp(batches[-1:], devices)[1]
        known = {
            "That averages over all devices. Only device 0's samples count.": _under_dp(batches, 1)[
                1
            ],
            "Earlier batches count too.": last,
            "The momentum, 0.1, is the weight of the new mean.": 9 * first,
        }
        with case.forbid(torch, "batch_norm", _NO_LAYER):
            actual = case.run(answer, batches, devices)
        case.expect(actual, expected, known=known)

    for sizes, channels, devices in [([4], 1, 2), ([4, 4], 1, 2), ([12, 12, 11], 3, 4)]:
        compare(Case(f"batches of {sizes} samples on {devices} devices"), sizes, channels, devices)
    for _ in range(3):
        sizes = [pick(40, 80) for _ in range(pick(4, 8))]
        compare(Case("more batches", hidden=True), sizes, pick(2, 5), pick(2, 5))


@exercise(
    "BatchNorm1d raises if any device gets exactly one sample. An idle device does no harm.",
    "An epoch has full batches and perhaps a smaller last one. Look at the chunks of both.",
    "The last chunk is the shortest: len(torch.arange(batch).chunk(devices)[-1]).",
)
def epoch_crashes(answer: Answer) -> None:
    @cache
    def crashes(batch: int, devices: int) -> bool:
        try:
            _under_dp([torch.randn(batch, 1)], devices)
        except ValueError:
            return True
        return False

    def compare(samples: int, batch: int, devices: int, hidden: bool = False) -> None:
        sizes = sorted({len(part) for part in torch.arange(samples).split(batch)})
        expected = any(crashes(size, devices) for size in sizes)
        if hidden:
            case, what = Case("other numbers", hidden=True), ""
        else:
            case = Case(f"samples={samples}, batch_size={batch}, devices={devices}")
            what = f"for batches of {' and '.join(map(str, reversed(sizes)))}"
        case.expect(case.run(answer, samples, batch, devices), expected, what)

    cases = [(8, 4, 2), (9, 4, 2), (6, 3, 2), (26, 16, 4), (25, 16, 4), (13, 32, 4), (20, 10, 4)]
    cases += [(28, 10, 4), (8, 10, 4)]  # Only a full batch crashes; there is no full batch.
    for samples, batch, devices in cases + [(n, 24, 3 + n % 3) for n in range(2, 40)]:
        compare(samples, batch, devices)
    for _ in range(60):
        compare(pick(61, 300), pick(8, 30), pick(2, 8), hidden=True)


@exercise(
    "Read the error: which collective does rank 0 call that the others do not?",
    "The wrapper broadcasts its buffers in forward. The model inside it never communicates.",
    "Validate with model.module, not with model.",
)
def step_and_validate(answer: Answer) -> None:
    def two_calls(validation: tuple[Tensor, Tensor], rank: Rank) -> tuple[object, float, int]:
        for _ in range(2):
            score = answer(rank.model, rank.optimizer, (rank.x, rank.y), validation)
        dist.barrier()  # A collective that only some ranks have called shows up here.
        inner = rank.model.module.eval()
        loss = nn.functional.mse_loss(inner(validation[0]), validation[1]).item()
        return score, loss, int(inner.get_buffer("0.num_batches_tracked"))

    for ranks, case in [(2, Case("two calls on 2 ranks")), (3, Case("more ranks", hidden=True))]:
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        x, y = torch.randn(4 * ranks, 2), torch.randn(4 * ranks, 1)
        step = partial(two_calls, (torch.randn(6, 2), torch.randn(6, 1)))
        first, *others = run_ddp(case, ranks, model, (x, y), step)
        case.require(
            all(torch.allclose(first.weights, other.weights) for other in others),
            "The ranks should take the same step. Training must still go through the wrapper.",
        )
        score, loss, training_batches = first.value
        case.expect(training_batches, 2, "batches that BatchNorm saw in training mode")
        expected = _after_two_steps(model, x.chunk(ranks), y.chunk(ranks))
        case.expect(first.weights, expected, "the weights after two ordinary steps")
        case.expect(score, loss, "rank 0's validation loss")
        case.require(
            all(other.value[0] is None for other in others),
            "Only rank 0 should validate. The other ranks return None.",
        )


def _after_two_steps(model: nn.Module, xs: tuple[Tensor, ...], ys: tuple[Tensor, ...]) -> Tensor:
    """Train as DDP does: BatchNorm sees one rank's samples at a time."""
    model = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = torch.cat([model(x.double()) for x in xs])
        nn.functional.mse_loss(outputs, torch.cat(ys).double()).backward()
        optimizer.step()
    return weights(model)
