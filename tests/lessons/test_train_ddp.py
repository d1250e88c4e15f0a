"""labs/train_ddp.py trains as one device does, and a resumed run is the run that went on."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import Dataset, Subset

from helpers import launch
from labs import train_ddp

pytestmark = pytest.mark.slow
EXACT = {"rtol": 0, "atol": 1e-12}  # The rounding of float64, over a few steps.
SAMPLES = 45  # So that the last step of an epoch is not full, and some ranks have nothing in it.


class Augmented(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        image, label = self.data[index]
        return image + torch.randn_like(image), label


class Stopped(Exception):
    pass


def train(path, ranks, *arguments, stop_after=None, dropout=0.1):
    """Run the script in float64, on few samples. Return the checkpoint that it leaves."""

    def rank():
        stock, steps = train_ddp.train_step, []

        def step(*given):
            if len(steps) == stop_after:
                raise Stopped
            steps.append(stock(*given))

        def language_model(stock=train_ddp.LanguageModel):
            (model := stock()).layer.self_attn.dropout = dropout
            for layer in model.modules():
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = dropout
            return model

        torch.set_default_dtype(torch.float64)
        (images, held_out), (texts, _) = train_ddp.make_data(), train_ddp.make_texts()
        with patch.multiple(
            train_ddp,
            train_step=step,
            LanguageModel=language_model,
            make_data=lambda: (Augmented(images), Subset(held_out, range(7))),
            make_texts=lambda: (Subset(texts, range(SAMPLES)), Subset(texts, range(7))),
        ):
            options = ["--cpu", f"--checkpoint={path}", "--epochs=2", "--per-device-batch=2"]
            with pytest.raises(Stopped) if stop_after else torch.enable_grad():
                train_ddp.train(train_ddp.parse_options([*options, *arguments]))

    launch(rank, world_size=ranks)
    return torch.load(path)


def test_a_language_model_trains_and_scores_as_on_one_device(tmp_path, capsys):
    got = train(tmp_path / "run.pt", 2, "--task=text", "--accumulate=3", "--lr=0.1", dropout=0)

    start = train(tmp_path / "start.pt", 1, "--task=text", "--lr=0", "--epochs=1")["model"]
    (model := train_ddp.LanguageModel().double().eval()).load_state_dict(start)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    inputs, targets = train_ddp.make_texts()[0].tensors
    for epoch in range(2):
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(12):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[batch]).mT, targets[batch]).backward()
            optimizer.step()
    assert_close(got["model"], model.state_dict(), **EXACT)
    right, total = (model(inputs[:7]).argmax(-1) == targets[:7]).sum(), (targets[:7] >= 0).sum()
    assert f"epoch 2: {right} of {total} right" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["text", "images"])
def test_it_resumes_within_an_epoch_on_any_number_of_ranks(task, tmp_path):
    """With dropout, random augmentations, momentum and a warm-up."""
    same = f"--task={task}", "--warm-up=1.5", "--save-every=2"
    unbroken = train(tmp_path / "unbroken.pt", 2, *same, "--accumulate=3")["model"]
    stopped = train(tmp_path / "stopped.pt", 2, *same, "--accumulate=3", stop_after=3)
    assert (stopped["epochs"], stopped["samples"]) == (0, 24)
    for ranks, more in (2, "--workers=1"), (3, "--workers=0"):
        path = shutil.copy(tmp_path / "stopped.pt", tmp_path / f"on{ranks}.pt")
        resumed = train(path, ranks, *same, f"--accumulate={6 // ranks}", more)["model"]
        # Running statistics are rank 0's, and on other ranks it reads other micro-batches.
        names = [name for name in unbroken if ranks == 2 or not name.startswith(("1.r", "1.n"))]
        assert_close([resumed[n] for n in names], [unbroken[n] for n in names], **EXACT)


def test_it_names_a_changed_global_batch_and_refuses_a_changed_order(tmp_path, capsys):
    train(path := tmp_path / "run.pt", 2, "--save-every=1", stop_after=1)
    with pytest.raises(Exception, match="shuffled with --seed 0"):
        train(path, 1, "--seed=1")
    train(path, 1, "--epochs=1")
    assert "the global batch was 4" in capsys.readouterr().out


def test_a_checkpoint_of_the_released_script_resumes_whole(tmp_path, capsys):
    """The script of commit cdddbfa saved it, after one epoch with --amp fp16 on two ranks."""
    path = shutil.copy(Path(__file__).with_name("train_ddp_cdddbfa.pt"), tmp_path / "run.pt")
    before = torch.load(path)

    def state_at_the_first_step():
        def look(model, _, optimizer, scaler, options):
            raise Stopped(
                model.module.state_dict(), optimizer.state_dict()["state"], scaler.state_dict()
            )

        options = train_ddp.parse_options(["--cpu", "--amp=fp16", f"--checkpoint={path}"])
        with patch.object(train_ddp, "train_step", look), pytest.raises(Stopped) as stopped:
            train_ddp.train(options)
        return stopped.value.args

    expected = before["model"], before["optimizer"]["state"], before["scaler"]
    assert_close(launch(state_at_the_first_step), [expected] * 2, rtol=0, atol=0)
    assert "1 epochs done" in capsys.readouterr().out
