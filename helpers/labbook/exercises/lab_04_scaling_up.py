from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from helpers.labbook.exercises import Answer, exercise
from helpers.labbook.exercises.ddp import Rank, run_ddp
from helpers.labbook.exercises.oracles import pick, trained
from helpers.labbook.judging import Case

_RECIPE_KEYS = "samples", "per_device_batch", "lr", "warm_up_epochs", "epochs"


@exercise(
    "The per-device batch stays the same, so the global batch grows by the number of devices.",
    "The learning rate grows by that factor. The steps in an epoch shrink by it, rounded up.",
    "steps_per_epoch = math.ceil(samples / (per_device_batch * devices)); multiply it by epochs.",
)
def port_recipe(answer: Answer) -> None:
    def compare(values: tuple[float, ...], devices: int, hidden: bool = False) -> None:
        recipe: dict[str, Any] = dict(zip(_RECIPE_KEYS, values, strict=True))
        data: Any = range(recipe["samples"])

        def ported(ranks: int, lr: float, drop_last: bool = False) -> dict[str, float]:
            sampler: DistributedSampler[int] = DistributedSampler(data, ranks, 0)
            batch = recipe["per_device_batch"]
            steps = len(DataLoader(data, batch, sampler=sampler, drop_last=drop_last))
            warm_up, total = steps * recipe["warm_up_epochs"], steps * recipe["epochs"]
            return {"lr": lr, "warm_up_steps": warm_up, "total_steps": total}

        lr = recipe["lr"] * devices
        known = {
            "The steps are right. The learning rate must grow with the global batch.": ported(
                devices, recipe["lr"]
            ),
            "Those are one device's steps. With more devices an epoch has fewer.": ported(1, lr),
            "Round the steps up: the smaller last batch is a step too.": ported(devices, lr, True),
        }
        case = Case("another recipe" if hidden else f"{recipe} on {devices} devices", hidden=hidden)
        case.expect(case.run(answer, dict(recipe), devices), ported(devices, lr), known=known)

    compare((64, 4, 0.1, 1, 3), 2)
    compare((8000, 16, 0.01, 2, 5), 8)
    compare((999, 32, 0.3, 5, 90), 3)
    for _ in range(20):
        values = pick(500, 90_000), pick(1, 64), pick(1, 50) / 100, pick(0, 5), pick(6, 90)
        compare(values, pick(1, 32), hidden=True)


@exercise(
    "With a serial fraction s, a step takes s + (1 - s) / devices of one device's time.",
    "Set that equal to 1 / speed_up, and solve for s.",
)
def serial_fraction(answer: Answer) -> None:
    def compare(serial: float, devices: int, hidden: bool = False) -> None:
        speed_up = 1 / (serial + (1 - serial) / devices)
        known = {
            "That is how far the speed-up falls short, not its cause.": 1 - speed_up / devices,
            "That is the fraction that is shared.": 1 - serial,
        }
        text = "other numbers" if hidden else f"speed_up={speed_up:.4g}, devices={devices}"
        case = Case(text, hidden=hidden)
        case.expect(case.run(answer, speed_up, devices), serial, known=known)

    for serial, devices in [(0.2, 4), (0.0, 2), (0.5, 8), (0.03, 256), (1.0, 3)]:
        compare(serial, devices)
    for _ in range(20):
        compare(pick(1, 9999) / 10_000, pick(2, 512), hidden=True)


@exercise(
    "DDP averages the ranks' gradients. What would one device do with a summed loss?",
    "The gradient is too small by the world size. Scale the loss, not the learning rate, which "
    "would scale the weight decay too.",
)
def summed_step(answer: Answer) -> None:
    def two_steps(rank: Rank) -> None:
        for _ in range(2):
            answer(rank.model, rank.optimizer, rank.x, rank.y)

    def compare(case: Case, samples: int, ranks: int) -> None:
        model, x, y = nn.Linear(2, 1), torch.randn(samples, 2), torch.randn(samples, 1)
        lr, decay = 0.02, 0.5
        after = partial(trained, model, [(x, y)] * 2, lr=lr, weight_decay=decay)

        def with_loss_times(factor: float) -> Tensor:
            return after("sum", lr=lr * factor, weight_decay=decay / factor)

        known = {
            "The loss's gradient is too small, by the world size.": with_loss_times(1 / ranks),
            "DDP has already divided by the world size, and you divide again.": with_loss_times(
                1 / ranks**2
            ),
            "That is a mean loss. The recipe uses a sum.": after("mean"),
        }
        outcomes = run_ddp(case, ranks, model, (x, y), two_steps, lr=lr, weight_decay=decay)
        for rank, outcome in enumerate(outcomes):
            if outcome.learning_rate != lr:
                known = {
                    "A larger learning rate also makes the weight decay larger.": outcome.weights
                }
            case.expect(outcome.weights, after("sum"), f"rank {rank}'s weights", known=known)

    compare(Case("two steps on 2 ranks, with weight decay"), 10, 2)
    compare(Case("more ranks", hidden=True), 12, 3)


@exercise(
    "Start with one GPU's samples in a step: noise_scale // gpus, but at least hides_link.",
    "The per-device batch is as much of that as fits. The rest is accumulation.",
    "The learning rate grows with min(global batch, noise_scale). Count steps in global batches.",
)
def plan_job(answer: Answer) -> None:
    def compare(recipe: dict[str, Any], cluster: dict[str, int], hidden: bool = False) -> None:
        gpus, noise_scale = cluster["gpus"], recipe["noise_scale"]

        def plan(share: int, lr_batch: int = 0, step_batch: int = 0) -> dict[str, float]:
            per_device = min(share, cluster["fits"])
            steps = len(range(0, recipe["samples"], step_batch or share * gpus))
            lr_batch = lr_batch or min(share * gpus, noise_scale)
            return {
                "per_device_batch": per_device,
                "accumulate": share // per_device,
                "lr": recipe["lr"] * lr_batch / recipe["batch"],
                "warm_up_steps": recipe["warm_up_epochs"] * steps,
            }

        share = max(noise_scale // gpus, cluster["hides_link"])
        one_pass = min(share, cluster["fits"]) * gpus
        known = {
            "Accumulation counts towards the global batch, and so towards the learning rate.": plan(
                share, lr_batch=min(one_pass, noise_scale)
            ),
            "Those are micro-batches. The warm-up counts optimizer steps.": plan(
                share, step_batch=one_pass
            ),
            "Above the noise scale, the learning rate must stop growing.": plan(
                share, lr_batch=share * gpus
            ),
            "That per-device batch does not hide the link. A larger one takes no longer.": plan(
                max(1, noise_scale // gpus)
            ),
            "That per-device batch does not fit. Accumulate.": plan(share)
            | {"per_device_batch": share, "accumulate": 1},
        }
        case = Case("another job" if hidden else f"{recipe} on {cluster}", hidden=hidden)
        case.expect(case.run(answer, dict(recipe), dict(cluster)), plan(share), known=known)

    recipe = {"samples": 50_000, "batch": 32, "lr": 0.01, "warm_up_epochs": 2, "noise_scale": 1024}
    for gpus in (16, 4, 128):
        compare(recipe, {"gpus": gpus, "fits": 64, "hides_link": 16})
    for _ in range(30):
        recipe = {"samples": pick(9000, 900_000), "batch": 2 ** pick(2, 6), "lr": pick(1, 50) / 100}
        recipe |= {"warm_up_epochs": pick(1, 5), "noise_scale": 2 ** pick(7, 13)}
        cluster = {"gpus": 2 ** pick(0, 8), "fits": 2 ** pick(4, 8), "hides_link": 2 ** pick(0, 4)}
        compare(recipe, cluster, hidden=True)
