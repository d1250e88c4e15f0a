"""Running a training step on meta tensors, and logging what it allocates."""

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm

from helpers.emulation.cuda_answers import NeedsRealGPU
from helpers.emulation.randomness import random_state, random_state_kept
from helpers.guards.guarding import describe_skipped, guarded
from helpers.memory.calls import Call
from helpers.memory.events import Event
from helpers.memory.gpus import GPU
from helpers.memory.loops import StandardLoop, UserLoop
from helpers.memory.meta_cuda.casts import cuda_casts
from helpers.memory.meta_cuda.groups import pretend_process_group
from helpers.memory.meta_cuda.kernels import NOT_COMPILED, cuda_kernels
from helpers.memory.meta_cuda.meta_as_cuda import MetaAsCuda, meta_as_cuda
from helpers.memory.meta_cuda.operators import Runner
from helpers.memory.meta_cuda.shapes import PredictionError, map_tensors, without_data
from helpers.memory.meta_cuda.step_lines import describe_lines
from helpers.memory.meta_cuda.values import Values
from helpers.memory.report import PLAIN_SGD, WARNING
from helpers.memory.step import TrainingStep, check_model
from helpers.memory.strategies import STRATEGIES
from helpers.memory.strategies.units import unit_names
from helpers.memory.tensors import Tracker
from helpers.memory.workspaces import WATCHED, cudnn

_DEFAULT_CAPABILITY = 8, 0  # With no GPU named, kernels are chosen as for an A100.


@dataclass(frozen=True)
class Trace:
    """The tensors of a few steps, and the calls whose kernels take memory of their own."""

    events: Sequence[Event]
    calls: Sequence[Call]
    notes: tuple[str, ...]
    leaves_out: tuple[str, ...]
    # No code outside PyTorch read a size, and no value decided anything.
    ignores_sizes_and_values: bool
    optimizer: str


def trace_step(model: nn.Module, batch: Any, step: TrainingStep, gpu: GPU | None) -> Trace:
    """Trace a copy of `model`. The model, the batch and the random state stay as they were."""
    check_model(model)
    if STRATEGIES[step.strategy].has_units:  # They may be the original's modules, not the copy's.
        step = replace(step, units=unit_names(model, step.units))

    def run(runner: Runner) -> Trace:
        with guarded() as guard:
            trace = _trace(model, batch, step, gpu, runner)
        return replace(trace, notes=(*trace.notes, *describe_skipped(guard)))

    runner = Runner(stand_in=1)
    try:
        trace = run(runner)
        # A count that only goes to a log, as for accuracy, gives the same step with any value.
        if not runner.unread_integers or run(Runner(stand_in=2)).events == trace.events:
            return trace
    except (RuntimeError, IndexError, ValueError) as error:
        if isinstance(error, PredictionError) or not runner.unread_integers:
            raise
    reason = next(iter(runner.unread_integers.values()))
    raise PredictionError(
        f"cannot predict the step at {' or '.join(runner.unread_integers)}: "
        f"a shape depends on a number that needs the data, {reason}."
    )


@contextmanager
def _no_automatic_collection() -> Iterator[None]:
    """Keep the garbage collector from running by itself in this block.

    The garbage collector would release tensors in reference cycles at unrepeatable moments.

    The loops call it after each optimizer step instead. That is quick while the objects from
    before the trace are frozen, which are most of a process that has imported PyTorch.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # The model's copy.
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@_no_automatic_collection()
def _trace(
    original: nn.Module, batch: Any, step: TrainingStep, gpu: GPU | None, runner: Runner
) -> Trace:
    capability = gpu.capability if gpu else _DEFAULT_CAPABILITY
    tracker = Tracker(meta=True, watched=WATCHED if gpu else frozenset(cudnn.RULES))
    tracker.run, runner.on_upload = runner, partial(tracker.count, kind="inputs")
    mode = MetaAsCuda(runner, tracker.is_on_host)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        model = _copy_without_data(original, runner.values)
        if any(module._compiled_call_impl for module in original.modules()):  # A copy drops it.
            runner.notes["compiled"] = f"{NOT_COMPILED}."
        if step.loop is None and (parts := _trained_in_eval_mode(model)):
            runner.notes["eval"] = (
                f"Assumed: your loop calls train(). At the moment {_name_parts(parts)} is in eval "
                "mode, which turns off dropout and transformers' gradient checkpointing."
            )
            for part in parts.values():
                part.train()
        strategy = STRATEGIES[step.strategy](step, model, tracker)
        stack.enter_context(random_state_kept())
        stack.enter_context(cuda_casts())
        stack.enter_context(cuda_kernels(capability, runner.note))
        if step.strategy is not None and not strategy.splits_batch:
            stack.enter_context(pretend_process_group(step.devices))
        before = random_state()
        try:
            strategy.prepare()
            make_batch = partial(map_tensors, partial(_input, runner.values), batch)
            loop = (UserLoop if step.loop else StandardLoop)(step, strategy, runner, make_batch)
            with meta_as_cuda(mode, capability), tracker:
                loop.run()
        except (PredictionError, NeedsRealGPU) as error:
            raise PredictionError(explain(error, model, tracker)) from None
        leaves_out = strategy.leaves_out()
        if random_state() != before:
            drawn = "other outcomes of the random numbers that the step drew on the CPU"
            leaves_out += (drawn,)
    notes = (*strategy.notes(), *runner.notes.values())
    if step.loop and (parts := _trained_in_eval_mode(model)):
        notes += (
            f"{WARNING} your loop trains {_name_parts(parts)} in eval mode, which turns off "
            "dropout and transformers' gradient checkpointing. Call model.train() in the loop.",
        )
    ignores_sizes_and_values = not (mode.read_sizes or runner.used_values or runner.unread_integers)
    optimizer = name_optimizers(tracker.optimizers)
    return Trace(
        tracker.usage.events, tracker.calls, notes, leaves_out, ignores_sizes_and_values, optimizer
    )


def name_optimizers(optimizers: Sequence[torch.optim.Optimizer]) -> str:
    def name(optimizer: torch.optim.Optimizer) -> str:
        if type(optimizer) is not torch.optim.SGD:
            return type(optimizer).__name__
        has_momentum = any(group["momentum"] for group in optimizer.param_groups)
        return "SGD with momentum" if has_momentum else PLAIN_SGD

    return " and ".join(dict.fromkeys(map(name, optimizers))) or "no optimizer"


def _input(values: Values, tensor: Tensor) -> Tensor:
    return values.adopt_input(without_data(tensor), tensor)


def _copy_without_data(original: nn.Module, values: Values) -> nn.Module:
    for name, module in original.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise PredictionError(
                f"cannot predict {f'layer `{name}`' if name else 'this model'}: it is scripted, "
                "which changes what it keeps. Pass the plain module."
            )

    def convert(tensor: Tensor) -> Tensor:
        meta = without_data(tensor)
        return meta if tensor.is_meta else values.adopt(meta, tensor)

    try:
        model = map_tensors(convert, original)
    except TypeError as error:
        raise PredictionError(
            f"cannot predict this model: it cannot be copied ({error}). "
            "Remove that attribute for the prediction."
        ) from None
    for module in model.modules():
        if isinstance(module, BatchNorm1d | BatchNorm2d | BatchNorm3d | SyncBatchNorm):
            module.momentum = 0.1  # None would read the step counter's value.
    return model


def _trained_in_eval_mode(model: nn.Module) -> dict[str, nn.Module]:
    """Find the outermost parts in eval mode that have layers to train, as `from_pretrained` leaves.

    A frozen backbone has none, and a single BatchNorm or dropout layer in eval mode is meant.
    """
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if module.training or any(not outer or name.startswith(f"{outer}.") for outer in found):
            continue
        has_layers = not name or list(module.children())
        if has_layers and any(parameter.requires_grad for parameter in module.parameters()):
            found[name] = module
    return found


def _name_parts(parts: dict[str, nn.Module]) -> str:
    first = next(iter(parts))
    return (f"`{first}`" if first else "the model") + " and more" * (len(parts) > 1)


def explain(error: BaseException, model: nn.Module, tracker: Tracker) -> str:
    """Put the innermost layer that was running, and the user's line, before the reason."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    names = {id(module): name for name, module in model.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in frames]
    layer = next((owner for owner in owners if id(owner) in names), None)
    if layer is None:
        place = {"optimizer": "the optimizer", "backward": "the backward pass"}.get(
            tracker.phase, "the step"
        )
    elif names[id(layer)]:
        place = f"layer `{names[id(layer)]}` ({type(layer).__name__})"
    else:
        place = f"the forward pass of {type(layer).__name__}"
    if line := describe_lines(frames):
        place += f" at {line}"
    if isinstance(error, NeedsRealGPU):
        return f"cannot predict {place}: it needs a real GPU. Leave it out for the prediction."
    return f"cannot predict {place}: {error}."
