"""A Dim's lengths on a device, whose work is queued: they may be read on another stream, or in a CUDA graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._backends import Backend, Device, under_dynamo

if TYPE_CHECKING:
    from .dim import Dim


def guard_lengths(dims: Iterable[Dim], backend: Backend, like: Device) -> None:
    """Call this before work on the device of ``like`` reads the lengths of these Dims.

    A CUDA graph would keep lengths from outside for all of its replays, so it is refused those. And no user can reach
    a Dim's array to keep its memory from being used again while another queue still reads it, so that is done here.
    """
    if like is None or under_dynamo():
        return
    capturing = backend._capturing(like)
    for dim in dims:
        size, mirror = dim._size, dim._mirror
        if size is None:
            continue
        if capturing and not dim._replayed:
            raise ValueError(
                f"Dim: the lengths of {dim._name!r} were set outside this CUDA graph, so every replay would use "
                "them. Make the Dims inside the captured step, as from_padded does, from lengths on the device."
            )
        if mirror is None or mirror.queue != backend._queue(like):
            size._backend._hold_for_queue(size._raw)
