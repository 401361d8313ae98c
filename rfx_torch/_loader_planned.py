"""The loader for a pipeline that plans on lengths: a plain batch sampler over a map-style dataset.

The main process plans the epoch, and workers read and collate. Trainers take a DataLoader apart and build it anew, so
the parts work without the `PlannedLoader` around them. The parts count epochs from 0, as torch's samplers do, and give
every epoch the same number of steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from rfx.data._fitting import fitted_steps
from rfx.data._plan import Plan
from rfx.data._stage import Stage
from rfx.data._state import Pass

from . import _loader_callers as callers
from ._loader_base import Batch, checked_epoch, collated, on_the_host, shard_of, warn_unless_sharded

Ranks = tuple[int, int]


def planned_loader(pipeline: Stage, collate_fn: Callable[[Any], Any], options: Mapping[str, Any]) -> PlannedLoader:
    sampler = _Orders(SequentialSampler(batches := _Batches(pipeline)))
    return PlannedLoader(batches, batch_sampler=sampler, collate_fn=partial(collated, collate_fn), **options)


class _Order(list[int]):
    """The dataset indices of one batch, with the plan that tells what to make of them."""

    plan: Plan


class _Batches(Dataset):
    """Reads the batch that an `_Order` describes. It also holds what must outlive a rebuilt loader."""

    def __init__(self, pipeline: Stage) -> None:
        self.pipeline = pipeline
        #: Whether a trainer has set the epoch.
        self.driven = False
        #: While a PlannedLoader starts a pass: the plan, and the numbers of the batches to take from it.
        self.task: tuple[Plan, range] | None = None

    def __len__(self) -> int:
        return self.pipeline._reader._length() or 0

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("data_loader: its dataset is read only in batches. Iterate over the loader itself.")

    def __getitems__(self, order: _Order) -> Any:
        return self.pipeline._reader._read_item(order.plan, self.pipeline._stages())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "task": None}

    def set_epoch(self, epoch: int) -> None:
        """For trainers: `epoch` counts from 0."""
        self.pipeline._enter(checked_epoch(epoch) + 1)
        self.driven = True

    def dealt(self, ranks: Ranks) -> Ranks:
        """How the plan is still to be divided if a trainer has these `ranks`: not at all, after a Shard."""
        shard = shard_of(self.pipeline)
        if shard and ranks[1] not in (1, shard._world_size):
            raise ValueError(
                f"data_loader: the trainer has {ranks[1]} ranks, but Shard has world_size={shard._world_size}. "
                "Give it the trainer's rank and world size, or leave it out."
            )
        return (0, 1) if shard else ranks

    def begin(self, ranks: Ranks, fitted: bool) -> tuple[Pass, Plan, range]:
        rank, world_size = self.dealt(ranks)
        loaded = self.pipeline._loaded()
        if loaded and loaded.states[0].count and max(loaded.fitted, 1) != world_size:
            raise ValueError(
                f"data_loader: the state was saved within an epoch on {max(loaded.fitted, 1)} rank(s), and here are "
                f"{world_size}. The batches depend on that number, so use the same."
            )
        current = self.pipeline._begin(world_size if fitted or world_size > 1 else 0)
        plan = self.pipeline._open_plan(current)
        return current, plan, range(rank + current.states[0].count * world_size, len(plan), world_size)


class _Orders:
    """The batch sampler. Lightning builds it anew around a DistributedSampler, with these very arguments."""

    def __init__(self, sampler: Any, batch_size: None = None, drop_last: bool = False) -> None:
        distributed = isinstance(sampler, DistributedSampler)
        #: Lightning and accelerate set the epoch on a batch sampler's `sampler`.
        self.sampler: _Batches = sampler.dataset if distributed else sampler.data_source
        self.ranks: Ranks = (sampler.rank, sampler.num_replicas) if distributed else (0, 1)
        self.batch_size, self.drop_last = batch_size, drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        wrapped = callers.accelerate_ranks(self)
        steps = fitted_steps(self.sampler.pipeline, self.sampler.dealt(wrapped or self.ranks)[1])
        return steps * (wrapped[1] if wrapped else 1)

    def __iter__(self) -> Iterator[_Order]:
        if task := self.sampler.task:
            return _orders(*task)
        return self._for_another_loader(callers.accelerate_ranks(self))

    def _for_another_loader(self, wrapped: Ranks | None) -> Iterator[_Order]:
        current, plan, numbers = self.sampler.begin(wrapped or self.ranks, fitted=True)
        current.unknown = "another loader was built from this one's parts. Resume it as that trainer does."
        for order in _orders(plan, numbers):
            # accelerate keeps one of every `world_size`. Whichever that is, it is this rank's.
            yield from [order] * (wrapped[1] if wrapped else 1)


def _orders(plan: Plan, numbers: range) -> Iterator[_Order]:
    for number in numbers:
        item = plan.item(number)
        order = _Order(item.columns["dataset_idx"].tolist())
        order.plan = item
        yield order


class PlannedLoader(DataLoader[Batch]):
    """What `data_loader` returns for a pipeline with lengths. Its state is the pipeline's."""

    dataset: _Batches

    @property
    def epoch(self) -> int:
        """The epoch that iterating gives, from 1."""
        return self.dataset.pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the pipeline's epoch. The Trainer of transformers, which counts from 0, gets the one after."""
        if callers.is_trainer():
            warn_unless_sharded(self.dataset.pipeline)
            self.dataset.set_epoch(epoch)
        else:
            self.dataset.pipeline._enter(checked_epoch(epoch))
            self.dataset.driven = False

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stood when it last gave a batch. It holds for any number of workers."""
        return self.dataset.pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        self.dataset.pipeline.load_state_dict(state)

    def __len__(self) -> int:
        pipeline, loaded = self.dataset.pipeline, self.dataset.pipeline._loaded()
        world_size = self.dataset.dealt(self._ranks())[1]
        fitted = loaded.fitted if loaded and loaded.states[0].count else self.dataset.driven
        if fitted or world_size > 1 or callers.is_trainer() or callers.is_lightning():
            return fitted_steps(pipeline, world_size)
        return len(pipeline)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return self._start_late() if callers.is_lightning() else self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def _ranks(self) -> Ranks:
        return getattr(self.batch_sampler, "ranks", (0, 1))

    def _start_late(self) -> Iterator[Any]:
        """Lightning makes its first iterator before it sets the epoch."""
        yield from self._start()

    def _start(self) -> Iterator[Any]:
        current, plan, numbers = self.dataset.begin(self._ranks(), self.dataset.driven)
        current.delivered = None  # nothing runs ahead: the count below is all that changes
        if self.num_workers > 1 and not self.in_order:
            current.unknown = "with in_order=False, the batches that have arrived are not a position. Leave that out."
        self.dataset.task = plan, numbers
        try:
            with on_the_host():
                return _counted(super().__iter__(), current)
        finally:
            self.dataset.task = None


def _counted(batches: Iterator[Any], current: Pass) -> Iterator[Any]:
    for batch in batches:
        current.states[0].count += 1
        yield batch
