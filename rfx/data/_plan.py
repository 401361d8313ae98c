"""An epoch that is worked out from lengths alone.

With `Source(lengths=)`, each stage turns the `Plan` of the stage before it into its own, by the rule that it applies
to real samples. Reading an item of the last plan then gives what the stages would have yielded.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

_BLOCK = 2**16


@dataclass(frozen=True)
class Plan:
    """The items of an epoch, as arrays with one entry for each sample, in the order of delivery.

    Beside `dataset_idx`, `seq_idx` and `complete_frac`, `columns` may have `row_idx`, `empty` for a sample that only
    lends its keys to an empty batch, and `piece` and `pieces` followed by the number of a stage that cuts.
    """

    epoch: int
    #: What the random orders depend on, beside their seeds. It is the epoch, unless that is drawn again.
    draw: int
    num_seqs: int
    #: The denominator of `complete_frac`, which is kept as an int to save memory.
    total: int
    columns: Mapping[str, np.ndarray]
    #: By key, or under None for "the longest sequence".
    lengths: Mapping[str | None, np.ndarray]
    #: Where each batch starts, and the last ends. None if the items are single samples.
    offsets: np.ndarray | None = None
    #: The warnings that a pass gives.
    notes: Sequence[str] = field(default_factory=tuple)

    @property
    def num_samples(self) -> int:
        return len(self.columns["seq_idx"])

    def __len__(self) -> int:
        return self.num_samples if self.offsets is None else len(self.offsets) - 1

    def bounds(self) -> np.ndarray:
        return np.arange(self.num_samples + 1) if self.offsets is None else self.offsets

    def name(self, place: int) -> str:
        return f"sample {self.columns['dataset_idx'][place]}"

    def with_columns(self, **columns: np.ndarray) -> Plan:
        return replace(self, columns={**self.columns, **columns})

    def noting(self, *notes: str) -> Plan:
        return replace(self, notes=(*self.notes, *notes))

    def samples(self, places: Any, *, staying: Sequence[str] = ()) -> Plan:
        """The samples at `places`, as single items. The columns that are `staying` keep their order."""
        columns = {name: column if name in staying else column[places] for name, column in self.columns.items()}
        lengths = {key: column[places] for key, column in self.lengths.items()}
        return replace(self, columns=columns, lengths=lengths, offsets=None)

    def items(self, numbers: np.ndarray, *, staying: Sequence[str] = ()) -> Plan:
        """The batches, or single samples, with these numbers."""
        if self.offsets is None:
            return self.samples(numbers, staying=staying)
        sizes = np.diff(self.offsets)[numbers]
        offsets = offsets_of(sizes)
        places = np.repeat(self.offsets[numbers] - offsets[:-1], sizes)
        places += np.arange(len(places))
        return replace(self.samples(places, staying=staying), offsets=offsets)

    def item(self, number: int) -> Plan:
        """A plan of that one item, with what reading it needs."""
        start, stop = (number, number + 1) if self.offsets is None else self.offsets[number : number + 2].tolist()
        offsets = None if self.offsets is None else np.array([0, stop - start])
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return Plan(self.epoch, self.draw, self.num_seqs, self.total, columns, {}, offsets)

    def without(self, dropped: np.ndarray) -> Plan:
        """The other samples. Each takes over the progress of the dropped ones that follow it."""
        if not dropped.any():
            return self
        kept = np.flatnonzero(~dropped)
        progress = self.columns["complete_frac"][np.append(kept, self.num_samples)[1:] - 1]
        return self.samples(kept).with_columns(complete_frac=progress)

    def in_pieces(self, stage: int, counts: np.ndarray) -> Plan:
        """Each sample as often as `counts` says, for the stage with that number to cut."""
        small = np.min_scalar_type(-int(counts.max(initial=0)) - 1)  # most often a byte
        places = np.repeat(compact(np.arange(self.num_samples)), counts)
        piece = (compact(np.arange(len(places))) - compact(offsets_of(counts))[places]).astype(small)
        return self.samples(places).with_columns(
            **{f"piece{stage}": piece, f"pieces{stage}": counts.astype(small)[places]}
        )


def offsets_of(sizes: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def compact(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.int32 if counts.max(initial=0) < 2**31 else np.int64, copy=False)


def ints_in(column: np.ndarray) -> Iterator[int]:
    """Python ints, without a list of them all."""
    for start in range(0, len(column), _BLOCK):
        yield from column[start : start + _BLOCK].tolist()
