"""Fine-tune a causal language model on packed rows with the Trainer of transformers, and check it against padding:

    python examples/finetune.py --out tuned
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --out tuned

Needs transformers, which downloads the model, and accelerate. The text is Python's own manual: the prompt is a topic
and the first words of a paragraph, and the model learns only the rest of that paragraph.
"""

from __future__ import annotations

import argparse
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import rfx_torch
from rfx.data import Batcher, RowPacker, Source, collate, collate_rows

Samples = list[dict[str, Any]]
Collate = Callable[[Samples], dict[str, Any]]


def tokenized(tokenizer: Any, length: int) -> Samples:
    """Each paragraph that fits a row, with the label -100 on its prompt."""
    paragraphs = {tuple(part.split()): topic for topic, text in topics.items() for part in text.split("\n\n")}
    samples = []
    for words, topic in paragraphs.items():
        if len(words) > 4:
            prompt = tokenizer.encode(f"Continue this text on {topic}: {' '.join(words[:4])}")
            answer = tokenizer.encode(f" {' '.join(words[4:])}", add_special_tokens=False, verbose=False)
            answer.append(tokenizer.eos_token_id)
            samples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return [sample for sample in samples if len(sample["input_ids"]) <= min(length, tokenizer.model_max_length)]


def packed_batches(dataset: Samples, options: argparse.Namespace) -> RowPacker:
    source = Source(dataset, shuffle=True, lengths=[len(sample["input_ids"]) for sample in dataset])
    return RowPacker(source, length=options.length, rows=options.rows)


def packed(samples: Samples, options: argparse.Namespace) -> dict[str, Any]:
    return rfx_torch.transformers_inputs(collate_rows(samples, length=options.length, rows=options.rows))


def padded(samples: Samples) -> dict[str, Any]:
    batch = collate(
        [{**sample, "attention_mask": [1] * len(sample["labels"])} for sample in samples], pad_value={"labels": -100}
    )
    return {key: torch.from_numpy(batch[key].raw_tensor) for key in ("input_ids", "attention_mask", "labels")}


def flattened(samples: Samples) -> dict[str, Any]:
    return {**DataCollatorWithFlattening()(samples), "use_cache": False}


def make_trainer(
    model: Any, dataset: Samples, collate_fn: Collate, options: argparse.Namespace, **settings: Any
) -> Trainer:
    """A Trainer that is ready to run. `settings` are its TrainingArguments."""
    on_cpu = not torch.cuda.is_available()
    arguments = TrainingArguments(
        output_dir=options.out,
        gradient_accumulation_steps=options.accumulate,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        **settings,
    )
    loader = rfx_torch.data_loader(packed_batches(dataset, options), collate_fn=collate_fn)
    trainer = Trainer(model=model, args=arguments)
    trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(loader)  # which deals the batches to the ranks
    return trainer


class KeepGradient(TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self.gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])


def first_step(
    model: Any, dataset: Samples, collate_fn: Collate, options: argparse.Namespace
) -> tuple[float, torch.Tensor]:
    """The loss and the gradient of the Trainer's first update, over all ranks. The weights stay as they are."""
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.0, "max_grad_norm": 0.0, "disable_tqdm": True}
    trainer = make_trainer(model, dataset, collate_fn, options, logging_steps=1, **settings)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(kept := KeepGradient())
    trainer.train()
    return trainer.state.log_history[0]["loss"], kept.gradient


def race(model: Any, dataset: Samples, options: argparse.Namespace) -> None:
    """Forward and backward on random batches of an epoch. No batch has more positions than the packed rows."""
    budget = options.rows * options.length
    by_length = sorted(dataset, key=lambda sample: len(sample["input_ids"]))
    runs: dict[str, tuple[Any, Collate]] = {
        "padded, shuffled": (Batcher(Source(dataset, shuffle=True), batch_size=budget), padded),
        "padded, sorted": (Batcher(by_length, batch_size=budget), padded),
        "flattened": (Batcher(Source(dataset, shuffle=True), packed_batch_size=budget), flattened),
        "packed rows": (packed_batches(dataset, options), partial(packed, options=options)),
    }
    epochs = {name: list(batches) for name, (batches, _) in runs.items()}
    seconds, positions = Counter(), Counter()
    for turn in range(options.race + 1):  # they take turns, so that a busy machine slows all alike
        for name, (_, collate_fn) in runs.items():
            samples, began = random.Random(turn).choice(epochs[name]), time.perf_counter()
            inputs = {key: x.to(model.device) if torch.is_tensor(x) else x for key, x in collate_fn(samples).items()}
            model(**inputs).loss.backward()
            next(model.parameters()).grad.flatten()[0].item()  # waits for a GPU
            if turn:  # the first warms up
                seconds[name] += time.perf_counter() - began
                positions[name] += inputs["input_ids"].numel()
            model.zero_grad()

    print(f"{'batches':17} {'steps':>6} {'fill':>6} {'tokens/s':>9}")
    speeds = {}
    for name, (_, collate_fn) in runs.items():
        fill = count_tokens(dataset) / sum(collate_fn(samples)["input_ids"].numel() for samples in epochs[name])
        speeds[name] = fill * positions[name] / seconds[name]  # the epoch's fill, since a few batches vary too much
        ratio = speeds[name] / speeds["padded, shuffled"]
        print(f"{name:17} {len(epochs[name]):6} {fill:6.1%} {speeds[name]:9.0f} {ratio:5.2f}x")


def count_tokens(samples: Samples) -> int:
    return sum(len(sample["input_ids"]) for sample in samples)


def load(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # another layout would drop other values, and the two runs could not be compared
    return model, AutoTokenizer.from_pretrained(name)


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, help="the folder for the tuned model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--length", type=int, default=256, help="positions in a row; longer paragraphs are left out")
    parser.add_argument("--rows", type=int, default=2, help="rows in a batch")
    parser.add_argument("--accumulate", type=int, default=2, help="batches of each rank in an update")
    parser.add_argument("--steps", type=int, default=10, help="updates to train for")
    parser.add_argument("--race", type=int, default=10, help="batches of each kind to time, or 0")
    options = parser.parse_args(argv)
    if min(options.length, options.rows, options.accumulate, options.steps, options.race + 1) < 1:
        parser.error("--length, --rows, --accumulate and --steps must be at least 1, and --race at least 0")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    model, tokenizer = load(options.model)
    rfx_torch.assert_packing_safe(model, row_length=options.length)
    dataset, in_rows = tokenized(tokenizer, options.length), partial(packed, options=options)
    if not dataset:
        raise SystemExit(f"No paragraph fits a row of {options.length} tokens. Pass a greater --length.")

    loss, gradient = first_step(model, dataset, in_rows, options)
    padded_loss, padded_gradient = first_step(model, dataset, padded, options)
    norm, difference = (float(x.square().sum().sqrt()) for x in (gradient, gradient - padded_gradient))
    del gradient, padded_gradient

    trainer = make_trainer(
        model, dataset, in_rows, options, max_steps=options.steps, logging_steps=1, disable_tqdm=True
    )
    if trainer.is_world_process_zero():
        print(f"{len(dataset)} paragraphs with {count_tokens(dataset)} tokens, on {trainer.args.world_size} rank(s)")
        print(f"first update: loss {loss:.6f} packed, {padded_loss:.6f} padded")
        print(f"first update: gradient of norm {norm:.6f}, which differs from the padded one by {difference:.1e}")
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.out)
        if options.race:
            race(model, dataset, options)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
