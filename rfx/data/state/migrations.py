"""States of formats 1 and 2.

In those, each stage kept its waiting items in buffers of its own design, a planned pipeline counted one rank's steps,
`Shard` and `BucketBatcher` dropped by default, and the epoch did not reach the stages inside an iterable of the user's.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..stages.base import Stage
from ..stages.bucket_batcher import BucketBatcher
from ..stages.shard import Shard
from .position import Place, Position, Tally

if TYPE_CHECKING:
    from ..drivers.deal import Planner
    from ..drivers.plan import Plan
    from ..pipeline import Pipeline


def position_in(state: dict[str, Any], pipeline: Pipeline) -> Position:
    """Of a state that has been checked, with its buffers and queues as plain values. Format 1 lacks some keys."""
    places = [_place(entry) for entry in state["stages"]]
    stages = pipeline.stages
    position = Position(
        state["epoch"],
        places,
        tuple(state["worker"]),
        from_format_1=state.get("from_format_1", True),
        old_defaults=under_old_defaults(stages) != stages,
    ).for_stages(len(stages))
    if position.old_defaults:
        warnings.warn(
            f"The state is from an rfx whose stages dropped by default. The rest of epoch {position.epoch} does so "
            "too. After it, BucketBatcher refuses a sample that fits no bucket, and a Shard keeps its last step.",
            stacklevel=1,
        )
    if stages[0]._reader._inner and position.started:
        position = replace(position, old_defaults=True)
    if not pipeline.planned or not (position.started or state.get("fitted")):
        return position
    draw, done, steps = _samples_done(state, pipeline._planner(position))
    if state.get("fitted"):  # a loader's note: the trainer's first epoch, and the length that the trainer was told
        position = replace(position, note=[1, steps])
    if not position.started:
        return position
    ended = places[0].count >= steps
    places = [Place(count=done), *[Place()] * (len(stages) - 1)]
    return replace(position, places=places, drained=ended, dealt=(draw, 0))


def under_old_defaults(stages: list[Stage]) -> list[Stage]:
    """The stages with copies that drop in place of those that did. A last Shard can deal out whatever is left."""
    result = []
    for stage in stages:
        twin: Any = object.__new__(type(stage))
        vars(twin).update(vars(stage))
        if isinstance(stage, BucketBatcher) and stage._cut.policy == "error":
            twin._cut = copy.copy(stage._cut)
            twin._cut.policy = "drop"
        elif isinstance(stage, Shard) and stage._drop is None and stage is not stages[-1]:
            twin._drop = True
        else:
            twin = stage
        result.append(twin)
    return result


def _place(entry: dict[str, Any]) -> Place:
    name, count, buffers = entry["stage"], entry["count"], entry["buffers"]
    queue = [_stamp(value) for value in entry["queue"]] if name != "Shard" else []
    tally = Tally(entry["dropped"][0], entry["dropped"][1], entry.get("cut", 0))
    if name in ("Chunker", "RowPacker"):  # their last buffer had the sample that was being cut
        cutting = buffers.pop()
        waiting = buffers[0] if buffers else []
        return Place(waiting, queue, cutting[0] if cutting else None, count if cutting else 0, 0, tally)
    waiting = [origin for buffer in buffers for origin in buffer]
    if name == "LaplaceOrdering":  # it counted bins, and kept the next sample last
        waiting, count = waiting[::-1], count * entry["settings"]["num_seqs_per_bin"] - len(waiting)
    return Place(waiting, queue, count=count, tally=tally)


def _stamp(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {} if value is None else {"complete_frac": value}


def _samples_done(state: dict[str, Any], planner: Planner) -> tuple[int, int, int]:
    """The draw, how many of its samples all ranks had been given, and the steps that the epoch had."""
    epoch, step, last = state["epoch"], state["stages"][0]["count"], state["stages"][-1]
    shard = last["settings"] if last["stage"] == "Shard" else None
    ranks, drop = (shard["world_size"], shard["drop_remainder"]) if shard else (state["fitted"] or 1, None)

    def steps_of(plan: Plan) -> int:
        return len(plan) // ranks if drop else -(-len(plan) // ranks)

    if not state["fitted"]:
        plan = planner.plan(epoch, epoch)
        return epoch, int(plan.start(min(step * ranks, len(plan)))), steps_of(plan)

    # Under a trainer, each epoch was fitted to the steps of the first.
    plan = planner.plan(1, 1)
    steps = steps_of(plan) - (not shard and steps_of(plan) * ranks > plan.num_samples)
    for draw in (*(epoch + 2**32 * attempt for attempt in range(4)), 1):
        plan = planner.plan(epoch, draw)
        may_drop = drop if shard else (steps + 1) * ranks > plan.num_samples
        if len(plan) < steps * ranks + (ranks if may_drop else 1):
            break
    offsets: Sequence[int] = range(len(plan) + 1)
    if plan.offsets is not None:
        cut = len(plan) <= (steps - 1) * ranks or drop is not False
        offsets = _halved(plan.offsets, min(steps * ranks, plan.num_samples) if cut else 0).tolist()
    return draw, offsets[min(step * ranks, len(offsets) - 1)], steps


def _halved(offsets: np.ndarray, count: int) -> np.ndarray:
    while (missing := count - (len(offsets) - 1)) > 0:
        sizes = np.diff(offsets)
        largest = np.argsort(-sizes, kind="stable")[:missing]
        offsets = np.union1d(offsets, offsets[largest] + sizes[largest] // 2)
    return offsets
