"""State that a step updates without a gradient: a codebook, MoCo's queue, DINO's center.

The gradient of one step does not show a mistake here, but the next steps depend on it.
"""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from helpers.comparing.gaps import compress
from helpers.findings.codes import Finding, finding, name_some


def _state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield what is saved with the model and is not trained, apart from BatchNorm's statistics.

    That leaves out buffers that are only a cache, such as a table of positions for this batch.
    """
    for name, value in model.state_dict(keep_vars=True).items():
        is_statistic = name.endswith(("running_mean", "running_var"))
        is_trained = isinstance(value, nn.Parameter) and value.requires_grad
        is_real = isinstance(value, Tensor) and value.is_floating_point()
        if is_real and not is_trained and not is_statistic:
            yield name, value


def describe_state(model: nn.Module) -> dict[str, float]:
    """Reduce each such tensor to one number, which changes if any of its values does."""
    return {name: compress([tensor.to_dense()]).sum().item() for name, tensor in _state(model)}


def state_from_one_device(states: list[dict[str, float]], strategy: str | None) -> list[Finding]:
    """Report state that each device updates from its own samples alone.

    `states` describes each device's model after a step on its own samples.
    """
    first, *others = states
    names = [
        name
        for name, value in first.items()
        if math.isfinite(value)
        and any(not math.isclose(value, other.get(name, value), rel_tol=1e-9) for other in others)
    ]
    if not names:
        return []
    problem = f"A step updates {name_some(names)} from the device's own samples"
    layer = names[0].rpartition(".")[0]
    if strategy == "dp":
        problem += ", and DataParallel keeps at most device 0's update."
        fix = "Return what the update needs from the model, and make it after the gather."
        return [finding("cross-sample", problem, fix, layer=layer)]
    problem += ", so the ranks differ afterwards."
    if strategy != "fsdp":
        problem += " DDP then overwrites buffers with rank 0's, and the other updates are lost."
    fix = "Use all_reduce or all_gather on what the update is computed from."
    return [finding("ranks-diverge", problem, fix, layer=layer)]
