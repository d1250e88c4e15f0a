"""Progress is saved per rank and multiplied by the present world size, so it jumps on more GPUs."""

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
x = torch.randn(128, 8)
data = TensorDataset(x, (x[:, 0] > 0).long())
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).to(device))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
EPOCHS = 4

start, counter = 0, 0
if os.path.exists("ck.pt"):
    ck = torch.load("ck.pt", map_location="cpu")
    model.module.load_state_dict(ck["model"])
    opt.load_state_dict(ck["opt"])
    start, counter = ck["epoch"] + 1, ck["counter"]
for epoch in range(start, EPOCHS):
    sampler.set_epoch(epoch)
    for xb, yb in loader:
        seen = counter * world if BUG else counter
        opt.param_groups[0]["lr"] = 0.1 * max(0.0, 1 - seen / (EPOCHS * len(data)))
        opt.zero_grad()
        nn.functional.cross_entropy(model(xb.to(device)), yb.to(device)).backward()
        opt.step()
        counter += len(xb) if BUG else len(xb) * world
    if rank == 0:
        torch.save(
            {
                "model": model.module.state_dict(),
                "opt": opt.state_dict(),
                "epoch": epoch,
                "counter": counter,
            },
            "ck.pt",
        )
    dist.barrier()
dist.destroy_process_group()
