"""The stage that turns a dataset into an epoch of stamped samples."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from . import _hugging_face
from ._items import EmptyBatch
from ._lengths import Lengths
from ._plan import Plan, compact
from ._samples import Sample, check_int, check_sample, describe
from ._stage import Reader, Stage
from ._state import Pass


def permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    # Unlike Generator, RandomState promises the same numbers in every NumPy version, which saved states rely on.
    return np.random.RandomState(np.random.MT19937([seed, epoch])).permutation(count)


class Source(Reader[dict[str, Any]]):
    """Yield the samples of a sequence or an iterable, each as a new dict that tells where in the epoch it stands.

    The keys it sets are `epoch` (from 1), `seq_idx` (the place in this epoch's order), `dataset_idx` (the place in the
    dataset), `num_seqs` and `complete_frac`. The last two are -1 if the dataset has no length.
    `shuffle` needs a dataset that can be indexed; the order then depends only on `seed` and the epoch.

    `lengths` is an array with each sample's length, or a dict of such arrays by key. The later stages then work on the
    lengths alone: the pipeline has a `len()`, and a sample is read only when it is delivered.

    >>> [sample["complete_frac"] for sample in Source([{"x": [1, 2]}, {"x": [3]}])]
    [0.5, 1.0]
    """

    #: The epoch that the dataset was last told for reading a plan, and whether it is then read in batches.
    _told: tuple[int, bool] | None = None
    _warned: frozenset[str] = frozenset()

    def __init__(self, dataset: Any, *, shuffle: bool = False, seed: int = 0, lengths: Any = None) -> None:
        super().__init__(dataset, "Source", shuffle=bool(shuffle), seed=check_int("Source", "seed", seed, minimum=0))
        if shuffle and not self._indexed:
            raise TypeError(
                f"Source: shuffle=True needs a dataset with a length and an index, got a {type(dataset).__name__}. "
                "Make it a list, or shuffle it in part with ShuffleBuffer(Source(dataset), buffer_size=...)."
            )
        if lengths is not None:
            if not self._indexed:
                raise TypeError(
                    f"Source: lengths needs a dataset with a length and an index, got a {type(dataset).__name__}. "
                    "A stream has to be read whole in any case, so leave lengths out."
                )
            self._lengths = Lengths(lengths, len(dataset))
            self._settings["lengths"] = self._lengths.digest()

    def _name(self) -> str:
        return "Source"

    def _shares(self, num_workers: int) -> list[int]:
        return [len(range(worker, self._length() or 0, num_workers)) for worker in range(num_workers)]

    def _order(self, epoch: int) -> Any:
        if self._lengths:
            self._lengths.check_count(len(self._dataset))
        if not self._settings["shuffle"]:
            return super()._order(epoch)
        return permutation(self._settings["seed"], epoch, len(self._dataset))

    def _wrap(self, value: Any, position: int, index: int, length: int | None, current: Pass) -> dict[str, Any]:
        if type(value) is not dict:
            check_sample("Source", value, index)
        worker, step = current.worker
        sample = {
            **value,
            "epoch": current.epoch,
            "seq_idx": position,
            "dataset_idx": index,
            "num_seqs": -1 if length is None else length,
            "complete_frac": -1.0 if length is None else (position // step + 1) / len(range(worker, length, step)),
        }
        if self._lengths:
            self._lengths.check(sample, index, ())
        return sample

    def _counted(self, stream: Iterable[Any], length: int | None) -> Iterator[Any]:
        count = 0
        for count, value in enumerate(stream, 1):
            if length is not None and count > length:
                break
            yield value
        if length is not None and count != length:
            raise ValueError(
                f"Source: the dataset's length is {length}, but it gave {'more' if count > length else count} samples, "
                "so the progress would be wrong. Correct its __len__, or remove it."
            )

    def _tell_epoch(self, epoch: int) -> None:
        super()._tell_epoch(epoch)
        if self._lengths:
            self._told = epoch, _hugging_face.reads_in_batches(self._dataset)

    def _first_plan(self, epoch: int, draw: int, stages: Sequence[Stage]) -> Plan:
        assert self._lengths
        order = self._order(draw)
        count = len(order)
        places = compact(np.arange(count + 1))
        order = places[:-1] if isinstance(order, range) else compact(order)
        columns = {"dataset_idx": order, "seq_idx": places[:-1], "complete_frac": places[1:]}
        lengths = {key: array[order] for key, array in self._lengths.by_key(_named(stages)).items()}
        return Plan(epoch, draw, count, count, columns, lengths)

    def _read_item(self, item: Plan, stages: Sequence[Stage]) -> Any:
        """The sample or the batch that a plan of one item stands for."""
        columns = {name: column.tolist() for name, column in item.columns.items()}
        if item.offsets is None and any(columns.get("empty", ())):
            return EmptyBatch()
        values = self._read_values(list(dict.fromkeys(columns["dataset_idx"])), item.epoch)
        named, samples = _named(stages), []
        cuts = [
            (stage, columns[f"piece{number}"], columns[f"pieces{number}"])
            for number, stage in enumerate(stages)
            if f"piece{number}" in columns
        ]
        for place, index in enumerate(columns["dataset_idx"]):
            if type(values[index]) is not dict:
                check_sample("Source", values[index], index)
            sample: Sample = {
                **values[index],
                "epoch": item.epoch,
                "seq_idx": columns["seq_idx"][place],
                "dataset_idx": index,
                "num_seqs": item.num_seqs,
                "complete_frac": columns["complete_frac"][place] / item.total,
            }
            self._hold_to_lengths(sample, index, named, stages)
            for stage, piece, pieces in cuts:
                count, sample = stage._piece(sample, index, piece[place])
                if count != pieces[place]:
                    raise ValueError(
                        f"{stage._name()}: {describe(sample, index)} gives {count} piece(s), but {pieces[place]} by "
                        "the lengths that Source has. Give it a dict with the lengths of all keys that are cut."
                    )
            samples.append({**sample, "row_idx": columns["row_idx"][place]} if "row_idx" in columns else sample)
        if item.offsets is None:
            return samples[0]
        return EmptyBatch(samples) if any(columns.get("empty", ())) else samples

    def _read_values(self, indices: list[int], epoch: int) -> dict[int, Any]:
        if self._told is None or self._told[0] != epoch:
            self._tell_epoch(epoch)
        if self._told and self._told[1]:
            return dict(zip(indices, self._dataset.__getitems__(indices)))
        return {index: self._dataset[index] for index in indices}

    def _hold_to_lengths(self, sample: Sample, index: int, named: Sequence[str], stages: Sequence[Stage]) -> None:
        assert self._lengths
        longer = self._lengths.check(sample, index, named)
        if longer is not None and longer not in self._warned and any(stage._counts_all for stage in stages):
            self._warned |= {longer}
            warnings.warn(
                f"Source: {longer!r} of {describe(sample, index)} is longer than the sequences that lengths covers, so "
                "a batch may exceed its budget. Add that key to lengths, or give the budget as a dict by key.",
                stacklevel=1,
            )


def _named(stages: Sequence[Stage]) -> list[str]:
    return [key for stage in stages for key in stage._length_keys()]
