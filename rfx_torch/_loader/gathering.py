"""accelerate gathers only tensors of one shape. Given batches of different sizes, gloo aborts and NCCL may hang.

It asks a loader nothing before it gathers, so its method has to be wrapped. Outside a loop over one of rfx's loaders,
the wrapper does nothing.
"""

from __future__ import annotations

import functools
from typing import Any

import torch


@functools.cache
def gather_unequal_batches(of: type) -> None:
    """From now on, ``gather`` joins first axes of any size, within a loop over a prepared dataset ``of`` this class."""
    from accelerate import Accelerator  # type: ignore[import-untyped]
    from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

    gather = Accelerator.gather

    @functools.wraps(gather)
    def wrapper(self: Any, tensor: Any) -> Any:
        if not isinstance(getattr(self.gradient_state.active_dataloader, "dataset", None), of):
            return gather(self, tensor)
        return recursively_apply(functools.partial(joined, self), tensor, error_on_other_type=True)

    def joined(accelerator: Any, part: torch.Tensor) -> torch.Tensor:
        if part.ndim == 0:
            return gather(accelerator, part)
        sizes = gather(accelerator, torch.tensor([len(part)], device=part.device)).tolist()
        padded = gather(accelerator, accelerator.pad_across_processes(part)).unflatten(0, (len(sizes), max(sizes)))
        return torch.cat([rows[:size] for rows, size in zip(padded, sizes)])

    Accelerator.gather = wrapper
