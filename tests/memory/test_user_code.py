"""Steps as people write them: CUDA calls, logging, branches on data, RNNs and collectives."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from helpers import memory

MiB = 2**20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def classifier():
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 16))


def batch(device="cpu", rows=1024):
    return torch.randn(rows, 256, device=device), torch.zeros(rows, dtype=torch.long, device=device)


def logged(model, batch):
    logits = model(batch[0])
    loss = F.cross_entropy(logits, batch[1])
    print(f"{loss:.3f}", loss.item(), (logits.argmax(1) == batch[1]).sum().item())
    assert math.isfinite(loss.item()) and not loss.isnan() and torch.isfinite(loss)
    assert logits.detach().cpu().numpy().shape == (len(logits), 16)
    return loss


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: F.cross_entropy(m.cuda()(b[0].cuda()), b[1].cuda(non_blocking=True)),
        lambda m, b: F.cross_entropy(m.to("cuda")(b[0].to("cuda:0")), b[1].to(device=0)),
        lambda m, b: F.cross_entropy(m.to(DEVICE)(b[0].to(DEVICE)), b[1].to(DEVICE, torch.long)),
        lambda m, b: F.cross_entropy(m(b[0].type(b[0].type())), b[1].to(b[0].device)),
        logged,
    ],
)
def test_moves_and_logging_change_nothing(loss, device):
    plain, written = (memory.predict(classifier(), batch(device), loss=f) for f in (None, loss))
    assert written.by_kind == plain.by_kind


def test_cpu_in_a_log_line_leaves_the_device_variable_on_the_gpu():
    def loss(model, batch):
        noise = torch.zeros(4096, 256, device=DEVICE) + torch.ones(4096, 256).to(DEVICE)
        value = model(noise).sum()
        logged = value.detach().to(DEVICE).to("cpu")
        back = value.detach().to(device="cpu").to(DEVICE)
        made = torch.zeros(1, device=torch.device("cpu"))
        by_keyword = value.detach().to(device="cpu")
        assert back.is_cuda and not (logged.is_cuda or made.is_cuda or by_keyword.is_cuda)
        return value

    assert memory.predict(classifier(), batch(), loss=loss).by_kind["activations"] >= 4 * MiB


def test_a_product_of_halves_that_is_summed_in_fp32():
    def loss(model, batch):
        left, right = (
            torch.ones(1024, n, device="cuda", dtype=torch.bfloat16) for n in (1024, 512)
        )
        total = torch.mm(left, right, out_dtype=torch.float32)
        again = torch.addmm(total, left, right, out_dtype=torch.float32)
        assert torch.addmm(total, left, right, out_dtype=torch.float32, out=total) is total
        assert (again.shape, again.dtype) == (total.shape, total.dtype)
        assert (total.shape, total.dtype) == ((1024, 512), torch.float32)
        return model(batch[0]).sum()

    # The factors take 2 and 1 MiB. The two results, and the two hidden layers, take 2 MiB each.
    assert memory.predict(classifier(), batch(), loss=loss).by_kind["activations"] == 11 * MiB


def test_the_step_hears_that_it_is_on_a_gpu():
    class InFp32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

    def block(x):
        heard.append((x.device.type, torch.is_autocast_enabled("cuda"), torch.cuda.is_available()))
        return x.sin() * torch.ones(16, device="cuda")

    def loss(model, batch):
        logits = model(batch[0])
        assert (logits.dtype, InFp32.apply(logits).dtype) == (torch.bfloat16, torch.float32)
        return checkpoint(block, logits, use_reentrant=False).sum()

    heard = []
    memory.predict(classifier(), batch(), loss=loss, amp=torch.bfloat16)
    assert heard == [("cuda", True, True)] * 4  # Two steps, and each runs the block again.
    assert torch.ones(1, device="meta").device.type == "meta"


@pytest.mark.parametrize(
    "select",
    [
        lambda x, keep: x[keep],
        lambda x, keep: x[keep.nonzero()[:, 0]],
        lambda x, keep: x[: int(keep.sum())],
        lambda x, keep: x[torch.where(keep)[0].tolist()],
        lambda x, keep: x.masked_select(keep[:, None]),
        lambda x, keep: x.repeat_interleave(keep.long(), 0),
        lambda x, keep: x[: len(torch.arange(1024, device=x.device)[keep].unique())],
        lambda x, keep: x[:300] if keep.any() and not keep.all() else x,
    ],
)
def test_the_batchs_values_decide_shapes_even_with_weights_on_meta(select):
    def loss(model, batch):
        chosen = select(model(batch[0]), batch[1])
        sizes.append(chosen.numel())
        return chosen.sum()

    sizes, keep = [], torch.randperm(1024) < 300
    result = memory.predict(classifier().to("meta"), (batch()[0], keep), loss=loss)
    assert sizes == [300 * 16] * 2 and result.notes == ()


def test_a_small_models_own_values_are_exact_and_a_large_ones_are_an_estimate():
    def loss(model, x):
        y = model(x)
        y[0] = 1
        sizes.append(len(y[y > 0]))
        return y.sum()

    sizes, model, x = [], classifier(), batch()[0]
    loss(model, x)
    assert memory.predict(model, x, loss=loss).notes == () and sizes[0] == sizes[1]
    [note] = memory.predict(model.to("meta"), x, loss=loss).notes
    assert note.startswith("Estimate") and "(`sizes.append(len(y[y > 0]))`)" in note


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: m(b[0])[b[1] == 0].sum(),
        lambda m, b: m(b[0])[: int(b[1].sum())].exp().sum(),
        lambda m, b: m(b[0]).sum() if b[0].sum() > 0 else 0,
        lambda m, b: m(b[0]).sum() * len(b[0].unique()),
    ],
)
def test_a_refusal_names_the_line_and_the_way_forward(loss):
    line = loss.__code__.co_firstlineno
    with pytest.raises(memory.PredictionError, match=f"user_code.py, line {line} .*real values"):
        memory.predict(classifier(), batch("meta"), loss=loss)


@pytest.mark.parametrize(
    "make",
    [
        lambda y: torch.rand(16, device=y.device, generator=torch.Generator(y.device)),
        lambda y: torch.tensor([y.sum().detach()] * 16, device=y.device),
        lambda y: torch.arange(torch.tensor(16, device="cuda"), device=0),
        lambda y: y.new_tensor(range(32))[[*range(16)]],
        lambda y: torch.ones(16).to(torch.device(0)),
    ],
)
def test_other_ways_to_make_a_tensor_on_the_gpu(make):
    def loss(model, x):
        made = make(y := model(x))
        assert made.is_cuda and made.shape == (16,)
        return (y * made).sum()

    memory.predict(classifier(), batch()[0], loss=loss)


def test_what_cuda_refuses_is_refused():
    def loss(model, batch):
        scores = model(batch[0]).sigmoid()
        return F.binary_cross_entropy(scores, torch.ones_like(scores))

    memory.predict(classifier(), batch(), loss=loss)
    with pytest.raises(memory.PredictionError, match="unsafe to autocast.*with_logits"):
        memory.predict(classifier(), batch(), loss=loss, amp=torch.float16)
    with pytest.raises(RuntimeError, match="same dtype"):
        memory.predict(classifier().bfloat16(), batch())
    with pytest.raises(RuntimeError, match="should be the same"):
        memory.predict(nn.Conv1d(1024, 1, 1).half(), batch(), loss=lambda m, b: m(b[0]).sum())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("move", [lambda teacher: teacher, lambda teacher: teacher.cuda()])
def test_a_frozen_teacher_counts_once_and_keeps_its_weights(move, device):
    def loss(model, batch):
        with torch.no_grad():
            targets = move(teacher)(batch[0])
        return F.mse_loss(model(batch[0]), targets)

    teacher = nn.Linear(256, 16, bias=False, device=device)
    weight = teacher.weight
    inputs = memory.predict(classifier(), batch(), loss=loss).timeline
    held = inputs["inputs"][-1] + inputs["activations"][-1]
    assert held == MiB + 1024 * 8 + weight.nbytes and teacher.weight is weight


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn = layer(64, 128, 2, batch_first=True, bidirectional=True, dropout=0.1)

    def forward(self, x, lengths=None):
        self.rnn.flatten_parameters()
        if lengths is None:
            return self.rnn(x)[0]
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


@pytest.mark.parametrize("amp", [None, torch.float16])
@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_rnn_layers_are_a_stated_estimate(layer, gates, amp):
    x, lengths = torch.empty(32, 100, 64), torch.tensor([100] + [20] * 31)
    padded, packed = (
        memory.predict(Tagger(layer), b, loss=lambda m, b: m(*b).sum(), amp=amp)
        for b in ((x,), (x, lengths))
    )
    every_gate = 32 * 100 * 2 * 2 * 128 * gates * (2 if amp else 4)
    assert every_gate < max(padded.timeline["activations"]) < 6 * every_gate
    assert packed.peak_allocated < padded.peak_allocated
    assert max(packed.timeline["gradients"]) == max(packed.timeline["parameters"])
    assert "Estimate: cuDNN" in repr(padded)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_rnn_cells(cell):
    def loss(model, x):
        state = None
        for token in x:
            state = model(token, state)
        return state[0].sum()

    short, long = (memory.predict(cell(8, 64), torch.empty(n, 32, 8), loss=loss) for n in (5, 10))
    assert max(long.timeline["activations"]) > 1.5 * max(short.timeline["activations"])
    assert max(long.timeline["gradients"]) == max(long.timeline["parameters"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_queries_need_the_scores_only_where_no_fused_kernel_takes_them(dtype):
    def loss(model, x):
        q = model(x)
        return F.scaled_dot_product_attention(q, q[:, :2], q[:, :2], enable_gqa=True).sum()

    model, x = nn.Linear(32, 32, dtype=dtype), torch.empty(1, 8, 4096, 32, dtype=dtype)
    scores = 8 * 4096 * 4096 * 4
    for gpu in ("T4", "H100"):
        has_kernel = gpu == "H100" if dtype == torch.bfloat16 else torch.__version__ >= "2.14"
        peak = memory.predict(model, x, loss=loss, gpu=gpu).peak_allocated
        assert (peak < scores) == has_kernel


def test_a_loss_over_all_gather_is_sized_for_every_rank():
    def loss(model, x):
        mine = model(x)
        count = torch.tensor([len(mine)], device=x.device)
        counts = [torch.zeros_like(count) for _ in range(dist.get_world_size())]
        dist.all_gather(counts, count)
        parts = [mine.new_empty(int(n), 16) for n in counts]
        dist.all_gather(parts, mine.detach())
        parts[dist.get_rank()] = mine
        everyone = torch.cat(parts)
        dist.all_reduce(count)
        return (everyone @ everyone.T).log_softmax(1).trace()

    result = memory.predict(classifier(), batch(rows=256)[0], loss=loss, strategy="ddp", devices=8)
    assert result.peak_allocated == pytest.approx(3 * 2048 * 2048 * 4, rel=0.1)
    assert not dist.is_initialized()


def gather_into_one(x):
    dist.all_gather_into_tensor(everyone := x.new_empty(4 * len(x), 16), x.detach())
    return everyone * x.sum()


def gather_objects(x):
    dist.barrier()
    dist.all_gather_object(counts := [None] * 4, len(x))
    return x.new_ones(sum(counts), 16) * x.sum()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "gather",
    [
        gather_into_one,
        gather_objects,
        lambda x: torch.cat(torch.distributed.nn.all_gather(x)),
        lambda x: funcol.all_gather_tensor(x.detach(), 0, dist.group.WORLD) * x.sum(),
    ],
)
def test_other_collectives(gather):
    def loss(model, x):
        everyone = gather(model(x))
        assert everyone.shape == (4 * 1024, 16)
        return everyone.sum()

    memory.predict(classifier(), batch()[0], loss=loss, strategy="ddp", devices=4)


def test_autocast_on_the_laptops_device_stands_for_the_gpus():
    def loss(model, batch):
        with torch.autocast(DEVICE.type, torch.float16):
            return F.cross_entropy(model(batch[0]), batch[1])

    expected = memory.predict(classifier(), batch(), amp=torch.float16)
    assert memory.predict(classifier(), batch(), loss=loss) == expected


def test_syncbatchnorm_holds_what_batchnorm_holds_and_takes_one_sample():
    model = nn.Sequential(nn.Linear(256, 16), nn.BatchNorm1d(16))
    options = {"strategy": "ddp", "devices": 4}
    plain = memory.predict(model, batch(), **options)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert memory.predict(synced, batch(), **options).by_kind == plain.by_kind
    assert memory.predict(synced, batch(rows=1), **options).peak_allocated > 0


def test_a_checkpointed_block_selects_the_same_rows_when_it_runs_again():
    def block(x):
        return x[F.dropout(x, 0.5)[:, 0] > 0].exp()

    def loss(model, x):
        return checkpoint(block, model(x), use_reentrant=False).sum()

    assert memory.predict(classifier().to("meta"), batch()[0], loss=loss).notes
