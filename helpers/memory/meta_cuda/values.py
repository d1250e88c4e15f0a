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
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from helpers.memory.meta_cuda.shapes import without_data
from helpers.memory.tracking import Operation, tensors_among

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


@dataclass(eq=False, slots=True)
class _View:
    """A tensor, as a window on one of a recipe's results. It does not keep the tensor alive."""

    recipe: "_Recipe | None"  # None if the values do not matter.
    index: int  # Which of its results.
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
    """How to fill some storages: with `fill(window)`, or else by repeating a `call`."""

    uncertainty: Uncertainty
    cost: int = 0
    fill: Callable[[Tensor], object] | None = None
    call: "_Call | None" = None
    outputs: list[_View] = field(default_factory=list)  # New tensors, then those written in place.
    cached: list[Tensor] | None = None

    @property
    def needs(self) -> list["_Recipe"]:
        return [view.recipe for view in self.call.inputs if view.recipe] if self.call else []


@dataclass(slots=True)
class _Call:
    """An operator's call, with a `_View` in place of each meta tensor."""

    op: OpOverload
    args: object
    kwargs: dict[str, object]
    inputs: list[_View]
    written: list[_View]  # The inputs that it changes in place.


class Values:
    """Knows how to compute the values of each meta tensor, and how far they can be trusted.

    Recipes are kept by storage, so that views and in-place writes agree with each other.
    """

    def __init__(self) -> None:
        self._latest = WeakKeyDictionary[UntypedStorage, tuple[_Recipe, int]]()

    def adopt(
        self, meta: Tensor, real: Tensor, uncertainty: Uncertainty = Uncertainty.NONE
    ) -> Tensor:
        """Give `meta` the values of `real`, which is not copied until they are needed."""
        source = real.detach()
        return self._fill(meta, uncertainty, lambda window: window.copy_(source))

    def copy_input(self, given: Tensor) -> Tensor:
        """Copy a batch's tensor to meta, with its values, or made-up ones if it has none."""
        meta = without_data(given)
        if not given.is_meta:
            return self.adopt(meta, given)
        if given.is_floating_point() or given.is_complex():
            return self._fill(meta, Uncertainty.NO_FLOATS, _fill_randomly)
        return self._fill(meta, Uncertainty.NO_INTEGERS, _fill_as_padded_mask)

    def assume(self, meta: Tensor, value: bool) -> Tensor:
        return self._fill(meta, Uncertainty.NONE, lambda window: window.fill_(value))

    def uncertainty(self, tensor: Tensor) -> Uncertainty:
        return self._source(tensor)[0].uncertainty if tensor.is_meta else Uncertainty.NONE

    def is_instant(self, tensor: Tensor) -> bool:
        """Whether the exact values are known, and take only milliseconds to compute."""
        recipe, _ = self._source(tensor)
        return not recipe.uncertainty and recipe.cost <= _COMPUTED_LAYERS // 10

    def record(self, call: Operation, result: object) -> None:
        """Note how a call made its results, and what it wrote in place."""
        storages = [tensor.untyped_storage() for tensor in call.tensors]
        made = [
            tensor
            for tensor in tensors_among(result)
            if tensor.is_meta and not any(tensor.untyped_storage() is s for s in storages)
        ]
        written = [tensor for tensor in _written_by(call) if tensor.is_meta]
        if not (outputs := made + written):
            return

        views = {id(t): _view_of(t, *self._source(t)) for t in call.tensors if t.is_meta}
        if call.tensors and call.tensors[0].is_meta and _ignores_first_argument(call):
            views[id(call.tensors[0])].recipe = None
        recipe = _plan(call, outputs[0], [view.recipe for view in views.values() if view.recipe])
        if recipe.fill is None:
            recipe.call = _Call(
                call.op,
                _tensors_to_views(call.args, views),
                {name: _tensors_to_views(value, views) for name, value in call.kwargs.items()},
                inputs=list(views.values()),
                written=[views[id(tensor)] for tensor in written],
            )
        self._set_outputs(recipe, outputs)

    def read(self, tensor: Tensor) -> Tensor:
        """Compute a tensor's values. Check `uncertainty` first: this has no limit on size."""
        if not tensor.is_meta:
            return tensor
        recipe, index = self._source(tensor)
        return _view_of(tensor).window(_compute(recipe)[index]).clone()

    def _source(self, tensor: Tensor) -> tuple[_Recipe, int]:
        """Return the recipe that last wrote to a tensor's storage, and which result that was."""
        storage = tensor.untyped_storage()
        if storage not in self._latest:  # A weight that was made on meta, for example.
            is_scale = tensor.dim() <= 1 and tensor.is_floating_point()  # Or a variance.
            self._fill(tensor, Uncertainty.RANDOM, _fill_with_ones if is_scale else _fill_randomly)
        return self._latest[storage]

    def _fill(
        self, meta: Tensor, uncertainty: Uncertainty, fill: Callable[[Tensor], object]
    ) -> Tensor:
        if meta.numel() > _MOST_ELEMENTS:
            uncertainty |= Uncertainty.TOO_LARGE
        self._set_outputs(_Recipe(uncertainty, fill=fill), [meta])
        return meta

    def _set_outputs(self, recipe: _Recipe, outputs: list[Tensor]) -> None:
        for index, tensor in enumerate(outputs):
            recipe.outputs.append(_view_of(tensor))
            self._latest[tensor.untyped_storage()] = recipe, index


def _view_of(tensor: Tensor, recipe: _Recipe | None = None, index: int = 0) -> _View:
    layout = tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype
    return _View(recipe, index, *layout, tensor.untyped_storage().nbytes())


def _written_by(call: Operation) -> Iterator[Tensor]:
    for position, name in _written_arguments(call.op):
        given = call.args[position] if position < len(call.args) else call.kwargs.get(name)
        yield from tensors_among(given)


@cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def _ignores_first_argument(call: Operation) -> bool:
    if call.name in ("fill_", "zero_", "copy_"):
        return call.tensors[0].nbytes == call.tensors[0].untyped_storage().nbytes()
    return call.name.startswith("new_") or call.name.endswith("_like")


def _tensors_to_views(value: object, views: dict[int, _View]) -> object:
    """Replace each meta tensor, which a recipe would otherwise keep alive, and so on the GPU."""
    if isinstance(value, Tensor):
        return views[id(value)] if value.is_meta else value.detach()
    if isinstance(value, list | tuple):
        return [_tensors_to_views(item, views) for item in value]
    return value


def _plan(call: Operation, output: Tensor, inputs: list[_Recipe]) -> _Recipe:
    """Decide whether an operator will be computed, or random numbers will stand in for it.

    This depends on shapes alone, so a checkpointed block decides the same when it runs again.
    """
    uncertainty, cost, elements = 0, 0, output.numel()  # Plain integers are faster than flags.
    for recipe in inputs:
        uncertainty, cost = uncertainty | int(recipe.uncertainty), max(cost, recipe.cost)
    if (layer_cost := _cost_of_layer(call, elements)) is not None:
        cost += layer_cost
        has_no_use = uncertainty & (Uncertainty.RANDOM | Uncertainty.TOO_LARGE)
        skip = cost > _COMPUTED_LAYERS or bool(has_no_use)
    else:
        cost += 10 * elements
        skip = _is_never_computed(call.name)
    if skip:
        uncertainty, cost = uncertainty & Uncertainty.NO_FLOATS | Uncertainty.RANDOM, 10 * elements
    elif torch.Tag.nondeterministic_seeded in call.op.tags:
        uncertainty |= Uncertainty.RANDOM
    if elements > _MOST_ELEMENTS or cost > _MOST_COST:
        uncertainty |= Uncertainty.TOO_LARGE
    return _Recipe(Uncertainty(uncertainty), cost, _fill_randomly if skip else None)


def _cost_of_layer(call: Operation, elements: int) -> int | None:
    """Return the cost of a product, a convolution or an embedding, and None for anything else."""
    if call.name in _PRODUCTS:
        return elements * call.args[_PRODUCTS[call.name]].size(-1)
    if call.name == "convolution":
        return elements * math.prod(call.args[1].shape[1:])
    return call.args[0].numel() if call.name == "embedding" else None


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
    order = _in_order(target)
    uses = Counter(needed for recipe in order for needed in recipe.needs)
    done: dict[_Recipe, list[Tensor]] = {}
    for recipe in order:
        done[recipe] = recipe.cached or _run(recipe, done)
        for needed in recipe.needs:
            uses[needed] -= 1
            if not uses[needed]:
                del done[needed]
        if sum(flat.nbytes for flat in done[recipe]) <= _CACHED_BYTES:
            recipe.cached, recipe.call = done[recipe], None
    return done[target]


def _in_order(target: _Recipe) -> list[_Recipe]:
    """Sort recipes so that inputs come first. A loop, since chains pass the recursion limit."""
    order, seen, stack = [], set(), [(target, False)]
    while stack:
        recipe, inputs_are_listed = stack.pop()
        if inputs_are_listed:
            order.append(recipe)
        elif recipe not in seen:
            seen.add(recipe)
            stack.append((recipe, True))
            stack += [(needed, False) for needed in recipe.needs]
    return order


def _run(recipe: _Recipe, done: dict[_Recipe, list[Tensor]]) -> list[Tensor]:
    """Follow one recipe, and return the whole storage of each result, as a flat tensor."""
    call, flats = recipe.call, [view.blank() for view in recipe.outputs]
    windows = [view.window(flat) for view, flat in zip(recipe.outputs, flats, strict=True)]
    with _seeded(f"{call and call.op} {windows[0].shape}"):
        if call is None:
            assert recipe.fill
            for window in windows:
                recipe.fill(window)
            return flats
        inputs = {v: done[v.recipe][v.index] if v.recipe else v.blank() for v in call.inputs}
        for view in call.written:  # Earlier readers keep the old values.
            inputs[view] = inputs[view].clone()
        arguments = tree_map_only(_View, lambda v: v.window(inputs[v]), (call.args, call.kwargs))
        results = tensors_among(run_on_cpu(Operation(call.op, *arguments)))
    made = len(flats) - len(call.written)
    for window, result in zip(windows[:made], results, strict=False):
        if window.shape == result.shape:  # CPU kernels omit some statistics.
            window.copy_(result)
    return flats[:made] + [inputs[view] for view in call.written]


def run_on_cpu(call: Operation) -> object:
    """Run a call on real tensors, with halves widened, since many CPU kernels lack them."""
    args, kwargs = call.args, dict(call.kwargs)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    if "generator" in kwargs:  # The user's own must not move.
        kwargs["generator"] = None
    if call.name in ("_softmax", "_log_softmax"):
        args = [*args[:2], False]  # Only CUDA widens inside the kernel.
    if not call.op._schema.is_mutable:
        args = tree_map_only(Tensor, lambda t: t.float() if t.dtype in _HALVES else t, args)
    return call.op(*args, **kwargs)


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
