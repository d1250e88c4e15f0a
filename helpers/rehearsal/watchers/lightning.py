"""Short epochs for Lightning, by its own argument.

Lightning validates and saves at the batch whose number is the loader's length. An epoch that the
loader ends early never gets there.
"""

import math
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from helpers.rehearsal.events import Plan
from helpers.usercode.patching import Patches


def shorten_lightning_epochs(plan: Plan, patches: Patches) -> None:
    def init(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        counts_batches = ("limit_train_batches", "val_check_interval", "overfit_batches")
        accumulate = kwargs.get("accumulate_grad_batches") or 1
        if isinstance(accumulate, int) and not any(kwargs.get(name) for name in counts_batches):
            kwargs["limit_train_batches"] = math.ceil(plan.steps / 2) * accumulate
        stock(trainer, *args, **kwargs)

    def patch(module: ModuleType) -> None:
        patches.wrap(module.Trainer, "__init__", init)

    if plan.cut_training:
        for name in ("lightning.pytorch", "pytorch_lightning"):
            register_post_import_hook(patch, name)
