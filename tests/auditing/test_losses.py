"""Steps with noise, padding and unusual losses get a verdict, and the right cause."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from helpers import audit

from .set_ups import Tagger, codes, global_token_mean, loader, net, sentences

pytestmark = pytest.mark.slow


def contrastive(features, everyone=None, start=0):
    everyone = features if everyone is None else everyone
    return F.cross_entropy(features @ everyone.T, start + torch.arange(len(features)))


def test_a_term_that_exists_only_in_training_mode_beside_functional_dropout():
    class WithTerm(nn.Sequential):
        def forward(self, inputs, labels):
            output = F.dropout(super().forward(inputs), 0.1, self.training)
            loss = F.cross_entropy(output, labels)
            return loss + contrastive(output) if self.training else loss

    [found] = audit(WithTerm(*net()), loader(64, 8), loss=lambda m, b: m(*b)).findings
    assert found.code == "cross-sample" and "contrastive" in found.problem


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


def test_a_loss_over_all_gather_is_sized_for_the_real_number_of_devices():
    def over_all_ranks(model, batch):
        return contrastive(Gather.apply(model(batch[0])))

    report = audit(net(), loader(4096, 256), loss=over_all_ranks, devices=8, gpu_memory=2**30)
    assert report.headline == "No findings." and report.gradient_gap < 1e-4
    scores = 2048 * 2048 * 4  # The log-probabilities, their gradient and the scores' gradient.
    assert report.memory["fp32"].peak_allocated == pytest.approx(3 * scores, rel=0.02)


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_a_diffusion_loss(strategy):
    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.time, self.layers = nn.Embedding(100, 6), net(nn.BatchNorm1d(8), nn.Dropout())

        def forward(self, x):
            step, noise = torch.randint(100, (len(x),)), torch.randn_like(x)
            noisy = x + noise * step[:, None] / 100
            return (self.layers(noisy + self.time(step)) - noise[:, :3]).square().mean(1)

    options = {"loss": lambda m, b: m(b[0]).mean(), "strategy": strategy, "gpu": "T4"}
    assert audit(Denoiser(), loader(64, 16), **options).headline == "No findings."


def test_a_vae_with_one_summed_term():
    def vae(model, batch, reduce):
        mean = model(batch[0])
        return F.mse_loss(mean + torch.randn_like(mean), batch[0][:, :3]) + reduce(mean**2)

    [found] = audit(net(), loader(64, 8), loss=lambda m, b: vae(m, b, torch.sum)).findings
    assert found.code == "loss-scale" and "One term" in found.problem
    assert audit(net(), loader(64, 8), loss=lambda m, b: vae(m, b, torch.mean)).findings == []


def test_mixup_is_no_fault_and_no_all_clear():
    def mixup(model, batch):
        order = torch.randperm(len(batch[0]))
        return F.cross_entropy(model(0.9 * batch[0] + 0.1 * batch[0][order]), batch[1])

    headline = audit(net(), loader(64, 8), loss=mixup, gpu="T4").headline
    assert headline == "No findings in what was checked. Not checked: random pairs of samples."


class Reader(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.embed, self.head, self.packs = nn.Embedding(20, 8), nn.Linear(8, 3), packs
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.5)

    def forward(self, tokens, lengths):
        inputs = self.embed(tokens)
        if self.packs:
            inputs = pack_padded_sequence(inputs, lengths, enforce_sorted=False)
        return self.head(self.lstm(inputs)[1][0][-1])


def pad_lists(samples):
    tokens = [torch.tensor(sample["tokens"]) for sample in samples]
    labels = torch.tensor([sample["label"] for sample in samples])
    return pad_sequence(tokens), torch.tensor([len(row) for row in tokens]), labels


def test_a_packed_lstm_and_one_that_reads_its_padding():
    torch.manual_seed(0)
    lengths = [2, *torch.randint(2, 12, (38,)).tolist(), 50]
    samples = [{"tokens": torch.randint(1, 20, (n,)).tolist(), "label": n % 3} for n in lengths]
    batches = DataLoader(samples, 4, collate_fn=pad_lists)
    options = {"loss": lambda m, b: F.cross_entropy(m(b[0], b[1]), b[2]), "gpu_memory": 2**30}
    assert audit(Reader(packs=True), batches, **options).headline == "No findings."

    report = audit(Reader(packs=False), batches, **options)
    [found] = report.findings
    assert found.code == "cross-sample" and "how much it is padded" in found.problem
    assert report.memory["fp32"].by_kind["inputs"] >= 50 * 4 * 8  # The last sample sets it.


def test_accumulation_weighs_batches_with_few_tokens_too_much():
    report = audit(Tagger(), sentences(), loss=global_token_mean, devices=4, accumulate=3)
    [found] = report.findings
    assert found.code == "loss-scale" and "accumulated" in found.problem
    assert (report.global_batch, report.steps_per_epoch) == (48, 2)
    assert codes(audit(net(), loader(64, 8), devices=1, accumulate=2)) == []


def unbalanced(positives, samples=1000):
    inputs = torch.randn(samples, 6, generator=torch.Generator().manual_seed(0))
    return DataLoader(
        TensorDataset(inputs, (torch.arange(samples) >= samples - positives).long()), 16
    )


def test_class_weights_where_the_first_samples_lack_the_rare_class():
    weight = torch.tensor([1.0, 50.0, 1.0])

    def built_in(model, batch):
        return nn.CrossEntropyLoss(weight)(model(batch[0]), batch[1])

    def by_hand(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], weight, reduction="sum")
        return losses / weight[batch[1]].sum()

    [found] = audit(net(), unbalanced(20), loss=built_in, devices=8).findings
    assert found.code == "loss-scale" and "sum of the weights over all ranks" in found.fix
    assert codes(audit(net(), unbalanced(20), loss=by_hand)) == ["loss-scale"]
    too_late = audit(net(), unbalanced(20, samples=3000), loss=built_in)
    assert not too_late.findings and "class weights" in too_late.headline


def test_targets_that_ignore_the_order_of_the_gathered_rows():
    def loss(model, batch):
        features = model(batch[0])
        return contrastive(features, Gather.apply(features))

    [found] = audit(net(), loader(64, 8), loss=loss).findings
    assert "cause is unknown" in found.problem and "differentiable" not in found.fix


def test_a_model_that_ends_by_centring_over_the_batch_does_not_blame_the_loss():
    class Centred(nn.Sequential):
        def forward(self, x):
            output = super().forward(x)
            return (output - output.mean(0)) / (output.std(0) + 1)

    [found] = audit(Centred(*net()), loader(64, 8)).findings
    assert found.code == "cross-sample" and "output of the model itself" in found.problem


def test_a_weighted_mean_by_hand_is_not_blamed_on_tokens():
    def weighted(model, batch):
        weights = batch[0].flatten(1)[:, 0].exp()
        total = weights.sum()
        torch.distributed.all_reduce(total)
        each = torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (weights * each).sum() / total * torch.distributed.get_world_size()

    [found] = audit(net(), loader(64, 8), loss=weighted, devices=4, accumulate=2).findings
    assert "over 2 batches" in found.problem and "sum of weights" in found.problem
