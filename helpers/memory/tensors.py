"""Counting the tensors that are alive: `track`, and the `Tracker` that `predict` uses too."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

from helpers.memory.calls import Call, describe
from helpers.memory.events import Event, describe_bytes, describe_split, split_at_peak, timeline
from helpers.memory.meta_cuda.shapes import tensor_arguments, tensors_in

_DEFAULT_KINDS = {"forward": "activations", "backward": "temporaries", "optimizer": "temporaries"}
_WEIGHTS = ("parameters", "gathered parameters")
_WRAPS_PYTHON_DATA = torch.ops.aten.lift_fresh.default  # `torch.tensor([...])` appears only so.
_WRAPS_A_STORAGE = torch.ops.aten.set_.source_Storage  # `deepcopy` does that to the original.


class EnoughSteps(BaseException):
    """Stops a user's loop. It is no `Exception`, so that the loop's own `except` lets it pass."""


@dataclass
class Usage:
    """Measured bytes of tensors, unrounded. Scratch memory inside a kernel is not seen."""

    _log: list[tuple[int, int, str, str, int]] = field(default_factory=list)
    _kinds: list[str] = field(default_factory=list)  # A kind is often known only afterwards.

    @property
    def events(self) -> list[Event]:
        return [Event(key, size, self._kinds[key], *rest) for key, size, *rest in self._log]  # type: ignore[arg-type]

    @property
    def peak(self) -> int:
        return max(accumulate(entry[1] for entry in self._log), default=0)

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


class Tracker(TorchDispatchMode):
    """Logs each storage that an operator makes, and its release. A view makes none."""

    def __init__(self, meta: bool = False, watched: frozenset[str] = frozenset()) -> None:
        super().__init__()
        self.usage = Usage()
        self.calls: list[Call] = []  # Those of the operators that `watched` names.
        self._watched = watched
        self._emptied: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.run: Callable[[Any, Any, Any], Any] = lambda op, args, kwargs: op(*args, **kwargs)
        self.phase, self.step = "start", 1
        self.last_step: int | None = None  # The first operator after it raises `EnoughSteps`.
        self._stepped = self._paused = self._in_optimizer = False
        self.optimizers: list[Optimizer] = []  # Those that have made a step, in order.
        self._on_host: weakref.WeakSet[Any] = weakref.WeakSet()
        self._meta = meta
        self._live: dict[int, tuple[int, int, weakref.ref[Any]]] = {}  # id: number, bytes, guard
        self._hooks = ExitStack()

    def __enter__(self) -> "Tracker":
        self.phase = "forward"
        stock_resize = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, nbytes: int) -> Any:
            """Resize a storage, and log its new size."""
            # FSDP frees and refills parameters this way, and no operator is dispatched.
            result = stock_resize(storage, nbytes)
            self._resized(storage)
            return result

        self._hooks.enter_context(patch.object(torch.UntypedStorage, "resize_", resize))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._hooks.close()
        self._live.clear()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # A DTensor then calls the operator again, on its local shard.
        # A DTensor works out shapes on fake tensors, which have meta storages too.
        if self._paused or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # A function mode has seen this call already.
            return self._dispatch(op, args, kwargs)

    def _dispatch(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        self._update_phase()
        name, kind = op.overloadpacket.__name__, _DEFAULT_KINDS[self.phase]
        inputs = list(self._storages_of(tensor_arguments((*args, *kwargs.values()))))
        given = set() if op is _WRAPS_PYTHON_DATA else set(map(id, inputs))
        if op is _WRAPS_A_STORAGE:
            given.add(id(args[1]))
        if name == "_to_copy" and any(storage in self._on_host for storage in inputs):
            kind = "inputs"
        elif self._meta and not op.is_view and name != "empty_like":  # As in `to_empty`.
            for storage in inputs:  # A meta tensor from outside, such as a teacher's weight.
                if id(storage) not in self._live:
                    self._on_host.discard(storage)
                    self._note(storage, "inputs", "")
        if name == "_to_copy" and any(self._kind_of(key) in _WEIGHTS for key in given):
            kind = "weight casts"

        result = self.run(op, args, kwargs)
        start = len(self.usage._log)
        for storage in self._storages_of(tensor_arguments([result])):
            if id(storage) in self._live or id(storage) not in given:
                self._note(storage, kind, name)
        if name == "resize_storage_bytes_":  # Compiled code's form of `storage.resize_`.
            self._resized(args[0].untyped_storage())
        if name in self._watched and given:
            self._log_call(op, args, kwargs, result, start)
        return result

    def _update_phase(self) -> None:
        if self._stepped:  # Not before, so that `zero_grad` belongs to the step that it ends.
            if self.step == self.last_step:
                self._live.clear()
                raise EnoughSteps
            if not self._in_optimizer:
                self.phase = "forward"
            self.step, self._stepped = self.step + 1, False
        if self.phase != "optimizer":
            self.phase = "forward" if torch._C._current_graph_task_id() == -1 else "backward"

    def end_step(self) -> None:
        """The next operator begins a new step."""
        self._stepped = True

    @property
    def steps_made(self) -> int:
        return self.step - 1 + self._stepped

    def make_on_host(self, make: Callable[[], Any], find: Callable[[Any], Any] = tensors_in) -> Any:
        """Make meta tensors that stand for CPU tensors. Each counts once an operator uses it."""
        was_paused, self._paused = self._paused, True
        try:
            made = make()
            self._on_host.update(self._storages(find(made)))
        finally:
            self._paused = was_paused
        return made

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_meta and tensor.untyped_storage() in self._on_host

    def _log_call(self, op: OpOverload, args: Any, kwargs: Any, result: Any, start: int) -> None:
        rest = op._schema.arguments[len(args) :]
        inputs = describe([*args, *(kwargs.get(a.name, a.default_value) for a in rest)])
        results = describe(result if isinstance(result, tuple) else [result])
        name, stop = op.overloadpacket.__name__, len(self.usage._log)
        self.calls.append(Call(name, inputs, results, start, stop, self.phase, self.step))

    def _resized(self, storage: torch.UntypedStorage) -> None:
        if (storage.device.type == "meta") != self._meta:
            return
        kind = self._kind_of(id(storage)) or self._emptied.get(storage) or "temporaries"
        self._emptied[storage] = kind  # So that it has the same kind when it is filled again.
        self._note(storage, kind, "resize_")

    def count(self, tensors: Any, kind: str) -> None:
        """Count these tensors, if they are not counted yet, and call them `kind`."""
        for storage in self._storages(tensors):
            if storage not in self._on_host:
                self._note(storage, kind, "")
            if id(storage) in self._live:
                self.usage._kinds[self._live[id(storage)][0]] = kind

    def follow(self, thing: Any) -> None:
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
            self._follow_parameters([p for group in thing.param_groups for p in group["params"]])
            self.count(list(thing.state.values()), "optimizer")
            self._hooks.enter_context(thing.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(thing.register_step_post_hook(self._after_step))
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(thing)):
            uncounted = (s for s in self._storages(thing) if id(s) not in self._live)
            for storage in uncounted:
                self._note(storage, "inputs", "")
        else:
            raise TypeError(
                f"track counts modules, optimizers and tensors, not a {type(thing).__name__}"
            )

    def _follow_parameters(self, parameters: list[Any]) -> None:
        self.count(parameters, "parameters")
        self.count([parameter.grad for parameter in parameters], "gradients")
        for parameter in parameters:
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(self._after_gradient)
                self._hooks.enter_context(hook)

    def _after_gradient(self, parameter: Tensor) -> None:
        self.count(parameter.grad, "gradients")

    def _before_step(self, *_: Any) -> None:
        self.phase, self._in_optimizer = "optimizer", True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.count(list(optimizer.state.values()), "optimizer")
        self._in_optimizer = False
        # With several optimizers, as in a GAN, a step is one turn of the first.
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        if optimizer is self.optimizers[0]:
            self.end_step()
        else:
            self.phase = "forward"

    def _kind_of(self, key: int) -> str | None:
        return self.usage._kinds[self._live[key][0]] if key in self._live else None

    def _storages(self, value: Any) -> Iterator[torch.UntypedStorage]:
        leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
        return self._storages_of([leaf for leaf in leaves if isinstance(leaf, Tensor)])

    def _storages_of(self, tensors: list[Tensor]) -> Iterator[torch.UntypedStorage]:
        for tensor in tensors:
            if is_traceable_wrapper_subclass_type(type(tensor)):  # A DTensor holds its shard.
                names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
                yield from self._storages([getattr(tensor, name) for name in names])
            elif tensor.is_sparse:
                yield from self._storages([tensor._indices(), tensor._values()])
            elif tensor.layout == torch.strided:
                # Ask the storage: DTensor works out shapes on fake tensors that claim a device.
                storage = tensor.untyped_storage()
                if (storage.device.type == "meta") == self._meta:
                    yield storage

    def _note(self, storage: torch.UntypedStorage, kind: str, op: str) -> None:
        key, size = id(storage), storage.nbytes()
        if key in self._live:
            if self._live[key][1] == size:
                return
            self._release(key)  # It was resized.
        if size:
            number = len(self.usage._kinds)
            self._live[key] = number, size, weakref.ref(storage, partial(self._release, key))
            self.usage._kinds.append(kind)
            self.usage._log.append((number, size, self.phase, op, self.step))

    def _release(self, key: int, _: Any = None) -> None:
        number, size, _ = self._live.pop(key)
        self.usage._log.append((number, -size, self.phase, "", self.step))


@contextmanager
def track(*existing: Any) -> Iterator[Usage]:
    """Measure the tensors made in the block, and those of the given modules, optimizers, tensors.

    The result has `peak` and `current` in bytes, `by_kind` at the peak, `events` and `timeline`.
    """
    tracker = Tracker()
    with tracker._hooks:
        for thing in existing:
            tracker.follow(thing)
        with tracker:
            yield tracker.usage
