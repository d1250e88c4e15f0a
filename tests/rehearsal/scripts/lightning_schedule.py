"""Lightning: the schedule's length is that of the loader before it is shared out."""

import os
import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BUG = sys.argv[1] == "bug"
L.seed_everything(0)
x = torch.randn(160, 8)


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))

    def train_dataloader(self):
        return DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=8, shuffle=True)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        total = (
            len(self.train_dataloader()) * self.trainer.max_epochs
            if BUG
            else self.trainer.estimated_stepping_batches
        )
        opt = torch.optim.AdamW(self.parameters(), lr=1e-2)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=total)
        return [opt], [{"scheduler": decay, "interval": "step"}]


trainer = L.Trainer(
    max_epochs=3,
    devices=torch.cuda.device_count() or int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Net())
if trainer.is_global_zero:
    print("final lr", trainer.optimizers[0].param_groups[0]["lr"])
