"""What two trainers need beyond the interface of a DataLoader. rfx imports neither unless it is asked to."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .base import Batch, Loader


def for_lightning(loader: Loader[Batch], trainer: Any) -> Loader[Batch]:
    """`loader`, told of the Lightning `trainer` that it is to train with: `trainer.fit(module, for_lightning(...))`.

    Only a loader without a `len()` needs this, to resume at the start of an epoch. Lightning takes a batch from such a
    loader before it sets the epoch, so the loader has to look that up.
    """
    _check("for_lightning", loader)
    loader.dataset.epochs.coming = partial(_coming_number, trainer)
    return loader


def _coming_number(trainer: Any) -> int | None:
    """The epoch that the trainer is about to run, from 0."""
    if not trainer.training:
        return None
    epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
    # After a checkpoint from the end of an epoch's last batch, Lightning goes straight on to the next epoch.
    at_batch_end = batches.total.completed < batches.total.processed
    over = batches.is_last_batch and at_batch_end and epochs.total.processed < epochs.total.started
    return epochs.current.processed + over


def for_accelerate(loader: Loader[Any], accelerator: Any) -> Any:
    """`accelerator.prepare(loader)`, for a loop or a Trainer that gathers a result for each sample.

    accelerate gathers only tensors of the same shape on all ranks, while these batches differ in size. From this call
    on, `gather` and `gather_for_metrics` of this `accelerator` take tensors whose first axes differ, and join them.
    """
    _check("for_accelerate", loader)
    if accelerator.num_processes > 1:
        accelerator.gather = _gather
    return accelerator.prepare(loader)


def _gather(tensor: Any) -> Any:
    from accelerate.utils import gather, pad_across_processes, recursively_apply  # type: ignore[import-untyped]

    def joined(part: torch.Tensor) -> torch.Tensor:
        part = torch.atleast_1d(part)
        sizes = gather(torch.tensor([len(part)], device=part.device)).tolist()
        padded = gather(pad_across_processes(part, dim=0)).unflatten(0, (len(sizes), max(sizes)))
        return torch.cat([rows[:size] for rows, size in zip(padded, sizes)])

    return recursively_apply(joined, tensor, error_on_other_type=True)


def _check(name: str, loader: Any) -> None:
    if not isinstance(loader, Loader):
        raise TypeError(f"{name}: expected what rfx_torch.data_loader returns, got a {type(loader).__name__}.")
