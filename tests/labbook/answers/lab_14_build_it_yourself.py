BROADCAST = "dist.broadcast(tensor, src=0)"
STOCK = """
class {0}(nn.parallel.DistributedDataParallel):
    def __init__(self, module, *_): super().__init__(module)
    def finish(self): pass
"""
# Buckets that are laid out beforehand, with each gradient a view into its bucket.
FIXED_BUCKETS = """
class BucketDDP(NaiveDDP):
    def __init__(self, module, bucket_bytes):
        super().__init__(module)
        self.buckets, self.works = [[]], []
        for p in reversed([p for p in module.parameters() if p.requires_grad]):
            if sum(q.nbytes for q in self.buckets[-1]) >= bucket_bytes:
                self.buckets.append([])
            self.buckets[-1].append(p)
            p.register_post_accumulate_grad_hook(lambda _, i=len(self.buckets) - 1: self.ready(i))
        self.counts = [0] * len(self.buckets)

    def ready(self, i):
        self.counts[i] += 1
        if self.counts[i] == len(bucket := self.buckets[i]):
            self.counts[i] = 0
            flat = torch.cat([p.grad.view(-1) for p in bucket]).div_(dist.get_world_size())
            for p, piece in zip(bucket, flat.split([p.numel() for p in bucket])):
                p.grad = piece.view_as(p)
            self.works.append(dist.all_reduce(flat, async_op=True))

    def finish(self):
        while self.works:
            self.works.pop().wait()
"""
FORWARD = """sums = torch.cat([x.sum(0), x.square().sum(0), x.new_tensor([len(x)])])
        dist.all_reduce(sums)
        count = sums[-1]
        mean, mean_square = (sums[:-1] / count).chunk(2)
        variance = (mean_square - mean.square()).clamp(min=0)"""
GATHERED = """mine = torch.cat([x.mean(0), x.var(0, correction=0), x.new_tensor([len(x)])])
        dist.all_gather(rows := [mine.clone() for _ in range(dist.get_world_size())], mine)
        means, variances, counts = torch.stack(rows).split(x.shape[1], 1)
        count = counts.sum()
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean) ** 2)).sum(0) / count"""
BACKWARD_SUM = "(gradient * y).sum(0)])\n        dist.all_reduce(sums)"
ON_PARAMETERS = "module.state_dict().values()", "(*module.parameters(), *module.buffers())"
DIVIDE_IN_FINISH = [
    ("parameter.grad /= dist.get_world_size()", "pass"),
    (
        "dist.all_reduce(parameter.grad, async_op=True)",
        "(dist.all_reduce(parameter.grad, async_op=True), parameter)",
    ),
    ("for work in self.works:", "for work, p in self.works:"),
    ("work.wait()", "work.wait(), p.grad.div_(dist.get_world_size())"),
]
WITH_FROZEN = FIXED_BUCKETS.replace(" if p.requires_grad]", "]").replace(
    "p.register_post", "p.requires_grad and p.register_post"
)
SCATTER = "dist.reduce_scatter(mine, shards_of(gradient.T @ x, gradient.sum(0)))"
OWN_GRADIENT = "shards_of(gradient.T @ x, gradient.sum(0))"

RIGHT = {
    "ShardedLinear": [
        [
            ("ctx.save_for_backward(x, shard)", "ctx.kept = x, shard"),
            ("ctx.saved_tensors", "ctx.kept"),
            (SCATTER, f"dist.reduce_scatter(mine, {OWN_GRADIENT}, async_op=True).wait()"),
        ]
    ],
    "data_parallel": [
        """
def data_parallel(model, x, devices):
    outputs = []
    for index, chunk in reversed(list(enumerate(x.split(-(-len(x) // devices))))):
        outputs.append([chunk, {n: p * 1 for n, p in model.named_parameters()}, {n: b.clone() if index else b for n, b in model.named_buffers()}])
    return torch.cat([functional_call(model, (p, b), (chunk,)) for chunk, p, b in outputs[::-1]])
""",
        [("tensor.clone()", "tensor.to(x.device, copy=True)")],
    ],
    "NaiveDDP": [
        [ON_PARAMETERS],
        [
            (
                "module.state_dict().values()",
                "[t.data for t in (*module.parameters(), *module.buffers())]",
            ),
            ("parameter.grad is not None", "parameter.requires_grad"),
        ],
        [
            (
                "dist.all_reduce(parameter.grad)\n                parameter.grad /= dist.get_world_size()",
                "dist.all_reduce(mean := parameter.grad / dist.get_world_size())\n                parameter.grad = mean",
            )
        ],
    ],
    "OverlapDDP": [
        [ON_PARAMETERS],
        DIVIDE_IN_FINISH,
        [("self.works.clear()", "pass")],  # Waiting twice does no harm.
        [
            (
                "async_op=True))",
                "async_op=True).get_future().then(lambda f: f.value()[0].div_(dist.get_world_size())))",
            ),
            ("parameter.grad /= dist.get_world_size()", "pass"),
        ],
        [
            ("parameter.grad /= dist.get_world_size()", "pass"),
            (
                "self.works.clear()",
                "self.works.clear(), [p.grad.div_(dist.get_world_size()) for p in self.parameters() if p.requires_grad]",
            ),
        ],
    ],
    "BucketDDP": [
        [ON_PARAMETERS],
        FIXED_BUCKETS,
        [("gradient.copy_(piece.view_as(gradient))", "gradient.view(-1)[:] = piece")],
    ],
    "NoSyncDDP": [
        [
            (
                "self.syncing = False",
                "self.syncing, cap, self.bucket_bytes = True, self.bucket_bytes, float('inf')",
            ),
            ("self.syncing = True", "self.bucket_bytes, self.bucket = cap, []"),
        ]
    ],
    "SyncNorm": [
        [(FORWARD, GATHERED)],
        [
            ("ctx.save_for_backward(y, scale, count)", "ctx.kept = y.clone(), scale, int(count)"),
            ("ctx.saved_tensors", "ctx.kept"),
        ],
    ],
}

WRONG = {
    "ShardedLinear": [
        ([("].clone())", "])")], "before forward"),
        (
            [("self.shape = linear", "self.layers = [linear]\n        self.shape = linear")],
            "before forward",
        ),
        (
            [("ctx.shape = shape", "ctx.shape, ctx.whole = shape, gather(shard, shape)")],
            "after forward",
        ),
        (
            [
                (
                    "ctx.save_for_backward(x, shard)",
                    "ctx.save_for_backward(x, shard, (both := gather(shard, shape))[0])",
                ),
                ("*gather(shard, shape))", "*both)"),
                ("x, shard = ctx", "x, shard, weight = ctx"),
                ("weight, _ = gather(shard, ctx.shape)", "pass"),
            ],
            "Gather them again",
        ),
        ([("mine / dist.get_world_size()", "mine")], "Divide by the world size"),
        (
            [(SCATTER, f"mine = {OWN_GRADIENT}[dist.get_rank()] * dist.get_world_size()")],
            "rows alone",
        ),
        (
            [
                (
                    SCATTER,
                    f"dist.all_reduce(whole := torch.stack({OWN_GRADIENT})), mine.copy_(whole[dist.get_rank()])",
                )
            ],
            "sends twice as much",
        ),
    ],
    "data_parallel": [
        ("data_parallel = lambda model, x, devices: model(x)", "numbers of samples"),
        (
            "data_parallel = lambda model, x, n: torch.cat([model(c) for c in x.chunk(n)])",
            "its own copy",
        ),
        (
            "import copy\ndata_parallel = lambda m, x, n: torch.cat([copy.deepcopy(m)(c) for c in x.chunk(n)])",
            "got no gradient",
        ),
        ([("tensor.clone()", "tensor.detach().clone()")], "the gradients"),
        ([("x.chunk", "x.tensor_split")], "numbers of samples"),
        ([("[tensors, *copies]", "[*copies, tensors]")], "replica 0's updates"),
        ("data_parallel = lambda model, x, devices: nn.DataParallel(model)(x)", "PyTorch's own"),
    ],
    "NaiveDDP": [
        ([("parameter.grad /= dist.get_world_size()", "pass")], "Divide by the world size"),
        ([("dist.get_world_size()", "2")], "not shown"),
        (
            [("module.state_dict().values()", "[p.data for p in module.parameters()]")],
            "rank 0's buffers",
        ),
        (
            [
                (
                    "module.state_dict().values()",
                    "[p.data for p in module.parameters() if p.requires_grad]",
                )
            ],
            "frozen ones",
        ),
        (
            [
                (
                    "dist.all_reduce(parameter.grad)",
                    "[dist.all_reduce(row) for row in parameter.grad.view(2, -1)]",
                )
            ],
            "one for each gradient",
        ),
        ([(BROADCAST, f"dist.get_rank() == 0 and {BROADCAST}")], "dist.broadcast(tensor"),
        (STOCK.format("NaiveDDP"), "PyTorch's own"),
    ],
    "OverlapDDP": [
        ("OverlapDDP = NaiveDDP", "starts late"),
        ([*DIVIDE_IN_FINISH, ("self.works.clear()", "pass")], "Empty your list"),
        ([("work.wait()", "pass")], "call its wait()"),
        (
            [
                (
                    "self.works.append(dist.all_reduce(parameter.grad, async_op=True))",
                    "dist.all_reduce(parameter.grad)",
                )
            ],
            "stops and waits",
        ),
        (
            [
                ("parameter.grad /= dist.get_world_size()\n", "\n"),
                ("async_op=True))", "async_op=True)), parameter.grad.div_(dist.get_world_size())"),
            ],
            "after you have waited",
        ),
        ([(BROADCAST, "pass")], "Broadcast them"),
    ],
    "BucketDDP": [
        ("BucketDDP = lambda module, _: OverlapDDP(module)", "stage 3's method"),
        (FIXED_BUCKETS.replace("reversed(", "("), "forward order"),
        ([(">= self.bucket_bytes", ">= 10**9")], "Close a bucket"),
        ([("gradient.copy_(piece.view_as(gradient))", "pass")], "own gradient"),
        ([("if self.bucket:", "if False:")], "send it in finish()"),
        (
            [("if self.bucket:\n            self.send()", "self.bucket and None.wait()")],
            "send it in finish()",
        ),
        (WITH_FROZEN, "frozen parameter"),
    ],
    "NoSyncDDP": [
        ([("if self.syncing:", "if True:")], "inside no_sync"),
        (
            [("self.syncing = False", "pass"), ("self.syncing = True", "self.finish()")],
            "inside no_sync",
        ),
        ([("self.syncing = True", "pass")], "own gradient"),
    ],
    "SyncNorm": [
        (
            [(FORWARD, GATHERED.replace(" + (means - mean) ** 2", ""))],
            "mean of the ranks' variances",
        ),
        (
            [(FORWARD, GATHERED.replace("x.new_tensor([len(x)])", "x.new_tensor([4])"))],
            "Weight each",
        ),
        ([(BACKWARD_SUM, "(gradient * y).sum(0)])")], "ignores the other ranks"),
        ([("(gradient - sums[0] / count - y * sums[1] / count)", "gradient")], "as constants"),
        (
            [
                (
                    BACKWARD_SUM,
                    "(gradient * y).sum(0)])\n        dist.all_reduce(sums[0]), dist.all_reduce(sums[1])",
                )
            ],
            "one collective in backward",
        ),
        (
            [(BACKWARD_SUM, "(gradient * y).sum(0), y.sum(0)])\n        dist.all_reduce(sums)")],
            "at most two numbers",
        ),
        ([("norm.track(mean, variance, count)", "pass")], "running statistics"),
        ("SyncNorm = nn.SyncBatchNorm", "PyTorch's own"),
        (
            [("y, scale, count = ctx.saved_tensors", "raise NotImplementedError")],
            "Forward is right",
        ),
        ([("return y\n", "return y * norm.weight + norm.bias\n")], "applied twice"),
        (
            [("sums[0] / count - y * sums[1] / count", "sums[0] / len(y) - y * sums[1] / len(y)")],
            "count of all ranks",
        ),
    ],
}

BROKEN = {"NaiveDDP": "Broadcast them"}
