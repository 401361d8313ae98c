"""The stage that deals batches out to the ranks of a distributed run."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np

from ._items import Item, batch_progress, edited, with_progress
from ._plan import Plan, offsets_of
from ._samples import check_int
from ._stage import Holds, Stage
from ._state import Pass, StageState

T = TypeVar("T")


class Shard(Stage[T]):
    """Take this rank's batch out of every `world_size` batches, so that all ranks take the same number of steps.

    Every rank must build the same pipeline over the same data, with the same seeds. At each step all ranks then report
    the same progress, and have the same state: any rank can load what one has saved.

    A last step with too few batches is dropped, with a warning. For evaluation pass `drop_remainder=False`: ranks
    that are left without a batch then get an empty one, which `collate` turns into Tensors with a batch size of 0.

    >>> [list(Shard([[1], [2], [3]], rank=rank, world_size=2, drop_remainder=False)) for rank in (0, 1)]
    [[[1], [3]], [[2], []]]
    """

    def __init__(self, batches: Iterable[T], *, rank: int, world_size: int, drop_remainder: bool = True) -> None:
        self._rank = check_int("Shard", "rank", rank, minimum=0)
        self._world_size = check_int("Shard", "world_size", world_size)
        if self._rank >= self._world_size:
            raise ValueError(f"Shard: rank must be below world_size={world_size}, got {rank}. Ranks count from 0.")
        self._drop = bool(drop_remainder)
        super().__init__(batches, world_size=self._world_size, drop_remainder=self._drop)

    @property
    def dropped_batches(self) -> int:
        """How many batches, of all ranks together, the latest pass has dropped at its end."""
        return self._latest.dropped_batches if self._latest else 0

    @property
    def dropped_samples(self) -> int:
        """How many samples those batches had."""
        return self._latest.dropped_samples if self._latest else 0

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        (held,), size = state.buffers, self._world_size
        while True:
            # Reading one step ahead tells whether this step is the last, which has to report the end of the epoch.
            for recipe, batch in islice(items, (2 if self._drop else 1) * size - len(held)):
                needed = len(held) % size in (0, self._rank)
                held.append((recipe, batch if needed else None))
                state.queue.append([batch_progress(batch), len(batch) if isinstance(batch, (list, tuple)) else 1])
            if not held:
                return
            step = held[:size]
            done = [state.queue.popleft() for _ in range(size if len(held) == 2 * size else len(held))]
            for _ in done:
                held.pop(0)
            incomplete = len(done) % size if self._drop else 0
            if incomplete:
                state.dropped_samples, state.dropped_batches = sum(n for _, n in done[-incomplete:]), incomplete
                warnings.warn(self._report(state, current.epoch), stacklevel=1)
            if len(done) > incomplete:
                item = step[self._rank] if self._rank < len(step) else edited(step[0], "empty")
                yield with_progress(item, max((frac for frac, _ in done if frac is not None), default=None))

    def _report(self, state: StageState, epoch: int) -> str:
        return (
            f"Shard: dropped the last {state.dropped_batches} batch(es) of epoch {epoch}, with {state.dropped_samples} "
            f"sample(s): too few for {self._world_size} ranks. Pass drop_remainder=False to keep them."
        )

    def _plans(self, holds: Holds) -> Holds | None:
        if any(isinstance(stage, Shard) and not stage._drop for stage in self._between):
            return None
        return "mixed" if holds == "samples" and not self._drop else holds

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        bounds, size = plan.bounds(), self._world_size
        steps, incomplete = divmod(len(plan), size)
        if incomplete and self._drop:
            state.dropped_samples, state.dropped_batches = int(bounds[-1] - bounds[steps * size]), incomplete
            plan = plan.noting(self._report(state, plan.epoch))
        firsts = np.arange(steps + bool(incomplete and not self._drop)) * size
        progress = np.maximum.reduceat(plan.columns["complete_frac"], bounds[firsts])
        idle = firsts + self._rank >= len(plan)
        plan = plan.items(np.where(idle, firsts, firsts + self._rank))
        sizes = np.where(idle, 1, np.diff(plan.bounds()))  # an empty batch, which is the last, remembers one sample
        offsets = None if plan.offsets is None else offsets_of(sizes)
        plan = replace(plan.samples(slice(int(sizes.sum()))), offsets=offsets)
        return plan.with_columns(complete_frac=np.repeat(progress, sizes), empty=np.repeat(idle, sizes))
