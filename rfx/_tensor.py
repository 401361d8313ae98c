"""Tensor: a framework's array, and one Dim per axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from . import _dim, _dims
from ._backend import NUMPY, Array, Backend, Number, Raw, backend_of, host_backend, unwrap
from ._dtypes import dtype_name


def _operator(op: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return _elementwise.binary(op, other, self) if reflected else _elementwise.binary(op, self, other)

    return method


class Tensor:
    """A NumPy, torch or TensorFlow array with one Dim per axis. :func:`convert_to_tensor` is the short way to one.

    The array is not copied. An axis with per-sequence sizes may be wider than its Dim's extent, and is then cut.
    ``sparse_dim`` is the Dim that the values index into, and ``feature_dim`` marks one of ``dims``.

    >>> x = rfx.from_padded([[1.0, 2.0, 3.0], [4.0, 9.0, 9.0]], [3, 1])
    >>> x * 2
    Tensor[batch=2, time=[3,1]] float64 numpy:cpu
    [[2., 4., 6.],
     [8.]]
    """

    __slots__ = ("_raw", "_dims", "_backend", "_dtype", "_name", "_sparse", "_feature", "_zeroed", "__weakref__")
    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators

    _raw: Raw
    _dims: tuple[_dim.Dim, ...]
    _backend: Backend
    _dtype: str
    _name: str | None
    _sparse: _dim.Dim | None
    _feature: _dim.Dim | None
    _zeroed: bool  # rfx wrote zeros to the padding

    def __init__(
        self,
        name: str | None,
        dims: Iterable[_dim.Dim],
        dtype: Any = None,
        *,
        raw_tensor: Raw,
        sparse_dim: _dim.Dim | None = None,
        feature_dim: _dim.Dim | None = None,
    ) -> None:
        dims = _dims.check_dims("Tensor", dims)
        raw, backend = take_in("Tensor", raw_tensor)
        for dim in dims:
            if dim._deps:
                _dims.check_closed("Tensor", dims)
            if dim._backend is not backend and dim._backend is not NUMPY:
                raw, backend = _join(raw, backend, dim)
        if backend.tracing() or backend.shape(raw) != tuple([dim._extent for dim in dims]):
            raw = _fit(backend, raw, dims)
        self._raw = raw
        self._dims = dims
        self._backend = backend
        self._dtype = backend.dtype(raw)
        self._name = name
        self._sparse = sparse_dim
        self._feature = feature_dim
        self._zeroed = False
        if dtype is not None and dtype != self._dtype and dtype_name("Tensor", dtype) != self._dtype:
            raise TypeError(f"Tensor: the array has dtype {self._dtype}, not {dtype}. convert_to_tensor casts it.")
        if sparse_dim is not None:
            _dims.check_dims("Tensor", [sparse_dim])
        if feature_dim is not None:
            _dims.check_has("Tensor", "the Tensor", dims, _dims.check_dims("Tensor", [feature_dim]))

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def dims(self) -> tuple[_dim.Dim, ...]:
        return self._dims

    @property
    def dims_set(self) -> frozenset[_dim.Dim]:
        return frozenset(self._dims)

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def raw_tensor(self) -> Raw:
        """The array, padding included, with its axes in the order of ``dims``."""
        return self._raw

    @property
    def sparse_dim(self) -> _dim.Dim | None:
        return self._sparse

    @property
    def feature_dim(self) -> _dim.Dim | None:
        return self._feature

    @property
    def device(self) -> str:
        return self._backend.device(self._raw)

    def dim(self, name: str) -> _dim.Dim:
        """The Dim of that name."""
        for dim in self._dims:
            if dim._name == name:
                return dim
        raise ValueError(f"dim: the Tensor has the Dims {_dims.describe(self._dims)}, and none is named {name!r}.")

    def to_raw(self, *dims: _dim.Dim) -> Raw:
        """The array with its axes in this order, or as it is if no Dims are given."""
        return self._transposed("to_raw", dims)._raw if dims else self._raw

    def copy_transpose(self, dims: Iterable[_dim.Dim]) -> Tensor:
        """The same Tensor with its axes in this order."""
        return self._transposed("copy_transpose", dims)

    def copy_masked(self, value: Number) -> Tensor:
        """The same Tensor with ``value`` in all of its padding."""
        return _place.masked("copy_masked", self, _place.fill_value("copy_masked", value, self._dtype))

    def to_list(self) -> Any:
        """The valid values as nested lists. They nest as ``dims`` do, but a Dim follows those that it depends on."""
        return _display.to_list(self)

    def _transposed(self, op: str, dims: Iterable[_dim.Dim]) -> Tensor:
        dims = _dims.check_dims(op, dims)
        if dims == self._dims:
            return self
        _dims.check_has(op, "the Tensor", self._dims, dims)
        _dims.check_has(op, "the new order", dims, self._dims)
        result = self._like(self._backend.transpose(self._raw, [self._dims.index(dim) for dim in dims]), dims)
        result._zeroed = self._zeroed
        return result

    def _like(self, raw: Raw, dims: tuple[_dim.Dim, ...], backend: Backend | None = None) -> Tensor:
        """Values of the same meaning, in another array."""
        feature = self._feature if self._feature is not None and self._feature in dims else None
        return make(raw, dims, backend or self._backend, self._dtype, self._name, self._sparse, feature)

    def _view(self) -> Array | None:
        return self._backend.view(self._raw)

    def _item(self, op: str) -> Any:
        if self._dims:
            raise TypeError(f"{op}: the Tensor has the Dims {_dims.describe(self._dims)}. Reduce it to a scalar first.")
        return self.to_list()

    def __bool__(self) -> bool:
        return bool(self._item("bool"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __float__(self) -> float:
        return float(self._item("float"))

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("A Tensor has padding and no fixed axis order. Use x.to_raw(*dims) or x.to_list().")

    def __repr__(self) -> str:
        return _display.tensor_repr(self)

    def _repr_html_(self) -> str:
        from ._html import to_html

        return to_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored.store_tensor(self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and_"), _operator("and_", True)
    __or__, __ror__ = _operator("or_"), _operator("or_", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _elementwise.binary("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _elementwise.binary("ne", self, other)

    def __neg__(self) -> Tensor:
        return _elementwise.unary("neg", self)

    def __abs__(self) -> Tensor:
        return _elementwise.unary("abs", self)

    def __invert__(self) -> Tensor:
        return _elementwise.unary("invert", self)


def make(
    raw: Raw,
    dims: tuple[_dim.Dim, ...],
    backend: Backend,
    dtype: str,
    name: str | None = None,
    sparse: _dim.Dim | None = None,
    feature: _dim.Dim | None = None,
    zeroed: bool = False,
) -> Tensor:
    """A Tensor from parts that are known to fit together."""
    x = object.__new__(Tensor)
    x._raw = raw
    x._dims = dims
    x._backend = backend
    x._dtype = dtype
    x._name = name
    x._sparse = sparse
    x._feature = feature
    x._zeroed = zeroed
    return x


def check_tensor(op: str, what: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{op}: {what} must be an rfx.Tensor, got {type(x).__name__}. Use convert_to_tensor or from_padded."
        )
    return x


def take_in(op: str, raw: Raw) -> tuple[Raw, Backend]:
    """A user's array in the form that the ops expect, and its backend."""
    backend = backend_of(raw) or backend_of(raw := unwrap(raw))
    if backend is None:
        raise TypeError(f"{op}: expected a dense NumPy, torch or TensorFlow array, got {type(raw).__name__}.")
    if backend is not NUMPY:
        return raw, backend
    backend = host_backend()
    if backend is not NUMPY:
        return backend.convert(raw, None), backend
    if isinstance(raw, np.ma.MaskedArray):
        raise TypeError(f"{op}: a masked array would lose its mask. Pass its .filled(), and the mask to the op.")
    return np.asarray(raw, None if raw.dtype.isnative else raw.dtype.newbyteorder("=")), NUMPY


def _join(raw: Raw, backend: Backend, dim: _dim.Dim) -> tuple[Raw, Backend]:
    """Settle an array and a Dim of different backends."""
    if backend is NUMPY:  # NumPy cannot have a symbolic shape
        return (dim._backend.convert(raw, None), dim._backend) if dim._backend.tracing() else (raw, backend)
    if dim._size is not None:
        raise _place.mixed("Tensor", backend, dim._backend)
    return raw, backend


def _fit(backend: Backend, raw: Raw, dims: tuple[_dim.Dim, ...]) -> Raw:
    """Check each axis against its Dim's extent, and cut those that may be wider."""
    shape = backend.shape(raw)
    if len(shape) != len(dims):
        raise ValueError(
            f"Tensor: the array has {len(shape)} axes, but there are {len(dims)} Dims {_dims.describe(dims)}. "
            "Give one Dim per axis."
        )
    for axis, (size, dim) in enumerate(zip(shape, dims)):
        if backend.decide(size == dim._extent):
            continue
        cut = len(dim._deps) > 0 and not backend.is_variable(raw)
        condition = size >= dim._extent if cut else size == dim._extent
        fits = backend.decide(condition)
        if fits is None:
            backend.check(condition, f"Tensor: axis {axis} of the array does not fit the Dim '{dim._name}'.")
        elif not fits:
            variable = dim._deps and size > dim._extent
            remedy = f"A Variable cannot be cut: give the Dim capacity={size}." if variable else "Check the lengths."
            raise ValueError(
                f"Tensor: the Dim {dim._name!r} needs {dim._extent} positions, but axis {axis} of the array has "
                f"{size} (its Dims are {_dims.describe(dims)}). {remedy}"
            )
        if cut:
            raw = backend.narrow(raw, axis, dim._extent)
    return raw


from . import _display, _elementwise, _place, _stored  # noqa: E402  (they build on Tensor, and its methods call them)
