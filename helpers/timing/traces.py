"""`read_trace`: the steps of a real job, from the files that `torch.profiler` wrote."""

import contextlib
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from math import inf
from pathlib import Path
from statistics import median

from helpers.findings.codes import not_checked
from helpers.timing.report import Report
from helpers.timing.times import RankTimes, Span, Step, covered, inside, merged
from helpers.timing.trace_files import NotATraceError, TraceFile, read_file

PathName = str | os.PathLike[str]
_ENDINGS = ".json", ".json.gz", ".json.zst"
_NOT_TRAINING = re.compile(r"(validation|test|predict)_step\.\d+\.pt\.trace")  # Lightning's names.
_COPIES = "gpu_", "mem"  # Categories that a CUDA trace has beside its kernels.


def read_trace(path: PathName | Iterable[PathName]) -> Report:
    """Say where the time of each step went, in a job that `torch.profiler` recorded.

    Args:
        path: A `.json`, `.gz` or `.zst` file, a folder of them, or a list of either. They must be
            from one job. A file may have up to 1 GB of JSON.

    Raises:
        ValueError: A file is too large, is cut off, is no trace, or has no step marks.
    """
    unchecked: dict[str, str] = {}  # What -> why.
    steps: dict[int, list[Step]] = {}
    origins: dict[object, tuple[object, Path]] = {}

    def require_same(key: object, value: object, file: Path, difference: str) -> None:
        first_value, first_file = origins.setdefault(key, (value, file))
        if value != first_value:
            raise ValueError(f"{first_file} and {file} {difference}. Pass one job at a time.")

    for trace in _read_all(path, unchecked):
        file, new = trace.path, _steps(trace, unchecked)
        # With `repeat`, one process writes several files, each with other steps.
        process = next(place for kind, place in trace.events if kind == "step")
        require_same("job", trace.world_size, file, "are from jobs of different sizes")
        require_same(trace.rank, process, file, f"are both rank {trace.rank}, of different runs")
        for step in new:
            require_same((trace.rank, step.number), file, file, "have the same steps of one rank")
        steps.setdefault(trace.rank, []).extend(new)
        world_size = trace.world_size or 1
        del trace  # Before the next one is read.

    if len(steps) < world_size:
        unchecked["The other ranks"] = (
            f"The job has {world_size} ranks, and these traces are from {len(steps)}. What looks "
            "like communication may be waiting for a rank that is not here"
        )
    elif world_size > 1 and not set.intersection(*({s.number for s in r} for r in steps.values())):
        unchecked["Waiting for a slow rank"] = "The ranks recorded different steps"
    ranks = [RankTimes(rank, sorted(steps[rank], key=lambda s: s.number)) for rank in sorted(steps)]
    return Report(ranks, [not_checked(*entry) for entry in unchecked.items()], profiled=True)


def _read_all(
    path: PathName | Iterable[PathName], unchecked: dict[str, str]
) -> Iterator[TraceFile]:
    """Read each file once, and one at a time, since a single file can fill the memory."""
    paths = [*map(Path, [path] if isinstance(path, str | os.PathLike) else path)]
    if not paths:
        raise ValueError("read_trace needs at least one file")
    seen: set[Path] = set()
    for given in paths:
        if not given.exists():
            raise FileNotFoundError(f"there is no file or folder named {given}")
        if given.is_dir():
            yield from _read_folder(given, seen, unchecked)
        elif given.resolve() not in seen:
            seen.add(given.resolve())
            yield read_file(given)


def _read_folder(folder: Path, seen: set[Path], unchecked: dict[str, str]) -> Iterator[TraceFile]:
    """Read the highest level that has traces. torchtitan has a folder for each iteration."""
    for level in ("", "*/", "*/*/"):
        # macOS leaves a "._" twin of each file on other systems' disks.
        files = sorted(f for end in _ENDINGS for f in folder.glob(f"{level}[!.]*{end}"))
        training = [file for file in files if not _NOT_TRAINING.search(file.name)]
        if training and training != files:
            unchecked["Validation"] = "Lightning's other traces were left out. Pass one by its name"
        has_traces = False
        for file in training or files:
            with contextlib.suppress(NotATraceError):
                if file.resolve() not in seen:
                    yield read_file(file)
                    seen.add(file.resolve())
                has_traces = True
        if has_traces:
            return
    raise ValueError(f"the folder {folder} has no trace: no {', '.join(_ENDINGS)} file with events")


def _steps(trace: TraceFile, unchecked: dict[str, str]) -> list[Step]:
    """Split one file's events into steps. Add to `unchecked` what the file cannot show."""
    marks, loader = _whole_steps(trace, unchecked), trace.of_kind("loader")
    if trace.of_kind("kernel"):
        gpu = _busiest_gpu(trace, unchecked)
        marks = _follow_the_gpu(marks, trace, gpu, unchecked)
        compute = trace.events["kernel", gpu]
        communication = trace.events["collective kernel", gpu] + trace.of_kind("gloo")
    else:
        compute, communication = _compute_on_the_cpu(trace, unchecked), trace.of_kind("gloo")
    if not loader:
        unchecked["The loader"] = (
            'No DataLoader ran inside these steps. Any other way of loading counts as "cpu"'
        )
    if trace.of_kind("collective call") and not communication and trace.world_size != 1:
        unchecked["Communication"] = (
            "Collectives were called, but no kernel is known to be one. They may count as compute"
        )

    unions = merged(compute), merged(communication), merged(loader)
    return [
        Step(
            _number(mark),
            (mark.end - mark.start) / 1e6,
            *(_in_seconds(union, mark) for union in unions),
        )
        for mark in marks
    ]


def _number(mark: Span) -> int:
    return int(mark.name.partition("#")[2])


def _in_seconds(union: list[Span], step: Span) -> list[Span]:
    """Cut out one step's spans. Bisecting keeps the time linear in the number of steps."""
    near = union[max(0, bisect_left(union, (step.start,)) - 1) : bisect_left(union, (step.end,))]
    return [Span(start / 1e6, end / 1e6) for start, end, _ in inside(near, step)]


def _follow_the_gpu(
    marks: list[Span], trace: TraceFile, gpu: object, unchecked: dict[str, str]
) -> list[Span]:
    """Move each edge of a step to the end of the last kernel launched before it, if that is later.

    The CPU only queues kernels. In a job that never synchronizes, it runs several steps ahead.
    """
    numbers = sorted(trace.launch_times)
    if not numbers or gpu not in trace.kernel_ends:
        unchecked["Which step launched each kernel"] = (
            "The trace has no launches, so a step is its mark on the CPU, which may be too short"
        )
        return marks
    # The numbers grow with time. So a kernel whose launch is missing follows the one before it,
    # and with none before it, it is from before the trace.
    times = [-inf, *(trace.launch_times[number] for number in numbers)]
    kernels = sorted((times[bisect_right(numbers, n)], end) for n, end in trace.kernel_ends[gpu])
    busy_until = [-inf, *accumulate((end for _, end in kernels), max)]

    def edge(time: float) -> float:
        return max(time, busy_until[bisect_left(kernels, (time,))])

    return [Span(edge(mark.start), edge(mark.end), mark.name) for mark in marks]


def _whole_steps(trace: TraceFile, unchecked: dict[str, str]) -> list[Span]:
    """Return the marks of the steps, without a first or last one that is no training step."""
    marks = sorted(mark for mark in trace.of_kind("step") if mark.end > mark.start)
    if not marks:
        raise ValueError(
            f"{trace.path} has no step marks. Give torch.profiler.profile a schedule, such as "
            "schedule=torch.profiler.schedule(wait=5, warmup=2, active=3, repeat=1), and call "
            "profiler.step() at the end of each step."
        )
    # Lightning begins with the end of its sanity check, under a number that then starts again.
    if len(marks) > 1 and _number(marks[0]) >= _number(marks[1]):
        del marks[0]
    # If the loop ends before the schedule does, its last `profiler.step()` opens an empty step.
    starts = sorted(span.start for span in trace.of_kind("operator") + trace.of_kind("gpu call"))
    counts = [bisect_left(starts, mark.end) - bisect_left(starts, mark.start) for mark in marks]
    if len(marks) > 1 and counts[-1] < median(counts[:-1]) / 10:
        unchecked["The last step"] = "Almost nothing ran in it, so it was left out"
        marks.pop()
    if len(marks) == 1:
        unchecked["Whether this step is typical"] = (
            "There is only one. Call profiler.step() after each step, and record three or more"
        )
    return marks


def _busiest_gpu(trace: TraceFile, unchecked: dict[str, str]) -> object:
    gpus = {gpu: spans for (kind, gpu), spans in trace.events.items() if kind == "kernel"}
    if len(gpus) > 1:
        unchecked["The other GPUs"] = (
            f"One process used {len(gpus)}, as DataParallel does. The times are the busiest one's"
        )
    if others := sorted(name for name in trace.other_categories if name.endswith("_runtime")):
        unchecked["This accelerator"] = (
            f"It is neither CUDA nor ROCm ({others[0]}), so its collectives may count as compute"
        )
    return max(gpus, key=lambda gpu: covered(gpus[gpu]))


def _compute_on_the_cpu(trace: TraceFile, unchecked: dict[str, str]) -> list[Span]:
    """Return what counts as compute in a trace that has no GPU kernels: the CPU's operators."""
    if others := sorted(c for c in trace.other_categories if not c.lower().startswith(_COPIES)):
        raise ValueError(
            f"{trace.path} seems to be from an accelerator that Batch Lab does not know: it has no "
            f"kernels of CUDA or ROCm, but events of the kind {', '.join(others[:3])}."
        )
    if trace.of_kind("gpu call"):
        raise ValueError(
            f"{trace.path} is from a job on a GPU, but has none of the GPU's kernels. Add "
            "ProfilerActivity.CUDA to the profiler's activities, or leave activities out."
        )
    unchecked["A GPU"] = (
        "The trace has no GPU kernels, so the CPU's operators count as compute. If the job used a "
        "GPU, record it again with ProfilerActivity.CUDA"
    )
    compute, loader = [], merged(trace.of_kind("loader"))
    for (kind, thread), spans in trace.events.items():
        if kind == "operator":
            calls = sorted(call.start for call in trace.events.get(("collective call", thread), []))
            # An operator that calls a collective may wait for it. Those inside it still count.
            compute += [
                span
                for span in spans
                if bisect_left(calls, span.start) == bisect_left(calls, span.end)
                and not _starts_in(span, loader)
            ]
    return compute


def _starts_in(span: Span, union: list[Span]) -> bool:
    index = bisect_left(union, (span.start, inf))
    return index > 0 and span.start < union[index - 1].end
