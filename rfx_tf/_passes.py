"""Passes over a pipeline for a consumer such as Keras's `fit`, which sets no epoch and expects all to be as long."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rfx.data.pipeline import Pass, Pipeline

_CUT = (
    "rfx_tf.dataset: a pass was stopped before the end of its epoch, as Keras stops one that is longer than its first. "
    "The other samples were left out. Give the pipeline Source(dataset, lengths=...) and fixed limits, so that all "
    "epochs are as long, or pass advance_epoch=True, which gives those samples in the next pass."
)


class Epoch:
    """A pass of the pipeline that has its next batch in hand, and so knows whether there is one."""

    def __init__(self, run: Pass) -> None:
        self.run = run
        self.coming = self._fetch()

    def deliver(self) -> None:
        """Count the batch in hand as done."""
        assert self.coming
        mark, self.coming = self.coming[1], self._fetch()
        self.run.deliver(mark)
        if self.coming is None:
            self.run.finish()

    def _fetch(self) -> tuple[Any, Any] | None:
        try:
            return self.run.fetch()
        except StopIteration:
            return None


class Passes:
    """With lengths, each pass has the same number of `steps`, but for one that resumes within an epoch."""

    def __init__(self, pipeline: Pipeline, advance: bool | None) -> None:
        self._pipeline, self._advance = pipeline, advance
        self.steps = pipeline.steps() if pipeline.planned and not pipeline.uneven else None
        #: An epoch that was begun for a look at its first batch, since the data can be read only once.
        self._begun: Epoch | None = None
        #: Without `steps`, Keras takes one more than its first pass had.
        self._shortest = math.inf
        #: An epoch that was stopped so. With `advance`, any that was stopped after more than a look at one batch.
        self._cut: Epoch | None = None

    def first_batch(self) -> Any:
        """None if there is none. The pipeline's position stays as it is."""
        if not isinstance(self._pipeline.dataset, Iterator):
            return next(self._pipeline.at(self._pipeline.epoch).begin(), None)
        self._begun = Epoch(self._pipeline.begin())
        return self._begun.coming and self._begun.coming[0]

    def one(self, prepare: Callable[[int, Any], Any]) -> Iterator[Any]:
        """What `prepare` makes of each batch of a pass and its number. A batch counts as done once that is made."""
        count = 0
        for epoch in self._epochs():
            while epoch.coming:
                element = prepare(count, epoch.coming[0])
                epoch.deliver()
                count += 1
                if count == 1 != self.steps:  # it may be only a look, which must not use up a loaded epoch's last batch
                    epoch.run.complete = False
                if count == self.steps and epoch.coming:
                    raise ValueError(
                        f"rfx_tf.dataset: the loaded state leaves more than the {count} steps of an epoch. "
                        "Finish that epoch on the pipeline itself, or start another with set_epoch()."
                    )
                is_cut = count > 1 if self._advance else self.steps is None and count > self._shortest
                self._cut = epoch if epoch.coming and is_cut else None
                try:
                    yield element
                except GeneratorExit:
                    if self._cut is epoch and not self._advance:  # after the last epoch, nothing could raise
                        warnings.warn(_CUT, stacklevel=1)
                    raise
            epoch.run.finish()
        self._shortest = min(self._shortest, count)

    def _epochs(self) -> Iterator[Epoch]:
        pipeline, cut, begun = self._pipeline, self._cut, self._begun
        self._cut = self._begun = None
        if cut and self._advance and cut.run is pipeline.latest:
            yield cut
            if self.steps:
                return
        elif cut and not self._advance and not pipeline.resuming:
            raise ValueError(_CUT)
        if self._advance and pipeline.complete:
            pipeline.set_epoch(pipeline.epoch + 1)
        elif self._advance is False and pipeline.complete:
            pipeline.set_epoch(pipeline.epoch)
        yield begun or Epoch(pipeline.begin(steps=self.steps))
