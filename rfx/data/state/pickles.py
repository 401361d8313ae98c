"""The pickle format of stages, pipelines, batches and PaddingStats.

Users' pickles name `rfx.data.state.pickles.load`, so it never moves, and it reads every version that was ever written.
A stage is stored as the call that builds it, with its epoch and its saved states.
"""

from __future__ import annotations

from typing import Any

import rfx.data

from .._samples import Batch
from ..drivers.passes import Pass
from ..stages.base import Stage
from ..stages.source import Reader
from . import saved

_VERSION = 1


def stored(kind: str, *fields: Any) -> tuple[Any, ...]:
    return load, (_VERSION, kind, *fields)


def store_stage(stage: Stage) -> tuple[Any, ...]:
    pipeline, run = stage._pipeline, stage._pipeline._pass
    upstream = stage._given if isinstance(stage, Reader) else stage._before[-1]
    positions = [pipeline._loaded if pipeline.resuming else None, run and run.position()]
    progress = {
        "epoch": pipeline.epoch,
        "states": [each and saved.save(each, pipeline.stages) for each in positions],
        "complete": bool(run and run.complete),
        "opened": isinstance(stage, Reader) and stage._opened,
    }
    cls = class_of(stage._name)
    subclass, own = None, {}
    if type(stage) is not cls:
        ours = vars(cls(upstream, **stage._arguments))
        subclass, own = type(stage), {name: value for name, value in vars(stage).items() if name not in ours}
    return stored("stage", stage._name, upstream, stage._arguments, progress, subclass, own)


def load(version: int, kind: str, *fields: Any) -> Any:
    if version > _VERSION:
        raise ValueError(f"This pickle has format {version}, but this rfx reads up to {_VERSION}. Upgrade rfx.")
    if kind == "stage":
        return _load_stage(*fields)
    if kind == "Pipeline":
        return fields[0]._pipeline
    result = Batch(fields[0]) if kind == "Batch" else rfx.data.PaddingStats()
    vars(result).update(fields[-1])
    return result


def _load_stage(name: str, upstream: Any, arguments: Any, progress: Any, subclass: Any, own: Any) -> Stage:
    cls = class_of(name)
    stage = object.__new__(subclass or cls)
    cls.__init__(stage, upstream, **arguments)
    vars(stage).update(own)
    loaded, reached = (state and saved.position_in(state) for state in progress["states"])
    stage._pipeline.restore(progress["epoch"], loaded, reached and Pass(reached, progress["complete"]))
    if progress["opened"]:
        stage._opened = True
    return stage


def class_of(name: str) -> Any:
    return Reader if name == Reader._name else getattr(rfx.data, name)
