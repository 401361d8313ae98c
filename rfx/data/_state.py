"""Where a pipeline stands within an epoch, and the saved form of that."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._items import Item, positions_in

VERSION = 1


@dataclass
class StageState:
    """All that a stage remembers. It is up to date whenever the stage yields."""

    buffers: list[list[Item]]
    count: int = 0
    #: Values that leave in the order in which they came, while their samples change places.
    queue: deque[Any] = field(default_factory=deque)
    dropped_samples: int = 0
    dropped_batches: int = 0


@dataclass
class Pass:
    """One pass over the data. Each iterator has its own, so two iterators never disturb each other."""

    epoch: int
    #: (index, count) of the loader worker that runs this pass.
    worker: tuple[int, int]
    states: list[StageState]
    #: False in a loaded state until it is iterated: until then its buffers hold only recipes.
    started: bool = False
    #: Why `states` does not tell where the pipeline stands, if it does not.
    unknown: str | None = None


def save(position: Pass, layout: list[dict[str, Any]]) -> dict[str, Any]:
    stages = [
        {
            **entry,
            "count": state.count,
            "buffers": [[recipe for recipe, _ in buffer] for buffer in state.buffers],
            "queue": list(state.queue),
            "dropped": [state.dropped_samples, state.dropped_batches],
        }
        for entry, state in zip(layout, position.states)
    ]
    return _plain({"version": VERSION, "epoch": position.epoch, "worker": position.worker, "stages": stages})


def load(caller: str, saved: Any, layout: list[dict[str, Any]], fresh: Pass) -> Pass:
    """Check a saved state against a pipeline's layout and its state at the start of an epoch."""
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise ValueError(f"{caller}: this is not the state of a pipeline. Pass what state_dict() returned.")
    if saved["version"] != VERSION:
        raise ValueError(
            f"{caller}: the state has format version {saved['version']!r}, but this rfx reads version {VERSION}. "
            "Load it with the rfx that saved it."
        )
    saved = _plain(saved)
    try:
        difference = _difference(saved, _plain(layout), fresh.worker)
        if difference is None:
            states = [_load_stage(entry, len(state.buffers)) for entry, state in zip(saved["stages"], fresh.states)]
            return Pass(_count(saved["epoch"], 1), fresh.worker, states)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{caller}: the state is damaged ({error!r}). Pass what state_dict() returned.") from error
    raise ValueError(
        f"{caller}: the state is from another pipeline: {difference}. "
        "Build the pipeline as it was, or start an epoch afresh with set_epoch()."
    )


def _difference(saved: dict[str, Any], layout: list[dict[str, Any]], worker: tuple[int, int]) -> str | None:
    theirs, ours = (" -> ".join(entry["stage"] for entry in entries) for entries in (saved["stages"], layout))
    if theirs != ours:
        return f"its stages are {theirs}, and here they are {ours}"
    for old, new in zip(saved["stages"], layout):
        for name, value in new["settings"].items():
            if old["settings"][name] != value:
                return f"its {new['stage']} has {name}={old['settings'][name]!r}, and here {name}={value!r}"
    if tuple(saved["worker"]) != worker:
        return "it is that of loader worker {} of {}".format(*saved["worker"])
    return None


def _load_stage(entry: dict[str, Any], num_buffers: int) -> StageState:
    if len(entry["buffers"]) != num_buffers:
        raise ValueError(f"{entry['stage']} has {num_buffers} buffers")
    for position in positions_in(entry["buffers"]):
        _count(position)
    buffers: list[list[Item]] = [[(recipe, None) for recipe in buffer] for buffer in entry["buffers"]]
    samples, batches = map(_count, entry["dropped"])
    return StageState(buffers, _count(entry["count"]), deque(entry["queue"]), samples, batches)


def _count(value: Any, minimum: int = 0) -> int:
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{value!r} is not a count")
    return value


def _plain(value: Any) -> Any:
    """A deep copy in the types that JSON and `torch.load` give back unchanged."""
    if type(value) in (int, float, str):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(entry) for entry in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(entry) for key, entry in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
