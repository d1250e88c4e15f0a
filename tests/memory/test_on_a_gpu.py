"""`memory.predict` against a real GPU. `pytest -m gpu -rP` prints the figures."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from helpers import device, launch, memory
from helpers.usercode.launchers import torchrun_variables
from tests.material import ROOT

from .architectures import BUILDERS, build
from .real_models import REAL_MODELS

pytestmark = pytest.mark.gpu
MiB = 2**20


def this_gpu():
    found = torch.cuda.get_device_properties(0)
    capability = found.major, found.minor
    return memory.GPU(found.name, found.total_memory, 0, capability, found.multi_processor_count)


def steady_peak(model, batch, loss, amp):
    """Run in a process of its own, so that no earlier test's workspace is in the figure."""
    torch.backends.cudnn.benchmark = False
    model.to(device())
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device()), batch)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", amp, enabled=amp is not None):
            value = loss(model, batch)
        value.backward()
        del value
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def compare(make, amp):
    """Give the predicted peak, and the measured one."""
    [measured] = launch(lambda: steady_peak(*make(), amp), world_size=1, backend="nccl")
    model, batch, loss = make()
    options = {"loss": loss, "amp": amp, "optimizer": torch.optim.Adam, "gpu": this_gpu()}
    peak = memory.predict(model, batch, **options).peak_allocated
    print(
        f"{this_gpu().name}: measured {measured / MiB:.0f} MiB, predicted {peak / MiB:.0f} MiB "
        f"({peak / measured - 1:+.1%})"
    )
    return peak, measured


@pytest.mark.parametrize("amp", [None, torch.float16])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_steps_peak(name, amp):
    def make():
        model, *batch, criterion = build(name)
        batch = [torch.zeros_like(x, device="cpu") for x in batch]
        return model.to_empty(device="cpu"), batch, lambda m, b: criterion(m(b[0]), b[1])

    peak, measured = compare(make, amp)
    # Everything but cuDNN's workspace follows PyTorch's source. The decoder's peak is at one.
    assert peak == pytest.approx(measured, rel=0.05 if name == "decoder" else 0.02)


@pytest.mark.parametrize(
    ("name", "amp", "allowance"),
    [
        ("padded BERT", None, 0.02),
        ("grouped-query Llama", torch.bfloat16, 0.02),
        ("grouped-query Llama", None, 0.02),
        ("LSTM", None, 0.1),  # The last two are estimates, which get the docs' 10%.
        ("Faster R-CNN", None, 0.1),
    ],
)
def test_a_real_models_peak(name, amp, allowance):
    if name in ("padded BERT", "grouped-query Llama"):
        pytest.importorskip("transformers")
    peak, measured = compare(REAL_MODELS[name], amp)
    assert peak == pytest.approx(measured, rel=allowance)


def test_ddp_adds_one_copy_of_the_gradients():
    def make():
        model = nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(4)])
        return model, (torch.zeros(512, 2048), torch.zeros(512, dtype=torch.long))

    def measure(wrap):
        with torch.device("cuda"):
            model, (inputs, targets) = make()
        model, optimizer = wrap(model), torch.optim.Adam(model.parameters())
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_allocated()

    wraps = (lambda model: model), nn.parallel.DistributedDataParallel
    plain, ddp = (launch(measure, wrap)[0] for wrap in wraps)  # Gloo ranks can share one GPU.
    one, two = (
        memory.predict(*make(), optimizer=torch.optim.Adam, **options).peak_allocated
        for options in ({}, {"strategy": "ddp", "devices": 2})
    )
    assert two - one == 64 * MiB == pytest.approx(ddp - plain, rel=0.05)


@pytest.mark.parametrize("amp", [torch.float16, torch.bfloat16])
def test_the_casts_are_cudas(amp):
    def loss(model, x):
        y = model(x)
        results = [y, y.softmax(1), y.log_softmax(1), y.exp(), y**2, y.sum(), y.mean(), y.relu()]
        results += [F.max_pool3d(y, 2), F.avg_pool3d(y, 2), F.interpolate(y, scale_factor=2)]
        results += [F.layer_norm(y, [2]), F.group_norm(y, 1), F.mse_loss(y, y), y.cumsum(0)]
        results += [y @ y.float(), y.addcmul(y, y.float()), torch.cat([y, y.float()]), F.gelu(y)]
        seen.append([result.dtype for result in results])
        return y.float().sum()

    seen, model, x = [], nn.Conv3d(1, 2, 1), torch.ones(1, 1, 2, 2, 2)
    memory.predict(model, x, loss=loss, amp=amp)
    with torch.autocast("cuda", amp):
        loss(model.cuda(), x.cuda())
    assert seen[0] == seen[-1] and set(seen[0]) == {amp, torch.float32}


# Runs a script for real, and prints the peak of its second and third step.
MEASURE = """
import os, runpy, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
def after_step(*_):
    steps.append(torch.cuda.max_memory_allocated())
    torch.cuda.reset_peak_memory_stats()
    if len(steps) == 3:
        print(" ", max(steps[1:]), flush=True)
        os._exit(0)
register_optimizer_step_post_hook(after_step)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.parametrize("name", ["resnet50_ddp", "lora_8b"])
def test_fit_against_the_real_script(name):
    pytest.importorskip("peft")
    script = ROOT / f"benchmarks/data/scripts/{name}.py"
    predicted = memory.predict_script(script, gpu=this_gpu())
    if not predicted.fits:
        pytest.skip("needs a larger CUDA device")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    variables = address | torchrun_variables(0, 1) if "ddp" in name else {}
    environment = {"CUDA_VISIBLE_DEVICES": "0"} | os.environ | variables
    output = subprocess.check_output([sys.executable, "-c", MEASURE, script], env=environment)
    measured = int(output.split()[-1])
    print(f"measured {measured / MiB:.0f} MiB, predicted {predicted.peak_allocated / MiB:.0f} MiB")
    # As for the published runs, of which nearly all are predicted within 10%.
    assert predicted.peak_allocated == pytest.approx(measured, rel=0.1)
