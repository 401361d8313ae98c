"""The first difference between two results, in words."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._backends import backend_of
from .._core.dim import Dim
from .._core.structure import describe, outer_first, without
from .._core.tensor import Tensor
from ._calls import map_leaves, matches

_TOLERANCES = {  # rtol, atol
    "float8_e5m2": (0.25, 1e-2),
    "float8_e4m3fn": (0.125, 1e-2),
    "bfloat16": (2e-2, 1e-2),
    "float16": (2e-3, 1e-3),
    "float32": (1e-4, 1e-5),
    "complex64": (1e-4, 1e-5),
    "float64": (1e-7, 1e-9),
    "complex128": (1e-7, 1e-9),
}


class Comparison:
    def __init__(self, rtol: float | None, atol: float | None, check_dtype: bool = True) -> None:
        self._rtol, self._atol, self._check_dtype = rtol, atol, check_dtype

    def suiting(self, dtype: str, scale: float) -> Comparison:
        """With the default tolerances of this dtype, for values of this size."""
        rtol, atol = _TOLERANCES[dtype]
        return Comparison(
            rtol if self._rtol is None else self._rtol, atol * scale if self._atol is None else self._atol, False
        )

    def difference(self, a: Any, b: Any, path: str = "") -> str | None:
        """The first difference in words, or None."""
        inside = f" of {path}" if path else ""
        if isinstance(a, Dim) and isinstance(b, Dim):
            return Comparison(0, 0, False).difference(a.get_size_tensor(), b.get_size_tensor(), path)
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            if set(a) != set(b):
                return f"the keys{inside} differ: {list(a)} and {list(b)}"
            found = (self.difference(a[key], b[key], f"{path}[{key!r}]") for key in a)
        elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
            if len(a) != len(b):
                return f"the lengths{inside} differ: {len(a)} and {len(b)}"
            found = (self.difference(x, y, f"{path}[{i}]") for i, (x, y) in enumerate(zip(a, b)))
        else:
            return self._of_leaves(a, b, inside)
        return next(filter(None, found), None)

    def _of_leaves(self, a: Any, b: Any, inside: str) -> str | None:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if len(a._dims) != len(b._dims):
                return f"the Dims{inside} differ: {describe(a._dims)} and {describe(b._dims)}"
            b = _ordered_like(b, a)
            a = _ordered_like(a, b)  # the sizes of b may need another nesting
        a, b = wrapped(a), wrapped(b)
        tensors = [x for x in (a, b) if isinstance(x, Tensor)]
        dtypes = [x._dtype for x in tensors]
        held = dtypes
        for x in tensors:  # JAX gives 32 bits where the others give 64
            held = [x._backend.held_dtype(dtype) for dtype in held]
        if self._check_dtype and len(set(held)) > 1:
            return f"the dtypes{inside} differ: {dtypes[0]} and {dtypes[1]}"
        dtypes = dtypes or ["float64" for x in (a, b) if isinstance(x, (float, complex))]
        rtol, atol = max([_TOLERANCES.get(dtype, (0, 0)) for dtype in dtypes], default=(0, 0))
        rtol, atol = rtol if self._rtol is None else self._rtol, atol if self._atol is None else self._atol
        if len(tensors) == 2 and _plainly_close(a, b, rtol, atol):
            return None
        first, second = map_leaves(_listed, (a, b))
        found = _first_difference(first, second, rtol, atol)
        if found is None:
            return None
        what, index, first, second = found
        dims = outer_first(tensors[0]._dims) if tensors else ()
        position = ", ".join(f"{dim._name or '_'} {i}" for dim, i in zip(dims, index) if dim._extent != 1)
        return f"the {what}{inside} differ{position and ' at ' + position}: {first!r:.80} and {second!r:.80}"


def _plainly_close(a: Tensor, b: Tensor, rtol: float, atol: float) -> bool:
    """Whether floats without padding pass. As lists, a model's weights would take minutes."""
    if any(x._dtype not in ("float32", "float64") or any(dim._size is not None for dim in x._dims) for x in (a, b)):
        return False
    first, second = [x._backend.to_numpy(x._raw).astype(np.float64) for x in (a, b)]
    return first.shape == second.shape and bool(np.allclose(first, second, rtol, atol, equal_nan=True))


def wrapped(x: Any) -> Any:
    """A raw array as a Tensor without padding."""
    backend = backend_of(x)
    return x if backend is None else Tensor(None, [Dim(size) for size in backend.shape(x)], raw_tensor=x)


def _listed(x: Any) -> Any:
    x = wrapped(x)
    return x.to_list() if isinstance(x, Tensor) else x


def _ordered_like(x: Tensor, model: Tensor) -> Tensor:
    wanted = outer_first(model._dims)
    named = [next((dim for dim in x._dims if matches(dim, other)), None) for other in wanted]
    rest = iter(without(outer_first(x._dims), [dim for dim in named if dim is not None]))
    return x.copy_transpose([dim or next(rest) for dim in named])


def _first_difference(a: Any, b: Any, rtol: float, atol: float) -> tuple[str, tuple[int, ...], Any, Any] | None:
    """What differs in two nested lists, at which index, and the two sides of it."""
    if a == b:
        return None
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        if len(a) != len(b):
            return "lengths", (), len(a), len(b)
        for i, (x, y) in enumerate(zip(a, b)):
            if found := _first_difference(x, y, rtol, atol):
                return found[0], (i, *found[1]), found[2], found[3]
        return None
    if isinstance(a, (int, float, complex)) and isinstance(b, (int, float, complex)):
        if (a != a and b != b) or abs(a - b) <= atol + rtol * abs(b) < math.inf:
            return None
    return "values", (), a, b
