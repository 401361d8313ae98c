"""Gathering the results of batches that differ in size, which accelerate cannot do by itself."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .base import Loader


def for_accelerate(loader: Loader[Any], accelerator: Any) -> Any:
    """`accelerator.prepare(loader)`, for a loop or a Trainer that gathers a result for each sample.

    accelerate gathers only tensors of the same shape on all ranks, while these batches differ in size. From this call
    on, `gather` and `gather_for_metrics` of this `accelerator` take tensors whose first axes differ, and join them.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"for_accelerate: expected what rfx_torch.data_loader returns, got a {type(loader).__name__}.")
    if accelerator.num_processes > 1:
        from accelerate.utils import recursively_apply

        accelerator.gather = partial(recursively_apply, _joined, error_on_other_type=True)
    return accelerator.prepare(loader)


def _joined(part: torch.Tensor) -> torch.Tensor:
    from accelerate.utils import gather, pad_across_processes

    part = torch.atleast_1d(part)
    sizes = gather(torch.tensor([len(part)], device=part.device)).tolist()
    padded = gather(pad_across_processes(part, dim=0)).unflatten(0, (len(sizes), max(sizes)))
    return torch.cat([rows[:size] for rows, size in zip(padded, sizes)])
