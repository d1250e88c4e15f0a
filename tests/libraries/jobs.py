"""What the tests of docs/libraries.md share: a data set whose samples name themselves."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

SAMPLES = 32


def loader(samples=SAMPLES, **options):
    return DataLoader(torch.arange(samples), batch_size=2, **options)


class Scale(nn.Module):
    """Its loss has the gradient `mean(samples)`, so a gradient shows how losses were divided."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, samples):
        return (self.weight * samples).mean()


def gap(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def gradient_of(model):
    return parameters_to_vector(p.grad for p in model.parameters()).clone()


def joined(per_rank):
    return sorted(sample for mine in per_rank for sample in mine)
