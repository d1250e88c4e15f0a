"""Each answer is held against one process that sees every document, with no padding."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DistributedSampler

from helpers.course import texts
from helpers.labbook.comparing import mismatch
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import gradients, pick
from helpers.labbook.judging import Case

if TYPE_CHECKING:
    from helpers.views.canvas import Picture

PAD = -100


def _documents(lengths: Sequence[int]) -> list[Tensor]:
    return [texts.text(pick(0, 3), 1, length, pick(0, 999))[0] for length in lengths]


def _gradient(model: nn.Module, loss: Tensor) -> Tensor:
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def _draw_beside(what: str, place: str, expected: Sequence[float], actual: Tensor) -> "Picture":
    from helpers import views

    series = {"one process": expected[:16], "yours": actual[:16].tolist()}
    title = f"{what}: yours, beside one process's"
    return views.lines(range(len(series["yours"])), series, title, place, "value")


def _draw_masks(masks: dict[str, Tensor], changes: list[float], document: Tensor) -> "Picture":
    from helpers.views.tokens import attention_masks

    return attention_masks(masks, changes, document, "Which token reads which")


@exercise(
    "torch.cat joins the documents. Build the targets and the positions for one document at a "
    "time, and join them in the same way.",
    "A document's targets are its tokens from the second on, and then one -100.",
    "Give each token the number of its document. `number[:, None] == number` is True within a "
    "document, and `.tril()` keeps the tokens up to each token itself.",
)
def pack_row(answer: Answer) -> None:
    model = texts.Transformer().double()
    for lengths, case in [
        ([3, 2], Case("documents of 3 and 2 tokens")),
        ([4, 1, 4], Case("documents of 4, 1 and 4 tokens")),
        ([pick(1, 9) for _ in range(6)], Case("more documents", hidden=True)),
    ]:
        documents = _documents(lengths)
        row = case.run(answer, [document.clone() for document in documents])
        case.require(
            isinstance(row, tuple | list) and len(row) == 4 and all(map(torch.is_tensor, row)),
            "Return four tensors: tokens, targets, positions and mask.",
        )
        tokens, targets, positions, mask = row
        case.expect(tokens, joined := torch.cat(documents), "the tokens")
        right = torch.cat([F.pad(document[1:], (0, 1), value=PAD) for document in documents])
        known = {
            "A document's last token is trained to predict the next document. Give it -100.": F.pad(
                joined[1:], (0, 1), value=PAD
            ),
            "Those are the tokens themselves. A token's target is the token after it.": joined,
        }
        case.expect(targets, right, "the targets", known=known)
        right = torch.cat([torch.arange(length) for length in lengths])
        known = {"The positions must start again at 0 in each document.": torch.arange(len(right))}
        draw = partial(_draw_beside, "The positions", "token", right.tolist())
        case.expect(positions, right, "the positions", known=known, draw=draw)
        case.require(
            tokens.dtype == targets.dtype == positions.dtype == torch.long,
            "The tokens, targets and positions must have the dtype torch.long.",
        )
        case.require(
            mask.dtype == torch.bool and mask.shape == (len(joined), len(joined)),
            "The mask needs the dtype torch.bool, and a row and a column for each token. Attention "
            "adds a mask of numbers to its scores, so zeros and ones would hide nothing.",
        )
        _check_mask(case, model, documents, positions, mask)


def _check_mask(
    case: Case, model: nn.Module, documents: list[Tensor], positions: Tensor, mask: Tensor
) -> None:
    alone = torch.cat([model(document) for document in documents])
    change = ((model(torch.cat(documents), mask, positions) - alone).norm() / alone.norm()).item()
    if change < 1e-9:  # float64's rounding is 1e-16.
        return
    document = torch.repeat_interleave(torch.tensor([len(each) for each in documents]))
    right = (document[:, None] == document).tril()
    if torch.equal(mask, ~right):
        advice = "Your mask is inverted. True means that a token may be read."
    elif mask.triu(1).any():
        advice = "A token reads later tokens, so it can see its own target."
    elif (mask & ~right).any():
        advice = "A token reads an earlier document."
    else:
        advice = "A token must read itself, and every earlier token of its document."
    draw = partial(_draw_masks, {"yours": mask, "right": right}, [change, 0], document)
    raise case.wrong("The logits differ from those of the documents alone.", advice, draw=draw)


def _take_step(
    case: Case, answer: Answer, model: nn.Module, batches: list[list[list[Tensor]]], budget: int
) -> tuple[object, int, Tensor | None]:
    """In a rank: return the answer's result, the batches that it took, and the gradient."""
    mine = [pad_sequence(each[dist.get_rank()], True, PAD) for each in batches]
    stream = iter(mine)
    count = case.run(answer, DistributedDataParallel(model), stream, budget)
    return count, len(mine) - len(list(stream)), gradients(model)


@exercise(
    "You need the step's count before you can divide by it. So first take batches, and then train.",
    "After each batch that you take, all_reduce its count, and add that to a total. Every rank "
    "then has the same total, and stops after the same batch.",
    "A batch has (batch[:, 1:] != PAD).sum() targets. Multiply each summed loss by the world size, "
    "and divide it by the total.",
)
def token_step(answer: Answer) -> None:
    # lengths[batch][rank][row]
    small = [[[5, 2], [3, 3]], [[2, 2], [9, 4]], [[4, 3], [2, 2]]] * 3
    larger = [[[pick(2, 12) for _ in range(3)] for _ in range(3)] for _ in range(16)]
    for lengths, budget, case in [
        (small, 25, Case("2 ranks, whose batches together have 9, 13, 7... targets; budget 25")),
        (small, 9, Case("the same batches, and a budget of 9, which the first ones reach exactly")),
        (larger, pick(150, 200), Case("more ranks and batches", hidden=True)),
    ]:
        model, ranks = texts.Transformer(), len(lengths[0])
        batches = [[_documents(rows) for rows in each] for each in lengths]
        totals = list(accumulate(sum(n - 1 for rows in each for n in rows) for each in lengths))
        needed = next(number for number, total in enumerate(totals, 1) if total >= budget)
        work = partial(_take_step, case, answer, model, batches, budget)
        outcomes = case.launch(work, ranks)
        expected, known = _step_gradients(model, batches[:needed])
        for rank, (count, taken, gradient) in enumerate(outcomes):
            if gradient is None:
                raise case.wrong("There is no gradient. Call backward().")
            if taken != needed:
                raise case.wrong(
                    f"Rank {rank} took too {'many' if taken > needed else 'few'} batches. Stop as "
                    "soon as all ranks together have `budget` targets or more. Padding is no "
                    "target, and neither is the first token of a row.",
                    draw=partial(_draw_totals, totals[: max(taken, needed)], budget, taken),
                )
            case.expect(count, totals[needed - 1], "the number of targets that it returns")
            # The head's gradient comes last, and unlike the embedding's it has no zeros.
            draw = partial(_draw_beside, "The gradient", "element", expected.flip(0).tolist())
            flipped = {advice: wrong.flip(0) for advice, wrong in known.items()}
            what = f"rank {rank}'s gradient"
            case.expect(gradient.flip(0), expected.flip(0), what, known=flipped, draw=draw)


def _draw_totals(totals: list[int], budget: int, taken: int) -> "Picture":
    from helpers import views

    bars = {f"after batch {number}": total for number, total in enumerate(totals, 1)}
    title = f"You took {views.plural(taken, 'batch')}. Stop at the first that reaches the budget"
    return views.bars(bars, title, "targets on all ranks", reference=("budget", budget))


def _step_gradients(
    model: nn.Module, batches: list[list[list[Tensor]]]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return one process's gradient, and the gradients of the usual mistakes."""
    model = copy.deepcopy(model).double()

    def summed(rows: list[Tensor]) -> Tensor:
        losses = [F.cross_entropy(model(row[:-1]), row[1:], reduction="sum") for row in rows]
        return _gradient(model, torch.stack(losses).sum())

    # Both are indexed by batch and rank.
    sums = torch.stack([torch.stack([summed(rows) for rows in each]) for each in batches])
    counts = torch.tensor([[sum(len(r) - 1 for r in rows) for rows in each] for each in batches])
    right, counts = sums.sum((0, 1)) / counts.sum(), counts.unsqueeze(-1)
    return right, {
        "That is too small by the world size: DDP divides by it once more.": right / len(counts[0]),
        "That is a mean of the batches' means, so a short batch counts as much as a long one.": (
            sums / counts
        ).mean((0, 1)),
        "Each rank divides by its own count. Use the count of all ranks.": (
            sums.sum(0) / counts.sum(0)
        ).mean(0),
        "The count already covers the whole step. Do not divide by the number of batches too.": (
            right / len(batches)
        ),
    }


def _balance_step(
    case: Case, answer: Answer, router: nn.Module, parts: list[Tensor]
) -> Tensor | None:
    loss = case.run(answer, (wrapped := DistributedDataParallel(router))(parts[dist.get_rank()]))
    case.require(
        isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad,
        "It must return a tensor with one value, computed from `probabilities`.",
    )
    case.run(loss.backward)
    return gradients(wrapped)


@exercise(
    "The counts have no gradient, so you may all_reduce them. Their sum is the number of tokens.",
    "Do not all_reduce the probabilities: autograd does not see that. DDP will average the "
    "gradients of the ranks' losses.",
    "In place of the mean, use this rank's summed probabilities × world size / all ranks' tokens.",
)
def balance_loss(answer: Answer) -> None:
    for tokens, experts, case in [
        ([6, 6], 2, Case("2 experts, and 2 ranks with 6 tokens each")),
        ([3, 12], 4, Case("4 experts, and 2 ranks with 3 and 12 tokens")),
        ([7, 2, 11], 5, Case("more ranks and experts", hidden=True)),
    ]:
        router = nn.Sequential(nn.Linear(3, experts), nn.Softmax(dim=1))
        parts = [torch.randn(count, 3) + 2 * torch.randn(3) for count in tokens]
        expected, known = _balance_gradients(router, parts)
        draw = partial(_draw_beside, "The router's gradient", "element", expected.tolist())
        work = partial(_balance_step, case, answer, router, parts)
        for rank, actual in enumerate(case.launch(work, len(tokens))):
            case.expect(actual, expected, f"rank {rank}'s gradient", known=known, draw=draw)


def _balance_gradients(router: nn.Module, parts: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return one process's gradient, and the gradients of the usual mistakes."""
    router = copy.deepcopy(router).double()

    def shares_of(x: Tensor) -> Tensor:
        probabilities = router(x.double())
        return F.one_hot(probabilities.argmax(1), probabilities.shape[1]).double().mean(0)

    def gradient(x: Tensor, shares: Tensor) -> Tensor:
        return _gradient(router, len(shares) * (shares * router(x.double()).mean(0)).sum())

    def averaged(shares: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(map(gradient, parts, shares))).mean(0)

    whole, ranks = torch.cat(parts), len(parts)
    right, own = gradient(whole, shares_of(whole)), list(map(shares_of, parts))
    equally = "The ranks count equally in the {}, but they have different numbers of tokens."
    return right, {
        "Each rank balances only its own tokens.": averaged(own),
        "That is too small by the world size: DDP divides by it once more.": right / ranks,
        "That is too large by the world size. Divide the counts by all tokens.": right * ranks,
        equally.format("shares"): averaged([torch.stack(own).mean(0)] * ranks),
        equally.format("mean probabilities"): averaged([shares_of(whole)] * ranks),
    }


def _draw_readings(order: list[int], done: int, runs: dict[str, list[list[int]]]) -> "Picture":
    from helpers.views.tokens import readings

    places = {
        name: ([range(done)], [[order.index(index) for index in mine] for mine in ranks])
        for name, ranks in runs.items()
    }
    return readings(len(order), places, "Who reads which place of the epoch's order")


@exercise(
    "The order must not depend on the rank or on the world size. Make it first, and then cut it.",
    "Take off the first `done` entries before you share out the rest.",
    "Cut the rest to a multiple of world_size. Then a rank takes rest[rank::world_size].",
)
def resume_indices(answer: Answer) -> None:
    for size, epoch, done, ranks, case in [
        (12, 0, 0, 2, Case("12 documents in epoch 0, none of them done, on 2 ranks")),
        (16, 0, 8, 2, Case("16 documents in epoch 0, with 8 done, on 2 ranks")),
        (16, 3, 4, 3, Case("16 documents in epoch 3, with 4 done, on 3 ranks")),
        (18, 1, 4, 4, Case("18 documents in epoch 1, with 4 done, on 4 ranks")),
        (8, 1, 6, 4, Case("8 documents in epoch 1, with 6 done, on 4 ranks")),
        (pick(90, 99), pick(4, 9), pick(11, 30), 7, Case("other sizes", hidden=True)),
    ]:
        sampler: DistributedSampler[int] = DistributedSampler(range(size), 1, 0)  # type: ignore[arg-type]
        sampler.set_epoch(epoch)
        order = list(sampler)
        rest = order[done : size - (size - done) % ranks]
        right = [rest[rank::ranks] for rank in range(ranks)]
        found = [case.run(answer, size, epoch, done, rank, ranks) for rank in range(ranks)]
        if mismatch(found, right, 0) is None:
            continue
        is_list = (isinstance(mine, list | Tensor) for mine in found)
        case.require(all(is_list), "Return a list of indices.")
        found = [mine.tolist() if isinstance(mine, Tensor) else mine for mine in found]
        indices = [index for mine in found for index in mine]
        case.require(all(index in order for index in indices), "Return indices below `size`.")
        draw = partial(_draw_readings, order, done, {"yours": found, "right": right})
        raise case.wrong(_resuming_advice(found, order[:done], rest), draw=draw)


def _resuming_advice(found: list[list[int]], done: list[int], rest: list[int]) -> str:
    indices = [index for mine in found for index in mine]
    if len(set(indices)) < len(indices):
        return "Two ranks read the same document. All ranks need the same order, and no padding."
    if set(indices) & set(done):
        return (
            "Some documents are read again. `done` counts documents, on all ranks together, and "
            "the order must be that of this epoch."
        )
    if len(set(map(len, found))) > 1:
        return "The ranks have different numbers of documents, so the job would hang at the end."
    if set(rest) - set(indices):
        return "Some documents are never read. Skip `done` in all, and not `done` on each rank."
    return "The documents are right, but the ranks must take turns, in the order of the epoch."
