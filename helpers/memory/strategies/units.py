"""Choosing FSDP's units: the modules, besides the root, on which `fully_shard` is called."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def unit_names(model: nn.Module, units: object = None) -> list[str]:
    """Name the units, inner ones first, which is the order in which to call `fully_shard`.

    `units` is a module, a class, a name such as "layers.*", or a list of those. None takes each
    repeated block.
    """
    if units is None:
        repeated = _repeated_blocks(model)
        blocks = [name for name, _ in model.named_modules() if name in repeated]  # Each once.
        tied = _tied_weights(model, blocks)
        names = [name for name in blocks if name not in tied]
    else:
        names = _chosen_units(model, units)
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


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _chosen_units(model: nn.Module, units: object) -> list[str]:
    """Name the modules that the user chose, or raise if FSDP would refuse one."""
    # A `Sequential` can be iterated too, but is one unit. A `ModuleList` is a list of them.
    is_one = isinstance(units, str) or (isinstance(units, nn.Module) and _has_forward(units))
    selectors = units if isinstance(units, Iterable) and not is_one else [units]
    modules = {name: module for name, module in model.named_modules() if name}
    chosen = {name for each in selectors if each is not model for name in _find(modules, each)}
    names = [name for name in modules if name in chosen]
    tied = _tied_weights(model, names)
    for name in names:
        if not _has_forward(modules[name]):  # Nothing would gather its weights.
            raise ValueError(
                f"units: `{name}` has no forward pass. For its modules, write '{name}.*'."
            )
        if name in tied:
            raise ValueError(
                f"units: `{name}` shares a weight with `{tied[name]}`. Tied weights must be in one "
                "unit, so leave this one to the root."
            )
    return names


def _find(modules: dict[str, nn.Module], selector: object) -> list[str]:
    if isinstance(selector, type):
        found = [name for name, module in modules.items() if isinstance(module, selector)]
    elif isinstance(selector, nn.Module):
        found = [name for name, module in modules.items() if module is selector]
    elif isinstance(selector, str):
        found = [
            name
            for name, module in modules.items()
            if type(module).__name__ == selector
            or (name.count(".") == selector.count(".") and fnmatchcase(name, selector))
        ]
    else:
        raise TypeError(f"units takes modules, their classes or their names, and not {selector!r}")
    if not found:
        what = (
            f"this {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
        )
        raise ValueError(f"units: {what} is not in the model. See model.named_modules().")
    return found


def _tied_weights(model: nn.Module, names: list[str]) -> dict[str, str]:
    """For each of these modules that shares a weight with the rest of the model, name it there."""
    places = list(model.named_parameters(remove_duplicate=False))
    counts = Counter(weight for _, weight in places)
    shared = [(place, weight) for place, weight in places if counts[weight] > 1]
    prefixes = defaultdict[nn.Module, tuple[str, ...]](tuple)  # A module may have several names.
    for name, module in model.named_modules(remove_duplicate=False):
        prefixes[module] += (f"{name}.",)
    tied: dict[str, str] = {}
    for name in names:
        unit = model.get_submodule(name)
        inside = set(unit.parameters())
        for place, weight in shared:
            if weight in inside and not place.startswith(prefixes[unit]):
                tied.setdefault(name, place)
    return tied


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
        if _has_forward(child) and any(True for _ in child.parameters())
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
