"""For each exercise: a right answer unlike the solution, and plausible wrong ones.

An answer is code that runs after the solution notebook's definitions, or pairs of (old, new) text
to replace in the solution. A wrong one comes with words that its feedback must have. The broken
function that a learner starts from is tested too, as one more wrong answer.
"""

RIGHT = {
    "chunk_sizes": "def chunk_sizes(b, d): q, r = divmod(b, -(-b // d)); return (-(-b // d),) * q + (r,) * (r > 0)",
    "combine_losses": "combine_losses = lambda means, sizes: means.repeat_interleave(sizes).mean()",
    "offset_gradient": [
        ('self.register_buffer("offset", offset)', "self.offset = nn.Parameter(offset, False)")
    ],
    "rank_indices": "rank_indices = lambda n, r, w: (list(range(n)) * w)[: -(-n // w) * w][r::w]",
    "exact_accuracy": """
def exact_accuracy(model, dataset):
    mine = torch.arange(len(dataset)).tensor_split(dist.get_world_size())[dist.get_rank()]
    hits, found = [model(x).argmax() == y for x, y in map(dataset.__getitem__, mine)], [0] * dist.get_world_size()
    dist.all_gather_object(found, hits)
    return torch.tensor(sum(found, [])).float().mean()""",
    "train_ddp": [
        (
            "DistributedSampler(dataset, shuffle=False)",
            "range(dist.get_rank(), len(dataset), dist.get_world_size())",
        )
    ],
    "train_shuffled": [("sampler.set_epoch(epoch)", "sampler.seed += 100")],
    "average_gradients": """
def average_gradients(model):
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        parts = [torch.empty_like(p) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, p.grad)
        p.grad = torch.stack(parts).mean(0)""",
    "token_loss": """
def token_loss(losses, mask):
    dist.all_reduce(mean_count := mask.float().sum() / dist.get_world_size())
    return (losses * mask).sum() / mean_count""",
    "accumulate": """
def accumulate(model, batches):
    for i, (x, y) in enumerate(batches, 1):
        with model.no_sync() if i < len(batches) else torch.enable_grad():
            F.mse_loss(model(x), y).backward()
    for p in model.parameters():
        p.grad /= len(batches)""",
    "train_step": [("F.mse_loss(model(x), y)", "(model(x) - y).square().mean()")],
    "port_recipe": [
        (
            'math.ceil(recipe["samples"] / (recipe["per_device_batch"] * devices))',
            'len(range(0, math.ceil(recipe["samples"] / devices), recipe["per_device_batch"]))',
        )
    ],
    "serial_fraction": "serial_fraction = lambda s, n: (1 / s - 1 / n) / (1 - 1 / n)",
    "summed_step": [
        ('F.mse_loss(model(x), y, reduction="sum") *', "F.mse_loss(model(x), y) * len(x) *")
    ],
    "per_device_norm": "per_device_norm = lambda x, n: torch.cat([F.layer_norm(c.T, [len(c)]).T for c in x.chunk(n)])",
    "running_mean": "running_mean = lambda bs, n: sum(0.1 * 0.9**age * b[: -(-len(b) // n)].mean(0) for age, b in enumerate(bs[::-1]))",
    "epoch_crashes": """
def epoch_crashes(samples, batch, devices):
    sizes = {min(batch, samples), samples % batch} - {0}
    return any((size - 1) % -(-size // devices) == 0 for size in sizes)""",
    "step_and_validate": [
        ("model.module(validation[0])", "__import__('copy').deepcopy(model.module)(validation[0])")
    ],
    "merge_statistics": """
def merge_statistics(n, means, variances):
    mean = float(n @ means / n.sum())
    return [mean, float(n @ (variances + means**2) / n.sum()) - mean**2]""",
    "synced_forward": """
def synced_forward(x):
    dist.all_reduce(count := torch.tensor(len(x)))
    dist.all_reduce(mean := x.sum(0) / count)
    dist.all_reduce(variance := (x - mean).square().sum(0) / count)
    return F.batch_norm(x, mean, variance)""",
    "choose_remedy": "choose_remedy = lambda model: model.apply(lambda m: hasattr(m, 'running_mean') and m.eval().requires_grad_(False))",
    "synced_gradient": [
        (
            "nn.Sequential(norm, nn.ReLU(), head)",
            "nn.Sequential(nn.Sequential(norm, nn.Threshold(0, 0)), head)",
        )
    ],
    "step_bytes": [("(a + 1) * b for", "a * b + b for")],
    "largest_batch": "largest_batch = lambda peak, capacity: __import__('bisect').bisect_right(range(1, 10**7), capacity, key=peak)",
    "validation_loss": [
        ("with torch.no_grad():", "if True:"),
        ("model(x), y)", "model(x), y).detach()"),
    ],
    "saved_dtypes": [
        (
            "found.append(tensor.dtype)\n        return tensor",
            "found.insert(len(found), tensor.dtype)",
        )
    ],
    "break_even": "break_even = lambda w, n: next(b for b in range(1, 9999) if 2 * (n + 1) * b * w + 2 * (n - 1) * w * w < 4 * (n + 1) * b * w)",
    "clipped_step": [("scaler.unscale_(optimizer)", "max_norm *= scaler.get_scale()")],
    "amp_loop": """
def amp_loop(model, optimizer, batches):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for x, y in batches:
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()""",
    "reserved_mib": "reserved_mib = lambda sizes: sum(set(__import__('itertools').accumulate(sizes, max)))",
    "choose_plan": """
def choose_plan(plans, free, cap):
    fit = sorted((ms, name, size) for name, (size, ms) in plans.items() if size <= free and (cap is None or size <= cap))
    return [fit[0][1], max(entry[2] for entry in fit)]""",
    "measure_step": [
        (
            "cuda.reset_peak_memory_stats()",
            "step(), cuda.empty_cache(), cuda.reset_peak_memory_stats()",
        )
    ],
    "mend_classifier": "mend_classifier = lambda data: {'model': nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.LayerNorm(8), nn.Linear(8, 10)), 'loader': DataLoader(data, 8)}",
    "mend_tagger": [
        (
            "# The spare layer has been removed.",
            "self.spare = nn.Linear(16, 2).requires_grad_(False)",
        )
    ],
    "mend_convnet": [
        ("x.mean(dim=(1, 2, 3), keepdim=True)", "0.5"),
        ("torch.float16", "torch.bfloat16"),
    ],
}

ALSO_RIGHT = [
    ("offset_gradient", [("+ self.offset", "+ offset.to(x.device)")]),
    ("offset_gradient", [("+ self.offset", ""), ("Shifted())(x)", "Shifted())(x) + offset")]),
    ("exact_accuracy", [("= dataset[index]", "= dataset[index][0], dataset[index][1]")]),
]

WRONG = {
    "chunk_sizes": [
        (
            "chunk_sizes = lambda b, d: [len(p) for p in torch.arange(b).tensor_split(d) if len(p)]",
            "spread the samples evenly",
        ),
        (
            "chunk_sizes = lambda b, d: ([len(p) for p in torch.arange(b).chunk(d)] + [0] * d)[:d]",
            "Leave out the devices",
        ),
    ],
    "combine_losses": [
        ("combine_losses = lambda means, sizes: means.mean()", "short chunk"),
        ([("/ sizes.sum()", ".detach() / sizes.sum()")], "backward() cannot reach"),
    ],
    "offset_gradient": [
        ([("nn.DataParallel(Shifted())", "Shifted()")], "keep DataParallel"),
        ([('self.register_buffer("offset", offset)', "self.offset = offset")], "stay on device 0"),
        ([("+ self.offset", "+ offset")], "stay on device 0"),
    ],
    "rank_indices": [
        ("rank_indices = lambda n, r, w: list(range(r, n, w))", "pad from the start"),
        ("rank_indices = lambda n, r, w: torch.arange(n).chunk(w)[r].tolist()", "strides"),
        (
            "rank_indices = lambda n, r, w: (2 * list(range(n)))[: n + -n % w][r::w]",
            "more than once",
        ),
    ],
    "exact_accuracy": [
        (
            [
                (
                    "range(dist.get_rank(), len(dataset), dist.get_world_size())",
                    "(s := DistributedSampler(dataset, shuffle=False))",
                ),
                ("/ len(dataset)", "/ s.total_size"),
            ],
            "padding was counted",
        ),
        (
            [
                (
                    "range(dist.get_rank(), len(dataset), dist.get_world_size())",
                    "range(len(dataset))",
                ),
                ("dist.all_reduce(right)", ""),
            ],
            "Share the work",
        ),
    ],
    "train_ddp": [
        ([(" // dist.get_world_size()", "")], "global_batch × world size"),
        ([("model = DDP(model)", "")], "different weights"),
        ([(", shuffle=False", "")], "were shuffled"),
        ([("lr=0.1", "lr=0.1 * dist.get_world_size()")], "keep the rate"),
    ],
    "train_shuffled": [
        ([("set_epoch(epoch)", "set_epoch(epoch + 9 * dist.get_rank())")], "shares overlap")
    ],
    "average_gradients": [
        ([("parameter.grad /= dist.get_world_size()", "")], "That is the sum"),
        ([("if parameter.grad is not None", "if True")], "frozen bias"),
    ],
    "token_loss": [
        ("token_loss = lambda losses, mask: losses[mask].mean()", "own mean"),
        ([(" * dist.get_world_size()", "")], "Too small by the world size"),
        ([("mask.sum()", "torch.tensor(mask.numel())")], "real tokens alone"),
        ([("losses[mask]", "losses")], "Apply the mask"),
    ],
    "accumulate": [
        ([(" / len(batches)", "")], "added, not averaged"),
        ([("model.no_sync()", "torch.enable_grad()")], "all_reduce calls"),
    ],
    "train_step": [([("model(x), y)", "model(x), y) / dist.get_world_size()")], "weights")],
    "port_recipe": [
        ([('recipe["lr"] * devices', 'recipe["lr"]')], "rate must grow"),
        ([('"per_device_batch"] * devices', '"per_device_batch"]')], "one device's steps"),
        ([("math.ceil", "math.floor")], "Round the steps up"),
    ],
    "serial_fraction": [
        ("serial_fraction = lambda s, n: 1 - s / n", "falls short"),
        ("serial_fraction = lambda s, n: (1 - 1 / s) / (1 - 1 / n)", "is shared"),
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
        ([(" * dist.get_world_size()", " / dist.get_world_size()")], "do so again"),
    ],
    "per_device_norm": [
        ([(", correction=0", "")], "n - 1"),
        ([("x.chunk(devices)", "[x]")], "whole batch"),
        ([(" + 1e-5", "")], "adds 1e-5"),
        ([("x.chunk(", "x.tensor_split(")], "not evenly"),
    ],
    "running_mean": [
        ([(".chunk(devices)[0]", "")], "Only device 0"),
        ([("0.9 * running + 0.1 *", "0.1 * running + 0.9 *")], "share of the new mean"),
    ],
    "epoch_crashes": [
        ([("in batches)", "in batches[-1:])")], "samples=28"),
        ([("in batches)", "in [*batches, torch.ones(batch_size)])")], "samples=8"),
        ("epoch_crashes = lambda samples, batch, devices: samples % batch == 1", "samples=6"),
        (
            [
                ("in batches)", "in batches[-1:])"),
                ("== 1 for", "== 1 and len(batch) < batch_size for"),
            ],
            "samples=6",
        ),
    ],
    "step_and_validate": [([("model(batch[0])", "model.module(batch[0])")], "through the wrapper")],
    "merge_statistics": [
        ([(" + (means - mean) ** 2", "")], "between the ranks"),
        ([("counts / counts.sum()", "1 / len(counts)")], "count for more"),
    ],
    "synced_forward": [
        ([("dist.all_reduce(totals)", "")], "its own statistics"),
        (
            [
                (
                    "dist.all_reduce(totals)",
                    "dist.all_reduce(totals) if dist.get_rank() == 0 else None",
                )
            ],
            "has returned",
        ),
    ],
    "choose_remedy": [
        ("choose_remedy = nn.SyncBatchNorm.convert_sync_batchnorm", "nothing syncs"),
        ("choose_remedy = lambda model: model.eval()", "Dropout"),
    ],
    "synced_gradient": [
        ([("nn.SyncBatchNorm.convert_sync_batchnorm(model)", "model")], "not synced"),
        ([("model = DDP(", "model = ("), ("(model(x)", "(DDP(model)(x)")], "in a variable"),
    ],
    "step_bytes": [
        ([("2 * weights", "weights")], "two numbers"),
        ([("sum(widths[1:])", "sum(widths)")], "input is not counted"),
        ([("(a + 1) * b", "a * b")], "biases"),
    ],
    "largest_batch": [
        ([("return low", "return high")], "does not fit"),
        (
            "largest_batch = lambda peak, capacity: next(n for n in range(10**7) if peak(n + 1) > capacity)",
            "over 60 calls",
        ),
    ],
    "validation_loss": [([("model.eval()", "")], "mean loss over all ranks")],
    "saved_dtypes": [
        ([('torch.autocast("cpu", dtype)', "torch.enable_grad()")], "without autocast"),
        ([("return found", "return [dtype] * len(found)")], "Tanh"),
    ],
    "break_even": [
        ([("1) + 1", "1)")], "strictly less"),
        ([("(layers - 1) *", "layers *")], "width=6"),
    ],
    "clipped_step": [
        ([("nn.utils.clip_grad_norm_(model.parameters(), max_norm)", "")], "Nothing was clipped")
    ],
    "amp_loop": [([("torch.bfloat16", "enabled=False")], "still run under bf16")],
    "reserved_mib": [("reserved_mib = sum", "used again"), ("reserved_mib = max", "cannot grow")],
    "choose_plan": [
        ([("max(workspace for workspace, _ in allowed.values())", "allowed[winner][0]")], "losers"),
        ([("if cap is None", "if not cap")], "cap=0"),
    ],
    "measure_step": [
        ([("cuda.reset_peak_memory_stats()", "")], "first step's search"),
        (
            [("cuda.reset", "cuda.empty_cache(), cuda.reset"), ("_allocated", "_reserved")],
            "cache too",
        ),
    ],
    "mend_classifier": [
        ([(", drop_last=True", "")], "batchnorm-single-value"),
        ([("course.mlp()", "nn.Sequential(*course.mlp().eval())")], "untrained"),
    ],
    "mend_tagger": [([(" * dist.get_world_size()", "")], "multiply yours by 4 ")],
    "mend_convnet": [([("batch_size=512", "batch_size=64")], "4,096 or more")],
}

# The words in the feedback for the broken function, as a learner first meets it.
BROKEN = {
    "offset_gradient": "Only the first chunk",
    "train_shuffled": "repeat the same order",
    "train_step": "Nothing was averaged",
    "summed_step": "too small, by the world size",
    "step_and_validate": "rank 1: barrier()",
    "synced_gradient": "without the ReLU",
    "validation_loss": "peak grows",
    "clipped_step": "scaled gradient was clipped",
    "amp_loop": "first step's weights",
    "measure_step": "reserved memory",
    "mend_classifier": "idle-devices",
    "mend_tagger": "unused-parameters",
    "mend_convnet": "out-of-memory",
}
