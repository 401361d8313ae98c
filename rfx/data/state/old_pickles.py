"""Pickles from before `pickles.load`. They name the modules of their release, and hold each object's attributes."""

from __future__ import annotations

from collections import deque
from typing import Any

from ... import data
from ..._released import old_module
from .._samples import Batch
from ..drivers.passes import Pass
from ..stages.base import Stage
from ..stages.source import Reader
from . import migrations
from .pickles import class_of
from .position import Position

#: What the releases' stages had. Any other attribute is a subclass's own.
_ATTRIBUTES = """
    _around_stream _between _bin_size _buckets _counts_all _dataset _drop _epoch _fitted_steps _fn _indexed _key _keys
    _latest _length _lengths _limits _max_lens _multiples _num_buffers _opened _overlong _owner _pass _rank _reader
    _rows _seed _settings _size _step _told _warned _worker _world_size
""".split()


class _Attributes:
    """Stands in for a class that is gone."""


def register() -> None:
    members: dict[str, dict[str, Any]] = {
        "_batchers": {"Batcher": data.Batcher, "BucketBatcher": data.BucketBatcher},
        "_chunker": {"Chunker": data.Chunker},
        "_collate_rows": {"collate_rows": data.collate_rows},
        "_items": {"EmptyBatch": Batch},
        "_journal": {"Buffer": list, "Queue": deque},
        "_lengths": {"Lengths": _Attributes},
        "_map": {"Map": data.Map},
        "_ordering": {"LaplaceOrdering": data.LaplaceOrdering, "ShuffleBuffer": data.ShuffleBuffer},
        "_plan": {"Plan": _Attributes},
        "_row_packer": {"RowPacker": data.RowPacker},
        "_shard": {"Shard": data.Shard},
        "_source": {"Source": data.Source},
        "_stage": {"Reader": Reader, "Stage": Stage},
        "_state": {"Pass": _Attributes, "StageState": _Attributes},
    }
    for name, classes in members.items():
        old_module(f"rfx.data.{name}", **classes)


def restore(stage: Stage, old: dict[str, Any]) -> None:
    """Build a blank stage from the attributes that it had. It keeps its settings, also those that were defaults."""
    arguments = {**old["_settings"], **old.get("_limits", {})}
    arguments.update({name: old[f"_{name}"] for name in ("rank", "fn") if f"_{name}" in old})
    if stage._name == "BucketBatcher":
        arguments["overlong"] = "drop"
    if stage._name == Reader._name:
        arguments["owner"] = old["_owner"]
    if old.get("_lengths"):
        arguments["lengths"] = old["_lengths"]._arrays.get(None, old["_lengths"]._arrays)
    upstream = old["_dataset"] if "_dataset" in old else (old["_between"] or [old["_reader"]])[-1]
    class_of(stage._name).__init__(stage, upstream, **arguments)
    vars(stage).update({name: value for name, value in old.items() if name not in _ATTRIBUTES})

    pipeline, run = stage._pipeline, old.get("_pass")
    if isinstance(stage, Reader):
        stage._opened = old["_opened"]
        pipeline.set_epoch(old["_epoch"])  # which all later stages follow
    if run and run.epoch == pipeline.epoch and not run.unknown:
        position = _position(run, stage)
        pipeline.restore(run.epoch, *((None, Pass(position)) if run.started else (position, None)))


def _position(run: Any, last: Stage) -> Position:
    """By way of the state that the pass would have saved."""
    entries = []
    for number, (stage, state) in enumerate(zip(last._stages, run.states)):
        if delivered := getattr(run, "delivered", None):
            buffers, queue, count, *tally = delivered[number]
            buffers, queue = [_replayed(*each) for each in buffers], _replayed(*queue)
        else:
            buffers = [[origin for origin, _ in buffer] for buffer in state.buffers]
            queue, count = list(state.queue), state.count
            tally = [state.dropped_samples, state.dropped_batches, getattr(state, "cut_samples", 0)]
        saved = {"count": count, "buffers": buffers, "queue": queue, "dropped": tally, "cut": tally[2]}
        entries.append({"stage": stage._name, "settings": stage._settings(), **saved})
    flags = {"fitted": getattr(run, "fitted", 0), "from_format_1": getattr(run, "from_format_1", True)}
    state = {"epoch": run.epoch, "worker": run.worker, **flags, "stages": entries}
    return migrations.position_in(state, last._pipeline)


def _replayed(base: Any, log: list[tuple[Any, ...]], count: int) -> list[Any]:
    """What a buffer held at a mark: an old copy of it, after so many logged calls."""
    values = base.copy()
    for method, *arguments in log[:count]:
        getattr(values, method)(*arguments)
    return list(values)
