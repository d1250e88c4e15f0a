import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import DIVIDED_TWICE, Rank, run_ddp
from helpers.labbook.exercises.oracles import pick, trained, weights
from helpers.labbook.judging import Case


class _WatchedDataset(Dataset[tuple[Tensor, Tensor]]):
    """Marks the samples that are read."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y, self.read = x, y, torch.zeros(len(x), dtype=torch.bool)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int | slice | Tensor) -> tuple[Tensor, Tensor]:
        self.read[index] = True
        return self.x[index], self.y[index]

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """As `TensorDataset` has them. Whoever takes these has read everything."""
        return self[:]


@dataclass(frozen=True)
class _Usage:
    value: object
    weights: Tensor
    seen: list[int]  # The samples that went through the model, in order.
    reads: int  # How many different samples were read.


def _use(answer: Answer, model: nn.Module, data: _WatchedDataset, *args: object) -> _Usage:
    seen: list[int] = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...], __: Tensor) -> None:
        rows = inputs[0].detach().reshape(-1, 2)
        seen.extend(torch.cdist(rows.float(), data.x).argmin(1).tolist())

    model.register_forward_hook(note)
    data.read = data.read.clone().share_memory_()  # With this rank's DataLoader workers alone.
    return _Usage(answer(model, data, *args), weights(model), seen, int(data.read.sum()))


def _train(answer: Answer, *args: object) -> None:
    answer(*args)  # It may return its DDP wrapper, which cannot leave the rank.


@exercise(
    "The sampler gives one index to each rank in turn: 0 to rank 0, 1 to rank 1, and so on.",
    "First pad the list of indices to a multiple of world_size, by starting again from 0.",
    "Take every world_size-th position, starting at rank. Position p holds index p % samples.",
)
def rank_indices(answer: Answer) -> None:
    def compare(case: Case, samples: int, ranks: int) -> None:
        dataset: Any = range(samples)
        everyone = range(ranks)
        shares: list[list[int]] = [
            list(DistributedSampler(dataset, ranks, r, False)) for r in everyone
        ]
        known = {
            "Every rank needs the same number of indices: pad from the start.": [
                list(range(rank, samples, ranks)) for rank in everyone
            ],
            "With fewer samples than ranks, the padding repeats the indices more than once.": [
                (2 * list(dataset))[: ranks * len(shares[0])][rank::ranks] for rank in everyone
            ],
            "The sampler takes every world_size-th index. It does not cut chunks.": [
                chunk.tolist() for chunk in torch.arange(samples).chunk(ranks)
            ],
        }
        with case.forbid(DistributedSampler, "__iter__", "Write it without DistributedSampler."):
            actual = [case.run(answer, samples, rank, ranks) for rank in everyone]
        case.expect(actual, shares, "each rank's indices", known=known, draw=partial(_draw, shares))

    for samples, ranks in [(4, 2), (5, 2), (10, 4), (12, 3), (7, 1), (2, 8), (37, 5)]:
        compare(Case(f"{samples} samples on {ranks} ranks"), samples, ranks)
    for most in 10 * [6, 200]:
        compare(Case("other numbers of samples and ranks", hidden=True), pick(1, most), pick(2, 16))


def _draw(shares: list[list[int]], actual: Sequence[Sequence[int]]) -> object:
    panels = {"DistributedSampler": shares, "your answer": [list(share)[:40] for share in actual]}
    return _draw_shares(panels, "Which rank reads which sample")


def _draw_shares(panels: dict[str, list[list[int]]], title: str) -> object:
    from helpers import views

    return views.shares(panels, title)


@exercise(
    "DistributedSampler would pad, so do not use it. The ranks' shares may be unequal here.",
    "Let a rank take range(rank, len(dataset), world_size), and count its correct predictions.",
    "Put the count in a tensor, all_reduce it, and divide by len(dataset).",
)
def exact_accuracy(answer: Answer) -> None:
    for samples, ranks, case in [
        (5, 2, Case("5 samples on 2 ranks")),
        (10, 4, Case("10 samples on 4 ranks")),
        (3 * pick(8, 15) + 1, 3, Case("more samples", hidden=True)),
    ]:
        model, x = nn.Linear(2, 3), torch.randn(samples, 2)
        # The first sample, which padding repeats, and the last, which may be dropped, are right.
        right = torch.tensor([index % 5 not in (1, 2) for index in range(samples)])
        right[-1] = True
        data = _WatchedDataset(x, (model(x).argmax(1) + ~right) % 3)
        padded = right[torch.arange(samples + -samples % ranks) % samples]
        means = [right[rank::ranks].double().mean().item() for rank in range(ranks)]
        known = {
            "The sampler's padding was counted.": [padded.double().mean().item()] * ranks,
            "The sampler's padding was counted among the right predictions.": [
                padded.sum().item() / samples
            ]
            * ranks,
            "The last samples were left out.": [
                right[: samples - samples % ranks].sum().item() / samples
            ]
            * ranks,
            "Each rank has only its own score. Combine them with all_reduce.": means,
            "Shares differ in length, so add counts, not means.": [sum(means) / ranks] * ranks,
        }
        results = case.launch(partial(_use, answer, model, data), ranks)
        expected = [right.double().mean().item()] * ranks
        case.expect([r.value for r in results], expected, "each rank's result", known=known)
        most = max(len(set(result.seen)) for result in results)
        case.require(
            most <= samples // ranks + samples % ranks,  # One rank may take all that are left over.
            "The value is right, but one rank ran the model on most samples. Share the work.",
        )


@exercise(
    "Three things change: the model is wrapped, the loader gets a sampler, and its batch_size.",
    "The loader's batch_size is the per-device batch: global_batch // world size.",
    "Use DistributedSampler(dataset, shuffle=False), and call the DDP wrapper in the loop.",
)
def train_ddp(answer: Answer) -> None:
    def compare(case: Case, samples: int, batch: int, epochs: int, ranks: int) -> None:
        model, x, y = nn.Linear(2, 1), torch.randn(samples, 2), torch.randn(samples, 1)

        def one_device(size: int, lr: float = 0.1, used: int = samples) -> Tensor:
            epoch = list(zip(x[:used].split(size), y[:used].split(size), strict=True))
            return trained(model, epochs * epoch, lr=lr)

        known = {
            "That is a global batch of global_batch × world size.": one_device(batch * ranks),
            "The global batch is the same, so keep the learning rate.": one_device(
                batch, lr=0.1 * ranks
            ),
            DIVIDED_TWICE: one_device(batch, lr=0.1 / ranks),
            "Each rank trained on all the samples. Does the loader have a sampler?": one_device(
                batch // ranks
            ),
            "One device also trains on the epoch's last, smaller batch.": one_device(
                batch, used=samples - samples % batch
            ),
        }
        work = partial(_use, partial(_train, answer), model, _WatchedDataset(x, y), batch, epochs)
        results = case.launch(work, ranks)
        _require_agreement(case, results)
        steps = [[index // batch for index in dict.fromkeys(result.seen)] for result in results]
        case.require(
            all(order == sorted(order) for order in steps),
            "The samples were shuffled. DistributedSampler does that unless shuffle=False.",
        )
        case.expect(results[0].weights, one_device(batch), "the weights", known=known)
        case.require(
            all(result.reads <= samples // ranks for result in results),
            "The weights are right, but a rank read other ranks' samples from the dataset.\n"
            "It should read only its share.",
        )

    compare(Case("8 samples, global_batch=4, 2 epochs and 2 ranks"), 8, 4, 2, 2)
    compare(Case("more ranks and epochs, and a smaller last batch", hidden=True), 24, 9, 3, 3)


def _require_agreement(case: Case, results: list[_Usage]) -> None:
    same = all(torch.allclose(result.weights, results[0].weights) for result in results)
    case.require(same, "The ranks end with different weights. Does the loop call a DDP wrapper?")


@exercise(
    "Print the first batch of each epoch.",
    "The sampler seeds its shuffle with an epoch number, and your loop must give it that number.",
    "Call sampler.set_epoch(epoch) at the start of each epoch.",
)
def train_shuffled(answer: Answer) -> None:
    for samples, batch, count, ranks, case in [
        (12, 2, 3, 2, Case("12 samples, per_device_batch=2, 3 epochs and 2 ranks")),
        (36, 3, 5, 3, Case("more ranks and epochs", hidden=True)),
    ]:
        model, x, y = nn.Linear(2, 1), torch.randn(samples, 2), torch.randn(samples, 1)
        work = partial(_use, partial(_train, answer), model, _WatchedDataset(x, y), batch, count)
        results = case.launch(work, ranks)
        lengths = [len(result.seen) for result in results]
        case.expect(
            lengths, [count * samples // ranks] * ranks, "samples that each rank trained on"
        )
        epochs = torch.tensor([result.seen for result in results]).view(ranks, count, -1).unbind(1)
        problem = ""
        if any(len(epoch.unique()) < samples for epoch in epochs):
            problem = "The ranks' shares overlap"
        elif len(torch.stack(epochs).unique(dim=0)) < count:
            problem = "Epochs repeat the same order"
        if problem:
            panels = {f"epoch {number}": epoch.tolist() for number, epoch in enumerate(epochs[:3])}
            raise case.wrong(f"{problem}.", draw=partial(_draw_shares, panels, problem))
        _require_agreement(case, results)
        steps = [step.flatten() for epoch in epochs for step in epoch.split(batch, dim=1)]
        after = partial(trained, model, [(x[step], y[step]) for step in steps])
        known = {DIVIDED_TWICE: after(lr=0.1 / ranks)}
        case.expect(results[0].weights, after(), "the weights", known=known)


@exercise(
    "Print the BatchNorm layer's running_mean on each rank. Which of them would be saved?",
    "DDP's wrapper sends rank 0's buffers to the others. Calling model.module skips that.",
    "Before the loop, call dist.broadcast(buffer, src=0) for each of model.buffers().",
)
def exact_loss(answer: Answer) -> None:
    def work(data: _WatchedDataset, rank: Rank) -> object:
        rank.model(rank.x).sum().backward()
        # Each rank has running statistics of its own now. Make that plain in every layer.
        for name, buffer in rank.model.named_buffers():
            if name.endswith("running_mean"):
                buffer += dist.get_rank()
        before = copy.deepcopy(rank.model.module).double().eval()
        errors = (before(data.x.double()) - data.y).square().detach()
        value = answer(rank.model, data)
        dist.barrier()  # A collective that only some ranks have called shows up here.
        return value, errors, int(data.read.sum())

    for samples, ranks, depth, case in [
        (5, 2, 1, Case("5 samples on 2 ranks, after a training step")),
        (22, 3, 2, Case("more samples, ranks and layers", hidden=True)),
    ]:
        blocks = (m for _ in range(depth) for m in (nn.BatchNorm1d(2), nn.Linear(2, 2)))
        model, x = nn.Sequential(*blocks), torch.randn(4 * ranks, 2)
        data = _WatchedDataset(torch.randn(samples, 2), torch.randn(samples, 2))
        outcomes = run_ddp(case, ranks, model, (x, x), partial(work, data))
        values, errors, reads = zip(*(outcome.value for outcome in outcomes), strict=True)
        mixed = torch.cat([own[rank::ranks] for rank, own in enumerate(errors)]).mean().item()
        known = {
            "Each rank used its own BatchNorm statistics. Rank 0's are the ones that are saved.": (
                [mixed] * ranks
            ),
            "Those are the last rank's statistics. Rank 0's are the ones that are saved.": (
                [errors[-1].mean().item()] * ranks
            ),
        }
        case.expect(values, [errors[0].mean().item()] * ranks, "each rank's result", known=known)
        case.require(
            max(reads) <= samples // ranks + samples % ranks,
            "The value is right, but one rank read most samples. Share the work.",
        )
