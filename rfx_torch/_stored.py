"""The pickle format of loaders: the arguments that build one. Its pipeline has the position.

Users' pickles name ``rfx_torch._stored.load``, so it never moves, and it reads every version that was ever written.
"""

from __future__ import annotations

from typing import Any

from ._loader.build import data_loader
from ._loader.streamed import StreamedLoader

_VERSION = 1


def store_loader(loader: Any) -> tuple[Any, ...]:
    dataset, options, dealt = loader.dataset, loader._options(), getattr(loader.batch_sampler, "dealt", None)
    if isinstance(loader, StreamedLoader):
        options["stateful"] = type(loader) is not StreamedLoader
        options["snapshot_every_n_steps"] = dataset.every * max(loader.num_workers, 1)
    return load, (_VERSION, dataset.pipeline.stages[-1], dataset.collate_fn, options, dealt)


def load(version: int, batches: Any, collate_fn: Any, options: dict[str, Any], dealt: tuple[int, int] | None) -> Any:
    if version > _VERSION:
        raise ValueError(f"This pickle has format {version}, but this rfx reads up to {_VERSION}. Upgrade rfx.")
    loader: Any = data_loader(batches, collate_fn=collate_fn, **options)
    if dealt:
        loader.batch_sampler.dealt = dealt
    return loader
