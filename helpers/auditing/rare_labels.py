"""Making sure that the few samples of an audit can show a loss that weights classes differently.

Such a loss gives the right gradient whenever every device has the same mix of classes. With a rare
class, that is likely: no device has it at all.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from helpers.auditing.loading import Item
from helpers.usercode.patching import Patches, Stock
from helpers.usercode.samples import labels_of

_RARE = 0.05


def with_a_rare_sample(shares: list[list[Item]], surveyed: list[Item]) -> list[list[Item]]:
    """Give the first share one more of the rarest label, if all have it equally often."""
    counts = Counter(label for _, sample in surveyed for label in labels_of(sample))
    # A field in which no value repeats is an id, and no class.
    classes = {field for (field, _), count in counts.items() if count > 1}
    rare = [label for label in counts if label[0] in classes]
    rarest = min(rare, key=counts.__getitem__, default=None)
    if rarest is None or counts[rarest] >= _RARE * len(surveyed):
        return shares
    has_it = [[rarest in labels_of(sample) for _, sample in share] for share in shares]
    if len(set(map(sum, has_it))) > 1 or all(has_it[0]):
        return shares
    first = list(shares[0])
    first[has_it[0].index(False)] = next(item for item in surveyed if rarest in labels_of(item[1]))
    return [first, *shares[1:]]


@contextmanager
def class_weights_seen() -> Iterator[list[float]]:
    """List the mean class weight of the targets, for each weighted mean that the block computes."""
    seen: list[float] = []

    def note(stock: Stock, input: Tensor, target: Tensor, *args: Any, **kw: Any) -> Tensor:
        result, weight = stock(input, target, *args, **kw), args[0] if args else kw.get("weight")
        if weight is None or not weight.min() < weight.max():
            return result
        if kw.get("reduction", "mean") == "mean" and not target.is_floating_point():
            seen.append(float(weight[target[target != kw.get("ignore_index", -100)]].mean()))
        return result

    with Patches() as patches:
        for name in "cross_entropy", "nll_loss":
            patches.wrap(F, name, note)
        yield seen
