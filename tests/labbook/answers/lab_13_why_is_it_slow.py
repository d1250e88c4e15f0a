BACKWARD = """
def backward_seconds(buckets, link):
    n = link["ranks"]
    sends = [link["latency"] + 2 * (n - 1) / n * b / link["bandwidth"] for _, b in buckets]
    return max(sum(s for s, _ in buckets[: i + 1]) + sum(sends[i:]) for i in range(len(buckets)))
"""

RIGHT = {
    "backward_seconds": [BACKWARD],
    "best_cap": [[("min(caps,", "min(caps[::-1],")]],
    "cause_of": ['cause_of = dict(zip("CBA", ["collectives", "loader", "work"])).get'],
    "share_texts": [
        "share_texts = lambda lengths, n: [torch.tensor(lengths).argsort(stable=True)[r::n] for r in range(n)]",
        [("sorted(range(len(lengths)), key=lambda index: -lengths[index])", "range(len(lengths))")],
    ],
    "fast_loader": [
        [("num_workers=workers", "shuffle=True, num_workers=workers, persistent_workers=True")]
    ],
    "quiet_accumulate": [
        [
            ("dist.all_reduce(total)", "dist.all_reduce(total := total / dist.get_world_size())"),
            ("total.item() / dist.get_world_size()", "float(total)"),
        ]
    ],
}

WRONG = {
    "backward_seconds": [
        ([("max(free, ready)", "free + seconds")], "no overlap"),
        ([("max(free, ready)", "ready")], "one link"),
        ([("traffic * ", "")], "In a ring"),
        ([(' + link["latency"]', "")], "takes the latency"),
        ([('2 * (link["ranks"] - 1) / link["ranks"]', "1.5")], "not shown"),
    ],
    "best_cap": [
        (
            [
                (
                    "            seconds, nbytes = seconds + layer_seconds",
                    "            if nbytes and nbytes + layer_bytes > cap:\n                full.append((seconds, nbytes))\n                seconds = nbytes = 0\n            seconds, nbytes = seconds + layer_seconds",
                )
            ],
            "too early",
        ),
        ([("reversed(layers)", "layers")], "backward starts at the last layer"),
        ([("full + [(seconds, nbytes)] if nbytes else full", "full")], "never fills"),
        ("best_cap = lambda layers, caps, link: caps[0]", "Another cap is faster"),
        ("best_cap = lambda *_: 30_000", "one of the caps"),
    ],
    "cause_of": [
        ([('"A": "work"', '"A": "collectives"')], "Compare the GPU rows"),
        ([('"C": "collectives"', '"C": "link"')], "Return one of"),
    ],
    "share_texts": [
        (
            "share_texts = lambda lengths, n: [range(r, len(lengths), n) for r in range(n)]",
            "more than the longest",
        ),
        ([("return shares", "return [share[:2] for share in shares]")], "exactly once"),
        ([("return shares", "return shares[:1]")], "for each rank"),
        (
            [("return shares", "return [shares[i] for i in torch.randperm(ranks)]")],
            "would disagree",
        ),
        (
            [("return shares", "return [[0], [1, 2, 3], [], []] if ranks == 4 else shares")],
            "has no text",
        ),
    ],
    "fast_loader": [
        ([("math.ceil", "math.floor")], "cannot keep up"),
        ([("num_workers=workers", "num_workers=16")], "Fewer workers"),
        ([("dataset, per_device_batch, num", "dataset, 1, num")], "per-device batch"),
    ],
    "quiet_accumulate": [
        (
            [
                (
                    "total = total + loss.detach()",
                    "total = total + loss.detach()\n        if torch.isnan(loss): break",
                )
            ],
            "waits for the GPU",
        ),
        (
            [
                (
                    "total = total + loss.detach()",
                    "total = total + loss.detach()\n        assert loss < 1e9",
                )
            ],
            "waits for the GPU",
        ),
        (
            [
                (
                    "total = total + loss.detach()",
                    "total = total + loss.detach()\n        print(loss)",
                )
            ],
            "waits for the GPU",
        ),
        (
            [
                (
                    "total = total + loss.detach()",
                    "total = total + loss.detach()\n        torch.equal(loss, loss)",
                )
            ],
            "waits for the GPU",
        ),
        ([("model.no_sync()", "nullcontext()")], "Two are enough"),
        ([("loss.detach()", "torch.tensor(loss.item())")], "waits for the GPU"),
        ([(" / dist.get_world_size()", "")], "sum over the ranks"),
        ([("dist.all_reduce(total)", "total *= dist.get_world_size()")], "rank 0's loss"),
        ([("total.item()", "total")], "Python float"),
        ([("index == len(micro_batches)", "False")], "gradients"),
    ],
}

BROKEN = {
    "share_texts": "more than the longest",
    "fast_loader": "no worker",
    "quiet_accumulate": "Two are enough",
}
