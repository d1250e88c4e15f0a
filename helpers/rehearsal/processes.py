"""Starting a target's processes in a scratch folder of their own, and ending all of them."""

import os
import pickle
import shutil
import subprocess
import threading
from pathlib import Path

import torch

from helpers.processes.starting import start_python
from helpers.processes.trees import kill_tree
from helpers.processes.watchdog import end_with_this_process
from helpers.rehearsal import setup
from helpers.rehearsal.events import Plan
from helpers.usercode import launchers
from helpers.usercode.ownership import HELPERS
from helpers.workers.launcher import launch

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
        if {has_own_helpers}:  # The script's `import helpers` must find its own module.
            del sys.modules["helpers"]
except BaseException:
    traceback.print_exc()
    os._exit(1)
"""


class Processes:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.children: list[subprocess.Popen[bytes]] = []
        self.launch_error: BaseException | None = None
        self._launcher: threading.Thread | None = None

    def start_script(self, command: list[str], as_torchrun: bool) -> None:
        folder = Path.cwd().resolve() if self.plan.module else Path(command[0]).resolve().parent
        own_helpers = [*folder.glob("helpers.py"), *folder.glob("helpers/*.py")]
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in launchers.TORCHRUN_VARIABLES and not name.startswith("SLURM_")
        }
        environment |= self._prepare(bool(own_helpers) and folder != _root())
        python = ["-u", "-c", "from sitecustomize import setup; setup.run_script()"]
        devices = self.plan.devices
        for rank in range(devices if as_torchrun else 1):
            if as_torchrun:
                environment |= launchers.torchrun_variables(rank, devices)
            with open(self.plan.scratch / f"output-{rank}", "wb") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                child = start_python([*python, *command], environment, **streams)
            end_with_this_process(child.pid)
            self.children.append(child)

    def start_function(self, call: bytes) -> None:
        """`launch` runs in a thread, since its ranks never return: they wait to be ended."""
        arguments = self.plan, self._prepare(has_own_helpers=False), call

        def run() -> None:
            try:
                launch(setup.run_function, *arguments, world_size=self.plan.devices)
            except Exception as error:
                self.launch_error = error

        self._launcher = threading.Thread(target=run, daemon=True)
        self._launcher.start()

    def stop(self) -> None:
        for child in self.children:
            kill_tree(child.pid)
            child.wait()
        (self.plan.scratch / "running").unlink(missing_ok=True)  # Any other process watches this.
        if self._launcher:
            self._launcher.join()

    def _prepare(self, has_own_helpers: bool) -> dict[str, str]:
        """Fill the scratch folder, and return the environment variables that point into it."""
        scratch = self.plan.scratch
        for name in ("events", "site"):
            (scratch / name).mkdir()
        (scratch / "running").touch()
        if self.plan.resume_from:
            shutil.move(self.plan.resume_from, scratch / "files")
        program = _SITECUSTOMIZE.format(
            root=str(_root()), plan=pickle.dumps(self.plan), has_own_helpers=has_own_helpers
        )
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


def _root() -> Path:
    return Path(HELPERS).resolve().parent
