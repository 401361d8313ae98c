"""A plan's batches as the steps of the ranks, and the `Planner`, which makes these for a pipeline.

A new order gives a few batches more or fewer, while a trainer asks for their number once. So an epoch can be fitted to
a number of steps: one with too few batches has its largest ones cut, and one with too many is drawn again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ..stages.base import Stage
from ..stages.batcher import Batcher
from ..stages.shard import Shard, halved, in_steps, too_few
from ..stages.source import permutation
from ..state.position import Position, Tally
from .orders import Order
from .plan import Plan, after_cut, after_rule, first_plan, offsets_of

#: The steps of all epochs are the most that some draws need: between 4 and 16, as many as have this many samples.
_SAMPLES_TO_DRAW = 200_000
#: After the most of four draws, the chance that so many more all need more steps is below one in a million.
_ATTEMPTS = 100


class Deal(Sequence[Order]):
    """The batches of all ranks: step `s` of rank `r` is `deal[s * deal.ranks + r]`.

    `rank` is that of the pipeline's own Shard, if it ends with one.
    """

    def __init__(self, plan: Plan, shard: Shard | None, ranks: int, steps: int | None = None) -> None:
        self.rank = shard._rank if shard else None
        self.ranks, drop = (shard._world_size, shard._drop) if shard else (ranks, None)
        self.plan = plan = _cut_for(plan, self.ranks, drop, steps)
        self.steps = steps_for(len(plan), self.ranks, drop)
        if drop is None and (missing := (steps or self.steps) * self.ranks - len(plan)) > 0:
            raise too_few("Shard" if shard else "data_loader", plan.epoch, missing, self.ranks)
        self.tallies = plan.tallies
        if shard:
            dropped = plan.skipped + plan.num_samples - self.samples_before(self.steps), max(len(plan) - len(self), 0)
            self.tallies += (Tally(*dropped),)
        #: What all batches of a step report, if there are ranks to agree on that.
        self._progress = None
        if (shard or self.ranks > 1) and self.steps:
            firsts = plan.start(np.arange(self.steps) * self.ranks)
            self._progress = np.maximum.reduceat(plan.columns["complete_frac"], firsts)

    def __len__(self) -> int:
        return self.steps * self.ranks

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        if isinstance(number, range):
            return [self[each] for each in number]
        plan, step = self.plan, number // self.ranks
        idle = number >= len(plan)
        start = int(plan.start(step * self.ranks if idle else number))
        stop = start + 1 if idle else int(plan.start(number + 1))
        columns = {name: column[start:stop].tolist() for name, column in plan.columns.items()}
        if self._progress is not None:
            columns["complete_frac"] = [int(self._progress[step])] * (stop - start)
        if self._last_places is not None:
            columns["needed_for"] = (self._last_places[columns["dataset_idx"]] + 1 - stop).tolist()
        order = Order(columns.pop("dataset_idx"))
        order.epoch, order.num_seqs, order.stop, order.columns = plan.epoch, plan.num_seqs, stop, columns
        order.single, order.empty = plan.offsets is None, idle or any(columns.get("empty", ()))
        return order

    @cached_property
    def _last_places(self) -> np.ndarray | None:
        """If samples are cut: by their index in the dataset, the place of their last piece."""
        if not any(name.startswith("piece") for name in self.plan.columns):
            return None
        places = np.zeros(self.plan.num_seqs, np.int64)
        np.maximum.at(places, self.plan.columns["dataset_idx"], np.arange(self.plan.num_samples))
        return places

    def samples_before(self, step: int) -> int:
        return self.plan.skipped + int(self.plan.start(min(step * self.ranks, len(self.plan))))

    def step_after(self, samples: int) -> int | None:
        """The step that follows so many samples, unless one is under way there."""
        offsets, place = self.plan.offsets, samples - self.plan.skipped
        step = (place if offsets is None else int(np.searchsorted(offsets, place))) // self.ranks
        return step if self.samples_before(step) == samples else None

    def own_plan(self) -> Plan:
        """The batches of `rank`, for a stage that follows the Shard."""
        numbers = np.arange(self.steps) * self.ranks + (self.rank or 0)
        idle = numbers >= len(self.plan)
        plan = self.plan.items(np.where(idle, numbers - (self.rank or 0), numbers))
        sizes = np.where(idle, 1, np.diff(plan.start(np.arange(len(plan) + 1))))  # only the last can be idle
        offsets = None if plan.offsets is None else offsets_of(sizes)
        plan = replace(plan.samples(slice(int(sizes.sum()))), offsets=offsets, tallies=self.tallies)
        progress = np.repeat(sizes if self._progress is None else self._progress, sizes)
        return plan.with_columns(complete_frac=progress, empty=np.repeat(idle, sizes))


def steps_for(batches: int, ranks: int, drop: bool | None) -> int:
    return batches // ranks if drop else -(-batches // ranks)


def _cut_for(plan: Plan, ranks: int, drop: bool | None, steps: int | None) -> Plan:
    if plan.offsets is None:
        return plan
    sizes = np.diff(plan.offsets).tolist()
    if steps is None and drop is None and len(plan) % ranks:
        sizes = list(chain.from_iterable(in_steps(sizes, ranks, drop, math.inf)))
    elif steps is not None and (
        len(plan) < steps * ranks if drop is None else steps_for(len(plan), ranks, drop) < steps
    ):
        sizes = halved(sizes, steps * ranks - len(plan))
    return replace(plan, offsets=offsets_of(sizes))


class Planner:
    """Plans for stages that all work on lengths. It keeps the latest plan, and never two at once."""

    def __init__(self, stages: Sequence[Stage], shuffles: bool) -> None:
        self.shard = stages[-1] if isinstance(stages[-1], Shard) else None
        # A last Shard is set aside, so that all ranks decide on the same batches.
        self._stages = stages[:-1] if self.shard else stages
        self._shuffles = shuffles
        self._plan: Plan | None = None
        self._deal: tuple[Any, Deal] | None = None
        self._most: int | None = None

    def plan(self, epoch: int, draw: int) -> Plan:
        if self._plan is None or (self._plan.epoch, self._plan.draw) != (epoch, draw):
            self._plan = self._deal = None
            plan = first_plan(self._stages, epoch, draw)
            for stage in self._stages[1:]:
                if isinstance(stage, Shard):
                    plan = Deal(plan, stage, 1).own_plan()
                else:
                    plan = after_cut(plan, stage._cut)
                    plan = after_rule(plan, stage)
            if draw == 1 != epoch:  # only a state of format 2 asks for this: the first epoch's batches in a new order
                plan = plan.items(permutation(0, epoch, len(plan)), staying=["complete_frac"])
            self._plan = replace(plan, lengths={})
        return self._plan

    def steps(self, ranks: int) -> int:
        if self._most is None:
            count = self._stages[0]._reader._length() or 1
            draws = min(max(_SAMPLES_TO_DRAW // count, 4), 16) if self._shuffles else 1
            self._most = max(len(self.plan(1, draw)) for draw in range(draws, 0, -1))  # the first is needed next
        return self._steps_for(self._most, ranks)

    def deal(self, epoch: int, ranks: int, steps: int | None) -> Deal:
        if self._deal is None or self._deal[0] != (epoch, ranks, steps):
            plan = self.plan(epoch, epoch) if steps is None else self._fitting(epoch, ranks, steps)
            self._deal = (epoch, ranks, steps), Deal(plan, self.shard, ranks, steps)
        return self._deal[1]

    def deal_at(self, start: Position, ranks: int, steps: int | None) -> Deal:
        """A deal in which a step begins at `start`. If that was dealt otherwise, it has only the rest of the epoch."""
        if not start.dealt or start.ended:
            return self.deal(start.epoch, ranks, steps)
        (draw, skipped), done = start.dealt, start.places[0].count
        if not skipped:
            deal = self.deal(start.epoch, ranks, steps)
            if deal.plan.draw == draw and deal.step_after(done) is not None:
                return deal
        plan = self.plan(start.epoch, draw)
        deal = Deal(plan.after(skipped), self.shard, ranks)
        return deal if deal.step_after(done) is not None else Deal(plan.after(done), self.shard, ranks)

    def _steps_for(self, batches: int, ranks: int) -> int:
        if self.shard:
            return steps_for(batches, self.shard._world_size, self.shard._drop)
        return steps_for(batches, ranks, None)

    def _fitting(self, epoch: int, ranks: int, steps: int) -> Plan:
        asks = any(isinstance(stage, Batcher) and any(map(callable, stage._limits)) for stage in self._stages)
        varies = asks and epoch != 1 and len(self.plan(1, epoch)) != len(self.plan(epoch, epoch))
        for attempt in range(0 if varies else _ATTEMPTS if self._shuffles else 1):
            draw = epoch + 2**32 * attempt
            if self._steps_for(len(self.plan(epoch, draw)), ranks) <= steps:
                return self.plan(epoch, draw)
        schedule = "If a limit of the Batcher changes with the epoch, give its function a parameter named epoch."
        raise ValueError(
            f"The loader takes {steps} steps in every epoch, but epoch {epoch} has another number of batches. "
            + (schedule if asks else "Change the seed.")
        )
