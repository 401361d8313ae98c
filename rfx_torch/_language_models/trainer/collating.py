"""From the samples of a batch to the model's inputs, and from its results in rows back to one for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rfx._frameworks import METADATA_KEYS, is_sequence
from rfx.data import collate_rows

from ..entries import LOSS_MASKS, NOT_FOR_MODELS, PER_SAMPLE, PER_TOKEN
from ..inputs import NO_LABEL, transformers_inputs
from .probing import Traits
from .settings import OP

#: The key of ``[rows, width]``, True where a row holds a sample. No model gets it.
USED = "rfx_used"
#: The key of the model's inputs in a batch for evaluation.
ROWS = "rfx_rows"
_READ = (*PER_TOKEN, *PER_SAMPLE)
_STAMPS = METADATA_KEYS | {"row_idx"}


@dataclass(frozen=True)
class Collator:
    traits: Traits
    ignore: frozenset[str]
    removes_unused: bool
    needs_labels: bool
    marks_tails: bool

    def for_training(self, samples: Any) -> dict[str, Any]:
        inputs, used, _ = self._in_rows(samples)
        return {**inputs, USED: used} if self.marks_tails else inputs

    def for_evaluation(self, samples: Any) -> dict[str, Any]:
        """A padded batch, which is what the Trainer's loop hands to metrics, with the rows for the model inside."""
        inputs, used, labels = self._in_rows(samples)
        lengths = torch.tensor([len(sample["input_ids"]) for sample in samples], dtype=torch.int64)
        valid = torch.arange(max([1, *lengths.tolist()])) < lengths[:, None]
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
        batch = collate_rows(kept, length=max(2, *fills.values()), meta_keys=beside)
        inputs = transformers_inputs(batch, position_ids_start=self.traits.first_position, causal=False)
        used = torch.from_numpy(batch["segment_ids"].raw_tensor > 0) & bool(samples)
        labels = inputs.get("labels")
        if labels is not None:
            starts = inputs["position_ids"] == self.traits.first_position
            inputs["labels"] = labels.masked_fill(~used | (starts & self.traits.causal), NO_LABEL)
        return inputs, used, labels

    def _read(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        for key in sample.keys() - {*_READ, *_STAMPS, *NOT_FOR_MODELS} - self.ignore:
            self._check_unused(key, sample[key])
        kept = {
            key: sample[key] for key in (*_READ, "row_idx", "dataset_idx") if key in sample and key not in self.ignore
        }
        if self.needs_labels and not kept.keys() & {"labels", *LOSS_MASKS}:
            if not self.traits.causal:
                raise ValueError(
                    f"{OP}: sample {sample['dataset_idx']} has no 'labels', and the model does not predict the next "
                    "token. Give one label for each token, and -100 where there is nothing to learn."
                )
            kept["labels"] = kept["input_ids"]
        return kept

    def _check_unused(self, key: str, value: Any) -> None:
        if key in self.traits.parameters:
            reason = "the model's forward takes it"
        elif is_sequence(value) and len(value):
            reason = "such an array could be a mask or weights"
        elif not self.removes_unused and not isinstance(value, str | None):
            reason = "remove_unused_columns=False asks for that"
        else:
            return
        raise ValueError(
            f"{OP}: it cannot give the samples' {key!r} to the model in packed rows, although {reason}. If it is not "
            f"needed, pass ignore=[{key!r}]. To keep tokens out of the loss, give 'labels' or a 'completion_mask'."
        )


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
