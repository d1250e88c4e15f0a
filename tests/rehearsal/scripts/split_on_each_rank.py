"""accelerate: each rank's own seed draws the split, so validation samples are trained on."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

BUG = sys.argv[1] == "bug"
acc = Accelerator(cpu=not torch.cuda.is_available())
x = torch.randn(320, 8, generator=torch.Generator().manual_seed(1))
set_seed(0, device_specific=True)
split = {} if BUG else {"generator": torch.Generator().manual_seed(7)}
train, val = random_split(TensorDataset(x, (x[:, 0] > 0).long()), [256, 64], **split)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
model, opt, train_loader, val_loader = acc.prepare(
    model,
    torch.optim.AdamW(model.parameters(), lr=1e-2),
    DataLoader(train, batch_size=8, shuffle=True),
    DataLoader(val, batch_size=8),
)
for _ in range(2):
    model.train()
    for xb, yb in train_loader:
        acc.backward(nn.functional.cross_entropy(model(xb), yb))
        opt.step()
        opt.zero_grad()
    model.eval()
    losses = []
    with torch.no_grad():
        for xb, yb in val_loader:
            losses.append(
                acc.gather_for_metrics(nn.functional.cross_entropy(model(xb), yb, reduction="none"))
            )
    acc.print("val_loss", torch.cat(losses).mean().item())
acc.end_training()
