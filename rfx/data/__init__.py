"""From a dataset to batches of Tensors, with little padding, exact progress, resuming and ranks.

A sample is a dict of arrays whose first axis is time; scalars and strings are metadata. Each stage takes the stage
before it, or any iterable. `set_epoch`, `state_dict` and `load_state_dict` on the last stage cover the whole pipeline.
"""

from ._batchers import Batcher, BucketBatcher
from ._chunker import Chunker
from ._collate import collate, collate_rows
from ._config import batching_from_config
from ._map import Map
from ._ordering import LaplaceOrdering, ShuffleBuffer
from ._row_packer import RowPacker
from ._shard import Shard
from ._source import Source
from ._stats import PaddingStats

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
