"""Epochs of one length, for trainers that ask for `len()` once.

A new order gives a few batches more or fewer. A trainer would leave out the surplus, and miscount its epochs after a
shortfall. So every epoch gets the steps of the first: one with too few batches has its largest ones halved, and one
with too many is drawn again. If that fails too, it takes the first epoch's batches in a new order.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ._plan import Plan, compact
from ._shard import Shard
from ._source import permutation
from ._stage import Stage
from ._state import StageState

_DRAWS = 4


def fitted_steps(pipeline: Stage, ranks: int) -> int:
    """The steps of each rank in every epoch, if the trainer deals the batches out to so many `ranks`."""
    known = vars(pipeline).setdefault("_fitted_steps", {})
    if ranks not in known:
        plan = pipeline._planned(1)[0]
        steps = -(-len(plan) // ranks)
        known[ranks] = steps if steps * ranks <= plan.num_samples else steps - 1
    return known[ranks]


def fitted_plan(pipeline: Stage, epoch: int, ranks: int) -> tuple[Plan, list[StageState]]:
    """A plan of `ranks` batches for each step. Among several ranks, the pipeline itself must not have a Shard."""
    steps, stages = fitted_steps(pipeline, ranks), pipeline._stages()
    # A last Shard is set aside, so that all ranks decide on the same batches.
    shard = pipeline if isinstance(pipeline, Shard) else None
    whole, width = (stages[-2], shard._world_size) if shard else (pipeline, ranks)
    if any(isinstance(stage, Shard) for stage in whole._stages()):
        raise ValueError("A trainer needs the same number of steps on all ranks and in all epochs. Put Shard last.")

    def fitting(draw: int) -> tuple[Plan, list[StageState]] | None:
        plan, counted = whole._make_plan(epoch, draw)
        may_drop = shard._drop if shard else (steps + 1) * width > plan.num_samples
        return (plan, counted) if len(plan) < steps * width + (width if may_drop else 1) else None

    draws = (*(epoch + 2**32 * attempt for attempt in range(_DRAWS)), 1)
    plan, counted = next(filter(None, map(fitting, draws)), (None, []))
    if plan is None:
        raise ValueError(
            f"A trainer takes {steps} steps in every epoch, as in the first, but epoch {epoch} has more. Let no limit "
            "of the Batcher shrink from epoch to epoch, or write the loop over epochs yourself."
        )
    if plan.draw == 1 != epoch:
        plan = plan.items(permutation(0, epoch, len(plan)), staying=["complete_frac"])
    if len(plan) <= (steps - 1) * width or not shard or shard._drop:
        plan = _halved(plan, steps * width)
    if shard:
        counted.append(StageState([]))
        return shard._plan(plan, counted[-1]), counted
    return _in_steps(plan, steps, ranks), counted


def _halved(plan: Plan, count: int) -> Plan:
    """The plan with its largest batches cut in two, until there are `count`."""
    offsets = plan.offsets
    if offsets is None or len(plan) >= count:
        return plan
    while (missing := min(count, plan.num_samples) - (len(offsets) - 1)) > 0:
        sizes = np.diff(offsets)
        largest = np.argsort(-sizes, kind="stable")[:missing]
        offsets = np.union1d(offsets, offsets[largest] + sizes[largest] // 2)
    if (rows := plan.columns.get("row_idx")) is not None:
        plan = plan.with_columns(row_idx=rows - np.repeat(rows[offsets[:-1]], np.diff(offsets)))
    return replace(plan, offsets=offsets)


def _in_steps(plan: Plan, steps: int, ranks: int) -> Plan:
    """Exactly so many batches, of which those of one step report the same progress."""
    if surplus := len(plan) - steps * ranks:
        plan = plan.items(np.arange(steps * ranks)).noting(
            f"data_loader: dropped the last {surplus} batch(es) of epoch {plan.epoch}: too few for {ranks} ranks, and "
            "too small to be divided. End the pipeline with Shard(..., drop_remainder=False) to keep them."
        )
    if ranks == 1:
        return plan
    progress = np.repeat(np.arange(len(plan)) // ranks + 1, np.diff(plan.bounds()))
    return replace(plan.with_columns(complete_frac=compact(progress)), total=steps)
