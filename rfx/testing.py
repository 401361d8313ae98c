"""Checks for your own functions: that all backends agree, and that nothing leaks from padding or between sequences.

``inputs`` are the arguments of ``fn``: one Tensor, a list or tuple of arguments, or a dict or TensorDict. That is
passed by keyword if ``fn`` has parameters of those names, and otherwise whole. Tensors and Dims may be nested in
lists, tuples and dicts, in the result too; any other argument is passed as it is.
"""

from __future__ import annotations

import importlib.util
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ._backends import NUMPY, Backend, Raw, backend_named, backend_of
from ._backends.dtypes import INT_RANGE, KINDS
from ._core.dim import Dim, full_dim, trusted_dim
from ._core.placement import Place
from ._core.rebuild import rebuilder
from ._core.structure import describe, has_padding, outer_first, union, without
from ._core.tensor import Tensor, make
from ._core.tensor_dict import TensorDict
from ._ops.carry import resize

__all__ = ["assert_backends_agree", "assert_close", "assert_padding_invariant"]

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
# NaN spreads through arithmetic, but a comparison hides it; so the extremes follow.
_POISONS = ("NaN (or 1)", "the largest value", "the smallest value")
_MORE_PADDING = 2


def assert_close(
    a: Any, b: Any, *, rtol: float | None = None, atol: float | None = None, check_dtype: bool = True
) -> None:
    """Raise an AssertionError unless ``a`` and ``b`` have the same lengths and nearly the same valid values.

    Either is a Tensor of any backend, nested lists without padding, or a list, tuple or dict of those. Dims pair up
    by name, and the rest in order. Padding and capacities do not count, and NaN equals NaN. Floats pass if
    ``|a - b| <= atol + rtol * |b|``, with defaults that suit their dtype; other values must be equal.

    >>> assert_close(rfx.from_padded([[1, 2], [3, 99]], [2, 1]), [[1, 2], [4]])
    Traceback (most recent call last):
    AssertionError: assert_close: the values differ at batch 1, time 0: 3 and 4
    """
    if problem := _Comparison(rtol, atol, check_dtype).difference(a, b):
        raise AssertionError(f"assert_close: {problem}")


def assert_backends_agree(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    backends: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run ``fn`` with its inputs on each backend, and compare the results as :func:`assert_close` does.

    ``backends`` defaults to NumPy and each of torch and TensorFlow that is installed.

    >>> x = rfx.from_list([[1.0, 2.0], [3.0]])
    >>> assert_backends_agree(lambda x: rfx.softmax(x, axis=x.dim("time")), x, backends=["numpy", "torch"])
    """
    op = "assert_backends_agree"
    _input_dims(op, inputs)
    if backends is None:
        modules = {"numpy": "numpy", "torch": "torch", "tf": "tensorflow"}
        backends = [name for name, module in modules.items() if importlib.util.find_spec(module)]
    if isinstance(backends, str) or len(set(backends)) < 2:
        raise ValueError(f"{op}: {backends!r} leaves nothing to compare. Install and name at least two backends.")
    results = [_call(op, fn, _on(backend_named(name), inputs), f"on {name}") for name in backends]
    for name, result in zip(backends[1:], results[1:]):
        if problem := _Comparison(rtol, atol).difference(results[0], result):
            raise AssertionError(f"{op}: {backends[0]} and {name} disagree: {problem}")


def assert_padding_invariant(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    batch: Dim | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Check that the result of ``fn`` depends neither on padding nor, for one sequence, on the others.

    ``fn`` runs with more padding, filled with NaN and with extreme values, and then on each sequence alone, as a
    batch of one. It gets new Dims each time, so it must take them from its arguments. ``batch`` defaults to the Dim
    that the lengths vary along. A result without that Dim, such as a total loss, is checked against padding only.

    >>> x = rfx.from_list([[1.0, 2.0], [3.0]])
    >>> assert_padding_invariant(lambda x: rfx.reduce_mean(x, axis=x.dim("time")), x)
    """
    op, comparison = "assert_padding_invariant", _Comparison(rtol, atol)
    batch = _batch_of(op, _input_dims(op, inputs), batch)
    expected = _results(op, _call(op, fn, inputs, "on the inputs as given"))
    for poison in _POISONS:
        case = f"with more padding, holding {poison}"
        try:
            result = _call(op, fn, _poisoned(inputs, poison), case)
        except Exception as error:
            raise AssertionError(
                f"{op}: fn fails {case}: {error!r}. Either it reads padding, or it uses a Dim that is not from its "
                "arguments."
            ) from error
        result = _results(op, result)
        for path in expected | result:
            if problem := comparison.difference(expected.get(path), result.get(path), path):
                raise AssertionError(f"{op}: padding leaks. Between the inputs as given and {case}, {problem}")
    for i in range(0 if batch is None else int(batch.get_size_tensor())):
        alone = _results(op, _call(op, fn, _alone(inputs, batch, i), f"on sequence {i} alone"))
        for path, x in expected.items():
            if isinstance(x, Tensor) and any(_is(dim, batch) for dim in x._dims):
                if problem := comparison.difference(_alone(x, batch, i), alone.get(path), path):
                    raise AssertionError(
                        f"{op}: sequence {i} depends on the rest of the batch. Between it in the batch and alone, "
                        f"{problem}"
                    )


# Comparing


class _Comparison:
    def __init__(self, rtol: float | None, atol: float | None, check_dtype: bool = True) -> None:
        self._rtol, self._atol, self._check_dtype = rtol, atol, check_dtype

    def difference(self, a: Any, b: Any, path: str = "") -> str | None:
        """The first difference in words, or None."""
        inside = f" of {path}" if path else ""
        if isinstance(a, Dim) and isinstance(b, Dim):
            return _Comparison(0, 0, False).difference(a.get_size_tensor(), b.get_size_tensor(), path)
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
        a, b = _wrapped(a), _wrapped(b)
        tensors = [x for x in (a, b) if isinstance(x, Tensor)]
        dtypes = [x._dtype for x in tensors]
        if self._check_dtype and len(set(dtypes)) > 1:
            return f"the dtypes{inside} differ: {dtypes[0]} and {dtypes[1]}"
        dtypes = dtypes or ["float64" for x in (a, b) if isinstance(x, (float, complex))]
        rtol, atol = max([_TOLERANCES.get(dtype, (0, 0)) for dtype in dtypes], default=(0, 0))
        rtol, atol = rtol if self._rtol is None else self._rtol, atol if self._atol is None else self._atol
        first, second = _map(_listed, (a, b))
        found = _first_difference(first, second, rtol, atol)
        if found is None:
            return None
        what, index, first, second = found
        dims = outer_first(tensors[0]._dims) if tensors else ()
        position = ", ".join(f"{dim._name or '_'} {i}" for dim, i in zip(dims, index) if dim._extent != 1)
        return f"the {what}{inside} differ{position and ' at ' + position}: {first!r:.80} and {second!r:.80}"


def _wrapped(x: Any) -> Any:
    """A raw array as a Tensor without padding."""
    backend = backend_of(x)
    return x if backend is None else Tensor(None, [Dim(size) for size in backend.shape(x)], raw_tensor=x)


def _listed(x: Any) -> Any:
    x = _wrapped(x)
    return x.to_list() if isinstance(x, Tensor) else x


def _ordered_like(x: Tensor, model: Tensor) -> Tensor:
    wanted = outer_first(model._dims)
    named = [next((dim for dim in x._dims if _is(dim, other)), None) for other in wanted]
    rest = iter(without(outer_first(x._dims), [dim for dim in named if dim is not None]))
    return x.copy_transpose([dim or next(rest) for dim in named])


def _is(dim: Dim, other: Dim | None) -> bool:
    return other is not None and (dim == other or (dim._name is not None and dim._name == other._name))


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


# Calling


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, TensorDict):
        return TensorDict({key: function(x) for key, x in tree.items()}, meta=tree.meta)
    if isinstance(tree, Mapping):
        return {key: _map(function, x) for key, x in tree.items()}
    if isinstance(tree, (list, tuple)):
        return getattr(tree, "_make", type(tree))([_map(function, x) for x in tree])
    return function(tree)


def _leaves(tree: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(tree, (Mapping, list, tuple)):
        return {path: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {at: leaf for key, x in items for at, leaf in _leaves(x, f"{path}[{key!r}]").items()}


def _results(op: str, tree: Any) -> dict[str, Any]:
    """The leaves of a result by their path, with a Dim as its sizes."""
    leaves = _leaves(tree)
    if any(backend_of(x) and len(x.shape) for x in leaves.values()):
        raise TypeError(f"{op}: fn returned a raw array, whose padding is unknown. Wrap it with convert_to_tensor.")
    return {path: x.get_size_tensor() if isinstance(x, Dim) else x for path, x in leaves.items()}


def _input_dims(op: str, inputs: Any) -> tuple[Dim, ...]:
    leaves = _leaves(inputs).values()
    if not any(isinstance(x, Tensor) for x in leaves):
        raise TypeError(f"{op}: the inputs hold no rfx.Tensor. Wrap arrays with from_padded or convert_to_tensor.")
    return union(*[x._dims for x in leaves if isinstance(x, Tensor)])


def _call(op: str, fn: Callable[..., Any], inputs: Any, case: str) -> Any:
    args, kwargs = (inputs if isinstance(inputs, (list, tuple)) else [inputs]), {}
    if isinstance(inputs, Mapping):
        try:
            inspect.signature(getattr(fn, "forward", fn)).bind(**inputs)  # a torch module's __call__ takes anything
            args, kwargs = [], dict(inputs)
        except TypeError:
            pass
    try:
        result = fn(*args, **kwargs)
    except Exception as error:
        error.add_note(f"{op} called fn {case}.")
        raise
    if result is None:
        raise TypeError(f"{op}: fn returned None, so there is nothing to compare. Return its result.")
    return result


def _batch_of(op: str, dims: Sequence[Dim], batch: Dim | None) -> Dim | None:
    if batch is not None:
        if not isinstance(batch, Dim) or batch not in dims or batch._deps:
            raise ValueError(f"{op}: batch must be an outermost Dim of the inputs {describe(dims)}, got {batch!r}.")
        return batch
    roots = [dep for dim in dims for dep in dim._deps if not dep._deps]
    roots = [dim for dim in dims if dim._name == "batch" and not dim._deps] or roots
    if any(not _is(dim, roots[0]) for dim in roots) or not (roots or has_padding(dims)):
        raise ValueError(f"{op}: it is not clear which of {describe(dims)} counts the sequences. Pass it as batch.")
    return roots[0] if roots else None


# Other forms of the same inputs


def _on(backend: Backend, tree: Any) -> Any:
    def new_dim(dim: Dim, sizes: Tensor | None) -> Dim:
        if dim._static or (dim._backend is NUMPY and (sizes is None or sizes._dims == dim._deps)):
            return dim  # lengths on the host mix with every backend, so fn may use such a Dim from outside
        if sizes is None:
            return full_dim(dim._name, dim._extent, backend, dim._capped)
        return trusted_dim(dim._name, sizes, dim._extent, dim._capped)

    def new_tensor(x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
        raw = x._raw if x._backend is backend else backend.convert(np.array(x._backend.to_numpy(x._raw)), None)
        return make(raw, dims, backend, x._dtype)

    return _map(rebuilder(new_dim, new_tensor), tree)


def _resized(x: Tensor, raw: Raw, dims: tuple[Dim, ...]) -> Tensor:
    """``raw``, an array like that of ``x``, cut or filled to the extents of ``dims``."""
    at = Place(x._backend, raw if x._backend.on_device(raw) else None)
    for axis, dim in enumerate(dims):
        raw = resize(at, raw, [Dim(size) for size in x._backend.shape(raw)], axis, dim._extent)
    return make(raw, dims, x._backend, x._dtype)


def _poisoned(tree: Any, poison: str) -> Any:
    def new_dim(dim: Dim, sizes: Tensor | None) -> Dim:
        if sizes is None or not dim._padded:
            return dim
        return trusted_dim(dim._name, sizes, dim._extent + _MORE_PADDING * bool(dim._deps), True)

    def new_tensor(x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
        y = _resized(x, x._raw, dims)
        if x._dtype not in KINDS:
            return y
        low, high = (0, 1) if x._dtype == "bool" else INT_RANGE.get(x._dtype, (-math.inf, math.inf))
        high = min(high, 2**63 - 1) if isinstance(high, int) else high
        return y.copy_masked((math.nan if high == math.inf else 1, high, low)[_POISONS.index(poison)])

    return _map(rebuilder(new_dim, new_tensor), tree)


def _alone(tree: Any, batch: Dim | None, i: int) -> Any:
    def new_dim(dim: Dim, sizes: Tensor | None) -> Dim:
        if _is(dim, batch):
            return Dim(1, name=dim._name) if dim._static else full_dim(dim._name, 1, dim._backend, dim._capped)
        if sizes is None or not dim._deps:
            return dim
        return trusted_dim(dim._name, sizes, Dim(sizes)._extent, dim._capped)

    def new_tensor(x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
        index = tuple(slice(i, i + 1) if _is(dim, batch) else slice(None) for dim in x._dims)
        return _resized(x, x._raw[index] if index else x._raw, dims)

    return _map(rebuilder(new_dim, new_tensor), tree)
