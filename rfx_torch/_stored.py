"""The pickle format of loaders: the arguments that build one, and its saved states.

Users' pickles name ``rfx_torch._stored.load``, so it never moves, and it reads every version that was ever written.
"""

from __future__ import annotations

from typing import Any

from ._loader.base import Loader
from ._loader.build import loader_of
from ._loader.planned import PlannedLoader
from ._loader.streamed import StreamedLoader

_VERSION = 1


def store_loader(loader: Loader) -> tuple[Any, ...]:
    dataset, options = loader.dataset, loader._options()
    if isinstance(loader, PlannedLoader):
        options["ranks"] = loader.batch_sampler.ranks
        return load, (_VERSION, dataset.pipeline, dataset.collate_fn, options, None)
    options["stateful"] = type(loader) is not StreamedLoader
    options["snapshot_every_n_steps"] = dataset.every * max(loader.num_workers, 1)
    return load, (_VERSION, dataset.pipeline, dataset.collate_fn, options, dataset.saved_states())


def load(version: int, pipeline: Any, collate_fn: Any, options: dict[str, Any], states: Any) -> Loader:
    if version > _VERSION:
        raise ValueError(f"This pickle has format {version}, but this rfx reads up to {_VERSION}. Upgrade rfx.")
    loader = loader_of(pipeline, collate_fn, **options)
    if states:
        loader.dataset.restore_states(states, loader.num_workers)
    return loader
