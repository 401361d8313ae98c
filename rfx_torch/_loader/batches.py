"""A loader's iterator, which tells the pipeline's pass what the loop has received. `epochs` explains its words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from rfx.data.pipeline import Pass

if TYPE_CHECKING:
    from .base import Loader, Step
    from .epochs import Epochs


def world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


class Batches(Iterator[Any]):
    """It starts with the first batch. It is no generator, so that it goes on after an exception, as torch's does."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._pipeline = loader, loader.dataset.pipeline
        self._epochs: Epochs = loader.dataset.epochs
        self._steps: Iterator[Step] = iter(())
        self._count, self._in_hand = 0, None
        self.run: Any = None
        self.number: int | None = None
        self.leads = False
        #: Whether it has no len(), and was asked for a batch just once, before any number.
        self.is_early = False
        self._is_reported = self._epochs.admit(self)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        if self.run is None:
            self._start()
        elif self.is_early:
            self._catch_up()
        try:
            step = next(self._steps)
        except StopIteration:
            self._steps = iter(())
            self.run.finish()
            if self.is_early and self._is_reported:  # a wrapper drops it now, before Lightning's number comes
                self._epochs.held = lambda: self
            raise
        self._count += 1
        self._epochs.is_used |= self._count > 1 and self._is_reported
        if not self._epochs.is_ahead or self.number is None:
            self.run.deliver(step.mark)
        elif self._count > 1:  # the batch in the trainer's hand has not been trained on
            self.run.deliver(self._in_hand)
        self._in_hand = step.mark
        if self._count == 1:  # it may be only a look, which must not use up the last batch of a loaded epoch
            self.run.complete = False
        return step.batch

    def lead(self, number: int) -> None:
        """The number has come after this iterator was made."""
        self.number, self.leads = number, True
        if self.is_early:  # take back its first batch, which is still in the trainer's hand
            self._pipeline.report_on(Pass(self.run.start))
        self._epochs.set_epoch(number)
        if self.is_early and not self._count:  # Lightning has seen the end, and will not ask again
            self._check_epoch()

    def _start(self) -> None:
        epochs, pipeline = self._epochs, self._pipeline
        if not self._is_reported:
            self.run, self._steps = self._loader._begin(pipeline.at(pipeline.epoch))
            return
        if epochs.number is None and (coming := epochs.coming()) is not None:
            pipeline.set_epoch(max(epochs.epoch_of(coming), pipeline.epoch if pipeline.resuming else 0))
        ranks = self._checked_ranks()
        self.run, self._steps = self._loader._begin(pipeline)
        self.number = epochs.settle(self.run, ranks)
        self.is_early = self.number is None and not (pipeline.planned and not pipeline.scheduled)

    def _catch_up(self) -> None:
        """Go on with a pass that began before any number."""
        if self.leads:
            self._check_epoch()
            self._epochs.settle(self.run, self._checked_ranks())
            self._pipeline.report_on(self.run)
            self._epochs.is_ahead = True
        self.is_early = False

    def _check_epoch(self) -> None:
        if self._pipeline.epoch != self.run.epoch:
            raise ValueError(
                f"data_loader: epoch {self._pipeline.epoch} was set after epoch {self.run.epoch} had begun, since "
                "Lightning takes the first batch of a loader without a len() before it sets the epoch. Pass "
                "rfx_torch.for_lightning(loader, trainer) to fit(), and leave set_epoch to it."
            )

    def _checked_ranks(self) -> int:
        """A loop of the user's may run on one rank alone. A trainer does not, and a loop from epoch 0 may be one."""
        pipeline, ranks = self._pipeline, self._loader._ranks()
        if not ranks and world_size() > 1 and (self._epochs.number is not None or pipeline.epoch == 0):
            raise ValueError(
                f"data_loader: each of the {world_size()} ranks would get all batches, since neither the pipeline nor "
                "the trainer divides them. End the pipeline with Shard(batches, rank=..., world_size=...). "
                "If each rank has data of its own, say so with rank=0 and world_size=1."
            )
        count = ranks[1] if ranks else 1
        before = pipeline.note[1] if pipeline.note and pipeline.resuming and not pipeline.complete else count
        if self.leads and self.run is None and count > before and pipeline.next_start().started:
            raise ValueError(
                f"data_loader: the state was saved within an epoch on {before} rank(s). On {count}, Lightning would "
                "count the same steps as done, and end the epoch early. Resume on no more ranks than before, or from "
                "a checkpoint at the end of an epoch."
            )
        return count
