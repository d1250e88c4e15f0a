"""Stock ZeRO and FSDP on real ranks: the oracle for the sharded predictions."""

from contextlib import nullcontext
from functools import partial
from itertools import accumulate as running_sums

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from helpers import memory
from helpers.memory.strategies.units import unit_names

# On CUDA, Adam updates all parameters at once by default. On the CPU it has to be told to.
ADAM = partial(torch.optim.Adam, foreach=True)
# With no optimizer state, the peak is in the backward pass, where FSDP's buffers decide it.
SGD = torch.optim.SGD


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (q @ k.mT).softmax(-1) @ v
        return x + self.down(self.up(x).relu())


class Decoder(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant  # None for no checkpointing.
        self.embedding, self.head = nn.Embedding(1001, 128), nn.Linear(128, 1001, bias=False)
        self.blocks = nn.ModuleList(Block(128) for _ in range(4))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x[:, -1])


def perceptron():
    layers = [layer for _ in range(5) for layer in (nn.Linear(301, 301), nn.ReLU())]
    return nn.Sequential(*layers), (torch.randn(32, 301), torch.randint(301, (32,)))


def convnet():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
        )

    blocks = block(3, 64), block(64, 128), block(128, 128), block(128, 190)
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(190, 10))
    return model, (torch.randn(4, 3, 8, 8), torch.randint(10, (4,)))


def decoder(reentrant=None):
    return Decoder(reentrant), (torch.randint(1001, (4, 32)), torch.randint(1001, (4,)))


ARCHITECTURES = {
    "perceptron": perceptron,
    "convnet": convnet,
    "decoder": decoder,
    "checkpointed decoder": partial(decoder, False),
    "reentrant decoder": partial(decoder, True),
}


def shard(model, units=None, mesh_shape=None, **options):
    names = ("replicate", "shard") if mesh_shape else None
    shape = mesh_shape or (torch.distributed.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for name in [*unit_names(model, units), ""]:
        fully_shard(model.get_submodule(name), mesh=mesh, **options)
    return model


def train_one_step(model, optimizer, batch, accumulate=1):
    for index in range(accumulate):
        quiet = isinstance(model, DistributedDataParallel) and index < accumulate - 1
        with model.no_sync() if quiet else nullcontext():
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    optimizer.zero_grad()


def steady_peak(usage):
    """The lowest peak of the last two steps.

    gloo's thread may hold a collective's buffer for a moment after the call has returned. That
    adds to some steps' peaks by chance, and never takes away.
    """
    events = usage.events
    totals = list(zip(running_sums(event.nbytes for event in events), events, strict=True))
    last = max(event.step for event in events if event.phase == "backward")
    return min(max(total for total, e in totals if e.step == step) for step in (last - 1, last))


def measure(name, strategy, optimizer_class, accumulate, options=None):
    """Return this rank's peak in a steady step. DDP rebuilds its buckets in step 2."""
    model, batch = ARCHITECTURES[name]()
    if strategy == "fsdp":
        optimizer = local = optimizer_class(shard(model, **options or {}).parameters())
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class, lr=1e-3)
        local = optimizer.optim
    with memory.track(model, local, batch) as usage:
        model = model if strategy == "fsdp" else DistributedDataParallel(model)
        for _ in range(3 if strategy == "fsdp" else 4):
            train_one_step(model, optimizer, batch, accumulate)
    return steady_peak(usage)


def measure_twice(name):
    """Return a steady FSDP step's peak from `memory.track`, and from PyTorch's own tracker."""
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    model, batch = ARCHITECTURES[name]()
    optimizer = ADAM(shard(model).parameters())
    train_one_step(model, optimizer, batch)
    ours, theirs = [], []
    for _ in range(2):
        with memory.track(model, optimizer, batch) as usage:
            train_one_step(model, optimizer, batch)
        with FSDPMemTracker(model, optimizer) as oracle:
            oracle.track_inputs(batch)
            train_one_step(model, optimizer, batch)
        ours.append(usage.peak)
        theirs.append(oracle.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
    return min(ours), min(theirs)
