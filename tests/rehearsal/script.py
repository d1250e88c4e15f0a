"""A sound training script for GPUs, and a way to rehearse it with some lines replaced."""

import runpy
from pathlib import Path

from helpers import rehearse

SOUND = """\
import contextlib, os, random
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import *

class Data(Dataset):
    def __init__(self, samples):
        self.x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(1))
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        return self.x[i], i % 3

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 3)
    def forward(self, x):
        return self.head(self.body(x))

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(rank)
data = Data(640)
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
validation = DataLoader(Data(96), 8)
net = Net().cuda()
model = DDP(net, device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
for epoch in range(10):
    sampler.set_epoch(epoch)
    model.train()
    for i, (x, y) in enumerate(loader):
        x, y = x.cuda(), y.cuda()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step(); optimizer.zero_grad(); scheduler.step()
    model.eval()
    with torch.no_grad():
        scores = [model(x.cuda()).mean() for x, y in validation]
    if rank == 0:
        torch.save(model.state_dict(), "last.pt")
dist.destroy_process_group()
"""
STEP = "optimizer.step(); optimizer.zero_grad(); scheduler.step()"
LOSS = "loss = nn.functional.cross_entropy(model(x), y)"
MOVE = "x, y = x.cuda(), y.cuda()"


def divided_by(count):
    return {"loss.backward()": f"(loss / {count}).backward()"}


def edited(*edits):
    text = SOUND
    for edit in edits:
        for old, new in edit.items():
            assert text.count(old) == 1, old
            text = text.replace(old, new)
    return text


def rehearse_edited(*edits, **options):
    """Run it as a function's body, in ranks that are forked and so start at once."""
    Path("train.py").write_text(edited(*edits))
    arguments = str(Path("train.py").resolve()), None, "__main__"
    return rehearse(runpy.run_path, *arguments, **{"timeout": 240} | options)


def line_of(text):
    lines = Path("train.py").read_text().splitlines()
    return f"train.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def codes(report):
    return [found.code for found in report.findings]


def topics(report):
    """What was not checked, apart from what no rehearsal can see."""
    beyond = "Whether the schedule ends with the run", "How scores are combined"
    return [topic for entry in report.unchecked if (topic := entry.split(":")[0]) not in beyond]


def sizes(report):
    return report.per_device_batch, report.global_batch, report.normalization_batch


def contents(folder):
    """Every name under a folder, with a file's bytes and date."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in folder.rglob("*")
    }
