"""A Trainer subclass returns a plain mean, which the Trainer takes for a share of the step."""

import sys

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

BUG = sys.argv[1] == "bug"
set_seed(0)
tokens = torch.randint(0, 40, (256, 8))
data = [{"input_ids": row, "labels": row} for row in tokens]
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
)


class Smoothed(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        out = model(input_ids=inputs["input_ids"])
        loss = F.cross_entropy(
            out.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten(), label_smoothing=0.1
        )
        return (loss, out) if return_outputs else loss


args = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    num_train_epochs=2,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    max_grad_norm=0,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Smoothed(model=model, args=args, train_dataset=data)
if not BUG:
    trainer.model_accepts_loss_kwargs = False
trainer.train()
