"""The values of meta tensors, computed only when a step asks for them.

A padding mask decides a branch, and a detector's boxes decide shapes. So each operator leaves a
recipe for its results. When values are needed, the recipes that lead to them run on the CPU.
A large layer is never computed: random numbers stand in for its output, which cuts off everything
before it. That is no worse than an untrained model's output, and takes milliseconds.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from helpers.memory.meta_cuda.shapes import tensor_arguments

# Costs are in multiply-adds, along the longest chain of recipes. Any other operator counts ten
# for each element. A laptop takes about a tenth of a second for the first limit.
_COMPUTED_LAYERS, _MOST_COST = 2 * 10**9, 4 * 10**10
_MOST_ELEMENTS, _CACHED_BYTES = 2**26, 2**24
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # Where the left factor is.
_NEVER_COMPUTED = ("attention", "grouped_mm", "roi_", "deform_conv")
_HALVES = (torch.float16, torch.bfloat16)


class Uncertainty(IntFlag):
    """Why values may differ from a real run's."""

    NONE = 0
    RANDOM = 1  # Random numbers stand in for a layer's output or for weights, or were drawn.
    NO_INTEGERS = 2  # They depend on the batch's ids, masks or labels, which are on meta.
    NO_FLOATS = 4  # They depend on the batch's other tensors, which are on meta.
    TOO_LARGE = 8


class _View(NamedTuple):
    """A tensor, as a window on one of a recipe's results. It does not keep the tensor alive."""

    recipe: "_Recipe"
    index_: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int  # Of the whole storage.

    def window(self, flat: Tensor) -> Tensor:
        return flat.view(self.dtype).as_strided(self.shape, self.stride, self.offset)

    def blank(self) -> Tensor:
        return torch.zeros(self.nbytes // self.dtype.itemsize, dtype=self.dtype, device="cpu")


@dataclass(eq=False, slots=True)
class _Recipe:
    """How to fill some storages: by calling `op`, or with `fill(window)` if there is none."""

    uncertainty: Uncertainty
    cost: int = 0
    fill: Callable[[Tensor], object] | None = None
    op: Any = None
    arguments: Any = None  # (args, kwargs), with a `_View` for each meta tensor.
    inputs: list[_View] = field(default_factory=list)
    outputs: list[tuple[int | None, _View]] = field(default_factory=list)
    cached: list[Tensor] | None = None


_NOTHING = _Recipe(Uncertainty.NONE)


class Values:
    """Knows how to compute the values of each meta tensor, and how far they can be trusted.

    Recipes are kept by storage, so that views and in-place writes agree with each other.
    """

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Any, tuple[_Recipe, int]] = WeakKeyDictionary()

    def adopt(
        self, meta: Tensor, real: Tensor, uncertainty: Uncertainty = Uncertainty.NONE
    ) -> Tensor:
        """Give `meta` the values of `real`, which is not copied until they are needed."""
        source = real.detach()
        return self._fill(meta, uncertainty, lambda window: window.copy_(source))

    def adopt_input(self, meta: Tensor, given: Tensor) -> Tensor:
        if not given.is_meta:
            return self.adopt(meta, given)
        if given.is_floating_point() or given.is_complex():
            return self._fill(meta, Uncertainty.NO_FLOATS, _fill_randomly)
        return self._fill(meta, Uncertainty.NO_INTEGERS, _fill_as_padded_mask)

    def assume(self, meta: Tensor, value: bool) -> Tensor:
        return self._fill(meta, Uncertainty.NONE, lambda window: window.fill_(value))

    def uncertainty(self, tensor: Tensor) -> Uncertainty:
        return self._view(tensor).recipe.uncertainty if tensor.is_meta else Uncertainty.NONE

    def is_instant(self, tensor: Tensor) -> bool:
        """Whether the exact values are known, and take only milliseconds to compute."""
        recipe = self._view(tensor).recipe
        return not recipe.uncertainty and recipe.cost <= _COMPUTED_LAYERS // 10

    def record(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        """Note how `op` made its results, and what it wrote in place."""
        name = op.overloadpacket.__name__
        tensors = tensor_arguments((*args, *kwargs.values()))
        storages = [tensor.untyped_storage() for tensor in tensors]
        # Each output is (its place among the arguments, if it is written in place; the tensor).
        outputs: list[tuple[int | None, Tensor]] = [
            (None, tensor)
            for tensor in tensor_arguments([result])
            if tensor.is_meta and not any(tensor.untyped_storage() is s for s in storages)
        ]
        for position, keyword in _written_arguments(op):
            given = args[position] if position < len(args) else kwargs.get(keyword)
            for written in tensor_arguments([given]):
                outputs.append((next(i for i, t in enumerate(tensors) if t is written), written))
        if not outputs:
            return

        views = {id(tensor): self._view(tensor) for tensor in tensors if tensor.is_meta}
        if tensors and id(tensors[0]) in views and _ignores_first_argument(name, tensors[0]):
            views[id(tensors[0])] = views[id(tensors[0])]._replace(recipe=_NOTHING)
        recipe = _plan(op, name, args, outputs[0][1], list(views.values()))
        if recipe.op is not None:
            recipe.arguments = (
                _tensors_to_views(args, views),
                {k: _tensors_to_views(v, views) for k, v in kwargs.items()},
            )
        for index, (place, tensor) in enumerate(outputs):
            recipe.outputs.append((place, _view_of(tensor, _NOTHING, index)))
            self._latest[tensor.untyped_storage()] = recipe, index

    def read(self, tensor: Tensor) -> Tensor:
        """Compute a tensor's values. Check `uncertainty` first: this has no limit on size."""
        if not tensor.is_meta:
            return tensor
        view = self._view(tensor)
        return view.window(_compute(view.recipe)[view.index_]).clone()

    def _view(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._latest:  # A weight that was made on meta, for example.
            whole = tensor.dim() <= 1 and tensor.is_floating_point()  # A scale, or a variance.
            self._fill(tensor, Uncertainty.RANDOM, _fill_with_ones if whole else _fill_randomly)
        return _view_of(tensor, *self._latest[storage])

    def _fill(
        self, meta: Tensor, uncertainty: Uncertainty, fill: Callable[[Tensor], object]
    ) -> Tensor:
        if meta.numel() > _MOST_ELEMENTS:
            uncertainty |= Uncertainty.TOO_LARGE
        recipe = _Recipe(uncertainty, fill=fill, outputs=[(None, _view_of(meta, _NOTHING, 0))])
        self._latest[meta.untyped_storage()] = recipe, 0
        return meta


def _view_of(tensor: Tensor, recipe: _Recipe, index: int) -> _View:
    layout = tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype
    return _View(recipe, index, *layout, tensor.untyped_storage().nbytes())


@cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def _ignores_first_argument(name: str, first: Tensor) -> bool:
    if name in ("fill_", "zero_", "copy_"):
        return first.nbytes == first.untyped_storage().nbytes()
    return name.startswith("new_") or name.endswith("_like")


def _tensors_to_views(value: Any, views: dict[int, _View]) -> Any:
    if isinstance(value, Tensor):
        return views[id(value)] if value.is_meta else value.detach()
    if isinstance(value, list | tuple):
        return [_tensors_to_views(item, views) for item in value]
    return value


def _plan(op: OpOverload, name: str, args: Any, output: Tensor, inputs: list[_View]) -> _Recipe:
    """Decide whether an operator will be computed, or random numbers will stand in for it.

    This depends on shapes alone, so a checkpointed block decides the same when it runs again.
    """
    uncertainty, cost, elements = 0, 0, output.numel()
    for view in inputs:
        uncertainty, cost = uncertainty | int(view.recipe.uncertainty), max(cost, view.recipe.cost)
    if name in _PRODUCTS or name in ("convolution", "embedding"):
        if name == "embedding":
            cost += args[0].numel()
        elif name == "convolution":
            cost += elements * math.prod(args[1].shape[1:])
        else:
            cost += elements * args[_PRODUCTS[name]].size(-1)
        skip = cost > _COMPUTED_LAYERS or bool(
            uncertainty & (Uncertainty.RANDOM | Uncertainty.TOO_LARGE)
        )
    else:
        cost += 10 * elements
        skip = _is_never_computed(name)
    if skip:
        uncertainty, cost = uncertainty & Uncertainty.NO_FLOATS | Uncertainty.RANDOM, 10 * elements
    elif torch.Tag.nondeterministic_seeded in op.tags:
        uncertainty |= Uncertainty.RANDOM
    if elements > _MOST_ELEMENTS or cost > _MOST_COST:
        uncertainty |= Uncertainty.TOO_LARGE
    if skip:
        return _Recipe(Uncertainty(uncertainty), cost, _fill_randomly)
    return _Recipe(Uncertainty(uncertainty), cost, op=op, inputs=inputs)


@cache
def _is_never_computed(name: str) -> bool:
    return "empty" in name or any(part in name for part in _NEVER_COMPUTED)


def _fill_randomly(window: Tensor) -> None:
    if window.is_floating_point():
        window.copy_(torch.randn(window.shape, device="cpu"))


def _fill_with_ones(window: Tensor) -> None:
    window.fill_(1)


def _fill_as_padded_mask(window: Tensor) -> None:
    """Fill with ones, and a zero at the end, like an attention mask with padding.

    These are valid as ids too, and a padded batch is the one that takes more memory.
    """
    window.fill_(1)
    if window.numel() > 1:
        window[(-1,) * window.dim()] = 0


def _compute(target: _Recipe) -> list[Tensor]:
    """Run the recipes that `target` needs, and drop each large result after its last use."""
    order, uses = _in_order(target)
    done: dict[_Recipe, list[Tensor]] = {}
    for recipe in order:
        done[recipe] = recipe.cached or _run(recipe, done)
        if recipe.cached is None:
            for view in recipe.inputs:
                uses[view.recipe] -= 1
                if not uses[view.recipe]:
                    done.pop(view.recipe, None)
            if sum(flat.nbytes for flat in done[recipe]) <= _CACHED_BYTES:
                recipe.cached, recipe.inputs, recipe.arguments = done[recipe], [], None
    return done[target]


def _in_order(target: _Recipe) -> tuple[list[_Recipe], Counter[_Recipe]]:
    """Sort recipes so that inputs come first. A loop, since chains pass the recursion limit."""
    order, seen, stack = [], {_NOTHING}, [(target, False)]
    uses: Counter[_Recipe] = Counter()
    while stack:
        recipe, inputs_are_listed = stack.pop()
        if inputs_are_listed:
            order.append(recipe)
        elif recipe not in seen:
            seen.add(recipe)
            stack.append((recipe, True))
            stack += [(view.recipe, False) for view in recipe.inputs]
            uses.update(view.recipe for view in recipe.inputs)
    return order, uses


def _run(recipe: _Recipe, done: dict[_Recipe, list[Tensor]]) -> list[Tensor]:
    flats = [view.blank() for _, view in recipe.outputs]
    windows = [view.window(flat) for (_, view), flat in zip(recipe.outputs, flats, strict=True)]
    with _seeded(f"{recipe.op} {windows[0].shape}"):
        if recipe.fill is not None:
            for window in windows:
                recipe.fill(window)
            return flats

        written = {place: i for i, (place, _) in enumerate(recipe.outputs) if place is not None}
        places = iter(range(2**31))

        def views_to_tensors(value: Any) -> Any:
            if isinstance(value, Tensor):
                next(places)
            elif isinstance(value, _View):
                known = value.recipe is not _NOTHING
                flat = done[value.recipe][value.index_] if known else value.blank()
                if (place := next(places)) in written:  # Earlier readers keep the old values.
                    flat = flats[written[place]] = flat.clone()
                return value.window(flat)
            elif isinstance(value, list):
                return [views_to_tensors(item) for item in value]
            return value

        args, kwargs = views_to_tensors(recipe.arguments[0]), recipe.arguments[1]
        kwargs = {keyword: views_to_tensors(value) for keyword, value in kwargs.items()}
        results = tensor_arguments([run_on_cpu(recipe.op, args, kwargs)])
    for (place, _), window, result in zip(recipe.outputs, windows, results, strict=False):
        if place is None and window.shape == result.shape:  # CPU kernels omit some statistics.
            window.copy_(result)
    return flats


def run_on_cpu(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call `op` on real tensors, with halves widened, since many CPU kernels lack them."""
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    if "generator" in kwargs:  # The user's own must not move.
        kwargs = {**kwargs, "generator": None}
    if op.overloadpacket.__name__ in ("_softmax", "_log_softmax"):
        args = [*args[:2], False]  # Only CUDA widens inside the kernel.
    if not op._schema.is_mutable:
        args = tree_map_only(Tensor, lambda t: t.float() if t.dtype in _HALVES else t, args)
    return op(*args, **kwargs)


@contextmanager
def _seeded(description: str) -> Iterator[None]:
    """Seed PyTorch's generator from `description`, for this block only."""
    # The same operator draws the same numbers in each step, and in a checkpoint's second run.
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(zlib.crc32(description.encode()))
    try:
        yield
    finally:
        torch.set_rng_state(state)
