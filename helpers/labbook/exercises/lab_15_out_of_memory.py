import weakref
from collections.abc import Callable
from functools import partial

import torch

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import pick
from helpers.labbook.judging import Case
from helpers.memory.allocator import Block, CachingAllocator, MiB

_FIGURES = "request", "capacity", "free", "allocated", "cached"


@exercise(
    "Draw the GPU as a bar of four parts. Three of them are in the message.",
    "outside = capacity - free - allocated - cached. Then test the four rules in their order.",
)
def oom_cause(answer: Answer) -> None:
    def compare(case: Case, figures: tuple[int, ...]) -> None:
        cause, reason = _cause_and_reason(*figures)
        actual = case.run(answer, *figures)
        if not isinstance(actual, str) or actual != cause:
            shown = "" if case.hidden else f"expected {cause!r}\ngot      {actual!r:.60}"
            raise case.wrong(shown, reason)

    for figures in [
        (100, 8000, 20, 7600, 80),
        (1600, 8000, 1400, 3600, 1800),
        (1700, 15000, 1300, 650, 400),
        (23000, 32000, 13000, 9000, 9600),
        (20, 8000, 10, 7600, 90),
        (1500, 8000, 100, 6600, 1000),
        (1500, 8000, 100, 6800, 100),
        (100, 8000, 50, 7400, 50),
        (3000, 8000, 500, 3000, 4000),
        (900, 8000, 100, 6800, 800),
        (900, 8000, 100, 7000, 100),
        (2000, 8000, 100, 7500, 100),
    ]:
        text = ", ".join(f"{name}={size}" for name, size in zip(_FIGURES, figures, strict=True))
        compare(Case(text), figures)
    for _ in range(60):
        free, allocated, cached, outside = (pick(1, 100) ** 2 for _ in range(4))
        capacity, request = free + allocated + cached + outside, free + pick(1, 80) ** 2
        compare(Case("another message", hidden=True), (request, capacity, free, allocated, cached))


def _cause_and_reason(
    request: int, capacity: int, free: int, allocated: int, cached: int
) -> tuple[str, str]:
    """Find a message's cause by the lab's rules, which are a simpler form of `read_oom`'s."""
    outside = capacity - free - allocated - cached
    passed_over = ""
    for cause, name, spare in [
        ("fragmentation", "the cache", cached),
        ("memory outside PyTorch", "the memory outside PyTorch", outside),
    ]:
        large, enough = 10 * spare >= capacity, request <= free + spare
        if large and enough:
            return (
                cause,
                f"The request fits in the free memory and {name}, which is a tenth or more.",
            )
        if large:
            passed_over += f"The request would not fit even with {name}.\n"
        elif enough:
            passed_over += f"Less than a tenth of the capacity is in {name}.\n"
    if 4 * request >= capacity:
        return "one large request", f"{passed_over}The request is a quarter of the GPU or more."
    return "full", f"{passed_over}The request is less than a quarter of the GPU."


@exercise(
    "A freed segment stays reserved. It can serve any later request that is no larger.",
    "A new segment is needed only for a request that is larger than all before it.",
)
def reserved_mib(answer: Answer) -> None:
    def compare(case: Case, requests: list[int]) -> None:
        pool, moments = CachingAllocator(), {}
        for number, size in enumerate(requests, 1):
            block = pool.allocate(size * MiB)
            moments[f"request {number}: {size} MiB"] = pool.segments
            pool.free(block)
        rises = sum(b for a, b in zip([0, *requests], requests, strict=False) if b > a)
        known = {
            "A cached segment is used again when it is large enough.": sum(requests),
            "A segment that is too small cannot grow, and it stays reserved.": max(requests),
            "Compare a request with every cached segment, not only with the last request.": rises,
        }
        with case.forbid(CachingAllocator, "allocate", "Work it out without CachingAllocator."):
            actual = case.run(answer, list(requests))
        case.expect(actual, pool.reserved // MiB, known=known, draw=partial(_draw, moments))

    for requests in ([20], [40, 20], [20, 40], [40, 20, 30], [30, 30, 12, 64, 50], [20, 30, 40]):
        compare(Case(f"requests={requests}"), requests)
    for _ in range(20):
        compare(Case("more requests", hidden=True), [2 * pick(5, 99) for _ in range(pick(4, 12))])


def _draw(moments: dict[str, list[list[Block]]], _: object) -> object:
    from helpers import views

    return views.blocks(moments, "What the allocator does")


class _Activation:
    """One layer's output. Like a tensor, it takes memory for as long as anything refers to it."""


class _SmallGPU:
    """It has room for a step at a per-device batch of `largest`."""

    LAYERS = 8

    def __init__(self, largest: int) -> None:
        self.free = self.capacity = self.LAYERS * largest
        self.tried: list[int] = []
        self.was_occupied = False

    def step(self, batch: int) -> None:
        self.tried.append(batch)
        self.was_occupied |= self.free < self.capacity
        if batch < 1 or len(self.tried) > 20:
            raise ValueError("step() needs a batch of 1 or more, and at most 20 tries")
        activations = []
        for _ in range(self.LAYERS):
            if batch > self.free:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self.free -= batch
            activations.append(_Activation())
            weakref.finalize(activations[-1], self._release, batch)

    def _release(self, size: int) -> None:
        self.free += size


@exercise(
    "The exception has a traceback, and that has the failed step's local variables.",
    "Python keeps the exception until the `except` block ends. Try again only after that block.",
)
def fitting_batch(answer: Answer) -> None:
    def outcome(step: Callable[..., object], batch: int, error: type[Exception]) -> object:
        try:
            return answer(step, batch)
        except error:
            return error

    for batch, largest, hidden in [(8, 8, False), (16, 8, False), (48, 7, False), (4, 0, False)] + [
        (pick(200, 999), pick(1, 99), True) for _ in range(5)
    ]:
        text = f"batch={batch}, on a GPU with room for {largest}"
        case, gpu = Case("a larger batch" if hidden else text, hidden=hidden), _SmallGPU(largest)
        actual = case.run(outcome, gpu.step, batch, torch.OutOfMemoryError)
        case.require(
            not gpu.was_occupied,
            "The failed step's activations were still in memory when the next try began.",
        )
        halves = [batch >> times for times in range(batch.bit_length())]
        fitting = [size for size in halves if size <= largest]
        if fitting:
            case.require(
                actual is not torch.OutOfMemoryError, "It gave up, but a smaller batch fits."
            )
            case.expect(actual, fitting[0])
        else:
            advice = "Not even one sample fits, so it should raise the OutOfMemoryError."
            case.require(actual is torch.OutOfMemoryError, advice)
        tries = [size for size in halves if size > largest] + fitting[:1]
        case.expect(gpu.tried, tries, "the batches that it tried (halve each time)")

    calls = []

    def faulty_step(batch: int) -> None:
        calls.append(batch)
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")

    case = Case("a step that raises an error about shapes")
    actual = case.run(outcome, faulty_step, 8, RuntimeError)
    case.require(
        actual is RuntimeError and len(calls) == 1,
        "Any other error should reach the caller at once. Catch only torch.OutOfMemoryError.",
    )
