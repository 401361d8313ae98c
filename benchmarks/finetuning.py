"""PackedTrainer beside the Trainer and TRL.

Run as `python -m benchmarks.finetuning`; needs the extra `bench-finetuning`.
All start from the same weights and samples, and have the same number of tokens in an average step. They take turns on
batches from their own epochs: loading, forward, backward and AdamW, in float32, by the CPU time of the process.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

import rfx_torch

OURS, GROUPED = "PackedTrainer", "Trainer, grouped by length"
#: Each has the longest sample's length as `max_length`, since shorter rows have less attention to compute.
TRL = {
    "TRL, bfd": {"packing_strategy": "bfd"},
    "TRL, bfd, padding-free": {"packing_strategy": "bfd", "padding_free": True},
    "TRL, wrapped": {"packing_strategy": "wrapped"},
}
#: The vocabulary, which decides the head's share of the weights, and the prompts' mean share of the tokens.
CASES = [(4096, 0.0), (4096, 0.5), (12288, 0.5)]
Sequence = tuple[tuple[int, ...], tuple[int, ...]]  # the tokens, and the labels from the second one on


class Packed(rfx_torch.PackedTrainer, transformers.Trainer):
    pass


def llama(vocabulary: int, width: int = 256, layers: int = 4) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": max(width // 64, 1)}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_hidden_layers=layers, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def samples_of(count: int, longest: int, vocabulary: int, prompts: float) -> datasets.Dataset:
    """Log-normal lengths, whose median is a fifth of the longest."""
    random, samples = np.random.default_rng(0), []
    for length in random.lognormal(np.log(longest / 5), 0.7, count).clip(4, longest).astype(int):
        ids, prompt = (
            random.integers(3, vocabulary, length).tolist(),
            max(int(length * prompts * random.uniform(0.4, 1.6)), 1),
        )
        samples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return datasets.Dataset.from_list(samples)


def trainers(model: Any, dataset: datasets.Dataset, tokens: int, folder: str) -> dict[str, Any]:
    lengths = [len(ids) for ids in dataset["input_ids"]]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    common = {"output_dir": folder, "use_cpu": True, "bf16": False, "dataloader_pin_memory": False}

    args = transformers.TrainingArguments(per_device_train_batch_size=1, **common)
    made = {OURS: Packed(copy.deepcopy(model), args, train_dataset=dataset, row_length=tokens)}
    args = transformers.TrainingArguments(
        per_device_train_batch_size=round(tokens / np.mean(lengths)),
        train_sampling_strategy="group_by_length",
        **common,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    made[GROUPED] = transformers.Trainer(copy.deepcopy(model), args, collator, dataset)
    for name, options in TRL.items():
        rows = {"max_length": max(lengths), "per_device_train_batch_size": tokens // max(lengths)}
        args = trl.SFTConfig(packing=True, gradient_checkpointing=False, **rows, **options, **common)
        made[name] = trl.SFTTrainer(copy.deepcopy(model), args, train_dataset=dataset, processing_class=tokenizer)
    return made


def sequences_in(batch: dict[str, Any]) -> Iterator[Sequence]:
    """As the model is told of them. The token 0 is padding."""
    for row, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"])):
        count = int((ids != 0).sum())
        starts = (batch["position_ids"][row, :count] == 0).nonzero()[:, 0].tolist() if "position_ids" in batch else [0]
        for start, end in zip(starts, [*starts[1:], count]):
            yield tuple(ids[start:end].tolist()), tuple(labels[start + 1 : end].tolist())


def is_right(trainer: Any, epoch: list[Any], model: Any, dataset: datasets.Dataset) -> bool:
    """Whether the epoch has each sample once and whole, and a batch has the gradient of its samples alone."""
    found = Counter(sequence for batch in epoch for sequence in sequences_in(batch))
    if found != Counter((tuple(each["input_ids"]), tuple(each["labels"][1:])) for each in dataset):
        return False
    batch, weight = epoch[len(epoch) // 2], next(model.parameters())
    expected = torch.zeros_like(weight)
    for ids, labels in sequences_in(batch):
        logits = model(torch.tensor([ids])).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum")
        expected += torch.autograd.grad(loss / _labels_in(batch), weight)[0]
    trainer.current_gradient_accumulation_steps = 1
    trainer.training_step(trainer.model, dict(batch), _labels_in(batch))
    return bool((next(trainer.model.parameters()).grad - expected).norm() < 1e-3 * expected.norm())


def _labels_in(batch: dict[str, Any]) -> torch.Tensor:
    return (batch["labels"][:, 1:] != -100).sum()


def _step(trainer: Any, batch: dict[str, Any]) -> float:
    start = time.process_time()
    trainer.training_step(trainer.model, dict(batch), _labels_in(batch))
    trainer.create_optimizer().step()
    trainer.model.zero_grad()
    return time.process_time() - start


def race(model: Any, dataset: datasets.Dataset, tokens: int, rounds: int) -> dict[str, tuple[float, float]]:
    """For each that is right: the share of its epoch's positions that are tokens, and its tokens a second."""
    total, running = sum(map(len, dataset["input_ids"])), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, trainer in trainers(model, dataset, tokens, folder).items():
            start = time.process_time()
            epoch = list(trainer.get_train_dataloader())
            loading = time.process_time() - start
            epoch.sort(key=lambda batch: batch["input_ids"].numel())
            if is_right(trainer, epoch, model, dataset):
                trainer.create_optimizer().step()  # which allocates its state
                trainer.model.zero_grad()
                running[name] = trainer, epoch, loading
    seconds, positions = Counter(), Counter()
    for turn in range(rounds):
        for name, (trainer, epoch, _) in running.items():
            batch = epoch[(2 * turn + 1) * len(epoch) // (2 * rounds)]  # from the small ones to the large
            seconds[name] += _step(trainer, batch)
            positions[name] += batch["input_ids"].numel()
    results = {}
    for name, (_, epoch, loading) in running.items():
        size = sum(batch["input_ids"].numel() for batch in epoch)
        results[name] = total / size, total / (loading + size * seconds[name] / positions[name])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="tokens in a step")
    parser.add_argument("--longest", type=int, default=256, help="tokens in the longest sample")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()

    print(
        "| Head's share | Prompts' share | | Fill | Tokens a second | PackedTrainer against it |\n" + "|---" * 6 + "|"
    )
    for vocabulary, prompts in CASES:
        model, dataset = llama(vocabulary), samples_of(3000, options.longest, vocabulary, prompts)
        results = race(model, dataset, options.tokens, options.rounds)
        case = f"{model.get_output_embeddings().weight.numel() / model.num_parameters():.0%} | {prompts:.0%}"
        for name in (OURS, GROUPED, *TRL):
            figures = "| not right |"
            if name in results:
                fill, speed = results[name]
                figures = f"{fill:.1%} | {speed:,.0f} | {results[OURS][1] / speed:.2f}x"
            print(f"| {case} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
