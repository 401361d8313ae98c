"""Fine-tune a causal language model on packed rows, with the Trainer of transformers:

    python examples/finetune.py --out tuned
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --out tuned

Needs transformers, which downloads the model, and accelerate. The text is Python's own manual: the prompt is a topic
and the first words of a paragraph, and the model learns only the rest of that paragraph.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import rfx_torch


class PackedTrainer(rfx_torch.PackedTrainer, Trainer):
    pass


def tokenized(tokenizer: Any) -> list[dict[str, list[int]]]:
    paragraphs = {tuple(part.split()): topic for topic, text in topics.items() for part in text.split("\n\n")}
    samples = []
    for words, topic in paragraphs.items():
        if len(words) > 4:
            prompt = tokenizer.encode(f"Continue this text on {topic}: {' '.join(words[:4])}")
            answer = tokenizer.encode(f" {' '.join(words[4:])}", add_special_tokens=False, verbose=False)
            answer.append(tokenizer.eos_token_id)
            samples.append({"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)})
    return samples


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, help="the folder for the tuned model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--length", type=int, default=512, help="tokens in a row; longer paragraphs are truncated")
    parser.add_argument("--steps", type=int, default=10, help="updates to train for")
    options = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples, on_cpu = tokenized(tokenizer), not torch.cuda.is_available()
    args = TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=1,  # rows, not samples
        per_device_eval_batch_size=1,
        save_strategy="no",
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
        ddp_find_unused_parameters=False,
    )

    trainer = PackedTrainer(
        model,
        args,
        train_dataset=[sample for index, sample in enumerate(samples) if index % 50],
        eval_dataset=samples[::50],
        processing_class=tokenizer,
        row_length=options.length,
        overlong="truncate",
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"loss for each held-out token: {before:.5f} before, {after:.5f} after")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
