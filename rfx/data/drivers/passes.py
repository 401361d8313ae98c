"""The iterators of a pipeline. Each has its own position, so two never disturb each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..stages.base import Stage
from ..state.origins import Item, positions_in
from ..state.position import Held, Place, Position, place_at
from .deal import Deal
from .flow import Remaker, flow
from .inputs import Input
from .orders import Order


class Pass(Iterator[Any]):
    """One pass over an epoch. `next` is `fetch` and then `deliver`, and the state is that of the last delivery.

    After an exception in one sample, `fetch` goes on with the others. This class itself is a pass that was pickled.
    """

    #: Tells apart the loaders that share a pipeline.
    loader: int | None = None

    def __init__(self, start: Position, complete: bool = False) -> None:
        self.start, self.epoch = start, start.epoch
        #: Whether the last batch has been delivered.
        self.complete = complete
        self._delivered: Any = None
        self._first_due = True

    def __next__(self) -> Any:
        try:
            value, mark = self.fetch()
        except StopIteration:
            self.finish()
            raise
        self.deliver(mark)
        if self._first_due:  # `next(iter(pipeline))` is only a look, also if that batch is the last
            self.complete = self._first_due = False
        return value

    def fetch(self) -> tuple[Any, Any]:
        """The next batch, and the mark of the position behind it."""
        raise StopIteration

    def deliver(self, mark: Any) -> None:
        """Count all up to `mark` as done."""

    def finish(self) -> None:
        """Count the epoch as done."""

    def snapshot(self, mark: Any) -> Position:
        """The position at a mark, as a value that pickles."""
        return self.start

    def position(self) -> Position:
        return self.snapshot(self._delivered)


class PlannedPass(Pass):
    """A pass over a deal. A mark is the number of its steps that are done. `read` turns an order into a batch."""

    def __init__(self, start: Position, deal: Deal, rank: int, read: Callable[[Order], Any]) -> None:
        super().__init__(start)
        self.deal, self.rank, self._read = deal, rank if deal.rank is None else deal.rank, read
        self.step = deal.steps if start.ended else deal.step_after(start.places[0].count) or 0
        self._fetched = self._delivered = self.step

    def fetch(self) -> tuple[Any, int]:
        step = self._fetched
        if step >= self.deal.steps:
            raise StopIteration
        try:
            batch = self._read(self.deal[step * self.deal.ranks + self.rank])
        except Exception:  # not an interruption, after which the same batch is due
            self._fetched += 1
            raise
        self._fetched += 1
        return batch, step + 1

    def deliver(self, mark: int) -> None:
        self._delivered = self.step = mark
        self.complete = mark >= self.deal.steps

    def finish(self) -> None:
        self.deliver(self.deal.steps)

    def snapshot(self, mark: int) -> Position:
        places = [Place(count=self.deal.samples_before(mark)), *self.start.places[1:]]
        dealt = (self.deal.plan.draw, self.deal.plan.skipped) if places[0].count else None
        return replace(self.start, places=places, drained=mark >= self.deal.steps, dealt=dealt)


class FlowingPass(Pass):
    """A pass in which the stages from number `first` on see the data. `open_input` gives what comes before them."""

    def __init__(
        self, start: Position, stages: Sequence[Stage], first: int, open_input: Callable[[Position], Input], label: Any
    ) -> None:
        super().__init__(start)
        self._stages, self._first, self._open_input, self._label = stages, first, open_input, label
        self._input: Input | None = None
        self._held: list[Held] = []
        self._items: Iterator[Item] | None = None
        self._fetched: Any = None
        #: How far the pass had come at its last error, and whether it cannot go on.
        self._failed_at: Any = None
        self._dead = False

    def fetch(self) -> tuple[Any, Any]:
        if self._dead:
            raise StopIteration
        try:
            if self._items is None:
                self._items = self._connect()
            value = self._label(next(self._items)[1])
        except StopIteration:
            raise
        except Exception:
            # The generators are dead, but all that they knew is held. So new ones can go on, unless they get nowhere.
            source = self._input
            within = [(len(held.waiting), held.piece, held.count) for held in self._held]
            reached = source and (source.count, source.failures, source.drained, within)
            self._dead = reached is None or reached == self._failed_at
            self._items, self._failed_at = None, reached
            raise
        except BaseException:  # an interruption may have come at any line
            self._items = self._input = None
            raise
        self._fetched = self._mark()
        return value, self._fetched

    def deliver(self, mark: Any) -> None:
        self._delivered, self.complete = mark, bool(mark and mark[0])

    def finish(self) -> None:
        if self._dead:
            return
        if self._input:
            self._delivered = self._mark()
        self.complete = True

    def snapshot(self, mark: Any) -> Position:
        if mark is None:
            return self.start
        _, count, drained, fingerprints, failures, marks = mark
        places = [Place(count=count), *self.start.places[1 : self._first], *map(place_at, marks)]
        return replace(self.start, places=places, drained=drained, fingerprints=fingerprints, failures=failures)

    def _mark(self) -> tuple[Any, ...]:
        source = self._input
        assert source
        ended = source.drained and not any(held.waiting or held.cutting for held in self._held)
        marks = [held.mark() for held in self._held]
        return ended, source.count, source.drained, source.fingerprints, source.failures, marks

    def _connect(self) -> Iterator[Item]:
        if self._input is None:
            self._input, self._held = self._open(self.snapshot(self._fetched))
        else:
            self._held = [held.renumbered() for held in self._held]
        items = self._input.items()
        for stage, held in zip(self._stages[self._first :], self._held):
            stage._pipeline.stages[-1]._latest = held
            items = flow(stage, items, held, self.start)
        return items

    def _open(self, start: Position) -> tuple[Input, list[Held]]:
        """Read again what was waiting in the stages."""
        source, places = self._open_input(start), start.places[self._first :]
        cut = [place.cutting for place in places if place.cutting is not None]
        wanted = set(positions_in([*cut, *(origin for place in places for origin in place.waiting)]))
        make = Remaker(source.past(wanted), self._stages).item
        return source, [
            Held(place, map(make, place.waiting), None if place.cutting is None else make(place.cutting))
            for place in places
        ]
