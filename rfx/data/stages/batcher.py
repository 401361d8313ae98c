"""The stage that groups samples into batches within budgets."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..._ops.sequence.budgets import Budget, as_limit
from .._samples import Sample, check_ints, describe, epoch_continuous, is_number, progress_of
from .base import Arrivals, Stage

_BUDGETS = ("batch_size", "packed_batch_size")


class _Limits(NamedTuple):
    batch_size: Any
    max_seqs: Any
    packed_batch_size: Any


class Batcher(Stage[list[Sample]]):
    """Group samples into lists, greedily and in order, within all the limits that are given.

    | Limit | Counts | Values |
    |---|---|---|
    | `batch_size` | samples x the longest length, so padding too | a number for every key, a dict for some, or None |
    | `packed_batch_size` | the sum of the lengths | the same |
    | `max_seqs` | samples | an int, or None or -1 for no limit |

    So `batch_size` counts frames, not samples. A sample that is over a limit by itself forms a batch alone. Pass the
    `pad_to_multiple` that `collate` gets, and `batch_size` counts that padding too.

    Each limit may be a function, for a schedule. It is called for every sample with the keywords `epoch`, `seq_idx` and
    `epoch_continuous`, which is None if the dataset has no length. It must take `**kwargs`, since more may be added.

    >>> from rfx.data import Batcher, Source
    >>> samples = [{"x": [0] * n} for n in (2, 2, 2, 9)]
    >>> [[len(sample["x"]) for sample in batch] for batch in Batcher(samples, batch_size=12)]
    [[2, 2, 2], [9]]
    >>> def warm_up(*, epoch_continuous, **kwargs):
    ...     return 1 if epoch_continuous <= 0.25 else 3
    >>> [len(batch) for batch in Batcher(Source(samples * 2), max_seqs=warm_up)]
    [1, 3, 3, 1]
    """

    _name = "Batcher"
    _yields = "batches"
    _staying = ()

    def __init__(
        self,
        samples: Iterable[Sample],
        *,
        batch_size: Budget | Callable[..., Budget] = None,
        max_seqs: int | None | Callable[..., int | None] = None,
        packed_batch_size: Budget | Callable[..., Budget] = None,
        pad_to_multiple: int | Mapping[str, int] = 1,
    ) -> None:
        given = {"batch_size": batch_size, "max_seqs": max_seqs, "packed_batch_size": packed_batch_size}
        limits = {
            name: _check_function(name, limit) if callable(limit) else _check_limit(name, limit)
            for name, limit in given.items()
        }
        self._limits = _Limits(**limits)
        self._multiples = check_ints("Batcher", "pad_to_multiple", pad_to_multiple)
        self._keys = [key for each in (*self._limits, self._multiples) if type(each) is dict for key in each]
        self._every = any(type(limits[name]) is int or callable(limits[name]) for name in _BUDGETS)
        super().__init__(samples, **limits, pad_to_multiple=self._multiples)

    def _settings(self) -> dict[str, Any]:
        settings = {name: "function" if callable(limit) else limit for name, limit in self._limits._asdict().items()}
        return settings if self._multiples == 1 else {**settings, "pad_to_multiple": self._multiples}

    def _rule(self, arrivals: Arrivals) -> Iterator[list[int]]:
        limits, asks = self._limits, any(map(callable, self._limits))
        padded, most, packed = limits
        first, number, room = 0, -1, 0.0
        longest: dict[Any, int] = {}
        total: dict[Any, int] = {}
        for number, lengths in enumerate(arrivals.by_key()):
            if asks:
                padded, most, packed = self._ask(lengths, arrivals.metadata(number), arrivals.epoch)
            if not lengths and not most and (padded or packed):
                raise ValueError(
                    f"Batcher: {describe(arrivals.metadata(number), 0)} has no sequence for the budget to count: its "
                    "keys are all metadata. Give it an array or a list of numbers, or limit the count by max_seqs."
                )
            # The room is how many samples the batch may have. Most samples leave it as it is.
            changed = asks or not room
            for key in lengths:
                if lengths[key] > longest.get(key, 0):
                    longest[key], changed = self._rounded(key, lengths[key]), True
            if changed:
                room = _times(longest, padded, most or math.inf)
            if packed or asks:
                for key in lengths:
                    total[key] = total.get(key, 0) + lengths[key]
            if number > first and (number - first >= room or (packed and not _times(total, packed, 1))):
                yield list(range(first, number))
                first, room, total = number, 0, dict(lengths)
                longest = {key: self._rounded(key, length) for key, length in lengths.items()}
        if number >= 0:
            yield list(range(first, number + 1))

    def _rounded(self, key: Any, length: int) -> int:
        multiple = self._multiples if isinstance(self._multiples, int) else self._multiples.get(key, 1)
        return -(-length // multiple) * multiple

    def _ask(self, lengths: Mapping[Any, int], sample: Sample, epoch: int) -> _Limits:
        epoch = int(sample.get("epoch", epoch))
        continuous = epoch_continuous(epoch, progress_of(sample))
        keywords = {"epoch": epoch, "seq_idx": int(sample["seq_idx"]), "epoch_continuous": continuous}
        where = f" for {describe(sample, 0)}"
        limits = [
            _check_limit(name, limit(**keywords), where) if callable(limit) else limit
            for name, limit in zip(_Limits._fields, self._limits)
        ]
        for key in (key for limit in limits if type(limit) is dict for key in limit if key not in lengths):
            raise ValueError(
                f"Batcher: its function gives a budget for {key!r}{where}, but there are lengths only for "
                f"{list(lengths)}. Name one of those, or add the key to the dict in Source(lengths=...)."
            )
        return _Limits(*limits)

    def _goes_by_epoch(self) -> bool:
        """Whether a limit is a function that can depend on the epoch."""
        named = [list(inspect.signature(limit).parameters)[:-1] for limit in self._limits if callable(limit)]
        return any(not names or "epoch" in names or "epoch_continuous" in names for names in named)

    def _holds(self, batch: Sequence[Mapping[str, int]]) -> bool:
        """Whether samples of these lengths are within the budgets that are not functions."""
        padded, _, packed = (None if callable(limit) else limit for limit in self._limits)
        frames = self._frames(batch)
        total = {key: sum(lengths.get(key, 0) for lengths in batch) for key in frames}
        return len(batch) == 1 or bool(_times(frames, padded, 1) and _times(total, packed, 1))

    def _frames(self, batch: Sequence[Mapping[str, int]]) -> dict[str, int]:
        """By key, the frames with padding that are counted for samples of these lengths."""
        keys = {key for lengths in batch for key, length in lengths.items() if length}
        return {key: len(batch) * self._rounded(key, max(lengths.get(key, 0) for lengths in batch)) for key in keys}


def _times(frames: Mapping[Any, int], budget: Any, most: float) -> float:
    """How many times the budget holds these frames, up to `most`."""
    for key, count in frames.items():
        limit = budget.get(key) if type(budget) is dict else budget
        if count and limit and limit // count < most:
            most = limit // count
    return most


def _check_limit(name: str, limit: Any, where: str = "") -> Any:
    """The limit in Python numbers, with None for no limit."""
    if limit is None or (name == "max_seqs" and is_number(limit) and limit == -1):
        return None
    if isinstance(limit, Mapping) and name in _BUDGETS:
        limits = {key: _check_limit(f"{name}[{key!r}]", entry, where) for key, entry in limit.items()}
        return {key: entry for key, entry in limits.items() if entry is not None}
    number = as_limit("Batcher", name, limit, where)
    return None if number == math.inf else int(number)


def _check_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(
            f"Batcher: the function for {name} must accept unknown keywords, since more may be added. "
            "Write it as def f(*, epoch_continuous, **kwargs)."
        )
    return function
