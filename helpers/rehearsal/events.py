"""What the caller tells a rehearsal's processes, and what they report back.

The target may start processes of its own, in any way that it likes, so there is no pipe to them.
Each appends its events to a file in the scratch folder, where they also survive a crash.
"""

import io
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from helpers.findings.rules import BatchNorm
from helpers.workers.errors import Place

_NOT_CHECKPOINTS = {".txt", ".md", ".log", ".csv", ".json", ".jsonl", ".yaml", ".yml", ".toml"}
_NOT_CHECKPOINTS |= {".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".html", ".py"}

Fact = Literal[
    "validation",  # A model was only evaluated. The detail is the number of the loader's pass.
    "set_epoch",  # The detail is the epoch.
    "epoch cut",  # By Lightning, and not in the loader.
    "rank by hand",  # A DistributedSampler was given its rank.
    "loaded",  # A resumed run has read the checkpoint.
    "dataparallel",
    "join",
    "model parallel",
    "ranks share a pass",  # They send tensors to each other, as in a pipeline.
    "collective in forward",
    "cpu tensor",  # It was given to the collective that the detail names.
    "clipped while scaled",  # The detail is the scale.
    "single logit",
    "torchscript",
    "local_rank",  # The script got this argument, or Slurm's variables.
    "srun",
    "command",  # The guards held back the command or the request in the detail.
    "request",
]
# Ranks tell each other a flag through a file, since a collective would disturb the script's own.
Flag = Literal["running", "rank-0-loads-for-all", "epochs-are-empty"]


@dataclass(frozen=True)
class Probe:
    """How the first step is to be recorded, for the comparison with one device."""

    fixed_statistics: bool = False  # Of BatchNorm.
    most_samples: int | None = None  # To keep of each batch.
    replay: Path | None = None  # A pickled `Replay`.


@dataclass(frozen=True)
class Plan:
    """What every process of one run is told."""

    scratch: Path
    devices: int
    steps: int
    caller: int  # Its process id.
    landlock: bool
    module: str | None = None  # The script's dotted name, if it is run as by `python -m`.
    cut_training: bool = True
    cut_validation: bool = True
    probe: Probe | None = None
    stop_after: int | None = None  # Steps. A run that only serves a comparison ends at once then.
    resumes_by_flag: bool = False  # Then any save will do, also one that was not looked for.
    resume_from: Path | None = None  # The folder of an earlier run's `Snapshot`.

    @property
    def is_for_one_device(self) -> bool:
        """Whether this is the run on one device that the ranks are compared with."""
        return self.devices == 1 and bool(self.stop_after)

    def set_flag(self, flag: Flag) -> None:
        (self.scratch / flag).touch()

    def clear_flag(self, flag: Flag) -> None:
        (self.scratch / flag).unlink(missing_ok=True)

    def has_flag(self, flag: Flag) -> bool:
        return (self.scratch / flag).exists()

    def is_running(self) -> bool:
        return self.has_flag("running") and psutil.pid_exists(self.caller)


@dataclass(frozen=True)
class Joined:
    """The process is about to join a process group."""

    rank: int
    world_size: int
    place: Place | None


@dataclass(frozen=True)
class GroupReady:
    """All ranks have joined."""


@dataclass(frozen=True)
class Spawning:
    """The process is about to start ranks of its own."""

    processes: int


@dataclass(frozen=True)
class Epoch:
    """The start of one pass over a DataLoader, for training or not."""

    number: int  # Among all passes of this process.
    dataset: int  # The same for all passes over one data set.
    line: str | None  # Where the loader was made.
    length: int | None  # In batches, before any cut.
    source: str  # "sampler", "weighted" or "stream".
    dataset_length: int | None = None
    indices: np.ndarray | None = None  # Of the whole epoch, in the data set behind any `Subset`.
    last_batch: int | None = None
    shuffled: bool = False
    follows_the_epoch: bool = False  # Whether its sampler has `set_epoch`.
    shared_out: int | None = None  # The samples of a stock `DistributedSampler`, for all ranks.
    padded_from: int | None = None  # The samples that a padding `DistributedSampler` shares out.
    sampler: dict[str, int] | None = None  # A `DistributedSampler`'s rank, seed and epoch.


@dataclass(frozen=True)
class EpochEnded:
    number: int
    cut: bool
    batches: int
    communicates: bool  # Whether each batch came with a collective.


@dataclass(frozen=True)
class WholeEpoch:
    """The contents of a pass, with those that a cut left out."""

    number: int
    samples: list[int]  # A digest of each.
    batches: int


@dataclass(frozen=True)
class Fingerprint:
    """Equal for two ranks whose data sets have the same sample at the same index."""

    dataset: int
    digest: int | None  # None if every part of a sample is random.


@dataclass(frozen=True)
class Draw:
    """Random numbers. Two draws at one site with the same `state` are the same numbers."""

    site: str
    state: int
    line: str | None = None
    dropout: bool = False
    rows: int | None = None
    generator: str = "own"  # Or one of the global ones: "torch", "np.random" or "random".
    host_state: int = 0  # Never a pretend GPU's, which no checkpoint restores.


@dataclass(frozen=True)
class Batch:
    epoch: int
    size: int | None
    worker: int | None
    draws: list[Draw]  # Made while it was loaded.
    samples: list[int]  # Their indices, or for a stream their digests.
    position: int  # In its pass.


@dataclass(frozen=True)
class Placed:
    """A model was sent to a GPU."""

    gpu: str  # Its number in the machine, or its id in CUDA_VISIBLE_DEVICES.
    line: str | None


@dataclass
class Forward:
    """A call of a model, with gradients on."""

    size: int | None
    rows: list[int]
    line: str | None
    training: bool
    strategy: str = ""  # "dp", "ddp", "fsdp", or "" for a bare model.
    nan_input: bool = False
    positions: int = 0  # Of its token ids, if it has any. Padding counts too.
    padding: int = 0
    synced: bool = False  # Whether DDP will all-reduce its gradients.
    chunks: list[int] = field(default_factory=list)  # DataParallel's.
    devices: int = 1
    places: list[Placed] = field(default_factory=list)  # Of the model's layers, where known.


@dataclass
class Backward:
    """A backward pass, with all that led to it since the one before."""

    batches: list[Batch] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    # Each with the ranks that it takes its statistics over, if it is synced.
    norms: list[tuple[BatchNorm, list[int]]] = field(default_factory=list)
    frozen_norms: list[str] = field(default_factory=list)  # Whose statistics moved anyway.
    draws: dict[str, Draw] = field(default_factory=dict)
    updated_twice: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # DDP's weights that got no gradient.
    line: str | None = None
    finite: bool = True  # Its loss.
    discarded_at: str | None = None  # The line that cleared the gradients of the pass before.


@dataclass(frozen=True)
class Weight:
    name: str
    digest: int
    dtype: str
    before: int  # Its digest before this step.
    gradient: str  # "none", "zero", "nonzero" or "nan".
    gradient_length: float
    owned: bool  # By the optimizer that stepped. Otherwise by no optimizer at all.
    in_model: bool
    sharded: bool
    in_ddp: bool


@dataclass(frozen=True)
class Step:
    optimizer: int  # Numbered in the order of their first steps.
    line: str | None
    learning_rates: list[float]
    weights: list[Weight]
    schedule_positions: list[int]  # The `last_epoch` of each of its schedulers.
    reused_gradients: bool = False  # Whether those of its step before were never cleared.
    state_before: int | None = None  # A digest of the optimizer's state, if it has any.
    state_after: int | None = None
    schedule_length: int | None = None  # In the scheduler's own steps, if it says so.
    scheduled_by_library: bool = False  # Whether a library's code steps the scheduler.
    when: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Recorded:
    """The first step's `Record` is complete."""

    file: Path


@dataclass(frozen=True)
class Combined:
    """The ranks have reduced or gathered something, outside a forward or backward pass."""


@dataclass(frozen=True)
class Plateau:
    """What `ReduceLROnPlateau.step` was given."""

    metric: float
    line: str | None


@dataclass(frozen=True)
class Wrote:
    path: Path
    line: str | None
    by_framework: bool  # By a call that has to run on every rank, as accelerate's does.
    stack: list[Place]  # The user's calls that led to it.


def is_checkpoint(file: Path) -> bool:
    """Return whether a file may be a checkpoint: it is no log, setting or picture."""
    return file.suffix not in _NOT_CHECKPOINTS and "tfevents" not in file.name


@dataclass(frozen=True)
class Snapshot:
    """A copy of the script's files, from just after a save that it may resume from."""

    folder: Path
    name: str  # Of the file that it had looked for, or else of the first.
    checkpoints: dict[Path, int]  # The files that this rank saved then, with their sizes.
    steps: int  # Made before it was saved.
    when: float


@dataclass(frozen=True)
class Source:
    """What the text of the functions around the first backward pass has in it."""

    saves: list[Place]
    loads: bool  # Anywhere in their files.
    reads_gradients: bool


@dataclass(frozen=True)
class Observation:
    """Something that the rules have to know of, and that needs no event of its own."""

    what: Fact
    detail: str = ""
    line: str | None = None


@dataclass(frozen=True)
class Stopped:
    """The rehearsal has seen enough of this rank's training."""

    runs_empty_epochs: bool = False  # In case the script saves only at its end.


@dataclass(frozen=True)
class Finished:
    """The target has come to its own end."""


@dataclass(frozen=True)
class Crashed:
    kind: str  # The exception's class, or "" if the process ended without one.
    text: str
    line: str | None = None
    code: str = ""  # The text of that line.
    traceback: str = ""
    lost_a_peer: bool = False  # Then this is the echo of another rank's failure.
    ran_out: bool = False  # Whether a `StopIteration` led to it.
    pending: Backward = field(default_factory=Backward)  # The batch that it was working on.
    caused_by_guard: str | None = None  # How, if a guard or a stand-in may have caused it.


Ending = Stopped | Finished | Crashed


@dataclass(frozen=True)
class Announced:
    """Messages for `launch`'s check of collectives, as they would cross its pipe."""

    data: bytes


def send(plan: Plan, event: object) -> None:
    # `FileIO`, since `open` would take the long way through the overlay.
    with io.FileIO(f"{plan.scratch}/events/{os.getpid()}", "a") as file:
        file.write(pickle.dumps(event))


class Reader:
    """The caller's end of `send`."""

    def __init__(self, plan: Plan) -> None:
        self._folder = plan.scratch / "events"
        self._read: dict[str, int] = {}

    def new_events(self) -> Iterator[tuple[int, object]]:
        """Yield (process id, event) for what has been written since the last call."""
        for path in sorted(self._folder.iterdir()):
            with path.open("rb") as file:
                file.seek(self._read.get(path.name, 0))
                while True:
                    try:
                        event = pickle.load(file)
                    except (EOFError, pickle.UnpicklingError):  # It is still being written.
                        break
                    self._read[path.name] = file.tell()
                    yield int(path.name), event
