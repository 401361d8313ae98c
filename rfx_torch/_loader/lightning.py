"""What Lightning needs beyond the interface of a DataLoader."""

from __future__ import annotations

from functools import partial
from typing import Any

from .base import Batch, Loader


def for_lightning(loader: Loader[Batch], trainer: Any) -> Loader[Batch]:
    """Tell a loader without a `len()` which Lightning trainer it serves, and return it.

    Use it as `trainer.fit(module, for_lightning(loader, trainer))`. Lightning takes the first batch of such a loader
    before it sets the epoch, so the loader has to look the epoch up. Without this call it still trains, and resumes
    within an epoch, but resuming at the end of one is an error.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"for_lightning: expected what rfx_torch.data_loader returns, got a {type(loader).__name__}.")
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
