"""A loader's iterator, which tells the pipeline's pass what the loop has received. `epochs` explains its words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from rfx.data.pipeline import Claim, Pass, Pipeline

if TYPE_CHECKING:
    from .base import Loader, Step
    from .epochs import Epochs


def world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


def check_shard_is_last(pipeline: Pipeline) -> None:
    if pipeline.planned and pipeline.shards_early:
        raise ValueError("A trainer needs the same number of steps on all ranks and in all epochs. Put Shard last.")


class Batches(Iterator[Any]):
    """It starts with the first batch. It is no generator, so that it goes on after an exception, as torch's does."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._pipeline = loader, loader.dataset.pipeline
        self._epochs: Epochs = loader.dataset.epochs
        self._steps: Iterator[Step] = iter(())
        self._count, self._in_hand = 0, None
        self.run: Any = None
        self._claim: Claim | None = None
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
        if self._claim:
            self._claim.count_batch()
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
        self._check_len(self._epochs.epoch_of(number))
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
        self._check_ranks()
        self.run, self._steps = self._loader._begin(pipeline)
        self._claim, self.run.loader = Claim(pipeline, self.run), id(self._loader.dataset)
        self.number = epochs.settle(self.run, self._len())
        self.is_early = self.number is None and self._len() is None

    def _catch_up(self) -> None:
        """Go on with a pass that began before any number."""
        if self.leads:
            self._check_epoch()
            self._check_ranks()
            self._epochs.settle(self.run, None)
            self._pipeline.report_on(self.run)
            self._epochs.is_ahead = True
        self.is_early = False

    def _len(self) -> int | None:
        return len(self) if self._pipeline.planned and not self._pipeline.uneven else None

    def _check_epoch(self) -> None:
        if self._pipeline.epoch != self.run.epoch:
            raise ValueError(
                f"data_loader: epoch {self._pipeline.epoch} was set after epoch {self.run.epoch} had begun, since "
                "Lightning takes the first batch of a loader without a len() before it sets the epoch. Pass "
                "rfx_torch.for_lightning(loader, trainer) to fit(), and leave set_epoch to it."
            )

    def _check_ranks(self) -> None:
        """A loop of the user's may run on one rank alone. A trainer does not, and a loop from epoch 0 may be one."""
        if self._epochs.number is not None:
            check_shard_is_last(self._pipeline)
        is_trainer = self._epochs.number is not None or self._pipeline.epoch == 0
        if is_trainer and world_size() > 1 and not self._loader._ranks():
            raise ValueError(
                f"data_loader: each of the {world_size()} ranks would get all batches, since neither the pipeline nor "
                "the trainer divides them. End the pipeline with Shard(batches, rank=..., world_size=...). "
                "If each rank has data of its own, say so with rank=0 and world_size=1."
            )

    def _check_len(self, epoch: int) -> None:
        """Lightning takes the steps that it had done off today's len(), even where it goes on to the next `epoch`."""
        pipeline, steps = self._pipeline, self._len()
        if not (steps and pipeline.resuming and pipeline.note and (before := pipeline.note[1])):
            return
        if (steps > before and epoch > pipeline.epoch) if pipeline.complete else steps < before:
            raise ValueError(
                f"data_loader: an epoch had {before} steps when the state was saved, and has {steps} here, with "
                "another number of ranks or another release of rfx. From this checkpoint, Lightning would end an epoch "
                "early. Resume as before, or from a checkpoint that was saved in on_train_epoch_end, as by default."
            )
