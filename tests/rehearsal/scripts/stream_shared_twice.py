"""accelerate: a stream that already takes its rank's share is shared out again by prepare()."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

BUG = sys.argv[1] == "bug"
acc = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0)
x = torch.randn(256, 8)


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(self.epoch))
        for i in order[acc.process_index :: acc.num_processes]:
            yield x[i], (x[i, 0] > 0).long(), i


stream = Stream()
loader = DataLoader(stream, batch_size=8)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
model, opt = acc.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
if BUG:
    loader = acc.prepare(loader)
for epoch in range(2):
    stream.epoch, ids = epoch, []
    for xb, yb, index in loader:
        acc.backward(nn.functional.cross_entropy(model(xb.to(acc.device)), yb.to(acc.device)))
        opt.step()
        opt.zero_grad()
        ids.append(index.to(acc.device))
    acc.print("epoch", epoch, "trained on", len(acc.gather(torch.cat(ids)).unique()), "of", len(x))
acc.end_training()
