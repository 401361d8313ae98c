"""What the loaders with and without lengths share.

A loader has two sides. Its own iterator runs a private DataLoader, and keeps the position up to date. Its `dataset`,
`sampler` and `batch_sampler` are for trainers, which set the epoch there, or build another loader from them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader

from .epochs import Epochs
from .steps import Step, unchanged

Batch = TypeVar("Batch", covariant=True)

#: The arguments of a DataLoader that say how it works, and not what it yields.
OPTIONS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class Run(Protocol):
    """The position of a pass."""

    @property
    def epoch(self) -> int: ...
    def mark(self) -> Any: ...
    def deliver(self, mark: Any) -> None: ...
    def finish(self) -> None: ...


def world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


class Loader(DataLoader[Batch]):
    """What `data_loader` returns."""

    dataset: Any
    #: The private DataLoader, while it keeps persistent workers.
    _kept: DataLoader | None = None

    @property
    def epoch(self) -> int:
        """The epoch that is running, or that has just ended, from 1."""
        return self.dataset.pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Give `epoch` next, from its start or from where a state loaded for that epoch stands. It may be 0."""
        self.dataset.epochs.set_by_user(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stood when it last gave a batch."""
        main = self.dataset.epochs.main
        if main and main.passed_over:
            raise ValueError(
                "data_loader.state_dict: two iterators of this epoch are open, and either may be the one that trains. "
                "Delete the first one before the loop, or give validation a loader of its own."
            )
        return self._save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        self.dataset.epochs.loaded(ended=self._load(state))

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return Batches(self)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        from .._stored import store_loader

        return store_loader(self)

    def _save(self) -> dict[str, Any]:
        return self.dataset.pipeline.state_dict()

    def _load(self, state: Mapping[str, Any]) -> bool:
        """Whether the state is from the end of an epoch."""
        self.dataset.pipeline.load_state_dict(state)
        return self.dataset.pipeline.complete

    def _begin(self) -> tuple[Run, Iterator[Step]]:
        """Start the pass that the state reports on."""
        raise NotImplementedError

    def _look(self) -> Iterator[Step]:
        """The whole of the current epoch, without a trace in the state."""
        raise NotImplementedError

    def _has_len(self) -> bool:
        return self.dataset.pipeline.planned and not self.dataset.pipeline.scheduled

    def _is_dealt(self) -> bool:
        """Whether a trainer has told this loader its rank."""
        return False

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS if hasattr(self, name)}

    def _private(self, dataset: Any, *, keep: bool, sampler: Any = None) -> Any:
        """With `keep`, the same DataLoader each time if the workers are persistent."""
        keep = keep and self.persistent_workers
        if keep and self._kept is not None:
            return self._kept
        options = {**self._options(), "persistent_workers": keep}
        loader = DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=unchanged, **options)
        if keep:
            self._kept = loader
        return loader

    def _check_ranks(self) -> None:
        if world_size() > 1 and not self.dataset.pipeline.shard and not self._is_dealt():
            raise ValueError(
                f"data_loader: each of the {world_size()} ranks would get all batches, since neither the pipeline nor "
                "the trainer divides them. End the pipeline with Shard(batches, rank=..., world_size=...). "
                "If each rank has data of its own, say so with rank=0 and world_size=1."
            )


class Batches:
    """A loader's iterator. It is no generator, so that it goes on after an exception, as torch's does.

    It starts with the first batch, since Lightning makes its first iterator before it sets the epoch. From a loader
    without a length, Lightning even takes a batch before that, and from then on keeps one in hand. That batch has not
    been trained on, so it counts as delivered only when the next one is taken.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._epochs: Epochs = loader.dataset.epochs
        self._steps: Iterator[Step] | None = None
        self._run: Run | None = None
        self._count, self._ended = 0, False
        self._first_mark = self._in_hand = None
        #: The trainer's number for this epoch, and the epoch that was set after a batch had been taken.
        self.number: int | None = None
        self._expected: int | None = None
        #: Whether another iterator was made while this one waited for its epoch.
        self.passed_over = False
        self._is_main = self._epochs.admit(self)
        if not self._is_main and (main := self._epochs.main):
            main.passed_over = main.waits_for_epoch

    def __iter__(self) -> Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        steps = self._start() if self._steps is None else self._steps
        if self._run is None:
            return next(steps).batch
        self._epochs.going_on()
        if self._expected is not None:
            self._confirm()
        try:
            step = next(steps)
        except StopIteration:
            self._ended = True
            self._run.finish()
            raise
        self._count += 1
        self._epochs.used = self._count > 1
        in_hand, self._in_hand = self._in_hand, step.mark
        self._run.deliver(in_hand if self._epochs.ahead and self.number is not None else step.mark)
        return step.batch

    def _start(self) -> Iterator[Step]:
        if not self._is_main:
            self._steps = self._loader._look()
            return self._steps
        if self._epochs.number is None and (coming := self._epochs.coming()) is not None:
            self._epochs.set_by_trainer(coming)
        # Only a trainer sets the epoch on a sampler, and the Trainer of transformers begins with epoch 0.
        if self._epochs.number is not None or self._epochs.asked == 0:
            self._loader._check_ranks()
        self.number = self._epochs.begin(own=True)
        self._run, self._steps = self._loader._begin()
        self._first_mark = self._in_hand = self._run.mark()
        return self._steps

    @property
    def started(self) -> bool:
        return self._run is not None

    @property
    def is_early(self) -> bool:
        """Whether it was asked for one batch, before any trainer had set its epoch, as Lightning does without a len."""
        once = self._count + self._ended == 1
        return self.started and self.number is None and once and not self._loader._has_len()

    @property
    def waits_for_epoch(self) -> bool:
        return self._expected is not None and not self._ended

    def take_back(self, number: int) -> None:
        """A trainer has set `number` after it took the first batch, so it has not used that yet."""
        assert self._run
        self._loader._check_ranks()
        self.number = self._epochs.latest = number
        if not self._ended:
            self._run.deliver(self._first_mark)

    def expect(self, epoch: int) -> None:
        assert self._run
        self._expected = epoch
        if self._ended and epoch > self._run.epoch:
            self._confirm()  # Lightning has seen the end, and will not ask again

    def _confirm(self) -> None:
        assert self._run
        if self._expected != self._run.epoch:
            raise ValueError(
                f"data_loader: epoch {self._expected} was set after a batch of epoch {self._run.epoch} had been taken, "
                "as Lightning does with a loader that has no len(). Pass rfx_torch.for_lightning(loader, trainer) to "
                "fit(), and leave set_epoch to it."
            )
        self._expected, self.passed_over, self._epochs.ahead = None, False, True
