"""Running one operator of a traced step: on shapes if they are enough, and otherwise on values."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from helpers.memory.meta_cuda import groups
from helpers.memory.meta_cuda.cuda_rules import CUDA_RULES
from helpers.memory.meta_cuda.shapes import (
    PredictionError,
    run_on_shapes,
    tensor_arguments,
    without_data,
)
from helpers.memory.meta_cuda.step_lines import current_line
from helpers.memory.meta_cuda.values import Uncertainty, Values, run_on_cpu

aten = torch.ops.aten
_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # type: ignore[attr-defined]
_NO_BATCH = Uncertainty.NO_FLOATS | Uncertainty.NO_INTEGERS


class Runner:
    """Runs each operator of a traced step. The `Tracker` passes them here.

    A tensor with data that meets meta tensors, such as a loss's class weights, is taken to be on
    the GPU, and is reported to `on_upload`.

    Attributes:
        in_optimizer: An optimizer reads values, but its shapes never depend on them.
        stand_in: What the step is told when it reads an integer that cannot be computed.
        unread_integers: Each line that did so, with the reason.
        notes: What was assumed, for the report.
        used_values: Whether anything but shapes decided what the step allocates.
    """

    def __init__(self, stand_in: int) -> None:
        self.values = Values()
        self.in_optimizer = self.used_values = False
        self.stand_in = stand_in
        self.unread_integers: dict[str, str] = {}
        self.notes: dict[str, str] = {}  # By topic, so that each is said once.
        self.on_upload: Callable[[Tensor], None] = lambda _: None
        self._uploads: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def __call__(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        tensors = tensor_arguments((*args, *kwargs.values()))
        target = kwargs.get("device")
        on_meta = [tensor.is_meta for tensor in tensors]
        if not any(on_meta) and (target is None or target.type != "meta"):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return groups.skip_collective(op, args, self.values)
        # `EmbeddingBag`'s meta rule fails before it returns its sparse gradient.
        makes_sparse = name.startswith("_sparse") or (
            name == "_embedding_bag_backward" and args[10]
        )
        if makes_sparse or any(tensor.is_sparse for tensor in tensors):
            raise _sparse(name)
        if name.startswith(("_fused_", "_foreach_")) and name.endswith("_"):
            return None  # In place, so there is nothing to count.
        if name == "_local_scalar_dense":
            return 1.0 if self.in_optimizer else self._copy_to_host(args[0]).item()
        if name == "_to_copy" and target is not None and target.type == "cpu":
            return op(self._copy_to_host(args[0]), **kwargs)
        if name == "_pack_padded_sequence":  # Its lengths stay on the CPU.
            self.used_values = True
            return op(args[0], self._read(args[1], "`pack_padded_sequence`"), *args[2:])
        if not all(on_meta) and name not in ("_to_copy", "copy_"):
            args, kwargs = tree_map_only(Tensor, self._upload, (args, kwargs))

        try:
            result = self._run(op, name, args, kwargs)
        except PredictionError:
            raise
        except (RuntimeError, TypeError) as error:
            needs_data = _NEEDS_DATA & set(op.tags) or "meta tensor" in str(error)
            if needs_data or isinstance(error, NotImplementedError) or name == "nms":
                return self._run_on_values(op, name, args, kwargs)
            raise
        if any(tensor.is_sparse for tensor in tensor_arguments([result])):
            raise _sparse(name)
        # A tensor without a recipe gets random values, which will do for gradients.
        if not (op.is_view or self.in_optimizer or name.endswith("_backward")):
            self.values.record(op, args, kwargs, result)
        return result

    def _run(self, op: OpOverload, name: str, args: Any, kwargs: Any) -> Any:
        # For these two only the mask's values matter, not those of the tensor that it selects from.
        if name == "index" and any(map(_is_mask, args[1])):
            indices: list[Any] = []
            for index in args[1]:
                if _is_mask(index):
                    indices += [self._selection(index, torch.long)] * index.dim()
                else:
                    indices.append(index)
            return op(args[0], indices)
        if name == "masked_select":
            shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
            return self._selection(args[1].expand(shape), args[0].dtype)
        return CUDA_RULES.get(name, run_on_shapes)(op, args, kwargs)

    def _selection(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        selected = int(self._read(mask, "indexing with a mask").count_nonzero())
        return torch.empty(selected, dtype=dtype, device="meta")

    def _run_on_values(self, op: OpOverload, name: str, args: Any, kwargs: Any) -> Any:
        uncertainty = Uncertainty.NONE
        for tensor in tensor_arguments((*args, *kwargs.values())):
            uncertainty |= self.values.uncertainty(tensor)
        is_branch = name in ("equal", "allclose")
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: self._read(tensor, f"`{name}`", is_branch), (args, kwargs)
        )
        try:
            result = run_on_cpu(op, args, kwargs)
        except NotImplementedError:
            raise PredictionError(
                f"`{name}` has no rule for shapes alone, and no CPU kernel. Replace it with plain "
                "PyTorch for the prediction, or give it a rule with `torch.library.register_fake`"
            ) from None
        return tree_map_only(
            Tensor, lambda t: self.values.adopt(without_data(t), t, uncertainty), result
        )

    def _read(self, tensor: Tensor, what: str, is_branch: bool = False) -> Tensor:
        """Compute values that decide a shape or a branch, or refuse."""
        self.used_values = True
        uncertainty = self.values.uncertainty(tensor)
        if is_branch and uncertainty & _NO_BATCH == Uncertainty.NO_INTEGERS:
            uncertainty &= ~Uncertainty.NO_INTEGERS
            self.note("mask", "Assumed: the batch's masks, which have no values, hold padding")
        if uncertainty & ~Uncertainty.RANDOM:
            raise PredictionError(f"{what} needs the data, {_why_unknown(uncertainty)}")
        if uncertainty:
            self.note(
                "random",
                "Estimate: the step reads values that training decides, "
                "and random numbers stood in for them",
            )
        return self.values.read(tensor)

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        """Return the values that `.item()`, `.cpu()` or `.tolist()` gets, or stand-ins for them."""
        # Most such values only go to a log.
        uncertainty = self.values.uncertainty(tensor)
        self.used_values = self.used_values or tensor.dim() > 0  # A list has a length to read.
        if tensor.dtype == torch.bool and tensor.numel() == 1:
            return self._read(tensor, "an `if` on a tensor", is_branch=True)
        if not tensor.is_floating_point():
            if not uncertainty & ~Uncertainty.RANDOM:
                return self._read(tensor, "`.item()`")
            self.unread_integers.setdefault(current_line(), _why_unknown(uncertainty))
            return _filled(tensor, self.stand_in)

        if self.values.is_instant(tensor):
            try:
                values = self.values.read(tensor)
            except (RuntimeError, IndexError):  # Labels from `torch.empty` are out of range.
                pass
            else:
                if values.isfinite().all():
                    self.used_values = True
                    return values
        self.note("float", "Assumed: a value that was not computed only goes to a log")
        return _filled(tensor, 1)

    def note(self, topic: str, sentence: str) -> None:
        if topic not in self.notes:
            line = current_line()
            self.notes[topic] = f"{sentence}, at {line}." if line else f"{sentence}."

    def _upload(self, tensor: Tensor) -> Tensor:
        """Return the meta tensor that stands for a real tensor's copy on the GPU."""
        if tensor.is_meta:
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():
            raise PredictionError(
                "it uses a trainable tensor from outside the model. Make that a part of the model, "
                "and have the loss use the model that it is given. If it is frozen, call "
                "`requires_grad_(False)` on it"
            )
        if not tensor.dim():
            return tensor  # CUDA's kernels take a CPU scalar as it is.
        # The whole storage, so that a weight and its transpose count once, while the weight lives.
        storage = tensor.untyped_storage()
        if storage not in self._uploads:
            whole = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            self._uploads[storage] = without_data(whole.detach())
            self.on_upload(self._uploads[storage])
            if whole.numel() <= 2**22:  # A copy, since a reference would keep the storage alive.
                self.values.adopt(self._uploads[storage], whole.clone())
        flat = self._uploads[storage].view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _sparse(name: str) -> PredictionError:
    return PredictionError(
        f"`{name}` works on a sparse tensor, whose size depends on the data. "
        "Predict with dense tensors (`sparse=False`) instead"
    )


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _filled(tensor: Tensor, value: int) -> Tensor:
    return torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _why_unknown(uncertainty: Uncertainty) -> str:
    if uncertainty & _NO_BATCH:
        return (
            "and the batch is on the meta device, where it has none. "
            "Pass a batch with real values; the model can stay on meta"
        )
    return (
        "and that is too much to compute on the CPU. Predict a smaller batch, or write this line "
        "with fixed shapes, for example with `torch.where`"
    )
