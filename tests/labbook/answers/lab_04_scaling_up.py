RIGHT = {
    "plan_job": [
        [("share // per_device_batch", "share / per_device_batch"), ("// cluster", "/ cluster")]
    ],
    "port_recipe": [
        [
            (
                'math.ceil(recipe["samples"] / (recipe["per_device_batch"] * devices))',
                'len(range(0, math.ceil(recipe["samples"] / devices), recipe["per_device_batch"]))',
            )
        ],
        [("return {", "return recipe | {")],
    ],
    "serial_fraction": [
        "serial_fraction = lambda s, n: (1 / s - 1 / n) / (1 - 1 / n)",
        "import torch\nserial_fraction = lambda s, n: torch.tensor(n / s - 1) / (n - 1)",
    ],
    "summed_step": [
        [('F.mse_loss(model(x), y, reduction="sum") *', "F.mse_loss(model(x), y) * len(x) *")],
        [
            (" * dist.get_world_size()", ""),
            (
                "optimizer.step()",
                "[p.grad.mul_(dist.get_world_size()) for p in model.parameters()], optimizer.step()",
            ),
        ],
    ],
}

WRONG = {
    "plan_job": [
        (
            [("min(global_batch, recipe", "min(per_device_batch * cluster['gpus'], recipe")],
            "Accumulation counts",
        ),
        ([("/ global_batch)", "/ per_device_batch / cluster['gpus'])")], "counts optimizer steps"),
        ([('min(global_batch, recipe["noise_scale"])', "global_batch")], "stop growing"),
        ([('cluster["hides_link"]', "1")], "does not hide the link"),
        ([('min(share, cluster["fits"])', "share")], "does not fit"),
        ([('cluster["fits"]', "64")], "not shown"),
    ],
    "port_recipe": [
        ([('recipe["lr"] * devices', 'recipe["lr"]')], "learning rate must grow"),
        ([('"per_device_batch"] * devices', '"per_device_batch"]')], "one device's steps"),
        ([("math.ceil", "math.floor")], "Round the steps up"),
        ([('recipe["lr"] * devices', 'recipe["lr"] * devices**0.5')], "expected"),
        ([('recipe["lr"] * devices', 'recipe["lr"] * min(devices, 8)')], "not shown"),
    ],
    "serial_fraction": [
        ("serial_fraction = lambda s, n: 1 - s / n", "falls short"),
        ("serial_fraction = lambda s, n: (1 - 1 / s) / (1 - 1 / n)", "is shared"),
        (
            "serial_fraction = lambda s, n: {4: 0.2, 2: 0, 8: 0.5, 256: 0.03, 3: 1}.get(n, 0)",
            "not shown",
        ),
    ],
    "summed_step": [
        (
            [
                (
                    " * dist.get_world_size()",
                    "; optimizer.param_groups[0]['lr'] *= dist.get_world_size()",
                )
            ],
            "weight decay larger",
        ),
        ([(" * dist.get_world_size()", " / dist.get_world_size()")], "divide again"),
        ([("optimizer.zero_grad()", "pass")], "weights"),
        ([(" * dist.get_world_size()", " * 2")], "not shown"),
        ([(', reduction="sum") * dist.get_world_size()', ")")], "mean loss"),
    ],
}

BROKEN = {
    "summed_step": "too small, by the world size",
}
