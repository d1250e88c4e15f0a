"""Six of these answers are classes, so their checks have a class's name."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.emulation.devices import virtual_devices
from helpers.labbook.blame import NotAttempted
from helpers.labbook.comparing import mismatch
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import linear, numbers
from helpers.labbook.exercises.own_sharding import ShardedStep, step_sharded
from helpers.labbook.exercises.own_wrappers import (
    Outcome,
    StepEvents,
    train_beside_stock,
    without_stock_code,
)
from helpers.labbook.judging import Case
from helpers.workers.collectives import record_collectives

TOLERANCE = 1e-9  # Everything is in float64, whose rounding is 1e-16.
BUCKET_BYTES = 500
_WEIGHT, _BIAS = 1.5, 0.25  # Of a norm. With 1 and 0, applying them twice would not show.


class _Scale(nn.Module):
    """A buffer that changes the output, as a fixed positional encoding does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.rand(width) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


def _plain_model() -> nn.Module:
    layers = map(nn.Linear, (3, 8, 16, 4), (8, 16, 4, 2))
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))


def _odd_model(width: int = 7) -> nn.Module:
    frozen, first, second = (nn.Linear(width, width) for _ in range(3))
    second.weight = first.weight
    start = _Scale(3), nn.Linear(3, width), nn.Tanh(), frozen.requires_grad_(False)
    return nn.Sequential(*start, nn.BatchNorm1d(width), first, nn.Tanh(), second)


_ODD = "a model with frozen and tied weights, and with buffers"


def _draw_values(what: str, expected: Tensor, actual: Tensor) -> object:
    from helpers import views

    series = {
        "PyTorch's": expected.flatten()[:16].tolist(),
        "yours": actual.flatten()[:16].tolist(),
    }
    places = range(len(series["yours"]))
    return views.lines(places, series, f"{what}: yours, beside PyTorch's", "element", "value")


def _expect(
    case: Case,
    actual: object,
    expected: Tensor,
    what: str,
    known: Mapping[str, object] | None = None,
) -> None:
    draw = partial(_draw_values, what.capitalize(), expected)
    case.expect(actual, expected, what, known=known, tolerance=TOLERANCE, draw=draw)


def _joined(gradients: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def _expect_the_same_to_be_missing(
    case: Case, actual: Iterable[Tensor | None], expected: Iterable[Tensor | None]
) -> None:
    for mine, theirs in zip(actual, expected, strict=True):
        case.require(mine is None or theirs is not None, "A frozen parameter got a gradient.")
        case.require(
            mine is not None or theirs is None,
            "A parameter of the model got no gradient. A copy must stay in autograd's graph, as "
            "`clone()` does, and `deepcopy` and `detach()` do not.",
        )


@exercise(
    "x.chunk(devices) scatters, and torch.cat gathers. A replica is a dict from names to copies.",
    "torch.func.functional_call(model, tensors, chunk) runs the model with other tensors. "
    "A parameter's clone() passes its gradient back to the parameter.",
    "Take the tensors from named_parameters() and named_buffers(). Give replica 0 the model's own "
    "buffers. Make all the copies before you run any replica.",
)
def data_parallel(answer: Answer) -> None:
    def compare(case: Case, model: nn.Module, samples: int, devices: int) -> None:
        stock, x = copy.deepcopy(model.double()), numbers(samples, 3)
        with virtual_devices(devices):
            (expected := nn.DataParallel(stock)(x)).square().sum().backward()
        calls: list[tuple[int, Tensor]] = []
        layer = next(part for part in model.modules() if isinstance(part, nn.Linear))
        layer.register_forward_pre_hook(lambda it, args: calls.append((len(args[0]), it.weight)))  # type: ignore[arg-type]
        with without_stock_code(case):
            output = case.run(answer, model, x, devices)
        sizes = [len(chunk) for chunk in x.chunk(devices)]
        has_the_shape = isinstance(output, Tensor) and output.shape == expected.shape
        case.require(has_the_shape, "Return one tensor, with a row for each sample.")
        case.expect([size for size, _ in calls], sizes, "the replicas' numbers of samples")
        case.require(
            len({weight.data_ptr() for _, weight in calls}) == len(sizes),
            "Some replicas use the same memory for a parameter. Each device needs its own copy.",
        )
        _expect(case, output, expected.detach(), "the output")
        if output.requires_grad:
            case.run(output.square().sum().backward)
        mine, theirs = ([p.grad for p in part.parameters()] for part in (model, stock))
        _expect_the_same_to_be_missing(case, mine, theirs)
        _expect(case, _joined(mine), _joined(theirs), "the gradients")
        case.require(
            mismatch(list(model.buffers()), list(stock.buffers()), TOLERANCE) is None,
            "The model must keep replica 0's updates of the buffers, and no other replica's.",
        )

    compare(Case("8 samples on 2 devices"), _plain_model(), 8, 2)
    compare(Case("9 samples on 4 devices"), _plain_model(), 9, 4)
    compare(Case(_ODD), _odd_model(), 11, 3)
    compare(Case("another model", hidden=True), _odd_model(5), 14, 4)


def _check_wrapper(
    wrap: Callable[[nn.Module], nn.Module],
    check_events: Callable[[Case, Outcome, StepEvents], None],
    micro_batches: int = 1,
) -> None:
    """Compare a wrapper's results with stock DDP's, and then its all-reduces with the stage's."""
    cases: list[tuple[Case, Callable[[], nn.Module], int]] = [
        (Case("four layers on 2 ranks"), _plain_model, 2),
        (Case(f"{_ODD}, on 2 ranks"), _odd_model, 2),
        (Case("another model on more ranks", hidden=True), partial(_odd_model, 6), 3),
    ]
    for case, make, ranks in cases:
        work = partial(train_beside_stock, case, wrap, make, micro_batches)
        outcomes = case.launch(work, ranks)
        for rank, outcome in enumerate(outcomes):
            kinds = "parameters, also the frozen ones", "buffers"
            for kind, mine, theirs in zip(kinds, outcome.state, outcome.stock_state, strict=True):
                if not torch.equal(mine, theirs):
                    raise case.wrong(
                        f"Rank {rank} does not start from rank 0's {kind}. Broadcast them.",
                        draw=partial(_draw_values, f"Rank {rank}'s first values", theirs, mine),
                    )
        for number in range(len(outcomes[0].steps)):
            for rank, outcome in enumerate(outcomes):
                what = f"rank {rank}'s gradients in step {number + 1}"
                _check_gradients(case, outcome.steps[number], ranks, what)
        for outcome in outcomes:  # In the last step: until then, an answer may learn the order.
            check_events(case, outcome, outcome.steps[-1])


def _check_gradients(case: Case, step: StepEvents, ranks: int, what: str) -> None:
    mine, theirs = step.gradients.values(), step.stock_gradients.values()
    draw = partial(_draw_values, what.capitalize(), _joined(theirs), _joined(mine))
    if step.never_waited:
        raise case.wrong(
            f"finish() returned, and nothing had waited for {step.never_waited} all-reduces. Their "
            "results may not be there yet: keep each one's work, and call its wait().",
            draw=draw,
        )
    _expect_the_same_to_be_missing(case, mine, theirs)
    is_right = mismatch(_joined(mine), _joined(theirs), TOLERANCE) is None
    if step.waited_for_earlier_step and (step.changed_before_wait or not is_right):
        raise case.wrong(
            "finish() also goes through the all-reduces of earlier steps, so it changes a gradient "
            "once more in each step. Empty your list at the end of finish().",
            draw=draw,
        )
    case.require(
        not step.changed_before_wait,
        "A gradient changed while its all-reduce was running. Divide by the world size either "
        "before the all-reduce starts, or after you have waited for it.",
    )
    if step.unsent_advice and not is_right:
        raise case.wrong(step.unsent_advice, draw=draw)
    # One parameter at a time, so that the numbers which are shown are those that differ.
    for name, right in step.stock_gradients.items():
        if right is None or (local := step.local_gradients[name]) is None:
            continue
        known = {
            "That is the sum over the ranks. Divide by the world size.": right * ranks,
            "You divide by the world size twice.": right / ranks,
            "That is this rank's own gradient. No average has reached `.grad`.": local,
            "That is this rank's own part. The result must reach `.grad`.": local / ranks,
        }
        _expect(case, step.gradients[name], right, f"{what}, for `{name}`", known)


def _draw_all_reduces(step: StepEvents, right: list[int]) -> object:
    """Draw when the answer's all-reduces start, beside when they should."""
    # `right` has the bytes of each all-reduce. Each starts when that many more are ready.
    from helpers import views

    ready = [0, *accumulate(step.ready)]
    mine = [sum(start <= count for start, _ in step.all_reduces) for count in range(len(ready))]
    theirs = [sum(end <= nbytes for end in accumulate(right)) for nbytes in ready]
    return views.lines(
        range(len(ready)),
        {"this stage's": theirs, "yours": mine},
        "When the all-reduces start: yours, beside this stage's",
        "gradients that backward has computed",
        "all-reduces started so far",
    )


def _require_sizes(case: Case, step: StepEvents, right: list[list[int]], advice: str) -> None:
    sizes = [nbytes for _, nbytes in step.all_reduces]
    if sorted(sizes) not in map(sorted, right):
        found = "" if case.hidden else f"Yours have {sizes} bytes, and should have {right[0]}."
        draw = partial(_draw_all_reduces, step, right[0])
        raise case.wrong(
            f"The gradients are right, but not the all-reduces. {advice}", found, draw=draw
        )


def _require_overlap(case: Case, step: StepEvents) -> None:
    """By the order of events: an all-reduce starts before the gradient after it is computed."""
    draw = partial(_draw_all_reduces, step, sizes := [nbytes for _, nbytes in step.all_reduces])
    for (start, _), sent in zip(step.all_reduces, accumulate(sizes), strict=True):
        if sum(step.ready[:start]) > sent:
            raise case.wrong(
                "The gradients are right, but an all-reduce starts late, so it overlaps with less "
                "of backward. Stage 2 did that. Start each from a hook, as soon as it can start.",
                draw=draw,
            )
    case.require(
        not step.waited_in_backward,
        "The gradients are right, but backward stops and waits for an all-reduce, so nothing "
        "overlaps. Pass async_op=True, and wait only in finish().",
    )


def _one_for_each_gradient(case: Case, _: Outcome, step: StepEvents) -> None:
    _require_sizes(case, step, [step.ready], "Make one for each gradient.")


@exercise(
    "Two things must be the same on all ranks: the model at the start, and each step's gradients.",
    "dist.broadcast(tensor, src=0) and dist.all_reduce(tensor) work in place. all_reduce sums.",
    "Broadcast the values of module.state_dict(). In finish, skip a parameter whose grad is None.",
)
def NaiveDDP(answer: Answer) -> None:
    _check_wrapper(answer, _one_for_each_gradient)


@exercise(
    "parameter.register_post_accumulate_grad_hook(f) calls f(parameter) when its grad is complete.",
    "With async_op=True, all_reduce returns a work at once. Keep the works in a list.",
    "Do not touch a gradient between the start of its all-reduce and wait(). Empty the list after.",
)
def OverlapDDP(answer: Answer) -> None:
    def check_events(case: Case, outcome: Outcome, step: StepEvents) -> None:
        _one_for_each_gradient(case, outcome, step)
        _require_overlap(case, step)

    _check_wrapper(answer, check_events)


def _buckets(sizes: list[int]) -> list[int]:
    buckets: list[int] = []
    for size in sizes:
        buckets.append(size + (buckets.pop() if buckets and buckets[-1] < BUCKET_BYTES else 0))
    return buckets


def _check_buckets(case: Case, outcome: Outcome, step: StepEvents) -> None:
    case.require(not step.under_no_sync, "An all-reduce started inside no_sync().")
    sizes = sorted(nbytes for _, nbytes in step.all_reduces)
    if sizes == sorted(step.ready):
        advice = "One for each gradient is stage 3's method. Join the gradients of a bucket."
    elif sizes == sorted(_buckets(outcome.trainable)):
        advice = "Your buckets are in forward order, but backward starts at the last layer."
    else:
        advice = f"Close a bucket as soon as it has bucket_bytes or more, which is {BUCKET_BYTES}."
    _require_sizes(case, step, [_buckets(step.ready), _buckets(outcome.trainable[::-1])], advice)
    _require_overlap(case, step)


@exercise(
    "The hook runs in the order in which gradients become ready. Collect its parameters in a list.",
    "When the list has enough bytes, torch.cat its flattened gradients, and all-reduce that.",
    "The last bucket may never fill: send it in finish. After wait(), split the flat tensor, and "
    "copy each piece back into its grad.",
)
def BucketDDP(answer: Answer) -> None:
    _check_wrapper(lambda model: answer(model, BUCKET_BYTES), _check_buckets)


@exercise(
    "Autograd adds each micro-batch's gradient to .grad. So the hook only has to do less.",
    "Keep a flag. Make no_sync a @contextmanager that clears it, yields, and sets it again.",
)
def NoSyncDDP(answer: Answer) -> None:
    _check_wrapper(lambda model: answer(model, BUCKET_BYTES), _check_buckets, micro_batches=3)


def _normalize(case: Case, make: Answer, parts: list[Tensor], ups: list[Tensor]) -> dict[str, Any]:
    """In a rank: run a layer forward, and backward too if there are `ups`, the loss's gradients."""
    x = parts[dist.get_rank()].clone().requires_grad_()
    norm = case.run(make, x.shape[1])
    case.require(isinstance(norm, nn.Module), "It must be an nn.Module.")
    norm.double().eps = 0.01  # Large enough to show where it is added.
    nn.init.constant_(norm.weight, _WEIGHT)
    nn.init.constant_(norm.bias, _BIAS)
    with record_collectives() as forward:
        output = case.run(norm, x)
    with record_collectives() as backward:
        if ups:
            case.run(output.backward, ups[dist.get_rank()])
    running = torch.cat([norm.running_mean, norm.running_var])
    found = {"output": output.detach(), "running": running, "gradient": x.grad}
    return found | {"forward": forward, "backward": backward}


def _both_norms(
    case: Case, answer: Answer, *data: list[Tensor]
) -> tuple[dict[str, Any], dict[str, Any]]:
    with without_stock_code(case):
        mine = _normalize(case, answer, *data)
    return mine, _normalize(case, nn.SyncBatchNorm, *data)


def _wrong_outputs(parts: list[Tensor], x: Tensor) -> dict[str, Tensor]:
    whole, variances = torch.cat(parts), torch.stack([p.var(0, correction=0) for p in parts])
    means = torch.stack([part.mean(0) for part in parts])
    of_means = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    statistics = {
        "Those are this rank's own statistics.": (x.mean(0), x.var(0, correction=0)),
        "That is the mean of the ranks' variances. It leaves out how far their means are from "
        "each other.": (whole.mean(0), variances.mean(0)),
        "Each rank has the same weight there. Weight each by its number of rows.": of_means,
        "Normalize with the biased variance, which divides by the count.": (
            whole.mean(0),
            whole.var(0),
        ),
    }
    wrong = {text: (x - mean) / (var + 0.01).sqrt() for text, (mean, var) in statistics.items()}
    right = (x - whole.mean(0)) / (whole.var(0, correction=0) + 0.01).sqrt()
    twice = "The weight and the bias are applied twice. SyncNorm applies them, so leave them out."
    wrong[twice] = right * _WEIGHT + _BIAS
    return {text: y * _WEIGHT + _BIAS for text, y in wrong.items()}


def _wrong_gradients(parts: list[Tensor], ups: list[Tensor], rank: int) -> dict[str, Tensor]:
    whole, ups = torch.cat(parts), [up * _WEIGHT for up in ups]
    scale = (whole.var(0, correction=0) + 0.01).rsqrt()
    ys, up = [(part - whole.mean(0)) * scale for part in parts], ups[rank]
    # What each rank's loss adds to this rank's gradient, through the mean and the variance.
    added = [g.sum(0) + ys[rank] * (g * y).sum(0) for g, y in zip(ups, ys, strict=True)]
    alone = "That ignores the other ranks. Their losses depend on this rank's rows too, through "
    local_count = "You divide the sums by this rank's number of rows. Use the count of all ranks."
    return {
        "That treats the mean and the variance as constants. Both depend on x.": up * scale,
        f"{alone}the statistics.": (up - added[rank] / len(up)) * scale,
        f"{alone}the mean and variance.": (up - added[rank] / len(whole)) * scale,
        local_count: (up - sum(added) / len(up)) * scale,
    }


@exercise(
    "Forward needs three things from each rank: its number of rows, and for each channel the sum "
    "and the sum of squares. Put them in one tensor. The variance is mean(x²) - mean(x)².",
    "Write y for the output and g for its gradient. On one device, the gradient of x is "
    "(g - mean(g) - y * mean(g * y)) / sqrt(variance + eps), with means over the rows.",
    "Both of those means are over the rows of all ranks. So all-reduce the two sums together, and "
    "divide by the count that forward saved in ctx.",
)
def SyncNorm(answer: Answer) -> None:
    def compare(case: Case, rows: list[int], channels: int, backward: bool = True) -> None:
        parts = [numbers(count, channels) * (1 + rank) + rank for rank, count in enumerate(rows)]
        ups = [numbers(count, channels) for count in rows] if backward else []
        results = case.launch(partial(_both_norms, case, answer, parts, ups), len(rows))
        for rank, (mine, theirs) in enumerate(results):
            known = _wrong_outputs(parts, parts[rank])
            _expect(case, mine["output"], theirs["output"], f"rank {rank}'s output", known)
            what = f"rank {rank}'s running statistics, from `track`"
            _expect(case, mine["running"], theirs["running"], what)
            if backward:
                known = _wrong_gradients(parts, ups, rank)
                _expect(
                    case, mine["gradient"], theirs["gradient"], f"rank {rank}'s gradient", known
                )
            for name in ["forward"] + ["backward"] * backward:
                calls = mine[name]
                case.require(len(calls) == 1, f"Make one collective in {name}, not {len(calls)}.")
                case.require(
                    calls[0].nbytes <= 8 * (2 * channels + 1),
                    f"In {name}, send at most two numbers for each channel, and one more.",
                )

    compare(Case("forward alone, on 2 ranks with 4 rows each"), [4, 4], 3, backward=False)
    try:
        compare(case := Case("2 ranks with 4 rows each"), [4, 4], 3)
    except NotAttempted:
        raise case.wrong("Forward is right. Now write backward.") from None
    compare(Case("3 ranks with 5, 1 and 3 rows"), [5, 1, 3], 2)
    compare(Case("other sizes", hidden=True), [2, 9], 5)


def _draw_held(held: dict[str, int], allowed: int) -> object:
    from helpers import views

    reference = "a shard and its gradient", allowed
    return views.bars(held, "What a rank holds of this layer", "bytes", reference=reference)


def _check_held(case: Case, step: ShardedStep) -> None:
    advice = {
        "before forward": "Keep neither the linear layer nor its whole weights. A slice keeps the "
        "whole of its tensor alive, so clone() it.",
        "after forward": "Do not keep the gathered weights for backward. Gather them again there.",
        "after backward": "Keep only the shard and its gradient.",
    }
    for when, nbytes in step.held.items():
        if nbytes > step.shard.nbytes * (1 + (when == "after backward")):
            draw = partial(_draw_held, step.held, 2 * step.shard.nbytes)
            raise case.wrong(f"A rank holds more than its shard {when}.", advice[when], draw=draw)


@exercise(
    "gather(shard, shape) returns the weight and the bias. Call it in forward, and again in "
    "backward. Save only x and the shard.",
    "Write g for the output's gradient. The gradient of x is g @ weight, that of the weight is "
    "g.T @ x, and that of the bias is g.sum(0).",
    "shards_of(weight_gradient, bias_gradient) gives the list for dist.reduce_scatter(output, "
    "list), which sums. Divide its output by the world size.",
)
def ShardedLinear(answer: Answer) -> None:
    def compare(case: Case, inputs: int, outputs: int, rows: list[int]) -> None:
        layer, ranks = linear(inputs, outputs), len(rows)
        parts = [numbers(count, inputs) for count in rows]
        steps = case.launch(partial(step_sharded, case, answer, layer, parts), ranks)

        def shards(tensors: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
            flat = _joined(tensors).detach()
            return nn.functional.pad(flat, (0, -len(flat) % ranks)).chunk(ranks)

        for rank, (step, x) in enumerate(zip(steps, parts, strict=True)):
            _expect(case, step.shard, shards(layer.parameters())[rank], f"rank {rank}'s shard")
            _expect(case, step.output, (y := layer(x.requires_grad_())).detach(), "the output")
            input_gradient, *own = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
            what = f"rank {rank}'s gradient of x"
            case.require(step.input_gradient is not None, "x got no gradient.")
            _expect(case, step.input_gradient, input_gradient, what)
            loss = layer(torch.cat(parts)).square().sum() / ranks  # The mean of the ranks' losses.
            right = shards(torch.autograd.grad(loss, list(layer.parameters())))[rank]
            known = {
                "That is the sum over the ranks. Divide by the world size.": right * ranks,
                "That is from this rank's rows alone. Reduce-scatter it.": shards(own)[rank],
            }
            case.require(step.shard_gradient is not None, "The shard got no gradient.")
            _expect(case, step.shard_gradient, right, f"the gradient of rank {rank}'s shard", known)
            _check_held(case, step)
            wanted = {"forward": ["all_gather"], "backward": ["all_gather", "reduce_scatter"]}
            for when, names in step.collectives.items():
                case.require(
                    sorted(names) == wanted[when],
                    f"The gradients are right, but {when} must make {wanted[when]}, "
                    f"and makes {names}. An all-reduce sends twice as much as a reduce-scatter.",
                )

    compare(Case("a layer with 3 inputs and 2 outputs, on 2 ranks"), 3, 2, [4, 4])
    compare(Case("a layer with 25 values, on 3 ranks with 5, 1 and 3 rows"), 4, 5, [5, 1, 3])
    compare(Case("other sizes", hidden=True), 6, 7, [2, 9])
