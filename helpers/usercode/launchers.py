"""What `torchrun`, `torch.distributed.launch`, `srun` and a terminal would give a script."""

import argparse
import os
from collections.abc import Callable, MutableMapping
from types import FrameType

from helpers.usercode import ownership
from helpers.usercode.patching import Patches, Stock, caller_of_patch

TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
_SRUN_RANKS = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS")


def torchrun_variables(rank: int, devices: int) -> dict[str, str]:
    values = zip(TORCHRUN_VARIABLES, (rank, rank, devices, devices, 0), strict=True)
    return {name: str(value) for name, value in values} | {"TORCHELASTIC_RUN_ID": "none"}


def answer_as_srun(devices: int, on_asking: Callable[[], None], patches: Patches) -> None:
    """Set Slurm's variables once the script needs one. Set earlier, they would sway libraries."""
    variables = _srun_variables(
        int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), devices
    )

    def look_up(stock: Stock, environment: MutableMapping[str, str], name: str) -> str:
        if name in variables and _cannot_do_without(name, caller_of_patch()):
            on_asking()
            environment.update(variables)
            variables.clear()
        return stock(environment, name)

    patches.wrap(type(os.environ), "__getitem__", look_up)


def _cannot_do_without(name: str, frame: FrameType) -> bool:
    """Return whether the user's code, at `frame`, would fail without this variable."""
    # `os.environ[name]` needs it. With `in`, or with a default, the script has another way.
    while frame.f_back and frame.f_code.co_name in ("get", "getenv"):
        if frame.f_locals.get("default") is not None or name not in _SRUN_RANKS:
            return False
        frame = frame.f_back
    return ownership.is_users(frame.f_code.co_filename)


def _srun_variables(task: int, tasks: int, devices: int) -> dict[str, str]:
    values = {
        "PROCID LOCALID": task,
        "NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE": tasks,
        "GPUS_ON_NODE GPUS_PER_NODE": devices,
        "NNODES JOB_NUM_NODES CPUS_PER_TASK": 1,
        "NODEID JOB_ID JOBID": 0,  # No real job has this id.
        "NODELIST JOB_NODELIST STEP_NODELIST": "localhost",
    }
    return {
        f"SLURM_{name}": str(value) for names, value in values.items() for name in names.split()
    }


def pass_local_rank(on_passing: Callable[[], None], patches: Patches) -> None:
    """Fill in a script's own `--local_rank` argument, as `torch.distributed.launch` does."""

    def add_argument(stock: Stock, parser: object, *names: str, **options: object) -> object:
        action = stock(parser, *names, **options)
        is_users = ownership.is_users(caller_of_patch().f_code.co_filename)
        is_local_rank = "--local_rank" in names or "--local-rank" in names
        if is_users and is_local_rank and "LOCAL_RANK" in os.environ:
            if str(action.default) != os.environ["LOCAL_RANK"]:
                on_passing()
            # argparse converts a default that is a string, as it would the argument.
            action.default, action.required = os.environ["LOCAL_RANK"], False
        return action

    patches.wrap(argparse._ActionsContainer, "add_argument", add_argument)


def pretend_terminal(patches: Patches) -> None:
    """Give a progress bar the terminal's width, although the script's output goes to a file."""
    patches.wrap(os, "get_terminal_size", lambda *_: os.terminal_size((80, 24)))
