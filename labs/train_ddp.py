"""A DistributedDataParallel training script to take away. It needs only PyTorch.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 labs/train_ddp.py --checkpoint run.pt

Replace `make_data` and `make_model` with your own. `--task text` trains a language model.
Run the same command again to resume, also in the middle of an epoch (see `--save-every`). On
another number of ranks, change `--accumulate` to keep the global batch. No step changes.
The learning rate always comes from the command line, also when you resume. For the recipe of
lesson 04, add: --epochs 5 --lr 0.01 --base-batch 16 --warm-up 2 --cut-at 4
"""

import argparse
import contextlib
import math
import os
import random
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

# DDP imports this later. Its default arguments would then keep the process group alive, and a
# thread of gloo's that still runs can abort Python as it exits.
import torch.distributed.nn.functional
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

AMP_DTYPES = {"off": None, "fp16": torch.float16, "bf16": torch.bfloat16}
PADDING = -100  # The target that cross_entropy ignores.
VOCABULARY, LONGEST_TEXT = 20, 12

Sample = tuple[Tensor, Tensor]  # Inputs and targets, of one sample or of a batch.


def make_data() -> tuple[Dataset[Any], Dataset[Any]]:
    """Return the training and validation sets. Here: noisy copies of ten patterns."""
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randn(10, 1, 8, 8, generator=generator)
    labels = torch.randint(10, (1251,), generator=generator)
    images = patterns[labels] + 2 * torch.randn(1251, 1, 8, 8, generator=generator)
    return TensorDataset(images[:1000], labels[:1000]), TensorDataset(images[1000:], labels[1000:])


def make_model() -> nn.Module:
    """The classes must come last in its scores. For segmentation, use `movedim(1, -1)`."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10)
    )


def make_texts() -> tuple[Dataset[Any], Dataset[Any]]:
    """Texts of different lengths, which count upwards. Each target is the next token."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(VOCABULARY, (1251, 1), generator=generator)
    lengths = torch.randint(1, LONGEST_TEXT + 1, (1251, 1), generator=generator)
    tokens = (starts + torch.arange(LONGEST_TEXT + 1)) % VOCABULARY
    inputs = tokens[:, :-1]
    targets = tokens[:, 1:].masked_fill(torch.arange(LONGEST_TEXT) >= lengths, PADDING)
    return TensorDataset(inputs[:1000], targets[:1000]), TensorDataset(
        inputs[1000:], targets[1000:]
    )


class LanguageModel(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(LONGEST_TEXT, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.1, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(LONGEST_TEXT, x.device, x.dtype)
        return self.head(self.layer(x, mask, is_causal=True))


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=["images", "text"], default="images")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--per-device-batch", type=positive, default=16)
    parser.add_argument("--accumulate", type=positive, default=1, help="batches in each step")
    parser.add_argument("--lr", type=not_negative, default=0.02, help="the learning rate")
    parser.add_argument(
        "--base-batch", type=positive, help="scale --lr, which was tuned for this global batch"
    )
    parser.add_argument("--warm-up", type=not_negative, default=0, help="its length, in epochs")
    parser.add_argument(
        "--cut-at",
        type=not_negative,
        nargs="+",
        default=[],
        metavar="EPOCHS",
        help="divide the learning rate by 10 after each of these numbers of epochs",
    )
    parser.add_argument("--amp", choices=AMP_DTYPES, default="off")
    parser.add_argument("--sync-batchnorm", action="store_true", help="needs GPUs")
    parser.add_argument("--workers", type=int, default=0, help="DataLoader workers for each rank")
    parser.add_argument("--checkpoint", type=Path, help="saved each epoch; resumed if it exists")
    parser.add_argument("--save-every", type=positive, metavar="STEPS", help="also within an epoch")
    parser.add_argument("--cpu", action="store_true", help="use gloo even if there are GPUs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun --master-addr 127.0.0.1 --nproc-per-node 2")
    gpus = 0 if options.cpu or not dist.is_nccl_available() else torch.cuda.device_count()
    if 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        parser.error(f"there are more ranks than the {gpus} GPU(s): start fewer, or pass --cpu")
    if options.sync_batchnorm and not gpus:
        parser.error("--sync-batchnorm needs GPUs: PyTorch has no CPU kernels for it")
    if options.save_every and not options.checkpoint:
        parser.error("--save-every needs --checkpoint")
    if options.checkpoint and not options.checkpoint.parent.is_dir() and os.environ["RANK"] == "0":
        parser.error(f"the checkpoint's folder, {options.checkpoint.parent}, does not exist")
    options.device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def not_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return float(text)


def global_batch(options: argparse.Namespace) -> int:
    return options.per_device_batch * dist.get_world_size() * options.accumulate


def learning_rate(epochs_done: float, options: argparse.Namespace) -> float:
    """Lesson 04: the linear scaling rule, a warm-up, and cuts to a tenth.

    The schedule counts epochs, not steps, so it stays right on another number of ranks. It keeps
    no state, so a checkpoint cannot bring an old learning rate back.
    """
    peak = options.lr
    if options.base_batch:
        peak *= global_batch(options) / options.base_batch
    value = peak
    if epochs_done < options.warm_up:
        start = options.lr if options.lr < peak else peak / 10  # Unscaled, if it was scaled up.
        value = start + (peak - start) * epochs_done / options.warm_up
    return value / 10 ** sum(epochs_done >= cut for cut in options.cut_at)


def seed_for(*place: int) -> int:
    """Noise is seeded from its place in the run, so a checkpoint needs no random state."""
    return random.Random(str(place)).getrandbits(32)


class Seeded(Dataset[Sample]):
    """Gives a sample's random augmentations the same seed in any rank and any loader worker."""

    def __init__(self, data: Dataset[Sample], seed: int) -> None:
        self.data, self.seed, self.epoch = data, seed, 0

    def __len__(self) -> int:
        return len(cast(Sized, self.data))

    def __getitem__(self, index: int) -> Sample:
        random.seed(
            seed := seed_for(self.seed, self.epoch, index)
        )  # If you use NumPy, seed it too.
        torch.default_generator.manual_seed(seed)
        return self.data[index]


def steps_of(
    data: Seeded, epoch: int, samples_done: int, options: argparse.Namespace
) -> Iterator[list[tuple[int, Sample]]]:
    """Yield this rank's micro-batches for each step that is left, each with a seed for dropout.

    This replaces DistributedSampler, which cannot start in the middle of an epoch. All ranks
    shuffle alike, and take the micro-batches in turn. So a micro-batch has the same samples and the
    same seed on any number of ranks.
    """
    data.epoch, shuffler = epoch, torch.Generator().manual_seed(options.seed + epoch)
    order, size = torch.randperm(len(data), generator=shuffler).tolist(), options.per_device_batch
    steps = math.ceil((len(order) - samples_done) / global_batch(options))
    starts = range(samples_done, samples_done + steps * global_batch(options), size)
    starts = starts[dist.get_rank() :: dist.get_world_size()]
    # The last step is filled up with repeats, so that BatchNorm never gets a batch of one sample.
    indices = [order[(start + offset) % len(order)] for start in starts for offset in range(size)]
    on_gpu = options.device.type == "cuda"  # From pinned memory, a copy to the GPU need not wait.
    loader = DataLoader(data, size, sampler=indices, num_workers=options.workers, pin_memory=on_gpu)
    step = []
    for number, (inputs, targets) in enumerate(loader):
        targets[max(0, len(order) - starts[number]) :] = PADDING  # The repeats do not count.
        step.append((seed_for(options.seed, epoch, starts[number], size), (inputs, targets)))
        if len(step) == options.accumulate:
            yield step
            step = []


def train_step(
    model: DistributedDataParallel,
    step: list[tuple[int, Sample]],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    options: argparse.Namespace,
) -> None:
    device, dtype = options.device, AMP_DTYPES[options.amp]
    # Lesson 03: one count for the whole step, over its micro-batches and over the ranks. Every
    # sample or token then counts the same, however they are spread.
    count = torch.stack([(targets != PADDING).sum() for _, (_, targets) in step]).sum().to(device)
    dist.all_reduce(count)
    for index, (seed, batch) in enumerate(step, 1):
        torch.manual_seed(seed)
        inputs, targets = (tensor.to(device, non_blocking=True) for tensor in batch)
        with contextlib.nullcontext() if index == len(step) else model.no_sync():
            with torch.autocast(device.type, dtype, enabled=dtype is not None):  # Lesson 08.
                scores = model(inputs).flatten(0, -2)  # One row for each sample, or for each token.
                loss = nn.functional.cross_entropy(scores, targets.flatten(), reduction="sum")
            scaler.scale(loss * dist.get_world_size() / count.clamp(min=1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@torch.no_grad()
def evaluate(model: nn.Module, data: Dataset[Any], options: argparse.Namespace) -> tuple[int, int]:
    """Count the right answers and the targets, each sample once (lesson 02).

    Pass the bare module: shares differ in length, and the DDP wrapper would communicate.
    """
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # Every rank then evaluates the model that is saved (lesson 05).
    model.eval()
    share = Subset(data, range(dist.get_rank(), len(cast(Sized, data)), dist.get_world_size()))
    counts = torch.zeros(2, dtype=torch.long, device=options.device)
    for inputs, targets in DataLoader(share, options.per_device_batch, num_workers=options.workers):
        guesses = model(inputs.to(options.device)).argmax(-1)
        counts[0] += (guesses == targets.to(options.device)).sum()
        counts[1] += (targets.to(options.device) != PADDING).sum()
    dist.all_reduce(counts)
    return int(counts[0]), int(counts[1])


def resume(parts: dict[str, Any], options: argparse.Namespace) -> tuple[int, int]:
    """Load rank 0's checkpoint, if any, on every rank.

    Return the epochs that it has done, and the samples that it has done of the next one.
    """
    box: list[Any] = [None]
    if dist.get_rank() == 0 and options.checkpoint and options.checkpoint.exists():
        box = [torch.load(options.checkpoint, map_location="cpu")]
    dist.broadcast_object_list(box)  # So the nodes need no shared disk.
    if (saved := box[0]) is None:
        return 0, 0
    if saved.get("samples") and saved["seed"] != options.seed:
        raise SystemExit(
            f"the unfinished epoch was shuffled with --seed {saved['seed']}: keep that"
        )
    for name, part in parts.items():
        if saved[name]:  # A scaler that was off has saved nothing.
            part.load_state_dict(saved[name])
    before = saved.get("global_batch", global_batch(options))
    if dist.get_rank() == 0 and before != global_batch(options):
        print(f"the global batch was {before}. To keep it, change --accumulate.")
    return saved["epochs"], saved.get("samples", 0)


def write_checkpoint(
    parts: dict[str, Any], epochs: int, samples: int, options: argparse.Namespace
) -> None:
    if dist.get_rank() != 0 or not (path := options.checkpoint):
        return
    state = {name: part.state_dict() for name, part in parts.items()}
    state |= {"epochs": epochs, "samples": samples}
    state |= {"seed": options.seed, "global_batch": global_batch(options)}
    unfinished = path.with_name(path.name + ".part")  # A crash then spares the last checkpoint.
    torch.save(state, unfinished)
    unfinished.replace(path)


def train(options: argparse.Namespace) -> None:
    def report(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    torch.manual_seed(options.seed)  # The same on every rank, so that a random split is too.
    train_data, validation_data = make_texts() if options.task == "text" else make_data()
    module = (LanguageModel() if options.task == "text" else make_model()).to(options.device)
    if options.sync_batchnorm:
        module = nn.SyncBatchNorm.convert_sync_batchnorm(module)  # Lesson 06.
    optimizer = torch.optim.SGD(module.parameters(), options.lr, momentum=0.9)
    scaler = torch.amp.GradScaler(options.device.type, enabled=options.amp == "fp16")
    parts = {"model": module, "optimizer": optimizer, "scaler": scaler}
    epochs_done, samples = resume(parts, options)
    model, data = DistributedDataParallel(module), Seeded(train_data, options.seed)

    done = f"{epochs_done} epochs{f' and {samples} samples' if samples else ''} done"
    report(f"{dist.get_world_size()} ranks, global batch {global_batch(options)}, {done}")
    for epoch in range(epochs_done, options.epochs):
        start = learning_rate(epoch, options)
        report(f"learning rate {start:g} at the start of epoch {epoch + 1}")
        model.train()
        for steps, step in enumerate(steps_of(data, epoch, samples, options), 1):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(epoch + samples / len(data), options)
            train_step(model, step, optimizer, scaler, options)
            samples = min(samples + global_batch(options), len(data))
            if options.save_every and steps % options.save_every == 0:
                write_checkpoint(parts, epoch, samples, options)
        right, total = evaluate(module, validation_data, options)
        report(f"epoch {epoch + 1}: {right} of {total} right")
        write_checkpoint(parts, epoch + 1, samples := 0, options)


def main() -> None:
    options = parse_options()
    on_gpu = options.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(options.device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options)
    dist.barrier()
    # Not in a `finally`. If this rank fails while the others wait in a collective, this call can
    # block under nccl and hide the error. A failed rank must exit: torchrun then stops the others.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
