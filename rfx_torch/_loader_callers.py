"""What the trainers do not tell a loader, read from the call stack.

They pass a bare number to `set_epoch`, wrap samplers unasked, and fetch ahead. All that rfx assumes of their insides
stands here, and none of them is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def _frames() -> Iterator[FrameType]:
    """From the nearest caller outside rfx, outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _module(frame).startswith("rfx_torch."):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _caller_is(*prefixes: str) -> bool:
    return any(_module(frame).startswith(prefixes) for frame, _ in zip(_frames(), range(1)))


def is_trainer() -> bool:
    """Whether the caller is the Trainer of transformers, whose epochs count from 0."""
    return _caller_is("transformers.trainer")


def is_lightning() -> bool:
    return _caller_is(*_LIGHTNING)


def lightning_fetches_ahead() -> bool:
    """Whether the caller is Lightning, and keeps one batch in hand, as it does for a loader without a length."""
    return is_lightning() and any(
        getattr(frame.f_locals.get("self"), "prefetch_batches", 0) == 1 for frame in _lightning_frames()
    )


def lightning_first_epoch() -> int | None:
    """Where Lightning fetches a batch before it has set any epoch: the epoch that it is about to run, from 0."""
    for frame in _lightning_frames() if is_lightning() else ():
        loop: Any = frame.f_locals.get("self")
        if frame.f_code.co_name == "setup_data" and hasattr(loop, "epoch_progress"):
            epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
            # After a checkpoint from the end of an epoch's last batch, Lightning goes straight on to the next epoch.
            at_batch_end = batches.total.completed < batches.total.processed
            over = batches.is_last_batch and at_batch_end and epochs.total.processed < epochs.total.started
            return epochs.current.processed + over
    return None


def _lightning_frames() -> Iterator[FrameType]:
    return (frame for frame in _frames() if _module(frame).startswith(_LIGHTNING))


def accelerate_ranks(sampler: Any) -> tuple[int, int] | None:
    """(rank, world size), if the caller is the wrapper by which accelerate deals out the batches of `sampler`."""
    if _caller_is("accelerate."):
        wrapper: Any = next(_frames()).f_locals.get("self")
        if getattr(wrapper, "batch_sampler", None) is sampler and hasattr(wrapper, "num_processes"):
            return wrapper.process_index, wrapper.num_processes
    return None


def in_accelerate_loader() -> bool:
    """Whether a loader that accelerate has built is running."""
    return any(_module(frame) == "accelerate.data_loader" for frame in _frames())
