"""Running a training step on meta tensors, and logging what it allocates."""

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm

from helpers.emulation.cuda_answers import NeedsRealGPU, PretendGPU, pretend_answers
from helpers.guards.guarding import describe_skipped, guarded
from helpers.memory.events import Event
from helpers.memory.gpus import GPU
from helpers.memory.loops import StandardLoop, UserLoop
from helpers.memory.meta_cuda.casts import cast_as_cuda
from helpers.memory.meta_cuda.groups import pretend_process_group
from helpers.memory.meta_cuda.kernels import NOT_COMPILED, use_cuda_kernels
from helpers.memory.meta_cuda.meta_as_cuda import MetaAsCuda
from helpers.memory.meta_cuda.notes import PredictionError, line_of
from helpers.memory.meta_cuda.shapes import map_tensors, without_data
from helpers.memory.meta_cuda.tracer import Tracer
from helpers.memory.meta_cuda.values import Values
from helpers.memory.report import PLAIN_SGD, WARNING
from helpers.memory.step import TrainingStep, check_model
from helpers.memory.strategies import STRATEGIES
from helpers.memory.strategies.units import unit_names
from helpers.memory.workspaces import RULES, cudnn
from helpers.memory.workspaces.timeline import Call
from helpers.usercode.generators import random_state, random_state_kept
from helpers.usercode.patching import Patches

_EVAL_MODE = "eval mode, which turns off dropout and transformers' gradient checkpointing"


@dataclass(frozen=True)
class Trace:
    """The tensors of a few steps, and the calls whose kernels take memory of their own."""

    events: Sequence[Event]
    calls: Sequence[Call]
    notes: tuple[str, ...]
    leaves_out: tuple[str, ...]
    optimizer: str
    # No code outside PyTorch read a size, and no value decided anything.
    ignores_sizes_and_values: bool = False


def trace_step(model: nn.Module, batch: object, step: TrainingStep, gpu: GPU | None) -> Trace:
    """Trace a copy of `model`. The model, the batch and the random state stay as they were."""
    check_model(model)
    # Imported here, since it takes over a second, which `track` and the caller of a script need
    # not wait for. Any later, it would run under the trace's guards and patches.
    import_module("torch._dynamo")
    if step.units is not None:  # They may be the original's modules, which the copy does not have.
        step = replace(step, units=unit_names(model, step.units))
    # With no GPU named, kernels are chosen as for an A100, and only convolutions are reported.
    pretend, watched = PretendGPU(), cudnn.RULES
    if gpu:
        pretend, watched = PretendGPU(major=gpu.capability[0], minor=gpu.capability[1]), RULES

    def run(tracer: Tracer) -> Trace:
        with guarded() as guard, _no_automatic_collection():
            trace = _trace(model, batch, step, pretend, tracer)
        return replace(trace, notes=(*trace.notes, *describe_skipped(guard)))

    first = Tracer(stand_in=1, watched=watched)
    unread = first.runner.unread_integers
    try:
        trace = run(first)
        # A count that only goes to a log, as for accuracy, gives the same step with any value.
        if not unread or run(Tracer(stand_in=2, watched=watched)).events == trace.events:
            return trace
    except (RuntimeError, IndexError, ValueError) as error:
        if isinstance(error, PredictionError) or not unread:
            raise
    raise PredictionError(
        f"cannot predict the step at {' or '.join(unread)}: "
        f"a shape depends on a number that needs the data, {next(iter(unread.values()))}."
    )


def _trace(
    original: nn.Module, batch: object, step: TrainingStep, gpu: PretendGPU, tracer: Tracer
) -> Trace:
    runner, mode = tracer.runner, MetaAsCuda(tracer)
    with torch.inference_mode(False), torch.enable_grad(), Patches() as patches:
        model = _copy_without_data(original, runner.values)
        if any(module._compiled_call_impl for module in original.modules()):  # A copy drops it.
            tracer.notes.add(NOT_COMPILED, names_line=False)
        if step.loop is None and (parts := _trained_in_eval_mode(model)):
            assumed = f"Assumed: your loop calls train(). At the moment {_name_parts(parts)} is in"
            tracer.notes.add(f"{assumed} {_EVAL_MODE}", names_line=False)
            for part in parts.values():
                part.train()
        patches.enter_context(random_state_kept())
        cast_as_cuda(patches)
        use_cuda_kernels(patches, gpu.capability, tracer.notes)
        if step.strategy not in (None, "dp"):
            patches.enter_context(pretend_process_group(step.devices))
        before = random_state()
        try:
            strategy = STRATEGIES[step.strategy](step, model, tracer)
            make_batch = partial(map_tensors, runner.values.copy_input, batch)
            loop = (UserLoop if step.loop else StandardLoop)(strategy, tracer, make_batch)
            with Patches() as in_loop:
                # transformers caches whether there is a GPU, and would believe in ours for good.
                pretend_answers(1, in_loop, gpu, for_libraries=False)
                mode.install(in_loop)
                with tracer:
                    loop.run()
        except (PredictionError, NeedsRealGPU) as error:
            raise PredictionError(_explain(error, model, tracer.phase)) from None
        leaves_out = strategy.leaves_out()
        if random_state() != before:
            leaves_out += ("other outcomes of the random numbers that the step drew on the CPU",)
    notes = (*strategy.notes(), *tracer.notes)
    if step.loop and (parts := _trained_in_eval_mode(model)):
        notes += (
            f"{WARNING} your loop trains {_name_parts(parts)} in {_EVAL_MODE}. "
            "Call model.train() in the loop.",
        )
    depends_on_data = mode.read_sizes or runner.used_values or runner.unread_integers
    optimizer = name_optimizers(tracer.optimizers)
    events = tracer.usage.events
    return Trace(events, tracer.calls, notes, leaves_out, optimizer, not depends_on_data)


@contextmanager
def _no_automatic_collection() -> Iterator[None]:
    """Keep the garbage collector from releasing tensors in cycles at unrepeatable moments.

    The tracer calls it after each optimizer step instead. That is quick while the objects from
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


def name_optimizers(optimizers: Sequence[torch.optim.Optimizer]) -> str:
    def name(optimizer: torch.optim.Optimizer) -> str:
        if type(optimizer) is not torch.optim.SGD:
            return type(optimizer).__name__
        has_momentum = any(group["momentum"] for group in optimizer.param_groups)
        return "SGD with momentum" if has_momentum else PLAIN_SGD

    return " and ".join(dict.fromkeys(map(name, optimizers))) or "no optimizer"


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


def _explain(error: BaseException, model: nn.Module, phase: str) -> str:
    """Put the innermost layer that was running, and the user's line, before the reason."""
    names = {id(module): name for name, module in model.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    layer = next((owner for owner in reversed(owners) if id(owner) in names), None)
    if layer is None:
        places = {"optimizer": "the optimizer", "backward": "the backward pass"}
        place = places.get(phase, "the step")
    elif names[id(layer)]:
        place = f"layer `{names[id(layer)]}` ({type(layer).__name__})"
    else:
        place = f"the forward pass of {type(layer).__name__}"
    if line := line_of(error):
        place += f" at {line}"
    if isinstance(error, NeedsRealGPU):
        return f"cannot predict {place}: it needs a real GPU. Leave it out for the prediction."
    return f"cannot predict {place}: {error}."
