"""Each statement of docs/libraries.md about Lightning, on two CPU ranks."""

import pytest
import torch
from torch import nn

from helpers import launch
from tests.libraries.jobs import SAMPLES, Scale, joined, loader

pytestmark = pytest.mark.slow
PRELOADED = ["lightning"]
# Rank 0 scores the even samples, and rank 1 the odd ones.
PREDICTED, TRUE = torch.tensor([1, 0, 1, 0, 1, 1]), torch.tensor([1, 1, 1, 1, 1, 1])


def observe(folder):
    import lightning as L
    from torchmetrics.classification import BinaryF1Score
    from torchmetrics.functional.classification import binary_f1_score

    class Job(L.LightningModule):
        def __init__(self, **schedule):
            super().__init__()
            self.scale, self.norm = Scale(), nn.BatchNorm1d(1, affine=False)
            self.f1, self.schedule = BinaryF1Score(), schedule
            self.read, self.gradients, self.validated, self.noise = [], [], [], []

        def training_step(self, batch, _):
            self.read += batch.tolist()
            self.noise.append(torch.rand(()).item())
            return self.scale(batch)

        def on_before_optimizer_step(self, _):
            self.gradients.append(self.scale.weight.grad.item())

        def validation_step(self, batch, _):
            self.validated += batch.tolist()
            self.f1.update(PREDICTED[batch], TRUE[batch])
            self.log("metric", self.f1)
            score = binary_f1_score(PREDICTED[batch], TRUE[batch])
            self.log("own", score), self.log("synced", score, sync_dist=True)

        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            self.sgd = torch.optim.SGD(self.parameters(), lr=1, momentum=0.9)
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.sgd, 100)
            return [self.sgd], [{"scheduler": self.scheduler, **self.schedule}]

    def trainer(**options):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        where = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "default_root_dir": folder}
        return L.Trainer(**{"enable_checkpointing": False} | quiet | where | options)

    def fit(job, checkpoint=None, **options):
        torch.manual_seed(0)
        trainer(accumulate_grad_batches=2, **options).fit(job, loader(), ckpt_path=checkpoint)
        names = "read", "gradients", "planned", "noise"
        state = {"ticks": job.scheduler.last_epoch, "weight": job.scale.weight.item()}
        return {name: getattr(job, name) for name in names} | state

    seen = {"default": fit(job := Job(), max_epochs=1), "norm": type(job.norm).__name__}
    saver = L.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=2
    )
    options = {"callbacks": [saver], "enable_checkpointing": True}
    seen["each step"] = fit(Job(interval="step"), max_epochs=1, **options)
    seen["resumed"] = fit(Job(interval="step"), folder / "step=2.ckpt", max_epochs=1)
    seen["saved"] = set(torch.load(folder / "step=2.ckpt", weights_only=False))
    three = torch.utils.data.DataLoader(torch.arange(6), batch_size=3)
    [seen["scores"]] = trainer().validate(Job(), three, verbose=False)
    trainer().validate(job := Job(), loader(5), verbose=False)
    seen["validated"] = job.validated
    synced = trainer(sync_batchnorm=True).strategy._layer_sync.apply(Job())
    return seen | {"synced norm": type(synced.norm).__name__}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("lightning")
    return launch(observe, tmp_path_factory.mktemp("lightning"), world_size=2)


def test_it_adds_the_sampler_and_batch_size_is_for_each_device(ranks):
    assert joined(seen["default"]["read"] for seen in ranks) == list(range(SAMPLES))
    assert len(ranks[0]["default"]["gradients"]) == SAMPLES / (2 * 2 * 2)
    assert (ranks[0]["norm"], ranks[0]["synced norm"]) == ("BatchNorm1d", "SyncBatchNorm")


def test_each_loss_is_divided_by_the_accumulation(ranks):
    first_step = joined(seen["default"]["read"][:4] for seen in ranks)
    assert ranks[0]["default"]["gradients"][0] == sum(first_step) / 8


def test_the_scheduler_steps_once_an_epoch_unless_told_otherwise(ranks):
    assert ranks[0]["default"]["ticks"] == 1
    assert ranks[0]["each step"]["ticks"] == ranks[0]["each step"]["planned"] == 4


def test_only_a_metric_object_gives_the_f1_of_all_samples(ranks):
    # Rank 0 finds 3 of 3 positives, and rank 1 finds 1 of 3. Together they find 4 of 6.
    assert [seen["scores"]["own"] for seen in ranks] == [1, 0.5]
    assert ranks[0]["scores"]["synced"] == 0.75
    assert ranks[0]["scores"]["metric"] == pytest.approx(0.8)
    assert joined(seen["validated"] for seen in ranks) == [0, 0, 1, 2, 3, 4]


def test_resuming_restores_neither_the_place_in_the_epoch_nor_the_random_state(ranks):
    whole, resumed = ranks[0]["each step"], ranks[0]["resumed"]
    assert {"state_dict", "optimizer_states", "lr_schedulers", "global_step"} <= ranks[0]["saved"]
    assert resumed["ticks"] >= 4
    assert resumed["read"][:8] == whole["read"][:8]
    assert resumed["noise"][0] != whole["noise"][4]
