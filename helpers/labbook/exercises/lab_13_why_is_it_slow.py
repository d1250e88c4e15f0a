import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import Rank, run_ddp
from helpers.labbook.exercises.oracles import gradients, pick
from helpers.labbook.judging import Case, calls_to

Part = tuple[float, int]  # Of a bucket or a layer: its seconds in backward, and its bytes.


def _step(buckets: Sequence[Part], link: dict[str, float], *, mistake: str = "") -> float:
    """Return the seconds from the start of backward to the end of the last all-reduce."""
    n, ready, free = link["ranks"], 0.0, 0.0
    for seconds, nbytes in buckets:
        traffic = 1 if mistake == "ring" else 2 * (n - 1) / n
        sending = link["latency"] + traffic * nbytes / link["bandwidth"]
        ready += seconds
        free = {"overlap": free + seconds, "queue": ready}.get(mistake, max(free, ready)) + sending
    return free


def _random_link() -> dict[str, float]:
    return {"ranks": pick(2, 64), "latency": pick(0, 50) / 1000, "bandwidth": pick(1, 50) * 1e5}


def _random_parts(most: int) -> list[Part]:
    return [(pick(1, 60) / 1000, 1000 * pick(1, 40)) for _ in range(pick(2, most))]


@exercise(
    "Keep two clocks: when backward has finished this bucket, and when the link is free.",
    "A bucket starts at the later of the two. It takes the latency, and then its bytes.",
    "free = max(free, ready) + latency + 2 * (ranks - 1) / ranks * nbytes / bandwidth",
)
def backward_seconds(answer: Answer) -> None:
    def compare(buckets: list[Part], link: dict[str, float], hidden: bool = False) -> None:
        wrong = partial(_step, buckets, link)
        known = {
            "That has no overlap. Backward goes on while a bucket is sent.": wrong(
                mistake="overlap"
            ),
            "There is one link. A bucket waits until the one before it has been sent.": wrong(
                mistake="queue"
            ),
            "In a ring, each rank sends 2 * (ranks - 1) / ranks times the bytes.": wrong(
                mistake="ring"
            ),
            "Each all-reduce also takes the latency.": _step(buckets, link | {"latency": 0}),
        }
        case = Case("other buckets" if hidden else f"buckets={buckets}, {link}", hidden=hidden)
        got = case.run(answer, list(buckets), dict(link))
        case.expect(got, _step(buckets, link), known=known)

    link = {"ranks": 4, "latency": 0.02, "bandwidth": 1e6}
    compare([(0.2, 100_000)], link)
    compare([(0.1, 20_000), (0.1, 20_000)], link)
    compare([(0.01, 100_000), (0.05, 20_000), (0.05, 2000)], link)
    for _ in range(20):
        compare(_random_parts(8), _random_link(), hidden=True)


def buckets_of(layers: Sequence[Part], cap: int, early: bool = False) -> list[Part]:
    """Fill buckets in the order given. As in DDP, one is closed when it has reached the cap.

    With `early`, it is closed before a layer that would take it past the cap, which is a mistake.
    """
    buckets: list[Part] = []
    for seconds, nbytes in layers:
        if buckets and (buckets[-1][1] + nbytes <= cap if early else buckets[-1][1] < cap):
            seconds, nbytes = seconds + buckets[-1][0], nbytes + buckets.pop()[1]
        buckets.append((seconds, nbytes))
    return buckets


_CAPS = [1000 * 2**power for power in range(10)]
Filling = Callable[[Sequence[Part], int], list[Part]]  # Layers in forward order and a cap.
_WRONG_FILLINGS: dict[str, Filling] = {
    "Yours would be the best in forward order, but backward starts at the last layer.": buckets_of,
    "You close a bucket too early. Add the layer first, and then compare with the cap.": (
        lambda layers, cap: buckets_of(layers[::-1], cap, early=True)
    ),
    "A bucket with exactly `cap` bytes is closed too.": (
        lambda layers, cap: buckets_of(layers[::-1], cap + 1)
    ),
    "The last bucket is sent too, even if it never fills.": (
        lambda layers, cap: [part for part in buckets_of(layers[::-1], cap) if part[1] >= cap]
    ),
}


def _is_best(cap: int, fill: Filling, layers: list[Part], link: dict[str, float]) -> bool:
    times = {each: _step(fill(layers, each), link) for each in _CAPS}
    return math.isclose(times[cap], min(times.values()))


@exercise(
    "For each cap, build the list of buckets, and give it to your `backward_seconds`.",
    "Go through reversed(layers). Add a layer to the open bucket first, and then close that bucket "
    "if it has `cap` bytes or more. Do not lose the last one.",
)
def best_cap(answer: Answer) -> None:
    link = {"ranks": 4, "latency": 0.02, "bandwidth": 1e6}
    shown = [[(0.02, 10_000)] * 12, [(0.1, 1000), (0.1, 1000), (0.01, 60_000)]]
    jobs = [
        (Case(f"layers={part}, {link}, and caps of 1000, 2000, ..."), part, link) for part in shown
    ]
    jobs += [
        (Case("other layers", hidden=True), _random_parts(20), _random_link()) for _ in range(60)
    ]
    chosen = []
    for case, layers, link in jobs:
        chosen.append(got := case.run(answer, list(layers), list(_CAPS), dict(link)))
        case.require(isinstance(got, Integral) and got in _CAPS, "Return one of the caps.")

    for (case, layers, link), got in zip(jobs, chosen, strict=True):
        times = {cap: _step(buckets_of(layers[::-1], cap), link) for cap in _CAPS}
        if not math.isclose(times[got], best := min(times.values())):
            # One cap fits many mistakes by chance, so a mistake must explain all the answers.
            mistakes = [
                text
                for text, fill in _WRONG_FILLINGS.items()
                if all(_is_best(cap, fill, *job[1:]) for job, cap in zip(jobs, chosen, strict=True))
            ]
            figures = "" if case.hidden else f"Yours takes {times[got]:.4g} s, the best {best:.4g}."
            raise case.wrong("Another cap is faster than yours.", figures, *mistakes)


_LOOK_AGAIN = {
    "A": ("work", "Compare the GPU rows of the two ranks. Which rank has the long all-reduces?"),
    "B": ("loader", "When the GPU is idle, which row is busy?"),
    "C": ("collectives", "Both ranks look the same. Which row is busy when the GPU is idle?"),
}


@exercise(
    "Find the gaps in a GPU's row, and see which other row is busy there.",
    "A long all-reduce on only one rank is waiting, and not sending.",
)
def cause_of(answer: Answer) -> None:
    for job, (cause, advice) in _LOOK_AGAIN.items():
        case = Case(f"job {job}")
        got = case.run(answer, job)
        causes = "loader", "collectives", "work"
        case.require(isinstance(got, str) and got in causes, f"Return one of {causes}.")
        case.require(got == cause, f"That is not its cause. {advice}")


@exercise(
    "Equal numbers of texts are not equal numbers of tokens.",
    "Take the texts one by one, and give each to the rank that has the fewest tokens so far.",
)
def share_texts(answer: Answer) -> None:
    def compare(lengths: list[int], ranks: int, hidden: bool = False) -> None:
        case = Case("other texts" if hidden else f"{lengths=}, {ranks=}", hidden=hidden)
        got = case.run(answer, list(lengths), ranks)
        try:
            shares = [[int(index) for index in share] for share in got]
        except (TypeError, ValueError):
            raise case.wrong("Return one list of indices for each rank.") from None
        case.require(len(shares) == ranks, "Return one list of indices for each rank.")
        every = sorted(index for share in shares for index in share)
        case.require(every == list(range(len(lengths))), "Each index must appear exactly once.")
        case.require(all(shares), "A rank has no text, so it would miss the all-reduce.")
        tokens = [sum(lengths[index] for index in share) for share in shares]
        case.require(
            max(tokens) - min(tokens) <= max(lengths),
            "The ranks' tokens differ by more than the longest text"
            + ("." if hidden else f": they have {tokens}."),
        )
        again = case.run(answer, list(lengths), ranks)
        same = [[int(index) for index in share] for share in again] == shares
        case.require(same, "A second call gave other shares, so the ranks would disagree.")

    compare([9, 8, 7, 1, 2, 1], 2)
    compare([9, 1, 9, 1, 9, 1], 2)
    compare([50, 1, 1, 1], 4)
    for _ in range(20):
        compare([pick(1, 40) ** 2 for _ in range(pick(8, 60))], pick(2, 8), hidden=True)


@exercise(
    "One worker makes a batch in per_device_batch * sample_seconds. Workers work side by side.",
    "Divide that time by step_seconds, and round up. With no worker, nothing loads ahead.",
)
def fast_loader(answer: Answer) -> None:
    def compare(batch: int, sample: float, step: float, hidden: bool = False) -> None:
        text = f"per_device_batch={batch}, sample_seconds={sample}, step_seconds={step}"
        case, dataset = Case("other times" if hidden else text, hidden=hidden), range(1000)
        # DataLoader warns if this machine has fewer cores than that, but no worker is started.
        with warnings.catch_warnings(action="ignore"):
            loader = case.run(answer, dataset, batch, sample, step)
        case.require(isinstance(loader, DataLoader), "Return a DataLoader.")
        unchanged = loader.dataset is dataset and loader.batch_size == batch
        case.require(unchanged, "Keep the dataset and the per-device batch.")
        case.require(loader.num_workers, "With no worker, the GPU waits while a batch is loaded.")
        needed = math.ceil(batch * sample / step)
        case.require(loader.num_workers >= needed, "These workers cannot keep up with the GPU.")
        case.require(loader.num_workers == needed, "Fewer workers would keep up too.")

    compare(10, 0.015, 0.1)
    compare(32, 0.001, 0.25)
    compare(64, 0.007, 0.2)
    for _ in range(10):  # No ratio is a whole number, so rounding errors cannot matter.
        compare(pick(1, 64), pick(1, 20) / 1000, 0.1009, hidden=True)


class _ValueReads(TorchDispatchMode):
    """Notes how many backward passes came before each operation that gives Python a value.

    PyTorch tags those, so this sees `.item()`, `if tensor:`, `float(tensor)` and `torch.equal`.
    """

    def __init__(self, passes: list[int]) -> None:
        super().__init__()
        self.passes = passes
        self.after: list[int] = []

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        _: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if torch.Tag.data_dependent_output in func.tags:
            self.after.append(len(self.passes))
        return func(*args, **kwargs or {})


@exercise(
    "Count the collectives in one step. Only two are needed: DDP's, and one for the log.",
    "Run all micro-batches but the last under `model.no_sync()`, and add up `loss.detach()`.",
    "After the loop, all-reduce that sum once, divide it by the world size, and call `.item()`.",
)
def quiet_accumulate(answer: Answer) -> None:
    def accumulate(count: int, rank: Rank) -> tuple[object, list[int]]:
        batches = list(zip(rank.x.chunk(count), rank.y.chunk(count), strict=True))
        with calls_to(torch.Tensor, "backward") as passes, ExitStack() as stack:
            reads = [
                stack.enter_context(calls_to(torch.Tensor, name, lambda _: len(passes)))
                for name in ("tolist", "cpu", "numpy", "__repr__")
            ]
            reads.append(stack.enter_context(_ValueReads(passes)).after)
            value = answer(rank.model, batches)
        return value, [len(passes), *(done for calls in reads for done in calls)]

    def compare(case: Case, ranks: int, count: int) -> None:
        samples = 2 * ranks * count
        model, x, y = nn.Linear(3, 1), torch.randn(samples, 3), torch.randn(samples, 1)
        outcomes = run_ddp(case, ranks, model, (x, y), partial(accumulate, count))
        (loss := F.mse_loss(model(x), y)).backward()
        for rank, outcome in enumerate(outcomes):
            value, (passes, *reads) = outcome.value
            case.expect(outcome.gradients, gradients(model), f"rank {rank}'s gradients")
            case.require(passes == count, "Call backward() once for each micro-batch.")
            case.require(
                len(outcome.collectives) <= 2,
                f"Rank {rank} made {len(outcome.collectives)} collectives. Two are enough.",
            )
            case.require(
                all(done == count for done in reads),
                "You read a tensor's value before the last backward(), which waits for the GPU.",
            )
            case.require(isinstance(value, float), "Return the loss as a Python float.")
            known = {"That is the sum over the ranks.": loss.item() * ranks}
            case.expect(value, loss.item(), f"rank {rank}'s loss", known=known)

    compare(Case("3 micro-batches on 2 ranks"), 2, 3)
    compare(Case("other sizes", hidden=True), 3, 2)
