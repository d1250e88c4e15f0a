"""The likely mend for each way in which a launch fails."""

import signal

from helpers.workers.ledger import Dispute

_ERRORS = {
    "default process group twice": (
        "launch has already called init_process_group. Remove your own call."
    ),
    "Expected to have finished reduction": (
        "A parameter got no gradient in the step before. Remove or freeze it, or pass "
        "find_unused_parameters=True to DDP."
    ),
    "Expected more than 1 value per channel": (
        "This rank gave BatchNorm a single sample. Pass drop_last=True to the DataLoader, or "
        "choose another per-device batch."
    ),
    "is not defined": "If another cell defines that name, run it before this one.",
}
_LOST_PEER = ("gloo/transport", "gloo\\transport", "Connection closed by peer", "Connection reset")

DEADLOCK = (
    "Pair every send with a recv, and let one side send first. Create groups, and call "
    "collectives, in the same order on every rank."
)
TIMEOUT = "Raise `timeout` if the work is only slow; otherwise look at the lines above."


def for_error(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "Use `return` to end a rank, and let every rank return after the same collectives."
    known = (mend for text, mend in _ERRORS.items() if text in str(error))
    return next(known, "The other ranks were stopped. Mend the error and run the cell again.")


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER)


def for_death(exit_code: int | None) -> tuple[str, str]:
    """Say how a rank's process ended, and what to do."""
    if exit_code is None:
        return "closed its pipe to the caller", "Close only the files that you opened."
    if exit_code >= 0:
        return f"exited with code {exit_code}", "Use `return` to end a rank."
    name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
    if name in ("SIGKILL", "SIGTERM"):
        mend = "If you did not kill it, memory has probably run out: use fewer ranks or less data."
        return f"was killed by {name}", mend
    return f"crashed with {name}", "The fault is in compiled code. Try that line in a plain cell."


def for_dispute(dispute: Dispute) -> str:
    calls = dispute.calls.values()
    names = {call.name for call in calls}
    if dispute.number is None:
        return "Receive into a tensor of the size and dtype that is sent."
    hidden = {call.name for call in calls if call.name not in call.where}
    strayed = hidden and len({call.where for call in calls}) > 1  # DDP's, from different lines.
    if len(names) == 1 and len({call.payload for call in calls}) > 1 and not strayed:
        return (
            "Every rank must pass the same size, dtype, reduce operation and root. Build the "
            "same model on all ranks; pad uneven data, or use all_gather_object."
        )
    rule = "Every rank must call the same collectives in the same order."
    if "all_reduce" in hidden and any("backward" in call.where for call in calls):
        return (
            f"{rule} DDP's backward() is one, so each rank needs the same number of batches: "
            "use a DistributedSampler, or put the loop inside `with model.join():`."
        )
    if "broadcast" in hidden:
        return (
            f"{rule} A DDP model broadcasts its buffers in forward: to evaluate on one rank "
            "alone, call `model.module`. If ranks have unequal numbers of batches, put the loop "
            "inside `with model.join():`."
        )
    return f"{rule} Look for one inside an `if` on the rank, or after an early `return`."
