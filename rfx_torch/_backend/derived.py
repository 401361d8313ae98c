"""What torch does faster or more precisely than the protocol's defaults."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rfx._frameworks import Number, Raw, Size

from .._autograd import loses_digits
from .._hooks import transformed
from .arrays import TorchArrays, cat
from .constants import scalar
from .dtypes import STORAGE_ONLY
from .tracing import exporting

_LONG_LINE = 4096  # elements; from here on, a slice per line costs less than an index per row
_MAPPED_BYTES = 1 << 25  # malloc takes more than this from the system


def _order_by_unstable_sorts(raw: Raw, descending: bool) -> Raw:
    """ONNX has no stable sort, and no place for NaN. The first sort numbers the distinct values."""
    nan, width = raw != raw, raw.shape[1]
    values, found = (torch.where(nan, 0, raw) if raw.is_floating_point() else raw.long()).sort(1, descending)
    before = (torch.arange(width, device=raw.device) - 1).clamp(min=0)  # roll would ask whether the width is 0
    ranks = (values != values.index_select(1, before)).long().cumsum(1)
    ranks = torch.where(nan.gather(1, found), -1 if descending else width + 1, ranks)
    return found.gather(1, (ranks * width + found).argsort(1))


class TorchDerived(TorchArrays):
    def clamp(self, raw: Raw, low: Number | None, high: Number | Raw | None) -> Raw:
        return raw.clamp(scalar(self, low, raw) if low is not None and isinstance(high, torch.Tensor) else low, high)

    def function(self, name: str, raw: Raw) -> Raw:
        if name == "softplus":  # above its threshold torch takes x itself, which in float64 is right only from here on
            return torch.nn.functional.softplus(raw, threshold=40)
        return getattr(torch, name)(raw)

    def _flipped(self, table: Raw) -> Raw:
        return table.flip(1)

    def matmul(self, a: Raw, b: Raw) -> Raw:
        return torch.bmm(a, b) if a.is_cpu or a.is_floating_point() or a.is_complex() else super().matmul(a, b)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        if exporting():
            return _order_by_unstable_sorts(raw, descending)[:, :k]
        # Under vmap, torch 2.8 cannot view a float as an integer.
        if raw.dtype is not torch.float32 or transformed() or statically_known_true(k == raw.shape[1]):
            return raw.sort(dim=1, descending=descending, stable=True).indices[:, :k]
        # topk takes a fraction of the time of a sort, but breaks ties as it likes. So it gets distinct integers.
        bits = raw.view(torch.int32)
        size = bits & 0x7FFFFFFF
        keys = torch.where(size > 0x7F800000, 0x7FFFFFFF, torch.where(bits < 0, -size, size)).long()
        return (keys * (2**32 if descending else -(2**32)) - self.arange(raw.shape[1], raw)).topk(k).indices

    def spread_rows(self, rows: Raw, index: Raw, fill: Number | None) -> Raw:
        if not self._eager_on_host(rows):
            return self.take_rows(rows, index, True, fill)
        rows = cat([rows.new_full((1, rows.shape[1]), 0 if fill is None else fill), rows])
        return torch.index_select(rows, 0, index + 1, out=self._memory_for(len(index), rows))

    def _memory_for(self, count: int, rows: Raw) -> Raw | None:
        """NumPy asks for huge pages and torch does not, so a very large result of torch's is bound by page faults."""
        if count * rows.shape[1] * rows.itemsize <= _MAPPED_BYTES or self.records_gradient(rows):
            return None
        return torch.from_numpy(np.empty((count, rows.shape[1] * rows.itemsize), np.uint8)).view(rows.dtype)

    def pad_lines(self, rows: Raw, counts: Raw, width: Size, fill: Number | None) -> Raw | None:
        if not self._eager_on_host(rows) or not len(counts) or width * rows.shape[1] < _LONG_LINE:
            return None
        blank = rows.new_full((width, rows.shape[1]), 0 if fill is None else fill)
        parts = [part for line in rows.split(counts.tolist()) for part in (line, blank[line.shape[0] :])]
        return cat(parts, out=self._memory_for(len(counts) * width, rows))

    def _sum_rows(self, rows: Raw, index: Raw, size: Size, most: Size, ascending: bool) -> Raw:
        if rows.is_cpu or not loses_digits(rows, most):  # on the CPU, `scatter_rows` adds widely anyway
            return self.scatter_rows("sum", rows, index, size, 0)
        return self.scatter_rows("sum", rows.double(), index, size, 0).float()

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        if not loses_digits(rows, most):
            return self.take_rows(rows, index, holes, fill)
        return self.take_rows(rows.double(), index, holes, fill).float()

    def _copy(self, raw: Raw) -> Raw:
        return raw.clone(memory_format=torch.contiguous_format)

    def _divided(self, raw: Raw, counts: Raw) -> Raw:
        return super()._divided(raw, counts) if raw.requires_grad else raw / counts  # they may be from inference mode

    def _put_rows(self, rows: Raw, index: Raw, size: Size, fill: Raw) -> Raw | None:
        if not self._takes_adjoints() or rows.dtype in STORAGE_ONLY or self.records_gradient(rows):
            return None
        if not isinstance(fill, torch.Tensor):
            fill = rows.new_full((size, rows.shape[1]), 0 if fill is None else fill)
        return fill.index_put_((index,), rows)

    def _first_nonzero(self, raw: Raw, size: Size) -> Raw | None:
        if self.tracing() or self._queue(raw) is None or not (raw.is_cpu or raw.is_cuda) or not len(raw):
            return None
        return torch.nonzero_static(raw, size=size)[:, 0]

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        return raw.split_with_sizes(list(sizes), axis)

    def _split_apart(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        # Autograd refuses writes to the views of a plain split, and vmap has no rule for the other kind.
        if self.tracing():
            return [part.clone() for part in self._split(raw, axis, sizes)]
        return raw.unsafe_split_with_sizes(list(sizes), axis)

    def _concat_along(self, raws: Sequence[Raw], axis: int) -> Raw:
        return cat(raws, axis)
