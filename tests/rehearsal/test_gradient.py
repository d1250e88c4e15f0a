"""The gradient against one device's: no gap for sound steps of many kinds, and one for faults."""

import pytest
import torch
from torch import nn

from helpers import rehearse, views
from tests.rehearsal.script import LOSS, MOVE, STEP, codes, divided_by, rehearse_edited, topics

pytestmark = pytest.mark.slow

WRAP = "model = DDP(net, device_ids=[rank])"
NO_SAVE = {'torch.save(model.state_dict(), "last.pt")': "pass"}
BY_HAND = {WRAP: "model = net; [dist.broadcast(p.data, 0) for p in net.parameters()]"}
AVERAGE = "[dist.all_reduce(p.grad.div_(world)) for p in net.parameters()]"
FSDP1 = {WRAP: "from torch.distributed.fsdp import FullyShardedDataParallel as F\nmodel = F(net)"}
FSDP2 = {WRAP: "from torch.distributed.fsdp import fully_shard as f; f(net.head); model = f(net)"}
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), {}); "
ACCUMULATE = {STEP: f"if i % 2: {STEP}"}
NO_LOADER = {
    "for i, (x, y) in enumerate(loader):": "for i in range(1000):",
    MOVE: "x, y = data[torch.randint(640, (12,))]",
}
NO_BATCHNORM = {"nn.BatchNorm1d(8), ": ""}
IGNORE = {MOVE: "y[y == 2] = -100"}
GATHER = "import torch.distributed.nn.functional as D; z = model(x); every = {}; "
CONTRAST = "loss = nn.functional.cross_entropy(z @ every.T, torch.arange(len(z)) + rank * len(z))"


def loss(text):
    return {LOSS: text}


SOUND = {
    "dropout and noise": {
        "nn.Tanh()": "nn.Dropout(0.5)",
        MOVE: "x = x + torch.randn_like(x) * torch.rand(len(x), 1)",
    },
    "a collate_fn with noise, in workers": {
        "sampler=sampler": "sampler=sampler, num_workers=2, collate_fn=lambda rows: "
        "[part * torch.randint(2, part.shape) for part in default_collate(rows)]"
    },
    "noise after a frozen encoder, as in latent diffusion": {
        "net = Net()": "encoder = nn.Linear(4, 4); encoder.weight.data = torch.eye(4)\n"
        "encoder.bias.data.zero_(); net = Net()",
        MOVE: "with torch.no_grad(): x = torch.distributions.Normal(encoder(x), 1).sample()",
    },
    "augmentation": {"self.x[i], i": "self.x[i] * np.random.rand(), i"},
    "SyncBatchNorm": {"BatchNorm1d": "SyncBatchNorm"},
    "accumulation, scaled and clipped": {
        "net = Net()": "scaler = torch.amp.GradScaler()\nnet = Net()",
        "loss.backward()": "loss /= 2; scaler.scale(loss).backward()",
        STEP: f"if i % 2: scaler.unscale_(optimizer); {CLIP.format(0.01)}"
        "scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
    },
    "micro-batches that are divided in the gradient": {
        STEP: f"if i % 2: [p.grad.div_(2) for p in net.parameters()]; {STEP}"
    },
    "more micro-batches than are replayed whole": {STEP: f"if i % 12 == 11: {STEP}"}
    | divided_by(12),
    "averaged by hand, with a collective in forward": BY_HAND
    | {
        STEP: f"{AVERAGE}; {STEP}",
        "return self.head": "dist.all_reduce(torch.ones(1).cuda()); return self.head",
    },
    "FSDP1, clipped": FSDP1
    | NO_SAVE
    | {"optimizer.step()": "model.clip_grad_norm_(0.01); optimizer.step()"},
    "FSDP1 with its original parameters": {WRAP: FSDP1[WRAP][:-1] + ", use_orig_params=True)"}
    | NO_SAVE,
    "FSDP2, clipped": FSDP2
    | NO_SAVE
    | {"optimizer.step()": CLIP.format(0.01) + "optimizer.step()"},
    "FSDP2 only on several devices": {WRAP: f"model = net\nif world > 1: {FSDP2[WRAP]}"} | NO_SAVE,
    "a sum over the fixed batch size": loss(LOSS.replace("y)", "y, reduction='sum') / 8")),
    "a sum times the world size": loss(LOSS.replace("y)", "y, reduction='sum') * world")),
    "a teacher that nobody seeds": {
        "net = Net()": "teacher = nn.Linear(4, 3); [dist.broadcast(p.data.copy_(torch.tensor("
        "np.random.rand(*p.shape))).cuda(), 0) for p in teacher.parameters()]; net = Net()",
        LOSS: "with torch.no_grad(): target = teacher(x)\n        "
        "loss = (model(x) - target).square().mean()",
    },
    "features gathered with their gradients": loss(
        GATHER.format("torch.cat(D.all_gather(z))") + CONTRAST
    ),
    "no loader": NO_LOADER,
    "a loader of whole batches": {
        "DataLoader(data, 8, sampler=sampler)": "DataLoader("
        "TensorDataset(data.x, torch.arange(640) % 3), "
        "None, sampler=BatchSampler(sampler, 8, False))"
    },
}


@pytest.mark.parametrize("edits", SOUND.values(), ids=SOUND)
def test_a_sound_step_has_no_gap(edits):
    report = rehearse_edited(edits, steps=2)
    assert set(codes(report)) <= {"redundant-sync"}, f"{report}\n{report.traceback}"
    assert report.gradient_gap is not None and report.gradient_gap < 1e-4, report


# Name -> (edits, what the finding says, the gap if it is known beforehand)
FAULTS = {
    "summed by hand": (
        BY_HAND | {STEP: AVERAGE.replace(".div_(world)", "") + f"; {STEP}"},
        "is 2 times the gradient",
        1,
    ),
    "divided twice, which clipping hides": (
        divided_by("world") | {"optimizer.step()": CLIP.format(0.001) + "optimizer.step()"},
        "is 1/2 of the gradient",
        0.5,
    ),
    "added micro-batches": (ACCUMULATE, "added, and not averaged", 1),
    "each rank has its own count": (IGNORE, "An item in one batch counts up to", None),
    "class weights": (
        loss(LOSS.replace("y)", "y, torch.tensor([1.0, 2, 9]))")),
        "An item in one batch",
        None,
    ),
    "a masked mean written by hand": (
        loss("mask = y > 0; loss = (model(x)[:, 0] * mask).sum() / mask.sum()"),
        "An item in one batch",
        None,
    ),
    "its own count, with no loader": (
        NO_LOADER | {MOVE: NO_LOADER[MOVE] + "; y[: 2 + 4 * rank] = -100"},
        "6 to 10 tokens",
        None,
    ),
    "a teacher that differs between the ranks": (
        {"net = Net()": "teacher = nn.Linear(4, 4).requires_grad_(False); net = Net()"}
        | {MOVE: "x = teacher(x)"},
        "start with different values of `weight`, `bias`",
        None,
    ),
    "a statistic of the batch": (
        loss("loss = model(x).softmax(1).mean(0).square().sum()"),
        "depends on the others in its batch",
        None,
    ),
    "features gathered without gradients": (
        loss(GATHER.format("torch.cat(D.all_gather(z)).detach()") + CONTRAST)
        | {".detach()": ".detach() if world > 1 else z"},
        "the gradient",
        None,
    ),
    "one layer is averaged twice": (
        {STEP: f"net.head.weight.grad /= world; {STEP}"},
        "of layer `head`, and of no other layer",
        None,
    ),
    "each shard is clipped by its own norm": (
        FSDP1 | NO_SAVE | {"optimizer.step()": CLIP.format(100) + "optimizer.step()"},
        "Clipping measures",
        0,
    ),
    "clipped after each micro-batch": (
        divided_by(2) | {STEP: f"{CLIP.format(0.01)}\n        if i % 2: {STEP}"},
        "clipped after each micro-batch",
        None,
    ),
}


@pytest.mark.parametrize(("edits", "says", "gap"), FAULTS.values(), ids=FAULTS)
def test_a_fault_has_a_gap(edits, says, gap):
    report = rehearse_edited(*({old: new} for old, new in edits.items()), steps=2)
    [found] = [found for found in report.findings if found.severity != "note"]
    assert found.code == "differs-from-one-device" and says in found.problem, report
    assert report.gradient_gap > 0.01 if gap is None else abs(report.gradient_gap - gap) < 1e-4


def test_a_summed_loss_is_a_note_and_does_not_hide_a_fault():
    summed = loss(LOSS.replace("y)", "y, reduction='sum')"))
    [found] = rehearse_edited(summed, steps=2).findings
    assert found.severity == "note" and "1/2 of" in found.problem and "is a sum" in found.problem
    [found] = rehearse_edited(summed, divided_by("world"), steps=2).findings
    assert found.severity == "warning"


MIXUP = {MOVE: "share = np.random.beta(1, 1); x = share * x + (1 - share) * x.flip(0)"}


def test_mixup_is_no_fault_and_does_not_hide_one():
    report = rehearse_edited(MIXUP, steps=2)
    assert report.findings == [] and report.gradient_gap is None
    assert "The gradient of unequal batches" in topics(report)
    [found] = rehearse_edited(MIXUP, divided_by("world"), steps=2).findings
    assert found.severity == "warning" and "1/2 of" in found.problem


def test_a_script_that_needs_its_batch_size_is_compared_on_equal_batches():
    fixed = {MOVE: "x = x.view(8, 4)"}
    report = rehearse_edited(fixed, steps=2)
    assert report.findings == [] and "invalid for input of size 64" in report.unchecked[0]
    assert report.one_device.steps_per_epoch == 80
    assert codes(rehearse_edited(fixed, divided_by("world"), steps=2)) == [
        "differs-from-one-device"
    ]


def test_a_script_that_refuses_one_device_is_not_cleared():
    report = rehearse_edited({"data = Data(640)": "assert world > 1; data = Data(640)"}, steps=2)
    assert report.findings == [] and (report.gradient_gap, report.one_device) == (None, None)
    assert "Not checked: the gradient" in repr(report) and "AssertionError" in report.unchecked[0]


def test_noise_that_cannot_be_repeated_is_not_blamed():
    own = {"net = Net()": "rng = np.random.default_rng(); net = Net()"}
    report = rehearse_edited(own, loss(LOSS.replace("(x)", "(x) * rng.random()")), steps=2)
    assert report.findings == [] and report.gradient_gap is None, report


def test_an_operator_whose_noise_we_do_not_answer_is_not_blamed():
    report = rehearse_edited({"nn.Tanh()": "nn.RReLU(0, 1)"}, steps=2)
    assert report.findings == [] and "The gradient of unequal batches" in topics(report)


def test_rounding_in_16_bits_is_no_fault():
    policy = "mp_policy=MixedPrecisionPolicy(torch.bfloat16)"
    edits = {WRAP: f"from torch.distributed.fsdp import *; model = fully_shard(net, {policy})"}
    report = rehearse_edited(edits, NO_SAVE, NO_BATCHNORM, steps=2)
    assert report.findings == [] and 0 < report.gradient_gap < report.rounding == 0.05


class LossInside(nn.Linear):
    def forward(self, x, y):
        return nn.functional.cross_entropy(super().forward(x + torch.randn_like(x)), y)


def train_with_dataparallel(ignored):
    model = nn.DataParallel(LossInside(4, 3), [0, 1]).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    rows = [(torch.randn(4), -100 if i % 8 < ignored else i % 3) for i in range(64)]
    for x, y in torch.utils.data.DataLoader(rows, 8):
        model(x.cuda(), y.cuda()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_dataparallel_and_the_figure():
    assert rehearse(train_with_dataparallel, 0).gradient_gap < 1e-5
    report = rehearse(train_with_dataparallel, 3)
    assert codes(report) == ["differs-from-one-device"]
    assert (report.one_device.per_device_batch, report.per_device_batch) == (8, 4)
    assert "The gradient of 2 of 2 layers differs" in views.rehearsal(report).alt


def test_micro_batches_of_a_fixed_size_that_are_added():
    split = f"for x, y in zip(x.split(2), y.split(2)): {LOSS}; loss.backward()"
    report = rehearse_edited({f"{LOSS}\n        loss.backward()": split}, NO_BATCHNORM, steps=2)
    assert codes(report) == ["differs-from-one-device", "redundant-sync"]
    assert report.gradient_gap == pytest.approx(3)


def test_a_second_network_is_named_as_not_compared():
    second = (
        "other = DDP(nn.Linear(4, 1)); later = torch.optim.SGD(other.parameters()); optimizer ="
    )
    step = f"{STEP}; later.zero_grad(); other(x).square().mean().backward(); later.step()"
    report = rehearse_edited({"optimizer =": second, STEP: step}, steps=3)
    assert report.findings == [] and "The gradient of the other optimizers" in topics(report)
    assert not any("accumulation" in remark for remark in report.remarks)


def test_shards_that_are_also_replicated():
    mesh = (
        "dist.init_device_mesh('cuda', (max(1, world // 2), min(2, world)), mesh_dim_names=names)"
    )
    edits = {WRAP: FSDP2[WRAP].replace("model = f(net)", f"model = f(net, mesh={mesh})")}
    hybrid = edits, {"f(net.head); ": "names = 'copies', 'shards'; "}, NO_SAVE
    [found] = rehearse_edited(*hybrid, devices=4, steps=2).findings  # Each rank has its own seed.
    assert "start with different values" in found.problem
    report = rehearse_edited(*hybrid, {"seed(rank)": "seed(0)"}, devices=4, steps=2)
    assert report.findings == [] and report.gradient_gap < 1e-4, report


def test_sparse_gradients():
    edits = {
        "nn.Linear(4, 8)": "nn.EmbeddingBag(9, 8, sparse=True)",
        "body(x)": "body(x.long() % 9)",
    }
    report = rehearse_edited(edits, NO_BATCHNORM, steps=2)
    assert report.findings == [] and report.gradient_gap < 1e-4, report.traceback
