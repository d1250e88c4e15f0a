"""YOLOv5's pattern: a shape probe of one sample before training. Every training batch has 16."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
r = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(r)
torch.manual_seed(0)
m = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))
m(torch.zeros(1, 3, 8, 8))  # the probe
m = nn.parallel.DistributedDataParallel(m.cuda(), device_ids=[r])
opt = torch.optim.SGD(m.parameters(), 0.1)
ds = TensorDataset(torch.randn(640, 3, 8, 8), torch.randint(2, (640,)))
s = DistributedSampler(ds)
for e in range(3):
    s.set_epoch(e)
    for x, y in DataLoader(ds, 16, sampler=s):
        opt.zero_grad()
        nn.functional.cross_entropy(m(x.cuda()), y.cuda()).backward()
        opt.step()
