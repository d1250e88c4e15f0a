"""An audit runs the user's loader, `collate_fn` and loss, and changes none of their files."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from helpers import audit

pytestmark = pytest.mark.slow
FILES = "best.pt", "collate.log", "cache.txt"


class Caching(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        Path("cache.txt").write_text(str(index))
        return torch.full((4,), float(index)).sin(), index % 2


def logging_collate(samples):
    with open("collate.log", "w") as log:
        print(len(samples), file=log)
    return default_collate(samples)


def saving_loss(model, batch):
    torch.save({}, "best.pt")
    os.system("rm best.pt")
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


@pytest.fixture
def loader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        Path(name).write_text("mine")
    yield DataLoader(Caching(), 8, collate_fn=logging_collate)
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == dict.fromkeys(FILES, "mine")
    Path("after.txt").write_text("The notebook writes normally again.")
    assert (tmp_path / "after.txt").exists()


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_files_stay_as_they_were_and_skipped_commands_are_listed(loader, strategy):
    report = audit(nn.Linear(4, 2), loader, loss=saving_loss, strategy=strategy, gpu="T4")
    assert report.findings == [] and report.gradient_gap < 1e-5
    assert sum("`rm best.pt` was skipped" in note for note in report.notes) == 1


def test_files_stay_as_they_were_after_an_error(loader):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        audit(nn.Linear(4, 2), loader, loss=lambda *given: saving_loss(*given) + 1 / 0)
