"""The first stage of every pipeline, which knows the user's data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from .. import _hugging_face
from .._samples import SOURCE_KEYS, check_int, check_sample, describe, taken_key
from .._tables import by_rows
from .base import Stage
from .lengths import Lengths

T = TypeVar("T")


def permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    # Unlike Generator, RandomState promises the same numbers in every NumPy version, which saved states rely on.
    return np.random.RandomState(np.random.MT19937([seed, epoch])).permutation(count)


class Reader(Stage[T]):
    """Stands before a stage that is given a plain sequence or iterable. It changes no item."""

    _name = "iterable"
    _lengths: Lengths | None = None
    _time_axes: Mapping[str, int] = {}

    def __init__(self, dataset: Any, owner: str) -> None:
        self._take(dataset, owner)
        super().__init__(None, owner=owner)

    def _take(self, dataset: Any, owner: str) -> None:
        self._given, self._owner = dataset, owner
        self._dataset = dataset = by_rows(dataset)
        # torch's and Hugging Face's streams have a __getitem__ that takes no index.
        stream = any(cls.__name__ == "IterableDataset" for cls in type(dataset).__mro__)
        self._indexed = hasattr(dataset, "__getitem__") and not stream and self._length() is not None
        if isinstance(dataset, (Mapping, str, bytes)) or not (self._indexed or isinstance(dataset, Iterable)):
            raise TypeError(
                f"{owner}: expected a sequence or an iterable, got a {type(dataset).__name__}. "
                "Pass a list of samples, one split of a dataset, or the stage before this one."
            )
        self._inner = [] if self._indexed else _stages_in(dataset, set())
        self._shuffles = _hugging_face.shuffles(dataset) or any(stage._pipeline.shuffles for stage in self._inner)
        self._opened = False
        #: The epoch that the dataset was last told, and whether it is then read in batches.
        self._told: int | None = None
        self._in_batches = False

    def _settings(self) -> dict[str, Any]:
        return {"length": self._length()}

    def _sets(self, key: str) -> bool:
        return any(stage._sets(key) for last in self._inner for stage in last._stages)

    def _length(self) -> int | None:
        if isinstance(self._dataset, Stage):  # its length changes with the epoch
            return None
        try:
            return len(self._dataset)
        except TypeError:  # tqdm, a DataLoader and a tf.data.Dataset have a __len__ even if they have no length
            return None

    def _order(self, draw: int) -> Any:
        return range(len(self._dataset))

    def _open(self, epoch: int, old_defaults: bool = False) -> None:
        """Make the dataset ready for being read in `epoch`. By `old_defaults`, that reaches no stages inside it."""
        dataset = self._dataset
        if isinstance(dataset, Iterator) and self._opened:
            raise ValueError(
                f"{self._owner}: its input is a {type(dataset).__name__}, which can be read only once. "
                "Pass a sequence, or an object whose __iter__ starts afresh."
            )
        if not hasattr(dataset, "set_epoch"):
            for stage in self._inner:
                stage._pipeline.offer_epoch(1 if old_defaults else epoch)
        elif not _hugging_face.is_stream(dataset):
            dataset.set_epoch(epoch)
        self._opened, self._told, self._in_batches = True, epoch, _hugging_face.reads_in_batches(dataset)

    def _values(self, indices: Sequence[int]) -> list[Any]:
        if self._in_batches and indices:
            return self._dataset.__getitems__(indices)
        return [self._dataset[index] for index in indices]


def _stages_in(iterable: Any, seen: set[int]) -> list[Stage]:
    """The pipelines that an input reads: itself, or those that steps of the user's own keep in their attributes."""
    if id(iterable) in seen:
        return []
    seen.add(id(iterable))
    if isinstance(iterable, Stage):
        return [iterable]
    found: list[Stage] = []
    for value in getattr(iterable, "__dict__", {}).values():
        entries = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        for entry in takewhile(lambda entry: isinstance(entry, Iterable) and hasattr(entry, "__dict__"), entries):
            found += _stages_in(entry, seen)
    return found


class Source(Reader[dict[str, Any]]):
    """The first stage: it reads a dataset, and adds to each sample the keys that say where in the epoch it stands.

    `dataset` is a sequence, an iterable, a Hugging Face dataset, or a table of pandas or Arrow. `shuffle=True` gives an
    order that depends only on `seed` and the epoch, and takes 8 bytes of memory for each sample. `shuffle` and
    `lengths` need a dataset that can be indexed.

    A Hugging Face stream counts epochs from 0, so epoch 1 is the stream's own order. In later epochs it reorders its
    shards, also if it is not shuffled, and `dataset_idx` is the place in that order. Your stream object keeps the epoch
    that it had.

    **`time_axes`** names the time axis of each key in which it is not the first, such as `{"wave": -1}` for audio of
    the shape `[1, T]`. The stages count and cut along it, and the collate functions follow. Without it, a stage refuses
    a sequence whose first axis stays the same while a later one varies, or is as short as a list of channels next to a
    very long one. Features of one fixed shape, such as `[80, 3000]`, look like 80 frames, so name their axis.

    **`lengths`** lets the stages work out the whole epoch before they read a sample. The batches are the same as
    without. But the pipeline has a `len()`, and a sample is read only by the rank and the worker that deliver it.

    - An array or a list has one length for each sample. It stands for every key that a stage names, or for the longest
      sequence if none is named. A dict has an array for each key, and it is an error if another key takes a batch over
      its limit. So is a sample that turns out to have another length.
    - `len()` is that of the whole current epoch, and another order may give a few batches more or fewer.
      `rfx_torch.data_loader` has one length for all epochs.
    - The counts of dropped and cut samples, and errors about lengths that do not fit, come at the start of the epoch.
    - A stage that has to see the data ends all this: a `Map`, or a `ShuffleBuffer` with `monotonic_data_keys` of your
      own. Every sample that reaches it is read, and there is no `len()`. To keep both, do your step in the dataset or
      in the `collate_fn`.
    - A sample that is cut into three or more chunks stays in memory until its last one, up to 256 MiB of such samples.
      Any other is read for each batch that has a chunk of it.

    >>> from rfx.data import Source
    >>> [sample["complete_frac"] for sample in Source([{"x": [1, 2]}, {"x": [3]}])]
    [0.5, 1.0]
    """

    _name = "Source"

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: bool = False,
        seed: int = 0,
        lengths: Any = None,
        time_axes: Mapping[str, int] | None = None,
    ) -> None:
        self._take(dataset, "Source")
        self._shuffle, self._seed = bool(shuffle), check_int("Source", "seed", seed, minimum=0)
        self._shuffles = self._shuffles or self._shuffle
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
            self._lengths = Lengths(lengths, len(self._dataset))
            lengths = self._lengths.arrays.get(None, self._lengths.arrays)
        if not isinstance(time_axes, Mapping | None):
            raise TypeError(f"Source: time_axes must be a dict such as {{'wave': -1}}, got {time_axes!r}.")
        self._time_axes = {
            key: check_int("Source", f"time_axes[{key!r}]", axis, minimum=-64)
            for key, axis in (time_axes or {}).items()
        }
        Stage.__init__(self, None, shuffle=self._shuffle, seed=self._seed, lengths=lengths, time_axes=self._time_axes)

    def _settings(self) -> dict[str, Any]:
        digest = {"lengths": self._lengths.digest} if self._lengths else {}
        return {"shuffle": self._shuffle, "seed": self._seed, **digest, "length": self._length()}

    def _order(self, draw: int) -> Any:
        if self._lengths:
            self._lengths.check_count(len(self._dataset))
        return permutation(self._seed, draw, len(self._dataset)) if self._shuffle else super()._order(draw)


def stamped(value: Any, stamps: dict[str, Any]) -> dict[str, Any]:
    """The sample that a Source makes of the dataset's `value`."""
    if type(value) is not dict:
        check_sample("Source", value, stamps["dataset_idx"])
    sample = {**value, **stamps}
    # A sample with all of these keys comes from another Source.
    if len(value) < len(sample) < len(value) + len(stamps):
        key = min(SOURCE_KEYS.intersection(value))
        raise taken_key("Source", key, describe(sample, 0))
    return sample
