"""Starting a target's processes in a scratch folder of their own, and ending all of them."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import threading
from pathlib import Path

import torch

from helpers.guards import trackers
from helpers.processes.starting import start_python
from helpers.processes.trees import kill_tree
from helpers.processes.watchdog import end_with_this_process
from helpers.rehearsal import setup
from helpers.rehearsal.events import Plan
from helpers.rehearsal.fork_server import Request
from helpers.usercode import launchers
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


class ForkServer:
    """The caller's end of `fork_server`. The server starts with the first request."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_codes: dict[int, int | None] | None = {}  # None until the forks are known.

    def fork(self, request: Request) -> None:
        if self._process is None:
            self._server, theirs = multiprocessing.Pipe()
            program = ["-u", "-c", _FORK_SERVER.format(root=_ROOT)]
            # Libraries read some of their switches as they are imported.
            environment = request.environments[0] | trackers.SWITCHES
            for name in (*launchers.TORCHRUN_VARIABLES, "TORCHELASTIC_RUN_ID"):
                environment.pop(name, None)
            # Without our `sitecustomize`, which would tie the server to this run.
            environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
            with theirs, open(request.plan.scratch / "output-0", "wb") as output:
                streams = {"stdin": theirs.fileno(), "stdout": output, "stderr": output}
                self._process = start_python(program, environment, **streams)
            end_with_this_process(self._process.pid)
        self._exit_codes = None
        self._server.send(request)

    def exit_codes(self, timeout: float = 0) -> dict[int, int | None]:
        """Map each fork of the latest request to its exit code, or to None while it runs."""
        assert self._process
        try:
            while self._server.poll(timeout):
                if isinstance(message := self._server.recv(), list):
                    self._exit_codes = dict.fromkeys(message)
                    for pid in message:
                        end_with_this_process(pid)
                elif self._exit_codes:
                    self._exit_codes.update([message])
                timeout = 0
        except (EOFError, OSError):  # It has died, perhaps for lack of memory.
            code = self._process.wait() or 1
            self._exit_codes = dict.fromkeys(self._exit_codes or [self._process.pid], code)
        return self._exit_codes or {}

    def end_forks(self) -> None:
        if not self.exit_codes():  # It is still importing.
            return self.close()
        for pid in self.exit_codes():
            kill_tree(pid)
        while None in self.exit_codes().values():
            self.exit_codes(timeout=1)
        if self._process and self._process.poll() is not None:
            self.close()

    def close(self) -> None:
        if self._process:
            kill_tree(self._process.pid)
            self._process.wait()
            self._server.close()
            self._process = None


class Processes:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.launch_error: BaseException | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._server: ForkServer | None = None
        self._launcher: threading.Thread | None = None

    @property
    def is_a_function(self) -> bool:
        return self._launcher is not None

    def exit_codes(self) -> dict[int, int | None]:
        """Map each of a script's processes that we started to its exit code, if it has ended."""
        if self._server:
            return self._server.exit_codes()
        return {child.pid: child.poll() for child in self._children}

    def start_script(self, command: list[str], as_torchrun: bool, server: ForkServer) -> None:
        shared = {
            name: value
            for name, value in os.environ.items()
            if name not in launchers.TORCHRUN_VARIABLES and not name.startswith("SLURM_")
        }
        shared |= self._prepare()
        devices = self.plan.devices
        ranks = [shared | launchers.torchrun_variables(rank, devices) for rank in range(devices)]
        environments = ranks if as_torchrun else [shared]
        if start_method("gloo") == "fork":
            server.fork(Request(self.plan, command, environments))
            self._server = server
            return
        python = ["-u", "-c", "from sitecustomize import setup; setup.run_script()"]
        for rank, environment in enumerate(environments):
            with open(self.plan.scratch / f"output-{rank}", "wb") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                child = start_python([*python, *command], environment, **streams)
            end_with_this_process(child.pid)
            self._children.append(child)

    def start_function(self, call: bytes) -> None:
        """`launch` runs in a thread, since its ranks never return: they wait to be ended."""
        arguments = self.plan, self._prepare(), call

        def run() -> None:
            try:
                with preloaded([setup.__name__] if start_method("gloo") == "fork" else []):
                    launch(setup.run_function, *arguments, world_size=self.plan.devices)
            except Exception as error:
                self.launch_error = error

        self._launcher = threading.Thread(target=run, daemon=True)
        self._launcher.start()

    def stop(self) -> None:
        if self._server:
            self._server.end_forks()
        for child in self._children:
            kill_tree(child.pid)
            child.wait()
        (self.plan.scratch / "running").unlink(missing_ok=True)  # Any other process watches this.
        if self._launcher:
            self._launcher.join()

    def _prepare(self) -> dict[str, str]:
        """Fill the scratch folder, and return the environment variables that point into it."""
        scratch = self.plan.scratch
        for name in ("events", "site"):
            (scratch / name).mkdir()
        (scratch / "running").touch()
        if self.plan.resume_from:
            shutil.copytree(self.plan.resume_from, scratch / "files", symlinks=True)
        program = _SITECUSTOMIZE.format(root=_ROOT, plan=pickle.dumps(self.plan))
        (scratch / "site" / "sitecustomize.py").write_text(program, "utf-8")
        paths = filter(None, [str(scratch / "site"), os.environ.get("PYTHONPATH")])
        return {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONIOENCODING": "utf-8",
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.plan.devices)),
            "MPLBACKEND": "agg",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "29500",  # Libraries insist on one. Nothing listens there.
        }
