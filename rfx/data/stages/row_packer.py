"""The stage that fills rows of a fixed length with whole samples."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from .._samples import Sample, check_int
from .base import Arrivals
from .cutting import Limited, Overlong


class RowPacker(Limited):
    """Fill rows of a fixed `length` with whole samples, and yield a list of samples for every `rows` rows.

    Each sample gets a `row_idx`, by which `collate_rows` lays it out. The last list of an epoch may have fewer rows.

    Of `buffer_size` waiting samples, the oldest opens a row. Then the longest that fits is added, until none does or
    the row has `max_seqs` samples, where each piece of a split sample counts as one. With `buffer_size=1` the samples
    keep their order. All sequences of a sample must have one length, unless `length_key` names the one that counts.

    | `overlong` | A sample that is too long | Counted in |
    |---|---|---|
    | `"error"` | is an error | |
    | `"split"` | is cut into full pieces and a rest; every sample then has a `chunk_idx` | `split_samples` |
    | `"truncate"` | keeps its first frames | `truncated_samples` |
    | `"drop"` | is left out | `dropped_samples` |

    With a `length_key`, the sequences that are as long as that one are cut with it, and the others stay whole. It is an
    error if a key matches by chance that had another length in an earlier sample. Use a `Chunker` for such data.

    >>> from rfx.data import RowPacker
    >>> samples = [{"x": [0] * n} for n in (3, 4, 2, 1, 5)]
    >>> [[(s["row_idx"], len(s["x"])) for s in batch] for batch in RowPacker(samples, length=5, rows=2)]
    [[(0, 3), (0, 2), (1, 4), (1, 1)], [(0, 5)]]
    >>> [[len(s["x"]) for s in batch] for batch in RowPacker(samples, length=20, max_seqs=2)]
    [[3, 5], [4, 2], [1]]
    """

    _name = "RowPacker"
    _yields = "rows"

    def __init__(
        self,
        samples: Iterable[Sample],
        *,
        length: int,
        rows: int = 1,
        buffer_size: int = 1000,
        overlong: str = "error",
        length_key: str | None = None,
        max_seqs: int | None = None,
    ) -> None:
        self._length = check_int("RowPacker", "length", length)
        self._rows = check_int("RowPacker", "rows", rows)
        self._size = check_int("RowPacker", "buffer_size", buffer_size)
        self._cut = Overlong("RowPacker", overlong, key=length_key, limit=self._length, remedy="a greater length")
        self._key = length_key
        self._keys, self._every = ([], True) if length_key is None else ([length_key], False)
        sizes = {"length": self._length, "rows": self._rows, "buffer_size": self._size}
        if max_seqs is not None:  # saved states and pickles from before this option have no entry for it
            sizes["max_seqs"] = check_int("RowPacker", "max_seqs", max_seqs)
        super().__init__(samples, **sizes, overlong=overlong, length_key=length_key)

    def _rule(self, arrivals: Arrivals) -> Iterator[list[list[int]]]:
        rows = _best_fit(arrivals.lengths(self._key), self._length, self._size, self._arguments.get("max_seqs"))
        while batch := list(islice(rows, self._rows)):
            yield batch


def _best_fit(lengths: Iterator[int], room: int, buffer_size: int, max_seqs: int | None) -> Iterator[list[int]]:
    """Rows, as the numbers of their samples. Of several samples of one length, the oldest goes first."""
    coming = enumerate(lengths)
    waiting: dict[int, int] = {}
    by_length: dict[int, deque[int]] = {}
    distinct: list[int] = []  # sorted

    def admit(number: int, length: int) -> None:
        waiting[number] = length
        if length in by_length:
            by_length[length].append(number)
        else:
            by_length[length] = deque([number])
            insort(distinct, length)

    for arrival in islice(coming, buffer_size):
        admit(*arrival)
    oldest = 0
    while waiting:
        while oldest not in waiting:
            oldest += 1
        row: list[int] = []
        left, place = room, bisect_left(distinct, waiting[oldest])
        while place >= 0 and len(row) != max_seqs:
            alike = by_length[distinct[place]]
            row.append(alike.popleft())
            left -= waiting.pop(row[-1])
            if not alike:
                del by_length[distinct.pop(place)]
            for arrival in coming:
                admit(*arrival)
                break
            place = bisect_right(distinct, left) - 1
        yield row
