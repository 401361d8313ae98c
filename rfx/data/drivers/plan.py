"""Working out an epoch from lengths alone: each stage's rule turns the `Plan` before it into the next."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._samples import Sample
from ..stages.base import Stage
from ..stages.cutting import Cut, single_length
from ..stages.lengths import compact
from ..state.position import Tally

_BLOCK = 2**16


@dataclass(frozen=True)
class Plan:
    """The items of an epoch, as arrays with one entry for each sample, in the order of delivery.

    Beside `dataset_idx`, `seq_idx` and `complete_frac`, `columns` may have `row_idx`, `empty` for a sample that only
    lends its keys to an empty batch, and `piece` and `pieces` followed by the number of a stage that cuts.
    To save memory, `complete_frac` is kept as an int, times `num_seqs`.
    """

    epoch: int
    #: What the random orders depend on, beside their seeds. It is the epoch, unless that is drawn again.
    draw: int
    num_seqs: int
    columns: Mapping[str, np.ndarray]
    #: By key, or under None for "the longest sequence".
    lengths: Mapping[str | None, np.ndarray]
    #: Where each batch starts, and the last ends. None if the items are single samples.
    offsets: np.ndarray | None = None
    #: Of each stage so far.
    tallies: tuple[Tally, ...] = (Tally(),)
    #: How many samples of the epoch come before these.
    skipped: int = 0

    @property
    def num_samples(self) -> int:
        return len(self.columns["seq_idx"])

    def __len__(self) -> int:
        return self.num_samples if self.offsets is None else len(self.offsets) - 1

    def start(self, number: Any) -> Any:
        """Where the item with that number starts."""
        return number if self.offsets is None else self.offsets[number]

    def with_columns(self, **columns: np.ndarray) -> Plan:
        return replace(self, columns={**self.columns, **columns})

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
        places = np.repeat((self.offsets[numbers] - offsets[:-1]).astype(_index_type(self)), sizes)
        places += np.arange(len(places), dtype=places.dtype)
        return replace(self.samples(places, staying=staying), offsets=offsets)

    def after(self, count: int) -> Plan:
        """What is left after the first `count` samples."""
        offsets = None if self.offsets is None else np.append(0, self.offsets[self.offsets > count] - count)
        return replace(self.samples(slice(count, None)), offsets=offsets, skipped=count)


def first_plan(stages: Sequence[Stage], epoch: int, draw: int) -> Plan:
    """The samples as the Source of these stages gives them."""
    source = stages[0]._reader
    assert source._lengths
    order = source._order(draw)
    places = compact(np.arange(len(order) + 1))
    order = places[:-1] if isinstance(order, range) else compact(order)
    columns = {"dataset_idx": order, "seq_idx": places[:-1], "complete_frac": places[1:]}
    named = [key for stage in stages for key in stage._keys]
    lengths = {key: array[order] for key, array in source._lengths.by_key(named).items()}
    return Plan(epoch, draw, len(order), columns, lengths)


def after_cut(plan: Plan, cut: Cut | None) -> Plan:
    """The plan with each long sample in its pieces, and with the next stage's tally."""
    long = np.flatnonzero(cut.is_long(plan.lengths)) if cut else np.arange(0)
    if not cut or not len(long):
        return replace(plan, tallies=(*plan.tallies, Tally()))
    if getattr(cut, "policy", None) == "error":
        cut.checked(*_sample_at(plan, long[0]))
    counts = np.ones(len(plan), _index_type(plan))
    counts[long] = cut.count(_wide(plan, long))
    if counts[long[0]] == 0:
        return replace(_without(plan, long), tallies=(*plan.tallies, Tally(dropped_samples=len(long))))

    stage, small = len(plan.tallies), np.min_scalar_type(-int(counts.max()) - 1)  # most often a byte
    plan = plan.with_columns(**{f"pieces{stage}": counts.astype(small)})
    plan = plan.samples(np.repeat(np.arange(len(plan), dtype=counts.dtype), counts))
    counts = counts[long]
    index = np.arange(counts.sum()) - np.repeat(offsets_of(counts)[:-1], counts)
    places = np.flatnonzero(cut.is_long(plan.lengths))
    piece = np.zeros(len(plan), small)
    piece[places] = index
    whole = _wide(plan, places)
    for key, (size, step) in cut.windows(whole).items():
        plan.lengths[key][places] = np.where(step, (whole[key] - index * step).clip(0, size), whole[key])
    plan = plan.with_columns(**{f"piece{stage}": piece})
    return replace(plan, tallies=(*plan.tallies, Tally(cut_samples=len(long))))


def after_rule(plan: Plan, stage: Stage) -> Plan:
    if stage._yields is None:
        return plan
    numbers = stage._rule(_Arrivals(plan, stage._name))
    rows: list[int] = []
    sizes: list[int] = []
    if stage._yields == "rows":
        numbers = itertools.chain.from_iterable(_noting_sizes(numbers, rows))
    if stage._yields != "items":
        numbers = itertools.chain.from_iterable(_noting_sizes(numbers, sizes))
    order = np.fromiter(numbers, _index_type(plan), len(plan))
    plan = plan.items(order, staying=stage._staying)
    if stage._yields == "items":
        return plan
    offsets = offsets_of(sizes)
    if stage._yields == "rows":
        firsts = offsets_of(rows)
        row_idx = np.arange(len(sizes)) - np.repeat(firsts[:-1], rows)
        plan, offsets = plan.with_columns(row_idx=np.repeat(compact(row_idx), sizes)), offsets[firsts]
    return replace(plan, offsets=offsets)


def _noting_sizes(groups: Iterable[Sequence[Any]], sizes: list[int]) -> Iterator[Sequence[Any]]:
    for group in groups:
        sizes.append(len(group))
        yield group


class _Arrivals:
    worker = done = 0

    def __init__(self, plan: Plan, owner: str) -> None:
        self._plan, self._owner, self.epoch, self.draw = plan, owner, plan.epoch, plan.draw

    def items(self) -> Iterator[object]:
        return itertools.repeat(None, len(self._plan))

    def lengths(self, key: str | None) -> Iterator[int]:
        first, *others = self._plan.lengths.values() if key is None else [self._plan.lengths[key]]
        for place in (place for other in others for place in np.flatnonzero(first != other)):
            single_length(self._owner, *_sample_at(self._plan, int(place)))
        return ints_in(first)

    def by_key(self) -> Iterator[Mapping[Any, int]]:
        pairs = [zip(itertools.repeat(key), ints_in(column)) for key, column in self._plan.lengths.items()]
        return map(dict, zip(*pairs))

    def metadata(self, number: int) -> Sample:
        stamps = {name: column.item(number) for name, column in self._plan.columns.items()}
        return {**stamps, "complete_frac": stamps["complete_frac"] / self._plan.num_seqs}


def _without(plan: Plan, dropped: np.ndarray) -> Plan:
    """The other samples. Each takes over the progress of the dropped ones that follow it."""
    kept = np.delete(np.arange(len(plan), dtype=_index_type(plan)), dropped)
    progress = plan.columns["complete_frac"][np.append(kept, len(plan))[1:] - 1]
    return plan.samples(kept).with_columns(complete_frac=progress)


def _sample_at(plan: Plan, place: int) -> tuple[dict[Any, int], Sample, int]:
    """For an error message: a sample's lengths, a stand-in for it, and its place."""
    lengths: dict[Any, int] = {key: int(column[place]) for key, column in plan.lengths.items()}
    return lengths, lengths, int(plan.columns["dataset_idx"][place])


def _wide(plan: Plan, places: np.ndarray) -> dict[Any, np.ndarray]:
    return {key: column[places].astype(np.int64) for key, column in plan.lengths.items()}


def _index_type(plan: Plan) -> type[np.signedinteger]:
    return np.int32 if plan.num_samples < 2**31 else np.int64


def offsets_of(sizes: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def ints_in(column: np.ndarray) -> Iterator[int]:
    """Python ints, without a list of them all."""
    blocks = (column[start : start + _BLOCK].tolist() for start in range(0, len(column), _BLOCK))
    return itertools.chain.from_iterable(blocks)
