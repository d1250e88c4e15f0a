SHARE = "range(dist.get_rank(), len(dataset), dist.get_world_size())"
BROADCAST = "dist.broadcast(buffer, src=0)"
SLICED = "x, y = x[dist.get_rank() :: dist.get_world_size()], y[dist.get_rank() :: dist.get_world_size()]; optimizer.zero_grad()"
LOADER = "DataLoader(dataset, batch_size=global_batch // dist.get_world_size(), sampler=sampler)"

RIGHT = {
    "rank_indices": [
        "rank_indices = lambda n, r, w: (list(range(n)) * w)[: -(-n // w) * w][r::w]",
        "rank_indices = lambda n, r, w: torch.arange(n + -n % w)[r::w] % n",
    ],
    "exact_accuracy": [
        """
def exact_accuracy(model, dataset):
    mine = torch.arange(len(dataset)).tensor_split(dist.get_world_size())[dist.get_rank()]
    hits, found = [model(x).argmax() == y for x, y in map(dataset.__getitem__, mine)], [0] * dist.get_world_size()
    dist.all_gather_object(found, hits)
    return torch.tensor(sum(found, [])).float().mean()""",
        [("= dataset[index]", "= dataset[index][0], dataset[index][1]")],
        """
def exact_accuracy(model, dataset):
    mine = torch.utils.data.Subset(dataset, range(dist.get_rank(), len(dataset), dist.get_world_size()))
    totals = torch.zeros(2)
    for x, y in DataLoader(mine, batch_size=2):
        totals += torch.tensor([(model(x.float()).argmax(1) == y).sum(), len(y)])
    dist.all_reduce(totals)
    return totals[:1] / totals[1:]""",
        """
def exact_accuracy(model, dataset):
    x, y = dataset[dist.get_rank() :: dist.get_world_size()]
    dist.all_reduce(right := (model(x).argmax(1) == y).sum())
    return right / len(dataset)""",
    ],
    "train_ddp": [
        [
            (
                "DistributedSampler(dataset, shuffle=False)",
                SHARE,
            )
        ],
        [
            ("sampler=sampler)", "sampler=sampler, num_workers=1)"),
            ("    ### END SOLUTION", "    return model"),
        ],
        [
            ("model = DDP(model)", ""),
            (
                "optimizer.step()",
                "[dist.all_reduce(p.grad.div_(dist.get_world_size())) for p in model.parameters()], optimizer.step()",
            ),
        ],
    ],
    "train_shuffled": [
        [("sampler.set_epoch(epoch)", "sampler.seed += 100")],
        [
            (
                "sampler.set_epoch(epoch)",
                "loader = DataLoader(dataset, per_device_batch, sampler=DistributedSampler(dataset, seed=epoch))",
            )
        ],
    ],
    "exact_loss": [
        [(BROADCAST, "pass"), ("    total = ", "    model(torch.zeros(1, 2))\n    total = ")],
        [
            (
                "for buffer in model.buffers():\n        " + BROADCAST,
                "dist.broadcast_object_list(state := [model.state_dict()]); model.load_state_dict(state[0])",
            )
        ],
    ],
}

WRONG = {
    "rank_indices": [
        ("rank_indices = lambda n, r, w: list(range(r, n, w))", "pad from the start"),
        (
            "rank_indices = lambda n, r, w: torch.arange(n).chunk(w)[r].tolist()",
            "does not cut chunks",
        ),
        (
            "rank_indices = lambda n, r, w: (2 * list(range(n)))[: n + -n % w][r::w]",
            "more than once",
        ),
        (
            "rank_indices = lambda n, r, w: list(DistributedSampler(range(n), w, r, False))",
            "without DistributedSampler",
        ),
        (
            "rank_indices = lambda n, r, w: [min(p, n - 1) for p in range(r, n + -n % w, w)]",
            "5 samples",
        ),
    ],
    "exact_accuracy": [
        (
            [
                (
                    SHARE,
                    "(s := DistributedSampler(dataset, shuffle=False))",
                ),
                ("/ len(dataset)", "/ s.total_size"),
            ],
            "padding was counted",
        ),
        (
            [
                (
                    SHARE,
                    "range(len(dataset))",
                ),
                ("dist.all_reduce(right)", ""),
            ],
            "Share the work",
        ),
        ([("dist.all_reduce(right)", "dist.reduce(right, 0)")], "each rank's result"),
        (
            "exact_accuracy = lambda model, dataset: {5: 0.6, 10: 0.6}.get(len(dataset))",
            "not shown",
        ),
        (
            [
                (
                    SHARE,
                    "range(dist.get_rank(), len(dataset) - len(dataset) % dist.get_world_size(), dist.get_world_size())",
                )
            ],
            "each rank's result",
        ),
        ([(SHARE, "DistributedSampler(dataset, shuffle=False)")], "padding was counted among"),
        (
            [
                (
                    SHARE,
                    "range(len(dataset) - 1) if dist.get_rank() == 0 else [len(dataset) - 1] * (dist.get_rank() == 1)",
                )
            ],
            "Share the work",
        ),
        ([("dist.all_reduce(right)", "__import__('helpers').launch(print)")], "launch"),
    ],
    "train_ddp": [
        (
            [
                (
                    "F.mse_loss(model(x), y).backward()",
                    "(F.mse_loss(model(x), y) / dist.get_world_size()).backward()",
                )
            ],
            "divides the gradients by it already",
        ),
        ([(" // dist.get_world_size()", "")], "global_batch × world size"),
        ([("model = DDP(model)", "")], "different weights"),
        ([(", shuffle=False", "")], "were shuffled"),
        ([("lr=0.1", "lr=0.1 * dist.get_world_size()")], "keep the learning rate"),
        ([(", sampler=sampler", "")], "have a sampler"),
        ([(" // dist.get_world_size(), sampler=sampler", "")], "only its share"),
        ([("sampler=sampler", "sampler=sampler, drop_last=True")], "smaller batch"),
        ([("range(epochs)", "range(2)")], "not shown"),
        ([("optimizer.zero_grad()", "pass")], "the weights"),
        (
            [
                (LOADER, "list(zip(*(t.split(global_batch) for t in dataset[:])))"),
                ("optimizer.zero_grad()", SLICED),
            ],
            "only its share",
        ),
        (
            [
                (LOADER, "list(zip(*(t.split(global_batch) for t in dataset.tensors)))"),
                ("optimizer.zero_grad()", SLICED),
            ],
            "only its share",
        ),
        (
            [
                (LOADER, "DataLoader(dataset, global_batch, num_workers=1)"),
                ("optimizer.zero_grad()", SLICED),
            ],
            "only its share",
        ),
    ],
    "train_shuffled": [
        (
            [
                (
                    "F.mse_loss(model(x), y).backward()",
                    "(F.mse_loss(model(x), y) / dist.get_world_size()).backward()",
                )
            ],
            "divides the gradients by it already",
        ),
        ([("set_epoch(epoch)", "set_epoch(epoch + 9 * dist.get_rank())")], "shares overlap"),
        ([("set_epoch(epoch)", "set_epoch(epochs)")], "same order"),
        ([("set_epoch(epoch)", "set_epoch(epoch % 3)")], "not shown"),
        ([("sampler=sampler", "shuffle=True")], "samples that each rank trained on"),
        ([("model = DDP(model)", "")], "different weights"),
        ([("optimizer.step()", "pass")], "the weights"),
    ],
    "exact_loss": [
        ([("src=0", "src=dist.get_world_size() - 1")], "the last rank's statistics"),
        (
            [(BROADCAST, "dist.all_reduce(buffer); buffer.copy_(buffer / dist.get_world_size())")],
            "each rank's result",
        ),
        ([("in model.buffers()", "in model.module[0].buffers()")], "not shown"),
        ([(SHARE, "range(len(dataset))"), ("dist.all_reduce(total)", "")], "Share the work"),
    ],
}

BROKEN = {
    "exact_loss": "its own BatchNorm statistics",
    "train_shuffled": "repeat the same order",
}
