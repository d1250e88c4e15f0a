"""The process in which a script runs, as its caller sees it."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from helpers.guards import real_files
from helpers.memory.gpus import GPU
from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.step import TrainingStep
from helpers.memory.tracing import Trace
from helpers.processes.starting import start_python, with_our_path
from helpers.processes.trees import kill_tree
from helpers.processes.watchdog import end_with_this_process
from helpers.usercode import launchers, scripts

# Imports and set-up take most of the time. So on Linux the script waits at its first batch, and
# each variant is a fork. Elsewhere forks are not safe, and each variant starts the script again.
# A script with no DataLoader has uploaded its batch by then. To resize that, it is started once
# more, and waits earlier: where it makes its optimizer.
FORKS = sys.platform == "linux" and not os.environ.get("BATCHLAB_START_METHOD")
STRATEGY_NAMES = {"dp": "DataParallel", "ddp": "DDP", "zero1": "DDP with ZeRO", "fsdp": "FSDP"}


@dataclass(frozen=True)
class Job:
    """A script, and the hardware that it is told of."""

    command: list[str]
    gpu: GPU
    devices: int
    is_module: bool = False
    as_torchrun: bool = False


@dataclass(frozen=True)
class Variant:
    """What to change in the script's training. The default is nothing."""

    batch_size: int | None = None  # As the script types it.
    # With no DataLoader, each tensor that goes to the GPU with this many rows is resized.
    resize_uploads_from: int | None = None
    keeps_gradients: bool = False  # As in any batch but the first of an accumulation.
    adds_amp: bool = False
    sharding: TrainingStep | None = None  # In place of the script's DDP.
    stand_in: int = 1  # For integers that cannot be computed. See `Runner`.

    def __str__(self) -> str:
        changes = {
            f"a batch of {self.batch_size}": self.batch_size,
            "accumulation": self.keeps_gradients,
            "AMP": self.adds_amp,
        }
        made = [change for change, is_made in changes.items() if is_made]
        if self.sharding:
            made.append(STRATEGY_NAMES[str(self.sharding.strategy)])
        return f"with {' and '.join(made)}" if made else "as it is"


@dataclass(frozen=True)
class Traced:
    """A trace, and what the script was seen to do."""

    trace: Trace
    step: TrainingStep  # Its strategy, devices, autocast and accumulation.
    batch_size: int | None
    has_loader: bool
    facts: dict[str, str]  # The rows of the report.
    amp_helps: bool
    has_batchnorm: bool
    unread_integers: list[str]  # The lines that read one.


class ScriptProcess(contextlib.ExitStack):
    """Gives a trace for each variant. Closing it ends the script, and removes all that it wrote."""

    def __init__(self, job: Job, on_progress: Callable[[str], None]) -> None:
        super().__init__()
        self.job, self._on_progress, self.output = job, on_progress, ""
        self._current: _Python | None = None
        self._spare: _Python | None = None
        self._waits_before_uploads = False

    def trace(self, variant: Variant) -> Traced:
        if variant.resize_uploads_from and not self._waits_before_uploads:
            self._end_current()
        if self._current is None:
            self._waits_before_uploads = bool(variant.resize_uploads_from)
            self._current = self._next_python()
        message = self._current.trace(variant, self._on_progress)
        self.output = self.output or self._current.output()
        if not (FORKS and isinstance(message, Traced)):
            self._end_current()
        if isinstance(message, PredictionError):
            message.add_note(f"The script's output:\n{self.output}")
            raise message
        return message

    def _next_python(self) -> "_Python":
        """Return a Python in which the script has not run yet."""
        if self._spare and self._spare.job != self.job:
            self._spare.close()
            self._spare = None
        python = self._spare or self.enter_context(_Python(self.job))
        if not FORKS:  # The next variant's Python imports PyTorch meanwhile, on another core.
            self._spare = self.enter_context(_Python(self.job))
        return python

    def _end_current(self) -> None:
        if self._current:
            self._current.close()
        self._current = None


class _Python(contextlib.ExitStack):
    """A new Python with a scratch folder. It starts the script when it gets its first variant."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        real_files.remove_abandoned_folders()
        self._scratch = real_files.make_scratch()
        self.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self.callback(real_files.keep_downloads, self._scratch)
        environment = scripts.environment() | {"PYTHONUTF8": "1"}
        if job.as_torchrun:
            environment |= launchers.torchrun_variables(0, job.devices)
        # A fork would hang if OpenMP had started its threads.
        environment |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        program = with_our_path("from helpers.memory.scripts.inside import main; main()")
        with open(self._scratch / "output", "wb") as output:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output}
            child = self.enter_context(start_python(program, environment, **pipes))
        self.callback(kill_tree, child.pid)
        end_with_this_process(child.pid)
        assert child.stdin and child.stdout
        self._requests, self._replies = child.stdin, child.stdout
        self._send((job, self._scratch))

    def trace(
        self, variant: Variant, on_progress: Callable[[str], None]
    ) -> Traced | PredictionError:
        """Send a variant. The process answers with texts for progress, and then the result."""
        self._send(variant)
        try:
            while isinstance(message := pickle.load(self._replies), str):
                on_progress(message)
        except (EOFError, OSError, pickle.UnpicklingError):
            return PredictionError("the script's process died. Memory may have run out.")
        return message

    def output(self) -> str:
        return (self._scratch / "output").read_text("utf-8", "replace")

    def _send(self, message: object) -> None:
        # Past the buffer, which would raise again as it closes. `trace` notices a dead process.
        with contextlib.suppress(OSError):
            os.write(self._requests.fileno(), pickle.dumps(message))
