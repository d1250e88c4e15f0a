"""The Trainer on a tiny Llama. With "own-loss", compute_loss ignores num_items_in_batch."""

import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

g = torch.Generator().manual_seed(0)
texts = [
    torch.randint(1, 99, (int(n),), generator=g) for n in torch.randint(4, 40, (256,), generator=g)
]


def collate(samples):
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


class Mine(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
)
args = TrainingArguments(
    tempfile.mkdtemp(),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    bf16=True,
    report_to=[],
    max_grad_norm=0,
)
(Mine if sys.argv[1] == "own-loss" else Trainer)(
    model, args, data_collator=collate, train_dataset=[{"input_ids": t} for t in texts]
).train()
