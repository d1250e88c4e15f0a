"""The life of one rank, forked or spawned.

It has three pipes. One brings the caller's messages, one takes ours, and one, on descriptors 1
and 2, takes whatever C code and child processes print.
"""

import faulthandler
import os
import pickle
from typing import NoReturn

from helpers.workers import pickling, rank
from helpers.workers.backends import join_group
from helpers.workers.collectives.announcing import Announcer
from helpers.workers.messages import Failed, Ready, Returned, Start
from helpers.workers.rank import environment, failures, output, shutdown
from helpers.workers.rank.listener import Listener


def run(inbox: int, outbox: int) -> NoReturn:
    """Serve one launch."""
    listener = Listener(inbox, outbox)
    listener.start()
    start = listener.orders.get()
    assert isinstance(start, Start)
    listener.caller.send(run_job(start, listener))
    while True:  # Exiting now would break the connections of the ranks that are still at work.
        listener.orders.get()


def run_job(start: Start, listener: Listener) -> Returned | Failed:
    """Set this process up as a rank, call the user's function, and return how that ended."""
    job, caller, our_pid = start.job, listener.caller, os.getpid()
    rank.number = start.rank
    outcome: Returned | Failed
    try:
        output.send_to(caller)
        environment.adopt(job, start.rank)
        crashes = open(job.crash_log(start.rank), "wb")  # noqa: SIM115
        faulthandler.enable(crashes, all_threads=False)
        join_group(job.backend, listener.store)
        announcer = Announcer(caller) if job.watch else None
        caller.send(Ready())
        fn, args = pickle.loads(job.call)
        result = pickling.pack_result(fn(*args))
        shutdown.finish(caller)
        faulthandler.disable()
        crashes.close()  # Windows cannot remove the scratch folder while a file in it is open.
        outcome = announcer.returned(result) if announcer else Returned(result)
    except BaseException as error:
        outcome = failures.describe(error)
        shutdown.flush_files()
    if os.getpid() != our_pid:  # The user's code has forked, and this is the child.
        os._exit(1)
    return outcome
