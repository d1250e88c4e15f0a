"""Short epochs for Lightning, and one device where a comparison needs that.

Lightning validates and saves at the batch whose number is the epoch's length. An epoch that the
loader ends early never gets there. Its own `limit_train_batches` would also change
`estimated_stepping_batches`, and with that the learning rate. So the length is lowered only as an
epoch starts, when the schedule has been made.
"""

import math
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from helpers.rehearsal.watchers.state import Training
from helpers.usercode.patching import Stock


def adapt_lightning(training: Training) -> None:
    def init(stock: Stock, *args: object, **kwargs: object) -> None:
        if training.plan.is_for_one_device and "devices" in kwargs:
            kwargs["devices"] = 1  # A number that is written in the script would refuse one GPU.
        stock(*args, **kwargs)

    def start_epoch(loop: Any) -> None:
        trainer, plan = loop.trainer, training.plan
        batches = math.ceil(plan.steps / 2) * trainer.accumulate_grad_batches
        if plan.cut_training and batches < loop.max_batches < math.inf:
            if trainer.val_check_batch == loop.max_batches:
                trainer.val_check_batch = batches
            loop.max_batches = batches
            training.observe("epoch cut")

    def patch(module: ModuleType) -> None:
        training.patches.wrap(module.Trainer, "__init__", init)
        training.patches.after(module.loops._FitLoop, "on_advance_start", start_epoch)

    for name in ("lightning.pytorch", "pytorch_lightning"):
        register_post_import_hook(patch, name)
