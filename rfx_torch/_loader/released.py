"""Loaders that the first two releases pickled. Their classes are found here, and turn into today's loaders."""

from __future__ import annotations

from typing import Any, NamedTuple

from rfx.data.pipeline import pipeline_of
from rfx.data.state.pickles import old_module

from .base import OPTIONS, Loader
from .build import loader_of
from .states import Saved, of_torchdata
from .steps import collated, unchanged


class _Part:
    """Any part of an old loader, with its attributes."""

    def set_trainers_epoch(self) -> None:
        """A sampler was pickled with this method of the dataset."""


class _Position(NamedTuple):
    progress: tuple[float, ...]
    ended: bool = False
    workers: Any = None


class _Loader(Loader):
    def __setstate__(self, old: dict[str, Any]) -> None:
        pipeline, sampler = pipeline_of(old["dataset"].pipeline, "data_loader"), old["batch_sampler"]
        options = {name: old[name] for name in OPTIONS if name in old}
        options["multiprocessing_context"] = old["_DataLoader__multiprocessing_context"]
        if sampler:
            ranks = sampler.ranks if sampler.ranks[1] > 1 else None
            new = loader_of(pipeline, old["collate_fn"].args[0], ranks=ranks, **options)
        else:
            every, stateful = old.get("snapshot_every_n_steps"), "snapshot_every_n_steps" in old
            collate_fn = old["dataset"].collate_fn
            new = loader_of(pipeline, collate_fn, stateful=stateful, snapshot_every_n_steps=every, **options)
            new.dataset.restore(*(_saved(old.get(name), pipeline) for name in ("_resume", "_run")))
        self.__class__, self.__dict__ = type(new), vars(new)  # type: ignore[assignment]


def _saved(run: Any, pipeline: Any) -> Saved | None:
    """What the pipeline's own pickle does not tell of a pass."""
    if run is None or run.epoch != pipeline.epoch:
        return None
    progress, ended, workers = run.position
    if ended:
        return Saved(run.epoch, "end", pipeline.start_state())
    return Saved(run.epoch, "within", pipeline.start_state(), of_torchdata(workers, progress)) if workers else None


old_module("rfx_torch._loader", Loader=_Loader, _Steps=_Part, Run=_Part, Position=_Position, _unchanged=unchanged)
old_module("rfx_torch._loader_base", collated=collated)
old_module("rfx_torch._loader_planned", PlannedLoader=_Loader, _Batches=_Part, _Orders=_Part)
old_module("rfx_torch._loader_stateful", StatefulLoader=_Loader)
old_module("rfx_torch._loader_streams", WholeStream=_Part)
