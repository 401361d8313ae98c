"""Reading one item of a plan, which then is what the stages would have yielded."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

from .._ruler import Ruler
from .._samples import Sample, describe, empty_batch
from ..stages.base import Stage
from ..stages.batcher import Batcher
from ..stages.source import stamped
from .pieces import Pieces, check_free, ruler_of

#: A sample of at least so many pieces is kept until its last one, as long as those kept have fewer bytes than this.
_MANY_PIECES, _KEPT_BYTES = 3, 2**28


class Order(list[int]):
    """The dataset indices of one batch, with what the plan says of each."""

    epoch: int
    num_seqs: int
    #: Where it ends among the samples of the plan.
    stop: int
    columns: Mapping[str, list[int]]
    #: Whether it stands for a single sample, or for an empty batch.
    single: bool
    empty: bool


class OrderReader:
    """Reads the orders that were planned for these stages."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._source = source = stages[0]._reader
        assert source._lengths
        self._lengths, self._named = source._lengths, [key for stage in stages for key in stage._keys]
        self._keys = keys = [key for key in self._lengths.by_key(self._named) if key is not None]
        self._ruler = Ruler("Source", source._time_axes, keys, every=any(stage._every for stage in stages))
        self._cutters = [(number, stage, ruler_of(stage)) for number, stage in enumerate(stages) if stage._cut]
        self._packers = [stage for stage in stages if stage._yields == "rows"]
        #: Those that count sequences for which the plan may have no lengths.
        self._batchers = [stage for stage in stages if isinstance(stage, Batcher) and stage._every and keys]
        self._kept = _Kept(None)

    def read(self, order: Order) -> Any:
        if order.single and order.empty:
            return empty_batch(())
        values, columns = self._values(order), order.columns
        samples, unplanned = [], set[str]()
        for place, index in enumerate(order):
            stamps = {
                "epoch": order.epoch,
                "seq_idx": columns["seq_idx"][place],
                "dataset_idx": index,
                "num_seqs": order.num_seqs,
                "complete_frac": columns["complete_frac"][place] / order.num_seqs,
            }
            sample: Sample = stamped(values[index], stamps)
            found = self._ruler.lengths(sample, index)
            self._lengths.check(sample, index, found, self._named)
            unplanned |= found.keys() - self._keys
            if self._cutters:
                sample = self._cut(sample, index, columns, place)
            for packer in self._packers:
                if "row_idx" in sample:
                    check_free(packer, "row_idx", sample, index)
                # A batch that was cut in two begins with a later row.
                sample = {**sample, "row_idx": columns["row_idx"][place] - columns["row_idx"][0]}
            samples.append(sample)
        if unplanned:
            self._check_budgets(samples, unplanned)
        return samples[0] if order.single else empty_batch(samples) if order.empty else samples

    def _values(self, order: Order) -> dict[int, Any]:
        if self._source._told != order.epoch:
            self._source._open(order.epoch)
        if self._kept.epoch != order.epoch:
            self._kept = _Kept(order.epoch)
        values = {index: self._kept.values[index] for index in order if index in self._kept.values}
        missing = [index for index in dict.fromkeys(order) if index not in values]
        values.update(zip(missing, self._source._values(missing)))
        self._kept.forget(order.stop)
        for name in [name for name in order.columns if name.startswith("pieces")]:
            for index, pieces, needed_for in zip(order, order.columns[name], order.columns["needed_for"]):
                if pieces >= _MANY_PIECES and needed_for > 0:
                    self._kept.keep(index, values[index], order.stop + needed_for)
        return values

    def _cut(self, sample: Sample, index: int, columns: Mapping[str, list[int]], place: int) -> Sample:
        for number, stage, ruler in self._cutters:
            pieces = Pieces(stage, ruler, sample, index)
            was_cut = f"piece{number}" in columns
            planned = columns[f"pieces{number}"][place] if was_cut else 1
            if pieces.count != planned:
                raise ValueError(
                    f"{stage._name}: {describe(sample, index)} gives {pieces.count} piece(s), but {planned} by the "
                    "lengths that Source has. Give it a dict with the lengths of all keys that are cut."
                )
            sample = pieces.piece(columns[f"piece{number}"][place] if was_cut else 0)[1]
        return sample

    def _check_budgets(self, samples: Sequence[Sample], unplanned: set[str]) -> None:
        for batcher in self._batchers:
            if not batcher._holds([self._ruler.lengths(sample, 0) for sample in samples]):
                raise ValueError(
                    f"Batcher: the batch of {describe(samples[0], 0)} exceeds its budget, since lengths does not cover "
                    f"{sorted(unplanned)}. Add those keys to the dict of lengths, or give the budget as a dict by key."
                )


class _Kept:
    """Long samples whose later pieces are still to come. Reading a document anew for each would take quadratic time."""

    def __init__(self, epoch: int | None) -> None:
        self.epoch = epoch
        self.values: dict[int, Any] = {}
        self._expiry: list[tuple[int, int, int]] = []
        self._bytes = 0

    def keep(self, index: int, value: Any, until: int) -> None:
        if index not in self.values and self._bytes < _KEPT_BYTES:
            size = _bytes_of(value)
            self.values[index] = value
            self._bytes += size
            heapq.heappush(self._expiry, (until, index, size))

    def forget(self, place: int) -> None:
        while self._expiry and self._expiry[0][0] <= place:
            _, index, size = heapq.heappop(self._expiry)
            del self.values[index]
            self._bytes -= size


def _bytes_of(value: Any) -> int:
    """Roughly."""
    if isinstance(value, Mapping):
        return sum(map(_bytes_of, value.values()))
    if isinstance(value, (list, tuple)) and value:
        return len(value) * max(_bytes_of(value[0]), _bytes_of(value[-1]))
    return len(value) if isinstance(value, (str, bytes)) else getattr(value, "nbytes", 40)
