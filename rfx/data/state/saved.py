"""The saved form of a pipeline's position: format 3. A checksum covers all of it.

`torch.distributed.checkpoint` loads into the keys that the running program's own state has, at any depth. So every
state of a pipeline has the same keys, which are also those of format 2, and whatever else there is stands in JSON text:

    fitted                  `Position.dealt`, or 0
    stages[n]["buffers"]    what waits in the stage, the sample that it is cutting, and the number of the next piece
    stages[n]["queue"]      its queue, or the rank of a Shard

The first stage has neither buffers nor a queue, and keeps under these keys what concerns the whole pass.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..stages.base import Stage
from ..stages.shard import Shard
from . import migrations
from .audit import audit
from .fingerprints import Fingerprints
from .position import Place, Position, Tally

if TYPE_CHECKING:
    from ..pipeline import Pipeline

VERSION = 3


def save(position: Position, stages: Sequence[Stage]) -> dict[str, Any]:
    entries = [
        {
            **entry,
            "count": place.count,
            "buffers": _text([place.waiting, place.cutting, place.piece]),
            "queue": _text(stage._rank if isinstance(stage, Shard) else place.queue),
            "dropped": [place.tally.dropped_samples, place.tally.dropped_batches],
            "cut": place.tally.cut_samples,
        }
        for stage, entry, place in zip(stages, _layout(stages), position.places)
    ]
    fingerprints = list(position.fingerprints.items())
    entries[0]["queue"] = _text([position.drained, position.old_defaults, fingerprints, position.failures])
    entries[0]["buffers"] = _text([position.workers, position.note])
    return sealed(
        {
            "version": VERSION,
            "epoch": position.epoch,
            "worker": list(position.worker),
            "fitted": list(position.dealt) if position.dealt else 0,
            "from_format_1": position.from_format_1,
            "stages": entries,
        }
    )


def position_in(state: Mapping[str, Any]) -> Position:
    """Of a state of format 3 that has been checked."""
    first, *others = state["stages"]
    places = [Place(count=first["count"])]
    for entry in others:
        waiting, cutting, piece = json.loads(entry["buffers"])
        tally = Tally(entry["dropped"][0], entry["dropped"][1], entry["cut"])
        queue = () if entry["stage"] == "Shard" else json.loads(entry["queue"])
        places.append(Place(waiting, queue, cutting, piece, entry["count"], tally))
    drained, old_defaults, fingerprints, failures = json.loads(first["queue"])
    workers, note = json.loads(first["buffers"])
    return Position(
        state["epoch"],
        places,
        tuple(state["worker"]),
        drained=drained,
        fingerprints=Fingerprints(fingerprints),
        failures=tuple(failures),
        dealt=tuple(state["fitted"]) if state["fitted"] else None,
        from_format_1=state["from_format_1"],
        old_defaults=old_defaults,
        workers=workers,
        note=note,
    )


def load(caller: str, state: Any, pipeline: Pipeline, worker: tuple[int, int]) -> Position:
    """The position in a state of any format, if it is one of this pipeline and this worker."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"{caller}: this is not the state of a pipeline. Pass what state_dict() returned.")
    check_version(caller, state["version"])
    state = _plain(state)
    try:
        if state["version"] > 1:
            check_seal(state)
        position = position_in(state) if state["version"] == VERSION else None
        difference = _difference(state, pipeline, worker, position)
        if state["version"] == 1 and not difference:
            audit(state, pipeline._reader._indexed)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(caller, error) from error
    if difference:
        raise ValueError(
            f"{caller}: the state is from another pipeline: {difference}. "
            "Build the pipeline as it was, or start an epoch afresh with set_epoch()."
        )
    if position:
        return position.for_stages(len(pipeline.stages))
    for entry in state["stages"] if state["version"] == 2 else ():
        entry.update(buffers=unpacked(entry["buffers"]), queue=unpacked(entry["queue"]))
    return migrations.position_in(state, pipeline)


def _layout(stages: Sequence[Stage]) -> list[dict[str, Any]]:
    return [{"stage": stage._name, "settings": _plain(stage._settings())} for stage in stages]


def _difference(state: Any, pipeline: Pipeline, worker: tuple[int, int], position: Position | None) -> str | None:
    theirs, ours = state["stages"], _layout(pipeline.stages)
    # A position is among the batches of all ranks. So it holds under any last Shard, and with lengths under none too.
    if pipeline.planned:
        theirs, ours = (each[:-1] if each[-1]["stage"] == "Shard" else each for each in (theirs, ours))
    names = [" -> ".join(entry["stage"] for entry in each) for each in (theirs, ours)]
    if names[0] != names[1]:
        return "its stages are {}, and here they are {}".format(*names)
    between_epochs = position and (position.ended or not position.started)
    for number, (old, new) in enumerate(zip(theirs, ours), 1):
        settings = dict(old["settings"])
        if new["stage"] == "Shard":
            if between_epochs or number == len(pipeline.stages):
                continue
            # What waits in later stages is one rank's own, unless they know it by its step in a plan.
            rank = pipeline.stages[number - 1]._arguments["rank"]
            if position and old["queue"] != _text(rank) and not _only_maps_follow_the_plan(pipeline, number):
                return f"its Shard, which is not the last stage, has rank={old['queue']}, and here rank={rank}"
            if not position and settings["drop_remainder"] and new["settings"]["drop_remainder"] is None:
                settings["drop_remainder"] = None  # the old default
        for name in {**new["settings"], **settings}:
            if settings.get(name, ...) != new["settings"].get(name, ...):
                return f"its {new['stage']} has {_setting(settings, name)}, and here {_setting(new['settings'], name)}"
    if tuple(state["worker"]) != worker:
        return "it is that of loader worker {} of {}".format(*state["worker"])
    return None


def _only_maps_follow_the_plan(pipeline: Pipeline, number: int) -> bool:
    return number == pipeline._num_planned and all(stage._name == "Map" for stage in pipeline.stages[number:])


def _setting(settings: dict[str, Any], name: str) -> str:
    return f"{name}={settings[name]!r}" if name in settings else f"no {name}"


def check_version(caller: str, version: Any) -> None:
    if version not in range(1, VERSION + 1):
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


def unpacked(value: Any) -> Any:
    """Format 2 wrote `{"a": 1}` as `["{}", "a", 1]`, and `["a"]` as `["[]", "a"]`."""
    if not isinstance(value, (list, tuple)):
        return value
    entries = [unpacked(entry) for entry in value]
    if value and value[0] == "{}":
        return dict(zip(entries[1::2], entries[2::2]))
    return entries[1:] if value and value[0] == "[]" else entries


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False, default=lambda entry: entry.tolist())


def _plain(value: Any) -> Any:
    """A deep copy in the types that JSON and `torch.load` give back unchanged."""
    if type(value) in (int, float, str):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(entry) for entry in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(entry) for key, entry in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
