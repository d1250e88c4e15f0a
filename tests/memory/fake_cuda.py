"""Print reference peaks from PyTorch's own CUDA autocast, on fake CUDA tensors, as JSON.

It needs a CUDA build and no GPU, and changes its process for good, so it runs as a script. With no
GPU to inspect, PyTorch always picks math attention. It shares no code with `helpers`.
"""

import copy
import json
import weakref
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .architectures import BUILDERS, build

META = torch.device("meta")


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "cuda":
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                self.sizes[id(storage)] = -(-storage.nbytes() // 512) * 512
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


class HideCudaFromAutograd(TorchDispatchMode):
    """The autograd engine wants real streams for tensors that say they are on a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:
            return META
        if kwargs and kwargs.get("device") == META:
            kwargs = {**kwargs, "device": torch.device("cuda", 0)}
        return func(*args, **(kwargs or {}))


def peak(model, inputs, targets, criterion, amp):
    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as live:
        memo = {id(b): torch.empty_like(b, device="cuda") for b in model.buffers()}
        memo |= {
            id(p): nn.Parameter(torch.empty_like(p, device="cuda")) for p in model.parameters()
        }
        model = copy.deepcopy(model, memo)
        inputs, targets = (torch.empty_like(x, device="cuda") for x in (inputs, targets))
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(2):
            with torch.autocast("cuda", amp, enabled=amp is not None):
                loss = criterion(model(inputs), targets)
            with HideCudaFromAutograd():
                loss.backward()
            del loss
            optimizer.step()
            optimizer.zero_grad()
    return live.peak


if __name__ == "__main__":
    cases = {name: build(name) for name in BUILDERS}
    _setup_privateuseone_for_python_backend("spare")  # Autograd stops asking CUDA for a context.
    torch._C._ensureCUDADeviceGuardSet()
    torch.autograd.set_multithreading_enabled(False)
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
        mock.patch("torch.accelerator.is_available", return_value=False),
    ):
        dtypes = None, torch.float16, torch.bfloat16
        print(json.dumps({name: [peak(*case, d) for d in dtypes] for name, case in cases.items()}))
