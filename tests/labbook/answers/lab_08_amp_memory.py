RIGHT = {
    "saved_dtypes": [
        [
            (
                "found.append(tensor.dtype)\n        return tensor",
                "found.insert(len(found), tensor.dtype)",
            )
        ],
        [
            ("return found", "return tuple(found)"),
            ('autocast("cpu", dtype)', "amp.autocast(device_type=x.device.type, dtype=dtype)"),
        ],
    ],
    "break_even": [
        "break_even = lambda w, n: next(b for b in range(1, 9999) if 2 * (n + 1) * b * w + 2 * (n - 1) * w * w < 4 * (n + 1) * b * w)",
        "import math\nbreak_even = lambda w, n: math.floor((n - 1) * w * w / ((n + 1) * w)) + 1.0",
    ],
    "clipped_step": [
        [("scaler.unscale_(optimizer)", "max_norm *= scaler.get_scale()")],
        [
            ("    optimizer.zero_grad()\n", ""),
            ("scaler.update()", "scaler.update()\n    optimizer.zero_grad()\n    return loss"),
        ],
    ],
    "amp_loop": [
        """
def amp_loop(model, optimizer, batches):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for x, y in batches:
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()""",
        """
@torch.autocast("cpu", torch.bfloat16)
def amp_loop(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        torch.clear_autocast_cache()""",
    ],
}

WRONG = {
    "saved_dtypes": [
        ([('torch.autocast("cpu", dtype)', "torch.enable_grad()")], "without autocast"),
        ([("return found", "return [dtype] * len(found)")], "Tanh"),
        ([('"cpu", dtype', '"cpu"')], "float16"),
    ],
    "break_even": [
        ([("1) + 1", "1)")], "strictly less"),
        ([("(layers - 1) *", "layers *")], "width=6"),
        ("break_even = lambda w, n: {6: 3, 10: 6, 20: 13, 33: 24}.get(w, 0)", "not shown"),
    ],
    "clipped_step": [
        ([("nn.utils.clip_grad_norm_(model.parameters(), max_norm)", "")], "Nothing was clipped"),
        (
            """
def clipped_step(model, optimizer, scaler, x, y, max_norm):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()""",
            "fp16 autocast",
        ),
        (
            [
                ("scaler.scale(loss)", "loss"),
                ("scaler.unscale_(optimizer)", ""),
                ("scaler.step(optimizer)", "optimizer.step()"),
                ("scaler.update()", ""),
            ],
            "should be skipped",
        ),
        ([("scaler.step(optimizer)", "optimizer.step()")], "should be skipped"),
        ([("scaler.update()", "")], "RuntimeError"),
        ([("clip_grad_norm_", "clip_grad_value_")], "Use clip_grad_norm_"),
        ([("optimizer.zero_grad()", "pass")], "not shown"),
        ([("scaler.unscale_(optimizer)", "max_norm *= 256")], "whatever the scale is"),
    ],
    "amp_loop": [
        ([("torch.bfloat16", "enabled=False")], "still run under bf16"),
        ([("torch.bfloat16", "torch.float16")], "still run under bf16"),
        (
            """
def amp_loop(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.mse_loss(model.bfloat16()(x.bfloat16()).float(), y).backward()
        optimizer.step()""",
            "With",
        ),
        (
            [
                (
                    "in batches:\n        optimizer",
                    "in batches[:1] * len(batches):\n        optimizer",
                )
            ],
            "the weights",
        ),
        ([("optimizer.zero_grad()", "pass")], "the weights"),
    ],
}

BROKEN = {
    "clipped_step": "scaled gradient was clipped",
    "amp_loop": "first step's weights",
}
