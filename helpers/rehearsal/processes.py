"""Starting a target's processes in a scratch folder of their own, and ending all of them."""

import os
import pickle
import shutil
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

import torch

from helpers.guards import trackers
from helpers.processes.forking import Fork, ForkServer, ServerDied
from helpers.processes.starting import start_python
from helpers.processes.trees import kill_tree
from helpers.processes.watchdog import end_with_this_process
from helpers.rehearsal import setup
from helpers.rehearsal.events import Plan
from helpers.rehearsal.fork_server import Request
from helpers.usercode import launchers, scripts
from helpers.usercode.ownership import HELPERS
from helpers.workers.launcher import launch
from helpers.workers.startup import preloaded, start_method

# Python imports `sitecustomize` as it starts. So this reaches every Python that the script starts,
# by `mp.spawn` or in any other way. If it failed, Python would go on without the guards.
_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, pickle, sys, traceback
try:
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    if shadowed := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))
    if "multiprocessing.resource_tracker" not in str(sys.orig_argv):
        sys.path.insert(0, {root!r})
        from helpers.rehearsal import setup
        del sys.path[0]
        setup.set_up(pickle.loads({plan!r}))
except BaseException:
    traceback.print_exc()
    os._exit(1)
"""
# The garbage collector is off, which makes importing quicker. The server turns it on again.
_FORK_SERVER = """
import gc, sys
gc.disable()
sys.path.insert(0, {root!r})
from helpers.rehearsal.fork_server import serve
del sys.path[0]
serve()
"""
_ROOT = str(Path(HELPERS).resolve().parent)


def start_fork_server(environment: dict[str, str], output: IO[bytes]) -> ForkServer:
    # Libraries read some of their switches as they are imported. The server gets no rank, and not
    # our `sitecustomize`, which would tie it to one run.
    environment = environment | trackers.SWITCHES | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    return ForkServer.start(["-u", "-c", _FORK_SERVER.format(root=_ROOT)], environment, output)


class Processes:
    """The processes of one run."""

    def __init__(
        self, plan: Plan, get_server: Callable[[dict[str, str], IO[bytes]], ForkServer]
    ) -> None:
        """`get_server(environment, output)` gives the fork server that all runs share."""
        self.plan, self._get_server = plan, get_server
        self._server: ForkServer | None = None
        self.launch_error: BaseException | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._forks: list[Fork] = []
        self._exit_codes: dict[int, int | None] = {}
        self._launcher: threading.Thread | None = None

    @property
    def is_a_function(self) -> bool:
        return self._launcher is not None

    def exit_codes(self) -> dict[int, int | None]:
        """Map each of a script's processes that we started to its exit code, if it has ended."""
        try:
            if all(fork.has_started() for fork in self._forks):
                started: list[Fork | subprocess.Popen[bytes]] = [*self._forks, *self._children]
                self._exit_codes |= {process.pid: process.poll() for process in started}
        except ServerDied:  # Perhaps for lack of memory.
            assert self._server
            pids, self._forks = self._exit_codes or [self._server.process.pid], []
            self._exit_codes = dict.fromkeys(pids, self._server.close() or 1)
        return self._exit_codes

    def start_script(self, command: list[str], as_torchrun: bool) -> None:
        """Start one process for each device, with torchrun's variables, or else a single one."""
        shared, devices = scripts.environment() | self._prepare(), self.plan.devices
        ranks = [shared | launchers.torchrun_variables(rank, devices) for rank in range(devices)]
        for rank, environment in enumerate(ranks if as_torchrun else [shared]):
            with open(self.plan.scratch / f"output-{rank}", "wb") as output:
                if start_method("gloo") == "fork":
                    self._server = self._server or self._get_server(shared, output)
                    request = Request(self.plan, command, environment)
                    streams = None, output.fileno(), output.fileno()
                    self._forks.append(self._server.fork(request, streams))
                else:
                    self._start_python(command, environment, output)

    def _start_python(
        self, command: list[str], environment: dict[str, str], output: IO[bytes]
    ) -> None:
        program = "from sitecustomize import setup, sys; setup.run_script(sys.argv[1:])"
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        self._children.append(start_python(["-u", "-c", program, *command], environment, **streams))
        end_with_this_process(self._children[-1].pid)

    def start_function(self, call: bytes) -> None:
        """Start a pickled call in the ranks of a `launch`."""
        # In a thread, since these ranks never return: they wait to be ended.
        arguments = self.plan, scripts.OVERRIDES | self._prepare(), call

        def run() -> None:
            try:
                with preloaded([setup.__name__] if start_method("gloo") == "fork" else []):
                    launch(setup.run_function, *arguments, world_size=self.plan.devices)
            except Exception as error:
                self.launch_error = error

        self._launcher = threading.Thread(target=run, daemon=True)
        self._launcher.start()

    def stop(self) -> None:
        if not (exit_codes := self.exit_codes()) and self._server:  # It is still importing.
            self._server.close()
        for pid in exit_codes:
            kill_tree(pid)
        for fork in self._forks:
            fork.close()
        for child in self._children:
            child.wait()
        self.plan.clear_flag("running")  # Any other process of the script watches this, and ends.
        if self._launcher:
            self._launcher.join()

    def _prepare(self) -> dict[str, str]:
        """Fill the scratch folder, and return the environment variables that point into it."""
        scratch = self.plan.scratch
        for name in ("events", "site"):
            (scratch / name).mkdir()
        self.plan.set_flag("running")
        if self.plan.resume_from:
            shutil.copytree(self.plan.resume_from, scratch / "files", symlinks=True)
        program = _SITECUSTOMIZE.format(root=_ROOT, plan=pickle.dumps(self.plan))
        (scratch / "site" / "sitecustomize.py").write_text(program, "utf-8")
        paths = filter(None, [str(scratch / "site"), os.environ.get("PYTHONPATH")])
        return {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONIOENCODING": "utf-8",
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.plan.devices)),
        }
