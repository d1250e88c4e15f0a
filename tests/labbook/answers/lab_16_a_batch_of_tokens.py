MASK = "(number[:, None] == number).tril()"
SCALED = "summed_loss(model, batch) * dist.get_world_size() / total"
MEAN = "probabilities.sum(dim=0) * dist.get_world_size() / tokens"
SHARE = "rest[: len(rest) - len(rest) % world_size][rank::world_size]"

RIGHT = {
    "pack_row": [
        [(MASK, "torch.block_diag(*(torch.ones(len(d), len(d)).tril() for d in documents)).bool()")]
    ],
    "token_step": [
        """
def token_step(model, batches, budget):
    total = torch.tensor(0.0)
    with model.no_sync():
        for batch in batches:
            logits = model(batch[:, :-1].relu())
            F.cross_entropy(logits.transpose(1, 2), batch[:, 1:], reduction="sum").backward()
            dist.all_reduce(count := batch[:, 1:].ge(0).float().sum())
            if (total := total + count) >= budget:
                break
    for p in model.parameters():
        dist.all_reduce(p.grad.div_(total))
    return total
"""
    ],
    "balance_loss": [
        [(MEAN, "probabilities.mean(0) * (len(probabilities) * dist.get_world_size() / tokens)")]
    ],
    "resume_indices": [
        [(SHARE, "torch.tensor(rest)[rank::world_size][: len(rest) // world_size]")],
    ],
}

WRONG = {
    "pack_row": [
        ([(MASK, "(number[:, None] >= number).tril()")], "reads an earlier document"),
        ([(MASK, "number[:, None] == number")], "later tokens"),
        ([(MASK, f"~{MASK}")], "inverted"),
        ([(MASK, f"{MASK}.tril(-1)")], "must read itself"),
        ([(MASK, f"{MASK}.float()")], "torch.bool"),
        ([("targets, positions, mask", "targets, torch.arange(len(mask)), mask")], "start again"),
        (
            [(", targets,", ", F.pad(torch.cat(documents)[1:], (0, 1), value=PAD),")],
            "predict the next document",
        ),
    ],
    "token_step": [
        ([(SCALED, "summed_loss(model, batch) / total")], "too small by the world size"),
        ([(SCALED, f"{SCALED} / len(taken)")], "number of batches too"),
        (
            [(SCALED, "summed_loss(model, batch) / (batch[:, 1:] != PAD).sum() / len(taken)")],
            "mean of the batches' means",
        ),
        (
            [(SCALED, "summed_loss(model, batch) / sum((b[:, 1:] != PAD).sum() for b in taken)")],
            "its own count",
        ),
        ([("total < budget", "total <= budget")], "too many batches"),
        ([("(batch[:, 1:] != PAD).sum()", "(batch != PAD).sum()")], "first token of a row"),
        ([("dist.all_reduce(count)", "count *= dist.get_world_size()")], "all_reduce"),
    ],
    "balance_loss": [
        ([(MEAN, "probabilities.sum(dim=0) / tokens")], "too small by the world size"),
        ([(MEAN, "probabilities.mean(dim=0)")], "equally in the mean probabilities"),
        (
            [
                ("dist.all_reduce(counts)", "dist.all_reduce(counts := counts / tokens)"),
                (MEAN, "probabilities.mean(dim=0)"),
            ],
            "equally in the shares",
        ),
    ],
    "resume_indices": [
        ([("order[done:]", "order")], "read again"),
        ([("manual_seed(epoch)", "manual_seed(0)")], "this epoch"),
        ([("manual_seed(epoch)", "manual_seed(epoch + rank)")], "same document"),
        ([("order[done:]", "order[done * world_size :]")], "never read"),
        ([(SHARE, "rest[rank::world_size]")], "would hang"),
        ([(SHARE, "torch.tensor(rest).chunk(world_size)[rank].tolist()")], "take turns"),
    ],
}

BROKEN = {"balance_loss": "only its own tokens"}
