"""The saved state of a loader without lengths: the pipeline's, and each worker's.

Formats 1 and 2 held the workers' states inside one of torchdata's. They are read into the same `Saved`. Format 3 keeps
their keys, since `torch.distributed.checkpoint` looks in a checkpoint for the keys of the state that it is to replace.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rfx.data.pipeline import Pipeline
from rfx.data.state.saved import VERSION, check_seal, check_version, damaged, packed, sealed, unpacked

from .workers import Position

_CALLER = "data_loader"
_KEYS = {"pipeline", "num_workers", "position", "torchdata"}


class Saved(NamedTuple):
    epoch: int
    #: Only within an epoch does the number of workers matter.
    part: Literal["start", "within", "end"]
    #: That of the epoch's start, unless the pass was within it and had no workers.
    pipeline: Mapping[str, Any]
    workers: Position | None = None


def of_pipeline(pipeline: Pipeline) -> Saved:
    if pipeline.complete:
        return Saved(pipeline.epoch, "end", pipeline.start_state())
    state = pipeline.state_dict()
    return Saved(pipeline.epoch, "start" if state == pipeline.start_state() else "within", state)


def of_workers(position: Position, pipeline: Pipeline) -> tuple[Any, ...]:
    """Their states, also where they have sent only a snapshot."""
    return tuple(
        each if each is None or isinstance(each, Mapping) else pipeline.state_of(each) for each in position.states
    )


def written(saved: Saved, pipeline: Pipeline) -> dict[str, Any]:
    workers = saved.workers and saved.workers._replace(states=of_workers(saved.workers, pipeline))
    return sealed(
        {
            "version": VERSION,
            "pipeline": copy.deepcopy(saved.pipeline),
            "num_workers": len(workers.states) if workers else 0,
            "position": [saved.part],
            "torchdata": packed(workers or []),
        }
    )


def read(state: Mapping[str, Any], pipeline: Pipeline, num_workers: int) -> Saved:
    """Check all of `state`, and change nothing."""
    if not isinstance(state, Mapping) or set(state) not in (_KEYS, {*_KEYS, "version", "checksum"}):
        raise ValueError(f"{_CALLER}: this is not the state of a loader. Pass what its state_dict() returned.")
    check_version(_CALLER, state.get("version", 1))
    try:
        if "version" in state:
            check_seal(state)
        saved = _of_format_3(state) if state.get("version") == 3 else _of_earlier_format(state)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(_CALLER, error) from error
    epoch = pipeline.check_state(saved.pipeline, worker=(0, 1))
    states = saved.workers.states if saved.workers else ()
    if saved.part == "within" and len(states) != num_workers:
        raise ValueError(
            f"{_CALLER}: the state was saved within an epoch with num_workers={len(states)}, and here "
            f"num_workers={num_workers}. The batches depend on that number, so use the same."
        )
    for index, each in enumerate(states):
        if each is not None and pipeline.check_state(each, worker=(index, num_workers)) != epoch:
            raise damaged(_CALLER, ValueError("its epochs differ"))
    return saved


def _of_format_3(state: Mapping[str, Any]) -> Saved:
    own, workers = copy.deepcopy(state["pipeline"]), None
    if state["torchdata"]:
        progress, states, turn, since = unpacked(state["torchdata"])
        workers = Position(tuple(progress), tuple(states), turn, tuple(since))
    return Saved(own["epoch"], state["position"][0], own, workers)


def _of_earlier_format(state: Mapping[str, Any]) -> Saved:
    own, position, inner = copy.deepcopy((state["pipeline"], state["position"], state["torchdata"]))
    epoch, num_workers = own["epoch"], state["num_workers"]
    if "version" in state:
        (progress, ended), inner = position or ((), False), unpacked(inner)
    else:  # no checksum vouches for format 1
        progress, ended = (position["progress"], position["ended"]) if position else ((), False)
        if bool(inner) != bool(position and not ended) or (position and position["epoch"] != epoch):
            raise ValueError("its position does not agree with its workers' states")
        if position and len(progress) != max(num_workers, 1):
            raise ValueError("it does not have the progress of each worker")
        if inner and not num_workers:
            own = inner["dataset_state"]["pipeline"]
            if own["epoch"] != epoch:
                raise ValueError("its epochs differ")
    if ended:
        return Saved(epoch, "end", own)
    if position and not num_workers:
        return Saved(epoch, "within", own)
    return Saved(epoch, "within", own, of_torchdata(inner, progress)) if inner else Saved(epoch, "start", own)


def of_torchdata(state: Mapping[str, Any], progress: Any) -> Position:
    snapshot = state["_snapshot"]
    workers = [snapshot["_worker_snapshots"][f"worker_{index}"]["dataset_state"] for index in range(len(progress))]
    # Each worker began with a step that had no batch, and torchdata counted those too.
    openings = sum(not worker["opened"] for worker in workers)
    turn = 0 if openings else (snapshot["_last_yielded_worker_id"] + 1) % len(workers)
    since = (None,) * (state["_steps_since_snapshot"] - openings)
    return Position(tuple(progress), tuple(worker["pipeline"] for worker in workers), turn, since)
