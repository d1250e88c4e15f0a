"""What each way of using several GPUs adds to a training step on the fullest one."""

from helpers.memory.strategies.fsdp import FullyShard
from helpers.memory.strategies.replicated import DDP, DataParallel, Strategy, Zero1

STRATEGIES: dict[str | None, type[Strategy]] = {
    None: Strategy,
    "dp": DataParallel,
    "ddp": DDP,
    "zero1": Zero1,
    "fsdp": FullyShard,
}

__all__ = ["STRATEGIES", "Strategy"]
