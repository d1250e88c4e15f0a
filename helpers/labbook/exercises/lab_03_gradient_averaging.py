import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import DIVIDED_TWICE, MULTIPLIED, Rank, run_ddp
from helpers.labbook.exercises.oracles import (
    gradients,
    my_chunk,
    one_device_gradient,
    trained,
    weights,
)
from helpers.labbook.judging import Case
from helpers.workers.collectives import record_collectives

_ONE_BACKWARD_EACH = (
    "The gradient is right, but backward() must run once for each batch.\n"
    "That frees each batch's activations, which is the reason to accumulate."
)
_NO_STEP = "The gradient is right, but the weights have changed. Do not step."


@exercise(
    "Loop over model.parameters(). A frozen parameter's .grad is None.",
    "all_reduce adds in place. Then divide the same tensor by dist.get_world_size().",
)
def average_gradients(answer: Answer) -> None:
    def work(case: Case, model: nn.Module, x: Tensor, y: Tensor) -> Tensor | None:
        nn.functional.mse_loss(model(my_chunk(x)), my_chunk(y)).backward()
        answer(model)
        for parameter in model.parameters():
            case.require(
                parameter.grad is not None or not parameter.requires_grad,
                "A gradient has become None. all_reduce changes its argument, and returns None.",
            )
            case.require(
                parameter.grad is None or parameter.requires_grad,
                "A frozen parameter now has a gradient. Leave it at None: even with a gradient of\n"
                "zero, weight decay would change the parameter.",
            )
        return gradients(model)

    layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    for ranks, model, frozen, case in [
        (2, nn.Linear(2, 1), ["bias"], Case("2 ranks and a frozen bias")),
        (3, layers, ["0.bias"], Case("more ranks and two layers", hidden=True)),
    ]:
        x, y = torch.randn(2 * ranks, 2), torch.randn(2 * ranks, 1)
        named = model.named_parameters()
        trainable = torch.tensor([name not in frozen for name, p in named for _ in p.flatten()])
        expected = one_device_gradient(model, x, y)[trainable]
        own = one_device_gradient(model, x[:2], y[:2])[trainable]
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)
        known = {
            "That is the sum. Divide it by the world size, in place.": expected * ranks,
            "That is still rank 0's own gradient. Change .grad itself, not a copy.": own,
            "That is rank 0's own gradient, divided. Add the others' first.": own / ranks,
        }
        for rank, actual in enumerate(case.launch(partial(work, case, model, x, y), ranks)):
            case.expect(actual, expected, f"rank {rank}'s gradient", known=known)


@exercise(
    "Every real token should have the same weight, whichever rank it is on.",
    "Count this rank's real tokens, and all_reduce the count. Do not all_reduce the loss.",
    "Return this rank's masked sum × world size / the global count.",
)
def token_loss(answer: Answer) -> None:
    def step(case: Case, rank: Rank) -> None:
        loss = answer(rank.model(rank.x).squeeze(-1).square(), rank.y)
        advice = "It must return a tensor with one value, computed from `losses`."
        case.require(isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad, advice)
        case.run(loss.backward)
        case.require(gradients(rank.model) is not None, advice)

    for lengths, ranks, case in [
        ([1, 4], 2, Case("sentences of 1 and 4 tokens on 2 ranks")),
        ([4, 1, 2, 1, 3, 4], 3, Case("more ranks, and several sentences on each", hidden=True)),
    ]:
        model, x = nn.Linear(2, 1), torch.randn(len(lengths), 4, 2)
        mask = torch.arange(4) < torch.tensor(lengths)[:, None]
        parts = [x[mask], x.flatten(0, 1)]
        parts += [rows[real] for rows, real in zip(x.chunk(ranks), mask.chunk(ranks), strict=True)]
        expected, padded, *own = (one_device_gradient(model, p, 0 * p[:, :1]) for p in parts)
        real = mask.double().mean()
        known: dict[str, Tensor | float | None] = {
            "Each rank took its own mean, so ranks count equally, not tokens.": sum(own) / ranks,
            "Too small by the world size: DDP divides by it once more.": expected / ranks,
            "The padding was counted.": padded,
            "Divide by the real tokens alone, not by all positions.": expected * real,
            "The padding's losses were added in. Apply the mask.": padded / real,
        }
        outcome = run_ddp(case, ranks, model, (x, mask), partial(step, case))[0]
        known = outcome.seen_mistakes(outcome.gradients) | known
        case.expect(outcome.gradients, expected, "the gradient", known=known)


@exercise(
    "Divide each batch's loss by the number of batches.",
    "All batches but the last go inside `with model.no_sync():`, forward pass included.",
)
def accumulate(answer: Answer) -> None:
    def step(rank: Rank) -> int:
        backward_passes: list[Tensor] = []
        next(rank.model.parameters()).register_hook(backward_passes.append)
        answer(rank.model, list(zip(rank.x.split(2), rank.y.split(2), strict=True)))
        return len(backward_passes)

    for count, ranks, case in [
        (3, 2, Case("3 batches on each of 2 ranks")),
        (1, 2, Case("1 batch on each of 2 ranks")),
        (5, 3, Case("more batches and ranks", hidden=True)),
    ]:
        samples = 2 * count * ranks
        model, x, y = nn.Linear(2, 1), torch.randn(samples, 2), torch.randn(samples, 1)
        expected = one_device_gradient(model, x, y)
        own = one_device_gradient(model, x[: 2 * count], y[: 2 * count])
        known: dict[str, Tensor | float | None] = {
            "The batches' gradients were added, not averaged.": expected * count,
            DIVIDED_TWICE: expected / ranks,
            MULTIPLIED: expected * ranks,
            "Nothing was averaged. The last batch must be outside no_sync.": own,
        }
        outcome = run_ddp(case, ranks, model, (x, y), step)[0]
        case.require(outcome.gradients is not None, "There is no gradient. Call backward().")
        known = outcome.seen_mistakes(outcome.gradients) | known
        case.expect(outcome.gradients, expected, "the gradient", known=known)
        case.require(outcome.value == count, _ONE_BACKWARD_EACH)
        case.require(torch.equal(outcome.weights, weights(model)), _NO_STEP)
        calls = outcome.collectives.count("all_reduce")
        case.require(
            calls <= 1,
            f"The gradient is right, but it took {calls} all_reduce calls.\n"
            "Use no_sync for all batches but the last, with the forward pass inside it too.",
        )
        case.require(
            outcome.collectives == ["all_reduce"],
            f"The ranks should communicate only in one all_reduce. They called: "
            f"{', '.join(outcome.collectives)}.",
        )


class _WithLoss(nn.Linear):
    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.mse_loss(self(x), y)


@exercise(
    "Print the weights on each rank after the step. Should they differ?",
    "DDP averages the gradients only if the forward pass went through the wrapper itself.",
)
def train_step(answer: Answer) -> None:
    def two_steps(rank: Rank) -> None:
        for _ in range(2):
            answer(rank.model, rank.optimizer, rank.x, rank.y)

    for ranks, case in [(2, Case("two steps on 2 ranks")), (3, Case("more ranks", hidden=True))]:
        model, x, y = _WithLoss(2, 1), torch.randn(2 * ranks, 2), torch.randn(2 * ranks, 1)
        expected, alone = trained(model, [(x, y)] * 2), trained(model, [(x[:2], y[:2])] * 2)
        known = {
            "Rank 0 trained on its own samples alone. Nothing was averaged.": alone,
            DIVIDED_TWICE: trained(model, [(x, y)] * 2, lr=0.1 / ranks),
            MULTIPLIED: trained(model, [(x, y)] * 2, lr=0.1 * ranks),
        }
        for rank, outcome in enumerate(run_ddp(case, ranks, model, (x, y), two_steps)):
            case.expect(
                outcome.weights,
                expected,
                f"rank {rank}'s weights",
                known=outcome.seen_mistakes(outcome.weights) | known,
            )


@exercise(
    "What weight does a token get if its batch is short on every rank? What should it get?",
    "Before the loop, count the real tokens of all of this rank's batches, and all_reduce that.",
    "Each batch's loss is its sum × world size / that count. Do not divide by len(batches) too.",
)
def accumulate_tokens(answer: Answer) -> None:
    def step(rank: Rank) -> tuple[int, int]:
        backward_passes: list[Tensor] = []
        next(rank.model.parameters()).register_hook(backward_passes.append)
        with record_collectives() as log:
            answer(rank.model, list(zip(rank.x[0], rank.y[0], strict=True)))
        size = weights(rank.model).nbytes  # A count of tokens is much smaller.
        return len(backward_passes), sum(c.name == "all_reduce" and c.nbytes >= size for c in log)

    for lengths, case in [
        ([[1, 2, 1], [1, 4, 1]], Case("batches of [1, 2, 1] and [1, 4, 1] tokens on 2 ranks")),
        ([[4, 1], [3, 1], [4, 2]], Case("other numbers of ranks and batches", hidden=True)),
    ]:
        tokens = torch.tensor(lengths)[..., None]  # rank, batch, position
        (ranks, count, _), real = tokens.shape, torch.arange(4) < tokens
        model, x = nn.Linear(4, 5), torch.randn(*real.shape, 4)
        y = torch.where(real, torch.randint(5, real.shape), -100)
        dividing_by = partial(_token_gradient, model, x, y)
        expected = dividing_by(tokens.sum())
        known: dict[str, Tensor | float | None] = {
            "Each batch has the same weight, however few tokens it has. Count the tokens of\n"
            "the whole step.": dividing_by(tokens.sum(0) * count),
            "Each rank has the same weight. Count the tokens of all ranks.": dividing_by(
                tokens.sum(1, keepdim=True) * ranks
            ),
            "The count covers all batches already. Do not divide by their number too.": (
                expected / count
            ),
            "Too small by the world size: DDP divides by it once more.": expected / ranks,
            "Divide by the real tokens alone, not by all positions.": dividing_by(real.numel()),
        }
        outcome = run_ddp(case, ranks, model, (x, y), step)[0]
        case.require(outcome.gradients is not None, "There is no gradient. Call backward().")
        known = outcome.seen_mistakes(outcome.gradients) | known
        case.expect(outcome.gradients, expected, "the gradient", known=known)
        backward_passes, averages = outcome.value
        case.require(backward_passes == count, _ONE_BACKWARD_EACH)
        case.require(torch.equal(outcome.weights, weights(model)), _NO_STEP)
        case.require(averages <= 1, "The gradients were averaged more than once. Keep no_sync.")


def _token_gradient(model: nn.Module, x: Tensor, y: Tensor, divisors: Tensor | float) -> Tensor:
    """Return the gradient of the sum of all tokens' losses, each divided by its divisor."""
    model = copy.deepcopy(model).double()
    losses = nn.functional.cross_entropy(model(x.double()).movedim(-1, 1), y, reduction="none")
    return parameters_to_vector(
        torch.autograd.grad((losses / divisors).sum(), [*model.parameters()])
    )
