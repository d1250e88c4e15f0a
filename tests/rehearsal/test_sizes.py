"""The three batch sizes, and no false warning, for sound loops of many shapes."""

from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import rehearse
from tests.rehearsal.script import (
    LOSS,
    MOVE,
    STEP,
    codes,
    divided_by,
    rehearse_edited,
    sizes,
    topics,
)

pytestmark = pytest.mark.slow

TRAIN_DDP = Path(__file__).parents[2] / "labs" / "train_ddp.py"
WRAP, LOOP = "model = DDP(net, device_ids=[rank])", "for i, (x, y) in enumerate(loader):"
SAVE = '    if rank == 0:\n        torch.save(model.state_dict(), "last.pt")'
BACKWARD = f"{LOSS}\n        loss.backward()"
SHARD = "from torch.distributed.fsdp import *; fully_shard(net.body); model = fully_shard(net)"
SAVE_SHARDS = (
    "    import torch.distributed.checkpoint as dcp\n"
    "    dcp.save(model.state_dict(), checkpoint_id='last')\n"
    "    dcp.load(model.state_dict(), checkpoint_id='last')"
)
ZERO = (
    "__import__('torch.distributed.optim').distributed.optim.ZeroRedundancyOptimizer("
    "model.parameters(), torch.optim.Adam, lr=0.1)"
)
PREFETCH = """def prefetch(loader, stream=torch.cuda.Stream()):
    ready = None
    for batch in loader:
        with torch.cuda.stream(stream):
            coming = [part.cuda(non_blocking=True) for part in batch]
        if ready:
            yield ready
        torch.cuda.current_stream().wait_stream(stream)
        coming[0].record_stream(torch.cuda.current_stream())
        ready = coming
    yield ready
data = Data(640)"""

# Name -> (edits, (per-device, global, normalization), accumulation, steps per epoch)
LOOPS = {
    "FSDP2": ({WRAP: SHARD, SAVE: SAVE_SHARDS}, (8, 16, 8), 1, 40),
    "FSDP2, accumulating": (
        {WRAP: SHARD, SAVE: "", STEP: f"if i % 2: {STEP}"} | divided_by(2),
        (8, 32, 8),
        2,
        20,
    ),
    "FSDP1": (
        {
            WRAP: "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
            "model = FSDP(net, device_id=torch.cuda.current_device())",
            SAVE: "",
        },
        (8, 16, 8),
        1,
        40,
    ),
    "ZeRO": ({"torch.optim.SGD(model.parameters(), 0.1)": ZERO}, (8, 16, 8), 1, 40),
    "micro-batches cut from one batch": (
        {
            "DataLoader(data, 8,": "DataLoader(data, 32,",
            BACKWARD: f"for x, y in zip(x.chunk(4), y.chunk(4)): {LOSS}; (loss / 4).backward()",
        },
        (8, 64, 8),
        4,
        10,
    ),
    "two backward passes for a batch": (
        {BACKWARD: f"for _ in range(2): {LOSS}; loss.backward()"},
        (8, 16, 8),
        1,
        40,
    ),
    "a step at the first batch too": (
        {STEP: f"if i % 4 == 0: {STEP}"} | divided_by(4),
        (8, 64, 8),
        4,
        10,
    ),
    "no optimizer": (
        {
            "optimizer = torch.optim.SGD(model.parameters(), 0.1)": "",
            "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)": "",
            STEP: "if i % 2: [p.data.sub_(p.grad) for p in net.parameters()]; net.zero_grad()",
        },
        (8, 32, 8),
        2,
        20,
    ),
    "a prefetcher on a second stream": (
        {"data = Data(640)": PREFETCH, "enumerate(loader)": "enumerate(prefetch(loader))"},
        (8, 16, 8),
        1,
        40,
    ),
    "options that PyTorch allows only on GPUs": (
        {
            "SGD(model.parameters(), 0.1)": "Adam(model.parameters(), capturable=True)",
            WRAP: f"{WRAP}; assert dist.get_backend() == 'nccl'\n"
            "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks\n"
            "model.register_comm_hook(None, default_hooks.bf16_compress_hook)",
        },
        (8, 16, 8),
        1,
        40,
    ),
    "a progress bar that asks for the terminal's width": (
        {MOVE: "assert os.popen('stty size').read().split()[1] == str(os.get_terminal_size()[0])"},
        (8, 16, 8),
        1,
        40,
    ),
    "a device mesh that selects the GPU": (
        {"set_device(rank)": "set_device(0); dist.init_device_mesh('cuda', (world,))"},
        (8, 16, 8),
        1,
        40,
    ),
    "a look at the data first": (
        {"net = Net()": "next(iter(loader)); mean = sum(x.mean() for x, _ in loader); net = Net()"},
        (8, 16, 8),
        1,
        40,
    ),
    "a loop that counts on the loader's length": (
        {
            LOOP: "batches = iter(loader)\n    for i in range(len(loader)):",
            MOVE: "x, y = next(batches)",
        },
        (8, 16, 8),
        1,
        40,
    ),
    "a loop that zips the loader strictly": (
        {"enumerate(loader)": "zip(range(len(loader)), loader, strict=True)"},
        (8, 16, 8),
        1,
        40,
    ),
    "a validation that counts its samples": (
        {SAVE: "    assert len(scores) == len(validation)"},
        (8, 16, 8),
        1,
        40,
    ),
    "no DataLoader": (
        {LOOP: "for i in range(1000):", MOVE: "x, y = data[torch.randint(640, (12,))]"},
        (12, 24, 12),
        1,
        None,
    ),
    "a subset for each rank, and persistent workers": (
        {
            "DataLoader(data, 8, sampler=sampler)": "DataLoader(Subset(data, range(rank, 640, 2)), "
            "8, shuffle=True, num_workers=2, persistent_workers=True, pin_memory=True)"
        },
        (8, 16, 8),
        1,
        40,
    ),
    "spawned workers, as on macOS, with no guard for __main__": (
        {
            "sampler=sampler": "sampler=sampler, num_workers=1, persistent_workers=True, "
            "multiprocessing_context='spawn', collate_fn=lambda rows: default_collate(rows)"
        },
        (8, 16, 8),
        1,
        40,
    ),
    "gradients averaged by hand, with the sequence first": (
        {
            WRAP: "torch.manual_seed(0); model = nn.GRU(4, 3).cuda(); torch.manual_seed(rank)",
            LOOP: "for i in range(1000):",
            BACKWARD: "model(torch.randn(35, 20, 4))[0].square().mean().backward()",
            MOVE: "",
            STEP: f"[dist.all_reduce(p.grad.div_(world)) for p in model.parameters()]; {STEP}",
        },
        (20, 40, None),
        1,
        None,
    ),
}


@pytest.mark.parametrize(("edits", "batches", "accumulate", "steps"), LOOPS.values(), ids=LOOPS)
def test_a_sound_loop(edits, batches, accumulate, steps):
    report = rehearse_edited(edits)
    assert set(codes(report)) <= {"redundant-sync"}, f"{report}\n{report.traceback}"
    assert (sizes(report), report.accumulate, report.steps_per_epoch) == (
        batches,
        accumulate,
        steps,
    )
    assert report.steps == 6


def test_the_normalization_batch_is_the_least_that_a_layer_saw():
    twice = (
        "self.head(self.body(x[:4]).mean(0) + self.body(x[: 5 + 2 * rank]).mean(0)).repeat(8, 1)"
    )
    report = rehearse_edited({"BatchNorm1d": "SyncBatchNorm", "self.head(self.body(x))": twice})
    assert report.normalization_batch == 8, report


def test_a_wrapper_whose_forward_is_called_directly():
    report = rehearse_edited({"entropy(model(x)": "entropy(model.forward(x)"})
    assert (report.strategy, sizes(report), codes(report)) == ("ddp", (8, 16, 8), [])


SPLITS = {
    "tensor parallel": "from torch.distributed.tensor import Replicate, parallel as tp\n"
    "plan = {'head': tp.RowwiseParallel(input_layouts=Replicate())}\n"
    "model = tp.parallelize_module(net, dist.init_device_mesh('cuda', (world,)), plan)",
    "DDP over some ranks": "model = DDP(net, process_group=dist.new_subgroups(1)[0])",
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_a_model_that_is_split_between_ranks_is_not_judged(split):
    report = rehearse_edited({WRAP: split, "sampler=sampler": "", SAVE: ""})
    assert (sizes(report), codes(report)) == ((None, None, None), []), report
    assert not report.complete and "split between ranks" in report.unchecked[0]


def train_as_a_pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, layer = torch.distributed.get_rank(), nn.Linear(4, 4).cuda()
    stage = PipelineStage(layer, rank, 2, torch.device("cuda", rank))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for batch in torch.randn(8, 4, 4):
        optimizer.zero_grad()
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)
        optimizer.step()


def test_a_pipeline_is_not_judged():
    report = rehearse(train_as_a_pipeline)
    assert (sizes(report), codes(report)) == ((None, None, None), []), report
    assert not report.complete and "split between ranks" in report.unchecked[0]


def train_as_a_pipeline_by_hand():
    dist, layer, passed = torch.distributed, nn.Linear(4, 4).cuda(), torch.empty(4, 4).cuda()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for batch in torch.randn(8, 4, 4):
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            dist.send((hidden := layer(batch)).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        else:
            dist.recv(passed, 0)
            layer(hidden := passed.clone().requires_grad_()).square().mean().backward()
            dist.send(hidden.grad, 0)
        optimizer.step()


def test_a_rank_that_waits_for_a_gradient_when_the_rehearsal_ends_is_no_hang():
    report = rehearse(train_as_a_pipeline_by_hand)
    assert (report.steps, report.findings, report.global_batch) == (6, [], None), report
    assert "split between ranks" in report.unchecked[0]


def test_an_optimizer_that_was_built_before_sharding():
    early = "optimizer = torch.optim.SGD(net.parameters(), 0.1)"
    late = "optimizer = torch.optim.SGD(model.parameters(), 0.1)"
    report = rehearse_edited({late: "", WRAP: f"{early}; {SHARD}", SAVE: ""})
    assert codes(report) == ["weights-stuck"] and "no optimizer owns" in report.findings[0].message


def test_train_ddp_with_fp16_sync_batchnorm_and_accumulation(tmp_path):
    flags = "--amp", "fp16", "--sync-batchnorm", "--accumulate", 3, "--checkpoint", "run.pt"
    report = rehearse(TRAIN_DDP, "--per-device-batch", 4, *flags)
    assert (report.findings, topics(report)) == ([], [])
    assert report.remarks[-1] == "It was also resumed from its own `run.pt`."
    assert report.gradient_gap < 1e-4
    assert (sizes(report), report.accumulate, report.steps_per_epoch) == ((4, 24, 8), 3, 42)
    assert list(tmp_path.iterdir()) == []


def train_with_dataparallel(batch, views=1):
    model = nn.DataParallel(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(9 * batch, 4), batch):
        model(x.cuda().repeat(views, 1)).cos().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("batch", "batches", "found"),
    [(48, (12, 48, 12), []), (6, (2, 6, 2), ["idle-devices", "batchnorm-small-batch"])],
)
def test_dataparallel(batch, batches, found):
    report = rehearse(train_with_dataparallel, batch, devices=4)
    assert (sizes(report), codes(report), report.strategy) == (batches, found, "dp")
    assert report.samples[1][:2] == [batches[0], batches[0] + 1]


def test_dataparallel_with_two_views_of_each_sample():
    report = rehearse(train_with_dataparallel, 16, 2)
    assert report.remarks[0] == "DataParallel splits 32 rows, made from a batch of 16 samples."


def train_on_tokens(padded):
    model = nn.Sequential(nn.Embedding(99, 4), nn.Linear(4, 99)).cuda()
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.arange(1, 41).view(4, 10)
    ids[:2, 10 - padded :] = 0
    targets = ids.masked_fill(ids == 0, -100)
    targets[:, 0] = -100  # A prompt.
    for _ in range(2):
        nn.functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("padded", "tokens", "padding"), [(0, 40, 0), (5, 30, 0.25)])
def test_padding_is_told_from_other_targets_that_are_ignored(padded, tokens, padding):
    report = rehearse(train_on_tokens, padded, devices=1)
    assert (report.tokens_per_step, report.padding) == (tokens, padding)
