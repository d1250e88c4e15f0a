"""Running a script under `predict`'s tracing, in a process of its own, and reporting the trace."""

import gc
import io
import os
import pickle
import runpy
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from wrapt import register_post_import_hook

from helpers.emulation.cuda_answers import NeedsRealGPU
from helpers.guards import kernel
from helpers.guards.guarding import describe_skipped, explain_error, guard_process
from helpers.memory.batches import resizer
from helpers.memory.loops import USER_STEPS, follow_optimizer
from helpers.memory.meta_cuda.casts import cuda_casts
from helpers.memory.meta_cuda.kernels import cuda_kernels
from helpers.memory.meta_cuda.meta_as_cuda import describe_gpus, meta_as_cuda
from helpers.memory.meta_cuda.operators import Runner
from helpers.memory.meta_cuda.shapes import PredictionError, tensors_in
from helpers.memory.meta_cuda.step_lines import describe_lines
from helpers.memory.replay import STEADY_STEP
from helpers.memory.scripts import loaders, summary
from helpers.memory.scripts.devices import ScriptDevices
from helpers.memory.scripts.fsdp1 import follow_as_fully_shard
from helpers.memory.scripts.process import FORKS, Job, Traced, Variant
from helpers.memory.scripts.weights import load_only_shapes
from helpers.memory.scripts.wrappers import Wrappers
from helpers.memory.step import TrainingStep
from helpers.memory.strategies import Strategy
from helpers.memory.strategies.base import StepOptions
from helpers.memory.tensors import Tracker
from helpers.memory.tracing import Trace, name_optimizers
from helpers.memory.workspaces import WATCHED
from helpers.usercode import launchers
from helpers.usercode.patching import Patches

Stock = Callable[..., Any]
_MOST_BACKWARDS_IN_A_STEP = 1024


def main() -> NoReturn:
    requests, replies = io.FileIO(os.dup(0)), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    job, scratch = pickle.load(requests)
    gc.enable()

    def send(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    TracedScript(job, scratch, partial(pickle.load, requests), send).run()


class TracedScript:
    """Follows the script to its first batch, and from there through the steps of a variant."""

    def __init__(
        self, job: Job, scratch: Path, receive: Callable[[], Variant], send: Callable[[Any], None]
    ) -> None:
        self._job, self._receive, self._send = job, receive, send
        self._guard = guard_process(scratch, kernel.has_landlock())
        self._runner, self._tracker = Runner(stand_in=1), Tracker(meta=True, watched=WATCHED)
        self._tracker.run = self._run_operator
        self._runner.on_upload = partial(self._tracker.count, kind="inputs")
        self._mode = ScriptDevices(self._runner, self._tracker)
        self._wrappers, self._patches = Wrappers(self._tracker, job.devices), Patches()
        self._first_variant = receive()
        self._variant: Variant | None = None  # Until training begins.
        self._validation, self._autocast = loaders.Validation(), ExitStack()
        self._surveys: dict[DataLoader[Any], loaders.Survey] = {}
        self._steps = USER_STEPS
        self._first_event = 0  # What a remedy has replaced lies before it.
        self._is_after_backward, self._is_in_backward = True, False
        # What the script has been seen to do.
        self._optimizers: list[Optimizer] = []
        self._backwards: Counter[int] = Counter()  # By step.
        self._amp: torch.dtype | None = None
        self._recomputes = False
        self._batch_size: int | None = None
        self._shapes = ""
        self._accumulate = self._batches_held = 0  # Set where a framework's accumulation was cut.

    def run(self) -> NoReturn:
        job = self._job
        self._send(f"Running {Path(job.command[0]).name} up to its first batch")
        self._install()
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        sys.argv = list(job.command)
        sys.path.insert(
            0, os.getcwd() if job.is_module else str(Path(sys.argv[0]).resolve().parent)
        )
        del sys.modules["helpers"]  # The script may have a module of that name.
        try:
            with self._tracker:
                if job.is_module:
                    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException as error:
            traceback.print_exc()
            if not isinstance(error, SystemExit) or error.code:
                self._end(PredictionError(_explain(error)))
        self._finish()

    def _install(self) -> None:
        patches, gpu, runner = self._patches, self._job.gpu, self._runner
        patches.enter_context(cuda_casts())
        patches.enter_context(cuda_kernels(gpu.capability, runner.note))
        patches.enter_context(meta_as_cuda(self._mode, gpu.capability))
        describe_gpus(self._job.devices, gpu.capability, patches, gpu.name, gpu.memory)
        self._mode.install(patches)
        self._wrappers.install(patches)
        follow_as_fully_shard(patches, runner.note, self._optimizers)
        load_only_shapes(patches, self._mode, runner, self._job.devices, self._send)
        launchers.pass_local_rank(lambda: None, patches)
        launchers.answer_as_srun(self._job.devices, lambda: None, patches)
        launchers.pretend_terminal(patches)
        patches.wrap(Optimizer, "__init__", self._make_optimizer)
        patches.wrap(DataLoader, "__iter__", self._iterate)
        patches.wrap(torch.autograd, "backward", self._backward)
        nn.modules.module.register_module_forward_pre_hook(self._before_module)
        # A framework's accumulation is cut to two batches. All later ones are like the second.
        for module, owner, method in [
            ("transformers.trainer", "Trainer", "train"),
            ("accelerate.accelerator", "Accelerator", "accumulate"),
            ("lightning.pytorch", "Trainer", "fit"),
            ("pytorch_lightning", "Trainer", "fit"),
        ]:
            register_post_import_hook(partial(self._wrap_framework, owner, method), module)

    def _wrap_framework(self, owner: str, method: str, module: Any) -> None:
        def cut_accumulation(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            name = "accumulate_grad_batches" if method == "fit" else "gradient_accumulation_steps"
            settings = trainer.args if method == "train" else trainer
            if method == "train":  # That loop keeps nothing from one step to the next.
                self._steps, settings.save_strategy = STEADY_STEP, "no"
            if (batches := getattr(settings, name)) > 2:
                setattr(settings, name, 2)
                self._accumulate = batches
                # transformers' Trainer moves all of a step's batches to the GPU first.
                self._batches_held = batches - 2 if method == "train" else 0
            return stock(trainer, *args, **kwargs)

        self._patches.wrap(getattr(module, owner), method, cut_accumulation)

    def _make_optimizer(self, stock: Stock, optimizer: Optimizer, *args: Any, **kw: Any) -> None:
        stock(optimizer, *args, **kw)
        if not isinstance(optimizer, ZeroRedundancyOptimizer):  # It makes one for its share.
            self._optimizers.append(optimizer)
            if (variant := self._first_variant).resize_uploads_from and variant.batch_size:
                self._mode.before_upload = partial(
                    _resize, variant.resize_uploads_from, variant.batch_size
                )
            follow_optimizer(
                optimizer, Strategy(StepOptions(), nn.Module(), self._tracker), self._runner
            )

    def _iterate(self, _stock: Stock, loader: DataLoader[Any]) -> loaders.Batches:
        passes_before = self._validation.passes

        def replacement() -> Callable[[], Any] | None:
            if self._validation.passes - passes_before >= loaders.VALIDATION_BATCHES:
                raise StopIteration
            if not (self._optimizers and torch.is_grad_enabled()):
                return None
            if loader not in self._surveys:
                self._surveys[loader] = loaders.survey(loader)
            return partial(self._make_batch, loader)

        return loaders.Batches(loader, replacement, lambda: self._tracker.steps_made)

    def _make_batch(self, loader: DataLoader[Any]) -> Any:
        found = self._surveys[loader]
        variant = self._variant or self._begin_training()
        # A second loader, as of unlabelled data, keeps its proportion to the first.
        own = next(iter(self._surveys.values())).batch_size
        size = max(1, found.batch_size * (variant.batch_size or own) // own)
        batch = loaders.make_batch(loader, found, size)
        if not self._shapes and loader.batch_sampler is not None:
            self._note_batch(size, tensors_in(batch))
            nbytes = sum(tensor.nbytes for tensor in tensors_in(batch)) * self._batches_held
            self._held = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            self._tracker.count(self._held, "inputs")
        return batch

    def _note_batch(self, size: int | None, tensors: list[Tensor]) -> None:
        self._batch_size = size
        shapes = dict.fromkeys(" × ".join(map(str, t.shape)) for t in tensors if t.dim())
        self._shapes = ", ".join(list(shapes)[:3]) or "no tensors"

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._recomputes |= self._is_in_backward
        if torch.is_grad_enabled() and torch.is_autocast_enabled("cuda"):
            self._amp = torch.get_autocast_dtype("cuda")
        if not self._is_after_backward or not self._optimizers:
            return
        if not torch.is_grad_enabled():
            self._validation.note_pass(module, may_reuse=not self._backwards)
            return
        self._is_after_backward = False
        self._validation.stop_reusing()
        variant = self._variant or self._begin_training()
        if variant.adds_amp:
            self._autocast.enter_context(torch.autocast("cuda", torch.float16))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.dim()]
        if not self._shapes and tensors:
            self._note_batch(len(tensors[0]), tensors)
            self._runner.notes["batch"] = "Assumed: dimension 0 of the model's input is the batch."

    def _backward(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # A reentrant checkpoint calls backward inside backward.
            return stock(*args, **kwargs)
        self._autocast.close()
        if self._variant is None:  # It has called no module, and no DataLoader.
            self._begin_training()
        self._is_in_backward = True
        stock(*args, **kwargs)
        self._is_in_backward, self._is_after_backward = False, True
        self._validation.passes = 0
        for strategy in self._wrappers.strategies:
            strategy.after_backward(True)
        self._backwards[step := self._tracker.step] += 1
        if self._backwards[step] > _MOST_BACKWARDS_IN_A_STEP:
            raise PredictionError("it calls backward again and again, and steps no optimizer")
        self._send(f"\rstep {step} of {self._steps}, batch {self._backwards[step]}")

    def _run_operator(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run one operator or, after the last step, report the trace and end the process."""
        # Stopping with an exception would run the script's `finally` blocks.
        if self._tracker.step > self._steps:
            self._finish()
        return self._runner(op, args, kwargs)

    def _begin_training(self) -> Variant:
        """Start to trace a variant, and return it.

        Where forks are safe, each variant runs in a fork, and the parent waits here for the next.
        """
        gc.collect()
        is_zero = self._wrappers.name == "zero1"
        self._weights = summary.find_weights(self._tracker, self._optimizers, is_zero)
        # As in `predict`, the collector runs only after each optimizer step, which is repeatable.
        gc.freeze()
        gc.disable()
        self._variant = variant = self._first_variant
        while FORKS and (child := os.fork()):
            if os.waitpid(child, 0)[1]:
                os._exit(1)
            self._variant = variant = self._receive()
        self._send(_describe_variant(variant))
        self._runner.stand_in = variant.stand_in
        if variant.keeps_gradients:
            for owner in (Optimizer, nn.Module):
                self._patches.set(owner, "zero_grad", lambda *_, **__: None)
        if variant.sharding:
            self._wrappers.replace_ddp(variant.sharding, self._optimizers, variant.keeps_gradients)
            self._first_event = len(self._tracker.usage.events)
        return variant

    def _finish(self) -> NoReturn:
        """Send the trace and the facts about the script to the caller, and end the process."""
        tracker, wrappers = self._tracker, self._wrappers
        steps = {event.step for event in tracker.usage.events if event.phase == "backward"}
        if not tracker.optimizers or max(steps, default=0) < STEADY_STEP:
            reason = "the script ended before its second optimizer step on a GPU"
            if self._backwards and not steps:
                reason = "the script trains on the CPU: it never moves its model to a GPU"
            self._end(PredictionError(f"{reason}."))
        events, calls = summary.cut_trace(tracker, self._first_event, min(max(steps), self._steps))
        if wrappers.name == "fsdp":
            events = summary.name_gathered_weights(events)

        devices = wrappers.devices if wrappers.name else 1
        notes = [*self._runner.notes.values(), *describe_skipped(self._guard)]
        notes += [found.note for found in self._surveys.values() if found.note]
        if devices != self._job.devices:
            notes.append(f"The script trains on {devices} of the {self._job.devices} GPUs.")
        leaves_out = ["what the script does after these steps, such as validation"]
        leaves_out += ["nccl's buffers"] * (devices > 1)
        leaves_out += ["the caches of FSDP's own CUDA streams"] * (wrappers.name == "fsdp")
        optimizer = name_optimizers(tracker.optimizers)
        backwards = max(self._backwards.values(), default=1) if len(tracker.optimizers) == 1 else 1
        accumulate = self._accumulate or backwards
        step = TrainingStep(
            strategy=wrappers.name, devices=devices, amp=self._amp, accumulate=accumulate
        )
        facts = {
            "weights": self._weights.description,
            "optimizer": optimizer,
            "autocast": str(self._amp or "off").removeprefix("torch."),
            "checkpointing": "on" if self._recomputes else "off",
            "strategy": summary.describe_strategy(step, self._job.gpu.name),
            "batch": summary.describe_batch(step, self._batch_size, self._shapes),
        }
        self._end(
            Traced(
                Trace(events, calls, tuple(notes), tuple(leaves_out), False, optimizer),
                step,
                self._batch_size,
                bool(self._surveys),
                facts,
                amp_helps=self._weights.are_fp32 and not self._amp and wrappers.name != "fsdp",
                has_batchnorm=any(norm.training for norm in self._weights.norms),
                unread_integers=list(self._runner.unread_integers),
            )
        )

    def _end(self, message: Traced | PredictionError) -> NoReturn:
        sys.stdout.flush()
        self._send(message)
        os._exit(0)


def _resize(own: int, size: int, tensor: Tensor) -> Tensor:
    is_a_batch = not tensor.is_meta and tensor.dim() and len(tensor) == own
    return resizer(tensor)(size) if is_a_batch else tensor


def _describe_variant(variant: Variant) -> str:
    changes = [f"a batch of {variant.batch_size}"] * bool(variant.batch_size)
    changes += ["accumulation"] * variant.keeps_gradients + ["AMP"] * variant.adds_amp
    changes += [summary.STRATEGY_NAMES[variant.sharding.strategy or ""]] if variant.sharding else []
    return f"Tracing it with {' and '.join(changes)}" if changes else "Tracing it as it is"


def _explain(error: BaseException) -> str:
    line = describe_lines(list(traceback.walk_tb(error.__traceback__))[::-1])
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
