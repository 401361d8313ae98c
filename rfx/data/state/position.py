"""Where a pipeline stands within an epoch.

A state may be asked for while the stages are half way to the next batch: by a signal handler, or after an exception.
Copying all buffers at each batch would cost as much as they hold. So a stage's `Held` logs what leaves it, and a *mark*
is a place in that log, from which the `Place` at that moment can be worked out later.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .fingerprints import Fingerprints
from .origins import Item, Origin


class Tally(NamedTuple):
    dropped_samples: int = 0
    dropped_batches: int = 0
    cut_samples: int = 0


@dataclass(frozen=True)
class Place:
    """Where one stage stands."""

    #: The items that wait in it, in the order of their arrival.
    waiting: Sequence[Origin] = ()
    #: For each waiting sample, the values that leave in the order in which they came.
    queue: Sequence[dict[str, Any]] = ()
    #: The sample that is being cut, and the number of its next piece.
    cutting: Origin | None = None
    piece: int = 0
    #: How many items have left. For the first stage of a planned pipeline: how many samples, on all ranks together.
    count: int = 0
    tally: Tally = Tally()


@dataclass(frozen=True)
class Position:
    """Where all stages stand."""

    epoch: int
    places: Sequence[Place]
    #: (index, count) of the loader worker whose pass this is.
    worker: tuple[int, int] = (0, 1)
    #: Whether the input has been read to its end.
    drained: bool = False
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    #: The positions at which a stream raised, and the pass went on.
    failures: tuple[int, ...] = ()
    #: Of a planned pipeline: which draw of the epoch it is, and from which of its samples on the batches were dealt.
    dealt: tuple[int, int] | None = None
    #: Whether the epoch began under format 1, when a Hugging Face stream was one epoch ahead.
    from_format_1: bool = False
    #: Whether it began under the defaults that `migrations` lists. It then ends so too.
    old_defaults: bool = False
    #: If a loader's workers run the pass: where they stand, as JSON data. The `places` are then empty.
    workers: Any = None
    #: `Pipeline.note`, when the position was saved.
    note: Any = None

    def for_stages(self, count: int) -> Position:
        """The same for a planned pipeline that has gained or lost its last Shard."""
        return replace(self, places=[*self.places, Place()][:count])

    @property
    def started(self) -> bool:
        return self.places[0].count > 0 or self.workers is not None

    @property
    def ended(self) -> bool:
        return self.drained and not any(place.waiting or place.cutting is not None for place in self.places)


class _Log(list[tuple[Sequence[int], Sequence[Origin]]]):
    """What left between two marks. Only marks refer to old logs, so those go when the marks go."""

    later: _Log | None = None


class Held:
    """What one stage holds during a pass. It is up to date whenever the stage yields."""

    def __init__(self, place: Place, waiting: Iterable[Item] = (), cutting: Item | None = None) -> None:
        #: By the number of their arrival.
        self.waiting = dict(enumerate(waiting))
        self.arrived = len(self.waiting)
        self.queue, self._head = list(place.queue), 0
        self.cutting, self.piece, self.count, self.tally = cutting, place.piece, place.count, place.tally
        self._log = _Log()

    def add(self, item: Item) -> None:
        self.waiting[self.arrived] = item
        self.arrived += 1

    def take(self, numbers: Sequence[int]) -> tuple[list[Origin], list[Any]]:
        waiting, values = self.waiting, []
        origins: list[Origin] = []
        self._log.append((numbers, origins))
        for number in numbers:
            origin, value = waiting[number]
            origins.append(origin)  # first, so that it is in one place or the other at any moment
            values.append(value)
            del waiting[number]
        return origins, values

    def dequeue(self, count: int) -> list[dict[str, Any]]:
        values = self.queue[self._head : self._head + count]
        self._head += count
        if 2 * self._head > len(self.queue):
            self.queue, self._head = self.queue[self._head :], 0  # a new list, since marks refer to the old one
        return values

    def raise_last(self, progress: float | None) -> None:
        """Let the newest waiting sample report the progress of a dropped one."""
        if progress is not None and len(self.queue) > self._head:
            self.queue[-1] = {"complete_frac": progress}

    def renumbered(self) -> Held:
        """The same, for a rule that starts anew."""
        place = Place((), self.queue[self._head :], None, self.piece, self.count, self.tally)
        return Held(place, self.waiting.values(), self.cutting)

    def mark(self) -> tuple[Any, ...]:
        if self._log:
            self._log.later = self._log = _Log()
        queue, cutting = self.queue, self.cutting and self.cutting[0]
        rest = cutting, self.piece, self.count, self.tally
        return self, self.arrived, self._log, (queue, self._head, len(queue), queue[-1:]), rest


def place_at(mark: tuple[Any, ...]) -> Place:
    held, arrived, log, (queue, head, end, last), rest = mark
    origins = {number: item[0] for number, item in held.waiting.copy().items()}
    while log is not None:
        for numbers, gone in log:
            origins.update(zip(numbers, gone))
        log = log.later
    waiting = [origins[number] for number in sorted(origins) if number < arrived]
    return Place(waiting, queue[head : end - 1] + last if end > head else [], *rest)
