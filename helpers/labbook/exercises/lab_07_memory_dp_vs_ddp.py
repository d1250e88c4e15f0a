from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from helpers import memory
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import my_chunk, pick
from helpers.labbook.judging import Case

_MOST_CALLS = 60


@exercise(
    "A Linear(a, b) has a × b weights and b biases. Every number takes 4 bytes.",
    "Adam keeps two numbers for each parameter. Each ReLU's output is kept: batch × its width.",
)
def step_bytes(answer: Answer) -> None:
    def compare(case: Case, widths: list[int], batch: int) -> None:
        model = nn.Sequential(
            *(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU()))
        )
        optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(batch, widths[0])
        with memory.track() as usage:
            output = model(x)
        output.sum().backward()
        optimizer.step()
        state = [t for entry in optimizer.state.values() for t in entry.values() if t.dim()]
        expected = {
            "parameters": sum(p.nbytes for p in model.parameters()),
            "gradients": sum(p.grad.nbytes for p in model.parameters() if p.grad is not None),
            "optimizer": sum(tensor.nbytes for tensor in state),
            "activations": usage.current,
        }
        counts = {kind: nbytes // 4 for kind, nbytes in expected.items()}
        matrices = sum(p.nbytes for p in model.parameters() if p.dim() == 2)
        no_biases = {"parameters": matrices, "gradients": matrices, "optimizer": 2 * matrices}
        one_moment = {"optimizer": expected["gradients"]}
        known = {
            "Those are counts. Each number takes 4 bytes.": counts,
            "Adam keeps two numbers for each parameter.": expected | one_moment,
            "Each layer has biases too.": expected | no_biases,
            "The input is not counted here.": expected | {"activations": usage.current + x.nbytes},
        }
        case.expect(case.run(answer, list(widths), batch), expected, known=known)

    for widths, batch in [([2, 3], 1), ([4, 8, 2], 5), ([784, 128, 64, 10], 32)]:
        compare(Case(f"widths={widths}, batch={batch}"), widths, batch)
    for depth in (3, 6):
        widths = [pick(3, 50) for _ in range(depth)]
        compare(Case("other widths", hidden=True), widths, pick(2, 99))


@exercise(
    "Double the batch until it no longer fits. The answer is between your last two tries.",
    "Then do a binary search. Keep a `low` that fits and a `high` that does not.",
)
def largest_batch(answer: Answer) -> None:
    def compare(case: Case, bytes_at: Callable[[int], int], expected: int, capacity: int) -> None:
        calls: list[int] = []

        def peak(batch: int) -> int:
            calls.append(batch)
            if len(calls) > _MOST_CALLS:
                raise RuntimeError("peak() was called too often")  # It ends an endless loop too.
            return bytes_at(batch)

        try:
            actual = case.run(answer, peak, capacity)
        finally:
            advice = f"That is over {_MOST_CALLS} calls of peak(). Use a binary search."
            case.require(len(calls) <= _MOST_CALLS, advice)
        known = {
            "That is the first batch that does not fit.": expected + 1,
            "One more fits. A peak equal to the capacity is allowed.": expected - 1,
        }
        case.expect(actual, expected, known=known)

    def linear(batch: int) -> int:
        return 300_000 + 6000 * batch

    def curved(batch: int) -> int:
        """Return the bytes under a contrastive loss, with the batch padded to a multiple of 8."""
        padded = -(-batch // 8) * 8
        return linear(padded) + 4 * padded**2

    small = [(100, 0), (0, -299_000), (1, 10), (64, 0), (299, 5999)]
    for expected, spare in [*small, (178_907, 7), (999_999, 0), (1_000_000, 0)]:
        capacity = linear(expected) + spare
        case = Case(f"peak(batch) = 300,000 + 6,000 × batch, and a capacity of {capacity:,}")
        compare(case, linear, expected, capacity)
    for _ in range(10):
        expected = 8 * pick(2, 2000)
        case = Case("a peak that does not grow in a straight line", hidden=True)
        compare(case, curved, expected, curved(expected) + pick(0, 1))


@exercise(
    "The value is right. What does `total` keep in memory besides a number?",
    "eval() does not stop layers from saving activations for backward(). torch.no_grad() does.",
)
def validation_loss(answer: Answer) -> None:
    def work(model: nn.Module, x: Tensor, y: Tensor) -> tuple[object, list[int]]:
        batches, peaks = list(zip(my_chunk(x).split(32), my_chunk(y).split(32), strict=True)), []
        for count in (2, len(batches)):
            with memory.track() as usage:
                value = answer(model.train(), batches[:count])
            peaks.append(usage.peak)
        return value, peaks

    for count, ranks, case in [
        (12, 2, Case("12 batches on each of 2 ranks")),
        (9, 3, Case("other numbers of batches and ranks", hidden=True)),
    ]:
        # The output is wide, so that keeping the outputs shows too.
        model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Dropout(), nn.Linear(64, 64))
        x, y = torch.randn(32 * count * ranks, 2), torch.randn(32 * count * ranks, 64)
        errors = (model.eval()(x) - y).double().square()
        known = {"That is rank 0's own loss.": errors.chunk(ranks)[0].mean().item()}
        for rank, (value, peaks) in enumerate(case.launch(partial(work, model, x, y), ranks)):
            what = f"the mean loss over all ranks, on rank {rank}"
            case.expect(value, errors.mean().item(), what, known=known)
            few, many = peaks
            case.require(
                many < 1.5 * few,
                f"The peak grows with the batches: {few:,} bytes for 2, and {many:,} for {count}.",
            )
