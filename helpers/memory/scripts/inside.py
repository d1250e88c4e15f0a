"""Running a script under `predict`'s tracing, in a process of its own, and reporting the trace."""

import gc
import io
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch._dynamo  # Here, and not under the script's guards and patches.
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from wrapt import register_post_import_hook

from helpers.emulation.cuda_answers import NeedsRealGPU, PretendGPU, pretend_answers
from helpers.guards import kernel
from helpers.guards.guarding import describe_skipped, explain_error, guard_process
from helpers.memory.events import STEADY_STEP
from helpers.memory.loops import USER_STEPS
from helpers.memory.meta_cuda.casts import cast_as_cuda
from helpers.memory.meta_cuda.kernels import use_cuda_kernels
from helpers.memory.meta_cuda.notes import PredictionError, line_of
from helpers.memory.meta_cuda.shapes import list_tensors, resizer
from helpers.memory.meta_cuda.tracer import Tracer
from helpers.memory.scripts import loaders, summary
from helpers.memory.scripts.devices import ScriptDevices
from helpers.memory.scripts.fsdp1 import follow_as_fully_shard
from helpers.memory.scripts.process import FORKS, Job, Traced, Variant
from helpers.memory.scripts.weights import load_only_shapes
from helpers.memory.scripts.wrappers import Wrappers
from helpers.memory.step import TrainingStep
from helpers.memory.tracing import Trace
from helpers.memory.tracking import is_in_backward
from helpers.processes.starting import take_pipes
from helpers.usercode import launchers, scripts
from helpers.usercode.patching import Patches, Stock

_MOST_BACKWARDS_IN_A_STEP = 1024


def main() -> NoReturn:
    inbox, outbox = take_pipes()
    requests, replies = io.FileIO(inbox), open(outbox, "wb")  # noqa: SIM115
    job, scratch = pickle.load(requests)
    gc.enable()

    def send(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    TracedScript(job, scratch, partial(pickle.load, requests), send).run()


class TracedScript:
    """Follows the script to its first batch, and from there through the steps of a variant.

    The script is in control. We step in where it makes an optimizer, reads a DataLoader, calls a
    module, or calls `backward`. The first of the last three that has gradients begins the training.
    """

    def __init__(
        self,
        job: Job,
        scratch: Path,
        receive: Callable[[], Variant],
        send: Callable[[object], None],
    ) -> None:
        self._job, self._receive, self._send = job, receive, send
        self._guard = guard_process(scratch, kernel.has_landlock())
        self._tracer, self._patches, self._seen = Tracer(), Patches(), summary.Observed()
        # Stopping with an exception, as `predict` does, would run the script's `finally` blocks.
        self._tracer.last_step, self._tracer.stop = USER_STEPS, self._finish
        self._mode, self._wrappers = (
            ScriptDevices(self._tracer),
            Wrappers(self._tracer, job.devices),
        )
        self._variant = receive()
        self._may_fork, self._is_training, self._awaits_forward = FORKS, False, True
        self._validation, self._autocast = loaders.Validation(), ExitStack()
        self._surveys: dict[DataLoader[object], loaders.Survey] = {}
        self._first_event = 0  # What a remedy has replaced lies before it.
        self._batches_held = 0  # On the GPU, besides those that are traced.

    def run(self) -> NoReturn:
        job = self._job
        self._send(f"Running {Path(job.command[0]).name} up to its first batch")
        self._pretend_gpus()
        self._watch_training()
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        del sys.modules["helpers"]  # The script may have a module of that name.
        try:
            with self._tracer:
                scripts.run_as_main(job.command, job.command[0] if job.is_module else None)
        except BaseException as error:
            traceback.print_exc()
            if not isinstance(error, SystemExit) or error.code:
                self._end(PredictionError(_explain(error)))
        self._finish()

    def _pretend_gpus(self) -> None:
        patches, notes = self._patches, self._tracer.notes
        gpu, devices = self._job.gpu, self._job.devices
        cast_as_cuda(patches)
        use_cuda_kernels(patches, gpu.capability, notes)
        pretend_answers(devices, patches, PretendGPU(gpu.name, gpu.memory, *gpu.capability))
        self._mode.install(patches)
        self._wrappers.install(patches)
        follow_as_fully_shard(patches, notes, self._seen.optimizers)
        load_only_shapes(patches, self._tracer, devices, self._send)
        launchers.pass_local_rank(lambda: None, patches)
        launchers.answer_as_srun(devices, lambda: None, patches)
        launchers.pretend_terminal(patches)

    def _watch_training(self) -> None:
        patches = self._patches
        patches.after(Optimizer, "__init__", self._follow_optimizer)
        patches.wrap(DataLoader, "__iter__", self._iterate)
        patches.wrap(torch.autograd, "backward", self._backward)
        nn.modules.module.register_module_forward_pre_hook(self._before_module)

        def before(module: str, owner: str, method: str, watch: Callable[..., object]) -> None:
            register_post_import_hook(
                lambda imported: patches.before(getattr(imported, owner), method, watch), module
            )

        before("transformers.trainer", "Trainer", "train", self._before_trainer)
        accelerate = partial(self._cut_accumulation, "gradient_accumulation_steps")
        before("accelerate.accelerator", "Accelerator", "accumulate", accelerate)
        for name in ("lightning.pytorch", "pytorch_lightning"):
            before(
                name, "Trainer", "fit", partial(self._cut_accumulation, "accumulate_grad_batches")
            )

    def _cut_accumulation(self, name: str, settings: object, /, *_: object, **__: object) -> None:
        """Cut a library's accumulation to two batches. All later ones are like the second."""
        if getattr(settings, name) > 2:
            self._seen.accumulate = getattr(settings, name)
            setattr(settings, name, 2)

    def _before_trainer(self, trainer: Any, /, *_: object, **__: object) -> None:
        # transformers' loop keeps nothing from one step to the next, so two steps are enough.
        self._tracer.last_step, trainer.args.save_strategy = STEADY_STEP, "no"
        self._cut_accumulation("gradient_accumulation_steps", trainer.args)
        # It moves all of a step's batches to the GPU first, also those that we have cut.
        self._batches_held = max(0, self._seen.accumulate - 2)

    def _follow_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, ZeroRedundancyOptimizer):  # It makes another for its share.
            return
        self._seen.optimizers.append(optimizer)
        self._tracer.follow_optimizer(optimizer)
        if self._variant.resize_uploads_from:
            self._fork_for_each_variant()
        own, size = self._variant.resize_uploads_from, self._variant.batch_size
        if own and size:  # From here on, what goes to the GPU is data, and no weight.
            self._mode.before_upload = partial(_resize, own, size)

    def _iterate(self, _stock: Stock, loader: DataLoader[object]) -> loaders.Batches:
        """Stand in for `iter(loader)`: a validation ends early, and training gets our batch."""
        passes_before = self._validation.passes

        def replacement() -> Callable[[], object] | None:
            if self._validation.passes - passes_before >= loaders.VALIDATION_BATCHES:
                raise StopIteration
            if not (self._seen.optimizers and torch.is_grad_enabled()):
                return None
            if loader not in self._surveys:
                self._surveys[loader] = loaders.survey(loader)
            return partial(self._make_batch, loader)

        return loaders.Batches(loader, replacement, lambda: self._tracer.steps_made)

    def _make_batch(self, loader: DataLoader[object]) -> object:
        self._begin_training()
        # A second loader, as of unlabelled data, keeps its proportion to the first.
        found, own = self._surveys[loader], next(iter(self._surveys.values())).batch_size
        size = max(1, found.batch_size * (self._variant.batch_size or own) // own)
        batch = loaders.make_batch(loader, found, size)
        if not self._seen.batch_shapes and loader.batch_sampler is not None:
            tensors = list_tensors(batch)
            self._seen.note_batch(size, tensors)
            nbytes = sum(tensor.nbytes for tensor in tensors) * self._batches_held
            self._held = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            self._tracer.count(self._held, "inputs")
        return batch

    def _before_module(self, module: nn.Module, args: tuple[object, ...]) -> None:
        """Note the settings of a module's call. The first after a backward pass is the model's."""
        seen = self._seen
        seen.recomputes |= is_in_backward()
        if torch.is_grad_enabled() and torch.is_autocast_enabled("cuda"):
            seen.amp = torch.get_autocast_dtype("cuda")
        if not (self._awaits_forward and seen.optimizers):
            return
        if not torch.is_grad_enabled():
            self._validation.note_pass(module, may_reuse=not seen.backwards)
            return
        self._awaits_forward = False
        self._validation.stop_reusing()
        self._begin_training()
        if self._variant.adds_amp:  # Until the backward pass, so that the loss is inside too.
            self._autocast.enter_context(torch.autocast("cuda", torch.float16))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.dim()]
        if not seen.batch_shapes and tensors:
            seen.note_batch(len(tensors[0]), tensors)
            assumed = "Assumed: dimension 0 of the model's input is the batch"
            self._tracer.notes.add(assumed, names_line=False)

    def _backward(self, stock: Stock, *args: object, **kwargs: object) -> None:
        if is_in_backward():  # A reentrant checkpoint calls backward inside backward.
            return stock(*args, **kwargs)
        self._autocast.close()
        self._begin_training()  # It may have called no module, and no DataLoader.
        stock(*args, **kwargs)
        self._awaits_forward, self._validation.passes = True, 0
        for strategy in self._wrappers.strategies:
            strategy.after_backward()
        step, backwards = self._tracer.step, self._seen.backwards
        backwards[step] += 1
        if backwards[step] > _MOST_BACKWARDS_IN_A_STEP:
            raise PredictionError("it calls backward again and again, and steps no optimizer")
        self._send(f"\rstep {step} of {self._tracer.last_step}, batch {backwards[step]}")

    def _begin_training(self) -> None:
        """Change the training as the variant asks, unless it has begun."""
        if self._is_training:
            return
        self._is_training = True
        gc.collect()
        self._seen.find_weights(self._tracer, is_zero=self._wrappers.name == "zero1")
        # As in `predict`, the collector runs only after each optimizer step, which is repeatable.
        gc.freeze()
        gc.disable()
        self._fork_for_each_variant()
        variant = self._variant
        self._send(f"Tracing it {variant}")
        self._tracer.runner.stand_in = variant.stand_in
        if variant.keeps_gradients:
            for owner in (Optimizer, nn.Module):
                self._patches.set(owner, "zero_grad", lambda *_, **__: None)
        if variant.sharding:
            optimizers = self._seen.optimizers
            self._wrappers.replace_ddp(variant.sharding, optimizers, variant.keeps_gradients)
            self._first_event = len(self._tracer.usage.events)

    def _fork_for_each_variant(self) -> None:
        """Return in a fork. The parent waits here, and forks again for each later variant."""
        may_fork, self._may_fork = self._may_fork, False
        while may_fork and (child := os.fork()):
            if os.waitpid(child, 0)[1]:
                os._exit(1)
            self._variant = self._receive()

    def _finish(self) -> NoReturn:
        """Send the trace and the facts about the script to the caller, and end the process."""
        tracer, seen, strategy = self._tracer, self._seen, self._wrappers.name
        last_step = tracer.last_backward_step()
        if seen.backwards and not last_step:
            reason = "the script trains on the CPU: it never moves its model to a GPU."
            self._end(PredictionError(reason))
        if not tracer.optimizers or last_step < STEADY_STEP:
            reason = "the script ended before its second optimizer step on a GPU."
            self._end(PredictionError(reason))
        events, calls = summary.cut_trace(tracer, self._first_event, last_step)
        leaves_out = ["what the script does after these steps, such as validation"]
        notes = [*tracer.notes, *describe_skipped(self._guard)]
        notes += [found.note for found in self._surveys.values() if found.note]
        devices = self._wrappers.devices if strategy else 1
        if devices != self._job.devices:
            notes.append(f"The script trains on {devices} of the {self._job.devices} GPUs.")
        if devices > 1:
            leaves_out.append("nccl's buffers")
        if strategy == "fsdp":
            events = summary.name_gathered_weights(events)
            leaves_out.append("the caches of FSDP's own CUDA streams")

        # With several optimizers, as in a GAN, more backward passes are no accumulation.
        backwards = max(seen.backwards.values(), default=1) if len(tracer.optimizers) == 1 else 1
        accumulate = seen.accumulate or backwards
        step = TrainingStep(strategy=strategy, devices=devices, amp=seen.amp, accumulate=accumulate)
        facts = seen.facts(step, tracer.optimizers, self._job.gpu.name)
        self._end(
            Traced(
                Trace(events, calls, tuple(notes), tuple(leaves_out), facts["optimizer"]),
                step,
                seen.batch_size,
                has_loader=bool(self._surveys),
                facts=facts,
                amp_helps=seen.weights_are_fp32 and not seen.amp and strategy != "fsdp",
                has_batchnorm=any(norm.training for norm in seen.norms),
                unread_integers=list(tracer.runner.unread_integers),
            )
        )

    def _end(self, message: Traced | PredictionError) -> NoReturn:
        sys.stdout.flush()
        self._send(message)
        os._exit(0)


def _resize(own: int, size: int, tensor: Tensor) -> Tensor:
    is_a_batch = not tensor.is_meta and tensor.dim() and len(tensor) == own
    return resizer(tensor)(size) if is_a_batch else tensor


def _explain(error: BaseException) -> str:
    """Say why the script could not be followed, at which line, and what to do."""
    line = line_of(error)
    place = f" at {line}" if line else ""
    if isinstance(error, PredictionError):
        return f"cannot predict the script{place}: {error}."
    if isinstance(error, NeedsRealGPU):
        return (
            f"cannot predict the script{place}: it needs a real GPU there, as a custom kernel does."
        )
    if isinstance(error, SystemExit):
        return f"the script exited with {error.code!r}{place}. --verbose shows its output."
    advice = explain_error(error) or (
        "Here its tensors have shapes but no data, which may be the cause. --verbose shows its "
        "output and the traceback."
    )
    if isinstance(error, ImportError):
        advice = (
            "Install that package here. If it needs a GPU, as DeepSpeed, bitsandbytes and "
            "flash-attn do, `fit` cannot follow it: turn that part off."
        )
    said = " ".join(str(error).split())[:500]
    return f"the script raised {type(error).__name__}{place}: {said}\n{advice}"
