"""Choosing FSDP's units: the modules, besides the root, on which `fully_shard` is called."""

from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def unit_names(model: nn.Module, units: Any = None) -> list[str]:
    """Name the units, inner ones first, which is the order in which to call `fully_shard`.

    `units` is a module, a class, a name such as "layers.*", or a list of those. None takes each
    repeated block.
    """
    modules = {name: module for name, module in model.named_modules() if name}
    if units is None:
        names = [name for name in _repeated_blocks(model) if not _tied_weight(model, name)]
    else:
        is_one = isinstance(units, str) or (
            isinstance(units, nn.Module) and not _has_no_forward(units)
        )
        selectors = [units] if is_one or not isinstance(units, Iterable) else list(units)
        chosen = {
            name
            for selector in selectors
            if selector is not model
            for name in _find(modules, selector)
        }
        names = [name for name in modules if name in chosen]
        for name in names:
            _check_unit(model, name)
    return sorted(names, key=lambda name: -name.count("."))


def describe_units(model: nn.Module, names: list[str]) -> str:
    by_class: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if name in names:
            by_class.setdefault(type(module).__name__, []).append(name)
    parts = [
        f"{len(found)} × {kind} ({found[0]} to {found[-1]})"
        if found[1:]
        else f"{found[0]} ({kind})"
        for kind, found in by_class.items()
    ]
    if not parts:
        return "only the root, so the whole model is gathered at once"
    return f"{', '.join(parts)}, and the root"


def _has_no_forward(module: nn.Module) -> bool:
    """Return whether a module has no `forward`, as a `ModuleList` has none."""
    # A container with no forward pass cannot be a unit: nothing would gather its weights.
    return type(module).forward is nn.Module.forward


def _find(modules: dict[str, nn.Module], selector: Any) -> list[str]:
    if isinstance(selector, type):
        found = [name for name, module in modules.items() if isinstance(module, selector)]
    elif isinstance(selector, nn.Module):
        found = [name for name, module in modules.items() if module is selector]
    elif isinstance(selector, str):
        found = [
            name
            for name, module in modules.items()
            if type(module).__name__ == selector
            or (fnmatchcase(name, selector) and name.count(".") == selector.count("."))
        ]
    else:
        raise TypeError(f"units takes modules, their classes or their names, and not {selector!r}")
    if not found:
        what = (
            f"this {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
        )
        raise ValueError(f"units: {what} is not in the model. See model.named_modules().")
    return found


def _check_unit(model: nn.Module, name: str) -> None:
    if _has_no_forward(model.get_submodule(name)):
        raise ValueError(f"units: `{name}` has no forward pass. For its modules, write '{name}.*'.")
    if tied := _tied_weight(model, name):
        raise ValueError(
            f"units: `{name}` shares a weight with `{tied}`. Tied weights must be in one unit, so "
            "leave this one to the root."
        )


def _tied_weight(model: nn.Module, name: str) -> str | None:
    """Name a parameter outside this module that is also inside it."""
    unit = model.get_submodule(name)
    inside = set(unit.parameters())
    for prefix, module in _modules_outside(model, unit):
        for own_name, parameter in module.named_parameters(prefix, recurse=False):
            if parameter in inside:
                return own_name
    return None


def _modules_outside(
    module: nn.Module, unit: nn.Module, name: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    if module is not unit:
        yield name, module
        for child_name, child in module.named_children():
            yield from _modules_outside(child, unit, f"{name}.{child_name}".lstrip("."))


def _repeated_blocks(model: nn.Module) -> list[str]:
    """Find the outermost modules of a class that stands more than once in containers.

    Blocks of several layers are preferred. Single layers count only in a model that has no such
    blocks. A `Sequential` of blocks is a stage, and its blocks are taken.
    """
    members = {
        f"{prefix}.{name}".lstrip("."): child
        for prefix, parent in model.named_modules()
        if isinstance(parent, _CONTAINERS)
        for name, child in parent.named_children()
        if not _has_no_forward(child) and any(True for _ in child.parameters())
    }
    counts = Counter(type(child) for child in members.values())
    repeated = {name: child for name, child in members.items() if counts[type(child)] > 1}
    blocks = {name: child for name, child in repeated.items() if any(child.children())} or repeated
    names = [
        name
        for name, block in blocks.items()
        if not (type(block) is nn.Sequential and any(b in blocks.values() for b in block))
    ]
    return [name for name in names if not any(name.startswith(f"{outer}.") for outer in names)]
