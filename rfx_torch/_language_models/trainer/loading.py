"""Which samples share a batch, and the loaders that give each rank its batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rfx._frameworks import by_rows
from rfx.data import RowPacker, Shard, Source

from ..._loader import data_loader
from .reading import check_labels, is_stream, streamed, surveyed
from .samples import Rules
from .settings import OP, in_own_name


@dataclass(frozen=True)
class Layout:
    row_length: int
    overlong: str
    max_seqs: int | None

    def for_training(self, dataset: Any, rules: Rules, rows: int, args: Any) -> RowPacker:
        shuffles = args.train_sampling_strategy == "random"
        if is_stream(dataset):
            source = streamed(dataset, rules)
        else:
            dataset, lengths = surveyed(dataset, rules, "train_dataset")
            if not (lengths <= self.row_length if self.overlong == "drop" else lengths >= 0).any():
                raise ValueError(f"{OP}: the train_dataset has no sample for rows of {self.row_length} tokens.")
            check_labels(dataset, rules)
            source = Source(dataset, shuffle=shuffles, seed=seed_in(args), lengths=lengths)
        return self.packer(source, rows=rows, max_seqs=self.max_seqs, **({} if shuffles else {"buffer_size": 1}))

    def for_evaluation(self, dataset: Any, rules: Rules, rows: int, predicts: bool) -> RowPacker:
        """In the dataset's order. The ranks take the batches in turn, so what is gathered has that order too."""
        dataset = list(by_rows(dataset)) if is_stream(dataset) else dataset  # the ranks must know the last batch
        dataset, lengths = surveyed(dataset, rules, "dataset to evaluate")
        longest, max_seqs = int(lengths.max(initial=1)), self.max_seqs
        if predicts and longest > self.row_length and self.overlong != "truncate":
            raise ValueError(
                f"{OP}: predictions are one for each sample, but sample {lengths.argmax()} has {longest} tokens, and "
                f"overlong={self.overlong!r} would not give it once. Raise row_length, or pass overlong='truncate'."
            )
        if predicts:  # the logits get padded to the longest sample, and must then still fit where the rows did
            max_seqs = min(max(self.row_length // longest, 1), max_seqs or self.row_length)
        return self.packer(Source(dataset, lengths=lengths), rows=rows, max_seqs=max_seqs, buffer_size=1)

    def packer(self, source: Any, **options: Any) -> RowPacker:
        with in_own_name():
            return RowPacker(source, length=self.row_length, overlong=self.overlong, length_key="input_ids", **options)


def seed_in(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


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
