MINE = "seed + epoch * dist.get_world_size() + dist.get_rank()"
JOB_SEED = "torch.manual_seed(epoch * dist.get_world_size() + dist.get_rank())"
REDUCE_FLAG = "dist.all_reduce(bad, op=dist.ReduceOp.MAX)"
LOOK_AT_GRADIENTS = """
def step_or_skip(model, optimizer, x, y):
    F.mse_loss(model(x), y).backward()
    good = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).isfinite()
    if good:
        optimizer.step()
    optimizer.zero_grad()
    return good"""

RIGHT = {
    "seed_epoch": [
        [
            (
                MINE,
                "int(np.random.SeedSequence([seed, epoch, dist.get_rank()]).generate_state(1)[0])",
            )
        ],
        [(MINE, "seed + 100 * int(os.environ['RANK']) + epoch")],
        [(MINE, "hash((seed, epoch, dist.get_rank())) % 2**32")],
    ],
    "step_or_skip": [
        LOOK_AT_GRADIENTS,
        [
            ("(~loss.isfinite()).int()", "loss.detach().clone()"),
            (REDUCE_FLAG, "dist.all_reduce(bad)"),
            ("bad.item()", "not bad.isfinite()"),
        ],
    ],
    "train_job": [
        [
            (JOB_SEED, "if epoch == 0: torch.manual_seed(7 + dist.get_rank())"),
            ("dist.all_reduce(total)", "dist.broadcast(total, 0)"),
            ("torch.tensor(total).cuda()", "torch.tensor(total, device=loss.device)"),
            (
                "state_dict(), path)",
                "state_dict(), path + '.part'); os.replace(path + '.part', path)",
            ),
        ],
        [
            ("if dist.get_rank() == 0", "if dist.get_rank() == dist.get_world_size() - 1"),
            ("torch.tensor(total).cuda()", "torch.tensor([total]).to(gpu) / 2"),
        ],
    ],
}

WRONG = {
    "seed_epoch": [
        ([("dist.get_world_size()", "10")], "Use the world size"),
        ([("dist.get_world_size()", "100")], "256 ranks"),
        ([(MINE, "seed + epoch")], "must depend on dist.get_rank()"),
        ([(MINE, "seed + dist.get_rank()")], "must depend on the epoch"),
        ([(MINE, "seed + epoch + dist.get_rank()")], "Use the world size"),
        ([("dist.get_world_size()", "4")], "a further case"),
        ([("dist.get_rank()", "int(os.environ['LOCAL_RANK'])")], "on every machine"),
        ([("seed + epoch", "epoch")], "Use `seed`"),
        ([("np.random.seed(mine)", "np.random.default_rng(mine)")], "`np.random` the second time"),
        ([("torch.manual_seed(mine)", "torch.seed()")], "the second time"),
        ([(MINE, "hash(f'{seed} {epoch} {dist.get_rank()}') % 2**32")], "hash() of a string"),
        ([(MINE, "seed + 99 * dist.get_rank() + epoch")], "a further case"),
    ],
    "step_or_skip": [
        ([(REDUCE_FLAG, "")], "rank 1"),
        ([("MAX", "MIN")], "no longer finite"),
        ([(REDUCE_FLAG, "dist.broadcast(bad, 0)")], "no longer finite"),
        ([("~loss.isfinite()", "loss.isnan()")], "a further case"),
        ([(REDUCE_FLAG, "dist.all_reduce(bad)"), ("bad.item()", "bad == 1")], "a further case"),
        ([("optimizer.zero_grad()", "")], "needs zero_grad()"),
        (
            [("return False", "optimizer.zero_grad(False); optimizer.step(); return False")],
            "momentum",
        ),
        (LOOK_AT_GRADIENTS.replace("    optimizer.zero", "        optimizer.zero"), "returned"),
    ],
    "train_job": [
        ([("torch.tensor(total).cuda()", 'torch.tensor(total).to("cuda:0")')], "not its own"),
        (
            [("torch.tensor(total).cuda()", "torch.tensor(total).to(dist.get_rank())")],
            "not its own",
        ),
        (
            [
                (
                    "torch.tensor(total).cuda()",
                    'torch.tensor(total, device=f"cuda:{dist.get_rank()}")',
                )
            ],
            "not its own",
        ),
        ([("torch.tensor(total).cuda()", "torch.tensor(total).cuda(0)")], "not its own"),
        ([("torch.cuda.set_device(gpu)", "")], "not its own"),
        ([("sampler.set_epoch(epoch)", "")], "Keep sampler.set_epoch"),
        (
            [("torch.manual_seed(epoch * dist.get_world_size() + dist.get_rank())", "")],
            "Two ranks add the same noise",
        ),
        (
            [(JOB_SEED, "torch.manual_seed(epoch + dist.get_rank())")],
            "Two ranks add the same noise",
        ),
        ([(JOB_SEED, "torch.manual_seed(dist.get_rank())")], "same noise again"),
        ([("dist.all_reduce(total)", "")], "different learning rates"),
        ([("if dist.get_rank() == 0", "if gpu == 0")], "2 ranks write"),
        ([("if dist.get_rank() == 0", "if False")], "no checkpoint"),
        ([("if dist.get_rank() == 0", "if dist.get_rank() == epoch == 0")], "after the last epoch"),
        ([(" + 0.1 * torch.randn_like(x)", "")], "Keep the noise"),
        ([("scheduler.step(", "(")], "Keep the scheduler"),
        ([("Sampler(dataset)", "Sampler(dataset, seed=dist.get_rank())")], "Keep the sampler"),
        ([("torch.tensor(total).cuda()", "torch.tensor(total) / len(loader)")], "on the CPU"),
        (
            [("if dist.get_rank() == 0", "if dist.get_rank() == 0 and epoch == epochs - 1")],
            "after each epoch",
        ),
    ],
}

BROKEN = {"train_job": "2 ranks write the checkpoint"}
