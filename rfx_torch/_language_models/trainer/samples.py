"""What a sample has to be like. It is checked as early as its dataset allows, and in the words of PackedTrainer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rfx._frameworks import METADATA_KEYS, is_sequence

from ..entries import LOSS_MASKS, PER_SAMPLE, PER_TOKEN, is_array, is_unknown
from ..inputs import NO_LABEL
from .probing import Traits
from .settings import OP

_HINTS = {
    "labels": " To learn every token of a sample, repeat its 'input_ids' there.",
    "pixel_values": " It is None for a sample without an image.",
    **dict.fromkeys(LOSS_MASKS, " To learn every token of a sample, make it all 1."),
}


@dataclass(frozen=True)
class Rules:
    traits: Traits
    row_length: int
    overlong: str
    ignore: frozenset[str]
    removes_unused: bool

    def keys_of(self, sample: Mapping[str, Any]) -> list[str]:
        """Those that take effect."""
        return [key for key in (*PER_TOKEN, *PER_SAMPLE) if key in sample and key not in self.ignore]

    def length_of(self, sample: Any, name: str) -> int:
        """Raises unless the sample can be laid into a row. A sample that is only too long is left to the caller."""
        if not isinstance(sample, Mapping) or "input_ids" not in sample:
            found = f"the keys {list(sample)}" if isinstance(sample, Mapping) else f"the type {type(sample).__name__}"
            raise ValueError(f"{OP}: {name} has {found}. Tokenize them all, into dicts with 'input_ids'.")
        length = _count(sample, "input_ids", name)
        for key in self.keys_of(sample):
            if key in PER_TOKEN and (count := _count(sample, key, name)) != length:
                raise ValueError(
                    f"{OP}: {name} has {length} 'input_ids', but {count} entries in {key!r}. Give one for each token. "
                    "Labels are not shifted, and are -100 where there is nothing to learn."
                )
        for key in sample:
            if is_unknown(key, self.ignore) and key not in METADATA_KEYS and key != "row_idx":
                self._check_unused(key, sample[key])
        if self.lacks_positions(length):
            self._check_positions(sample, name)
        return length

    def check_alike(self, sample: Mapping[str, Any], name: str, keys: list[str], other: str) -> None:
        """`keys` are those of the `other` sample."""
        if differing := sorted({*self.keys_of(sample)} ^ {*keys}):
            key = differing[0]
            has, lacks = (other, name) if key in keys else (name, other)
            raise ValueError(f"{OP}: {has} has {key!r}, but {lacks} has not. Give it to all.{_HINTS.get(key, '')}")

    def lacks_positions(self, length: Any) -> Any:
        """Whether more of such a sample lies in a row than the model has positions. `length` may be an array."""
        limit = self.traits.positions
        if limit is None or limit >= self.row_length:
            return False
        return (length > limit) & (self.overlong != "drop" or length <= self.row_length)

    def has_label(self, sample: Mapping[str, Any]) -> bool:
        """Whether the loss gets a label of it, after `overlong` has had its way."""
        keys, places = self.keys_of(sample), np.arange(len(sample["input_ids"]))
        if self.overlong == "drop" and len(places) > self.row_length:
            return False
        counts = places < self.row_length if self.overlong == "truncate" else places >= 0
        if self.traits.causal:
            counts &= (places % self.row_length > 0) & ~np.isin(places, np.cumsum(self._seq_lengths(sample)))
        for key in {"labels", *LOSS_MASKS}.intersection(keys):
            counts &= _array(sample[key]) != (NO_LABEL if key == "labels" else 0)
        return bool(counts.any())

    def _seq_lengths(self, sample: Mapping[str, Any]) -> np.ndarray:
        given = sample["seq_lengths"] if "seq_lengths" in self.keys_of(sample) else None
        return _array([len(sample["input_ids"])] if given is None else given).ravel()

    def _check_positions(self, sample: Mapping[str, Any], name: str) -> None:
        longest, limit = self._seq_lengths(sample).max(initial=0), self.traits.positions
        if self.lacks_positions(longest):
            raise ValueError(
                f"{OP}: {name} has a sequence of {longest} tokens, but the model has positions for {limit}. Shorten "
                f"such samples, or pass row_length={limit} with overlong='truncate', 'split' or 'drop'."
            )

    def _check_unused(self, key: str, value: Any) -> None:
        """What transformers_inputs refuses, and what the stock Trainer would have given to the model."""
        if key in self.traits.parameters:
            reason = "the model's forward takes it"
        elif is_array(value):
            reason = "such an array could be a mask or weights"
        elif not self.removes_unused and not isinstance(value, str | None):
            reason = "remove_unused_columns=False asks for that"
        else:
            return
        raise ValueError(
            f"{OP}: it cannot give the samples' {key!r} to the model in packed rows, although {reason}. If it is not "
            f"needed, pass ignore=[{key!r}]. To keep tokens out of the loss, give 'labels' or a 'completion_mask'."
        )


def _count(sample: Mapping[str, Any], key: str, name: str) -> int:
    value = sample[key]
    if not is_sequence(value):
        kind = "None" if value is None else f"a {type(value).__name__} that is no list of numbers"
        raise ValueError(f"{OP}: {key!r} is {kind} in {name}. Give one number for each token.{_HINTS.get(key, '')}")
    if value.ndim > 1 if hasattr(value, "ndim") else len(value) and is_sequence(value[0]):
        shape = list(value.shape) if hasattr(value, "shape") else [len(value), len(value[0])]
        remedy = "Take [0] of it, or tokenize one text without return_tensors." if shape[0] == 1 else "Split it up."
        raise ValueError(f"{OP}: {key!r} has the shape {shape} in {name}, but a sample has one row of tokens. {remedy}")
    return len(value)


def _array(value: Any) -> np.ndarray:
    return np.array(value.tolist() if hasattr(value, "tolist") else value)
