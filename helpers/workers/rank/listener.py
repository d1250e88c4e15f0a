"""A rank's line to the caller. A thread answers it, whatever the main thread is blocked in."""

import _thread
import os
import queue
import shutil
from itertools import chain

from helpers.processes.trees import kill_tree
from helpers.workers import messages
from helpers.workers.collectives import operators, waits
from helpers.workers.pipes import Sender, read_batches
from helpers.workers.rank import output
from helpers.workers.rank.store import RankStore


class Listener:
    """Reads the caller's messages, and puts `Start` and `Reset` in `orders` for the main thread."""

    def __init__(self, inbox: int, outbox: int) -> None:
        self._inbox = open(inbox, "rb")  # noqa: SIM115
        self.caller = Sender(open(outbox, "wb", buffering=0))  # noqa: SIM115
        self.store = RankStore(self.caller)
        self.orders: queue.SimpleQueue[messages.Start | messages.Reset] = queue.SimpleQueue()
        self._scratch = ""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disconnect_child)

    def start(self) -> None:
        # Unlike a `threading.Thread`, this one is in no list that the user's code can see or join.
        _thread.start_new_thread(self._listen, ())

    def _listen(self) -> None:
        """Answer the caller for as long as it lives, and then leave nothing behind."""
        try:
            for message in chain.from_iterable(read_batches(self._inbox)):
                match message:
                    case messages.Start():
                        self._scratch = message.job.scratch
                        os.makedirs(self._scratch, mode=0o700, exist_ok=True)
                        self.orders.put(message)
                    case messages.Reset():
                        self.orders.put(message)
                    case messages.StoreAnswer():
                        self.store.answer(message)
                    case messages.AskStatus():
                        self.caller.send(waits.status())
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
            kill_tree(os.getpid(), only_its_group=True)
            os._exit(1)

    def _disconnect_child(self) -> None:
        """Disconnect a child that the rank has forked from the caller."""
        # A forked DataLoader worker must not speak for the rank, nor hide its death.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for pipe in (self._inbox, self.caller.pipe):
            os.dup2(nowhere, pipe.fileno())
        os.close(nowhere)
        output.stop_sending()
        operators.listeners[:] = [_refuse_collective]


def _refuse_collective(call: operators.OperatorCall) -> None:
    """Raise for a collective that is called in a child of the rank."""
    # A fork has none of gloo's threads, so its collective would wait forever.
    raise RuntimeError(
        f"{call.name} was called in a child process of the rank, such as a DataLoader worker. "
        "Only the rank itself is in the process group: move the call out of the dataset."
    )
