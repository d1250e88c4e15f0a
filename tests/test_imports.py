"""No imports form a circle, and importing does nothing. `.importlinter` has the layers."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import helpers

PACKAGE = Path(helpers.__file__).parent
MODULES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def names_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_modules_import_each_other_in_a_circle():
    names = {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p for p in MODULES}
    names = {name.removesuffix(".__init__"): path for name, path in names.items()}
    graph = {name: set() for name in names}
    for name, path in names.items():
        for imported in names_imported_by(path):
            assert imported != "helpers", f"{name} imports the whole package"
            # `from package import module` needs the module, and not what the package exports.
            graph[name] |= {imported if imported in names else imported.rpartition(".")[0]} - {name}
    assert "helpers.workers.messages" in graph["helpers.workers.launcher"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


def test_no_module_hides_a_public_function():
    assert not set(helpers._HOMES) & {path.stem for path in PACKAGE.iterdir()}
    assert all(getattr(helpers, name) for name in helpers.__all__)
    with pytest.raises(AttributeError, match="lunch"):
        helpers.lunch  # noqa: B018


@pytest.mark.slow
def test_importing_patches_nothing_and_starts_nothing():
    program = """
import sys, helpers
assert "torch" not in sys.modules
import psutil, torch, torch._dynamo, torch.distributed as dist
from torch import nn
owners = nn.DataParallel, nn.parallel.DistributedDataParallel, torch.Tensor, torch.autocast, dist
def state():
    functions = [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]
    return functions, nn.SyncBatchNorm.forward.__code__, torch.get_rng_state().tolist()
before = state()
from helpers import course, device, launch, memory, progress, record_collectives
assert not {"matplotlib", "ipywidgets"} & set(sys.modules)
from helpers import *
assert state() == before and not psutil.Process().children()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
