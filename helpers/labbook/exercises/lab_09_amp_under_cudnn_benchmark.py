from collections.abc import Mapping

import torch

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import pick
from helpers.labbook.judging import Case
from helpers.memory.allocator import CachingAllocator, MiB


@exercise(
    "First drop the plans that need more than the free memory, or more than the cap.",
    "All the remaining plans are timed in one workspace, so it must fit the largest of them.",
)
def choose_plan(answer: Answer) -> None:
    def compare(
        case: Case, plans: Mapping[str, tuple[int, float]], free: int, cap: int | None
    ) -> None:
        limit = free if cap is None else min(free, cap)
        allowed = {name: plan for name, plan in plans.items() if plan[0] <= limit}
        winner = min(allowed, key=lambda name: allowed[name][1])
        known = {
            "The slower plans are timed too, so the workspace must be large enough for them.": (
                winner,
                plans[winner][0],
            )
        }
        expected = winner, max(workspace for workspace, _ in allowed.values())
        case.expect(case.run(answer, dict(plans), free, cap), expected, known=known)

    four = {"direct": (0, 9.0), "fft": (900, 4.0), "winograd": (200, 3.0), "unfold": (4000, 2.0)}
    three = {"a": (64, 5.0), "b": (0, 7.0), "c": (512, 6.0)}
    for plans, free, cap in [
        (four, 100, None),
        (four, 1000, None),
        (four, 8000, None),
        (four, 8000, 200),
        (four, 900, 5000),
        (three, 512, None),
        (three, 9000, 0),
    ]:
        compare(Case(f"plans={plans}, free={free}, cap={cap}"), plans, free, cap)
    for number in range(20):
        workspaces = [0] + [pick(1, 999) for _ in range(5)]
        times = (1.0 + torch.randperm(6)).tolist()  # No ties, so there is one right winner.
        plans = {f"plan {n}": (workspaces[n], times[n]) for n in torch.randperm(6).tolist()}
        cap = pick(0, 999) if number % 2 else None
        compare(Case("other plans", hidden=True), plans, pick(0, 999), cap)


@exercise(
    "A workspace exists only while its own convolution runs.",
    "At each convolution, add its live tensors and its workspace. Is that above the ordinary peak?",
)
def benchmark_spike(answer: Answer) -> None:
    def compare(case: Case, convolutions: list[tuple[int, int]], ordinary_peak: int) -> None:
        pool = CachingAllocator()
        for moment in [(ordinary_peak,), *convolutions]:
            for block in [pool.allocate(size * MiB) for size in moment]:
                pool.free(block)
            pool.empty_cache()
        expected = pool.peak_allocated // MiB - ordinary_peak
        live, workspaces = zip(*convolutions, strict=True)
        above = [sum(convolution) - ordinary_peak for convolution in convolutions]
        known = {
            "That is the workspace. Only the part above the ordinary peak shows.": max(workspaces),
            "The peak cannot fall, so the spike is at least 0.": max(above),
            "That is the new peak. Return how far it has risen.": expected + ordinary_peak,
            "Each workspace is freed before the next is made, so the spikes do not add up.": sum(
                max(0, rise) for rise in above
            ),
            "A workspace meets only the tensors that are alive at its own convolution.": (
                max(live) + max(workspaces) - ordinary_peak
            ),
        }
        case.expect(case.run(answer, list(convolutions), ordinary_peak), expected, known=known)

    for convolutions, peak in [
        ([(2000, 900)], 2500),
        ([(2000, 900)], 4000),
        ([(500, 1200), (2000, 600)], 2500),
        ([(2400, 300), (1000, 2000), (2500, 0)], 2500),
    ]:
        compare(Case(f"convolutions={convolutions}, ordinary_peak={peak}"), convolutions, peak)
    for _ in range(10):
        convolutions = [(2 * pick(5, 2000), 2 * pick(5, 1000)) for _ in range(pick(4, 12))]
        compare(Case("a deeper network", hidden=True), convolutions, 2 * pick(2000, 2500))


class _ModelledGPU:
    """`torch.cuda`'s memory functions on a modelled allocator, and a step to run on it.

    The first step allocates the benchmark's workspace where its activations are at their peak.
    """

    def __init__(self, activations: int, workspace: int) -> None:
        self._pool, self._activations, self._workspace = CachingAllocator(), activations, workspace
        self._pool.allocate(100 * MiB)
        self._pool.allocate(2 * MiB)  # It holds a segment of 20, so reserved is always higher.

    def step(self) -> None:
        activations = self._pool.allocate(self._activations * MiB)
        self._pool.free(self._pool.allocate(self._workspace * MiB))
        self._pool.free(activations)
        self._workspace = 40  # What the chosen algorithm needs.

    def synchronize(self, device: object = None) -> None:
        """Do nothing, since this model of a GPU has no queue to wait for."""

    def empty_cache(self) -> None:
        self._pool.empty_cache()

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self._pool.reset_peaks()

    def memory_allocated(self, device: object = None) -> int:
        return self._pool.allocated

    def memory_reserved(self, device: object = None) -> int:
        return self._pool.reserved

    def max_memory_allocated(self, device: object = None) -> int:
        return self._pool.peak_allocated

    def max_memory_reserved(self, device: object = None) -> int:
        return self._pool.peak_reserved


@exercise(
    "There are two bugs: which number is read, and which step it covers.",
    "Run a step to warm up, reset the peak, run another step, and read max_memory_allocated().",
)
def measure_step(answer: Answer) -> None:
    def compare(case: Case, activations: int, workspace: int) -> None:
        reference = _ModelledGPU(activations, workspace)
        reference.step()
        first_peak, between = reference.max_memory_allocated(), reference.memory_allocated()
        reference.reset_peak_memory_stats()
        reference.step()
        expected = reference.max_memory_allocated()
        gpu = _ModelledGPU(activations, workspace)
        actual = case.run(answer, gpu.step, gpu)
        known = {
            "That includes the workspace of the first step's benchmark.": first_peak,
            "That is what is allocated between steps, not the peak.": between,
            "That is reserved memory, which counts the cache too.": gpu.max_memory_reserved(),
            "Count the weights too: do not subtract what was there before.": expected - between,
            "Return bytes, not MiB.": expected / MiB,
        }
        case.expect(actual, expected, "bytes", known=known)

    compare(Case("200 MiB of activations, and a benchmark workspace of 1,000 MiB"), 200, 1000)
    for _ in range(3):
        compare(Case("another model", hidden=True), 2 * pick(99, 999), 2 * pick(999, 4999))
