"""Recording the first optimizer step, or repeating a recorded one on other devices.

In both cases PyTorch's noise is repeatable until that step. In a replay, the weights are the
recorded ones, and every micro-batch holds the replay's samples. A loop that averages its
micro-batches in any way then computes the gradient of those samples as one batch.
"""

import io
import os
import pickle
import random
import sys
import traceback
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from helpers.comparing.noise import NoiseOfShares, RepeatableNoise, calling_line
from helpers.comparing.statistics import running_statistics
from helpers.emulation.batchnorm import enable_sync_batchnorm_on_cpu
from helpers.emulation.cuda_tensors import keep_active
from helpers.emulation.randomness import random_state_kept
from helpers.rehearsal import events
from helpers.rehearsal.replay import (
    FirstLayerInput,
    LossTerm,
    Piece,
    Record,
    Replay,
    join_samples,
    pack_samples,
)
from helpers.rehearsal.watchers import pieces
from helpers.rehearsal.watchers.generators import state_of
from helpers.rehearsal.watchers.randomness import DROPOUT, NOISE
from helpers.rehearsal.watchers.state import (
    Stock,
    Training,
    digest,
    is_plain,
    local_part,
    tensors_in,
    users_line,
)
from helpers.usercode.patching import Patches

_HALVES = (torch.float16, torch.bfloat16)
_NO_LIMIT = 1e6  # Clipping at such a limit only measures the gradient.


class FirstStep(TorchFunctionMode):
    """Records the weights, samples and gradient of the first step, or replays a recorded one.

    `Loaders` and `Models` show it each batch, call and backward pass while `is_on`.
    """

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training, self.is_on = training, False
        self._record = Record()
        self._replay: Replay | None = None
        self._noise = RepeatableNoise(period=1, known={})
        self._until_the_step = ExitStack()
        self._parents = pieces.Parents()
        self._datasets: list[Any] = []
        self._models: list[nn.Module] = []
        self._first_layer: object | None = None
        self._tensors: list[Tensor] = []  # Of the backward pass that is being prepared.
        self._generators: list[int] | None = None
        self._bytes_before = 0
        self._length_after_backward = 0.0

    def install(self, patches: Patches) -> None:
        keep_active(self, patches)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils.clip_grad, name, self._clip, nn.utils)
        patches.wrap(nn.utils, "clip_grads_with_norm_", self._clip)  # accelerate calls this one.
        patches.wrap(FullyShardedDataParallel, "clip_grad_norm_", self._clip)
        register_optimizer_step_pre_hook(self._before_step)

    def start(self) -> None:
        if (probe := self._training.plan.probe) is None:
            return
        self.is_on = True
        if probe.fixed_statistics:
            enable_sync_batchnorm_on_cpu()  # Now, while SyncBatchNorm has its stock `forward`.
            self._until_the_step.enter_context(running_statistics())
        if probe.replay:
            self._replay = pickle.loads(probe.replay.read_bytes())
            self._noise = NoiseOfShares(self._replay.samples, self._replay.noise)

    def see_epoch(self, dataset: Any) -> None:
        """Start a pass over `dataset`, and forget its batches if nothing has been trained yet."""
        # Batches of an earlier pass, such as a look at the data, are not the first step's.
        if not self._record.passes and any(dataset is known for known in self._datasets):
            self._record.batches.pop(self._number_of(dataset), None)

    def collate(
        self, loader: torch.utils.data.DataLoader[Any], packed: bytes | None, batch: Any
    ) -> Any:
        """Return what the script gets in place of `batch`, whose samples are `packed`."""
        record, probe = self._record, self._training.plan.probe
        if not self._training.optimizers or probe is None:  # It is not training yet.
            return batch
        if not record.passes:
            self._forget_calls()
        number = self._number_of(loader.dataset)
        if packed is not None:
            samples = pickle.loads(packed)
            are_lists = loader.batch_sampler is not None and isinstance(samples, list)
            if self._replay and number in self._replay.batches:
                samples = join_samples(self._replay.batches[number], are_lists)
            elif probe.most_samples and are_lists:
                packed = pack_samples(samples := samples[: probe.most_samples])
            # The loader has collated it already, perhaps in a worker. But a `collate_fn` may draw
            # noise too, as one that masks tokens does.
            with random_state_kept(), self._training.doing("collate"):
                self._reseed()
                batch = loader.collate_fn(samples)
                self._look_for_other_noise()
        record.batches.setdefault(number, []).append(packed)
        if _is_for_all_ranks():
            (self._training.plan.scratch / "has-loaded").touch()
        self._reseed()
        return batch

    def _number_of(self, dataset: Any) -> int:
        if not any(dataset is known for known in self._datasets):
            self._datasets.append(dataset)
        return next(n for n, known in enumerate(self._datasets) if dataset is known)

    def _forget_calls(self) -> None:
        """Forget the calls so far. Before a batch, they were a validation or a look at shapes."""
        self._models, self._first_layer, self._tensors = [], None, []
        record = self._record
        record.weights, record.digests = [], {}
        record.entered, record.obstacle = FirstLayerInput(), ""

    def _reseed(self) -> None:
        """In a replay, reset the generators, so that each micro-batch gets the same numbers.

        In any run, note their states for `_look_for_other_noise`.
        """
        if self._replay:
            # Not through the functions that `StepDraws` counts as the script's own seeding.
            random.setstate(random.Random(0).getstate())
            np.random.set_state(np.random.RandomState(0).get_state())
            torch.default_generator.manual_seed(0)
        self._generators = _generator_states()

    def see_model(self, model: nn.Module, inputs: Any) -> Any:
        """Take or load the model's weights, and return the inputs to call it with."""
        root = self._parents.root(model)
        known = (layer for known in self._models for layer in known.modules())
        if not any(layer is root for layer in known):
            self._bytes_before = psutil.Process().memory_info().rss
            self._add_model(root)
        return self._record_or_replay(inputs)

    def _holdings(self, first: int = 0) -> list[pieces.Holding]:
        """List this rank's parts of the weights and buffers, from model number `first` on."""
        # List them anew each time, since FSDP swaps a model's weights.
        models = list(enumerate(self._models, 1))[first:]
        prefixes = ((model, f"model {number}: " * (number > 1)) for number, model in models)
        try:
            return [h for model, prefix in prefixes for h in pieces.holdings_of(model, prefix)]
        except pieces.UnknownLayout:
            self._record.obstacle = "a weight is sharded along another dimension than its first"
            return []

    def _add_model(self, model: nn.Module) -> None:
        """Record a new model's weights or, in a replay, overwrite them with the recorded ones."""
        self._models.append(model)
        holdings = self._holdings(first=len(self._models) - 1)
        if not self._replay:
            weights = (h for h in holdings if isinstance(h.tensor, nn.Parameter))
            self._record.digests |= {(h.name, h.start): digest(h.values(h.tensor)) for h in weights}
            self._record.weights += [h.piece(h.tensor) for h in holdings if self._should_record(h)]
            return
        for holding in holdings:
            whole, size = self._replay.weights.get(holding.name), holding.values(holding.tensor)
            if whole is not None and len(whole) >= holding.start + size.numel():
                holding.load(whole)
            elif isinstance(holding.owner, nn.Parameter):
                self._record.obstacle = f"only one of the two runs has the weight `{holding.name}`"

    def _should_record(self, holding: pieces.Holding) -> bool:
        """Return whether this rank has to record `holding`."""
        # If every rank holds the whole tensor, only rank 0 records it.
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        return holding.is_sharded or is_first

    def _record_or_replay(self, arguments: Any) -> Any:
        """Record the batch of a script that has no loader or, in a replay, put in the recorded one.

        With no loader, the batch is whatever enters a model or a loss without a gradient.
        """
        has_loader = self._training.pending.batches or self._training.trained_epochs
        if has_loader or self._has_a_batch() or not torch.is_grad_enabled():
            return arguments

        def exchange(tensor: Tensor) -> Tensor:
            if tensor.requires_grad or not tensor.dim() or not is_plain(tensor):
                return tensor
            if self._replay and len(self._tensors) < len(self._replay.tensors):
                tensor = self._replay.tensors[len(self._tensors)].clone()
            self._tensors.append(tensor.clone())
            return tensor

        return tree_map_only(Tensor, exchange, arguments)

    def see_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        """Sum up what enters the first layer with weights, to compare the two runs' inputs."""
        if not args or not torch.is_tensor(x := args[0]) or not is_plain(x):
            return
        self._record.in_16_bits |= x.dtype in _HALVES
        if (
            self._first_layer is None
            and next(layer.children(), None) is None
            and _has_weights(layer)
        ):
            # A mark on the layer, so that DataParallel's replicas have it too.
            self._first_layer = vars(layer)["first_layer_mark"] = object()
        if (
            self._first_layer is None
            or vars(layer).get("first_layer_mark") is not self._first_layer
        ):
            return
        entered = self._record.entered
        if x.is_floating_point():
            entered.squares += x.detach().double().square().sum().item()
        else:
            entered.counts.update(x.flatten().tolist())

    def before_backward(self) -> None:
        record = self._record
        record.clipped_early |= record.unclipped is not None
        self._look_for_other_noise()
        grown = psutil.Process().memory_info().rss - self._bytes_before
        record.activation_bytes = record.activation_bytes or grown

    def after_backward(self) -> None:
        self._record.passes += 1
        self._record.tensors.append(self._tensors)
        self._tensors = []
        if self._replay:
            self._length_after_backward = pieces.length_of(self._holdings())
        self._reseed()

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        name, training = getattr(func, "__name__", ""), self._training
        if (name in NOISE or name in DROPOUT) and self._is_in_the_step():
            self._look_for_other_noise()
            with self._noise:
                result = func(*args, **kwargs)
            self._generators = _generator_states()
            return result
        is_loss = name.endswith(("_loss", "cross_entropy", "_with_logits", "kl_div"))
        if not (is_loss or name in ("mean", "sum")) or training.is_in("backward"):
            return func(*args, **kwargs)
        if is_loss and not training.is_in("forward"):
            args = (*self._record_or_replay(args[:2]), *args[2:])
        result = func(*args, **kwargs)
        if torch.is_tensor(result) and result.grad_fn and result.numel() == 1 and args:
            self._follow_term(name, args, kwargs, result)
        return result

    def _is_in_the_step(self) -> bool:
        """Return whether a random draw made now belongs to the step, and so must be repeatable."""
        # Noise that shuffles, augments or initializes is left as it is.
        training = self._training
        if training.is_in("load"):
            return training.is_in("collate")
        return training.is_in("forward") or training.is_in("backward") or self._has_a_batch()

    def _has_a_batch(self) -> bool:
        """Whether a loader has given this rank one, or has given rank 0 one for all ranks."""
        training = self._training
        if self._record.batches:
            return bool(training.pending.batches or training.trained_epochs)
        return bool(training.optimizers) and (training.plan.scratch / "has-loaded").exists()

    def _look_for_other_noise(self) -> None:
        """Record whether the step has drawn random numbers that cannot be repeated."""
        # If a generator has moved since our own last draw, something else has drawn from it.
        if not self._training.is_in("backward"):  # Checkpointing winds the generator back there.
            self._record.has_other_noise |= self._generators not in (None, _generator_states())

    def _follow_term(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        """Record a mean or a sum in the loss, with the factor that it has in the backward pass."""
        if not (is_plain(args[0]) and args[0].numel() > 1):
            return
        is_mean = name != "sum" and kwargs.get("reduction") != "sum"
        count = _count_items(name, args, kwargs)
        term = LossTerm(calling_line(), users_line(), is_mean, count, result.item())

        def note(gradients: tuple[Tensor | None, ...]) -> None:
            if self.is_on and gradients[0] is not None and count:
                term.coefficient = gradients[0].item()
                self._record.terms.append(term)

        # On the node: the script may go on to change the tensor in place, as by `loss /= 4`.
        result.grad_fn.register_prehook(note)  # type: ignore[union-attr]

    def _clip(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Record the gradient before it is clipped, since clipping would hide a wrong scale."""
        limit = args[1] if args[1:] else kwargs.get("max_norm", kwargs.get("clip_value"))
        if not self.is_on or not self._record.passes or float(limit or 0) >= _NO_LIMIT:
            return stock(*args, **kwargs)
        self._record.unclipped = self._gradient()
        self._note_rescaling()
        result = stock(*args, **kwargs)
        norm = result
        if stock.__name__.endswith("with_norm_"):
            norm = args[2] if args[2:] else kwargs["total_norm"]
        # FSDP2 returns a DTensor, whose local value is the whole norm only once it is replicated.
        is_whole = all(how.is_replicate() for how in getattr(norm, "placements", ()))
        if norm is not None and is_whole:
            self._record.clipping_norm = float(local_part(norm))
        return result

    def _note_rescaling(self) -> None:
        """Record by what factor the gradient's length has changed since the last backward pass."""
        if self._length_after_backward:
            self._record.rescaled = pieces.length_of(self._holdings()) / self._length_after_backward
            self._length_after_backward = 0.0

    def _gradient(self) -> list[Piece]:
        """Return this rank's pieces of the gradient."""
        # Leave out what no optimizer owns. If they own only fp32 copies, leave out nothing.
        groups = (group for one in self._training.optimizers for group in one.param_groups)
        owned = {id(weight) for group in groups for weight in group["params"]}
        holdings = self._holdings()
        holdings = [holding for holding in holdings if id(holding.owner) in owned] or holdings
        gradients = ((h, h.tensor.grad) for h in holdings if self._should_record(h))
        return [h.piece(gradient) for h, gradient in gradients if gradient is not None]

    def _before_step(self, _optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if not self.is_on or not callable(closure):
            return self._finish()

        def run_and_finish() -> Any:
            """Run the optimizer's closure, and then end the record."""
            # Lightning makes its last backward pass in here.
            loss = closure()
            self._finish()
            return loss

        return args[:1], kwargs | {"closure": run_and_finish}

    def _finish(self) -> None:
        """End the first step: save the record to a file, and tell the caller where it is."""
        record = self._record
        if not self.is_on or not record.passes:
            return
        self.is_on = False
        self._until_the_step.close()
        self._note_rescaling()
        record.gradient, record.noise = self._gradient(), self._noise.shapes
        record.has_other_noise |= not getattr(self._noise, "is_exact", True)
        trained = self._training.trained_datasets
        record.batches = {
            number: batches
            for number, batches in record.batches.items()
            if id(self._datasets[number]) in trained
        }
        file = self._training.plan.scratch / f"first-step-{os.getpid()}"
        with io.BufferedWriter(io.FileIO(file, "w")) as writer:
            pickle.dump(record, writer)
        self._training.send(events.Recorded(file))
        self._record = Record()
        if self._replay:  # With fixed statistics the gradient can be huge, so no step may use it.
            for holding in self._holdings():
                if holding.tensor.grad is not None:
                    holding.tensor.grad.zero_()


def _is_for_all_ranks() -> bool:
    """Return whether this batch is being loaded for all ranks."""
    # accelerate can load on rank 0 alone, and send each other rank its share.
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_qualname.startswith("DataLoaderDispatcher.") for frame, _ in frames)


def _generator_states() -> list[int]:
    return [state_of(generator) for generator in (random, np.random, torch.default_generator)]


def _has_weights(layer: nn.Module) -> bool:
    """Return whether a layer holds any parameter or tensor of its own."""
    # FSDP1 and DataParallel's replicas keep plain tensors in the place of parameters.
    return bool(layer._parameters or tensors_in(list(vars(layer).values())))


def _count_items(name: str, args: Any, kwargs: dict[str, Any]) -> float:
    """Count what a loss divides by when it takes its mean."""
    targets = args[1] if args[1:] else kwargs.get("target")
    if name not in ("cross_entropy", "nll_loss") or not torch.is_tensor(targets):
        return args[0].numel()
    if targets.is_floating_point():
        return targets.numel() / args[0].size(1 if args[0].dim() > 1 else 0)
    counted, weights = targets[targets != kwargs.get("ignore_index", -100)], kwargs.get("weight")
    return len(counted) if weights is None else weights[counted].sum().item()
