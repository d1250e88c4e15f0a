"""Finding the means and sums that a loss is made of, and the weight of each in the gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from helpers.comparing.noise import calling_frame
from helpers.rehearsal.replay import LossTerm
from helpers.rehearsal.watchers.state import users_line
from helpers.usercode.tensors import is_plain


def is_loss(name: str) -> bool:
    """Return whether a function of PyTorch's with this name computes a loss."""
    return name.endswith(("_loss", "cross_entropy", "_with_logits", "kl_div"))


def follow_term(
    name: str, args: Any, kwargs: Any, result: object, on_backward: Callable[[LossTerm], None]
) -> None:
    """Pass on the result of a loss, `mean` or `sum`, if a gradient ever flows through it."""
    if not (torch.is_tensor(result) and result.grad_fn and result.numel() == 1):
        return
    if not (args and is_plain(args[0]) and args[0].numel() > 1):
        return
    is_mean, frame = name != "sum" and kwargs.get("reduction") != "sum", calling_frame()
    site, count = (frame.f_code.co_name, frame.f_lineno), _count_items(name, args, kwargs)
    term = LossTerm(site, users_line(), is_mean, count, result.item())

    def note(gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is not None and count:
            term.coefficient = gradients[0].item()
            on_backward(term)

    # On the node: the script may go on to change the tensor in place, as by `loss /= 4`.
    result.grad_fn.register_prehook(note)


def _count_items(name: str, args: Any, kwargs: Any) -> float:
    """Count what a loss divides by when it takes its mean."""
    targets = args[1] if args[1:] else kwargs.get("target")
    if name not in ("cross_entropy", "nll_loss") or not torch.is_tensor(targets):
        return args[0].numel()
    if targets.is_floating_point():
        return targets.numel() / args[0].size(1 if args[0].dim() > 1 else 0)
    counted, weights = targets[targets != kwargs.get("ignore_index", -100)], kwargs.get("weight")
    return len(counted) if weights is None else weights[counted].sum().item()
