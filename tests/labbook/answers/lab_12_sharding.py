BLOCKS = "    for block in model:\n        fully_shard(block, mesh=mesh)\n"
LOOP = "    for x, y in batches:\n"
SYNC_OFF = (
    "    for x, y in batches:\n        model.set_requires_gradient_sync(x is batches[-1][0])\n"
)
SGD = "    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
REDUCE_SCATTER = "dist.reduce_scatter(total, list(gradient.chunk(ranks)))"
STRATEGY_LOOP = 'for strategy in ("ddp", "zero1", "fsdp"):'
BATCH_LOOP = "for batch in range(share, 0, -1):"

RIGHT = {
    "rank_bytes": [
        "rank_bytes = lambda p, n, s: p * (16 if s == 'ddp' else 8 + 8 / n if s == 'zero1' else 16 / n)"
    ],
    "sharded_step": [
        [
            (
                REDUCE_SCATTER,
                "dist.reduce_scatter(total, list(gradient.div_(ranks).view(ranks, -1)), async_op=True).wait()",
            ),
            ("total / ranks", "total"),
            ("total = torch.empty_like(shard)", "total = torch.zeros(len(shard))"),
            ("optimizer.step()", "optimizer.step(); optimizer.zero_grad()"),
        ],
    ],
    "choose_setup": [
        """
def choose_setup(fits, global_batch, devices):
    share = global_batch / devices
    options = ([s, share / n, n] for s in ["ddp", "zero1", "fsdp"] for n in range(1, int(share) + 1) if share % n == 0)
    return next((o for o in options if fits(o[0], per_device_batch=o[1], accumulate=o[2])), None)
"""
    ],
    "accumulate_sharded": [
        [
            (
                BLOCKS,
                "    for i in range(0, len(model), 2):\n        fully_shard([model[i], model[i + 1]], mesh=mesh)\n",
            )
        ]
    ],
}

WRONG = {
    "rank_bytes": [
        ([("(8, 8)", "(4, 12)")], "stage 2"),
        ([("(16, 0)", "(0, 16)")], "only FSDP"),
        ([("(16, 0)", "(20, 0)")], "buckets"),
        ("rank_bytes = lambda parameters, ranks, strategy: 16 * parameters", "shards something"),
        (
            [("whole * parameters + sharded * parameters", "whole * 1000 + sharded * 1000")],
            "further case",
        ),
    ],
    "sharded_step": [
        ([("total / ranks", "total")], "Divide by the world size"),
        ([("total / ranks", "gradient.chunk(ranks)[dist.get_rank()]")], "its own gradient"),
        ([("return torch.cat(shards)", "return shard")], "only this rank's shard"),
        ([("shard.grad = total / ranks", "pass")], "old weights"),
        ([("optimizer.step()", "shard -= 0.1 * shard.grad")], "momentum"),
        (
            [
                (
                    REDUCE_SCATTER,
                    "dist.all_reduce(gradient); total = gradient.chunk(ranks)[dist.get_rank()]",
                )
            ],
            "no reduce-scatter",
        ),
        (
            [(REDUCE_SCATTER, REDUCE_SCATTER + "; dist.all_reduce(gradient)")],
            "also goes through an all-reduce",
        ),
    ],
    "choose_setup": [
        ([("global_batch // devices", "global_batch")], "changes the global batch"),
        ([("share % batch == 0 and ", "")], "changes the global batch"),
        ([(" and fits(strategy, batch, share // batch)", "")], "does not fit"),
        ([("range(share, 0, -1)", "range(1, share + 1)")], "larger per-device batch"),
        ([('"ddp", "zero1", "fsdp"', '"ddp", "fsdp"')], "earlier strategy"),
        (
            [(STRATEGY_LOOP, "LOOP"), (BATCH_LOOP, STRATEGY_LOOP), ("LOOP", BATCH_LOOP)],
            "earlier strategy",
        ),
        ([("fits(strategy, batch, share // batch)", "fits(strategy, batch, 1)")], "does not fit"),
        ([("return None", 'return "fsdp", 1, share')], "Nothing fits"),
    ],
    "accumulate_sharded": [
        (
            [
                (
                    "    for block in model:\n        fully_shard(block, mesh=mesh)\n    fully_shard(model, mesh=mesh)\n",
                    "    fully_shard(model, mesh=mesh)\n    for block in model:\n        fully_shard(block, mesh=mesh)\n",
                )
            ],
            "root was sharded first",
        ),
        ([(BLOCKS, "")], "unit is too large"),
        ([(LOOP, SYNC_OFF)], "their sync is off"),
        (
            [
                (
                    "fully_shard(block, mesh=mesh)",
                    "fully_shard(block, mesh=mesh, reshard_after_forward=False)",
                )
            ],
            "stay gathered",
        ),
        (
            [
                (BLOCKS, SGD + BLOCKS),
                ("fully_shard(model, mesh=mesh)\n" + SGD, "fully_shard(model, mesh=mesh)\n"),
            ],
            "did not move",
        ),
        (
            [
                (BLOCKS, ""),
                (
                    "fully_shard(model, mesh=mesh)",
                    "model = torch.nn.parallel.DistributedDataParallel(model)",
                ),
            ],
            "is not sharded",
        ),
    ],
}

BROKEN = {"accumulate_sharded": "peak is above"}
