"""Passes over a pipeline, for a consumer that can only iterate and never sets an epoch."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import Any

from ._fitting import fitted_steps
from ._stage import Stage
from ._state import Mark, Pass

#: A batch, and the mark to store in that pass's `delivered` once the user gets it.
Step = tuple[Any, Pass, Mark]


def one_pass(pipeline: Stage, fitted: int = 0) -> Iterator[Step]:
    current = pipeline._begin(fitted)
    for batch, mark in pipeline._marked(current):
        yield batch, current, mark
    current.delivered = current.mark()


class Advancing:
    """Each iterator goes on where the last one stopped, into the next epoch, unless the user has set another.

    Keras takes as many steps in each epoch as in its first. With lengths, every epoch is fitted to that. Without, what
    it leaves of one epoch comes at the start of the next pass.
    """

    def __init__(self, pipeline: Stage) -> None:
        self._pipeline = pipeline
        self.steps = fitted_steps(pipeline, 1) if pipeline._is_planned() else None
        self._current: Pass | None = None
        self._coming: Iterator[Step | None] = iter(())
        self._unfinished = False
        self._glimpsed: Step | None = None

    def _endless(self) -> Iterator[Step | None]:
        """With a None after each epoch."""
        while True:
            try:
                for step in one_pass(self._pipeline, 0 if self.steps is None else 1):
                    self._current = step[1]
                    yield step
            except Exception:
                self._current = None  # this generator is dead, so the next pass needs another
                raise
            self._current = self._pipeline._pass
            yield None
            self._pipeline._enter(self._pipeline.epoch + 1)

    def __iter__(self) -> Iterator[Step]:
        if self._current is None or self._current is not self._pipeline._pass:
            self._coming, self._unfinished, self._glimpsed = self._endless(), False, None
        # Keras looks at one batch to build its model. A pass that took no more does not count.
        steps: Iterator[Any] = chain([self._glimpsed] if self._glimpsed else [], self._coming)
        if self.steps is None:
            steps = chain(*(takewhile(bool, steps) for _ in range(2 if self._unfinished else 1)))
        else:
            steps = islice(filter(None, steps), self.steps)
        for number, step in enumerate(steps):
            self._glimpsed = step if number == 0 and self.steps != 1 else None
            self._unfinished = self._unfinished or number > 0
            yield step
        self._unfinished, self._glimpsed = False, None
