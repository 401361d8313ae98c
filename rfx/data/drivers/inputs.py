"""What a pass reads before its first stage that sees data: a sequence, a stream, or the items of a plan.

An input's `items()` may be called again after an exception, and then goes on behind the item that failed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from .. import _hugging_face
from .._ruler import Ruler
from ..stages.source import Reader, Source, stamped
from ..state.fingerprints import PROBED, RECENT, Fingerprints
from ..state.origins import Item
from ..state.position import Position
from .deal import Deal
from .orders import OrderReader

_READ_AHEAD = 32
_END = object()


def other_order(owner: str) -> ValueError:
    return ValueError(
        f"{owner}: the dataset has other samples, or another order, than when the state was saved, so resuming would "
        "lose some and repeat others. Let its order depend on the epoch alone, or begin another epoch with "
        "set_epoch(). If only random augmentation differs, give each sample a key that stays, such as a seq_tag."
    )


class Input:
    """A worker's share is every `step`-th position from `first`. `count` of them have been read."""

    def __init__(self, reader: Reader, start: Position, length: int | None) -> None:
        self._reader, self._start, self._length = reader, start, length
        self._first, self._step = start.worker
        self._share = None if length is None else len(range(self._first, length, self._step))
        self._stamps = isinstance(reader, Source)
        self._ruler = Ruler("Source", reader._time_axes, [key for key in _arrays(reader) if key is not None])
        self.count, self.drained = start.places[0].count, start.drained
        self.fingerprints, self.failures = start.fingerprints, start.failures

    def past(self, wanted: Collection[int]) -> dict[int, Any]:
        """The items at these positions, which were read before the state was saved."""
        raise NotImplementedError

    def items(self) -> Iterator[Item]:
        raise NotImplementedError

    def _sample(self, value: Any, position: int, index: int) -> Any:
        if not self._stamps:
            return value
        stamps = {
            "epoch": self._start.epoch,
            "seq_idx": position,
            "dataset_idx": index,
            "num_seqs": -1 if self._length is None else self._length,
            "complete_frac": (position // self._step + 1) / self._share if self._share else -1.0,
        }
        sample = stamped(value, stamps)
        if self._reader._lengths:
            self._reader._lengths.check(sample, index, self._ruler.lengths(sample, index))
        return sample


def _arrays(reader: Reader) -> Collection[str | None]:
    return reader._lengths.arrays if reader._lengths else ()


class Indexed(Input):
    def __init__(self, reader: Reader, start: Position) -> None:
        reader._open(start.epoch)
        self._order = reader._order(start.epoch)
        super().__init__(reader, start, len(self._order))

    def past(self, wanted: Collection[int]) -> dict[int, Any]:
        if self.fingerprints and not self._start.ended:
            indices = {place: int(self._order[self._first + place * self._step]) for place in self.fingerprints}
            check_order(self._reader, self.fingerprints, indices)
        positions = sorted(wanted)
        indices = {position: int(self._order[position]) for position in positions}
        values = self._reader._values(list(indices.values()))
        return {at: self._sample(value, at, indices[at]) for at, value in zip(positions, values)}

    def items(self) -> Iterator[Item]:
        dataset, in_batches, ahead = self._reader._dataset, self._reader._in_batches, dict[int, Any]()
        place, share = self.count, self._share
        rest = slice(self._first + place * self._step, 0 if self.drained else None, self._step)
        for position, index in zip(range(len(self._order))[rest], map(int, self._order[rest])):
            if in_batches and index not in ahead:
                ahead = self._read_ahead(position)
            self.count = place + 1
            self.drained = place + 1 == share
            value = ahead.pop(index) if ahead else dataset[index]
            if place in PROBED or not place % RECENT:
                self.fingerprints = self.fingerprints.up_to(place, value)
            yield position, self._sample(value, position, index) if self._stamps else value
            place += 1
        self.drained = True

    def _read_ahead(self, position: int) -> dict[int, Any]:
        indices = list(map(int, self._order[position :: self._step][:_READ_AHEAD]))
        try:
            return dict(zip(indices, self._reader._values(indices)))
        except Exception:  # read alone, only the damaged sample fails
            return {}


def fingerprints_of(reader: Reader, indices: dict[int, int]) -> Fingerprints:
    """Of the samples with these indices, by their places."""
    found = Fingerprints()
    for place, index in sorted(indices.items()):
        try:
            found = found.up_to(place, reader._dataset[index])
        except Exception:  # a damaged sample raises when its turn comes
            continue
    return found


def check_order(reader: Reader, saved: Fingerprints, indices: dict[int, int]) -> None:
    found = fingerprints_of(reader, indices)
    # What differs between two readings of one sample is noise.
    if not saved.agrees(found) and not saved.agrees(found, found.differences(fingerprints_of(reader, indices))):
        raise other_order(reader._owner)


class Streamed(Input):
    def __init__(self, reader: Reader, start: Position, around: Callable[[Any], Iterable[Any]] | None) -> None:
        reader._open(start.epoch, start.old_defaults)
        super().__init__(reader, start, reader._length())
        stream = reader._dataset
        if _hugging_face.is_stream(stream):
            stream = _hugging_face.stream_in_epoch(stream, start.epoch - (0 if start.from_format_1 else 1))
        self._stream = iter(around(stream) if around else stream)
        #: How many items the stream has been asked for.
        self._asked = 0

    def past(self, wanted: Collection[int]) -> dict[int, Any]:
        if self._start.ended:
            return {}
        read, found = {}, Fingerprints()
        for place in range(self.count):
            position = self._first + place * self._step
            value = self._advance_to(position)
            if value is _END:
                raise ValueError(
                    f"{self._reader._owner}: the loaded state had read {self.count} items, but the input ends before "
                    "that. It must give the same items as when the state was saved."
                )
            if place in self.fingerprints:
                found = found.up_to(place, value)
            if position in wanted:
                read[position] = self._sample(value, position, position)
        if not self.fingerprints.agrees(found):
            raise other_order(self._reader._owner)
        return read

    def items(self) -> Iterator[Item]:
        while not self.drained:
            place = self.count
            position = self._first + place * self._step
            try:
                value = self._advance_to(position)
            except Exception:
                if not self.drained:
                    self.failures += (self._asked - 1,)
                raise
            finally:
                self.count += self._asked > position
            if value is _END:
                return
            if place in PROBED or not place % RECENT:
                self.fingerprints = self.fingerprints.up_to(place, value)
            yield position, self._sample(value, position, position)

    def _advance_to(self, position: int) -> Any:
        value = _END
        while self._asked <= position:
            self._asked += 1
            if self._asked - 1 in self.failures:
                self._fail_again()
                value = None
            elif (value := next(self._stream, _END)) is _END:
                self._asked -= 1
                self._end()
                break
            if self._stamps and self._length is not None and self._asked > self._length:
                self._end()
        return value

    def _fail_again(self) -> None:
        """Go past an error that the run which saved the state went past. Without it, the places would be unsure."""
        try:
            next(self._stream, None)
        except Exception:
            return
        raise other_order(self._reader._owner)

    def _end(self) -> None:
        self.drained = True
        if self._asked - 1 in self.failures and self._asked != self._length:
            raise ValueError(
                f"{self._reader._owner}: the stream ended at the error in its item {self._asked - 1}, as a generator "
                "does, so any later samples are missing from this epoch. "
                "Catch the error inside it, or decode in a Map."
            )
        if self._stamps and self._length not in (None, self._asked):
            gave = "more" if self._asked > (self._length or 0) else self._asked
            raise ValueError(
                f"Source: the dataset's length is {self._length}, but it gave {gave} samples, so the progress would be "
                "wrong. Correct its __len__, or remove it."
            )


class Planned(Input):
    """This rank's items of a plan."""

    def __init__(self, reader: Reader, start: Position, deal: Deal, orders: OrderReader) -> None:
        super().__init__(reader, start, deal.steps)
        self._deal, self._orders = deal, orders

    def past(self, wanted: Collection[int]) -> dict[int, Any]:
        return {step: self._read(step) for step in sorted(wanted)}

    def items(self) -> Iterator[Item]:
        for step in () if self.drained else range(self._first, self._deal.steps, self._step)[self.count :]:
            self.count += 1
            self.drained = self.count == self._share
            yield step, self._read(step)
        self.drained = True

    def _read(self, step: int) -> Any:
        return self._orders.read(self._deal[step * self._deal.ranks + (self._deal.rank or 0)])
