"""Which epoch a loader gives, between what its user sets, what a trainer counts, and a state that was loaded.

A user sets the pipeline's epoch. A trainer gives a sampler a *number*, from 0, which says how far to go from the epoch
that it began with. Trainers do so in two orders:

    number, iter(), next()      The Trainer, accelerate and Fabric. The last two count anew in a resumed run.
    iter(), number, next()      Lightning, in its first epoch. We say that this iterator *leads*.

From a loader without a len(), Lightning even takes a batch before the number, and from then on keeps one in hand.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rfx.data.pipeline import Pass, Pipeline, Position, check_int

if TYPE_CHECKING:
    from .batches import Batches


class Epochs:
    """Shared by a loader and all that trainers build from its parts.

    The pipeline's `note`, which is saved with its state, has the epoch of number 0 and the loader's len(), or None.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        #: The trainer's number for the next pass, and whether an earlier pass has had one.
        self.number: int | None = None
        self._has_counted = False
        #: Set by `for_lightning`: the number that the trainer is about to give.
        self.coming: Callable[[], int | None] = lambda: None
        #: Whether the trainer keeps one batch in hand.
        self.is_ahead = False
        #: Whether more than a look at one batch was taken of the latest pass.
        self.is_used = False
        #: A loaded position that `choose` has left.
        self._left: Position | None = None
        #: The latest iterator, while someone holds it, and whether the trainer has given its number once more.
        self.held: Callable[[], Batches | None] = lambda: None
        self._is_repeated = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.pipeline,)  # a worker's copy needs no more

    def choose(self, epoch: int) -> None:
        """The loader's own `set_epoch`. The Trainer calls it with a number, and then corrects that through ours."""
        epoch = check_int("data_loader.set_epoch", "epoch", epoch, minimum=0)
        self._left = self.pipeline.next_start() if self._is_waiting() else None
        self.pipeline.set_epoch(epoch)

    def set_epoch(self, number: int) -> None:
        """Go to the epoch of a trainer's number."""
        self.number, pipeline = check_int("data_loader: set_epoch", "epoch", number, minimum=0), self.pipeline
        if self._left and not pipeline.resuming:
            pipeline.load_state_dict(pipeline.state_of(self._left))
        epoch = self.epoch_of(self.number)
        pipeline.set_epoch(pipeline.epoch if self._stays(epoch) else epoch)

    def offer(self, number: int) -> None:
        """As `set_epoch`, but an epoch that the user has set comes first: Fabric counts after that, within iter()."""
        pipeline, held = self.pipeline, self.held()
        # The number of a running pass, once more, announces a validation on the loader that trains.
        self._is_repeated = bool(held and held.number == number and (held.leads or held.run is pipeline.latest))
        if self._is_repeated:
            return
        if held and held.number is None and (held.run is None or held.is_early):
            held.lead(number)
        elif self.number is None and pipeline.epoch_was_set:
            self.number = number
        else:
            self.set_epoch(number)
        # Lightning may drop its early iterator. But a look that someone holds, and then Fabric's 0, proves nothing.
        self.is_ahead |= bool(held and held.leads and held.is_early and number > 0)

    def epoch_of(self, number: int) -> int:
        return max(number + (self.pipeline.note[0] if self.pipeline.note else 1), 0)

    def admit(self, batches: Batches) -> bool:
        """Whether a new iterator is the one that the state reports on."""
        is_repeated, self._is_repeated = self._is_repeated, False
        if not is_repeated:
            self.held = weakref.ref(batches)
        return not is_repeated

    def settle(self, run: Pass, steps: int | None) -> int | None:
        """Note that `run` is the pass of the trainer's number, and return that, if there is one."""
        number, self.number, self.is_used, self._left = self.number, None, False, None
        if number is not None:
            self.pipeline.note, self._has_counted = [run.epoch - number, steps], True
        return number

    def _stays(self, epoch: int) -> bool:
        """Whether the trainer's count, which gives `epoch`, is not to be trusted against the current one."""
        pipeline, held = self.pipeline, self.held()
        if epoch < pipeline.epoch and (pipeline.resuming or (held and held.leads and held.is_early)):
            return True  # it has begun anew
        run = pipeline.latest
        if held and (held.leads or (run and run is held.run and run.position().ended)):
            return False  # it goes on from an earlier run, or from the last batch of the epoch
        # Fabric counts every iter(): also those before a state was loaded, and a look at one batch after that.
        return self._has_counted and self._is_waiting() and not pipeline.complete

    def _is_waiting(self) -> bool:
        """Whether a state was loaded, and no more than a look has been taken since."""
        return self.pipeline.resuming and not (self.pipeline.latest and self.is_used)
