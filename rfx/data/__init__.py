"""From a dataset to batches of Tensors, with little padding, exact resuming, and any number of ranks.

A *pipeline* is a chain of stages. Each takes the stage before it, or any iterable, as its first argument. The batchers
yield lists of samples, which `collate` or `collate_rows` turn into Tensors. No framework is imported.

**A sample** is a dict. Its *sequences* are lists of numbers and arrays: NumPy's, Arrow's, or a framework's on the host.
They may be empty. Everything else is *metadata*, which no limit counts: scalars, strings, lists of strings, and
whatever stands under the keys below. A sequence inside another value goes by its path, such as `"audio.array"` in
`{"audio": {"array": wave}}` or `"audio.0"` in `{"audio": (wave, rate)}`. The outer key stands for the longest sequence
inside.

| Key | Set by | Meaning |
|---|---|---|
| `epoch` | `Source` | The epoch, from 1. |
| `seq_idx` | `Source` | The place in the order in which this epoch is read. |
| `dataset_idx` | `Source` | The place in the dataset. Sort results by it to put them back in order. |
| `num_seqs` | `Source` | The dataset's length, or -1 if it has none. |
| `complete_frac` | `Source` | The share of the epoch's samples that is done, in (0, 1], or -1 if there is no length. |
| `chunk_idx` | `Chunker`, `overlong="split"` | The place of a chunk in its sample, from 0. |
| `row_idx` | `RowPacker` | The sample's row in its batch. |
| `seq_tag` | you | A name, which error messages quote. |

It is an error if your dataset has a key that one of your stages sets. No stage changes a sample in place.

**Progress** never falls from one batch to the next, and the last batch reports 1, also if samples were dropped. For
that, a stage that reorders samples hands out the `complete_frac` values in the order in which they came. All chunks of
a sample have its progress, so the last few batches may all report 1.

**After an exception** in the dataset or in a step of yours, you can go on with `next`. Only that sample is left out, or
with `Source(lengths=...)` its whole batch. A generator cannot go on, and the following `next` says so.

**An iterable of your own** can be a step that joins or mixes samples. The pipeline calls its `set_epoch`, or else
passes the epoch on to the stages that it keeps in its attributes, also inside further iterables. A generator can be
read only once.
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
