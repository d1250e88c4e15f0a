"""An ordinary training loop and evaluation. Neither knows anything about ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from helpers.course.images import fashion_mnist


@contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread in this block."""
    # The course's steps are so short that, on a busy machine, more threads make them slower.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def train(
    model: nn.Module,
    batches: Sequence[tuple[Tensor, Tensor]],
    lr: float | Callable[[int], float] = 0.02,
) -> list[float]:
    """Take one SGD step, with momentum 0.9, on each batch; return the losses.

    A number for `lr` decays to zero along a cosine. A function gives each step's learning rate.
    """
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    like, losses = next(model.parameters()), []
    model.train()
    for step, (images, labels) in enumerate(batches):
        decay = (1 + math.cos(math.pi * step / len(batches))) / 2
        optimizer.param_groups[0]["lr"] = lr(step) if callable(lr) else lr * decay
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(like)), labels.to(like.device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@_one_thread()
@torch.no_grad()
def accuracy(model: nn.Module, batch: int = 500) -> float:
    """Return the fraction of the 2,000 test images that `model` gets right, in `eval()` mode."""
    images, labels = fashion_mnist("test").tensors
    like, modes = next(model.parameters()), {module: module.training for module in model.modules()}
    model.eval()
    try:
        guesses = [model(part.to(like)).argmax(1).cpu() for part in images.split(batch)]
    finally:
        for module, mode in modes.items():
            module.training = mode
    return (torch.cat(guesses) == labels).double().mean().item()
