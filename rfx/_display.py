"""Tensors without their padding: as nested lists, and as text."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._backends import Array
from ._backends.dtypes import BITS, FLOAT, KINDS
from ._core.dim import Dim
from ._core.structure import describe, outer_first
from ._core.tensor import Tensor

_SHOWN = 8  # a longer axis shows only its two ends


class Values:
    """A Tensor's values and sizes on the host, each Dim after those that it depends on."""

    def __init__(self, x: Tensor) -> None:
        self.dims = outer_first(x._dims)
        narrow = KINDS.get(x._dtype) == FLOAT and BITS[x._dtype] < 32  # NumPy lacks most of these
        raw = x._backend.to_numpy(x._backend.cast(x._raw, "float32") if narrow else x._raw)
        self.array: Array = raw.transpose([x._dims.index(dim) for dim in self.dims])
        self._sizes = [None if dim._size is None else _host(dim._size) for dim in self.dims]

    def size(self, index: tuple[int, ...]) -> int:
        """How many entries of ``array[index]`` are valid."""
        dim, sizes = self.dims[len(index)], self._sizes[len(index)]
        if sizes is None:
            return dim._extent
        return max(0, min(dim._extent, int(sizes[tuple(index[self.dims.index(dep)] for dep in dim._deps)])))


def _host(x: Tensor) -> Array:
    return x._backend.to_numpy(x._raw)


def has_values(x: Tensor) -> bool:
    parts = [x, *(dim._size for dim in x._dims if dim._size is not None)]
    return not any(part._backend.tracing() or part.device == "meta" for part in parts)


def to_list(x: Tensor) -> Any:
    return _nested(Values(x), ())


def to_array(x: Tensor) -> Array:
    """For ``np.asarray``. Other frameworks ask in the same way, and would drop a gradient without a word."""
    if not has_values(x):
        raise TypeError("asarray: the Tensor has no values here, as when it is traced. Use x.to_raw(*dims).")
    for dim in x._dims:
        if dim._size is not None and (_host(dim._size) != dim._extent).any():
            raise TypeError(
                f"asarray: the Tensor has padding along {describe([dim])}. Use x.to_list(), or x.unbind(batch) for "
                "each sequence. x.to_raw(*dims) gives the array with its padding."
            )
    if x._backend.records_gradient(x._raw):
        raise TypeError('asarray: the gradient of the Tensor would be lost. Use x.to_raw(*dims), or x.to("numpy").')
    return _host(x)


def _nested(values: Values, index: tuple[int, ...]) -> Any:
    below = values.dims[len(index) :]
    if not below:
        return values.array.tolist()
    if not any(dim._padded for dim in below[1:]):
        return values.array[index][: values.size(index)].tolist()
    return [_nested(values, (*index, i)) for i in range(values.size(index))]


def _text(values: Values, index: tuple[int, ...], budget: int, multiline: bool) -> str:
    depth, rank = len(index), len(values.dims)
    if depth >= rank - 1:
        row = values.array[index][: values.size(index)] if rank else values.array
        return np.array2string(row, separator=", " if multiline else ",", threshold=2 * _SHOWN, max_line_width=10**4)
    size = values.size(index)
    edge = max(1, min(_SHOWN, budget) // 2)
    shown = [*range(size)] if size <= 2 * edge else [*range(edge), None, *range(size - edge, size)]
    if budget < 2 and size > 1:
        shown = [0, None]
    share = budget // max(1, min(size, 2 * edge))
    parts = ["..." if i is None else _text(values, (*index, i), share, multiline) for i in shown]
    return "[" + (",\n" + " " * (depth + 1) if multiline else ",").join(parts) + "]"


def dim_with_sizes(dim: Dim) -> str:
    if dim._size is None or not has_values(dim._size):
        return describe([dim])[1:-1]
    return f"{dim._name or '_'}={_text(Values(dim._size), (), 4, False).replace(' ', '')}"


def header(x: Tensor) -> str:
    gradient = " requires_grad" if not x._backend.tracing() and x._backend.records_gradient(x._raw) else ""
    return f"Tensor[{', '.join(map(dim_with_sizes, x._dims))}] {x._dtype} {x._backend.name}:{x.device}{gradient}"


def tensor_repr(x: Tensor) -> str:
    return f"{header(x)}\n{_text(Values(x), (), 32, True)}" if has_values(x) else header(x)
