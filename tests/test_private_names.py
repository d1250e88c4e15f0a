"""Every private name that `helpers` uses is found by a scan, and must exist in what is installed.

A failure here names what a new PyTorch has moved. What a name must *do* is tested beside its user.
"""

import ast
import multiprocessing
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from urllib.parse import urlparse

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import helpers
from helpers import launch, virtual_devices

PACKAGE = Path(helpers.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def full_name(node, imported):
    """Write `dist._x` as "torch.distributed._x", or return None if no import leads to it."""
    if isinstance(node, ast.Attribute):
        owner = full_name(node.value, imported)
        return owner and f"{owner}.{node.attr}"
    return imported.get(node.id) if isinstance(node, ast.Name) else None


def imports_of(tree):
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    for node in ast.walk(tree):  # Short names, as in `_C: Any = torch._C`.
        if isinstance(node, ast.AnnAssign) and (name := full_name(node.value, imported)):
            imported[ast.unparse(node.target)] = name
    return imported


def scan(source):
    """Return PyTorch's private names in full, and the private attributes of other objects."""
    tree = ast.parse(source)
    imported = imports_of(tree)
    named, attributes = set(imported.values()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if name := full_name(node, imported):
                named.add(name)
            elif is_private(node.attr):
                attributes.add(node.attr)
        elif isinstance(node, ast.Call) and len(node.args) > 1:  # patches.wrap(owner, "_name", ...)
            owner, name = full_name(node.args[0], imported), getattr(node.args[1], "value", None)
            since = [getattr(k.value, "value", "0") for k in node.keywords if k.arg == "since"]
            is_new = ast.unparse(node.func).endswith(".add")  # It makes the attribute.
            optional = is_new or since and torch.__version__ < since[0]
            if isinstance(name, str) and re.fullmatch(r"_\w+", name) and not optional:
                named.add(f"{owner}.{name}") if owner else attributes.add(name)
    private = {name for name in named if any(map(is_private, name.split(".")))}
    return {name for name in private if name.startswith("torch.")}, attributes


def defined_in(source):
    """The attributes that our own classes have."""
    return set(re.findall(r"(?:def |class |self\.|\n    )(_\w+)(?=\(|:| =|,)", source))


@cache
def used_by_helpers():
    sources = [path.read_text("utf-8") for path in PACKAGE.rglob("*.py")]
    sources = [source for source in sources if re.search(r"(import|from) torch", source)]
    named, attributes = (set().union(*found) for found in zip(*map(scan, sources), strict=True))
    ours = set().union(*map(defined_in, sources))
    return named, set(filter(is_private, attributes - ours))


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_the_scan_finds_each_way_to_use_a_name():
    source = """
import torch, torch.distributed as dist
from torch.utils._one import two
short: Any = torch._C
short._three(dist._four, tensor._five)
patches.wrap(dist, "_six", change)
patches.wrap(dist, "_later", change, since="99.0")
"""
    named = "utils._one.two", "_C", "_C._three", "distributed._four", "distributed._six"
    assert scan(source) == ({f"torch.{name}" for name in named}, {"_five"})
    assert not exists("torch._C._three") and exists("torch._C")


def test_every_private_name_exists():
    named, _ = used_by_helpers()
    assert "torch._C._is_view_replay_enabled" in named
    assert sorted(name for name in named if not exists(name)) == [], f"not in {torch.__version__}"


FSDP_GROUPS = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def owners():
    """In a rank: make one object of each kind, with the private attributes that we use on it."""
    weight = nn.Parameter(torch.ones(1))
    with virtual_devices(2):
        replica = nn.parallel.replicate(nn.Linear(1, 1), [0, 1])[1]
    cpu = torch.device("cpu")
    unit = FullyShardedDataParallel(nn.Linear(2, 2), device_id=cpu, use_orig_params=True)
    return [
        (weight, "_backward_hooks _post_accumulate_grad_hooks _indices _values _is_view _version"),
        (nn.Module(), "_buffers _parameters _compiled_call_impl"),
        (replica, "_former_parameters _is_replica"),
        (torch.compile(nn.Module()), "_orig_mod"),
        (torch.autocast("cpu"), "_cache_enabled"),
        (dist.group.WORLD, "_get_backend _register_backend _set_default_backend _set_group_name"),
        (unit, "_handle _fsdp_wrapped_module"),
        (import_module("torch.distributed.fsdp.wrap").ModuleWrapPolicy, "_run_policy"),
        (unit._handle.flat_param, "_is_flat_param _params _param_infos _shard_param_infos"),
        (next(unit.parameters()), "_fsdp_flattened"),
        (torch.ops.aten, "_scaled_dot_product_efficient_attention"),
        (torch.ops.aten, "_scaled_dot_product_flash_attention"),
        (torch.ops.aten.add.Tensor, "_schema"),
        (multiprocessing.current_process(), "_config"),
        (urlparse(""), "_replace"),  # Any named tuple.
        (import_module("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY"),
        (import_module("transformers").PreTrainedModel, "_from_config _keep_in_fp32_modules"),
        (import_module("transformers").PreTrainedModel, "_keep_in_fp32_modules_strict"),
        (import_module("torch.distributed.optim").ZeroRedundancyOptimizer, "_partition_parameters"),
        (import_module(FSDP_GROUPS).FSDPParamGroup, "_validate_no_meta_params"),
        (import_module("torch._dynamo.eval_frame"), "_callback_from_stance"),
    ]


@pytest.mark.slow
def test_every_private_attribute_is_on_its_object():
    """A scan cannot tell the class of `tensor` in `tensor._values()`, so `owners` has to."""
    pytest.importorskip("transformers")

    def look():
        return {name: hasattr(owner, name) for owner, names in owners() for name in names.split()}

    _, attributes = used_by_helpers()
    [is_there] = launch(look, world_size=1)
    assert "_get_backend" in attributes
    assert sorted(attributes - is_there.keys()) == [], "add these to owners()"
    assert [name for name, found in is_there.items() if not found] == []
