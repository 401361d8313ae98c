"""Arrays and numbers as the kernels take them. What cannot be made so raises ``Unsupported``."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence

import torch

from rfx._engines.axes import Axes, arranged
from rfx._frameworks import Backend, Number, Raw, to_index

from . import Unsupported
from .kernels.places import BLOCK as _BLOCK

BLOCK: int = _BLOCK.value
MAX_SIZE = 2**30  # of a row, a line and the number of lines, by which the kernels divide in 32 bits
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_VECTOR_BYTES = 16


def checked(size: int) -> int:
    if not 0 < size <= MAX_SIZE:
        raise Unsupported
    return size


def blocks(count: int) -> int:
    return -(-count // BLOCK)


def dense(backend: Backend, raw: Raw, axes: Axes, over: Sequence[int], broadcast: bool = False) -> Raw:
    """The array, arranged and contiguous. It begins with the axes ``over``, and is copied to them only if asked."""
    raw = raw if axes is None else arranged(backend, raw, axes)
    if raw.shape[: len(over)] != tuple(over):
        if not broadcast:
            raise Unsupported
        raw = raw.expand(*over, *raw.shape[len(over) :])
    return raw.contiguous()


def vectors(row: Sequence[int], result: Raw, *others: Raw) -> tuple[int, int]:
    """How many vectors make a row of these arrays, and how many items a vector."""
    items, size = checked(math.prod(row)), result.element_size()
    if size > 8:
        raise Unsupported
    addresses = result.data_ptr() | items * size
    for raw in others:
        if raw is not None:
            if raw.dtype != result.dtype:
                raise Unsupported
            addresses |= raw.data_ptr()
    wide = 1 if addresses % _VECTOR_BYTES else _VECTOR_BYTES // size
    return items // wide, wide


def repeats(shape: Sequence[int], over: Sequence[int]) -> tuple[int, int] | None:
    """For an array that is broadcast to ``over``: after how many positions it moves on, and how many entries it has.

    None if it lacks an axis between two that it has.
    """
    own = [axis for axis, size in enumerate(shape) if size != 1]
    if not own:
        return 1, 1
    first, end = own[0], own[-1] + 1
    if tuple(shape[first:end]) != tuple(over[first:end]):
        return None
    return math.prod(over[end:]), math.prod(over[first:end])


def integers(backend: Backend, raw: Raw, axes: Axes, over: Sequence[int]) -> tuple[Raw, int, int]:
    """Lengths or indices that are broadcast to ``over``, and how they repeat."""
    raw = raw if raw.dtype is torch.int64 or raw.dtype is torch.int32 else to_index(backend, raw)
    shape = raw.shape if axes is None else [1 if axis < 0 else raw.shape[axis] for axis in axes]
    found = repeats(shape[: len(over)], over)
    if raw.ndim > 1 or found is None:
        raw = arranged(backend, raw, axes)
    if found is None:
        raw, found = raw.reshape(shape[: len(over)]).expand(over), (1, math.prod(over))
    if raw.numel() != found[1]:
        raise Unsupported
    return raw.contiguous(), *found


def check_floats(raw: Raw) -> None:
    if raw.dtype not in _FLOATS:
        raise Unsupported


def fill_bits(fill: Number | None, raw: Raw) -> int:
    """The bits of one item of the array's dtype, as a signed integer."""
    return 0 if fill is None else _fill_bits(fill, raw.dtype, repr(fill))


@functools.lru_cache(256)
def _fill_bits(fill: Number, dtype: torch.dtype, spelling: str) -> int:
    """The spelling tells 0.0 from -0.0."""
    item = torch.full((1,), fill, dtype=dtype, device="cpu")
    return int.from_bytes(bytes(item.view(torch.uint8).tolist()), "little", signed=True)


def number_bits(number: float, raw: Raw) -> int:
    """The bits of the float64 that a number is once it is rounded to the array's dtype."""
    return _number_bits(number, raw.dtype, repr(number))


@functools.lru_cache(256)
def _number_bits(number: float, dtype: torch.dtype, spelling: str) -> int:
    rounded = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    return struct.unpack("q", struct.pack("d", rounded))[0]
