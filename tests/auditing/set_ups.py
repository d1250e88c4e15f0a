import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset


def loader(samples, batch, shape=(6,), **options):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(samples, *shape, generator=generator)
    labels = torch.randint(3, (samples,), generator=generator)
    return DataLoader(TensorDataset(inputs, labels), batch, **options)


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.ReLU(), nn.Linear(8, 3))


def codes(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Tagger(nn.Module):
    """Takes (time, sample) tensors, which the audit must not mistake for (sample, time)."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 3)
        layer = nn.TransformerEncoderLayer(16, 2, 32)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens), src_key_padding_mask=tokens.T == 0))


def pad(samples):
    tokens = pad_sequence(samples)
    return {"tokens": tokens, "tags": torch.where(tokens == 0, -100, tokens % 3)}


def sentences(batch=4):
    torch.manual_seed(0)
    lengths = torch.randint(1, 15, (64,))
    return DataLoader([torch.randint(1, 20, (int(n),)) for n in lengths], batch, collate_fn=pad)


def token_mean(model, batch, reduction="mean"):
    logits = model(batch["tokens"]).flatten(0, 1)
    return F.cross_entropy(logits, batch["tags"].flatten(), reduction=reduction)


def global_token_mean(model, batch):
    count = (batch["tags"] != -100).sum()
    dist.all_reduce(count)
    return token_mean(model, batch, "sum") * dist.get_world_size() / count
