"""What DistributedDataParallel adds to each rank."""

import torch

from helpers.memory.strategies.base import Strategy

_BUCKET_BYTES = 25 * 2**20


class DistributedDataParallel(Strategy):
    """DDP keeps a flat copy of the gradients, in buckets that close once they pass 25 MiB."""

    def attach(self) -> None:
        sizes = [0]
        for parameter in reversed(list(self.model.parameters())):
            if not parameter.requires_grad:
                continue
            if sizes[-1] >= _BUCKET_BYTES:
                sizes.append(0)
            sizes[-1] += parameter.nbytes
        self.buckets = [torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes]
        self.tracker.count(self.buckets, "DDP buckets")

    def make_gradients_views(self) -> None:
        """Follow `gradient_as_bucket_view`: each gradient is copied into a bucket, and freed."""

        def replace(parameter: torch.Tensor) -> None:
            first = self.buckets[0][: parameter.itemsize].view(parameter.dtype)
            parameter.grad = first[0].expand(parameter.shape)

        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(replace)
