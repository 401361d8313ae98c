"""The ways from arrays and lists to Tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..._backends import NUMPY, Array, Backend, Raw, backend_of, host_backend, under_dynamo, unwrap
from ..._backends.dtypes import COMPLEX, INT_RANGE, KINDS, as_number, dtype_name, fit, number_kind, promote
from ..._backends.names import DType
from ..._backends.on_numpy import exact_array, numpy_dtype
from ..._core.call import Call, call_at
from ..._core.dim import Dim, full_dim, sized_dim, static_dim, trusted_dim
from ..._core.sizes import checked_sizes
from ..._core.structure import MAX_RANK, check_dims, describe
from ..._core.tensor import Tensor, make, take_in
from ..._core.totals import with_checked_total
from ..._engines.portable import Engine
from ..math.elementwise import cast
from ..packing.pack import pad_packed


def as_array(op: str, value: Any, dtype: str | None = None) -> Raw:
    """An array as it is, or Python numbers and lists as NumPy."""
    if backend_of(value) is not None:
        return value
    number = as_number(value)
    if number is not None:
        dtype = dtype or ("bool", "int64", "float64", "complex128")[number_kind(number)]
        if KINDS[dtype] >= number_kind(number):
            return host_backend().full((), fit(op, number, dtype), dtype, None)
        return _narrowed(op, np.asarray(number), dtype)
    if not isinstance(value, (list, tuple, range)):
        if backend_of(value := unwrap(value)) is not None:
            return value
        raise TypeError(f"{op}: expected a dense array, a list or a number, got {type(value).__name__}.")
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if isinstance(first, Tensor):
        raise TypeError(f"{op}: a list of Tensors would lose their Dims and gradients. Join them with rfx.stack.")
    if isinstance(first, np.ma.MaskedArray):
        take_in(op, first)  # this refuses it
    if (backend := backend_of(first)) is not None and backend.records_gradient(first):
        raise TypeError(f"{op}: a list of {backend.name} arrays would become NumPy, and lose its gradient. Stack them.")
    try:
        array = exact_array(value) if host_backend() is NUMPY else np.asarray(value, dtype and numpy_dtype(dtype))
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{op}: the lists hold something other than numbers on the host. Pass numbers.") from error
    except ValueError as error:
        remedy = "Nest them all equally deep." if op == "from_list" else "For sequences, use from_list."
        raise ValueError(f"{op}: the lists are not one block of numbers. {remedy}") from error
    if host_backend() is not NUMPY:
        return array
    if array.dtype.hasobject or (dtype and array.dtype.kind in "SU"):
        raise TypeError(f"{op}: the lists hold something other than plain numbers of 64 bits. Pass numbers.")
    return array if dtype is None else _narrowed(op, array, dtype)


def _narrowed(op: str, array: Array, dtype: str) -> Array:
    """Python numbers in a dtype that the user asks for, if they are in its range."""
    if array.dtype.kind == "c" and KINDS[dtype] < COMPLEX:
        raise TypeError(f"{op}: dtype {dtype} would drop the imaginary part. Use a complex dtype.")
    if dtype in INT_RANGE and array.size:
        for value in (array.min().item(), array.max().item()):
            if not INT_RANGE[dtype][0] - 1 < value < INT_RANGE[dtype][1] + 1:
                raise ValueError(f"{op}: the number {value} does not fit dtype {dtype}. Use a wider dtype.")
    return NUMPY.cast(array, dtype)


def convert_to_tensor(
    value: Any,
    *,
    dims: Iterable[Dim] = (),
    dtype: DType | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    name: str | None = None,
) -> Tensor:
    """Wrap an array without a copy, with one Dim for each axis.

    Python numbers and lists become NumPy arrays. If `dtype` is not that of the values, they are converted as by `cast`.
    The other arguments are those of `Tensor`.

    >>> rfx.convert_to_tensor([1, 2], dims=[rfx.Dim(2, name="batch")], dtype="float32")
    Tensor[batch=2] float32 numpy:cpu
    [1., 2.]
    """
    op = "convert_to_tensor"
    wanted: Any = None if dtype is None else dtype_name(op, dtype)
    if isinstance(value, Tensor):
        x = value.copy_transpose(check_dims(op, dims) or value._dims)
        value, dims, name = x._raw, x._dims, name or x._name
        sparse_dim, feature_dim = sparse_dim or x._sparse, feature_dim or x._feature
    raw = value if isinstance(value, np.ndarray) else as_array(op, value, wanted)
    x = Tensor(name, dims, raw_tensor=raw, sparse_dim=sparse_dim, feature_dim=feature_dim)
    if wanted is None or wanted == x._dtype:
        return x
    return make(cast(x, wanted)._raw, x._dims, x._backend, wanted, name=name, sparse=sparse_dim, feature=feature_dim)


def from_padded(
    raw: Any, lengths: Any, *, batch: Dim | None = None, time_name: str = "time", total: int | None = None
) -> Tensor:
    """Wrap an array `[B, T, F]` that is padded on the right, given the length of each sequence.

    The array is not copied, and its padding may contain anything. `lengths` is a list, an integer array or a Tensor,
    and may stay on the host while the data is on a GPU.

    The Dims are named `batch`, `time` and `feature`, or `feature1`, `feature2` and so on if there are several. The
    first two have the size of their axis as their capacity. Each call makes new ones, so pass the `batch` of one Tensor
    to the next if the two are to be combined. `total` sets the time Dim's `Dim.total`.

    >>> rfx.from_padded([[1, 2, 0], [3, 0, 0]], [2, 1])
    Tensor[batch=2, time=[2,1]] int64 numpy:cpu
    [[1, 2],
     [3]]
    """
    x = _from_padded("from_padded", raw, lengths, batch, time_name)
    if total is not None:
        with_checked_total("from_padded", x._dims[1], total)
    return x


def _from_padded(op: str, raw: Any, lengths: Any, batch: Dim | None, time_name: str) -> Tensor:
    raw, backend = _taken_in(op, raw)
    shape = backend.shape(raw)
    if not 2 <= len(shape) <= MAX_RANK:
        raise ValueError(f"{op}: the array has {len(shape)} axes, but [batch, time, ...] takes 2 to {MAX_RANK}.")
    data = Call(op, Engine(backend, raw)) if backend.on_device(raw) else None
    if isinstance(lengths, Tensor):
        batch = batch or (lengths._dims[0] if lengths._dims else None)
    else:
        lengths, holder = _taken_in(op, lengths, "int64")
        given, eager = holder.shape(lengths), not backend.tracing()
        if len(given) != 1 or (eager and given[0] != shape[0]):
            raise ValueError(f"{op}: lengths has the shape {given}, but the array {shape}. Give one per sequence.")
        if batch is None and eager and holder in (backend, NUMPY):  # all Dims are new, and fit the array
            batch = full_dim("batch", shape[0], backend, True)
            sizes = make(lengths, (batch,), holder, holder.dtype(lengths))
            sizes, extent, mirror = checked_sizes(op, sizes, time_name, shape[1], data)
            time = trusted_dim(time_name, sizes, extent, True, mirror)
            features = feature_dims(shape[2:])
            dims = (batch, time, *features)
            if time_name != "time":
                check_dims(op, dims)
            return make(raw, dims, backend, backend.dtype(raw), feature=features[-1] if features else None)
    batch = batch or full_dim("batch", shape[0], backend, True)
    time, features = (
        sized_dim(op, convert_to_tensor(lengths, dims=[batch]), time_name, shape[1], data),
        feature_dims(shape[2:]),
    )
    return Tensor(None, (batch, time, *features), raw_tensor=raw, feature_dim=features[-1] if features else None)


def _taken_in(op: str, value: Any, if_empty: str | None = None) -> tuple[Raw, Backend]:
    if isinstance(value, (list, tuple)) or not hasattr(value, "shape"):
        value = as_array(op, value, if_empty if isinstance(value, (list, tuple)) and not value else None)
    return take_in(op, value)


def feature_dims(sizes: Sequence[Any]) -> list[Dim]:
    if len(sizes) == 1:
        return [static_dim("feature", sizes[0]) if type(sizes[0]) is int else Dim(sizes[0], name="feature")]
    return [Dim(size, name=f"feature{i + 1}") for i, size in enumerate(sizes)]


def from_list(arrays: Iterable[Any], *, batch: Dim | None = None, time_name: str = "time") -> Tensor:
    """Pad a list of sequences, each `[T, F]`, with zeros into one Tensor `[B, T, F]`.

    The sequences are lists, or arrays of one framework, whose gradients are kept. Their dtypes are promoted, and
    Python's numbers become int64 or float64 on NumPy. Nothing but empty lists gives float32, so pass arrays where ids
    may all be empty. The Dims are those of `from_padded`. Lists whose items differ in length too get a Dim for each
    such level: `time2`, `time3` and so on.

    >>> rfx.from_list([[1, 2], [], [3]]).raw_tensor.tolist()
    [[1, 2], [0, 0], [3, 0]]
    >>> rfx.from_list([[[1, 2], [3]], [[4]]]).dims
    (Dim(batch=2), Dim(time=[2,1]), Dim(time2=[[2,1],[1]]))
    """
    op = "from_list"
    if isinstance(arrays, (str, Tensor)) or not isinstance(arrays, Iterable):
        raise TypeError(f"{op}: expected a list of sequences, got {type(arrays).__name__}.")
    return _from_list(op, list(arrays), batch, time_name, 1)


def _from_list(op: str, arrays: list[Any], batch: Dim | None, name: str, depth: int) -> Tensor:
    time_name = name if depth == 1 else f"{name}{depth}"
    if _ragged_inside(arrays):
        inner = _from_list(op, [entry for item in arrays for entry in item], None, name, depth + 1)
        outer = _from_list(op, [np.zeros(len(item), bool) for item in arrays], batch, name, depth)
        return pad_packed(inner, in_dim=inner._dims[0], dims=outer._dims)
    # An empty Python list says nothing about the dtype or the features.
    items = [None if isinstance(item, (list, tuple)) and not item else _sequence(op, item) for item in arrays]
    present = [x for x in items if x is not None] or [_sequence(op, np.zeros(0, np.float32))]
    # Nor does an array that was made from one, and so has its framework's default float dtype.
    blank = [x is None or (len(x._dims) == 1 and x._backend.decide(x._dims[0]._extent == 0)) for x in items]
    at = call_at(op, present)
    if not all(blank):
        items = [None if skip else x for x, skip in zip(items, blank)]
        present = [x for x in items if x is not None]
    dtype: Any = present[0]._dtype
    features = present[0]._dims[1:]
    for i, x in enumerate(items):
        if x is not None:
            dtype = promote(op, dtype, x._dtype)
            if x._dims[1:] != features:
                raise ValueError(
                    f"{op}: sequence {i} has the features {describe(x._dims[1:])}, but an earlier one has "
                    f"{describe(features)}. Only the first axis may differ."
                )
    raw = at.backend.concat([at.raw(x if x._dtype == dtype else cast(x, dtype)) for x in present])
    sizes = [0 if x is None else x._dims[0]._extent for x in items]
    lengths, known = _lengths(at.backend, sizes), not under_dynamo() and all([type(size) is int for size in sizes])
    batch = batch or full_dim("batch", len(items), at.backend, True)
    check_dims(op, [batch])
    if at.backend.decide(at.backend._equal(batch._extent, len(items))) is False:
        raise ValueError(
            f"{op}: there are {len(items)} sequences, but the batch is {describe([batch])}. Pass one each."
        )
    every = full_dim(None, len(items), at.backend)
    time = Dim(convert_to_tensor(lengths, dims=[every]), capacity=max(sizes, default=0) if known else None)
    packed = full_dim(None, at.backend.shape(raw)[0], at.backend)
    padded = pad_packed(make(raw, (packed, *features), at.backend, dtype), in_dim=packed, dims=[every, time])
    return _from_padded(op, padded._raw, lengths, batch, time_name)


def _ragged_inside(items: Sequence[Any]) -> bool:
    """Whether the entries of lists, or the entries of those, differ in length."""
    while all([isinstance(item, (list, tuple)) for item in items]):
        first = next((item[0] for item in items if item), None)
        if not isinstance(first, (list, tuple)) and not (isinstance(first, np.ndarray) and first.ndim):
            return False
        items = [entry for item in items for entry in item]
        if not all([isinstance(entry, (list, tuple)) or getattr(entry, "ndim", 0) for entry in items]):
            return False
        if len({len(entry) for entry in items}) > 1:
            return True
    return False


def _sequence(op: str, item: Any) -> Tensor:
    raw, backend = take_in(op, as_array(op, item))
    shape = backend.shape(raw)
    if not shape:
        raise ValueError(f"{op}: a sequence is a scalar. Pass a list of sequences, each with time as its first axis.")
    return make(raw, (full_dim(None, shape[0], backend), *feature_dims(shape[1:])), backend, backend.dtype(raw))


def _lengths(backend: Backend, sizes: Sequence[Any]) -> Raw:
    if backend.tracing() and sizes:
        return backend.concat([backend.full([1], size, backend._index, None) for size in sizes])
    return np.array(sizes, np.int64)
