"""`memory.predict` against figures that do not come from it."""

import json
import subprocess
import sys
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from helpers import launch, memory

from .architectures import BUILDERS, MEASURED_ON_H100, predicted

pytestmark = pytest.mark.slow
DTYPES = None, torch.float16, torch.bfloat16


@pytest.fixture(scope="module")
def fake_cuda_peaks():
    if not torch.version.cuda or torch.cuda.is_available():
        pytest.skip("fake CUDA tensors need a CUDA build on a machine with no GPU")
    if torch.__version__ < "2.12":
        pytest.skip("the fake CUDA tensors of PyTorch 2.11 need a driver")
    return json.loads(subprocess.check_output([sys.executable, "-m", "tests.memory.fake_cuda"]))


def test_against_fake_cuda_tensors(fake_cuda_peaks):
    """Fake tensors have no allocator, so `peak_allocated` exceeds them by the blocks' slack."""
    within_2_percent = set()
    for name, references in fake_cuda_peaks.items():
        with sdpa_kernel(SDPBackend.MATH):
            predictions = [predicted(name, amp) for amp in DTYPES]
        tensors = [max(accumulate(event.nbytes for event in p.events)) for p in predictions]
        blocks = [prediction.peak_allocated for prediction in predictions]
        for peaks in (tensors, blocks):
            print(name, [f"{a / b - 1:+.3%}" for a, b in zip(peaks, references, strict=True)])
        assert tensors == pytest.approx(references, rel=0.0005), name
        if blocks == pytest.approx(references, rel=0.02):
            within_2_percent.add(name)
    assert within_2_percent >= set(BUILDERS) - {"R3D-18"}  # Its slack is 2.02% under AMP.


def test_against_an_h100(monkeypatch):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # As on 2.11, where it was measured.
    errors = [
        predicted(name, amp, "H100").peak_allocated / 2**20 / measured - 1
        for name, peaks in MEASURED_ON_H100.items()
        for amp, measured in zip((None, torch.float16), peaks, strict=True)
    ]
    assert sum(abs(error) <= 0.02 for error in errors) >= 13 and max(map(abs, errors)) < 0.1


def test_the_fp32_peak_of_the_amp_recipe_on_a_t4():
    class KeepsGradients(torch.optim.SGD):  # The defaults of PyTorch 1.11, which printed it.
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    with torch.device("meta"):
        layers = [layer for _ in range(3) for layer in (nn.Linear(4096, 4096), nn.ReLU())]
        all_batches = [(torch.empty(512, 4096), torch.empty(512, 4096)) for _ in range(50)]
    prediction = memory.predict(
        nn.Sequential(*layers[:-1]),
        all_batches,
        loss=lambda model, data: nn.functional.mse_loss(model(data[0][0]), data[0][1]),
        optimizer=lambda parameters: KeepsGradients(parameters, foreach=False),
    )
    print(prediction.peak_allocated)
    assert prediction.peak_allocated == pytest.approx(1_350_681_600, rel=0.01)


def test_ddp_against_tensors_measured_in_real_ranks():
    def make():
        model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128))
        return model, (torch.zeros(256, 512), torch.zeros(256, dtype=torch.long))

    def measure():
        model, batch = make()
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        with memory.track(model, optimizer, batch) as usage:
            wrapped = nn.parallel.DistributedDataParallel(model)
            for _ in range(3):
                nn.functional.cross_entropy(wrapped(batch[0]), batch[1]).backward()
                optimizer.step()
                optimizer.zero_grad()
        return usage.peak

    prediction = memory.predict(*make(), optimizer=torch.optim.Adam, strategy="ddp", devices=2)
    assert launch(measure) == pytest.approx([prediction.peak_allocated] * 2, rel=0.001)
