"""What the loaders with and without lengths share."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

import rfx
from rfx.data import Shard
from rfx.data._samples import check_int
from rfx.data._stage import Stage

Batch = TypeVar("Batch", covariant=True)


def collated(collate_fn: Callable[[Any], Any], batch: Any) -> Any:
    result = collate_fn(batch)
    if not isinstance(result, rfx.TensorDict):
        return result
    with on_the_host():
        return result.to("torch")


def on_the_host() -> AbstractContextManager[Any]:
    """Batches, and the seed that torch draws for its workers, belong on the host, whatever the default device is."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def checked_epoch(epoch: Any) -> int:
    return check_int("data_loader.set_epoch", "epoch", epoch, minimum=0)


def shard_of(pipeline: Stage) -> Shard | None:
    return next((stage for stage in pipeline._stages() if isinstance(stage, Shard)), None)


def warn_unless_sharded(pipeline: Stage) -> None:
    """For a trainer that takes the loader as it is."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and torch.distributed.get_world_size() > 1 and not shard_of(pipeline):
        warnings.warn(
            f"data_loader: each of the {torch.distributed.get_world_size()} ranks gets all batches, since neither the "
            "pipeline nor the trainer divides them. End the pipeline with Shard(batches, rank=..., world_size=...).",
            stacklevel=1,
        )
