"""Every block of Python in the lessons' text and in the docs does what the text says.

The blocks run on real ranks and pretend CUDA. They use names from the reader's own script, which
`readers_script` supplies. The oracle is one device, in float64.
"""

import gzip
import math
import os
import re
import socket
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import helpers
from helpers import CollectiveError, launch
from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from tests.lessons.recipes import BLOCKS, recipe, taken_by_tests
from tests.material import ROOT

pytestmark = pytest.mark.slow
EXACT = {"rtol": 0, "atol": 1e-12}  # The rounding of float64, over a few steps.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def readers_script():
    torch.manual_seed(0)
    inputs, targets = torch.randn(16, 3).double(), torch.randn(16, 1).double()
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    dataset = TensorDataset(inputs, targets)
    return {
        **{"math": math, "os": os, "nullcontext": nullcontext, "torch": torch, "dist": dist},
        **{"nn": nn, "F": F, "DDP": DDP, "fully_shard": fully_shard},
        **{"DataLoader": DataLoader, "DistributedSampler": DistributedSampler},
        **{"model": model, "criterion": nn.MSELoss(), "inputs": inputs, "targets": targets},
        **{"dataset": dataset, "loader": DataLoader(dataset, batch_size=4)},
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
    }


def run(*blocks, **names):
    """Run the blocks as one script, on pretend GPUs. Return its variables."""
    variables = readers_script() | names
    with cpu_as_cuda(devices=4):
        exec("\n".join(blocks), variables)
    return variables


def one_devices_gradients():
    script = readers_script()
    loss = script["criterion"](script["model"](script["inputs"]), script["targets"])
    return torch.autograd.grad(loss, list(script["model"].parameters()))


def tokens(texts=24):
    """Texts of 0 to 5 tokens, so that micro-batches and ranks have different counts."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(texts, 5, 3, generator=generator).double()
    targets = torch.randint(4, (texts, 5), generator=generator)
    targets[torch.arange(5) >= torch.randint(6, (texts, 1), generator=generator)] = -100
    return TensorDataset(inputs, targets)


class Tagger(nn.Module):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.norm = nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 4)]), norm(5)
        self.double()

    def forward(self, x):
        return self.blocks[1](self.norm(self.blocks[0](x).mT).mT.tanh())


def on_one_device(model, optimizer, epochs, lr_at=None, max_norm=math.inf):
    """Train with a global batch of 16, so an epoch of 24 texts ends with a smaller step."""
    sampler, steps = DistributedSampler(tokens(), 1, 0), 0
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(tokens(), 16, sampler=sampler):
            if lr_at:
                optimizer.param_groups[0]["lr"] = lr_at(steps)
            optimizer.zero_grad()
            F.cross_entropy(model(inputs).mT, targets).backward()
            if max_norm < math.inf:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            steps += 1
    return model.state_dict()


def each_step(step):
    """Lines that run `step` on each list of `accumulate` micro-batches of an epoch."""
    start = "every = list(loader)\nfor first in range(0, len(every), accumulate):\n"
    lines = ["batches = every[first : first + accumulate]", *step.splitlines()]
    return start + "".join(f"    {line}\n" for line in lines)


def test_00_makes_and_ends_a_process_group(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    from_torchrun = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": port}
    for name, value in (from_torchrun | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    assert run(recipe("00", "init_process_group", "size = dist.get_world_size()"))["size"] == 1
    assert not dist.is_initialized()


def test_01_gets_one_devices_gradient_and_saves_a_plain_model():
    model = run(recipe("01", "DataParallel", "loss.backward()"))["model"]
    assert model.device_ids == [0, 1, 2, 3]
    assert_close([p.grad for p in model.parameters()], one_devices_gradients(), **EXACT)
    assert_close(torch.load("model.pt"), readers_script()["model"].state_dict())


def test_02_and_the_cheat_sheet_share_out_each_epoch_in_a_new_order():
    dots = "read.append([batch.tolist() for batch in loader])"
    for block in recipe("02", "set_epoch", dots), recipe("cheatsheet", "set_epoch", dots):
        names = {"dataset": range(16), "global_batch": 8, "epochs": 2, "read": []}
        first, second = zip(*launch(lambda b=block, n=names: run(b, **n)["read"]), strict=True)
        assert first != second
        for epoch in first, second:
            assert [[len(batch) for batch in batches] for batches in epoch] == [[4, 4], [4, 4]]
            assert sorted(torch.tensor(epoch).flatten().tolist()) == list(range(16))


def ddp_script(step, norm, ranks, accumulate, epochs):
    """One script of 06's conversion, 02's loader, 04's schedule and a step. Return its weights."""
    set_up = "\n    ".join(["if epoch == 0:", *recipe("04", "LinearLR").splitlines()])
    loop = recipe("02", "set_epoch", f"{set_up}\n" + each_step(f"{step}warm_up.step()"))
    first = recipe("06", "convert_sync").splitlines()[0], recipe("08", "in loader").splitlines()[0]
    names = {"dataset": tokens(), "epochs": epochs, "accumulate": accumulate}
    names |= {"global_batch": 16 // accumulate, "per_device_batch": 16 // accumulate // ranks}
    names |= {"base_global_batch": 4, "base_lr": 0.5, "model": Tagger(norm)}
    return launch(lambda: run(*first, loop, **names)["model"].module.state_dict(), world_size=ranks)


def warmed_up(model, epochs, max_norm=math.inf):
    """Four times the batch: from 0.5 to 2 in five epochs, which have two steps each."""
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    return on_one_device(model, optimizer, epochs, lambda s: min(2, 0.5 + 0.15 * s), max_norm)


@pytest.mark.parametrize(
    "norm, ranks, accumulate", [(nn.Identity, 2, 4), (nn.Identity, 4, 2), (nn.BatchNorm1d, 2, 1)]
)
def test_02_03_04_and_06_together_train_as_one_device(norm, ranks, accumulate):
    got = ddp_script(recipe("03", "no_sync"), norm, ranks, accumulate, epochs=6)
    assert_close(got, [warmed_up(Tagger(norm), 6)] * ranks, rtol=0, atol=1e-9)  # 12 large steps.


def test_08_with_accumulation_trains_as_one_device_that_clips():
    step = recipe("08", "no_sync").replace("1.0)", "0.05)")  # So that it really clips.
    expected = warmed_up(Tagger(), 2, max_norm=0.05)
    assert_close(ddp_script(step, nn.Identity, 2, 4, epochs=2), [expected] * 2, **EXACT)


def test_04_needs_no_warm_up_for_a_smaller_batch():
    def learning_rate():
        names = {"per_device_batch": 2, "accumulate": 2, "base_global_batch": 32, "base_lr": 0.1}
        return run(recipe("04", "LinearLR"), **names)["optimizer"].param_groups[0]["lr"]

    assert launch(learning_rate) == [0.025] * 2


def test_06_normalizes_over_both_ranks():
    def rank():
        then = "output = model(inputs.chunk(2)[dist.get_rank()].cuda()).detach()"
        return run(recipe("06", "convert_sync"), then, model=nn.BatchNorm1d(3).double())["output"]

    assert_close(torch.cat(launch(rank)), nn.BatchNorm1d(3).double()(readers_script()["inputs"]))


def test_07_measures_a_later_step(capsys):
    """Pretend CUDA has no memory to measure, so only the calls are checked, and not the figure."""
    steps = []
    run(recipe("07", "reset_peak"), batch="the batch", step=lambda *given: steps.append(given[2]))
    assert steps == ["the batch"] * 2 and capsys.readouterr().out.endswith(" MiB\n")


def test_08_equals_a_loop_that_clips_and_skips_a_step_that_overflows():
    plain, script = readers_script(), readers_script()
    for inputs, targets in list(plain["loader"])[1:]:
        plain["optimizer"].zero_grad()
        plain["criterion"](plain["model"](inputs), targets).backward()
        nn.utils.clip_grad_norm_(plain["model"].parameters(), 1.0)
        plain["optimizer"].step()
    script["targets"][0] = math.inf
    script = run(recipe("08", "in loader"), **script)
    assert script["scaler"].get_scale() == 65536 / 2
    assert_close(script["model"].state_dict(), plain["model"].state_dict(), **EXACT)


def fsdp_script(*blocks, ranks, then, **names):
    names |= {"Transformer": Tagger, "dataset": tokens()}
    return launch(lambda: run(*blocks, **names)[then], world_size=ranks)


def test_12_trains_as_one_device_saves_it_and_loads_it_on_other_ranks():
    loader = "loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))"
    train = (
        loader,
        each_step(recipe("gpus.md", "zero_grad")),
        recipe("gpus.md", "get_model_state_dict"),
    )
    fsdp_script(recipe("12", "AdamW"), *train, ranks=2, accumulate=4, then="accumulate")
    expected = on_one_device(model := Tagger(), torch.optim.AdamW(model.parameters()), 1)
    assert_close(torch.load("model.pt"), expected, **EXACT)

    # Seven texts on three ranks: the shares have 3, 2 and 2, and so different numbers of batches.
    inputs, targets = (test_set := tokens(7)).tensors
    right = (model(inputs).argmax(-1) == targets).sum() / (targets != -100).sum()
    blocks = recipe("gpus.md", "to_empty"), recipe("gpus.md", "model.eval()")
    names = {"test_set": test_set, "per_device_batch": 2}
    assert fsdp_script(*blocks, ranks=3, then="accuracy", **names) == [right.item()] * 3
    assert 0 < right < 1


def test_12_is_right_that_uneven_shares_hang_under_fsdp():
    uneven = "for x in dataset.tensors[0][:3][dist.get_rank() :: 2]: model(x[None].cuda())"
    with pytest.raises(CollectiveError):
        fsdp_script(recipe("12", "AdamW"), uneven, "dist.barrier()", ranks=2, then="inputs")


def test_13_writes_a_trace_of_three_steps_for_each_rank(tmp_path):
    def rank():
        script = readers_script()
        script["loader"] = DataLoader(script["dataset"], batch_size=1)
        exec(recipe("13", "profiler", "criterion(model(inputs), targets).backward()"), script)

    launch(rank)
    for rank in (0, 1):
        text = gzip.decompress((tmp_path / f"traces/rank{rank}.json.gz").read_bytes()).decode()
        assert set(re.findall(r"ProfilerStep#(\d+)", text)) == {"7", "8", "9"}
    exec(recipe("trace.md", "read_trace"), docs := {})
    assert [rank.steps for rank in docs["report"].ranks] == [3, 3]


@pytest.mark.parametrize("fits", [16, 5, 1])
def test_15_tries_smaller_micro_batches_and_takes_the_same_step(fits):
    def criterion(output, targets):
        if len(output) > fits:
            raise torch.OutOfMemoryError
        return F.mse_loss(output, targets)

    with pytest.raises(torch.OutOfMemoryError) if fits == 1 else nullcontext():
        model = run(recipe("15", "OutOfMemoryError"), criterion=criterion)["model"]
        assert_close([p.grad for p in model.parameters()], one_devices_gradients(), **EXACT)


def test_gpus_md_returns_every_ranks_result():
    exec(recipe("gpus.md", "launch("), docs := {"train": dist.get_rank})
    assert docs["results"] == [0, 1]


def test_audit_md_takes_a_loss_for_each_librarys_model():
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9}
    small |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (64, 5))]
    reports, for_text = [], {"loader": DataLoader(texts, 2), "torch": torch}
    for_text["audit"] = lambda *args, **options: reports.append(helpers.audit(*args, **options))
    bert_line, detector_line = recipe("audit.md", "faster_rcnn").splitlines()
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**small))
    exec(bert_line, for_text | {"bert": bert})

    class Detector(nn.Linear):  # As torchvision's detectors do, it returns a dict of losses.
        def forward(self, images, boxes):
            return {"boxes": F.mse_loss(super().forward(images), boxes)}

    detector = {"faster_rcnn": Detector(3, 1).double(), "loader": readers_script()["loader"]}
    exec(detector_line, for_text | detector)
    llama = {"LlamaForCausalLM": transformers.LlamaForCausalLM}
    llama |= {"config": transformers.LlamaConfig(**small), "loss": lambda m, b: m(**b).loss}
    exec(recipe("audit.md", "LlamaForCausalLM"), for_text | llama)
    assert [report.per_device_batch for report in reports] == [2, 4, 2]


OTHERS = [block for block in BLOCKS if not block.why_not_run and block not in taken_by_tests()]


@pytest.mark.parametrize("page", sorted({block.page for block in OTHERS}), ids=lambda p: p.name)
def test_every_other_block_runs_as_it_stands(page, tmp_path):
    """A page's blocks run in order. A lesson's run in two ranks, and the docs' in this process."""
    blocks = [block.code for block in OTHERS if block.page == page]

    def in_a_rank():
        script = readers_script()
        names = {"model": DDP(script["model"]), "optimizer": script["optimizer"]}
        names |= {"sampler": DistributedSampler(script["dataset"])}
        run(*blocks, **names, first_epoch=0, epochs=1, seed=0)

    if page.suffix == ".ipynb":
        launch(in_a_rank)
        return
    script = (ROOT / "labs" / "train_ddp.py").read_text("utf-8")
    (tmp_path / "train.py").write_text(
        script.replace('--per-device-batch",', '--per-device-batch", "--batch-size",'), "utf-8"
    )
    names = {name: getattr(helpers, name) for name in helpers.__all__} | readers_script()
    names |= {"model": nn.Linear(3, 2), "make_model": lambda: nn.Linear(3, 2)}
    names |= {"batch": (torch.ones(4, 3), torch.ones(4).long()), "loader": [torch.ones(4, 3)] * 3}
    names["chunk_sizes"] = lambda batch, n: [len(c) for c in torch.arange(batch).chunk(n)]
    exec("\n".join(blocks), names | {"__name__": "__main__"})


def test_few_blocks_are_marked_as_not_run():
    assert len([block for block in BLOCKS if block.why_not_run]) <= len(BLOCKS) / 8
