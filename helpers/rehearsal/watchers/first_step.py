"""Recording the first optimizer step, or repeating a recorded one on other devices.

In both cases PyTorch's noise is repeatable until that step. In a replay, the weights are the
recorded ones, and every micro-batch holds the replay's samples. A loop that averages its
micro-batches in any way then computes the gradient of those samples as one batch.
"""

import io
import os
import pickle
import random
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from helpers.comparing.noise import NoiseOfShares, RepeatableNoise
from helpers.comparing.statistics import running_statistics
from helpers.emulation.batchnorm import enable_sync_batchnorm_on_cpu
from helpers.emulation.cuda_tensors import keep_active
from helpers.rehearsal import events
from helpers.rehearsal.replay import (
    FirstLayerInput,
    Piece,
    Record,
    Replay,
    join_samples,
    pack_samples,
)
from helpers.rehearsal.watchers.loss_terms import follow_term, is_loss
from helpers.rehearsal.watchers.randomness import DROPOUT, NOISE
from helpers.rehearsal.watchers.state import Training, calling_functions
from helpers.rehearsal.watchers.weights import (
    Parents,
    UnknownLayout,
    WeightPart,
    gradient_length,
    parts_of,
)
from helpers.usercode.generators import random_state_kept, state_of
from helpers.usercode.patching import Stock
from helpers.usercode.tensors import digest, is_plain, tensors_in

_HALVES = (torch.float16, torch.bfloat16)
T = TypeVar("T")


class FirstStep(TorchFunctionMode):
    """Records the weights, samples and gradient of the first step, or replays a recorded one.

    While it `is_on`, the other watchers show it each batch, call, backward pass and clipping.
    """

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training, self.is_on = training, False
        self.record = Record()
        self._replay: Replay | None = None
        self._noise = RepeatableNoise(period=1, known={})
        self._until_the_step = ExitStack()
        self._parents = Parents()
        self._datasets: list[object] = []
        self._models: list[nn.Module] = []
        self._first_layer: object | None = None
        self._tensors: list[Tensor] = []  # Of the backward pass that is being prepared.
        self._generators: list[int] | None = None
        self._bytes_before = 0
        self._length_after_backward = 0.0
        keep_active(self, training.patches)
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

    def see_epoch(self, dataset: object) -> None:
        """Start a pass over `dataset`, and forget its batches if nothing has been trained yet."""
        # Batches of an earlier pass, such as a look at the data, are not the first step's.
        if not self.record.passes and any(dataset is known for known in self._datasets):
            self.record.batches.pop(self._number_of(dataset), None)

    def collate(
        self, loader: torch.utils.data.DataLoader, packed: bytes | None, batch: object
    ) -> object:
        """Return what the script gets in place of `batch`, whose samples are `packed`."""
        record, probe = self.record, self._training.plan.probe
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
        # accelerate can load on rank 0 alone, and send each other rank its share.
        if any(".DataLoaderDispatcher." in function for function in calling_functions()):
            self._training.plan.set_flag("rank-0-loads-for-all")
        self._reseed()
        return batch

    def _number_of(self, dataset: object) -> int:
        if not any(dataset is known for known in self._datasets):
            self._datasets.append(dataset)
        return next(n for n, known in enumerate(self._datasets) if dataset is known)

    def _forget_calls(self) -> None:
        """Forget the calls so far. Before a batch, they were a validation or a look at shapes."""
        self._models, self._first_layer, self._tensors = [], None, []
        record = self.record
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

    def see_model(self, model: nn.Module, inputs: T) -> T:
        """Take or load the model's weights, and return the inputs to call it with."""
        root = self._parents.root(model)
        known = (layer for known in self._models for layer in known.modules())
        if not any(layer is root for layer in known):
            self._bytes_before = psutil.Process().memory_info().rss
            self._add_model(root)
        return self._record_or_replay(inputs)

    def _parts(self, first: int = 0) -> list[WeightPart]:
        """List this rank's parts of the weights and buffers, from model number `first` on."""
        # List them anew each time, since FSDP swaps a model's weights.
        models = list(enumerate(self._models, 1))[first:]
        prefixes = ((model, f"model {number}: " * (number > 1)) for number, model in models)
        try:
            return [part for model, prefix in prefixes for part in parts_of(model, prefix)]
        except UnknownLayout:
            self.record.obstacle = "a weight is sharded along another dimension than its first"
            return []

    def _add_model(self, model: nn.Module) -> None:
        """Record a new model's weights or, in a replay, overwrite them with the recorded ones."""
        self._models.append(model)
        parts = self._parts(first=len(self._models) - 1)
        if not self._replay:
            weights = (part for part in parts if isinstance(part.tensor, nn.Parameter))
            self.record.digests |= {
                (part.name, part.start): digest(part.values(part.tensor)) for part in weights
            }
            self.record.weights += [
                part.piece(part.tensor) for part in parts if self._should_record(part)
            ]
            return
        for part in parts:
            whole, size = self._replay.weights.get(part.name), part.values(part.tensor)
            if whole is not None and len(whole) >= part.start + size.numel():
                part.load(whole)
            elif isinstance(part.owner, nn.Parameter):
                self.record.obstacle = f"only one of the two runs has the weight `{part.name}`"

    def _should_record(self, part: WeightPart) -> bool:
        """Return whether this rank has to record `part`."""
        # If every rank holds the whole tensor, only rank 0 records it.
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        return part.is_sharded or is_first

    def _record_or_replay(self, arguments: T) -> T:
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

    def see_layer(self, layer: nn.Module, args: tuple[object, ...]) -> None:
        """Sum up what enters the first layer with weights, to compare the two runs' inputs."""
        if not args or not torch.is_tensor(x := args[0]) or not is_plain(x):
            return
        self.record.in_16_bits |= x.dtype in _HALVES
        # The first layer is known by a mark on it, which DataParallel's replicas have too.
        if self._first_layer is None and _is_a_leaf_with_weights(layer):
            self._first_layer = vars(layer)["first_layer_mark"] = object()
        if not self._first_layer or vars(layer).get("first_layer_mark") is not self._first_layer:
            return
        entered = self.record.entered
        if x.is_floating_point():
            entered.squares += x.detach().double().square().sum().item()
        else:
            entered.counts.update(x.flatten().tolist())

    def before_backward(self) -> None:
        record = self.record
        record.clipped_early |= record.unclipped is not None
        self._look_for_other_noise()
        grown = psutil.Process().memory_info().rss - self._bytes_before
        record.activation_bytes = record.activation_bytes or grown

    def after_backward(self) -> None:
        self.record.passes += 1
        self.record.tensors.append(self._tensors)
        self._tensors = []
        if self._replay:
            self._length_after_backward = self._gradient_length()
        self._reseed()

    def __torch_function__(self, func: Stock, _: object, args: Any = (), kwargs: Any = None) -> Any:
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
        if not (is_loss(name) or name in ("mean", "sum")) or training.is_in("backward"):
            return func(*args, **kwargs)
        if is_loss(name) and not training.is_in("forward"):
            args = (*self._record_or_replay(args[:2]), *args[2:])
        result = func(*args, **kwargs)
        follow_term(name, args, kwargs, result, self.record.terms.append)
        return result

    def _is_in_the_step(self) -> bool:
        """Return whether a random draw made now belongs to the step, and so must be repeatable."""
        # Noise that shuffles, augments or initializes is left as it is.
        training = self._training
        if training.is_in("load"):
            return training.is_in("collate")
        return training.is_in("forward", "backward") or self._has_a_batch()

    def _has_a_batch(self) -> bool:
        """Return whether this rank has got a batch: from its own loader, or from rank 0's."""
        training = self._training
        if self.record.batches:
            return bool(training.pending.batches or training.trained_epochs)
        return bool(training.optimizers) and training.plan.has_flag("rank-0-loads-for-all")

    def _look_for_other_noise(self) -> None:
        """Record whether the step has drawn random numbers that cannot be repeated."""
        # If a generator has moved since our own last draw, something else has drawn from it.
        if not self._training.is_in("backward"):  # Checkpointing winds the generator back there.
            self.record.has_other_noise |= self._generators not in (None, _generator_states())

    def before_clipping(self) -> None:
        self.record.unclipped = self._gradient()
        self._note_rescaling()

    def _gradient_length(self) -> float:
        return gradient_length(*{part.tensor for part in self._parts()})

    def _note_rescaling(self) -> None:
        """Record by what factor the gradient's length has changed since the last backward pass."""
        if self._length_after_backward:
            self.record.rescaled = self._gradient_length() / self._length_after_backward
            self._length_after_backward = 0.0

    def _gradient(self) -> list[Piece]:
        """Return this rank's pieces of the gradient."""
        # Leave out what no optimizer owns. If they own only fp32 copies, leave out nothing.
        groups = (group for one in self._training.optimizers for group in one.param_groups)
        owned = {id(weight) for group in groups for weight in group["params"]}
        parts = self._parts()
        parts = [part for part in parts if id(part.owner) in owned] or parts
        gradients = ((part, part.tensor.grad) for part in parts if self._should_record(part))
        return [part.piece(gradient) for part, gradient in gradients if gradient is not None]

    def _before_step(self, _optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """End the record just before the optimizer changes the weights."""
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
        record = self.record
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
        self.record = Record()
        if self._replay:  # With fixed statistics the gradient can be huge, so no step may use it.
            for part in self._parts():
                if part.tensor.grad is not None:
                    part.tensor.grad.zero_()


def _generator_states() -> list[int]:
    return [state_of(generator) for generator in (random, np.random, torch.default_generator)]


def _is_a_leaf_with_weights(layer: nn.Module) -> bool:
    if next(layer.children(), None) is not None:
        return False
    # FSDP1 and DataParallel's replicas keep plain tensors in the place of parameters.
    return bool(layer._parameters or tensors_in(list(vars(layer).values())))
