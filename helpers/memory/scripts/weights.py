"""Loading a script's pretrained weights as shapes, so that none has to be held."""

import http.client
import inspect
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from wrapt import register_post_import_hook

from helpers.memory.meta_cuda.notes import Notes, PredictionError
from helpers.memory.meta_cuda.tracer import Tracer
from helpers.usercode.patching import Patches, Stock

_LARGE = 10**8  # Bytes, of a download that is announced.
_LARGEST_MAPPED = 2**30  # A system may refuse to map a file that is larger than its memory.
_NOT_FOLLOWED = "quantization_config load_in_4bit load_in_8bit gguf_file use_kernels tp_plan"


def load_only_shapes(
    patches: Patches, tracer: Tracer, devices: int, say: Callable[[str], None]
) -> None:
    """Patch the ways to load weights so that they hold no data, and announce large downloads."""

    def announce(nbytes: int | None) -> None:
        if nbytes and nbytes >= _LARGE:
            say(f"The script is about to download {nbytes / 10**9:.1f} GB. Ctrl-C stops it.")

    def patch_hub(module: ModuleType) -> None:
        patches.before(module, "http_get", lambda *_, **kw: announce(kw.get("expected_size")))

    def patch_transformers(module: ModuleType) -> None:
        build = classmethod(partial(_from_config_alone, tracer.notes, devices))
        patches.set(module.PreTrainedModel, "from_pretrained", build)
        patches.set(module.PreTrainedModel, "save_pretrained", lambda *_, **__: None)

    def patch_safetensors(module: ModuleType) -> None:
        patches.wrap(module, "load_file", _load_safetensors)
        patches.wrap(module, "save_file", lambda *_, **__: None)  # It would need the values.

    patches.wrap(torch, "load", partial(_load, tracer))
    patches.after(http.client.HTTPResponse, "begin", lambda response: announce(response.length))
    register_post_import_hook(patch_hub, "huggingface_hub.file_download")
    register_post_import_hook(patch_transformers, "transformers.modeling_utils")
    register_post_import_hook(patch_safetensors, "safetensors.torch")


def _load(
    tracer: Tracer, stock: Stock, f: Any, map_location: object = None, **kw: object
) -> object:
    """Map the file, so that only what the script reads is held: its data, but not its weights."""
    saved_on: set[str] = set()

    def stay_on_the_cpu(storage: torch.UntypedStorage, place: str) -> torch.UntypedStorage:
        saved_on.add(place)
        return storage

    if isinstance(f, str | os.PathLike):
        with open(f, "rb") as file:
            kw["mmap"] = file.read(2) == b"PK"  # PyTorch's oldest format cannot be mapped.
    try:
        loaded = stock(f, stay_on_the_cpu, **kw)
    except RuntimeError:
        if not kw.get("mmap") or os.path.getsize(f) < _LARGEST_MAPPED:
            raise
        loaded = tracer.make_on_host(partial(stock, f, "meta", **kw | {"mmap": False}))
    places = map_location.values() if isinstance(map_location, dict) else [map_location]
    if "cuda" not in str(saved_on if map_location is None else places):
        return loaded
    if isinstance(loaded, nn.Module):
        return loaded.cuda()
    return tree_map_only(Tensor, lambda t: t.cuda() if t.is_floating_point() else t, loaded)


def _load_safetensors(
    stock: Stock, filename: object, device: object = "cpu", **_: object
) -> object:
    """Load for the CPU, where the file is only mapped. For a GPU, safetensors would read it all."""
    return {name: tensor.to(device) for name, tensor in stock(filename).items()}


def _from_config_alone(
    notes: Notes,
    devices: int,
    cls: Any,
    pretrained_model_name_or_path: object,
    *_: object,
    **kw: Any,
) -> nn.Module:
    """Stand in for transformers' `from_pretrained`. Only the config is downloaded."""
    dtype, older_name = kw.pop("dtype", None), kw.pop("torch_dtype", None)
    device_map, config = kw.pop("device_map", None), kw.pop("config", None)
    refused = [name for name in _NOT_FOLLOWED.split() if kw.get(name)]
    if not isinstance(config, cls.config_class or object) or config is None:
        source = config or pretrained_model_name_or_path
        config = cls.config_class.from_pretrained(source, return_unused_kwargs=True, **kw)[0]
    if refused or getattr(config, "quantization_config", None):
        raise PredictionError(
            f"`{(refused or ['quantization_config'])[0]}` brings weights or kernels of its own, "
            "such as 4-bit ones, which cannot be traced"
        )
    if isinstance(device_map, str) and devices > 1 and not device_map.startswith(("cuda", "cpu")):
        raise PredictionError(f"device_map={device_map!r} splits the model between the GPUs")
    if (dtype := dtype or older_name or "auto") == "auto" and not (dtype := config.dtype):
        notes.add("Assumed: the weights are in float32, as the config names no type")
    if find_spec("kernels") and kw.get("use_kernels") is None:
        notes.add(
            "Not followed: fused kernels that transformers may fetch on a GPU. These figures are "
            "for use_kernels=False",
            names_line=False,
        )
    taken = {*inspect.signature(cls.__init__).parameters, "attn_implementation"}
    config.name_or_path = str(pretrained_model_name_or_path)
    model = cls._from_config(config, dtype=dtype, **{k: kw[k] for k in taken & kw.keys()})
    # `from_pretrained` would keep these layers in fp32.
    in_fp32 = {*(model._keep_in_fp32_modules_strict or ())}
    in_fp32 |= {*(model._keep_in_fp32_modules or ())} if model.dtype == torch.float16 else set()
    for name, layer in model.named_modules():
        if name.rpartition(".")[2] in in_fp32:
            layer.float()
    if device_map is not None and "cpu" not in str(device_map):
        model.cuda()
    return model.eval()
