"""Measuring the tensors that are alive: `track`. A prediction's `Tracer` extends its `Tracker`."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers.memory.events import Event, describe_bytes, describe_split, split_at_peak, timeline

# The arguments of a call that a hook passes on.
Args = tuple[object, ...]
Kwargs = dict[str, object]

_WEIGHTS = ("parameters", "gathered parameters")
_WRAPS_PYTHON_DATA = torch.ops.aten.lift_fresh.default  # `torch.tensor([...])` appears only so.
_WRAPS_A_STORAGE = torch.ops.aten.set_.source_Storage  # `deepcopy` does that to the original.


class Operation:
    """One call of a PyTorch operator, as a dispatch mode sees it."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.name: str = op.overloadpacket.__name__
        self.tensors = tensors_among(*args, *kwargs.values())

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "Operation":
        """Return the same call, with each tensor replaced by `convert(tensor)`."""
        return Operation(self.op, *tree_map_only(Tensor, convert, (self.args, self.kwargs)))


def tensors_among(*values: object) -> list[Tensor]:
    """List the tensors among an operator's arguments or results, faster than `tree_leaves`."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += tensors_among(*value)
    return found


class Usage:
    """Measured bytes of tensors, unrounded. Scratch memory inside a kernel is not seen."""

    def __init__(self) -> None:
        # The fields of each `Event` but its kind. That is often known only later, as for a
        # gradient, and so is kept apart, by the tensor's number.
        self._log: list[tuple[int, int, str, str, int]] = []
        self._kinds: list[str] = []

    @property
    def events(self) -> list[Event]:
        return [
            Event(tensor, nbytes, self._kinds[tensor], phase, op, step)
            for tensor, nbytes, phase, op, step in self._log
        ]

    @property
    def peak(self) -> int:
        return sum(self.by_kind.values())

    @property
    def current(self) -> int:
        """The bytes alive now, or at the end of the block once it has ended."""
        return sum(entry[1] for entry in self._log)

    @property
    def by_kind(self) -> dict[str, int]:
        return split_at_peak(self.events)

    @property
    def timeline(self) -> dict[str, list[int]]:
        return timeline(self.events)

    def __repr__(self) -> str:
        return f"Measured peak: {describe_bytes(self.peak)}{describe_split(self.by_kind)}"


@contextmanager
def track(*existing: object) -> Iterator[Usage]:
    """Measure the tensors made in the block, and those of the given modules, optimizers, tensors.

    The result has `peak` and `current` in bytes, `by_kind` at the peak, `events` and `timeline`.
    """
    tracker = Tracker()
    with tracker._hooks:
        for thing in existing:
            tracker.follow(thing)
        with tracker:
            yield tracker.usage


class Tracker(TorchDispatchMode):
    """Logs each storage that an operator makes, and its release.

    Memory belongs to storages, and not to tensors: a view makes none, and keeps its base's alive.
    A weak reference to each storage tells the moment of its release.

    Attributes:
        phase: "start", "forward", "backward" or "optimizer".
        step: The optimizer step that is under way, from 1.
        optimizers: Those that have made a step, in order.
    """

    counts_meta = False  # Whether it counts only meta storages, or only all others.

    def __init__(self) -> None:
        super().__init__()
        self.usage = Usage()
        self.phase, self.step = "start", 1
        self.optimizers: list[Optimizer] = []
        self._step_has_ended = self._in_optimizer = False
        # By the id of a storage: its number in the log, its bytes, and the weak reference.
        self._live: dict[int, tuple[int, int, weakref.ref[UntypedStorage]]] = {}
        self._kind_before_resize = weakref.WeakKeyDictionary[UntypedStorage, str]()
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        self.phase = "forward"
        stock_resize = UntypedStorage.resize_

        def resize(storage: UntypedStorage, nbytes: int) -> object:
            result = stock_resize(storage, nbytes)
            self._log_resize(storage)
            return result

        # FSDP frees and refills parameters this way, and no operator is dispatched for it.
        self._hooks.enter_context(patch.object(UntypedStorage, "resize_", resize))
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._hooks.close()
        self._live.clear()

    def __torch_dispatch__(
        self, op: OpOverload, types: tuple[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        call = Operation(op, args, kwargs or {})
        if op.namespace == "profiler":
            return call.run()
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # A DTensor then calls the operator again, on its local shard.
        # A DTensor works out shapes on fake tensors, which have meta storages too.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return call.run()
        with torch._C.DisableTorchFunction():  # A function mode has seen this call already.
            return self._dispatch(call)

    def _dispatch(self, call: Operation) -> object:
        self._update_phase()
        inputs = self._storages(call.tensors)
        result = call.run()
        self._log_results(call, inputs, result)
        return result

    def _update_phase(self) -> None:
        # A step ends at the next operator, so that `zero_grad` belongs to the step before it.
        if self._step_has_ended:
            self.step, self._step_has_ended = self.step + 1, False
            if not self._in_optimizer:
                self.phase = "forward"
        if self.phase != "optimizer":
            self.phase = "backward" if is_in_backward() else "forward"

    def end_step(self) -> None:
        """Make the next operator begin a new step."""
        self._step_has_ended = True

    @property
    def steps_made(self) -> int:
        return self.step - 1 + self._step_has_ended

    def follow(self, thing: object) -> None:
        """Count what a module, an optimizer or some tensors hold, now and later."""
        if isinstance(thing, nn.Module):
            attributes = [
                value
                for module in thing.modules()
                for value in vars(module).values()
                if not isinstance(value, dict) or value  # Each module has a dozen empty dicts.
            ]
            self.count(attributes, "buffers")
            self._follow_parameters(list(thing.parameters()))
        elif isinstance(thing, Optimizer):
            self._follow_parameters(parameters_of(thing))
            self.count(list(thing.state.values()), "optimizer")
            self._hooks.enter_context(thing.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(thing.register_step_post_hook(self._after_step))
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(thing)):
            for storage in self._storages(tree_leaves(thing)):
                self._log_storage(storage, "inputs")
        else:
            raise TypeError(
                f"track counts modules, optimizers and tensors, not a {type(thing).__name__}"
            )

    def count(self, tensors: object, kind: str) -> None:
        """Count the tensors in any lists or dicts, if they are not yet, and call them `kind`."""
        for storage in self._storages(tree_leaves(tensors)):
            self._log_storage(storage, kind)
            if id(storage) in self._live:
                self.usage._kinds[self._live[id(storage)][0]] = kind

    def _follow_parameters(self, parameters: Sequence[Tensor]) -> None:
        def count_gradient(parameter: Tensor) -> None:
            self.count(parameter.grad, "gradients")

        self.count(parameters, "parameters")
        self.count([parameter.grad for parameter in parameters], "gradients")
        for parameter in parameters:
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(count_gradient)
                self._hooks.enter_context(hook)

    def _before_step(self, *_: object) -> None:
        self.phase, self._in_optimizer = "optimizer", True

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.count(list(optimizer.state.values()), "optimizer")
        self._in_optimizer = False
        # With several optimizers, as in a GAN, a step is one turn of the first.
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        if optimizer is self.optimizers[0]:
            self.end_step()
        else:
            self.phase = "forward"

    def _storages(self, values: Iterable[object]) -> list[UntypedStorage]:
        """List the storages that hold the tensors among `values`, if this tracker counts them."""
        found = []
        for tensor in values:
            if not isinstance(tensor, Tensor):
                continue
            if is_traceable_wrapper_subclass_type(type(tensor)):  # A DTensor holds its shard.
                names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
                found += self._storages(getattr(tensor, name) for name in names)
            elif tensor.is_sparse:
                found += self._storages([tensor._indices(), tensor._values()])
            elif tensor.layout == torch.strided and self._counts(tensor.untyped_storage()):
                found.append(tensor.untyped_storage())
        return found

    def _counts(self, storage: UntypedStorage) -> bool:
        # The storage is asked, since a fake tensor claims a device and has a meta storage.
        return (storage.device.type == "meta") == self.counts_meta

    def _kind_of(self, storage: UntypedStorage) -> str | None:
        entry = self._live.get(id(storage))
        return self.usage._kinds[entry[0]] if entry else None

    def _log_results(
        self, call: Operation, inputs: list[UntypedStorage], result: object, kind: str = ""
    ) -> None:
        """Log the storages that a call made or resized. Without a `kind`, the phase decides it."""
        kind = kind or ("activations" if self.phase == "forward" else "temporaries")
        if call.name == "_to_copy" and any(self._kind_of(each) in _WEIGHTS for each in inputs):
            kind = "weight casts"
        # A view or an in-place result has the storage of an input, which may not be ours to count.
        existed = set() if call.op is _WRAPS_PYTHON_DATA else set(map(id, inputs))
        if call.op is _WRAPS_A_STORAGE:
            existed.add(id(call.args[1]))
        for storage in self._storages(tensors_among(result)):
            if id(storage) in self._live or id(storage) not in existed:
                self._log_storage(storage, kind, call.name)
        if call.name == "resize_storage_bytes_":  # Compiled code's form of `storage.resize_`.
            self._log_resize(call.args[0].untyped_storage())

    def _log_resize(self, storage: UntypedStorage) -> None:
        """Log a storage's new size. One that is emptied and filled again keeps its kind."""
        if self._counts(storage):
            kind = self._kind_of(storage) or self._kind_before_resize.get(storage, "temporaries")
            self._kind_before_resize[storage] = kind
            self._log_storage(storage, kind, "resize_")

    def _log_storage(self, storage: UntypedStorage, kind: str, op: str = "") -> None:
        """Log a storage, unless it is in the log with this size already."""
        key, size = id(storage), storage.nbytes()
        if key in self._live:
            if self._live[key][1] == size:
                return
            self._log_release(key)
        if size:
            number = len(self.usage._kinds)
            self._live[key] = number, size, weakref.ref(storage, partial(self._log_release, key))
            self.usage._kinds.append(kind)
            self.usage._log.append((number, size, self.phase, op, self.step))

    def _log_release(self, key: int, _reference: object = None) -> None:
        number, size, _ = self._live.pop(key)
        self.usage._log.append((number, -size, self.phase, "", self.step))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"]]
