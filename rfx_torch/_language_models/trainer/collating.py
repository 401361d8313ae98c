"""From the samples of a batch to the model's inputs, and from its results in rows back to one for each sample."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rfx.data import collate_rows

from ..entries import LOSS_MASKS, PER_SAMPLE
from ..inputs import NO_LABEL, transformers_inputs
from .samples import Rules
from .settings import OP, in_own_name

#: The key of ``[rows, width]``, True where a row holds a sample. No model gets it.
USED = "rfx_used"
#: The key of the model's inputs in a batch for evaluation.
ROWS = "rfx_rows"


@dataclass(frozen=True)
class Collator:
    rules: Rules
    needs_labels: bool
    marks_tails: bool

    def for_training(self, samples: Any) -> dict[str, Any]:
        inputs, used, _ = self._in_rows(samples)
        return {**inputs, USED: used} if self.marks_tails else inputs

    def for_evaluation(self, samples: Any) -> dict[str, Any]:
        """A padded batch, which is what the Trainer's loop hands to metrics, with the rows for the model inside."""
        inputs, used, labels = self._in_rows(samples)
        lengths = np.array([len(sample["input_ids"]) for sample in samples], np.int64)
        valid = torch.from_numpy(np.arange(lengths.max(initial=1)) < lengths[:, None])
        batch: dict[str, Any] = {
            "input_ids": padded(inputs["input_ids"], used, valid),
            "attention_mask": valid,
            USED: used,
            ROWS: inputs,
        }
        if labels is not None:
            batch["labels"] = padded(inputs["labels"], used, valid)
            batch["labels"][:, 0] = padded(labels, used, valid)[:, 0]  # the dataset's, which a causal loss never reads
        return batch

    def _in_rows(self, samples: Any) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor | None]:
        """The model's inputs, where the samples lie in them, and the labels before those at the starts were removed."""
        # A rank that is left without samples still has to take its step. It does so on one that counts for nothing.
        kept = [self._read(sample) for sample in samples or samples.like]
        fills: dict[int, int] = {}
        for sample in kept:
            fills[sample["row_idx"]] = fills.get(sample["row_idx"], 0) + len(sample["input_ids"])
        beside = kept[0].keys() & {*PER_SAMPLE, "position_ids"}
        traits = self.rules.traits
        with in_own_name(f"in the batch of the samples {[sample['dataset_idx'] for sample in kept]!s:.80}, "):
            batch = collate_rows(kept, length=max(2, *fills.values()), meta_keys=beside)
            inputs = transformers_inputs(batch, position_ids_start=traits.first_position, causal=False)
        used = torch.from_numpy(batch["segment_ids"].raw_tensor > 0) & bool(samples)
        labels = inputs.get("labels")
        if labels is not None:
            starts = inputs["position_ids"] == traits.first_position
            inputs["labels"] = labels.masked_fill(~used | (starts & traits.causal), NO_LABEL)
        return inputs, used, labels

    def _read(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: sample[key] for key in (*self.rules.keys_of(sample), "row_idx", "dataset_idx")}
        if self.needs_labels and not kept.keys() & {"labels", *LOSS_MASKS}:
            if not self.rules.traits.causal:
                raise ValueError(
                    f"{OP}: sample {sample['dataset_idx']} has no 'labels', and the model does not predict the next "
                    "token. Give one label for each token, and -100 where there is nothing to learn."
                )
            kept["labels"] = kept["input_ids"]
        return kept


def padded(rows: torch.Tensor, used: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    """``[rows, width, ...] -> [samples, longest, ...]``, with the Trainer's -100 as padding."""
    result = rows.new_full((*valid.shape, *rows.shape[2:]), NO_LABEL)
    result[valid.to(rows.device)] = rows[used.to(rows.device)]
    return result


def predictions_in(outputs: Any, ignore_keys: list[str], used: torch.Tensor, valid: torch.Tensor) -> Any:
    """The model's outputs for each sample, without the losses. Several are a tuple."""

    def by_sample(name: Any, output: Any) -> Any:
        if isinstance(output, tuple | list):
            return tuple(by_sample(name, part) for part in output)
        if not isinstance(output, torch.Tensor) or output.shape[:2] != used.shape:
            raise ValueError(
                f"{OP}: the model's output {name!r} is not one for each token, so it cannot be divided among the "
                "samples. Name it in ignore_keys, or for train() in ignore_keys_for_eval."
            )
        return padded(output, used, valid)

    named = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
    parts = [by_sample(name, x) for name, x in named if name not in ignore_keys and getattr(x, "ndim", None) != 0]
    return parts[0] if len(parts) == 1 else tuple(parts)


def each_alone(preprocess: Callable[[Any, Any], Any], logits: Any, labels: Any, lengths: list[int]) -> Any:
    """`preprocess` of each sample without its padding, as one batch. Nothing else tells which results are padding."""
    if not lengths:
        return _mapped(_joined, preprocess(logits, labels))
    results = []
    for index, length in enumerate(lengths):
        own = (slice(index, index + 1), slice(length))
        results.append(preprocess(*_mapped(operator.itemgetter(own), (logits, labels))))
    return _mapped(_joined, *results)


def _mapped(function: Callable[..., torch.Tensor], *nests: Any) -> Any:
    """`function` of the tensors that lie at the same place in all nests."""
    first = nests[0]
    if isinstance(first, Mapping):
        return {key: _mapped(function, *[nest[key] for nest in nests]) for key in first}
    if isinstance(first, tuple | list):
        return getattr(first, "_make", type(first))(_mapped(function, *parts) for parts in zip(*nests, strict=True))
    return None if first is None else function(*nests)


def _joined(*parts: torch.Tensor) -> torch.Tensor:
    if parts[0].ndim < 2:
        return torch.cat([part.reshape(-1) for part in parts])
    dtype = parts[0].dtype if parts[0].dtype.is_signed else torch.int64  # it has to hold -100
    width, ends = max(part.shape[1] for part in parts), (0, 0) * (parts[0].ndim - 2)
    pad = torch.nn.functional.pad
    return torch.cat([pad(part.to(dtype), (*ends, 0, width - part.shape[1]), value=NO_LABEL) for part in parts])
