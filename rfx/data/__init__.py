"""From a dataset to batches of Tensors, with little padding, exact progress, resuming and ranks.

A sample is a dict of arrays whose first axis is time; scalars and strings are metadata. Each stage takes the stage
before it, or any iterable. `set_epoch`, `state_dict` and `load_state_dict` on the last stage cover the whole pipeline.
"""

from ._collate import collate, collate_rows
from ._config import batching_from_config
from ._stats import PaddingStats
from .pipeline import Pipeline as _Pipeline  # noqa: F401
from .stages.batcher import Batcher
from .stages.bucket_batcher import BucketBatcher
from .stages.cutting import Chunker
from .stages.map import Map
from .stages.ordering import LaplaceOrdering, ShuffleBuffer
from .stages.row_packer import RowPacker
from .stages.shard import Shard
from .stages.source import Source
from .state import old_pickles as _old_pickles

__all__ = [
    "Batcher",
    "BucketBatcher",
    "Chunker",
    "LaplaceOrdering",
    "Map",
    "PaddingStats",
    "RowPacker",
    "Shard",
    "ShuffleBuffer",
    "Source",
    "batching_from_config",
    "collate",
    "collate_rows",
]

_old_pickles.register()
for _inside in ("pipeline", "drivers", "stages", "state"):
    del globals()[_inside]  # importing binds these here, but they are no public names
