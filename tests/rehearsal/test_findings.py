"""Each finding: a script that raises it, and the same script fixed, which does not."""

from typing import NamedTuple

import pytest

from helpers.findings.codes import CODES
from tests.rehearsal.script import (
    LOSS,
    MOVE,
    STEP,
    codes,
    divided_by,
    line_of,
    rehearse_edited,
    sizes,
    topics,
)

pytestmark = pytest.mark.slow

SEED, SAMPLER, SET_EPOCH = (
    "manual_seed(rank)",
    "DistributedSampler(data)",
    "sampler.set_epoch(epoch)",
)
LOADER, SAMPLE = "DataLoader(data, 8, sampler=sampler)", "return self.x[i], i % 3"
WRAP, HEAD = "DDP(net, device_ids=[rank])", "self.head = nn.Linear(8, 3)"
NOISE = {MOVE: "x = x.cuda() + torch.randn_like(x)"}
WORKERS = {LOADER: "DataLoader(data, 8, sampler=sampler, num_workers=2)"}
WEIGHTED = "WeightedRandomSampler([1] * 64, {}, generator=torch.Generator().manual_seed({}))"
PLATEAU = {
    "CosineAnnealingLR(optimizer, 400)": "ReduceLROnPlateau(optimizer)",
    "; scheduler.step()": "",
}
ACCUMULATE = {STEP: f"if i % 2: {STEP}"} | divided_by(2)
NO_SYNC = "with contextlib.nullcontext() if {} else model.no_sync():"
STREAM = """class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (Data(640)[i] for i in range(epoch, 640)[{}])
data = Data(640)"""
UNEVEN = {SAMPLER: "range(rank, 640 - 16 * rank, 2)", SET_EPOCH: ""}
ADAM = {"SGD(model.parameters(), 0.1)": "Adam(model.parameters(), 1e-3)"}
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
SCALED = {
    "net = Net()": "scaler = torch.amp.GradScaler()\nnet = Net()",
    "loss.backward()": "scaler.scale(loss).backward()",
    "optimizer.step();": f"{CLIP}; scaler.step(optimizer); scaler.update();",
}
SHUFFLING = """class Stream(IterableDataset):
    def __iter__(self):
        order = list(range(640))
        random.Random(0).shuffle(order)
        return (data[i] for i in order[rank::2])
data = Data(640)"""


class Case(NamedTuple):
    code: str
    fault: dict[str, str]
    says: str
    line: str | None = None  # Text on the line that it should name.
    fix: dict[str, str] | None = None  # Edits of the faulty script. None: the sound script.
    severity: str | None = None


CASES = {
    "an exception on one rank": Case(
        "crash", {MOVE: "ratio = 1 / (1 - rank)"}, "Rank 1 raised ZeroDivisionError", "ratio ="
    ),
    "a call that needs a real GPU": Case(
        "crash", {MOVE: "torch.cuda.current_blas_handle()"}, "Pretend CUDA is", "blas_handle"
    ),
    "a collective on one rank": Case(
        "hang", {"    if rank == 0:": "    if rank == 0:\n        dist.barrier()"}, "barrier"
    ),
    "a collective on one rank, just after the last step": Case(
        "hang",
        {"    model.eval()": "    model.eval(); epoch and rank and dist.barrier()"},
        "barrier",
    ),
    "loaders of unequal lengths": Case(
        "hang",
        UNEVEN,
        "40, 39 batches",
        "loader =",
        {"    for i, (x, y)": "    with model.join():\n      for i, (x, y)"},
    ),
    "one rank skips a bad batch": Case(
        "hang",
        {MOVE: "bad = torch.tensor(int(rank == 1 and i == 2)).cuda()\n        if bad: continue"},
        "rank 1 skipped",
        fix={"if bad:": "dist.all_reduce(bad)\n        if bad:"},
    ),
    "the wrapper is bypassed": Case(
        "ranks-diverge",
        {"entropy(model(x)": "entropy(model.module(x)"},
        "past its DDP wrapper",
        STEP,
    ),
    "a weight outside the wrapper": Case(
        "ranks-diverge",
        {"net = Net().cuda()": "net, t = Net().cuda(), nn.Parameter(torch.ones(1))"}
        | {
            "SGD(model.parameters()": "SGD([*model.parameters(), t]",
            "(model(x), y": "(t * model(x), y",
        },
        "(1 of 7 weight tensors), so they train different models. DDP does not know",
    ),
    "the scheduler steps on rank 0": Case(
        "ranks-diverge", {"; scheduler.step()": "; rank or scheduler.step()"}, "learning rates"
    ),
    "a flat schedule steps on rank 0": Case(
        "ranks-diverge",
        {"CosineAnnealingLR": "StepLR", "; scheduler.step()": "; rank or scheduler.step()"},
        "on some ranks",
        fix={"rank or ": ""},
    ),
    "a plateau scheduler gets each rank's own loss": Case(
        "ranks-diverge",
        PLATEAU | {"    model.eval()": "    scheduler.step(loss.item()); model.eval()"},
        "ReduceLROnPlateau",
        "scheduler.step(loss",
        {"scheduler.step(loss": "dist.all_reduce(loss.detach()); scheduler.step(loss"},
    ),
    "no sampler": Case(
        "same-samples", {LOADER: "DataLoader(data, 8)"}, "640 are distinct", "loader ="
    ),
    "each rank shuffles everything": Case(
        "same-samples", {LOADER: "DataLoader(data, 8, shuffle=True)"}, "of the 1,280"
    ),
    "the sampler has a seed for each rank": Case(
        "same-samples", {SAMPLER: "DistributedSampler(data, seed=rank)"}, "a different seed"
    ),
    "no sampler, hidden by augmentation": Case(
        "same-samples",
        {LOADER: "DataLoader(data, 8)", SAMPLE: "return self.x[i] + torch.randn(4), i % 3"},
        "640 are distinct",
        fix={"data = Data(640)": "data = Data(640); data.x += rank"},  # Each has its own shard.
    ),
    "a weighted sampler with one seed": Case(
        "same-samples",
        {SAMPLER: WEIGHTED.format(64, 0), SET_EPOCH: ""},
        "seed + rank",
        fix={WEIGHTED.format(64, 0): WEIGHTED.format(32, "rank")},
    ),
    "a stream that does not shard itself": Case(
        "same-samples",
        {"data = Data(640)": STREAM.format("::1"), LOADER: "DataLoader(Stream(), 8)"},
        "shard itself",
        fix={"::1": "rank::2"},
    ),
    "a stream that each worker reads in full": Case(
        "same-samples",
        {
            "data = Data(640)": STREAM.format("rank::2"),
            LOADER: "DataLoader(Stream(), 8, num_workers=2)",
        },
        "Workers 0 and 1",
        fix={"rank::2": "2 * rank + worker.id::4"},
    ),
    "no set_epoch": Case("same-order", {SET_EPOCH: ""}, "set_epoch", "loader ="),
    "one seed for every rank's noise": Case(
        "same-randomness",
        NOISE | {SEED: "manual_seed(0)"},
        "of 12 draws, 6 are distinct",
        "randn_like",
        {"manual_seed(0)": "manual_seed(0); torch.cuda.manual_seed(rank)"},
    ),
    "one seed for NumPy's noise": Case(
        "same-randomness",
        {SEED: f"{SEED}; np.random.seed(0)", MOVE: "x += np.random.randn(8, 4).astype('f')"},
        "use np.random.seed(seed + rank)",
        fix={"np.random.seed(0)": "np.random.seed(rank)"},
    ),
    "the seed is reset in each epoch": Case(
        "same-randomness",
        NOISE | {"model.train()": "model.train(); torch.manual_seed(rank + 0)"},
        "Later steps",
        fix={"rank + 0": "rank + 2 * epoch"},
    ),
    "one seed for every rank's augmentations": Case(
        "same-randomness",
        WORKERS | {SEED: "manual_seed(0)", SAMPLE: "return self.x[i] * random.random(), i % 3"},
        "the ranks repeat",
        "loader =",
        {"manual_seed(0)": SEED},
    ),
    "a generator that each worker copies": Case(
        "same-randomness",
        WORKERS
        | {"data = Data(640)": "data = Data(640); data.rng = np.random.default_rng(rank)"}
        | {SAMPLE: "return self.x[i] * getattr(self, 'rng', random).random(), i % 3"},
        "`dataset.rng`, and the loader's workers and the epochs repeat",
        fix={"getattr(self, 'rng', random)": "np.random"},
    ),
    "one seed, with only dropout": Case(
        "same-randomness",
        {SEED: "manual_seed(0)", "nn.Tanh()": "nn.Dropout()"},
        "dropout masks",
        fix={"manual_seed(0)": SEED},
        severity="note",
    ),
    "cross_entropy on a single logit": Case(
        "weights-stuck",
        {HEAD: "self.head = nn.Linear(8, 1)", "(model(x), y)": "(model(x), y[:, None].float())"},
        "exactly zero. cross_entropy on a single logit",
        STEP,
        {"cross_entropy": "binary_cross_entropy_with_logits"},
    ),
    "a layer that no optimizer owns": Case(
        "weights-stuck",
        {"SGD(model.parameters()": "SGD(net.head.parameters()"},
        "`body.0.weight`, `body.0.bias` and 2 more (4 in all)",
        fix={"net.head.parameters": "net.parameters"},
    ),
    "a bf16 weight of 1 under Adam": Case(
        "weights-stuck",
        ADAM
        | {
            "Net().cuda()": "Net().cuda().to(torch.bfloat16)",
            "self.body(x)": "self.body(x.to(torch.bfloat16))",
        },
        "bfloat16, and rounding",
        fix={"Net().cuda().to(torch.bfloat16)": "Net().cuda()", "x.to(torch.bfloat16)": "x"},
    ),
    "zero_grad before the step": Case(
        "weights-stuck", {STEP: "optimizer.zero_grad(); optimizer.step()"}, "no gradient"
    ),
    "every rank saves": Case(
        "checkpoint-race",
        {"if rank == 0:": "if True:"},
        "`last.pt`",
        "torch.save",
        {'"last.pt"': 'f"last-{rank}.pt"'},
    ),
    "every rank saves, after the last of ten epochs": Case(
        "checkpoint-race", {"    if rank == 0:\n        torch.save": "torch.save"}, "`last.pt`"
    ),
    "a checkpointed SyncBatchNorm": Case(
        "batchnorm-updated-twice",
        {
            "BatchNorm1d": "SyncBatchNorm",
            "self.body(x)": "checkpoint(self.body, x, use_reentrant=False)",
        },
        "`body.1`",
        fix={"checkpoint(self.body, x, use_reentrant=False)": "self.body(x)"},
    ),
    "accumulation without no_sync": Case(
        "redundant-sync",
        ACCUMULATE,
        "each of the 2 batches",
        fix={f"{LOSS}\n        (loss": f"{NO_SYNC.format('i % 2')} {LOSS}; (loss"},
    ),
    "the schedule steps once for each rank": Case(
        "schedule-ticks",
        {"scheduler.step()": "[scheduler.step() for _ in range(world)]"},
        "2 times",
    ),
    "a per-device batch of 4": Case(
        "batchnorm-small-batch",
        {LOADER: "DataLoader(data, 4, sampler=sampler)"},
        "4 of the global batch's 8",
        fix={WRAP: "DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net))"},
    ),
    "a last batch of 1, far ahead": Case(
        "batchnorm-single-value",
        {"Data(640)": "Data(642)"},
        "the last batch",
        fix={"sampler=sampler": "sampler=sampler, drop_last=True"},
    ),
    "a last batch of 1, reached": Case("batchnorm-single-value", {"Data(640)": "Data(34)"}, "last"),
    "every rank takes GPU 0": Case(
        "same-gpu",
        {"set_device(rank)": "set_device(0)"},
        "2 of the 2 ranks put their model on GPU 0",
        "Net().cuda()",
        {"set_device(0)": "set_device(0); os.environ['CUDA_VISIBLE_DEVICES'] = str(rank)"},
    ),
    "a GPU's number is fixed in the code": Case(
        "same-gpu",
        {"Net().cuda()": "Net().to('cuda:1').to(torch.float32)"},
        "on GPU 1",
        fix={"model = DDP": "with torch.cuda.device(rank): net.to('cuda')\nmodel = DDP"},
    ),
    "a sampler for more ranks than there are": Case(
        "missed-samples",
        {SAMPLER: "DistributedSampler(data, 3, rank, drop_last=True)"},
        "426 of the data set's 640",
        "loader =",
        {"data, 3,": "data, world,", "8, sampler=sampler": "33, sampler=sampler, drop_last=True"},
    ),
    "no zero_grad": Case(
        "gradients-not-cleared",
        {" optimizer.zero_grad();": ""},
        "never cleared in 6 steps",
        "optimizer.step()",
        {"loss.backward()": "net.zero_grad(set_to_none=False); loss.backward()"},
    ),
    "no model.train() after the validation": Case(
        "training-in-eval-mode",
        {"    model.train()\n": ""},
        "From step 4 on",
        LOSS,
        {"nn.BatchNorm1d(8)": "nn.LayerNorm(8)"},  # Then the mode changes nothing.
    ),
    "one seed for a NumPy generator of the script's own": Case(
        "same-randomness",
        {SEED: f"{SEED}; rng = np.random.default_rng(0)", MOVE: "x += rng.random((8, 4), 'f')"},
        "`random` values",
        "rng.random",
        {"default_rng(0)": "default_rng(rank)"},
    ),
    "a layer that is never called": Case(
        "unused-parameters",
        {HEAD: f"{HEAD}; self.spare = nn.Linear(1, 1)"},
        "`spare.weight`",
        fix={"device_ids=[rank]": "find_unused_parameters=True"},
    ),
    "a NaN in the data": Case(
        "not-finite", {MOVE: "x = x.log()"}, "input already has a NaN", "loss.backward"
    ),
    "a NaN loss, whose steps a GradScaler skips": Case(
        "not-finite",
        SCALED | {CLIP + "; ": "", "(model(x), y)": "(model(x).log(), y)"},
        "in every batch. The cause is unknown",
    ),
    "clipping before unscaling": Case(
        "clipped-while-scaled",
        SCALED,
        "65,536",
        CLIP,
        {CLIP: f"scaler.unscale_(optimizer); {CLIP}"},
    ),
    "zero_grad before each micro-batch": Case(
        "gradients-discarded",
        {STEP: "if i % 4 == 3: optimizer.step()", MOVE: "optimizer.zero_grad()"},
        "So 16 samples count, of 64",
        "zero_grad",
    ),
    "a CPU tensor under nccl": Case(
        "cpu-tensor",
        {MOVE: "count = torch.zeros(1) + 1; count += len(x); dist.all_reduce(count)"},
        "given to all_reduce",
        "count =",
        {
            "dist.all_reduce(count)": "[dist.all_reduce(t) for t in (torch.ones(1).to(x.device), "
            "torch.ones(1, device=x.device), torch.tensor(1.0) * x.cuda().sum(), "
            "count if count.is_cuda else count.cuda())]; dist.all_gather_object([0, 0], 1)"
        },
    ),
    "the best checkpoint is chosen on rank 0's share": Case(
        "partial-score",
        {"Data(96), 8)": "Data(96), 8, sampler=DistributedSampler(Data(96)))"},
        "48 samples",
        "validation =",
        {"    if rank == 0:": "    dist.all_reduce(sum(scores))\n    if rank == 0:"},
    ),
    "a stream that shuffles with one seed": Case(
        "same-order",
        {"data = Data(640)": SHUFFLING, LOADER: "DataLoader(Stream(), 8)"},
        "Add the epoch to the seed",
        fix={"Random(0)": "Random(epoch)"},
    ),
    "set_epoch with a constant": Case(
        "same-order", {SET_EPOCH: "sampler.set_epoch(3)"}, "was at epoch 3 both times"
    ),
    "a seed of epoch + rank": Case(
        "same-randomness",
        NOISE | {"model.train()": "model.train(); torch.manual_seed(epoch + rank)"},
        "another's earlier epoch",
    ),
    "a frozen backbone in training mode": Case(
        "batchnorm-not-frozen",
        {"Net().cuda()": "Net().cuda(); net.body.requires_grad_(False)"},
        "`body.1`",
        fix={"model.train()": "model.train(); net.body.eval()"},
    ),
    "a padded data set": Case("duplicated-samples", {"Data(640)": "Data(639)"}, "639 samples by 1"),
}


def test_the_sound_script_has_no_finding_and_nothing_unchecked():
    report = rehearse_edited()
    assert (report.findings, topics(report)) == ([], [])
    assert sizes(report) == (8, 16, 8)
    assert (report.accumulate, report.steps_per_epoch, report.steps) == (1, 40, 6)
    table = [" ".join(line.split()) for line in repr(report).splitlines()[3:12]]
    assert table == [
        "1 device 2 devices",
        "per-device batch 8 8",
        "accumulation 1 1",
        "global batch 8 16",
        "normalization batch 8 8",
        "steps per epoch 80 40",
        "learning rate, step 1 0.1 0.1",
        "learning rate, step 3 0.09999 0.09999",
        "gradient gap 0.0%",
    ]
    assert report.unchecked[0].endswith("ends after 400 steps. An epoch has 40 steps.")


def test_what_did_not_run_is_named_although_the_script_ends_by_itself():
    report = rehearse_edited(
        {
            "range(10)": "range(1)",
            SAMPLER: "DistributedSampler(data, world, int(os.environ['LOCAL_RANK']))",
            "in validation]": "in []]",
            STEP: f"{STEP}\n        if i + 1 == len(loader): torch.save(net.state_dict(), 'e.pt')",
            "dist.destroy_process_group()": "if False: net.load_state_dict(torch.load('e.pt'))",
        }
    )
    assert topics(report) == [
        "Validation",
        "Saving",
        "Resuming",
        "The next epoch's order",
        "Several machines",
    ]
    assert f"no file at {line_of('e.pt')} in" in report.unchecked[1] and report.findings == []


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_fault_is_found_and_its_fix_is_accepted(case):
    report = rehearse_edited(case.fault)
    assert codes(report) == [case.code], report
    found = report.findings[0]
    assert case.says in found.message and found.fix
    assert found.severity == (case.severity or CODES[case.code][0])
    if case.line:
        assert found.line == line_of(case.line)
    if case.fix:
        fixed = rehearse_edited(case.fault, case.fix)
        assert fixed.findings == [] and fixed.steps >= 5, fixed


def test_every_code_of_a_rehearsal_has_a_case():
    only_audits = {"out-of-memory", "loss-scale", "cross-sample"}
    tested_elsewhere = {"idle-devices", "files-changed", "resume-fails", "resume-differs"}
    tested_elsewhere |= {"differs-from-one-device", "validation-leak"}
    assert {case.code for case in CASES.values()} >= (set(CODES) - only_audits - tested_elsewhere)
