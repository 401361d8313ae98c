"""The saved state of a loader without lengths: the pipeline's, inside the keys that format 2 had.

`torch.distributed.checkpoint` looks in a checkpoint for the keys of the state that it is to replace, so they stay.
Formats 1 and 2 held the workers' states inside one of torchdata's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rfx._frameworks import saved
from rfx.data.pipeline import Pipeline, Position

from .worker import Share

_CALLER = "data_loader"
_KEYS = {"pipeline", "num_workers", "position", "torchdata"}


def wrapped(state: dict[str, Any]) -> dict[str, Any]:
    return saved.sealed(
        {"version": saved.VERSION, "pipeline": state, "num_workers": 0, "position": [], "torchdata": []}
    )


def unwrapped(state: Any, pipeline: Pipeline) -> Any:
    """The pipeline's state for a loader's of any format. Anything else is the pipeline's to judge."""
    if not isinstance(state, Mapping) or set(state) - {"version", "checksum"} != _KEYS:
        return state
    saved.check_version(_CALLER, version := state.get("version", 1))
    try:
        if "version" in state or "checksum" in state:
            saved.check_seal(state)
        if version > 2:
            return state["pipeline"]
        own, progress, ended, inner = _of_format_1(state) if version == 1 else _of_format_2(state)
        workers = inner and of_torchdata(inner, progress)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise saved.damaged(_CALLER, error) from error
    return pipeline.state_of(migrated(pipeline, pipeline.position_in(own), ended, workers))


def _of_format_2(state: Mapping[str, Any]) -> tuple[Any, ...]:
    progress, ended = state["position"] or ((), False)
    return state["pipeline"], progress, ended, saved.unpacked(state["torchdata"])


def _of_format_1(state: Mapping[str, Any]) -> tuple[Any, ...]:
    """No checksum vouches for it, so its parts must agree."""
    own, position, inner = state["pipeline"], state["position"], state["torchdata"]
    if bool(inner) != bool(position and not position["ended"]) or (position and position["epoch"] != own["epoch"]):
        raise ValueError("its position does not agree with its workers' states")
    if not position:
        return own, (), False, None
    if len(position["progress"]) != max(state["num_workers"], 1):
        raise ValueError("it does not have the progress of each worker")
    if inner and not state["num_workers"]:
        own, inner = inner["dataset_state"]["pipeline"], None
        if own["epoch"] != position["epoch"]:
            raise ValueError("its epochs differ")
    return own, position["progress"], position["ended"], inner


def of_torchdata(state: Mapping[str, Any], progress: Any) -> dict[str, Any]:
    snapshot = state["_snapshot"]
    workers = [snapshot["_worker_snapshots"][f"worker_{index}"]["dataset_state"] for index in range(len(progress))]
    # Each worker began with a step that had no batch, and torchdata counted those too.
    openings = sum(not worker["opened"] for worker in workers)
    return {
        "shares": [Share(worker["pipeline"], progress=each) for worker, each in zip(workers, progress)],
        "turn": 0 if openings else (snapshot["_last_yielded_worker_id"] + 1) % len(workers),
        "skip": max(state["_steps_since_snapshot"] - openings, 0),
    }


def migrated(pipeline: Pipeline, own: Position, ended: bool, workers: Any) -> Position:
    """The position for what an old loader knew beyond its pipeline's `own`."""
    if ended or not workers:
        return replace(own, drained=True) if ended else own
    shares = []
    for index, share in enumerate(workers["shares"]):
        try:
            position = pipeline.position_in(share.state, worker=(index, len(workers["shares"])))
            if position.epoch != own.epoch:
                raise ValueError("its epochs differ")
        except ValueError as error:
            raise saved.damaged(_CALLER, error) from error
        shares.append(share._replace(state=pipeline.state_of(position)))
    return replace(own, workers={**workers, "shares": shares})
