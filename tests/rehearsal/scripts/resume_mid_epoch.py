"""accelerate: resuming restores the step count, but reads the epoch from its start."""

import json
import os
import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BUG = sys.argv[1] == "bug"
acc = Accelerator(
    cpu=not torch.cuda.is_available(),
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
)
set_seed(0)
x = torch.randn(128, 8)
loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, opt, loader = acc.prepare(model, opt, loader)

step = 0
if os.path.isdir("ck"):
    acc.load_state("ck")
    with open("ck/where.json") as f:
        step = json.load(f)["step"]
first, skip = divmod(step, len(loader))
for epoch in range(first, 2):
    loader.set_epoch(epoch)
    batches = (
        acc.skip_first_batches(loader, skip) if epoch == first and skip and not BUG else loader
    )
    for xb, yb in batches:
        acc.backward(nn.functional.cross_entropy(model(xb), yb))
        opt.step()
        opt.zero_grad()
        step += 1
        if step % 2 == 0:
            acc.save_state("ck")
            if acc.is_main_process:
                with open("ck/where.json", "w") as f:
                    json.dump({"step": step}, f)
            acc.wait_for_everyone()
acc.end_training()
