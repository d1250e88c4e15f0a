"""`gpu=`, `.fits` and `accumulate=`."""

import pytest
import torch
from torch import nn

from helpers import course, memory
from helpers.memory.gpus import find_gpu

MiB = 2**20


def mean_output(model, batch):
    return model(batch).mean()


def stack():
    return nn.Sequential(*[nn.Linear(256, 256) for _ in range(12)])


def predict(rows, **options):
    return memory.predict(stack(), torch.empty(rows, 256), loss=mean_output, **options)


def test_without_a_gpu_there_is_no_verdict_and_no_workspace():
    plain = predict(64)
    assert (plain.fits, plain.nvidia_smi, plain.by_kind["workspaces"]) == (None, None, 0)


@pytest.mark.parametrize(("gpu", "cublas"), [("Tesla T4", 8.125), ("h100", 32)])
def test_a_gpu_adds_its_workspaces_and_context(gpu, cublas, monkeypatch):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
    named = predict(64, gpu=gpu)
    kept = [event.nbytes for event in named.events if event.op == "cuBLAS's workspace"]
    assert kept == [cublas * MiB] * 2
    assert named.fits is True and "with SGD without momentum: nvidia-smi" in repr(named)
    assert named.nvidia_smi == named.peak_reserved + named.gpu.context


@pytest.mark.parametrize(("version", "at_peak"), [("2.15.0", 2 * 32 + 1), ("2.16.0", 32)])
def test_pytorch_2_16_frees_the_workspace_of_each_product(version, at_peak, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert predict(64, gpu="H100").by_kind["workspaces"] == at_peak * MiB


def test_the_verdict_names_the_optimizer():
    assert "It fits on the B200 with AdamW:" in repr(
        predict(64, gpu="B200", optimizer=torch.optim.AdamW)
    )


def test_names_as_nvidia_smi_writes_them():
    names = {"NVIDIA H100 80GB HBM3": "H100", "NVIDIA A100-SXM4-40GB": "A100 40GB", "l40s": "L40S"}
    names |= {"NVIDIA A100 80GB PCIe": "A100 80GB", "NVIDIA GeForce RTX 3090": "RTX 3090"}
    names |= {"Tesla V100-SXM2-16GB": "V100", "Tesla V100-PCIE-32GB": "V100 32GB"}
    names |= {f"NVIDIA {name}": name for name in ("L4", "A10G", "H200", "B200")}
    names |= {"NVIDIA GeForce RTX 5090": "RTX 5090", "AMD Instinct MI300X": "MI300X"}
    assert {given: find_gpu(given).name for given in names} == names
    with pytest.raises(ValueError, match="must be one of"):
        find_gpu("NVIDIA H100 NVL")  # It has another size.


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not():
    gpu = memory.GPU("small", memory=200 * MiB, context=50 * MiB)
    largest = memory.Sweep(stack(), torch.empty(2, 256), loss=mean_output, gpu=gpu).largest_batch()
    fits, overflows = predict(largest, gpu=gpu), predict(largest + 1, gpu=gpu)
    assert fits.fits and fits.nvidia_smi <= gpu.memory
    assert overflows.fits is False and "does not fit" in repr(overflows)


def test_gradients_live_through_an_accumulation():
    one, four = predict(4096), predict(4096, accumulate=4)
    gradients = sum(parameter.nbytes for parameter in stack().parameters())
    assert four.by_kind["gradients"] == gradients
    assert four.peak_allocated - one.peak_allocated == pytest.approx(gradients, abs=MiB / 2)


def test_a_workspace_shows_in_the_peak_only_past_the_headroom():
    step = memory.predict(course.convnet(), (torch.empty(64, 1, 28, 28), torch.empty(64).long()))
    assert [c.phase for c in step.convolutions] == ["forward"] * 2 + ["backward"] * 2
    first = step.convolutions[0]
    weights = sum(t.nbytes for t in course.convnet().state_dict().values())
    assert first.live == weights + 64 * (28 * 28 * 4 + 8 + 8 * 14 * 14 * 4)
    assert (first.spike(first.headroom), first.spike(first.headroom + 5)) == (0, 5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: predict(2, gpu="A100"), "'A100 40GB', 'A100 80GB'"),
        (lambda: predict(2, accumulate=0), "accumulate must be"),
        (lambda: memory.GPU("L4", memory=24), "in bytes"),
        (
            lambda: memory.Sweep(stack(), torch.empty(2, 256), loss=mean_output).largest_batch(),
            "needs a limit",
        ),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(ValueError, match=words):
        make()
