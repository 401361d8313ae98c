"""What becomes of a long sample: the Chunker, and the `overlong` of the stages that have a limit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from .._ruler import aligned
from .._samples import Sample, check_ints, describe
from .base import Stage

#: By key, the length of one sample or an array with those of many.
AnyLengths = Mapping[Any, Any]
_OVERLONG = ("error", "split", "truncate", "drop")
#: A key that is framed from another, by windows of 50 ms every 12.5 ms, ends up to so many of its frames early.
_FRAMING = 4


class Cut:
    """A rule that gives each long sample some number of pieces. It works on ints and on arrays of them alike."""

    #: The longest that a piece may be: in every key, or in some.
    size: int | dict[str, int]
    #: Whether each piece gets a `chunk_idx`.
    numbers_pieces = True
    #: If other sequences are cut for having the length of one key, that key.
    leading_key: str | None = None

    def is_long(self, lengths: AnyLengths) -> Any:
        """A sample that is not stays whole, and the other methods are not asked."""
        long, size = False, self.size
        for key in lengths if isinstance(size, int) else size:
            long |= lengths[key] > (size if isinstance(size, int) else size[key])
        return long

    def windows(self, lengths: AnyLengths) -> dict[Any, tuple[Any, Any]]:
        """For each key the `(size, step)` of its pieces. One with a step of 0 stays whole."""
        raise NotImplementedError

    def count(self, lengths: AnyLengths) -> Any:
        raise NotImplementedError

    def checked(self, lengths: Mapping[str, int], sample: Sample, position: int) -> Mapping[str, int]:
        """Refuse one long sample if it cannot be cut, or give those of its lengths that the cut goes by."""
        raise NotImplementedError


class Chunker(Stage[Sample]):
    """Cut each sample into chunks of at most `size` frames, one every `step` frames, until one reaches the end.

    `step` defaults to `size`. Each chunk has its sample's metadata and a `chunk_idx`. A list such as words is cut along
    with a sequence of the same length.

    - With ints, every sequence is cut, and their lengths may differ by at most 1.
    - With dicts, such as `{"audio": 16_000, "labels": 100}`, only those keys are cut, and each chunk has the others
      whole. The keys must give the same number of chunks, or end within a few frames of the coarsest one, as the labels
      of overlapping windows do.

    >>> from rfx.data import Chunker
    >>> [chunk["x"] for chunk in Chunker([{"x": [1, 2, 3, 4, 5, 6]}], size=3, step=2)]
    [[1, 2, 3], [3, 4, 5], [5, 6]]
    """

    _name = "Chunker"

    def __init__(
        self, samples: Iterable[Sample], *, size: int | Mapping[str, int], step: int | Mapping[str, int] | None = None
    ) -> None:
        size = check_ints("Chunker", "size", size)
        step = size if step is None else check_ints("Chunker", "step", step)
        if size == {}:
            raise ValueError("Chunker: size names no key. Give an int, or a size for each key to cut.")
        if isinstance(size, dict) and isinstance(step, dict):
            for key in step:
                if key not in size:
                    raise ValueError(f"Chunker: step names the key {key!r}, but size has only {list(size)}.")
        self._cut = _Chunks(size, step)
        self._keys = [key for each in (size, step) if isinstance(each, dict) for key in each]
        self._every = isinstance(size, int)
        super().__init__(samples, size=size, step=step)


class _Chunks(Cut):
    def __init__(self, size: int | dict[str, int], step: int | dict[str, int]) -> None:
        self.size, self._step = size, step

    def windows(self, lengths: AnyLengths) -> dict[Any, tuple[Any, Any]]:
        sizes = self.size if isinstance(self.size, dict) else dict.fromkeys(lengths, self.size)
        steps = self._step if isinstance(self._step, dict) else dict.fromkeys(sizes, self._step)
        return {key: (size, steps.get(key, size)) for key, size in sizes.items()}

    def count(self, lengths: AnyLengths) -> Any:
        return reduce(np.maximum, self._counts(lengths).values())

    def _counts(self, lengths: AnyLengths) -> dict[Any, Any]:
        """Chunks go on until one reaches the end, and none but the first starts at or beyond it."""
        return {
            key: np.maximum(1, np.minimum(1 - (size - lengths[key]) // step, -(-lengths[key] // step)))
            for key, (size, step) in self.windows(lengths).items()
        }

    def checked(self, lengths: Mapping[str, int], sample: Sample, position: int) -> Mapping[str, int]:
        if isinstance(self.size, int):
            lengths = aligned(lengths, sample, self.size)
        steps = {key: step for key, (_, step) in self.windows(lengths).items() if lengths[key]}
        if len(steps) == 1:
            return lengths
        counts = {key: int(count) for key, count in self._counts(lengths).items() if key in steps}
        coarsest = min(steps.values())
        ends = [lengths[key] * coarsest / step for key, step in steps.items()]  # in frames of the coarsest key
        if coarsest == max(steps.values()):
            # Under one size for all, nothing says that a sequence of another length runs along the same time.
            fits = max(ends) - min(ends) <= 1 or (isinstance(self.size, dict) and len(set(counts.values())) == 1)
        else:
            fits = max(ends) - min(ends) <= max(1, min(_FRAMING, coarsest / 2)) or len(set(counts.values())) == 1
        if not fits:
            found = ", ".join(f"{count} of {key!r} (length {lengths[key]})" for key, count in counts.items())
            problem = "give different numbers of chunks" if len(set(counts.values())) > 1 else "do not end together"
            raise ValueError(
                f"Chunker: the keys of {describe(sample, position)} {problem}: {found}. "
                "Give size and step per key, in proportion to the lengths, and leave out keys that stay whole."
            )
        return lengths


class Overlong(Cut):
    """For a stage that takes no more than `limit` frames of `key`. `remedy` is how to raise that limit."""

    def __init__(self, owner: str, policy: str, *, key: str | None, limit: int, remedy: str) -> None:
        if policy not in _OVERLONG:
            raise ValueError(f"{owner}: overlong must be one of {list(_OVERLONG)}, got {policy!r}.")
        self._owner, self._key, self._limit, self._remedy = owner, key, limit, remedy
        self.policy, self.numbers_pieces = policy, policy == "split"
        self.size = limit if key is None else {key: limit}
        self.leading_key = key if policy in ("split", "truncate") else None

    def _length(self, lengths: AnyLengths) -> Any:
        return reduce(np.maximum, lengths.values()) if self._key is None else lengths[self._key]

    def windows(self, lengths: AnyLengths) -> dict[Any, tuple[Any, Any]]:
        """Sequences of another length than the one that counts stay whole."""
        length = self._length(lengths)
        return {key: (self._limit, self._limit * (each == length)) for key, each in lengths.items()}

    def count(self, lengths: AnyLengths) -> Any:
        return -(-self._length(lengths) // self._limit) if self.policy == "split" else int(self.policy != "drop")

    def checked(self, lengths: Mapping[str, int], sample: Sample, position: int) -> Mapping[str, int]:
        if self._key is None:
            lengths = aligned(lengths, sample, self._limit)
            single_length(self._owner, lengths, sample, position)
        if self.policy == "error":
            raise ValueError(
                f"{self._owner}: {describe(sample, position)} has the length {self._length(lengths)}, but at most "
                f"{self._limit} fits. Pass overlong='split', 'truncate' or 'drop', or {self._remedy}."
            )
        return lengths


def single_length(owner: str, lengths: Mapping[str, int], sample: Sample, position: int) -> int:
    if len(distinct := set(lengths.values())) == 1:
        return distinct.pop()
    name = describe(sample, position)
    if not lengths:
        raise ValueError(f"{owner}: {name} has no sequence. Give it an array or a list of numbers.")
    raise ValueError(
        f"{owner}: the sequences of {name} differ in length: {lengths}. Name the one that counts as length_key."
    )


class Limited(Stage[list[Sample]]):
    """A stage with an `overlong`."""

    _cut: Overlong

    @property
    def dropped_samples(self) -> int:
        """How many samples the latest pass has dropped as too long."""
        return self._tally.dropped_samples

    @property
    def split_samples(self) -> int:
        """How many samples the latest pass has split."""
        return self._tally.cut_samples if self._cut.policy == "split" else 0

    @property
    def truncated_samples(self) -> int:
        """How many samples the latest pass has truncated."""
        return self._tally.cut_samples if self._cut.policy == "truncate" else 0
