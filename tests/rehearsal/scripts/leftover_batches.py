"""Batches left over at an epoch's end stay in the gradient, and join the next step."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BUG = sys.argv[1] == "bug"
cuda = torch.cuda.is_available()
dist.init_process_group("nccl" if cuda else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
if cuda:
    torch.cuda.set_device(device)
torch.manual_seed(0)
x = torch.randn(248, 8)  # 31 batches on each of 2 ranks
data = TensorDataset(x, (x[:, 0] > 0).long())
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).to(device))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
ACCUMULATE, pending, sizes = 4, 0, []
for epoch in range(3):
    sampler.set_epoch(epoch)
    for i, (xb, yb) in enumerate(loader):
        if not BUG and i >= len(loader) // ACCUMULATE * ACCUMULATE:
            break
        last = (i + 1) % ACCUMULATE == 0
        with contextlib.nullcontext() if last else model.no_sync():
            (
                nn.functional.cross_entropy(model(xb.to(device)), yb.to(device)) / ACCUMULATE
            ).backward()
        pending += 1
        if last:
            opt.step()
            opt.zero_grad()
            sizes.append(pending)
            pending = 0
if rank == 0:
    print("batches in each step", sizes)
dist.destroy_process_group()
