"""Joining the process group on this machine alone, and announcing its collectives."""

import inspect
import os
import threading
import time
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from helpers.emulation.stores import StoreForOneRank
from helpers.processes.loopback import listen_on_loopback
from helpers.rehearsal import events
from helpers.rehearsal.watchers.state import Training, users_place
from helpers.usercode import ownership
from helpers.usercode.patching import Stock
from helpers.workers.collectives import operators, waits
from helpers.workers.collectives.announcing import Announcer
from helpers.workers.collectives.recording import record_collectives
from helpers.workers.pipes import Sender


class Group:
    """Replaces the script's process group by a local gloo one, and watches its collectives."""

    def __init__(self, training: Training) -> None:
        self._training, self._groups_made = training, 0
        self._sender = Sender(self)  # type: ignore[arg-type]
        self._announcer: Announcer | None = None
        self._rank_pid: int | None = None
        patches = training.patches
        patches.wrap(dist, "init_process_group", self._init, distributed_c10d, device_mesh)
        patches.set(dist, "TCPStore", self._store_class())
        if dist.is_initialized():  # For a function, `launch` has made the group.
            self._training.send(events.Joined(dist.get_rank(), dist.get_world_size(), None))
            self._watch()

    def is_rank(self) -> bool:
        """Return whether this process is the rank itself, and not a worker that it has forked."""
        return self._rank_pid == os.getpid()

    def announce_return(self) -> None:
        if self._announcer and self.is_rank():
            self._sender.send(self._announcer.returned(b""))

    def _init(self, stock: Stock, *args: object, **kwargs: object) -> None:
        """Stand in for `init_process_group`, with gloo ranks that meet through a file.

        Nothing connects to, or listens on, the address that the script names.
        """
        if dist.is_initialized():
            return stock(*args, **kwargs)  # It raises, as it would on GPUs.
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        rank, world_size = (_argument(given, name) for name in ("rank", "world_size"))
        self._training.send(events.Joined(rank, world_size, users_place()))
        self._groups_made += 1
        file = self._training.plan.scratch / f"group-{self._groups_made}"
        store = dist.FileStore(str(file), -1) if world_size > 1 else StoreForOneRank()
        self._store = store  # A store that is written in Python must outlive its group.
        listen_on_loopback()
        stock("gloo", store=store, rank=rank, world_size=world_size)
        self._watch()

    def _store_class(self) -> type:
        training = self._training

        class TCPStore(dist.FileStore):
            def __init__(
                self, host_name: str = "", port: int = 0, *_: object, **__: object
            ) -> None:
                super().__init__(str(training.plan.scratch / f"store-{port}"), -1)
                self.host, self.port = host_name, port

        return TCPStore

    def _watch(self) -> None:
        self._training.send(events.GroupReady())
        if not self.is_rank():
            self._rank_pid, self._announcer = os.getpid(), Announcer(self._sender)
            self._training.collectives = self._training.patches.enter_context(record_collectives())
            operators.listeners.append(self._see_collective)
            threading.Thread(target=self._send_statuses, daemon=True).start()

    def _see_collective(self, call: operators.OperatorCall) -> None:
        training, combines = self._training, call.name not in ("barrier", "broadcast")
        in_forward = training.is_in("forward")
        by_the_wrapper = in_forward and not _is_from_model_code()
        # With no wrapper around the model, the ranks then work on one batch together.
        if call.name in ("send", "recv"):
            training.observe("ranks share a pass")
        elif combines and in_forward and not by_the_wrapper:
            training.observe("collective in forward")
        if combines and not training.is_in("backward") and not by_the_wrapper:
            training.send(events.Combined())

    def _send_statuses(self) -> None:
        while self._training.plan.is_running():
            self._sender.send(waits.status())
            time.sleep(0.4)
        os._exit(1)  # A forked rank has no other thread that notices the rehearsal's end.

    def write(self, data: bytes) -> int:
        """Serve as the pipe of `_sender`."""
        self._training.send(events.Announced(bytes(data)))
        return len(data)

    def flush(self) -> None:
        pass


def _is_from_model_code() -> bool:
    """Return whether the collective comes from a model's own code, and not from DDP or FSDP."""
    for frame in ownership.calling_frames():
        if ownership.module_of(frame).startswith("torch.nn.modules"):
            return False
        if not ownership.is_internal(frame):
            return True
    return False


def _argument(given: dict[str, Any], name: str) -> int:
    if given.get(name, -1) not in (-1, None):
        return int(given[name])
    if name.upper() not in os.environ:
        raise ValueError(f"environment variable {name.upper()} expected, but not set")
    return int(os.environ[name.upper()])
