"""The runs of one rehearsal: each in a scratch folder of its own, and all under one time limit."""

import pickle
import shutil
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any

from helpers.guards import real_files
from helpers.processes.forking import ForkServer
from helpers.rehearsal import events
from helpers.rehearsal.following import Follower
from helpers.rehearsal.processes import Processes, start_fork_server
from helpers.rehearsal.replay import Replay
from helpers.rehearsal.run import Run
from helpers.workers import pickling


class Job(ExitStack):
    """Makes the runs. Their scratch folders stay until it closes, since resuming needs them."""

    def __init__(self, call: tuple[Any, ...], deadline: float) -> None:
        super().__init__()
        self.call = call  # A function or a script's path, followed by its arguments.
        self.deadline = deadline
        self.stopped_early = ""  # Once it is set, no further run starts.
        self._server: ForkServer | None = None
        real_files.remove_abandoned_folders()

    def run(
        self,
        plan: events.Plan,
        as_torchrun: bool,
        label: str = "Rehearsal",
        more_arguments: tuple[str, ...] = (),
        replay: Replay | None = None,
    ) -> Run:
        """Start the target once, follow it under this `label`, and end its processes."""
        if self.stopped_early:
            return Run(plan, stopped_early=self.stopped_early)
        scratch = real_files.make_scratch()
        self.callback(shutil.rmtree, scratch, ignore_errors=True)
        plan = replace(plan, scratch=scratch)
        if replay and plan.probe:
            plan = replace(plan, probe=replace(plan.probe, replay=scratch / "replay"))
        processes = Processes(plan, self._running_server)
        follower = Follower(processes, as_torchrun, label)
        target, arguments = self.call[0], [*self.call[1:], *more_arguments]
        try:
            if replay:
                (scratch / "replay").write_bytes(pickle.dumps(replay))
            if callable(target):
                processes.start_function(pickling.pack_call(target, tuple(arguments)))
            else:
                processes.start_script([target, *arguments], as_torchrun)
            follower.follow(self.deadline)
        except KeyboardInterrupt:
            follower.run.stopped_early = "an interrupt"
        finally:
            processes.stop()
        (scratch / "replay").unlink(missing_ok=True)
        if (output := scratch / "output-0").exists():
            follower.run.output = output.read_text("utf-8", "replace")
        real_files.keep_downloads(scratch)
        self.stopped_early = follower.run.stopped_early
        return follower.run

    def _running_server(self, environment: dict[str, str], output: IO[bytes]) -> ForkServer:
        """Return the fork server of the earlier runs, or start one if that has ended."""
        if not (self._server and self._server.is_alive()):
            self._server = start_fork_server(environment, output)
            self.callback(self._server.close)
        return self._server
