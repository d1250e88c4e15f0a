"""Time a rehearsal against the same steps under plain torchrun: `python benchmarks/rehearse.py`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from report import Report, seconds

# It ends by itself after the six steps of a rehearsal, so both commands do the same work.
SCRIPT = """
import os, sys, torch, torchvision, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo")
if sys.argv[1] == "ResNet-18":
    model, side = torchvision.models.resnet18(num_classes=10), 64
else:  # Many small operations, where watching each of them costs the most.
    model, side = torchvision.models.VisionTransformer(32, 8, 12, 2, 32, 64, dropout=0.1), 32
model = torch.nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.AdamW(model.parameters())
to_tensor = torchvision.transforms.ToTensor()
images = torchvision.datasets.FakeData(96, (3, side, side), transform=to_tensor)
sampler = DistributedSampler(images)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(images, 16, sampler=sampler):
        torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
"""
TRAINER = """
import tempfile, torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

texts = torch.randint(99, (1024, 32), generator=torch.Generator().manual_seed(0))
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
sizes["vocab_size"] = 99
arguments = TrainingArguments(
    tempfile.mkdtemp(), per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=6,
    save_strategy="no", report_to=[], use_cpu=not torch.cuda.is_available(),
)
rows = [{"input_ids": text, "labels": text} for text in texts]
Trainer(LlamaForCausalLM(LlamaConfig(**sizes)), arguments, train_dataset=rows).train()
"""
TORCHRUN = ["torch.distributed.run", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run_module(*arguments: str, start_method: str = "") -> float:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    environment["BATCHLAB_START_METHOD"] = start_method
    command = [sys.executable, "-m", *arguments]
    return seconds(
        lambda: subprocess.run(command, env=environment, check=True, capture_output=True)
    )


def main() -> int:
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        # The text, its argument, the devices, and the target where ranks are forked.
        cases = [(TRAINER, "Trainer", 8, 0.5)]
        cases += [(SCRIPT, model, 2, 1.5) for model in ("ResNet-18", "a small ViT")]
        for text, name, devices, target in cases:
            Path(script := os.path.join(folder, "train.py")).write_text(text)
            plain = run_module(*TORCHRUN, f"--nproc-per-node={devices}", script, name)
            command = "helpers.cli", "rehearse", f"--devices={devices}", script, name
            rehearsed = run_module(*command)
            print(f"{name}: {plain:.1f} s under torchrun, {rehearsed:.1f} s rehearsed")
            report.target(f"{name} on {devices}, rehearsal / torchrun", rehearsed / plain, target)
            if text == TRAINER:
                spawned = run_module(*command, start_method="spawn")
                report.target("The same with no fork", spawned / plain, at_most=1.9)
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
