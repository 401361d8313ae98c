"""Which epoch a loader gives next, between what its user sets, what a trainer sets, and a state that was loaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rfx.data.pipeline import Pipeline, check_int

if TYPE_CHECKING:
    from .base import Batches


class Epochs:
    """Shared by a loader and all that a trainer builds from its parts.

    A user sets the pipeline's own epoch. A trainer counts from 0, and accelerate and Fabric do so anew in each run. So
    a trainer's number only says how far to go from `first`, and its first one after a load means the loaded epoch.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        #: The pipeline's epoch that a trainer calls 0.
        self.first = 1
        #: What the trainer and the user have set since the latest pass began.
        self.number: int | None = None
        self.asked: int | None = None
        #: Set by `for_lightning`: the number that the trainer is about to set.
        self.coming: Callable[[], int | None] = lambda: None
        #: Whether the loader's latest loaded state is from the end of an epoch.
        self.ended = False
        #: Whether the trainer keeps one batch in hand.
        self.ahead = False
        #: The trainer's number for the latest pass since a load, and whether more than a look was taken at it.
        self.latest: int | None = None
        self.used = False
        #: Whether the latest pass was the rest of an epoch that had begun on another number of ranks.
        self.dealt_anew = False
        self._main: Callable[[], Batches | None] = lambda: None
        self._again = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.pipeline,)  # a worker's copy needs no more

    @property
    def main(self) -> Batches | None:
        """The iterator that the state reports on, while someone holds it."""
        return self._main()

    def set_by_user(self, epoch: int) -> None:
        epoch = check_int("data_loader.set_epoch", "epoch", epoch, minimum=0)
        if (main := self.main) and main.waits_for_epoch:
            main.expect(epoch)
        else:
            self.pipeline.set_epoch(epoch)
            self.asked = epoch

    def set_by_trainer(self, number: int) -> None:
        number = check_int("data_loader: set_epoch", "epoch", number, minimum=0)
        pipeline, main = self.pipeline, self.main
        # Fabric counts every iter(), also one that only looked at a batch.
        unplaced = self.latest is None or (self.latest == 0 and not self.used)
        if pipeline.resuming and unplaced and not ((pipeline.complete or self.ended) and number >= pipeline.epoch):
            self.first = pipeline.epoch - number
        if self.dealt_anew and pipeline.resuming and not unplaced and number != self.latest:
            raise ValueError(
                f"data_loader: the trainer has ended epoch {pipeline.epoch} before its last batch, as Lightning does if "
                "it resumes within an epoch on more ranks. Resume on as many as before, or from the end of an epoch."
            )
        if main and main.is_early:
            main.take_back(number)
            main.expect(self.first + number)
        # The same epoch once more, beside a running pass, is a validation on the loader that trains.
        self._again = bool(main and (main.number == number if main.started else pipeline.resuming))
        if not (self._again and main and main.started):
            pipeline.set_epoch(self.first + number)
            self.number = number

    def loaded(self, *, ended: bool) -> None:
        self.ended, self.dealt_anew = ended, False
        self.number = self.asked = self.latest = None
        self._main, self._again = lambda: None, False

    def admit(self, batches: Batches) -> bool:
        """Whether a new iterator is the one that the state reports on."""
        again, self._again = self._again, False
        if not again:
            self._main = weakref.ref(batches)
        return not again

    def going_on(self) -> None:
        """The main iterator was asked for a batch, so nothing else is about to start."""
        self._again = False

    def begin(self, *, own: bool) -> int | None:
        """Settle the epoch of the pass that starts now, and return the trainer's number for it, if there is one."""
        # Fabric sets its count within iter(), after the user. A rebuilt loader is resumed by the trainer's count alone.
        if own and self.asked is not None and self.number is not None:
            self.first = self.asked - self.number
            self.pipeline.set_epoch(self.asked)
        self.latest, self.used = self.number, not own
        self.number = self.asked = None
        return self.latest
