"""Each statement of docs/libraries.md and elective 16 about the Trainer and TRL, on CPU ranks."""

import copy
import os
import re
from importlib.metadata import version

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from helpers import launch
from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from tests.lessons.recipes import recipe, text_of
from tests.libraries.jobs import SAMPLES, gap, gradient_of, joined
from tests.material import ROOT

pytestmark = pytest.mark.slow
PRELOADED = [
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "trl.trainer.sft_trainer",
]
# Document n starts with token n + 1, and 0 is padding.
DOCUMENTS = [[n + 1, *range(40, 41 + n * 7 % 19)] for n in range(SAMPLES)]
ROUNDING = 1e-5  # The losses are in float32, whose rounding is 1e-7.


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes, **options))


def collate(samples):
    ids = pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def train(folder, make=None, checkpoint=None, **options):
    """Return what this rank read, the first step's gradient, and the trainer."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    read, gradients, noise = [], [], []

    class Note(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(gradient_of(model))
            noise.append(torch.rand(()).item())

    def note_rows(_, inputs):
        read.extend((inputs[0][:, 0] - 1).tolist())

    (model := llama()).get_input_embeddings().register_forward_pre_hook(note_rows)
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": True, "max_grad_norm": 0, "disable_tqdm": True, "num_train_epochs": 1}
    data = [{"input_ids": document} for document in DOCUMENTS]
    if make is None:
        make = lambda model, settings, data: Trainer(  # noqa: E731
            model, TrainingArguments(**settings), collate, data
        )
    trainer = make(model, {"output_dir": str(folder)} | settings | options, data)
    trainer.add_callback(Note())
    trainer.train(resume_from_checkpoint=checkpoint)
    seen = {"read": read.copy(), "gradient": gradients[0], "noise": noise}
    seen["weights"] = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    seen |= {"steps": trainer.state.global_step, "ticks": trainer.lr_scheduler.last_epoch}
    return seen | {"log": trainer.state.log_history}, trainer


def observe(folder):
    from transformers import Trainer, TrainingArguments

    class DropsTheCount(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    def making(kind, **options):
        return lambda model, settings, data: kind(
            model, TrainingArguments(**settings), collate, data, **options
        )

    exec(recipe("libraries", "def compute_loss"), names := {"Trainer": Trainer})
    options = {"save_steps": 2, "include_num_input_tokens_seen": "non_padding"}
    seen = {}
    seen["default"], trainer = train(folder, **options, logging_steps=1)
    seen["resumed"] = train(folder / "again", checkpoint=str(folder / "checkpoint-2"))[0]
    for name, kind in ("drops", DropsTheCount), ("passes on", names["MyTrainer"]):
        seen[name] = train(folder / name, making(kind), max_steps=1)[0]
    trainer.compute_metrics = lambda scored: {"samples": len(scored.predictions)}
    seen["scored"] = trainer.evaluate(trainer.train_dataset[:5])["eval_samples"]
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("transformers")
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch(observe, folder, world_size=2)


def gap_to_one_device(ranks, run):
    step = joined(seen[run]["read"][:4] for seen in ranks)
    (model := llama())(**collate([{"input_ids": DOCUMENTS[n]} for n in step])).loss.backward()
    return gap(ranks[0][run]["gradient"], gradient_of(model))


def test_the_page_names_the_major_versions_that_are_tested(folder):
    named = dict(re.findall(r"(\w+) (\d+)\.\d+\.\d+", text_of(ROOT / "docs/libraries.md")))
    for library in "transformers", "TRL", "accelerate", "Lightning":
        assert named[library] == version(library).partition(".")[0]


def test_it_shares_out_the_data_and_steps_the_scheduler_once_a_step(ranks):
    assert joined(seen["default"]["read"] for seen in ranks) == list(range(SAMPLES))
    assert ranks[0]["default"]["steps"] == ranks[0]["default"]["ticks"] == SAMPLES / (2 * 2 * 2)


def test_it_counts_the_real_tokens_of_all_ranks(ranks):
    first_step = joined(seen["default"]["read"][:4] for seen in ranks)
    logged = ranks[0]["default"]["log"][0]["num_input_tokens_seen"]
    assert logged == sum(len(DOCUMENTS[n]) for n in first_step)


def test_the_loss_is_one_devices_unless_compute_loss_drops_the_count(ranks):
    assert gap_to_one_device(ranks, "default") < ROUNDING
    assert gap_to_one_device(ranks, "passes on") < ROUNDING
    assert gap_to_one_device(ranks, "drops") > 0.01


def test_compute_metrics_gets_each_sample_once(ranks):
    assert ranks[0]["scored"] == 5


def test_resuming_on_the_same_ranks_goes_on_exactly(ranks):
    for seen in ranks:
        assert seen["resumed"]["read"] == seen["default"]["read"][8:]
        assert seen["resumed"]["noise"] == seen["default"]["noise"][2:]
        assert torch.equal(seen["resumed"]["weights"], seen["default"]["weights"])


def resume_alone(folder):
    options = {"checkpoint": str(folder / "checkpoint-2")}
    return [train(folder / "1", **options, gradient_accumulation_steps=n)[0] for n in (2, 4)]


def test_resuming_on_half_the_ranks_needs_twice_the_accumulation(ranks, folder):
    [(same_settings, doubled)] = launch(resume_alone, folder, world_size=1)
    before = joined(seen["default"]["read"][:8] for seen in ranks)
    assert len(set(before) & set(same_settings["read"])) == 8 and same_settings["steps"] == 8
    assert sorted(before + doubled["read"]) == list(range(SAMPLES)) and doubled["steps"] == 4
    assert gap(doubled["weights"], ranks[0]["default"]["weights"]) < ROUNDING


def test_flattened_documents_are_kept_apart_only_with_no_cache(folder):
    from transformers import DataCollatorWithFlattening

    model, documents = llama(initializer_range=0.3), DOCUMENTS[1:4]
    row = DataCollatorWithFlattening()([{"input_ids": document} for document in documents])
    assert row["position_ids"][0].tolist() == [i for each in documents for i in range(len(each))]
    alone = torch.cat([model(torch.tensor([each])).logits for each in documents], dim=1)
    assert gap(model(**row, use_cache=False).logits, alone) < ROUNDING
    assert gap(model(**row, use_cache=True).logits, alone) > 0.1
    ones = torch.ones_like(row["input_ids"])
    assert gap(model(**row, attention_mask=ones, use_cache=False).logits, alone) > 0.1


def test_a_bf16_checkpoint_is_loaded_in_bf16(folder):
    copy.deepcopy(model := llama()).bfloat16().save_pretrained(folder / "bf16")
    assert model.from_pretrained(folder / "bf16").dtype == torch.bfloat16
    assert model.from_pretrained(folder / "bf16", dtype=torch.float32).dtype == torch.float32


def observe_trl(folder):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, "63"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="62")

    def make(model, settings, data):
        config = SFTConfig(**settings, bf16=False, gradient_checkpointing=False, max_length=64)
        return SFTTrainer(model, config, None, Dataset.from_list(data), processing_class=tokenizer)

    return {
        name: train(folder / name, make, packing=name == "packed", logging_steps=1)[0]
        for name in ("padded", "packed")
    }


def test_trl_has_one_devices_loss_and_packing_enlarges_its_steps(folder):
    pytest.importorskip("trl")
    ranks = launch(observe_trl, folder, world_size=2)
    assert gap_to_one_device(ranks, "padded") < ROUNDING
    padded, packed = (ranks[0][run]["log"][0]["num_tokens"] for run in ("padded", "packed"))
    first_step = joined(seen["padded"]["read"][:4] for seen in ranks)
    assert padded == sum(len(DOCUMENTS[n]) for n in first_step) and packed > 3 * padded


def wrapper_with_two_gpus(folder):
    from transformers import Trainer, TrainingArguments

    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE":  # As under plain `python`.
        os.environ.pop(name, None)
    with cpu_as_cuda(devices=2):
        trainer = Trainer(model := llama(), TrainingArguments(str(folder)))
        return type(trainer._wrap_model(model)).__name__, trainer.args.train_batch_size


def test_with_plain_python_it_uses_dataparallel(folder):
    assert launch(wrapper_with_two_gpus, folder, world_size=1) == [("DataParallel", 2 * 8)]


def classifier_gradients(folder):
    """Return one device's gradient, and the Trainer's without and with the page's line."""
    from transformers import (
        BertConfig,
        BertForSequenceClassification,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Note(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(gradient_of(model))

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    no_noise = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    bert = BertForSequenceClassification(BertConfig(num_hidden_layers=1, **sizes, **no_noise))
    ids, labels = torch.randint(1, 64, (12, 5)), torch.randint(2, (12,))
    (alone := copy.deepcopy(bert))(ids, labels=labels).loss.backward()
    found = [gradient_of(alone)]
    data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    settings |= {"use_cpu": True, "max_grad_norm": 0, "max_steps": 1, "disable_tqdm": True}
    for line in "", recipe("libraries", "model_accepts_loss_kwargs"):
        arguments = TrainingArguments(str(folder / "bert"), **settings)
        trainer = Trainer(copy.deepcopy(bert), arguments, train_dataset=data, callbacks=[Note()])
        exec(line, {"trainer": trainer})
        trainer.train()
    return found


def test_a_model_that_ignores_the_count_gets_too_large_a_gradient(folder):
    one_device, default, fixed = launch(classifier_gradients, folder, world_size=2)[0]
    assert gap(default, one_device * 3 * 2) < ROUNDING
    assert gap(fixed, one_device) < ROUNDING
