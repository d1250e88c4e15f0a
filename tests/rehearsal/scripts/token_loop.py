"""A token model under DDP, with accumulation, dropout and noise. The argument plants a fault."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

FAULT, ACCUMULATE = sys.argv[1], 2
local = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local)
dist.init_process_group("nccl")
world = dist.get_world_size()
g = torch.Generator().manual_seed(0)
texts = [
    torch.randint(50, (int(n),), generator=g) for n in torch.randint(3, 30, (256,), generator=g)
]
torch.manual_seed(dist.get_rank())
model = DDP(
    nn.Sequential(nn.Embedding(51, 16), nn.Dropout(0.1), nn.Linear(16, 50)).cuda(),
    device_ids=[local],
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
sampler = DistributedSampler(texts)
loader = DataLoader(
    texts, 4, sampler=sampler, collate_fn=lambda s: nn.utils.rnn.pad_sequence(s, True, 50)
)
for epoch in range(3):
    sampler.set_epoch(epoch)
    batches = iter(loader)
    for _ in range(len(loader) // ACCUMULATE):
        micro = [next(batches).cuda() for _ in range(ACCUMULATE)]
        count = sum((x[:, 1:] != 50).sum() for x in micro)
        if FAULT != "local-count":
            dist.all_reduce(count)
            count = count / world
        for index, x in enumerate(micro):
            with model.no_sync() if index < ACCUMULATE - 1 else contextlib.nullcontext():
                logits, targets = model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten()
                loss = F.cross_entropy(logits, targets, ignore_index=50, reduction="sum") / count
                if FAULT == "mean-of-means":
                    loss = F.cross_entropy(logits, targets, ignore_index=50) / ACCUMULATE
                if FAULT == "divided-twice":
                    loss = loss / world
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
