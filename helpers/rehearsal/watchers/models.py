"""Watching forward and backward passes."""

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from wrapt import register_post_import_hook

from helpers.findings.rules import BatchNorm, custom_batchnorm_class
from helpers.rehearsal import events
from helpers.rehearsal.watchers.first_step import FirstStep
from helpers.rehearsal.watchers.placement import places_of
from helpers.rehearsal.watchers.state import Training, plain_name, users_line
from helpers.usercode.patching import Stock
from helpers.usercode.tensors import describe_rows, is_plain, local_part, tensors_in

MOST_BACKWARDS = 300  # Without an optimizer step. A script may never make one.
# Module -> what a script calls there to split its model, so that ranks share a batch.
_MODEL_PARALLEL = {
    "torch.distributed.tensor.parallel": "parallelize_module",
    "torch.distributed.pipelining.stage": "_PipelineStageBase.__init__",
}


class Models:
    """Patches module calls and `backward`, and sends one `Backward` event for each pass."""

    def __init__(self, training: Training, first_step: FirstStep) -> None:
        self._training, self._first_step = training, first_step
        self._forward: events.Forward | None = None
        self._inputs: object = None
        self._ids: torch.Tensor | None = None  # Token ids whose padding only the loss can show.
        self._mask: object = None  # The latest `attention_mask` of this call.
        self._embedding: object = None  # The size of the table that looks its tokens up.
        patches = training.patches
        # Not a global forward hook, which would miss the inputs of `model(**batch)`.
        patches.wrap(nn.Module, "__call__", self._call)
        for wrapper in (DistributedDataParallel, nn.DataParallel):
            patches.wrap(wrapper, "forward", self._forward_directly)
        patches.before(nn.DataParallel, "parallel_apply", self._see_chunks)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.before(nn.functional, "cross_entropy", self._see_cross_entropy)
        training.observe_calls(Join, "__enter__", "join")

        def watch_splitting(module: ModuleType) -> None:
            owner, _, name = _MODEL_PARALLEL[module.__name__].rpartition(".")
            training.observe_calls(getattr(module, owner, module), name, "model parallel")

        for name in _MODEL_PARALLEL:
            register_post_import_hook(watch_splitting, name)

    def _see_cross_entropy(self, *args: object, **kwargs: Any) -> None:
        if tensors_in((args, kwargs))[0].shape[1:2] == (1,):
            self._training.observe("single logit")
        targets = args[1] if args[1:] else kwargs.get("target")
        self._count_targets(targets, kwargs.get("ignore_index", -100))

    def _count_targets(self, targets: object, ignored_id: int) -> None:
        """Count padding from the targets that the loss ignores, if there was no attention mask."""
        ids = self._ids
        if ids is None or not torch.is_tensor(targets) or targets.numel() != ids.numel():
            return
        self._ids, ignored = None, ids.flatten()[targets.flatten() == ignored_id]
        padding = len(ignored)
        if ignored_id < 0 and padding:
            # -100 also marks a prompt, and each text's last token. Padding is one id, many times.
            commonest = int(ignored.bincount().max())
            padding = commonest if commonest > max(len(ids), len(ignored) // 2) else 0
        for forward in self._training.pending.forwards[-1:]:
            forward.padding += padding

    def _call(self, stock: Stock, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """Stand in for every module's call. The outermost one with weights counts as a model."""
        training = self._training
        if training.is_in("load"):  # Such as a torchvision transform.
            return stock(module, *args, **kwargs)
        if training.is_in("forward", "backward") or not _has_state(module):
            self._see_layer(module, args, kwargs)
            return stock(module, *args, **kwargs)
        self._see_model(module, (args, kwargs))
        if self._first_step.is_on:
            args, kwargs = self._first_step.see_model(module, (args, kwargs))
        self._see_layer(module, args, kwargs)
        try:
            with training.doing("forward"):
                return stock(module, *args, **kwargs)
        finally:
            self._forward = self._inputs = self._mask = self._embedding = None

    def _forward_directly(
        self, stock: Stock, wrapper: nn.Module, /, *a: object, **k: object
    ) -> object:
        """Treat a wrapper's `forward` as a call of the model."""
        # Some scripts write `model.forward(x)`, which does not pass through `__call__`.
        if self._training.is_in("forward"):
            return stock(wrapper, *a, **k)
        return self._call(stock, wrapper, *a, **k)

    def _see_model(self, model: nn.Module, inputs: object) -> None:
        """Note whether this call trains or evaluates, and start its `Forward` event."""
        training = self._training
        if torch.is_grad_enabled() and _is_training(model):
            training.only_evaluated = False
        elif not any(forward.training for forward in training.pending.forwards):
            training.only_evaluated = True
            # A frozen encoder or a teacher is in eval mode too, but is no part of a trained model.
            trained = (layer for known in training.models for layer in known.modules())
            if not _is_training(model) and any(layer is model for layer in trained):
                training.observe("validation")
        if not torch.is_grad_enabled():
            return
        if not any(model is known for known in training.models):
            training.models.append(model)
            for name, layer in model.named_modules():
                if isinstance(layer, _BatchNorm):  # On the layer, so that replicas have it too.
                    vars(layer).setdefault("name_in_model", plain_name(name))
                elif isinstance(layer, torch.jit.ScriptModule):
                    training.observe("torchscript")
        self._inputs = inputs
        size, rows = describe_rows(inputs)
        self._forward = events.Forward(size, rows, users_line(), _is_training(model))
        self._forward.nan_input = any(is_plain(t) and t.isnan().any() for t in tensors_in(inputs))
        self._forward.places = places_of(model)
        training.pending.forwards.append(self._forward)

    def _see_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, object]) -> None:
        """Add what a layer shows to the `Forward` event: a wrapper, tokens, or the batch's axis."""
        if self._first_step.is_on and not self._training.is_in("backward"):
            self._first_step.see_layer(layer, args)
        if isinstance(layer, _BatchNorm) and layer.training and args and torch.is_tensor(args[0]):
            self._see_batchnorm(layer, args[0])
        if (forward := self._forward) is None:
            return
        self._mask = kwargs.get("attention_mask", self._mask)
        if isinstance(layer, nn.Embedding) and args:
            self._count_tokens(forward, layer, args[0])
        elif isinstance(layer, DistributedDataParallel):
            forward.strategy, forward.synced = "ddp", layer.require_backward_grad_sync
            if layer.process_group.size() < dist.get_world_size():
                self._training.observe("model parallel")
        elif type(layer).__name__.startswith(("FSDP", "FullySharded")):
            forward.strategy = "fsdp"
        elif getattr(layer, "batch_first", True) is False and args and torch.is_tensor(args[0]):
            # This layer takes (sequence, batch, ...). If the model's input starts with the same
            # two sizes, its batch is in the second dimension too.
            first = tensors_in(self._inputs)[:1]
            if first and args[0].dim() == 3 and first[0].shape[:2] == args[0].shape[:2]:
                forward.size, forward.rows = describe_rows(first, dim=1)
            self._inputs = None

    def _count_tokens(
        self, forward: events.Forward, layer: nn.Embedding, ids: torch.Tensor
    ) -> None:
        """Add an embedding's input to this call's count of tokens and padding."""
        # Tokens are what the first table with a sequence for each sample looks up.
        # DataParallel's replicas are other objects, but have the same table's size.
        table = layer.num_embeddings, layer.embedding_dim
        is_next_chunk = forward.chunks and self._embedding == table
        if (self._embedding and not is_next_chunk) or ids.dim() != 2 or ids.size(1) == 1:
            return
        given = [t for t in tensors_in(self._inputs) if t.dim() and not t.is_floating_point()]
        if self._inputs is not None and not any(t.dim() > 1 for t in given):
            return  # It counts positions, as a vision transformer may.
        self._embedding = table
        forward.positions += ids.numel()
        self._ids = None
        if torch.is_tensor(self._mask) and self._mask.shape == ids.shape:
            forward.padding += int((self._mask == 0).sum())
        elif layer.padding_idx is not None and (ids == layer.padding_idx).any():
            forward.padding += int((ids == layer.padding_idx).sum())
        else:
            self._ids = ids

    def _see_batchnorm(self, layer: _BatchNorm, x: torch.Tensor) -> None:
        name, pending = vars(layer).get("name_in_model", ""), self._training.pending
        if self._training.is_in("backward"):
            if layer.track_running_stats and layer.momentum != 0:
                pending.updated_twice.append(name)
            return
        if self._forward is None or x.dim() < 2:
            return
        is_frozen = layer.affine and not (layer.weight.requires_grad or x.requires_grad)
        if is_frozen and layer.track_running_stats and layer.momentum != 0:
            pending.frozen_norms.append(name)
        ranks = []
        if isinstance(layer, nn.SyncBatchNorm) and dist.is_initialized():
            ranks = dist.get_process_group_ranks(layer.process_group or dist.group.WORLD)
        values, custom = x.numel() // x.size(1), custom_batchnorm_class(layer)
        pending.norms.append((BatchNorm(name, len(ranks) > 1, len(x), values, custom), ranks))

    def _see_chunks(
        self, wrapper: nn.DataParallel, _replicas: object, *inputs: list[object]
    ) -> None:
        self._training.observe("dataparallel")
        if forward := self._forward:
            chunks = [describe_rows(chunk, wrapper.dim)[0] for chunk in zip(*inputs, strict=True)]
            forward.chunks = [size for size in chunks if size]
            forward.strategy, forward.devices = "dp", len(wrapper.device_ids)

    def _backward(self, stock: Stock, *args: object, **kwargs: object) -> None:
        """Run a backward pass and send its event, or end this rank if it has made its steps."""
        training = self._training
        if training.is_in("backward"):  # Reentrant checkpointing.
            return stock(*args, **kwargs)
        for prepare in training.before_backward:
            prepare()
        losses = tensors_in(args[0] if args else kwargs["tensors"])
        training.pending.finite = all(local_part(loss).isfinite().all() for loss in losses)
        # A GradScaler makes no step as long as the loss is NaN.
        patience = MOST_BACKWARDS if training.pending.finite else max(training.plan.steps, 20)
        # Stopping here, and not at the last step, lets that epoch's validation and saving run.
        if training.steps >= training.plan.steps or training.backwards_since_step >= patience:
            training.end(events.Stopped())
        training.pending.line = users_line()
        if self._first_step.is_on:
            self._first_step.before_backward()
        with training.doing("backward"):
            stock(*args, **kwargs)
        if self._first_step.is_on:
            self._first_step.after_backward()
        training.backwards += 1
        training.backwards_since_step += 1
        training.pending.unused = [
            plain_name(name)
            for model in training.models
            if any(isinstance(layer, DistributedDataParallel) for layer in model.modules())
            for name, weight in model.named_parameters()
            if weight.requires_grad and weight.grad is None
        ]
        training.send(training.pending)
        training.pending, training.only_evaluated = events.Backward(), False


def _has_state(module: nn.Module) -> bool:
    """Return whether a module has weights or is a BatchNorm, and so counts as a model."""
    # A loss or a metric is a module too, but not a model.
    return isinstance(module, _BatchNorm) or next(module.parameters(), None) is not None


def _is_training(model: nn.Module) -> bool:
    """Return whether the model inside any wrapper is in training mode."""
    # A wrapper can be in training mode around a model that is not.
    inner = getattr(model, "module", None)
    return inner.training if isinstance(inner, nn.Module) else model.training
