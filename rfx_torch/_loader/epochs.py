"""Which epoch a loader gives, between what its user sets, what a trainer counts, and a state that was loaded.

A user sets the pipeline's epoch. A trainer gives a sampler a *number*, from 0, which says how far to go from the epoch
that it began with. Trainers do so in two orders:

    number, iter(), next()      The Trainer, accelerate and Fabric. The last two count anew in a resumed run.
    iter(), number, next()      Lightning, in its first epoch. Its count goes on. We say that its iterator *leads*.

From a loader without a len(), Lightning even takes a batch before the number, and from then on keeps one in hand.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from rfx.data.pipeline import Pass, Pipeline, Position, check_int

if TYPE_CHECKING:
    from .base import Loader, Step


def world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


class Epochs:
    """Shared by a loader and all that trainers build from its parts.

    The pipeline's `note`, which is saved with its state, has the epoch of number 0 and the trainer's world size.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.has_len = pipeline, pipeline.planned and not pipeline.scheduled
        #: The trainer's number for the next pass.
        self.number: int | None = None
        #: Whether the trainer keeps one batch in hand.
        self.ahead = False
        #: Whether more than a look at one batch was taken of the latest pass.
        self.used = False
        #: A loaded position that `choose` has left.
        self._left: Position | None = None
        #: The latest iterator, while someone holds it, and whether the trainer has given its number once more.
        self._held: Callable[[], Batches | None] = lambda: None
        self._repeated = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.pipeline,)  # a worker's copy needs no more

    def choose(self, epoch: int) -> None:
        """The loader's own `set_epoch`. The Trainer calls it with a number, and then corrects that through ours."""
        epoch, pipeline = check_int("data_loader.set_epoch", "epoch", epoch, minimum=0), self.pipeline
        self._left = pipeline.next_start() if self._is_waiting() else None
        pipeline.set_epoch(epoch)

    def set_epoch(self, number: int) -> None:
        """Go to the trainer's epoch. A loaded state is not left for an earlier one, nor by a count that began anew."""
        self.number = check_int("data_loader: set_epoch", "epoch", number, minimum=0)
        pipeline, held = self.pipeline, self._held()
        if self._left and not pipeline.resuming:
            pipeline.load_state_dict(pipeline.state_of(self._left))
        epoch = max((pipeline.note or [1])[0] + self.number, 0)
        if held and held.leads:
            stays = epoch < pipeline.epoch and (pipeline.resuming or held.is_early)
        else:
            stays = self._is_waiting()
        pipeline.set_epoch(pipeline.epoch if stays else epoch)

    def offer(self, number: int) -> None:
        """As `set_epoch`, but an epoch that the user has set comes first: Fabric counts after that, within iter()."""
        pipeline, held = self.pipeline, self._held()
        # The number of a running pass, once more, announces a validation on the loader that trains.
        self._repeated = bool(held and held.number == number and (held.leads or held.run is pipeline.latest))
        if self._repeated:
            return
        if held and held.number is None and (held.run is None or held.is_early):
            held.lead(number)
            self.set_epoch(number)
        elif self.number is None and pipeline.epoch_was_set:
            self.number = number
        else:
            self.set_epoch(number)
        if held and held.leads and held.is_early:
            self.ahead |= number > 0  # a held look at one batch, and then Fabric's 0, proves nothing
            if held.ended and pipeline.epoch > held.run.epoch:  # Lightning has seen the end, and will not ask again
                raise _too_late(pipeline.epoch, held.run.epoch)

    def _is_waiting(self) -> bool:
        """Whether a loaded state has not been used yet. Fabric counts every iter(), also a look at one batch."""
        return self.pipeline.resuming and not (self.pipeline.latest and self.used)

    def admit(self, batches: Batches) -> bool:
        """Whether a new iterator is the one that the state reports on."""
        repeated, self._repeated = self._repeated, False
        if not repeated:
            self._held = weakref.ref(batches)
        return not repeated

    def settle(self, run: Pass, ranks: tuple[int, int] | None) -> int | None:
        """Note that `run` is the pass of the trainer's number, and return that, if there is one."""
        number, self.number, self.used, self._left = self.number, None, False, None
        if number is not None:
            self.pipeline.note = [run.epoch - number, ranks[1] if ranks else 1]
        return number

    def state(self) -> dict[str, Any]:
        """A trainer that is ahead would find the rest of a complete epoch empty, and skip the next for it."""
        pipeline = self.pipeline
        if self.ahead and pipeline.complete:
            return pipeline.state_of(pipeline.at(pipeline.epoch + 1).next_start())
        return pipeline.state_dict()

    def load(self, state: Mapping[str, Any]) -> None:
        """The end of an epoch is also the start of the next. If that has been set, it stays: see `_too_late`."""
        pipeline = self.pipeline
        asked = pipeline.epoch if pipeline.epoch_was_set and not self.has_len else None
        pipeline.load_state_dict(state)
        if state.get("version") == 2 and state["fitted"]:  # the world size of a trainer, which always began with 1
            pipeline.note = [1, state["fitted"]]
        if pipeline.complete and asked == pipeline.epoch + 1:
            pipeline.set_epoch(asked)


class Batches:
    """A loader's iterator. It starts with the first batch, and goes on after an exception, as torch's does."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._epochs: Epochs = loader.dataset.epochs
        self._steps: Iterator[Step] = iter(())
        self._count, self._in_hand = 0, None
        self.run: Any = None
        self.number: int | None = None
        self.leads = self.ended = False
        #: Whether it has no len(), and was asked for a batch just once, before any number.
        self.is_early = False
        self._is_reported = self._epochs.admit(self)

    def __iter__(self) -> Batches:
        return self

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
            self._steps, self.ended = iter(()), True
            self.run.finish()
            raise
        self._count += 1
        self._epochs.used |= self._count > 1 and self._is_reported
        # A batch in the trainer's hand has not been trained on, so it counts only when the next one is taken.
        if not self._epochs.ahead or self.number is None:
            self.run.deliver(step.mark)
        elif self._count > 1:
            self.run.deliver(self._in_hand)
        self._in_hand = step.mark
        if self._count == 1:  # it may be only a look, which must not use up the last batch of a loaded epoch
            self.run.complete = False
        return step.batch

    def lead(self, number: int) -> None:
        """The number has come after this iterator was made."""
        self.number, self.leads = number, True
        if self.is_early:  # its first batch is still in the trainer's hand
            self._epochs.pipeline.report_on(Pass(self.run.start))

    def _start(self) -> None:
        pipeline = self._epochs.pipeline
        if not self._is_reported:
            self.run, self._steps = self._loader._begin(pipeline.at(pipeline.epoch))
            return
        self._check_ranks()
        self.run, self._steps = self._loader._begin(pipeline)
        self.number = self._epochs.settle(self.run, self._loader._ranks())
        self.is_early = self.number is None and not self._epochs.has_len

    def _catch_up(self) -> None:
        """Go on with a pass that began before any number. If one has come since, it must be that of this epoch."""
        epochs = self._epochs
        if self.leads:
            if epochs.pipeline.epoch != self.run.epoch:
                raise _too_late(epochs.pipeline.epoch, self.run.epoch)
            self._check_ranks()
            epochs.pipeline.report_on(self.run)
            epochs.settle(self.run, self._loader._ranks())
            epochs.ahead = True
        self.is_early = False

    def _check_ranks(self) -> None:
        """A loop of the user's may run on one rank alone. A trainer does not, and one that sets epoch 0 is one too."""
        pipeline, ranks = self._epochs.pipeline, self._loader._ranks()
        if not ranks and world_size() > 1 and (self._epochs.number is not None or pipeline.epoch == 0):
            raise ValueError(
                f"data_loader: each of the {world_size()} ranks would get all batches, since neither the pipeline nor "
                "the trainer divides them. End the pipeline with Shard(batches, rank=..., world_size=...). "
                "If each rank has data of its own, say so with rank=0 and world_size=1."
            )
        if self.leads and self._epochs.has_len and pipeline.resuming and not pipeline.complete and pipeline.note:
            if ranks and ranks[1] > pipeline.note[1] and pipeline.next_start().started:
                raise ValueError(
                    f"data_loader: the state was saved within an epoch on {pipeline.note[1]} rank(s). On {ranks[1]}, "
                    "Lightning would count the same steps as done, and end the epoch early. Resume on no more ranks "
                    "than before, or from a checkpoint at the end of an epoch."
                )


def _too_late(epoch: int, begun: int) -> ValueError:
    return ValueError(
        f"data_loader: epoch {epoch} was set after epoch {begun} had begun, since Lightning takes the first batch of a "
        f"loader without a len() before it sets the epoch. Call set_epoch({epoch}) on the loader before fit(). "
        "To resume without knowing the number, call set_epoch(trainer.current_epoch + 1) in train_dataloader()."
    )
