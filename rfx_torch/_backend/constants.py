"""Scalars and consecutive numbers. Making one is a launch, so they stay on their device where that is safe."""

from __future__ import annotations

import functools
from typing import Any

import torch

from rfx._frameworks import Backend, Number, Raw, Size

from .dtypes import NAMES

_FEWEST_KEPT, _MOST_KEPT = 1 << 16, (1 << 20) - 1  # of the numbers that stay on a device


def device_of(like: Raw) -> Any:
    return "cpu" if like is None else like.device


def scalar(backend: Backend, value: Any, like: Raw) -> Raw:
    """A number as an operand beside ``like``. Making one is a launch, so it is kept where that is safe."""
    if isinstance(value, torch.Tensor):
        return value
    queue = None if backend.tracing() or isinstance(value, torch.SymInt) else backend._queue(like)
    if queue is None:
        return backend.full((), value, NAMES[like.dtype], like)
    return _kept_scalar(0 if value is None else value, like.dtype, like.device, queue, repr(value))


@functools.lru_cache(256)
def _kept_scalar(value: Number, dtype: torch.dtype, device: torch.device, queue: Any, spelling: str) -> Raw:
    """The spelling tells 0.0 from -0.0."""
    with torch.inference_mode(False):  # or no backward pass could save it
        return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(16)
def _kept_numbers(count: int, device: torch.device, queue: Any) -> Raw:
    """-1, 0, 1, ... A view of these takes no launch."""
    with torch.inference_mode(False):
        return torch.arange(-1, count, device=device)


class TorchConstants(Backend):
    def _multiples(self, count: Size, step: Size, like: Raw, start: Size = 0) -> Raw:
        if not self._takes_adjoints() or step <= 0:
            return super()._multiples(count, step, like, start)
        queue, end = None if like is None or self.tracing() else self._queue(like), start + count * step
        if queue is None or end > _MOST_KEPT:
            return torch.arange(start, end, step, device=device_of(like))
        return _kept_numbers(max(_FEWEST_KEPT, 1 << end.bit_length()), like.device, queue)[start + 1 : end + 1 : step]

    def _constant(self, value: Number | None, raw: Raw) -> Raw:
        return scalar(self, value, raw)
