from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import Rank, run_ddp
from helpers.labbook.exercises.oracles import one_device_gradient, pick, trained, weights
from helpers.labbook.judging import Case


def _saved(model: nn.Module, x: Tensor, amp: torch.dtype | None) -> list[Tensor]:
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    watching = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with watching, torch.autocast("cpu", amp, enabled=amp is not None):
        model(x)
    return saved


@exercise(
    "torch.autograd.graph.saved_tensors_hooks(pack, unpack) calls pack on each saved tensor.",
    "Let pack append tensor.dtype and return the tensor. Run the model inside both `with` blocks.",
)
def saved_dtypes(answer: Answer) -> None:
    linear = partial(nn.Linear, 4, 4)
    cases: list[tuple[list[nn.Module], torch.dtype, bool]] = [
        ([linear()], torch.bfloat16, False),
        ([nn.Tanh(), linear(), nn.ReLU()], torch.float16, False),
        ([nn.BatchNorm1d(4), linear()], torch.bfloat16, False),
        ([nn.LayerNorm(4), nn.Sigmoid(), linear(), nn.GELU(), linear()], torch.bfloat16, True),
    ]
    for layers, dtype, hidden in cases:
        model, x = nn.Sequential(*layers), torch.randn(3, 4, requires_grad=True)
        expected, plain = ([t.dtype for t in _saved(model, x, amp)] for amp in (dtype, None))
        names = ", ".join(type(layer).__name__ for layer in layers)
        case = Case("other layers" if hidden else f"{names} and {dtype}", hidden=hidden)
        known = {"Those are the types without autocast.": plain}
        case.expect(case.run(answer, model, x, dtype), expected, known=known)


@exercise(
    "Both keep layers + 1 tensors of batch × width numbers: 4 bytes each in fp32, and 2 under AMP.",
    "AMP also keeps layers - 1 copies of width × width weights, at 2 bytes each.",
    "Find the smallest whole batch at which AMP's total is strictly less.",
)
def break_even(answer: Answer) -> None:
    def compare(case: Case, width: int, layers: int) -> None:
        model = nn.Sequential(
            *(m for _ in range(layers) for m in (nn.Linear(width, width), nn.ReLU()))
        )
        own = {parameter.data_ptr() for parameter in model.parameters()}

        def kept(batch: int, amp: torch.dtype | None) -> int:
            saved = _saved(model, torch.ones(batch, width), amp)
            return sum({t.data_ptr(): t.nbytes for t in saved if t.data_ptr() not in own}.values())

        # Each sample saves the same bytes, so two measurements give the saving at any batch.
        at_one, at_two = (kept(batch, None) - kept(batch, torch.bfloat16) for batch in (1, 2))
        expected = next(n for n in count(1) if at_one + (n - 1) * (at_two - at_one) > 0)
        known = {"At that batch AMP does not yet keep strictly less.": expected - 1}
        case.expect(case.run(answer, width, layers), expected, known=known)

    for width, layers in [(6, 2), (10, 3), (20, 4), (33, 6)]:
        compare(Case(f"width={width}, layers={layers}"), width, layers)
    for _ in range(10):
        compare(Case("a wider model", hidden=True), pick(40, 200), pick(2, 9))


def _output_dtypes(rank: Rank) -> set[torch.dtype]:
    """Return a set that collects the dtype of each output of the model, from here on."""
    dtypes: set[torch.dtype] = set()
    rank.model.module.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    return dtypes


def _clipped(gradient: Tensor, limit: float) -> Tensor:
    return gradient * min(1.0, limit / float(gradient.norm()))


@exercise(
    "Print the gradient's norm just before it is clipped. Is it the norm that you expect?",
    "The gradients are still multiplied by the scale. Call scaler.unscale_(optimizer) first.",
)
def clipped_step(answer: Answer) -> None:
    def steps(
        scale: float, limit: float, calls: int, rank: Rank
    ) -> tuple[list[tuple[Tensor, float]], bool]:
        # After an overflow, the scale drops straight to 256.
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=2**-16)
        dtypes, history = _output_dtypes(rank), []
        for _ in range(calls):
            answer(rank.model, rank.optimizer, scaler, rank.x, rank.y, limit)
            history.append((weights(rank.model), scaler.get_scale()))
        return history, dtypes == {torch.float16}

    model, x, y = nn.Linear(2, 1), torch.randn(8, 2), 2 + torch.randn(8, 1)
    tolerance = 0.01  # fp16 keeps about three digits.
    gradient = one_device_gradient(model, x, y)
    for limit, scale in [(0.5, 256), (1.0, 16)]:
        case = Case(f"max_norm={limit}, a scale of {scale} and a learning rate of 1, on 2 ranks")
        outcome = run_ddp(case, 2, model, (x, y), partial(steps, scale, limit, 1), lr=1.0)[0]
        known = {
            "The scaled gradient was clipped, and then divided by the scale.": (
                _clipped(scale * gradient, limit) / scale
            ),
            "Each value was clipped alone, as clip_grad_value_ does. That changes the gradient's\n"
            "direction. Use clip_grad_norm_.": gradient.clamp(-limit, limit),
            "Nothing was clipped. Clip the unscaled gradient, whatever the scale is.": gradient,
        }
        step, expected = weights(model) - outcome.weights, _clipped(gradient, limit)
        case.expect(step, expected, "the step", known=known, tolerance=tolerance)
        case.require(outcome.value[1], "The forward pass should still run under fp16 autocast.")

    case = Case("a first step that overflows, and then two that need no clipping", hidden=True)
    outcome = run_ddp(case, 2, model, (x, y), partial(steps, 2.0**24, 100.0, 3))[0]
    after_overflow, scale = outcome.value[0][0]
    case.require(
        torch.equal(after_overflow, weights(model)),
        "That step should be skipped. Keep scaler.scale(loss) and scaler.step(optimizer).",
    )
    case.require(scale == 256, "The scale should fall after an overflow. Keep scaler.update().")
    case.expect(outcome.weights, trained(model, [(x, y)] * 2), "the weights", tolerance=tolerance)


@exercise(
    "Print the loss in each step. Do the weights that the forward pass uses ever change?",
    "Autocast reuses its bf16 copies of the weights until the outermost `with` block ends.",
)
def amp_loop(answer: Answer) -> None:
    def loop(rank: Rank) -> bool:
        dtypes = _output_dtypes(rank)
        answer(rank.model, rank.optimizer, list(zip(rank.x.split(8), rank.y.split(8), strict=True)))
        return dtypes == {torch.bfloat16}

    for steps, case in [(4, Case("4 steps on 2 ranks")), (9, Case("more steps", hidden=True))]:
        model = nn.Linear(2, 1)
        x, y = torch.randn(2, steps, 8, 2), 3 + torch.randn(2, steps, 8, 1)  # rank, step, sample
        batches = [(x[:, step].flatten(0, 1), y[:, step].flatten(0, 1)) for step in range(steps)]
        stale = weights(model) - 0.1 * sum(one_device_gradient(model, *pair) for pair in batches)
        known = {"Every step used the gradient at the first step's weights.": stale}
        outcome = run_ddp(case, 2, model, (x.flatten(0, 2), y.flatten(0, 2)), loop)[0]
        expected = trained(model, batches)
        # bf16 keeps two to three digits.
        case.expect(outcome.weights, expected, "the weights", known=known, tolerance=0.03)
        case.require(
            outcome.value and outcome.weights.dtype == torch.float32,
            "The forward pass should still run under bf16 autocast, with the weights in fp32.",
        )
