"""The saved form of a pipeline's state.

Format 2 adds two things to format 1. A checksum covers all of it. And whatever changes within an epoch is `packed`
into lists, since `torch.distributed.checkpoint` expects the same dict keys in every state, at any depth.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from ._items import positions_in
from ._journal import Buffer, Queue
from ._state import Pass, StageState

VERSION = 2


def save(current: Pass, layout: list[dict[str, Any]]) -> dict[str, Any]:
    stages = [
        {
            **entry,
            "count": state.count,
            "buffers": [[packed(recipe) for recipe, _ in buffer] for buffer in state.buffers],
            "queue": [packed(value) for value in state.queue],
            "dropped": [state.dropped_samples, state.dropped_batches],
            "cut": state.cut_samples,
        }
        for entry, state in zip(_plain(layout), current.position())
    ]
    return sealed(
        {
            "version": VERSION,
            "epoch": current.epoch,
            "worker": list(current.worker),
            "fitted": current.fitted,
            "from_format_1": current.from_format_1,
            "stages": stages,
        }
    )


def load(caller: str, saved: Any, layout: list[dict[str, Any]], fresh: Pass, audit: Callable[[Pass], None]) -> Pass:
    """Check a saved state against a pipeline's layout and its state at the start of an epoch.

    `audit` stands in for the checksum that format 1 lacks, and raises a ValueError.
    """
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise ValueError(f"{caller}: this is not the state of a pipeline. Pass what state_dict() returned.")
    check_version(caller, saved["version"])
    saved = _plain(saved)
    try:
        difference = _difference(saved, _plain(layout), fresh.worker)
        if difference is None and saved["version"] == 1:
            loaded = _load_pass(_migrated(saved), fresh)
            audit(loaded)
            return loaded
        if difference is None:
            check_seal(saved)
            return _load_pass(saved, fresh)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(caller, error) from error
    raise ValueError(
        f"{caller}: the state is from another pipeline: {difference}. "
        "Build the pipeline as it was, or start an epoch afresh with set_epoch()."
    )


def check_version(caller: str, version: Any) -> None:
    if version not in (1, VERSION):
        raise ValueError(
            f"{caller}: the state has format version {version!r}, but this rfx reads versions up to {VERSION}. "
            "Load it with the rfx that saved it."
        )


def damaged(caller: str, error: Exception) -> ValueError:
    reason = error if isinstance(error, ValueError) else repr(error)
    return ValueError(f"{caller}: the state is damaged ({reason}). Pass what state_dict() returned, unchanged.")


def sealed(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with a checksum, which survives JSON and a change in the order of keys."""
    content = {key: value for key, value in state.items() if key != "checksum"}
    text = json.dumps(_sorted(content), default=repr)
    return {**content, "checksum": hashlib.sha256(text.encode()).hexdigest()[:32]}


def check_seal(state: Mapping[str, Any]) -> None:
    if sealed(state)["checksum"] != state["checksum"]:
        raise ValueError("its checksum does not match")


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return [_sorted(entry) for entry in value]
    return value


def packed(value: Any) -> Any:
    """A deep copy without dicts: `{"a": 1}` becomes `["{}", "a", 1]`, and `["a"]` becomes `["[]", "a"]`."""
    if type(value) in (int, float, str):
        return value
    if isinstance(value, (list, tuple)):
        entries = [packed(entry) for entry in value]
        return ["[]", *entries] if entries and isinstance(entries[0], str) else entries
    if type(value) is dict or isinstance(value, Mapping):
        return ["{}", *[packed(part) for pair in value.items() for part in pair]]
    return packed(value.tolist()) if hasattr(value, "tolist") else value


def unpacked(value: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return value
    entries = [unpacked(entry) for entry in value]
    if value and value[0] == "{}":
        return dict(zip(entries[1::2], entries[2::2]))
    return entries[1:] if value and value[0] == "[]" else entries


def _migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """A state of format 1 in format 2."""
    if set(saved) != {"version", "epoch", "worker", "stages"}:
        raise ValueError(f"format 1 does not have the keys {list(saved)}")
    stages = [
        {**entry, "buffers": packed(entry["buffers"]), "queue": [packed(each) for each in entry["queue"]], "cut": 0}
        for entry in saved["stages"]
    ]
    return {**saved, "epoch": _count(saved["epoch"], 1), "fitted": 0, "from_format_1": True, "stages": stages}


def _difference(saved: dict[str, Any], layout: list[dict[str, Any]], worker: tuple[int, int]) -> str | None:
    theirs, ours = (" -> ".join(entry["stage"] for entry in entries) for entries in (saved["stages"], layout))
    if theirs != ours:
        return f"its stages are {theirs}, and here they are {ours}"
    for old, new in zip(saved["stages"], layout):
        for name in {**new["settings"], **old["settings"]}:
            there, here = (_setting(entry["settings"], name) for entry in (old, new))
            if old["settings"].get(name, ...) != new["settings"].get(name, ...):
                return f"its {new['stage']} has {there}, and here {here}"
    if tuple(saved["worker"]) != worker:
        return "it is that of loader worker {} of {}".format(*saved["worker"])
    return None


def _setting(settings: dict[str, Any], name: str) -> str:
    return f"{name}={settings[name]!r}" if name in settings else f"no {name}"


def _load_pass(saved: dict[str, Any], fresh: Pass) -> Pass:
    states = [_load_stage(entry, len(state.buffers)) for entry, state in zip(saved["stages"], fresh.states)]
    return Pass(saved["epoch"], fresh.worker, states, fitted=saved["fitted"], from_format_1=saved["from_format_1"])


def _load_stage(entry: dict[str, Any], num_buffers: int) -> StageState:
    if len(entry["buffers"]) != num_buffers:
        raise ValueError(f"{entry['stage']} has {num_buffers} buffers")
    recipes = unpacked(entry["buffers"])
    for position in positions_in(recipes):
        _count(position)
    buffers = [Buffer((recipe, None) for recipe in buffer) for buffer in recipes]
    samples, batches = map(_count, entry["dropped"])
    queue = Queue(map(unpacked, entry["queue"]))
    return StageState(buffers, _count(entry["count"]), queue, samples, batches, entry["cut"])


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
