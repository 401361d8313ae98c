"""Reading a dataset: its lengths, and whether its samples keep the `Rules`."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from rfx._frameworks import METADATA_KEYS, by_rows, is_instance
from rfx.data import Map, Source

from ..entries import PER_TOKEN
from .samples import Rules
from .settings import OP

#: So many samples are read a second time, to find changing lengths before the first step.
_READ_AGAIN = 16
#: What a Source adds to each sample. One that comes from another Source has them all.
_STAMPS = METADATA_KEYS - {"seq_tag", "chunk_idx"}


def is_stream(dataset: Any) -> bool:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return not indexed or any(cls.__name__ == "IterableDataset" for cls in type(dataset).__mro__)


def surveyed(dataset: Any, rules: Rules, name: str) -> tuple[Any, np.ndarray]:
    """A dataset with an index as it is to be read, and its lengths. All of its samples have been checked."""
    dataset = by_rows(dataset)
    if isinstance(dataset, Mapping):
        raise TypeError(f"{OP}: the {name} is a {type(dataset).__name__}. Pass one split, or a list of samples.")
    check = _Check(rules, name)
    if is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] != "custom" and len(dataset):
        lengths = _arrow_survey(dataset, check)
    else:
        lengths = np.array([check.length_of(dataset[index], index) for index in range(len(dataset))], np.int64)
        dataset = _Steady(dataset, lengths, check)
        dataset.read_again()
    if rules.overlong == "error" and (long := np.flatnonzero(lengths > rules.row_length)).size:
        raise ValueError(
            f"{OP}: {len(long)} sample(s) of the {name} are longer than row_length={rules.row_length}, such as "
            f"sample {long[0]} with {lengths[long[0]]} tokens. Pass overlong='truncate', 'split' or 'drop', or a "
            f"row_length of at least {lengths.max()}."
        )
    return dataset, lengths


def check_labels(dataset: Any, rules: Rules) -> None:
    """Of a train_dataset with an index. It is read up to its first label."""
    if not any(rules.has_label(dataset[index]) for index in range(len(dataset))):
        cut = f" that overlong={rules.overlong!r} keeps in rows of {rules.row_length}" * (rules.overlong != "error")
        first = " A causal model does not learn a sequence's first token." * rules.traits.causal
        raise ValueError(
            f"{OP}: no token of the train_dataset{cut} has a label, so nothing would be learned.{first} "
            f"{'Raise row_length, or check' if cut else 'Check'} the 'labels' and the masks of the samples."
        )


def streamed(stream: Any, rules: Rules) -> Any:
    """Its samples are checked as they come."""
    return Map(Source(stream), _Check(rules, "train_dataset").arriving)


class _Check:
    """Of the samples of one dataset, which must all have the keys of the first."""

    def __init__(self, rules: Rules, name: str) -> None:
        self.rules, self._name = rules, name
        self._first: tuple[list[str], str] | None = None

    def name_of(self, index: int) -> str:
        return f"sample {index} of the {self._name}"

    def length_of(self, sample: Any, index: int) -> int:
        length = self.rules.length_of(sample, self.name_of(index))
        if 0 < len(taken := _STAMPS.intersection(sample)) < len(_STAMPS):
            raise ValueError(
                f"{OP}: {self.name_of(index)} has the key {min(taken)!r}, which the loader sets. Rename or remove it."
            )
        self._first = self._first or (self.rules.keys_of(sample), f"sample {index}")
        self.rules.check_alike(sample, self.name_of(index), *self._first)
        return length

    def arriving(self, sample: dict[str, Any]) -> dict[str, Any]:
        index, rules = sample["dataset_idx"], self.rules
        if (length := self.length_of(sample, index)) > rules.row_length and rules.overlong == "error":
            raise ValueError(
                f"{OP}: {self.name_of(index)} has {length} tokens, more than row_length={rules.row_length}. Pass "
                "overlong='truncate', 'split' or 'drop', or a greater row_length."
            )
        return sample


class _Steady:
    """A dataset whose samples may be computed at each read, and have to keep the lengths that the plan goes by."""

    def __init__(self, dataset: Any, lengths: np.ndarray, check: _Check) -> None:
        self._dataset, self._lengths, self._check = dataset, lengths, check

    def __len__(self) -> int:
        return len(self._dataset)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def read_again(self) -> None:
        for index in range(min(len(self), _READ_AGAIN)):
            self.__getitem__(index)

    def __getitem__(self, index: int) -> Any:
        sample = self._dataset[index]
        if (length := self._check.length_of(sample, index)) != self._lengths[index]:
            raise ValueError(
                f"{OP}: {self._check.name_of(index)} had {self._lengths[index]} tokens when the rows were planned, "
                f"and has {length} now. Keep each sample's length the same at every read, or pass the samples as an "
                "IterableDataset, for training with max_steps."
            )
        return sample


def _arrow_survey(dataset: Any, check: _Check) -> np.ndarray:
    """Arrow knows the lengths, and reading the samples takes 200 times as long. Only those in doubt are read."""
    first = dataset[0]
    check.length_of(first, 0)
    keys = ["input_ids", *(key for key in check.rules.keys_of(first) if key in PER_TOKEN and key != "input_ids")]
    tables = dataset.with_format("arrow", columns=keys).iter(10_000)
    counts = np.concatenate([[_arrow_lengths(table[key]) for key in keys] for table in tables], axis=1)
    lengths = counts[0]
    for index in np.flatnonzero((lengths < 0) | (counts != lengths).any(0) | check.rules.lacks_positions(lengths)):
        check.length_of(dataset[int(index)], int(index))
    return lengths


def _arrow_lengths(column: Any) -> np.ndarray:
    """-1 for None."""
    from pyarrow.compute import list_value_length  # type: ignore[import-untyped]

    return list_value_length(column).fill_null(-1).to_numpy()
