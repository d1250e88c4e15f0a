"""`predict_script` and `batchlab fit`. The oracle is `predict`, for the same step."""

import json
import os
import tempfile
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
from pytest import approx, importorskip
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from helpers import launch, memory
from helpers.cli import main
from helpers.memory.scripts import process
from helpers.processes.starting import start_python
from tests.memory import forked_scripts
from tests.memory.sharded_runs import steady_peak, train_one_step

pytestmark = pytest.mark.slow
MiB = 2**20
SMALL = memory.GPU("small", 900 * MiB, context=0)
START = """
import copy, os, torch, torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

def network():
    blocks = [nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(6)]
    return nn.Sequential(nn.Linear(8, 2048), *blocks, nn.Flatten(), nn.Linear(64 * 2048, 4))

data = TensorDataset(torch.randn(640, 64, 8), torch.randint(4, (640,)))
"""
LOOP = """
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(data, 32, num_workers=2, pin_memory=True):
    cross_entropy(model(x.cuda()), y.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
JOIN = "dist.init_process_group('nccl')"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def start_quickly():
    with forked_scripts.starter() as start:
        yield start


@pytest.fixture(autouse=True)
def without_importing_pytorch_again(start_quickly, monkeypatch):
    monkeypatch.setattr(process, "start_python", start_quickly)


def write(*parts):
    Path("train.py").write_text("\n".join(map(textwrap.dedent, (START, *parts))))
    return "train.py"


def by_hand(samples=32, gpu=SMALL, **options):
    names = {}
    with torch.device("meta"):
        exec(START, names)
        batch = torch.empty(samples, 64, 8), torch.empty(samples, dtype=torch.long)
        model = names["network"]()
    options = options if "loop" in options else {"optimizer": torch.optim.AdamW} | options
    return memory.predict(model, batch, gpu=gpu, **options)


def assert_same_peak(script, oracle):
    assert script.peak_allocated == approx(oracle.peak_allocated, rel=0.02), f"{script}\n{oracle}"


@pytest.mark.parametrize("forks", {False, process.FORKS})
def test_a_plain_script_and_its_largest_batch(forks, monkeypatch):
    monkeypatch.setenv("BATCHLAB_START_METHOD", "" if forks else "spawn")
    monkeypatch.setattr(process, "FORKS", forks)
    if forks:  # This one starts a new Python, as users do.
        monkeypatch.setattr(process, "start_python", start_python)
    Path("last.pt").write_text("real")
    save = "    torch.save(model.state_dict(), 'last.pt')"
    found = memory.predict_script(write("model = network().cuda()", LOOP + save), gpu=SMALL)
    assert_same_peak(found, by_hand())
    assert found.fits and not found.remedies and found.optimizer == "AdamW"
    assert by_hand(found.largest_batch).fits and not by_hand(found.largest_batch + 1).fits
    assert Path("last.pt").read_text() == "real" and len(os.listdir()) == 2


BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
ZERO = LOOP.replace(
    "torch.optim.AdamW(model.parameters())", "Z(model.parameters(), torch.optim.AdamW)"
)
SHARD = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    with torch.device("meta"):
        model = network()
    for unit in [*model[1:7], model]:
        fully_shard(unit, {})
    model.to_empty(device="cuda")
"""
HYBRID = (
    "mesh=init_device_mesh('cuda', (2, 2), mesh_dim_names=('a', 'b')), reshard_after_forward=False"
)
STRATEGIES = {
    "dp": (["model = nn.DataParallel(network()).cuda()", LOOP], {"strategy": "dp"}),
    "ddp": ([JOIN, "model = DDP(network().cuda())", LOOP], {"strategy": "ddp"}),
    "zero1": (
        [JOIN, "from torch.distributed.optim import ZeroRedundancyOptimizer as Z"]
        + ["model = DDP(network().cuda())", ZERO.replace("optimizer.zero_grad", "model.zero_grad")],
        {"strategy": "zero1"},
    ),
    "fsdp in bf16": (
        [JOIN, SHARD.format("mp_policy=MixedPrecisionPolicy(torch.bfloat16)"), LOOP],
        {"strategy": "fsdp", "mp_policy": BF16},
    ),
    "hybrid fsdp": (
        [SHARD.format(HYBRID), LOOP],
        {"strategy": "fsdp", "mesh_shape": (2, 2), "reshard_after_forward": False},
    ),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_as_the_script_sets_it_up(name):
    parts, options = STRATEGIES[name]
    found = memory.predict_script(write(*parts), gpu=SMALL, devices=4)
    assert_same_peak(found, by_hand(devices=4, **options))
    assert found.largest_batch > 32 and "on 4 × small" in found.facts["strategy"]


FSDP1 = """
from functools import partial
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, wrap
model = FullyShardedDataParallel(network(), device_id=device, {})
"""


@pytest.mark.parametrize(
    "options",
    [
        "auto_wrap_policy=partial(wrap.size_based_auto_wrap_policy, min_num_params=10**6)",
        "auto_wrap_policy=wrap.ModuleWrapPolicy({nn.Linear}), use_orig_params=True, "
        "sharding_strategy=ShardingStrategy.SHARD_GRAD_OP",
    ],
)
def test_the_older_fsdp_against_the_stock_class_on_real_ranks(options):
    narrower = START.replace("2048", "1024")

    def measure():
        names = {"device": torch.device("cpu")}
        exec(narrower + FSDP1.format(options), names)
        model, batch = names["model"], names["data"][:2]
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        with memory.track(model, optimizer) as usage:
            for _ in range(3):
                train_one_step(model, optimizer, batch)
        return steady_peak(usage)

    script = write(narrower, JOIN, "device = 0", FSDP1.format(options), LOOP.replace("32", "2"))
    found = memory.predict_script(script, gpu=SMALL, devices=2)
    tensors = found.peak_allocated - found.by_kind["workspaces"]
    assert tensors == approx(min(launch(measure, timeout=600)), rel=0.05)  # As for `predict`.


def test_each_remedy_is_what_predict_gives_for_its_settings():
    gpu = memory.GPU("smaller", 640 * MiB, context=0)
    script = write(JOIN, "model = DDP(network().cuda())", LOOP.replace("32", "96"))
    found = memory.predict_script(script, gpu=gpu, devices=4)
    remedies = {remedy.name: remedy for remedy in found.remedies}
    assert not found.fits and set(remedies) == {"AMP", "ZeRO", "FSDP", "accumulation"}
    smaller = remedies["accumulation"]
    assert smaller.fits and smaller.settings["batch_size"] * smaller.settings["accumulate"] == 96
    for remedy in found.remedies:
        options = {"strategy": "ddp", "batch_size": 96} | remedy.settings
        assert_same_peak(remedy, by_hand(options.pop("batch_size"), gpu, devices=4, **options))


def test_only_what_reaches_the_gpu_counts():
    torch.save(nn.Linear(2048, 2048).state_dict(), "block.pt")
    models = """
        model, on_the_cpu = network(), network()
        model[1][0].load_state_dict(torch.load("block.pt"))
        average, unused = copy.deepcopy(model), copy.deepcopy(model).half().to("cuda")
        with torch.device("cuda"):
            teacher = network().requires_grad_(False)
        model.to(torch.device("cuda", 0))
        assert average[0].bias.device.type == "cpu" and teacher[0].bias.is_cuda
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory
    """
    update = """\
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), model.parameters()):
            mean.lerp_(weight.cpu(), 0.1)
"""
    found, plain = memory.predict_script(write(models, LOOP + update), gpu="T4"), by_hand(gpu="T4")
    assert found.by_kind["parameters"] == approx(2.5 * plain.by_kind["parameters"], rel=0.02)
    assert "; 33.3% are trained" in found.facts["weights"]


@pytest.mark.parametrize("load", ["torch.load('w', 'cuda')", "load_file('w', device='cuda')"])
def test_loaded_weights_count_on_the_gpu_and_are_not_held(load):
    safetensors = importorskip("safetensors.torch")
    (torch.save if "torch" in load else safetensors.save_file)({"w": torch.ones(2**26)}, "w")
    script = f"""
        import psutil
        from safetensors.torch import load_file
        before = psutil.Process().memory_info().rss
        checkpoint = {load}
        assert psutil.Process().memory_info().rss - before < 2**27  # Half of the file.
        model = network().cuda()
    """
    found = memory.predict_script(write(script, LOOP), gpu="T4")
    assert found.peak_allocated - by_hand(gpu="T4").peak_allocated == approx(2**28, rel=0.02)


def test_the_longest_sample_decides_and_a_long_validation_is_cut():
    script = """
        model = nn.Sequential(nn.Embedding(9, 4096), nn.Tanh()).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        texts = [torch.ones(900 if n == 333 else 5 + n % 7, dtype=torch.long) for n in range(400)]
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)
        with torch.no_grad():
            for x in DataLoader(range(10**9)):
                model(x.cuda())
        for x in DataLoader(texts, 4, collate_fn=pad):
            model(x.cuda()).sum().backward()
            optimizer.step()
    """
    found = memory.predict_script(write(script), gpu=SMALL)
    assert "4 × 900" in found.facts["batch"] and "largest of the 400" in repr(found)


def test_with_no_fork_a_spare_python_gets_torchruns_variables_and_is_removed(monkeypatch):
    monkeypatch.setenv("BATCHLAB_START_METHOD", "spawn")
    monkeypatch.setattr(process, "FORKS", False)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=Path.cwd()))
    script = write('model = network().to(int(os.environ["LOCAL_RANK"]))', LOOP)
    assert_same_peak(memory.predict_script(script, gpu=SMALL), by_hand())
    assert not list(Path(tempfile.gettempdir()).glob("bl*"))


def test_a_script_with_no_loader_that_accumulates_and_expects_torchrun():
    script = """
        model = network().to(int(os.environ["LOCAL_RANK"]))
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            for _ in range(3):
                x, y = (tensor.to("cuda") for tensor in data[:32])
                cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    progress = []
    found = memory.predict_script(write(script), gpu=SMALL, on_progress=progress.append)
    assert_same_peak(found, by_hand(accumulate=3))
    if process.FORKS:  # Without torchrun's variables, with them, and once for all other sizes.
        assert progress.count("Running train.py up to its first batch") == 3
    assert "global batch 96" in found.facts["batch"]

    def loop(model, batches):
        optimizer = torch.optim.AdamW(model.parameters())
        for number, batch in enumerate(batches, 1):
            x, y = (tensor.to("cuda") for tensor in batch)
            nn.functional.cross_entropy(model(x), y).backward()
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()

    fit = [by_hand(found.largest_batch + more, loop=loop).fits for more in (0, 1)]
    assert fit == [True, False]


FRAMEWORKS = {
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
        model = network()
        parts = model, torch.optim.AdamW(model.parameters()), DataLoader(data, 32)
        model, optimizer, loader = accelerator.prepare(*parts)
        for x, y in (batch for _ in range(9) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
    """,
    "lightning": """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()
            def training_step(self, batch):
                self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
                return loss
            validation_step = training_step
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        trainer = lightning.Trainer(precision="bf16-mixed", accumulate_grad_batches=4, max_epochs=9)
        trainer.fit(Task(), DataLoader(data, 32), DataLoader(data, 32))
    """,
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_under_ddp(name):
    importorskip(name)
    found = memory.predict_script(write(FRAMEWORKS[name]), gpu=SMALL, devices=2)
    assert_same_peak(found, by_hand(strategy="ddp", devices=2, amp=torch.bfloat16, accumulate=4))
    assert "global batch 256" in found.facts["batch"] and found.facts["autocast"] == "bfloat16"


def test_lightnings_fsdp_with_an_optimizer_that_was_made_first():
    importorskip("lightning")
    script = """
        from lightning.fabric import Fabric, strategies
        fabric = Fabric(strategy=strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}))
        fabric.launch()
        with fabric.rank_zero_first():
            model = network()
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        for x, y in fabric.setup_dataloaders(DataLoader(data, 32)):
            fabric.backward(cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    """
    found = memory.predict_script(write(script), gpu=SMALL, devices=4)
    assert_same_peak(found, by_hand(strategy="fsdp", devices=4, units=nn.Linear))


def llama(transformers):
    """A folder with a config and a tokenizer, and no weights: they are never needed."""
    sizes = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, vocab_size=8000, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained("llama")
    tokenizers = importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "b", "pad_token": "c"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained("llama")
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


TRAINER = """
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    rows = [{{"input_ids": row, "labels": row}} for row in torch.ones(999, 512, dtype=torch.long)]
    options = {{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8, {}}}
    model = AutoModelForCausalLM.from_pretrained("llama")
    Trainer(model, TrainingArguments("out", **options), train_dataset=rows).train()
"""


@pytest.mark.parametrize("devices", [1, 4])
def test_the_trainer_with_pretrained_weights(devices):
    model, ids = llama(importorskip("transformers")), torch.ones(4, 512, dtype=torch.long)
    script = write(TRAINER.format("'fsdp': True" if devices > 1 else ""))
    found = memory.predict_script(script, gpu="L4", devices=devices)
    oracle = memory.predict(
        model,
        ids,
        loss=lambda model, ids: model(ids, labels=ids, use_cache=False).loss,
        optimizer=partial(torch.optim.AdamW, fused=True),
        accumulate=8,
        gpu="L4",
        **{"strategy": "fsdp", "devices": devices} if devices > 1 else {},
    )
    assert ("FSDP" in found.facts["strategy"]) == (devices > 1)
    assert f"global batch {32 * devices}" in found.facts["batch"]
    if devices == 1:  # Under FSDP, accelerate chooses types and units of its own.
        assert_same_peak(found, oracle)


def test_trl_with_lora():
    model = llama(importorskip("transformers"))
    importorskip("trl")
    script = """
        import datasets, peft, trl
        texts = datasets.Dataset.from_dict({"text": ["a " * n for n in range(1, 300)]})
        settings = trl.SFTConfig("out", per_device_train_batch_size=2)
        lora = peft.LoraConfig()
        trl.SFTTrainer("llama", settings, train_dataset=texts, peft_config=lora).train()
    """
    found = memory.predict_script(write(script), gpu=SMALL)
    assert found.fits and found.largest_batch > 2 and found.facts["checkpointing"] == "on"
    assert "2 × 300" in found.facts["batch"]
    assert found.by_kind["parameters"] >= sum(p.nbytes for p in model.parameters())


CANNOT_TELL = {
    "never moves its model": ["model = network()", LOOP.replace(".cuda()", "")],
    "before its second optimizer step": ["model = network().cuda()", LOOP + "    break"],
    "No module named 'deepspeed'": ["import deepspeed"],
    "needs a real GPU": ["torch.cuda._lazy_init()"],
    "offloading": [
        JOIN,
        "dist.fsdp.fully_shard(network(), offload_policy=dist.fsdp.CPUOffloadPolicy())",
    ],
    "4-bit": [
        "from transformers import AutoModel",
        "AutoModel.from_pretrained('llama', quantization_config={'load_in_4bit': True})",
    ],
}


@pytest.mark.parametrize("words", CANNOT_TELL)
def test_what_cannot_be_followed_ends_with_code_3(words, capsys):
    if words == "4-bit":
        llama(importorskip("transformers"))
    assert main(["fit", "--gpu=T4", "--json=r.json", write(*CANNOT_TELL[words])]) == 3
    assert words in capsys.readouterr().out
    assert json.loads(Path("r.json").read_text())["fits"] is None


def test_the_exit_code_and_the_json(capsys):
    script = write("import sys", "model = network().cuda()", LOOP.replace("32", "int(sys.argv[1])"))
    for batch, code in (("8", 0), ("5000", 1)):
        assert main(["fit", "--gpu", "RTX 4060", "--json", "r.json", script, batch]) == code
        report = json.loads(Path("r.json").read_text())
        assert report["fits"] == (code == 0) and 8 < report["largest_batch"] < 5000
    assert main(["fit", "--gpu", "GTX 9", script]) == main(["fit", "--gpu", "T4", "no.py"]) == 2
    assert "must be one of" in capsys.readouterr().err
