"""The stage that turns a dataset into an epoch of stamped samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._samples import check_int, check_sample
from ._stage import Reader
from ._state import Pass


class Source(Reader[dict[str, Any]]):
    """Yield the samples of a sequence or an iterable, each as a new dict that tells where in the epoch it stands.

    The keys it sets are `epoch` (from 1), `seq_idx` (the place in this epoch's order), `dataset_idx` (the place in the
    dataset), `num_seqs` and `complete_frac`. The last two are -1 if the dataset has no length.
    `shuffle` needs a dataset that can be indexed; the order then depends only on `seed` and the epoch.

    >>> [sample["complete_frac"] for sample in Source([{"x": [1, 2]}, {"x": [3]}])]
    [0.5, 1.0]
    """

    def __init__(self, dataset: Any, *, shuffle: bool = False, seed: int = 0) -> None:
        super().__init__(dataset, "Source", shuffle=bool(shuffle), seed=check_int("Source", "seed", seed, minimum=0))
        if shuffle and not self._indexed:
            raise TypeError(
                f"Source: shuffle=True needs a dataset with a length and an index, got a {type(dataset).__name__}. "
                "Make it a list, or shuffle it in part with ShuffleBuffer(Source(dataset), buffer_size=...)."
            )

    def _name(self) -> str:
        return "Source"

    def _shares(self, num_workers: int) -> list[int]:
        return [len(range(worker, self._length() or 0, num_workers)) for worker in range(num_workers)]

    def _order(self, epoch: int) -> Any:
        if not self._settings["shuffle"]:
            return super()._order(epoch)
        # Unlike Generator, RandomState promises the same numbers in every NumPy version, which saved states rely on.
        return np.random.RandomState(np.random.MT19937([self._settings["seed"], epoch])).permutation(len(self._dataset))

    def _wrap(self, value: Any, position: int, index: int, length: int | None, current: Pass) -> dict[str, Any]:
        if type(value) is not dict:
            check_sample("Source", value, index)
        worker, step = current.worker
        return {
            **value,
            "epoch": current.epoch,
            "seq_idx": position,
            "dataset_idx": index,
            "num_seqs": -1 if length is None else length,
            "complete_frac": -1.0 if length is None else (position // step + 1) / len(range(worker, length, step)),
        }

    def _stream(self, length: int | None) -> Iterator[Any]:
        count = 0
        for count, value in enumerate(self._dataset, 1):
            if length is not None and count > length:
                break
            yield value
        if length is not None and count != length:
            raise ValueError(
                f"Source: the dataset's length is {length}, but it gave {'more' if count > length else count} samples, "
                "so the progress would be wrong. Correct its __len__, or remove it."
            )
