import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.emulation.devices import virtual_devices
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import my_chunk, one_device_gradient, pick
from helpers.labbook.judging import Case, calls_to
from helpers.workers.collectives import record_collectives


def _wrong_statistics(parts: list[Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Map each usual mistake to the mean and the variance that it gives for the ranks' samples."""
    x, counts = torch.cat(parts), torch.tensor([float(len(part)) for part in parts])
    means = torch.stack([part.mean(0) for part in parts])
    variances = torch.stack([part.var(0, correction=0) for part in parts])
    mean, within = x.mean(0), counts @ variances / len(x)
    unweighted = "Ranks with more samples must count for more"
    return {
        "Averaging the variances misses the spread between the ranks.": (mean, within),
        f"{unweighted}.": (means.mean(0), variances.mean(0) + means.var(0, correction=0)),
        f"{unweighted}, in the mean too.": (means.mean(0), (x - means.mean(0)).square().mean(0)),
        f"{unweighted}, in the variance too.": (mean, (variances + (means - mean) ** 2).mean(0)),
        "Divide by the number of samples, not by one less.": (mean, x.var(0)),
    }


@exercise(
    "The mean is the average of the ranks' means, each weighted by its number of samples.",
    "The variance has two parts: the spread within each rank, and the spread of their means.",
    "Average variances + (means - mean) ** 2, with the same weights.",
)
def merge_statistics(answer: Answer) -> None:
    def compare(case: Case, sizes: list[int]) -> None:
        x, counts = 1 + 2 * torch.randn(sum(sizes)), torch.tensor(sizes).float()
        means = torch.stack([part.mean() for part in x.split(sizes)])
        variances = torch.stack([part.var(correction=0) for part in x.split(sizes)])
        mean, variance = x.double().mean().item(), x.double().var(correction=0).item()
        wrong = _wrong_statistics(list(x.split(sizes)))
        known = {text: [value.item() for value in pair] for text, pair in wrong.items()}
        case.expect(case.run(answer, counts, means, variances), (mean, variance), known=known)

    for sizes in ([2, 2], [2, 6], [3, 1, 5, 4]):
        compare(Case(f"{sizes} samples on {len(sizes)} ranks"), sizes)
    for ranks in (3, 5, 8):
        compare(Case("more ranks", hidden=True), [pick(1, 30) for _ in range(ranks)])


@exercise(
    "The ranks need three totals: the count, each channel's sum, and its sum of squares.",
    "all_reduce them. Then mean = sum / count, and variance = squares / count - mean ** 2.",
)
def synced_forward(answer: Answer) -> None:
    def work(case: Case, parts: list[Tensor]) -> tuple[object, int]:
        no_layer = case.forbid(nn.SyncBatchNorm, "forward", "Write it without nn.SyncBatchNorm.")
        with no_layer, record_collectives() as log:
            output = answer(parts[dist.get_rank()].clone())
        return output, sum(call.nbytes for call in log)

    def norm(x: Tensor, eps: float = 1e-5) -> Tensor:
        return nn.functional.batch_norm(x.double(), None, None, training=True, eps=eps)

    for sizes, scales, case in [
        ([2, 2], [1.0], Case("2 samples on each of 2 ranks")),
        ([2, 5, 3], [1.0, 2.0], Case("[2, 5, 3] samples on 3 ranks, and 2 channels")),
        ([900, 700], [3.0, 0.003, 1.0], Case("many samples, some of them tiny", hidden=True)),
    ]:
        x = (1 + torch.randn(sum(sizes), len(scales))) * torch.tensor(scales)
        parts, expected = list(x.split(sizes)), list(norm(x).split(sizes))
        known = {
            "Each rank used its own statistics.": [norm(part) for part in parts],
            "BatchNorm adds 1e-5 to the variance.": list(norm(x, eps=1e-30).split(sizes)),
        }
        for text, (mean, variance) in _wrong_statistics(parts).items():
            known[text] = list(((x - mean) / (variance + 1e-5).sqrt()).split(sizes))
        outputs, sent = zip(*case.launch(partial(work, case, parts), len(sizes)), strict=True)
        # E[x²] - E[x]² is a right formula, and in float32 it loses about three more digits.
        case.expect(outputs, expected, known=known, tolerance=1e-3, draw=partial(_draw, expected))
        # Statistics take up to 2 KB when they are pickled, so only the large case can tell.
        case.require(
            max(sent) < max(4000, parts[-1].nbytes // 2),
            f"A rank sent {max(sent):,} bytes. Send statistics, not samples.",
        )


def _draw(expected: list[Tensor], outputs: list[Tensor]) -> object:
    from helpers import views

    panels = {"SyncBatchNorm": expected, "your answer": outputs}
    first = {name: [part[:, 0] for part in parts] for name, parts in panels.items()}
    return views.normalization(first, "The output's first channel")


@exercise(
    "Read the lesson's table. Which remedies work under DP? Which keep a trained model's output?",
    "Freeze BatchNorm: put those layers, and only those, in eval() mode.",
)
def choose_remedy(answer: Answer) -> None:
    for depth, devices, case in [
        (1, 2, Case("1 BatchNorm layer, and 2 samples on each of 2 devices")),
        (2, 4, Case("2 BatchNorm layers, and 2 samples on each of 4 devices")),
        (4, 3, Case("a deeper model", hidden=True)),
    ]:
        model = nn.Sequential()
        for _ in range(depth):
            model = nn.Sequential(model, nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        model = nn.Sequential(model, nn.Dropout(0.0))
        model(2 + torch.randn(50, 4))  # So its running statistics are no longer the initial ones.
        x = 1 + torch.randn(2 * devices, 4)
        with virtual_devices(devices):
            unchanged = nn.DataParallel(copy.deepcopy(model))(x)
            expected = copy.deepcopy(model).double().eval()(x.double())
            fixed = case.run(answer, model)
            case.require(isinstance(fixed, nn.Module), "It should return the model.")
            actual = case.run(nn.DataParallel(fixed), x)
        known = {
            "Each replica still uses its own two samples. (Under DP nothing syncs.)": unchanged
        }
        case.expect(actual, expected, "the trained model's output", known=known)
        kinds = nn.Dropout, nn.Linear, nn.Tanh
        others = [layer for layer in fixed.modules() if isinstance(layer, kinds)]
        case.require(len(others) == 2 * depth + 1, "Keep the model's other layers.")
        resting = sorted({type(layer).__name__ for layer in others if not layer.training})
        case.require(not resting, f"{' and '.join(resting)} should stay in training mode.")
        case.require(
            actual.requires_grad and all(p.requires_grad for m in others for p in m.parameters()),
            "The Linear layers should still be trainable, with their biases.",
        )


class _NormAndReLU(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


@exercise(
    "Print the model before and after converting it. What else did the first layer do?",
    "The converter keeps only the BatchNorm part. Put the ReLU back, as a layer of its own.",
)
def synced_gradient(answer: Answer) -> None:
    def work(norm: nn.Module, head: nn.Module, x: Tensor, y: Tensor) -> tuple[object, int, int]:
        with (
            calls_to(nn.SyncBatchNorm, "forward") as synced,
            calls_to(nn.parallel.DistributedDataParallel, "forward") as wrapped,
        ):
            return answer(norm, head, my_chunk(x), my_chunk(y)), len(synced), len(wrapped)

    def compare(case: Case, ranks: int, width: int) -> None:
        norm, plain, head = _NormAndReLU(width), nn.BatchNorm1d(width), nn.Linear(width, 1)
        nn.init.normal_(norm.weight)
        nn.init.normal_(norm.bias, std=0.2)
        plain.load_state_dict(norm.state_dict())
        x, y = torch.randn(3 * ranks, width), torch.randn(3 * ranks, 1)

        def gradient(first: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            of_all = one_device_gradient(nn.Sequential(first, head), x, y)
            return of_all[-1 - width : -1].view(1, width)  # The head's bias comes last.

        shares = zip(x.chunk(ranks), y.chunk(ranks), strict=True)
        known = {
            "That is the gradient of a model without the ReLU.": gradient(plain, x, y),
            "BatchNorm is not synced.": sum(gradient(norm, *share) for share in shares) / ranks,
        }
        launched = case.launch(partial(work, norm, head, x, y), ranks)
        results, synced, wrapped = zip(*launched, strict=True)
        if all(isinstance(result, Tensor) for result in results):
            case.require(
                all(torch.equal(result, results[0]) for result in results),
                "The ranks' gradients differ, so nothing was averaged.\n"
                "Call a DDP wrapper, and keep it in a variable until backward() has run.",
            )
        for result in results:
            case.expect(result, gradient(norm, x, y), "the head's gradient", known=known)
        case.require(all(synced), "The gradient is right, but no SyncBatchNorm ran. Keep it.")
        case.require(all(wrapped), "The gradient is right, but no DDP wrapper ran. Keep it.")

    compare(Case("2 ranks"), 2, 2)
    compare(Case("more ranks and channels", hidden=True), 3, 5)
