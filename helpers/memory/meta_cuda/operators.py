"""Running one operator of a traced step: on shapes if they are enough, and otherwise on values."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from helpers.memory.meta_cuda.notes import Notes, PredictionError, current_line
from helpers.memory.meta_cuda.shape_rules import run_on_shapes
from helpers.memory.meta_cuda.shapes import without_data
from helpers.memory.meta_cuda.values import Uncertainty, Values, run_on_cpu
from helpers.memory.tracking import Operation, tensors_among

_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # type: ignore[attr-defined]
_NO_BATCH = Uncertainty.NO_FLOATS | Uncertainty.NO_INTEGERS


class Runner:
    """Runs each operator of a traced step. The `Tracer` passes them here.

    A tensor with data that meets meta tensors, such as a loss's class weights, is taken to be on
    the GPU, and is reported to `on_upload`.

    Attributes:
        in_optimizer: An optimizer reads values, but its shapes never depend on them.
        stand_in: What the step is told when it reads an integer that cannot be computed. Most such
            integers only go to a log. A second trace, with another stand-in, shows whether they do.
        unread_integers: Each line that read one, with the reason.
        used_values: Whether anything but shapes decided what the step allocates.
    """

    def __init__(self, stand_in: int, notes: Notes, on_upload: Callable[[Tensor], None]) -> None:
        self.stand_in, self._notes, self._on_upload = stand_in, notes, on_upload
        self.values = Values()
        self.in_optimizer = self.used_values = False
        self.unread_integers: dict[str, str] = {}
        self._uploads = WeakKeyDictionary[UntypedStorage, Tensor]()

    def run(self, call: Operation) -> object:
        op, name, args, target = call.op, call.name, call.args, call.kwargs.get("device")
        on_meta = [tensor.is_meta for tensor in call.tensors]
        if not any(on_meta) and (target is None or target.type != "meta"):
            return call.run()
        if op.namespace == "c10d":
            return _skip_collective(call, self.values)
        # `EmbeddingBag`'s meta rule fails before it returns its sparse gradient.
        makes_sparse = name == "_embedding_bag_backward" and args[10]
        if makes_sparse or name.startswith("_sparse") or any(t.is_sparse for t in call.tensors):
            raise _sparse(name)
        if name.startswith(("_fused_", "_foreach_")) and name.endswith("_"):
            return None  # In place, so there is nothing to count.
        if name == "_local_scalar_dense":  # `.item()`
            return 1.0 if self.in_optimizer else self._copy_to_host(args[0]).item()
        if name == "_to_copy" and target is not None and target.type == "cpu":
            return op(self._copy_to_host(args[0]), **call.kwargs)
        if name == "_pack_padded_sequence":  # Its lengths stay on the CPU.
            return op(args[0], self._read(args[1], "`pack_padded_sequence`"), *args[2:])
        if not all(on_meta) and name not in ("_to_copy", "copy_"):
            call = call.with_tensors(self._upload)

        try:
            result = self._run_on_shapes(call)
        except PredictionError:
            raise
        except (RuntimeError, TypeError) as error:
            needs_data = _NEEDS_DATA & set(op.tags) or "meta tensor" in str(error)
            if needs_data or isinstance(error, NotImplementedError) or name == "nms":
                return self._run_on_values(call)
            raise
        if any(tensor.is_sparse for tensor in tensors_among(result)):
            raise _sparse(name)
        # A tensor without a recipe gets random values, which will do for gradients.
        if not (op.is_view or self.in_optimizer or name.endswith("_backward")):
            self.values.record(call, result)
        return result

    def _run_on_shapes(self, call: Operation) -> object:
        # For these two only the mask's values matter, not those of the tensor that it selects from.
        if call.name == "index" and any(map(_is_mask, call.args[1])):
            indices = []
            for index in call.args[1]:
                if _is_mask(index):  # It stands for one list of positions in each dimension.
                    indices += [self._selection(index, torch.long)] * index.dim()
                else:
                    indices.append(index)
            return call.op(call.args[0], indices)
        if call.name == "masked_select":
            x, mask = call.args[:2]
            shape = torch.broadcast_shapes(x.shape, mask.shape)
            return self._selection(mask.expand(shape), x.dtype)
        return run_on_shapes(call)

    def _selection(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        selected = int(self._read(mask, "indexing with a mask").count_nonzero())
        return torch.empty(selected, dtype=dtype, device="meta")

    def _run_on_values(self, call: Operation) -> object:
        """Compute an operator's inputs, run it on the CPU, and bring its results back to meta."""
        uncertainty = Uncertainty.NONE
        for tensor in call.tensors:
            uncertainty |= self.values.uncertainty(tensor)
        is_branch = call.name in ("equal", "allclose")
        computed = call.with_tensors(lambda t: self._read(t, f"`{call.name}`", is_branch))
        try:
            result = run_on_cpu(computed)
        except NotImplementedError:
            raise PredictionError(
                f"`{call.name}` has no rule for shapes alone, and no CPU kernel. Replace it with "
                "plain PyTorch for the prediction, or give it a rule with "
                "`torch.library.register_fake`"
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
            self._notes.add("Assumed: the batch's masks, which have no values, hold padding")
        if uncertainty & ~Uncertainty.RANDOM:
            raise PredictionError(f"{what} needs the data, {_why_unknown(uncertainty)}")
        if uncertainty:
            self._notes.add(
                "Estimate: the step reads values that training decides, "
                "and random numbers stood in for them"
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
        self._notes.add("Assumed: a value that was not computed only goes to a log")
        return _filled(tensor, 1)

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
            self._on_upload(self._uploads[storage])
            if whole.numel() <= 2**22:  # A copy, since a reference would keep the storage alive.
                self.values.adopt(self._uploads[storage], whole.clone())
        flat = self._uploads[storage].view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _skip_collective(call: Operation, values: Values) -> object:
    """Answer for a collective on meta tensors. It writes only into tensors that exist already."""
    if call.name in ("allgather_", "_allgather_base_"):
        # Every rank is taken to send what this one does. Code often gathers sizes, and reads them.
        mine = tensors_among(call.args[1])[0]
        for output in tensors_among(call.args[0]):
            copies = output.numel() // max(mine.numel(), 1)
            rows = output.view(copies, *mine.shape) if copies > 1 else output
            values.record(Operation(torch.ops.aten.copy_.default, (rows, mine), {}), rows)
    work = torch._C._distributed_c10d.FakeWork().boxed()  # type: ignore[attr-defined]
    # A collective returns nothing, or its `Work`, or its outputs and its `Work`.
    return [None, work, (call.args[0], work)][len(call.op._schema.returns)]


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
