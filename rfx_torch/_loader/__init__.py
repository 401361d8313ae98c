"""A torch DataLoader over an `rfx.data` pipeline.

A loader has no position of its own: it runs the pipeline's passes, and tells the pipeline what the loop has received.
It reads through a private DataLoader. Its public `dataset` and samplers are for trainers, which set the epoch there
(`epochs`) or build a loader of their own from them (`parts`). With lengths the workers read batches that the main
process has planned (`planned`). Without, each runs the pipeline on its share (`streamed`, `worker`).
"""

from . import old_pickles  # noqa: F401  (it makes the names in old pickles importable)
from .build import data_loader
from .lightning import for_lightning

__all__ = ["data_loader", "for_lightning"]
