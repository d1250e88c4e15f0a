import copy
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from numbers import Real
from traceback import extract_tb
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils import parameters_to_vector

from helpers import memory
from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.oracles import linear, my_chunk, numbers, trained, weights
from helpers.labbook.judging import Case, Wrong
from helpers.workers.collectives import Collective, record_collectives

STRATEGIES = ("ddp", "zero1", "fsdp")
MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]
Fits = Callable[[str, int, int], bool]
Setup = tuple[str, int, int]


@exercise(
    "Each parameter needs 4 bytes for itself, 4 for its gradient and 8 for Adam's state.",
    "DDP shards none of the three, ZeRO stage 1 shards only Adam's state, and FSDP shards all.",
)
def rank_bytes(answer: Answer) -> None:
    # The tests hold `bytes_held` to what the stock classes keep on real ranks.
    further = [(7 * 10**9, 64, True), (3 * 5 * 2**20, 5, True), (1234, 1, True)]
    for parameters, ranks, hidden in [(1000, 2, False), (1000, 4, False), *further]:
        for strategy in STRATEGIES:
            expected = bytes_held(parameters, ranks, strategy)
            known = {
                "That is a count of numbers. Each takes 4 bytes.": expected // 4,
                "That is the sum over all ranks.": expected * ranks,
                "That is DDP's figure. This strategy shards something.": 16 * parameters,
                "That shards all 16 bytes, which only FSDP does.": 16 * parameters // ranks,
                "That shards the gradients, but not the parameters: ZeRO stage 2.": (
                    4 * parameters + 12 * parameters // ranks
                ),
                "Leave DDP's buckets out.": expected + 4 * parameters,
            }
            text = f"parameters={parameters}, ranks={ranks}, strategy={strategy!r}"
            case = Case(f"another model under {strategy!r}" if hidden else text, hidden=hidden)
            case.expect(case.run(answer, parameters, ranks, strategy), expected, known=known)


def bytes_held(parameters: int, ranks: int, strategy: str) -> int:
    sharded = {"ddp": 0, "zero1": 8, "fsdp": 16}[strategy]
    return (16 - sharded) * parameters + sharded * parameters // ranks


@exercise(
    "Cut `gradient` into one piece for each rank. Reduce-scatter gives you the sum of your piece.",
    "Divide by the world size, put the result in `shard.grad`, and call `optimizer.step()`.",
    "Then all-gather the shards into a list, and join them with torch.cat.",
)
def sharded_step(answer: Answer) -> None:
    sgd = partial(torch.optim.SGD, lr=0.1)
    cases: list[tuple[str, int, int, int, MakeOptimizer, bool]] = [
        ("4 weights on 2 ranks, and one step of SGD", 2, 4, 1, sgd, False),
        (
            "6 weights on 3 ranks, and 3 steps with momentum",
            3,
            6,
            3,
            partial(sgd, momentum=0.9),
            False,
        ),
        ("more ranks, and AdamW", 4, 20, 4, partial(torch.optim.AdamW, lr=0.1), True),
    ]
    for text, ranks, size, steps, make_optimizer, hidden in cases:
        start, gradients = torch.randn(size), torch.randn(steps, ranks, size)
        after = partial(_after_steps, start, make_optimizer)
        case = Case(text, hidden=hidden)
        work = partial(_take_sharded_steps, answer, start, make_optimizer, gradients)
        for rank, (result, collectives) in enumerate(case.launch(work, ranks)):
            expected = after(gradients.mean(1))
            own_pieces = [gradients[:, r].chunk(ranks, 1)[r] for r in range(ranks)]
            known = {
                "Those are the old weights. Set `shard.grad`, step, and only then gather.": start,
                "The gradients were added. Divide by the world size.": after(gradients.sum(1)),
                "Each rank used only its own gradient.": after(torch.cat(own_pieces, 1)),
                "That is only this rank's shard. All-gather them.": expected.chunk(ranks)[rank],
            }
            case.expect(result, expected, f"the weights on rank {rank}", known=known)
            case.require(
                any(call.name == "reduce_scatter" for call in collectives),
                "The weights are right, but no reduce-scatter was used. It gives each rank only "
                "the piece that it needs, for half the traffic of an all-reduce.",
            )
            case.require(
                all(
                    call.name != "all_reduce" or call.nbytes < start.nbytes for call in collectives
                ),
                "The whole gradient also goes through an all-reduce. The reduce-scatter is enough.",
            )


def _after_steps(
    start: Tensor,
    make_optimizer: MakeOptimizer,
    gradients: Tensor,
) -> Tensor:
    """Return the weights of one process in float64, after a step with each row of `gradients`."""
    whole = start.double()
    optimizer = make_optimizer([whole])
    for gradient in gradients:
        whole.grad = gradient.double()
        optimizer.step()
    return whole


def _take_sharded_steps(
    answer: Answer,
    start: Tensor,
    make_optimizer: MakeOptimizer,
    gradients: Tensor,
) -> tuple[object, list[Collective]]:
    shard = my_chunk(start)
    optimizer = make_optimizer([shard])
    with record_collectives() as log:
        for gradient in gradients[:, dist.get_rank()]:
            result = answer(shard, gradient.clone(), optimizer)
    return result, log


@exercise(
    "The global batch is per_device_batch × devices × accumulate, under every strategy.",
    "So the per-device batch must divide global_batch // devices. Try those, from the largest.",
    "Loop over the strategies on the outside, and over the batches on the inside.",
)
def choose_setup(answer: Answer) -> None:
    for text, fits, global_batch, devices, hidden in setup_cases():
        case = Case(text, hidden=hidden)
        expected = best_setup(fits, global_batch, devices)
        actual = case.run(answer, partial(_ask, fits), global_batch, devices)
        if actual is not None and expected is not None:
            _require_valid_setup(case, actual, fits, global_batch, devices)
            case.require(actual[0] == expected[0], "Something also fits with an earlier strategy.")
            case.require(actual[1] == expected[1], "A larger per-device batch fits too.")
        elif expected is None:
            case.require(actual is None, "Nothing fits here, so the answer is None.")
        else:
            raise case.wrong("It returned None, but there is a set-up that fits.")


def setup_cases() -> list[tuple[str, Fits, int, int, bool]]:
    """List (description, fits, global batch, devices, hidden)."""
    cases: list[tuple[str, Fits, int, int, bool]] = []
    for width, global_batch in [(2048, 8), (6144, 48), (14336, 8), (17408, 24), (32768, 4)]:
        model = f"{4 * width**2 / 1e6:,.0f} million parameters"
        text = f"{model}, global_batch={global_batch}, and 4 T4 GPUs"
        cases.append((text, partial(_fits_on_t4s, width), global_batch, 4, False))
    for global_batch, devices, *limits in [
        (105, 3, 0, 6, 35),
        (448, 16, 0, 0, 20),
        (26, 2, 12, 13, 13),
        (5, 5, 0, 1, 1),
        (90, 1, 45, 90, 90),
    ]:
        fits = partial(_fits_up_to, dict(zip(STRATEGIES, limits, strict=True)))
        cases.append(("another model, GPU and global batch", fits, global_batch, devices, True))
    return cases


@cache
def _fits_on_t4s(width: int, strategy: str, batch: int, accumulate: int) -> bool:
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Linear(width, width, False), nn.ReLU()) for _ in range(4)]
        tokens = 16384 if width < 8192 else 512
        x = torch.empty(batch, tokens, width)
    options: dict[str, Any] = {"strategy": strategy, "accumulate": accumulate, "devices": 4}
    options |= {"loss": lambda model, x: model(x).sum(), "optimizer": torch.optim.Adam}
    return bool(memory.predict(nn.Sequential(*blocks), x, gpu="T4", **options).fits)


def _fits_up_to(limits: dict[str, int], strategy: str, batch: int, accumulate: int) -> bool:
    # Accumulating keeps the gradients alive in the forward pass, here at the cost of one sample.
    return batch <= limits[strategy] - (accumulate > 1)


def _ask(fits: Fits, strategy: str, per_device_batch: float, accumulate: float) -> bool:
    """Be the `fits` that an answer is given. It takes keywords, and refuses what `predict` does."""
    if strategy not in STRATEGIES or not all(map(_is_count, (per_device_batch, accumulate))):
        raise ValueError(
            "fits needs one of the three strategies and two whole numbers from 1, "
            f"not {strategy!r}, {per_device_batch!r} and {accumulate!r}"
        )
    return fits(strategy, int(per_device_batch), int(accumulate))


def _is_count(value: object) -> bool:
    return isinstance(value, Real) and float(value) >= 1 and float(value).is_integer()


def best_setup(fits: Fits, global_batch: int, devices: int) -> Setup | None:
    share = global_batch // devices
    for strategy in STRATEGIES:
        for accumulations in range(1, share + 1):
            if share % accumulations == 0 and fits(strategy, share // accumulations, accumulations):
                return strategy, share // accumulations, accumulations
    return None


def _require_valid_setup(
    case: Case, setup: Any, fits: Fits, global_batch: int, devices: int
) -> None:
    case.require(
        isinstance(setup, tuple | list)
        and len(setup) == 3
        and setup[0] in STRATEGIES
        and all(map(_is_count, setup[1:])),
        'Return a strategy and two whole numbers, such as ("zero1", 4, 2).',
    )
    shown = "That" if case.hidden else repr(tuple(setup))
    case.require(
        setup[1] * setup[2] * devices == global_batch,
        f"{shown} changes the global batch, which is per_device_batch × devices × accumulate.",
    )
    case.require(_ask(fits, *setup), f"{shown} does not fit.")


@exercise(
    "How many units does this model have? A unit's parameters are all gathered at once.",
    "What turns a whole gradient into a shard, and when does this loop let that happen?",
    "Call fully_shard on each block before the root, and leave the gradient sync on.",
)
def accumulate_sharded(answer: Answer) -> None:
    for text, ranks, count, hidden in [
        ("2 batches on each of 4 ranks", 4, 2, False),
        ("other numbers of batches and ranks", 5, 1, True),
    ]:
        model = nn.Sequential(*(_Block() for _ in range(24)))
        x, y = numbers(2, ranks * count * 2, _WIDTH)
        case = Case(text, hidden=hidden)
        result, peak, log = case.launch(partial(_accumulate, answer, model, x, y), ranks)[0]
        known = {
            "The weights did not move. Build the optimizer after sharding.": weights(model),
            "Divide each loss by the number of batches.": trained(model, [(x, y)], lr=0.1 * count),
        }
        expected = trained(model, [(x, y)])
        case.expect(result, expected, "the weights after the step", known=known, tolerance=1e-9)
        if peak >= expected.nbytes:
            causes = _causes_of_the_peak(log, expected.nbytes, ranks, count)
            raise case.wrong("The peak is above one copy of the parameters.", *causes)


def _causes_of_the_peak(log: list[Collective], size: int, ranks: int, batches: int) -> list[str]:
    """Read the causes from a rank's collectives. `size` is the bytes of all the parameters."""
    gathered = [call.nbytes * ranks for call in log if call.name == "all_gather"]
    scattered = sum(call.nbytes for call in log if call.name == "reduce_scatter")
    if not (gathered and scattered):
        return ["No gradient was reduce-scattered, so the model is not sharded. Use fully_shard."]
    causes = []
    if max(gathered) >= size / 4:  # FSDP holds two units at a time, and their gradients.
        causes.append("A unit is too large: all of its parameters are gathered at once.")
    elif sum(gathered) < 2 * size * batches:
        causes.append("The units stay gathered from the forward pass until backward().")
    if scattered < size * batches:
        causes.append("The gradients stay whole between the batches: their sync is off.")
    return causes


_WIDTH = 40  # It divides by 4 and by 5, so no shard is padded.


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * self.linear(x).tanh()


def _accumulate(
    answer: Answer, original: nn.Module, x: Tensor, y: Tensor
) -> tuple[Tensor, int, list[Collective]]:
    """Return the new weights, the peak from the first forward pass on, and the collectives."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    batches = list(zip(my_chunk(x).split(2), my_chunk(y).split(2), strict=True))
    forward_starts: list[int] = []
    with memory.track() as usage, record_collectives() as log:
        model: Any = copy.deepcopy(original)  # In the block, so that its parameters are counted.
        model[0].register_forward_pre_hook(lambda *_: forward_starts.append(len(usage.events)))
        blocks = list(model)
        try:
            answer(model, mesh, batches)
        except Exception as error:
            # PyTorch's own error speaks of meshes, and not of the order.
            in_fully_shard = any(f.name == "fully_shard" for f in extract_tb(error.__traceback__))
            if (
                in_fully_shard
                and isinstance(model, FSDPModule)
                and not isinstance(blocks[0], FSDPModule)
            ):
                raise Wrong(
                    "The root was sharded first, so it has taken the blocks' parameters too.\n"
                    "Call fully_shard on each block, and only then on the whole model."
                ) from None
            raise
    if not forward_starts:
        raise Wrong("The model was never called.")
    totals = list(accumulate(event.nbytes for event in usage.events))
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return parameters_to_vector(whole).detach(), max(totals[forward_starts[0] - 1 :]), log
