"""Loaders that the first two releases pickled. Their classes are found here, and turn into today's loaders."""

from __future__ import annotations

from typing import Any, NamedTuple

from rfx._frameworks import old_module
from rfx.data.pipeline import Pass, pipeline_of

from .base import OPTIONS, Loader, collated, unchanged
from .build import data_loader
from .states import migrated, of_torchdata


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
        if "snapshot_every_n_steps" in old:
            options.update(stateful=True, snapshot_every_n_steps=old["snapshot_every_n_steps"])
        collate_fn = old["collate_fn"].args[0] if sampler else old["dataset"].collate_fn
        new: Any = data_loader(old["dataset"].pipeline, collate_fn=collate_fn, **options)
        if sampler and sampler.ranks[1] > 1:
            new.batch_sampler.dealt = sampler.ranks
        run = old.get("_resume") or old.get("_run")
        if run and run.epoch == pipeline.epoch and (run.position.ended or run.position.workers):
            progress, ended, workers = run.position
            start = pipeline.at(run.epoch).next_start()
            position = migrated(pipeline, start, ended, workers and of_torchdata(workers, progress))
            if old.get("_resume"):
                pipeline.load_state_dict(pipeline.state_of(position))
            else:
                pipeline.report_on(Pass(position, ended))
        self.__class__, self.__dict__ = type(new), vars(new)


old_module("rfx_torch._loader", Loader=_Loader, _Steps=_Part, Run=_Part, Position=_Position, _unchanged=unchanged)
old_module("rfx_torch._loader_base", collated=collated)
old_module("rfx_torch._loader_planned", PlannedLoader=_Loader, _Batches=_Part, _Orders=_Part)
old_module("rfx_torch._loader_stateful", StatefulLoader=_Loader)
old_module("rfx_torch._loader_streams", WholeStream=_Part)
