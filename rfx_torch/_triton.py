"""The kernels for CUDA tensors in eager mode, with the interface of the C ones in ``rfx._native``.

A GPU copies a batch sooner than Python launches the dozen small ops that plan the move the portable way. So one
kernel works out the rows from the lengths and the mask, checks the counts, and moves them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from rfx import _native
from rfx._backend import Array, Backend, Raw

_MAX_SCAN = 1 << 14  # each block sums the counts and the mask before it, which is quadratic in these
_BLOCK = 4096  # elements


@triton.jit
def _sum(values, count, cap):
    total = tl.zeros([1024], tl.int64)
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        total += tl.minimum(tl.maximum(tl.load(values + at, at < count, 0).to(tl.int64), 0), cap)
    return tl.sum(total)


@triton.jit
def _copy(result, to, written, source, at, read, COLUMNS: tl.constexpr, BC: tl.constexpr):
    columns = (tl.program_id(1).to(tl.int64) * BC + tl.arange(0, BC))[None, :]
    inside = columns < COLUMNS
    rows = tl.load(source + at[:, None] * COLUMNS + columns, read[:, None] & inside, 0)
    tl.store(result + to[:, None] * COLUMNS + columns, rows, written[:, None] & inside)


@triton.jit(do_not_specialize=["width"])
def _count(counts, lengths, mask, width):
    line = tl.program_id(0).to(tl.int64)
    end = width.to(tl.int64)
    if lengths is not None:
        end = tl.minimum(tl.load(lengths + line).to(tl.int64), end)
    tl.store(counts + line, _sum(mask + line * width, end, 1))


@triton.jit(do_not_specialize=["per_group", "width", "extent"], debug=True)  # debug keeps the assert
def _move(
    result, source, counts, mask, sizes, per_group, width, extent,
    PACKING: tl.constexpr, CHECK: tl.constexpr, COLUMNS: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width.to(tl.int64), BT)
    line, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BT
    group, t = line // per_group, first + tl.arange(0, BT)
    count = tl.minimum(tl.maximum(tl.load(counts + line).to(tl.int64), 0), width)
    start = _sum(counts + group * per_group, line % per_group, width)
    if CHECK:
        wanted = extent.to(tl.int64)
        if sizes is not None:
            wanted = tl.load(sizes + group).to(tl.int64)
        tl.device_assert(
            (line % per_group != per_group - 1) | (start + count == wanted),
            "pad_packed or masked_scatter: the source has another number of rows than are selected.",
        )
    if mask is None:
        k, chosen = t, t < count
    else:
        chosen = tl.load(mask + line * width + t, t < width, 0) != 0
        k = _sum(mask + line * width, first, 1) + tl.cumsum(chosen.to(tl.int64), 0) - 1
        chosen = chosen & (k < count)
    chosen = chosen & (start + k < extent)
    packed, padded = group * extent + start + k, line * width + t
    if PACKING:
        _copy(result, packed, chosen, source, padded, chosen, COLUMNS, BC)
        if per_group == 1:  # a group of several lines has no unused rows
            _copy(result, group * extent + t, (t >= count) & (t < extent), source, padded, t < 0, COLUMNS, BC)
    else:
        _copy(result, padded, t < width, source, packed, chosen, COLUMNS, BC)


@triton.jit(do_not_specialize=["width", "per_line"], debug=True)
def _take(
    result, source, index, limits, counts, width, per_line,
    CLIP: tl.constexpr, CHECK: tl.constexpr, COLUMNS: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(per_line.to(tl.int64), BT)
    line, j = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BT + tl.arange(0, BT)
    valid, limit = j < per_line, width.to(tl.int64)
    if counts is not None:
        valid = valid & (j < tl.load(counts + line))
    if limits is not None:
        limit = tl.minimum(tl.load(limits + line).to(tl.int64), limit)
    i = tl.load(index + line * per_line + j, valid, 0).to(tl.int64)
    if CLIP:
        i = tl.minimum(tl.maximum(i, 0), limit - 1)
    inside = (i >= 0) & (i < limit)
    if CHECK:
        tl.device_assert(inside | ~valid, "gather: an index is outside its sequence.")
    _copy(result, line * per_line + j, j < per_line, source, line * width + i, valid & inside, COLUMNS, BC)


def _launch(kernel: Any, result: Raw, axis: int, lines: int, width: int, *args: Any) -> None:
    columns = result.shape[axis + 1 :].numel()
    across = min(256, 1 << (columns - 1).bit_length())
    along = min(1024, _BLOCK // across)
    kernel[lines * -(-width // along), -(-columns // across)](result, *args, columns, along, across)


def _on_host(raw: Raw | None) -> bool:
    return raw is None or type(raw) is np.ndarray or raw.is_cpu


def _beside(backend: Backend, raw: Raw | None, like: Raw) -> Raw | None:
    if raw is None:
        return None
    raw = backend.convert(raw, like)
    if raw.device != like.device:
        raise ValueError("The arrays are on different devices.")
    return raw.contiguous()


class Runs(_native.Runs):
    """Plans on the host if the lengths and the mask are there, so that nothing waits for the device."""

    __slots__ = ("_counts", "_groups", "_planned", "_sizes", "_check")

    def __init__(
        self, backend: Backend, like: Raw, lengths: Raw | None, mask: Raw | None, groups: int, lines: int, width: int
    ) -> None:
        if not lines * width or (groups != 1 and groups != lines) or lines > groups * _MAX_SCAN:
            raise ValueError("These kernels do not cover the layout.")
        if mask is not None and width > _MAX_SCAN:
            raise ValueError("These kernels do not cover the layout.")
        self._groups, self._width, self._sizes, self._check = groups, width, None, False
        self._planned = _on_host(lengths) and _on_host(mask)
        if self._planned:
            super().__init__(backend, like, lengths, mask, groups, lines, width)
            lengths = self.runs[:, 1].copy()
        lengths, self._mask = _beside(backend, lengths, like), _beside(backend, mask, like)
        self._counts: Raw = lengths
        if mask is not None and not self._planned:
            self._counts = like.new_empty(lines, dtype=torch.int64)
            _count[lines, 1](self._counts, lengths, self._mask, width)

    def extent(self) -> int:
        if self._planned:
            return super().extent()
        counts = self._counts.flatten().tolist()
        return sum(counts) if self._groups == 1 else max(counts)

    def sizes(self, home: Backend, shape: list[int]) -> Raw:
        return super().sizes(home, shape) if self._planned else self._counts.to(torch.int64).view(shape)

    def fits(self, backend: Backend, sizes: Raw | None, extent: int) -> bool:
        lines = self._counts.numel() // self._groups
        if not 0 < extent <= lines * self._width or (lines > 1 and sizes is not None):
            return False  # the gradient would have unused rows that no block writes
        if self._planned and _on_host(sizes):
            return super().fits(backend, sizes, extent)
        self._sizes, self._check = _beside(backend, sizes, self._counts), True  # the first move asserts it
        return True

    def move(
        self, backend: Backend, source: Raw, packing: bool, axis: int, shape: tuple[int, ...], extent: int, fill: Raw
    ) -> Raw:
        result, lines = source.new_empty(shape), self._counts.numel()
        if not source.numel() or not result.numel():
            return result.zero_()
        check, self._check = self._check, False
        last = len(shape) - source.ndim + axis
        arguments = (self._counts, self._mask, self._sizes, lines // self._groups, self._width, extent, packing, check)
        _launch(_move, result, last, lines, self._width, source.contiguous(), *arguments)
        return result

    def index(self, packing: bool, extent: int) -> Array:
        counts, mask = self._counts.flatten().cpu().numpy(), None if self._mask is None else self._mask.cpu().numpy()
        lengths = counts if mask is None else (mask.reshape(len(counts), -1).cumsum(1) <= counts[:, None]).sum(1)
        return _native.Runs(None, None, lengths, mask, self._groups, len(counts), self._width).index(packing, extent)

    def _lend(self, backend: Backend, raw: Raw) -> Raw | None:
        return None if backend._device_kernels(raw) is None else raw

    def frozen(self, backend: Backend) -> Runs:
        self._counts, self._mask = self._counts.clone(), None if self._mask is None else self._mask.clone()
        return self


def take(
    backend: Backend, source: Raw, axis: int, shape: tuple[int, ...], index: Raw, limits: Raw, counts: Raw, mode: int
) -> Raw | None:
    """``rfx._native.take`` along the first or the second axis. An index that it refuses fails an assert instead."""
    if not source.numel() or 0 in shape or (mode == _native.STRICT and _on_host(index) and _on_host(limits)):
        return None  # an index on the host gets a proper error from the general path
    result, lines = source.new_empty(shape), source.shape[:axis].numel()
    arrays = [_beside(backend, raw, source) for raw in (index, limits, counts)]
    flags = (mode == _native.CLIP, mode == _native.STRICT)
    _launch(
        _take, result, axis, lines, shape[axis], source.contiguous(), *arrays, source.shape[axis], shape[axis], *flags
    )
    return result
