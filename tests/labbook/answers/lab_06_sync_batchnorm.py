RIGHT = {
    "merge_statistics": [
        """
def merge_statistics(n, means, variances):
    mean = float(n @ means / n.sum())
    return [mean, float(n @ (variances + means**2) / n.sum()) - mean**2]""",
        "merge_statistics = lambda n, m, v: torch.stack([mean := n.float() @ m / n.sum(), n.float() @ (v + (m - mean) ** 2) / n.sum()])",
    ],
    "synced_forward": [
        """
def synced_forward(x):
    dist.all_reduce(count := torch.tensor(len(x)))
    dist.all_reduce(mean := x.sum(0) / count)
    dist.all_reduce(variance := (x - mean).square().sum(0) / count)
    return F.batch_norm(x, mean, variance)""",
        """
def synced_forward(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, (torch.tensor([len(x)]), x.mean(0), x.var(0, correction=0)))
    n, means, variances = map(torch.stack, zip(*found))
    mean = (n * means).sum(0) / n.sum()
    return (x - mean) / ((n * (variances + (means - mean) ** 2)).sum(0) / n.sum() + 1e-5).sqrt()""",
    ],
    "choose_remedy": [
        "choose_remedy = lambda model: model.apply(lambda m: hasattr(m, 'running_mean') and m.eval().requires_grad_(False))",
        """
def choose_remedy(model):
    for parent in list(model.modules()):
        if isinstance(parent, nn.Sequential) and len(parent) == 4:
            parent[1] = nn.utils.fuse_linear_bn_eval(parent[1].eval(), parent[2].eval()).train()
            parent[2] = nn.Identity()
    return model""",
    ],
    "synced_gradient": [
        [
            (
                "nn.Sequential(norm, nn.ReLU(), head)",
                "nn.Sequential(nn.Sequential(norm, nn.Threshold(0, 0)), head)",
            )
        ],
        """
class SyncNormAndReLU(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()

def synced_gradient(norm, head, x, y):
    synced = SyncNormAndReLU(norm.num_features)
    synced.load_state_dict(norm.state_dict())
    model = DDP(nn.Sequential(synced, head))
    F.mse_loss(model(x), y).backward()
    return head.weight.grad""",
    ],
}

WRONG = {
    "merge_statistics": [
        ([(" + (means - mean) ** 2", "")], "between the ranks"),
        ([("counts / counts.sum()", "1 / len(counts)")], "count for more"),
        (
            [
                (
                    "(shares * (variances + (means - mean) ** 2)).sum()",
                    "(counts * (variances + (means - mean) ** 2)).sum() / (counts.sum() - 1)",
                )
            ],
            "one less",
        ),
    ],
    "synced_forward": [
        (
            [
                (
                    "(squares / count - mean**2 +",
                    "((squares / count - mean**2) * count / (count - 1) +",
                )
            ],
            "one less",
        ),
        (
            [
                (
                    "torch.ones_like(x).sum(0), x.sum(0), x.square().sum(0)",
                    "torch.ones_like(x[0]), x.mean(0), x.square().mean(0)",
                )
            ],
            "count for more",
        ),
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
        ("synced_forward = lambda x: nn.SyncBatchNorm(x.shape[1])(x)", "without nn.SyncBatchNorm"),
        ([(" + 1e-5", "")], "adds 1e-5"),
        (
            [
                (
                    "count, total, squares = totals",
                    "count, total, squares = len(x) * dist.get_world_size(), *totals[1:]",
                )
            ],
            "[2, 5, 3]",
        ),
        (
            """
def synced_forward(x):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, x)
    everything = torch.cat(parts)
    return F.batch_norm(x, everything.mean(0), everything.var(0, correction=0))""",
            "not samples",
        ),
    ],
    "choose_remedy": [
        ("choose_remedy = nn.SyncBatchNorm.convert_sync_batchnorm", "nothing syncs"),
        ("choose_remedy = lambda model: model.eval()", "Dropout"),
        ([("module.eval()", "module.forward = nn.Identity()")], "trained model's output"),
        ([("module.eval()", "module.requires_grad_(False)")], "own two samples"),
        ([("return model", "return model.requires_grad_(False)")], "trainable"),
        ([("module.eval()", "module.eval(); break")], "2 BatchNorm layers"),
        (
            "choose_remedy = lambda model: model.eval().apply(lambda m: isinstance(m, nn.Dropout) and m.train())",
            "Linear and Tanh should stay in training mode",
        ),
        (
            [
                (
                    "return model",
                    "return model.apply(lambda m: isinstance(m, nn.Linear) and m.bias.requires_grad_(False))",
                )
            ],
            "with their biases",
        ),
        ([("return model", "return model[0]")], "Keep the model's other layers"),
    ],
    "synced_gradient": [
        ([("nn.SyncBatchNorm.convert_sync_batchnorm(model)", "model")], "not synced"),
        ([("model = DDP(", "model = ("), ("(model(x)", "(DDP(model)(x)")], "in a variable"),
        ([("model = DDP(", "model = (")], "nothing was averaged"),
        ([("norm, nn.ReLU(), head", "nn.ReLU(), norm, head")], "head's gradient"),
        ([("norm, nn.ReLU()", "nn.BatchNorm1d(norm.num_features), nn.ReLU()")], "head's gradient"),
        (
            [
                ("model = DDP(", "model = ("),
                (
                    "return head.weight.grad",
                    "dist.all_reduce(head.weight.grad)\n    return head.weight.grad / dist.get_world_size()",
                ),
            ],
            "no DDP wrapper ran",
        ),
        (
            [
                (
                    "nn.SyncBatchNorm.convert_sync_batchnorm(model))",
                    "model)\n    dist.all_gather_object(parts := [0] * dist.get_world_size(), (x, y))\n    x, y = map(torch.cat, zip(*parts))",
                )
            ],
            "no SyncBatchNorm ran",
        ),
    ],
}

BROKEN = {
    "synced_gradient": "without the ReLU",
}
