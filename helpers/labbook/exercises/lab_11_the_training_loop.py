import os
import random
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset

from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from helpers.emulation.cuda_tensors import names_a_gpu
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import Rank, run_ddp
from helpers.labbook.exercises.oracles import trained, weights
from helpers.labbook.exercises.replicas import CpuWatcher
from helpers.labbook.judging import Case, calls_to
from helpers.usercode.patching import Stock

_GENERATORS = "PyTorch's generator", "Python's `random`", "`np.random`"
_GPUS_IN_A_MACHINE, _MOST_RANKS = 2, 256
_COLLECTIVES = "all_reduce", "reduce", "broadcast", "all_gather"


def _spread_over_machines() -> None:
    """Give this rank the LOCAL_RANK that torchrun would, on machines with two GPUs each."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank() % _GPUS_IN_A_MACHINE)


@exercise(
    "Make one number from the seed, the epoch and the rank, and give it to all three generators.",
    "Each pair of an epoch and a rank needs a number of its own. Count them like seats in rows.",
    "seed + epoch * world size + rank, for torch.manual_seed, random.seed and np.random.seed.",
)
def seed_epoch(answer: Answer) -> None:
    for case, ranks, epochs in [
        (Case("2 ranks and 3 epochs"), 2, 3),
        (Case("more ranks, on several machines, and many epochs", hidden=True), 5, 100),
    ]:
        results = case.launch(partial(_draws_after_seeding, answer, epochs), ranks)
        for index, generator in enumerate(_GENERATORS):
            seen: dict[float, tuple[int, int]] = {}
            for rank, (first, resumed, other_seed) in enumerate(results):
                for epoch in range(epochs):
                    draw = first[epoch][index]
                    case.require(
                        draw == resumed[epoch][index],
                        f"The same seed and epoch give other numbers from {generator} the second "
                        "time. Is it seeded in every epoch, from the arguments and the rank alone?"
                        "\n(hash() of a string is different in each new Python process.)",
                    )
                    if (earlier := seen.setdefault(draw, (rank, epoch))) != (rank, epoch):
                        raise case.wrong(_describe_repeat(generator, earlier, (rank, epoch)))
                    case.require(
                        draw != other_seed[epoch][index],
                        f"Another seed gives the same numbers from {generator}. Use `seed`.",
                    )
    case = Case(f"{_MOST_RANKS} ranks", hidden=True)
    [repeat] = case.launch(partial(_repeat_in_a_large_job, answer), 1)
    case.require(not repeat, repeat)


def _repeat_in_a_large_job(answer: Answer) -> str:
    """Play each rank of a job that is too large to start. Describe the first repeat, if any."""
    seen: dict[tuple[str, float], tuple[int, int]] = {}
    for rank in range(_MOST_RANKS):
        variables = {"RANK": rank, "WORLD_SIZE": _MOST_RANKS, "LOCAL_RANK": rank % 8}
        with (
            patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
            # dist.get_rank and dist.get_world_size ask these, however they were imported.
            patch.object(dist.ProcessGroup, "rank", return_value=rank),
            patch.object(dist.ProcessGroup, "size", return_value=_MOST_RANKS),
        ):
            for epoch in range(2):
                for draw in zip(_GENERATORS, _draws(answer, 0, epoch), strict=True):
                    if (earlier := seen.setdefault(draw, (rank, epoch))) != (rank, epoch):
                        return _describe_repeat(draw[0], earlier, (rank, epoch))
    return ""


def _draws(answer: Answer, seed: int, epoch: int) -> tuple[float, ...]:
    answer(seed, epoch)
    return torch.rand((), dtype=torch.float64).item(), random.random(), np.random.random()


def _draws_after_seeding(answer: Answer, epochs: int) -> list[dict[int, tuple[float, ...]]]:
    """Draw from each generator in each epoch: in order, backwards, and with another seed."""
    _spread_over_machines()
    draws = partial(_draws, answer)
    first = {epoch: draws(0, epoch) for epoch in range(epochs)}
    with patch("builtins.hash", partial(_hash_in_another_process, hash)):
        resumed = {epoch: draws(0, epoch) for epoch in reversed(range(epochs))}
    return [first, resumed, {epoch: draws(42, epoch) for epoch in range(epochs)}]


def _hash_in_another_process(stock: Callable[[object], int], value: object) -> int:
    """Return `hash(value)` as a newly started Python might."""
    # Python salts the hashes of strings anew at each start. A forked rank keeps the salt.

    def salted(part: object) -> object:
        if type(part) is tuple:
            return tuple(map(salted, part))
        return ("salt", part) if isinstance(part, str | bytes) else part

    return stock(salted(value))


def _describe_repeat(generator: str, first: tuple[int, int], second: tuple[int, int]) -> str:
    if first[1] == second[1]:
        advice = "The seed must depend on dist.get_rank(), which differs on every machine too."
    elif first[0] == second[0]:
        advice = "The seed must depend on the epoch."
    else:
        advice = "Two pairs of a rank and an epoch give the same seed. Use the world size."
    places = [f"rank {rank} in epoch {epoch}" for rank, epoch in (first, second)]
    return f"{generator} gives {places[0]} and {places[1]} the same numbers.\n{advice}"


@exercise(
    "A rank knows only its own loss. Every rank has to learn whether any loss is bad.",
    "Put 1 or 0 in a tensor, and all_reduce it in every step, before any rank returns.",
    "bad = (~loss.isfinite()).int(), and then dist.all_reduce(bad, op=dist.ReduceOp.MAX).",
)
def step_or_skip(answer: Answer) -> None:
    nan, inf = float("nan"), float("inf")
    # Each step maps the ranks that get a bad target to that target.
    cases: list[tuple[Case, int, list[dict[int, float]]]] = [
        (Case("2 ranks and two good batches"), 2, [{}, {}]),
        (
            Case("2 ranks, and a loss of nan on rank 1 in the second of 3 batches"),
            2,
            [{}, {1: nan}, {}],
        ),
        (
            Case("3 ranks, and losses of nan or infinity on one rank or several", hidden=True),
            3,
            [{0: nan}, {}, {2: inf}, {}, {0: inf, 1: nan}, dict.fromkeys(range(3), nan), {}],
        ),
    ]
    for case, ranks, steps in cases:
        model = nn.Linear(2, 1)
        x, y = torch.randn(2 * ranks, len(steps), 2), torch.randn(2 * ranks, len(steps), 1)
        for step, bad in enumerate(steps):
            for rank, value in bad.items():
                y[2 * rank, step] = value
        good = [(x[:, step], y[:, step]) for step, bad in enumerate(steps) if not bad]
        expected = trained(model, good, momentum=0.9)
        outcomes = run_ddp(case, ranks, model, (x, y), partial(_each_batch, answer), momentum=0.9)
        for outcome in outcomes:
            case.require(
                outcome.weights.isfinite().all(),
                "The weights are no longer finite. A bad gradient reached optimizer.step(),\n"
                "in that step or, without zero_grad(), in the next.",
            )
            case.expect(
                outcome.value, [not bad for bad in steps], "what it returned for each batch"
            )
            case.require(
                torch.allclose(outcome.weights.double(), expected, atol=1e-5),  # float32's rounding
                "The weights differ from those of one process that takes only the good batches.\n"
                "A good step needs zero_grad(), backward() and step(). A skipped one must not\n"
                "call step() at all, because momentum moves the weights even with no gradient.",
            )


def _each_batch(answer: Answer, rank: Rank) -> list[object]:
    batches = zip(rank.x.unbind(1), rank.y.unbind(1), strict=True)
    return [answer(rank.model, rank.optimizer, x, y) for x, y in batches]


class _Zeros(Dataset[tuple[Tensor, Tensor]]):
    """Every input is zero, so what reaches the model is the noise alone."""

    def __init__(self, samples: int) -> None:
        self.targets = torch.randn(samples, 1)
        self.reads: list[int] = []

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        self.reads.append(index)
        return torch.zeros(2), self.targets[index]


@dataclass
class _Job:
    """What one rank did."""

    noise: list[tuple[float, ...]] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    saved_at: set[int] = field(default_factory=set)  # The steps taken before each save.
    sent_from_cpu: bool = False
    used_another_gpu: bool = False
    weights: Tensor = field(default_factory=lambda: torch.empty(0))


class _GpusUsed(TorchFunctionMode):
    """Collects the number of each GPU that a tensor is moved to or made on."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[int] = set()

    def __torch_function__(
        self,
        func: Stock,
        _: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        places: list[Any] = [kwargs.get("device")]
        if func in (Tensor.to, Tensor.cuda):
            places += args[1:2]
        if func is Tensor.cuda and not any(map(names_a_gpu, places)):
            places = ["cuda"]
        for place in filter(names_a_gpu, places):
            number = place if isinstance(place, int) else torch.device(place).index
            self.numbers.add(torch.cuda.current_device() if number is None else number)
        return func(*args, **kwargs)


@exercise(
    "Read the rehearsal's report. Ask of each line: must this differ between ranks, or agree?",
    "Look at the seed, at the number that the scheduler gets, and at who writes the file.",
    "Put the rank and the epoch in the seed, all_reduce the loss, and save on rank 0 only.",
)
def train_job(answer: Answer) -> None:
    # In twelve epochs on random targets, the loss is certain to stop improving at some point.
    samples, epochs = 24, 12
    for case, ranks in [
        (Case(f"2 ranks, {samples} samples and {epochs} epochs"), 2),
        (Case("more ranks, on several machines", hidden=True), 4),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "weights.pt")
            work = partial(_watch_job, answer, nn.Linear(2, 1), _Zeros(samples), epochs, str(path))
            jobs = case.launch(work, ranks)
            _require_the_same_task(case, jobs, samples, epochs)
            if faults := _faults_of(jobs):
                raise case.wrong(*faults)
            case.require(path.is_file(), "There is no checkpoint at `path`.")
            case.require(
                _holds(path, jobs[0].weights),
                "The checkpoint must be the model's state_dict after the last epoch.",
            )
            case.require(
                max(len(job.saved_at) for job in jobs) >= epochs,
                "Save the checkpoint after each epoch, so that a job that is stopped loses little.",
            )


def _watch_job(answer: Answer, model: nn.Module, data: _Zeros, epochs: int, path: str) -> _Job:
    _spread_over_machines()
    torch.manual_seed(0)  # As the script does that calls it, to make the same model on every rank.
    job = _Job(reads=data.reads)

    def note_noise(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            job.noise.append(tuple(inputs[0].flatten().tolist()))

    def note_learning_rate(optimizer: torch.optim.Optimizer, *_: object) -> None:
        job.learning_rates.append(float(optimizer.param_groups[0]["lr"]))

    def save(stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        job.saved_at.add(len(job.learning_rates))
        stock(*args, **kwargs)

    with (
        model.register_forward_pre_hook(note_noise),
        register_optimizer_step_pre_hook(note_learning_rate),
        cpu_as_cuda(_GPUS_IN_A_MACHINE),
        CpuWatcher() as watcher,
        _GpusUsed() as gpus,
        patch("torch.save", partial(save, torch.save)),
        ExitStack() as stack,
    ):
        from_cpu = [
            stack.enter_context(calls_to(dist, name, watcher.saw_on_cpu)) for name in _COLLECTIVES
        ]
        answer(model, data, epochs, path)
    job.sent_from_cpu, job.weights = any(map(any, from_cpu)), weights(model)
    job.used_another_gpu = bool(gpus.numbers - {dist.get_rank() % _GPUS_IN_A_MACHINE})
    return job


def _require_the_same_task(case: Case, jobs: list[_Job], samples: int, epochs: int) -> None:
    """Reject an answer that removes a faulty feature instead of fixing it."""
    reads = sorted(index for job in jobs for index in job.reads)
    case.require(
        reads == sorted(epochs * list(range(samples))) and all(job.noise for job in jobs),
        "The ranks must still train `model` on each sample once in each epoch.\n"
        "Keep the sampler, with the same seed on every rank.",
    )
    case.require(
        jobs[0].reads != epochs * jobs[0].reads[: len(jobs[0].reads) // epochs],
        "Every epoch has the same order. Keep sampler.set_epoch(epoch).",
    )
    case.require(all(any(noise) for noise in jobs[0].noise), "Keep the noise on the inputs.")
    case.require(
        any(len(set(job.learning_rates)) > 1 for job in jobs),
        "The learning rate never changes. Keep the scheduler.",
    )


def _faults_of(jobs: list[_Job]) -> list[str]:
    faults = []
    if any(set(a.noise) & set(b.noise) for a, b in combinations(jobs, 2)):
        faults.append("Two ranks add the same noise to their inputs, in the same epoch or in two.")
    elif len(set(jobs[0].noise)) < len(jobs[0].noise):
        faults.append("A rank adds the same noise again in a later step or epoch.")
    if any(job.learning_rates != jobs[0].learning_rates for job in jobs):
        faults.append("The ranks use different learning rates, so their weights drift apart.")
    elif not all(torch.allclose(job.weights, jobs[0].weights) for job in jobs):
        faults.append("The ranks end with different weights. Keep the DDP wrapper.")
    if (writers := sum(bool(job.saved_at) for job in jobs)) > 1:
        faults.append(f"{writers} ranks write the checkpoint. One rank of the whole job should.")
    if any(job.sent_from_cpu for job in jobs):
        faults.append(
            "A collective gets a tensor that is on the CPU. nccl refuses that: use .cuda()."
        )
    if any(job.used_another_gpu for job in jobs):
        faults.append(
            "A rank puts a tensor on a GPU that is not its own. Its GPU is LOCAL_RANK:\n"
            "not 0, and on a second machine not dist.get_rank() either."
        )
    return faults


def _holds(path: Path, expected: Tensor) -> bool:
    model = nn.Linear(2, 1)
    try:
        model.load_state_dict(torch.load(path, map_location="cpu"))
    except Exception:  # The answer may have saved anything.
        return False
    return torch.equal(weights(model), expected)
