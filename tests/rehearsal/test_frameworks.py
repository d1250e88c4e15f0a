"""Scripts for Lightning, accelerate and the transformers Trainer: right sizes, and no harm.

Each has a per-device batch of 8 and accumulates 2 batches on 2 GPUs, and saves over an earlier run.
"""

import textwrap
from pathlib import Path

import pytest

from helpers import rehearse
from tests.rehearsal.script import contents, sizes, topics

pytestmark = pytest.mark.slow

START = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(640, 4), torch.randint(3, (640,)))
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
"""
LIGHTNING = """
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net
        def training_step(self, batch, index):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        def validation_step(self, batch, index):
            self.log("loss", self.training_step(batch, index), sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = L.pytorch.callbacks.ModelCheckpoint(
        "out", monitor="loss", save_last=True, enable_version_counter=False
    )
    trainer = L.Trainer(
        accelerator="gpu", devices=2, strategy="ddp", precision="16-mixed", sync_batchnorm=True,
        accumulate_grad_batches=2, max_epochs=50, callbacks=[saver],
    )
    trainer.fit(Classifier(), DataLoader(data, 8, shuffle=True), DataLoader(data, 8))
"""
ACCELERATE = """
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="fp16")
    optimizer = torch.optim.AdamW(net.parameters())
    model, optimizer, loader, validation = accelerator.prepare(
        net, optimizer, DataLoader(data, 8, shuffle=True), DataLoader(data, 8)
    )
    for epoch in range(50):
        model.train()
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        for x, y in validation:
            with torch.no_grad():
                accelerator.gather_for_metrics(model(x))
        accelerator.save_state("out")
"""
TRAINER = """
    from transformers import Trainer, TrainingArguments

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net
        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.net(x), labels)}

    rows = [{"x": x, "labels": y} for x, y in data]
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=8, gradient_accumulation_steps=2, fp16=True,
        num_train_epochs=50, eval_strategy="epoch", save_strategy="epoch", save_total_limit=1,
        warmup_steps=100,
    )
    Trainer(Classifier(), arguments, train_dataset=rows, eval_dataset=rows).train()
"""
EARLIER_RUN = ["last.ckpt", "model.safetensors", "optimizer.bin"]
EARLIER_RUN += [f"checkpoint-{step}/model.safetensors" for step in (1, 3, 500)]


@pytest.mark.parametrize(
    ("library", "script", "normalization_batch"),
    [("lightning", LIGHTNING, 16), ("accelerate", ACCELERATE, 8), ("transformers", TRAINER, 8)],
    ids=["lightning", "accelerate", "transformers"],
)
def test_a_framework(library, script, normalization_batch, tmp_path):
    pytest.importorskip(library)
    Path("train.py").write_text(START + textwrap.dedent(script))
    for name in EARLIER_RUN:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text("trained for a week")
    before = contents(tmp_path)
    report = rehearse("train.py")
    serious = [found for found in report.findings if found.severity != "note"]
    assert serious == [], f"{report}\n{report.traceback}"
    assert sizes(report) == (8, 32, normalization_batch)
    assert (report.accumulate, report.steps_per_epoch, report.steps) == (2, 20, 6)
    assert topics(report) == []  # So it has validated, and saved.
    assert report.gradient_gap < 1e-4 and report.one_device.global_batch == 16
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("library", "script", "edit", "checkpoint"),
    [
        ("lightning", LIGHTNING, ("8))", "8), ckpt_path=[None, *sys.argv[1:]][-1])"), ".ckpt`."),
        ("transformers", TRAINER, (".train()", ".train(*sys.argv[1:])"), "checkpoint-"),
    ],
    ids=["lightning", "transformers"],
)
def test_a_framework_resumes_by_an_argument(library, script, edit, checkpoint):
    pytest.importorskip(library)
    before, _, after = textwrap.dedent(script).rpartition(edit[0])
    text = f"import sys{START}{before}{edit[1]}{after}"
    Path("train.py").write_text(text.replace("shuffle=True", "shuffle=True, num_workers=1"))
    report = rehearse("train.py", resume_with="{}")
    assert {found.severity for found in report.findings} <= {"note"}, report
    assert checkpoint in report.remarks[-1] and topics(report) == []


def test_accelerate_loads_on_rank_0_and_its_clipping_hides_no_wrong_scale():
    pytest.importorskip("accelerate")
    text = START + textwrap.dedent(ACCELERATE)
    config = "dataloader_config=__import__('accelerate').DataLoaderConfiguration(False, True), "
    clip = "if accelerator.sync_gradients: accelerator.clip_grad_norm_(net.parameters(), 1e-3)"
    text = text.replace("Accelerator(", f"Accelerator({config}")
    text = text.replace("optimizer.step()", f"{clip}\n            optimizer.step()")
    loss = "cross_entropy(model(x + torch.rand_like(x)), y) * accelerator.num_processes"
    Path("train.py").write_text(text.replace("cross_entropy(model(x), y)", loss))
    report = rehearse("train.py", steps=2)
    assert "is 2 times the gradient" in report.findings[0].problem, report
