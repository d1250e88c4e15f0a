RIGHT = {
    "average_gradients": [
        """
def average_gradients(model):
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        parts = [torch.empty_like(p) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, p.grad)
        p.grad = torch.stack(parts).mean(0)""",
        """
def average_gradients(model):
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    dist.all_reduce(flat := torch.cat([g.flatten() for g in grads]), async_op=True).wait()
    for grad, part in zip(grads, flat.split([g.numel() for g in grads])):
        grad.copy_(part.view_as(grad) / dist.get_world_size())""",
    ],
    "token_loss": [
        """
def token_loss(losses, mask):
    dist.all_reduce(mean_count := mask.float().sum() / dist.get_world_size())
    return (losses * mask).sum() / mean_count""",
        """
def token_loss(losses, mask):
    dist.all_reduce(count := torch.tensor([float(mask.sum())]))
    return losses.masked_fill(~mask, 0).flatten() @ torch.ones(mask.numel()) * dist.get_world_size() / count""",
    ],
    "accumulate": [
        """
def accumulate(model, batches):
    for i, (x, y) in enumerate(batches, 1):
        with model.no_sync() if i < len(batches) else torch.enable_grad():
            F.mse_loss(model(x), y).backward()
    for p in model.parameters():
        p.grad /= len(batches)""",
        """
def accumulate(model, batches):
    for x, y in batches:
        (F.mse_loss(model.module(x), y) / len(batches) / dist.get_world_size()).backward()
    dist.all_reduce(flat := torch.cat([p.grad.flatten() for p in model.parameters()]))
    for p, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
        p.grad = part.view_as(p)""",
    ],
    "train_step": [
        [("F.mse_loss(model(x), y)", "(model(x) - y).square().mean()")],
        [
            ("model(x), y)", "model.forward(x), y)"),
            ("    optimizer.zero_grad()\n", ""),
            ("optimizer.step()", "optimizer.step()\n    model.zero_grad()\n    return loss"),
        ],
    ],
    "accumulate_tokens": [
        [
            (
                "sum((y != -100).sum() for _, y in batches)",
                "torch.stack([y for _, y in batches]).ge(0).sum((1,)).float()",
            ),
            ("/ count\n", "/ count.sum()\n"),
        ],
        [
            ("total * dist.get_world_size() / count\n", "total\n"),
            (
                "loss.backward()",
                "loss.backward()\n    for p in model.parameters():\n        p.grad *= dist.get_world_size() / count",
            ),
        ],
    ],
}

WRONG = {
    "average_gradients": [
        ([("parameter.grad /= dist.get_world_size()", "")], "That is the sum"),
        ([("if parameter.grad is not None", "if True")], "frozen bias"),
        ([("dist.all_reduce(parameter.grad)", "")], "Add the others'"),
        ([("dist.get_world_size()", "2")], "not shown"),
        ([("model.parameters()", "[model.weight, model.bias]")], "two layers"),
        (
            "average_gradients = lambda model: [dist.all_reduce(p.grad.clone()) for p in model.parameters() if p.requires_grad]",
            "not a copy",
        ),
        (
            [
                (
                    "if parameter.grad is not None:",
                    "if parameter.grad is None:\n            parameter.grad = torch.zeros_like(parameter)\n        if True:",
                )
            ],
            "frozen parameter now has a gradient",
        ),
        (
            [
                (
                    "dist.all_reduce(parameter.grad)",
                    "parameter.grad = dist.all_reduce(parameter.grad)",
                ),
                ("parameter.grad /= dist.get_world_size()", ""),
            ],
            "returns None",
        ),
    ],
    "token_loss": [
        (
            [
                (
                    "return losses[mask].sum() * dist.get_world_size() / count",
                    "dist.all_reduce(total := losses[mask].sum())\n    return total / count",
                )
            ],
            "went through all_reduce",
        ),
        ("token_loss = lambda losses, mask: losses[mask].mean()", "own mean"),
        ([(" * dist.get_world_size()", "")], "Too small by the world size"),
        ([("mask.sum()", "torch.tensor(mask.numel())")], "real tokens alone"),
        ([("losses[mask]", "losses")], "Apply the mask"),
        ([("dist.all_reduce(count)", ""), (" * dist.get_world_size()", "")], "own mean"),
        (
            [("losses[mask].sum()", "losses[mask].sum().detach().requires_grad_()")],
            "computed from `losses`",
        ),
        ([("losses[mask].sum()", "losses[mask].sum().item()")], "computed from `losses`"),
        ("token_loss = lambda losses, mask: losses.exp().mul_(mask).sum()", "inplace operation"),
    ],
    "accumulate": [
        (
            [("/ len(batches))", "/ len(batches) / dist.get_world_size())")],
            "divides the gradients by it already",
        ),
        ([(" / len(batches)", "")], "added, not averaged"),
        ([("model.no_sync()", "torch.enable_grad()")], "all_reduce calls"),
        (
            "accumulate = lambda model, batches: F.mse_loss(model(torch.cat([x for x, _ in batches])), torch.cat([y for _, y in batches])).backward()",
            "once for each batch",
        ),
        (
            "accumulate = lambda model, batches: (sum(F.mse_loss(model(x), y) for x, y in batches) / len(batches)).backward()",
            "once for each batch",
        ),
        ([("number < len(batches)", "True")], "Nothing was averaged"),
        ([("(F.mse_loss", "model.zero_grad(), (F.mse_loss")], "the gradient"),
        ([("### END SOLUTION", "torch.optim.SGD(model.parameters()).step()")], "Do not step"),
        ([("### END SOLUTION", "dist.barrier()")], "only in one all_reduce"),
    ],
    "train_step": [
        (
            [
                (
                    "loss.backward()",
                    "dist.all_reduce(loss); (loss / dist.get_world_size()).backward()",
                )
            ],
            "went through all_reduce",
        ),
        (
            [("loss.backward()", "(loss / dist.get_world_size()).backward()")],
            "divides the gradients by it already",
        ),
        (
            [("loss.backward()", "(loss * dist.get_world_size()).backward()")],
            "multiplied by the world size",
        ),
        ([("model(x), y)", "model(x), y) / dist.get_world_size()")], "weights"),
        ([("F.mse_loss(model(x)", "F.mse_loss(model.module(x)")], "Nothing was averaged"),
        ([("optimizer.zero_grad()", "pass")], "weights"),
        ([("optimizer.step()", "")], "weights"),
    ],
    "accumulate_tokens": [
        (
            [("    dist.all_reduce(count)\n    ### WAS\n", "    count *= dist.get_world_size()\n")],
            "tokens of all ranks",
        ),
        ([("/ count\n", "/ count / len(batches)\n")], "by their number too"),
        ([(" * dist.get_world_size() / count\n", " / count\n")], "Too small by the world size"),
        ([("sum((y != -100).sum()", "sum((y != -1).sum()")], "real tokens alone"),
        ([("model.no_sync()", "nullcontext()")], "more than once"),
        (
            [
                (
                    "loss.backward()",
                    "loss.backward()\n    torch.optim.SGD(model.parameters()).step()",
                )
            ],
            "Do not step",
        ),
        (
            [
                ("model.no_sync() if number < len(batches) else ", ""),
                (
                    "            loss.backward()",
                    "            whole = loss + (whole if number > 1 else 0)\n    whole.backward()",
                ),
            ],
            "once for each batch",
        ),
    ],
}

BROKEN = {
    "accumulate_tokens": "the whole step",
    "train_step": "Nothing was averaged",
}
