"""Which samples share a batch, and the loaders that give each rank its batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from rfx._frameworks import by_rows, is_instance
from rfx.data import RowPacker, Shard, Source

from ..._loader import data_loader
from .settings import OP


@dataclass(frozen=True)
class Layout:
    row_length: int
    overlong: str
    max_seqs: int | None

    def for_training(self, dataset: Any, rows: int, args: Any) -> RowPacker:
        shuffles = args.train_sampling_strategy == "random"
        if is_stream(dataset):
            source = Source(dataset)
        else:
            lengths = self.lengths_in(dataset, "train_dataset")
            if not (lengths <= self.row_length if self.overlong == "drop" else lengths >= 0).any():
                raise ValueError(f"{OP}: the train_dataset has no sample for rows of {self.row_length} tokens.")
            source = Source(dataset, shuffle=shuffles, seed=seed_in(args), lengths=lengths)
        return self.packer(source, rows=rows, max_seqs=self.max_seqs, **({} if shuffles else {"buffer_size": 1}))

    def for_evaluation(self, dataset: Any, rows: int, predicts: bool) -> RowPacker:
        """In the dataset's order. The ranks take the batches in turn, so what is gathered has that order too."""
        dataset = list(by_rows(dataset)) if is_stream(dataset) else dataset  # the ranks must know the last batch
        lengths, max_seqs = self.lengths_in(dataset, "dataset to evaluate"), self.max_seqs
        longest = int(lengths.max(initial=1))
        if predicts and longest > self.row_length and self.overlong != "truncate":
            raise ValueError(
                f"{OP}: predictions are one for each sample, but sample {lengths.argmax()} has {longest} tokens, and "
                f"overlong={self.overlong!r} would not give it once. Raise row_length, or pass overlong='truncate'."
            )
        if predicts:  # the logits get padded to the longest sample, and must then still fit where the rows did
            max_seqs = min(max(self.row_length // longest, 1), max_seqs or self.row_length)
        return self.packer(Source(dataset, lengths=lengths), rows=rows, max_seqs=max_seqs, buffer_size=1)

    def packer(self, source: Any, **options: Any) -> RowPacker:
        return RowPacker(source, length=self.row_length, overlong=self.overlong, length_key="input_ids", **options)

    def lengths_in(self, dataset: Any, name: str) -> np.ndarray:
        lengths = _lengths(by_rows(dataset), name)
        if self.overlong == "error" and (long := np.flatnonzero(lengths > self.row_length)).size:
            raise ValueError(
                f"{OP}: {len(long)} sample(s) of the {name} are longer than row_length={self.row_length}, such as "
                f"sample {long[0]} with {lengths[long[0]]} tokens. Pass overlong='truncate', 'split' or 'drop', or a "
                f"row_length of at least {lengths.max()}."
            )
        return lengths


def is_stream(dataset: Any) -> bool:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return not indexed or any(cls.__name__ == "IterableDataset" for cls in type(dataset).__mro__)


def seed_in(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def _lengths(dataset: Any, name: str) -> np.ndarray:
    if isinstance(dataset, Mapping):
        raise TypeError(f"{OP}: the {name} is a {type(dataset).__name__}. Pass one split, or a list of samples.")
    if len(dataset) and not (isinstance(first := dataset[0], Mapping) and "input_ids" in first):
        found = f"the keys {list(first)}" if isinstance(first, Mapping) else f"the type {type(first).__name__}"
        raise ValueError(f"{OP}: the samples of the {name} have {found}. Tokenize them, into dicts with 'input_ids'.")
    if is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] != "custom" and len(dataset):
        # Arrow knows the lengths, and reading the samples takes 200 times as long.
        tables = dataset.with_format("arrow", columns=["input_ids"]).iter(10_000)
        return np.concatenate([_arrow_lengths(table["input_ids"]) for table in tables])
    return np.array([len(dataset[index]["input_ids"]) for index in range(len(dataset))], np.int64)


def _arrow_lengths(column: Any) -> np.ndarray:
    from pyarrow.compute import list_value_length  # type: ignore[import-untyped]

    return list_value_length(column).to_numpy()


def loader_of(batches: RowPacker, collate_fn: Callable[[Any], Any], args: Any, **options: Any) -> Any:
    return data_loader(
        Shard(batches, rank=args.process_index, world_size=args.world_size, drop_remainder=False),
        collate_fn=collate_fn,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        worker_init_fn=partial(_seed_worker, args.process_index * args.dataloader_num_workers),
        **options,
    )


def _seed_worker(earlier: int, _: int) -> None:
    """All ranks start from one seed, so the workers of the `earlier` ones would draw the same numbers."""
    from accelerate.utils import set_seed  # type: ignore[import-untyped]

    set_seed((torch.initial_seed() + earlier) % 2**32)


class Replaying:
    """A stream's loader. The Trainer resumes it in its epoch 0, and names how many batches to skip in all epochs."""

    def __init__(self, loader: Any, accumulation: int) -> None:
        self._loader, self._accumulation = loader, accumulation
        self._number = self._skipped_epochs = 0
        self.to_skip = 0

    def set_epoch(self, number: int) -> None:
        self._number = number

    def __iter__(self) -> Iterator[Any]:
        while True:
            self._loader.set_epoch(self._number + self._skipped_epochs + 1)
            batches = iter(self._loader)
            skipped = sum(1 for _ in itertools.islice(batches, self.to_skip))
            ahead = list(itertools.islice(batches, 1))
            if ahead or not skipped:
                self.to_skip = 0
                return itertools.chain(ahead, batches)
            # An epoch's last update counts as a whole one, however few batches it had.
            self.to_skip -= -(-skipped // self._accumulation) * self._accumulation
            self._skipped_epochs += 1
