"""Tensor: a framework's array, and one Dim per axis."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from .._backends import NUMPY, Array, Backend, Number, Raw, backend_of, host_backend, unwrap
from .._backends.dtypes import dtype_name, fill_value
from .._backends.names import DType, DTypeName
from . import structure, upward
from .dim import Dim
from .fields import assigned_by, is_shared, with_fields

_NOT_RAW = (
    "torch was given an rfx.Tensor, and would not know its padding. Run a stock layer by rfx_torch.call(layer, x), "
    "and any other function by rfx.apply(fn, x, in_dims=..., out_dims=...)."
)
_ASKED_BY_TORCH: Any = object()  # its layers call dim() for the number of axes


class _NoSuchAttribute(TypeError, AttributeError):
    """A mistake, unless it is ``hasattr`` that asks."""


def _operator(op: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return upward.binary(op, other, self) if reflected else upward.binary(op, self, other)

    return method


@with_fields("name", "dims", "sparse_dim", "feature_dim", "raw_tensor")
class Tensor:
    """A NumPy, torch, TensorFlow or JAX array with one Dim for each axis.

    `from_padded`, `from_list` and `convert_to_tensor` are shorter ways to make one. A Tensor is immutable, and wraps
    the array, Parameter or Variable without a copy. `dtype`, if given, must be the array's. A `DTensor` is a TypeError:
    wrap its `to_local()` or its `full_tensor()`.

    Each axis must have its Dim's padded length. Only an axis with a length for each sequence may be wider, and is then
    cut. On NumPy and torch that gives a view. TensorFlow and JAX copy, and a TensorFlow Variable is refused.

    The operators `+ - * / // % **`, `< <= > >= == !=`, `& | ~`, `-x` and `abs(x)` align their operands by Dim, as
    `combine` describes. `bool`, `int`, `float` and a format such as `f"{loss:.3f}"` take a Tensor without Dims.
    `np.asarray` takes one that has no padding and records no gradient.

    torch's functions and layers refuse a Tensor, since they would not know its padding: use `rfx_torch.call` or
    `apply`. But torch finds the arrays inside a Tensor or a TensorDict, so a module of your own may take and return
    them under `DistributedDataParallel` and `fully_shard`.

    >>> x = rfx.from_padded([[1.0, 2.0, 3.0], [4.0, 9.0, 9.0]], [3, 1])
    >>> x * 2
    Tensor[batch=2, time=[3,1]] float64 numpy:cpu
    [[2., 4., 6.],
     [8.]]
    """

    __slots__ = "_raw _dims _backend _dtype _name _sparse _feature _verdict _assigned __weakref__".split()
    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators

    _raw: Raw
    _dims: tuple[Dim, ...]
    _backend: Backend
    _dtype: str
    _name: str | None
    _sparse: Dim | None
    _feature: Dim | None
    _verdict: Any  # of checks that could not raise on the spot; see checked.py
    _assigned: dict[str, Any]  # only a copy whose fields are being assigned has this: those that it has got so far

    def __init__(
        self,
        name: str | None,
        dims: Iterable[Dim],
        dtype: DType | None = None,
        *,
        raw_tensor: Raw,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | None = None,
    ) -> None:
        dims = structure.check_dims("Tensor", dims)
        raw, backend = take_in("Tensor", raw_tensor)
        for dim in dims:
            if dim._deps:
                structure.check_closed("Tensor", dims)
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
        self._verdict = None
        if dtype is not None and dtype != self._dtype and dtype_name("Tensor", dtype) != self._dtype:
            raise TypeError(f"Tensor: the array has dtype {self._dtype}, not {dtype}. convert_to_tensor casts it.")
        if sparse_dim is not None:
            structure.check_dims("Tensor", [sparse_dim])
        if feature_dim is not None:
            structure.check_has("Tensor", "the Tensor", dims, structure.check_dims("Tensor", [feature_dim]))

    @property
    def name(self) -> str | None:
        """The name that the Tensor was given, or None."""
        return self._name

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The Dims as a tuple, in the order of the array's axes."""
        return self._dims

    @property
    def dims_set(self) -> frozenset[Dim]:
        """The Dims as a frozenset, for comparing them in any order."""
        return frozenset(self._dims)

    @property
    def dtype(self) -> DTypeName | Any:  # or another str, such as "string"
        """The name of the dtype, such as `"float32"`, which is the same on every backend."""
        return self._dtype

    @property
    def raw_tensor(self) -> Raw:
        """The framework's array, with its axes in the order of `dims`.

        Its padding may contain anything. Call `Tensor.copy_masked` before you hand it to code that reads the padding.
        """
        return self._raw if self._verdict is None else self._verdict.applied(self._raw)

    @property
    def sparse_dim(self) -> Dim | None:
        """The Dim that the values index into, such as a vocabulary, or None. It is the default axis of `gather`."""
        return self._sparse

    @property
    def feature_dim(self) -> Dim | None:
        """The one of `dims` that is marked as the features, or None. `rfx_torch.call` runs layers on it."""
        return self._feature

    @property
    def device(self) -> str:
        """The name of the array's device, such as `"cpu"`."""
        return self._backend.device(self._raw)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `raw_tensor`, padding included."""
        return tuple(structure.extents(self._dims))

    @property
    def is_nested(self) -> NoReturn:
        """Not a part of rfx's Tensors. These are what some of torch's layers ask for first."""
        raise _NoSuchAttribute(_NOT_RAW)

    flatten = unflatten = is_nested

    @property
    def backward(self) -> NoReturn:
        """Not a part of rfx's Tensors, since gradients are the framework's."""
        raise _NoSuchAttribute("backward: an rfx.Tensor has none. Call loss.raw_tensor.backward().")

    def dim(self, name: str = _ASKED_BY_TORCH) -> Dim:
        """The Dim of that name. If there is none, that is a ValueError."""
        if name is _ASKED_BY_TORCH:
            raise TypeError(f"dim: pass the name of a Dim. If a layer has called this: {_NOT_RAW}")
        for dim in self._dims:
            if dim._name == name:
                return dim
        raise ValueError(f"dim: the Tensor has the Dims {structure.describe(self._dims)}, and none is named {name!r}.")

    def to_raw(self, *dims: Dim) -> Raw:
        """The array, padding included, with its axes in the order of these Dims. With no Dims, the order stays.

        >>> x = rfx.from_list([[1, 2, 3], [4]])
        >>> x.to_raw(x.dim("time"), x.dim("batch")).tolist()
        [[1, 4], [2, 0], [3, 0]]
        """
        return self._transposed("to_raw", dims)._raw if dims and dims != self._dims else self._raw

    def copy_transpose(self, dims: Iterable[Dim]) -> Tensor:
        """The same Tensor with its axes in the order of `dims`, which must name them all."""
        return self._transposed("copy_transpose", dims)

    def copy_masked(self, value: Number) -> Tensor:
        """The same Tensor with the number `value` in all of its padding.

        >>> (rfx.from_list([[1, 2], [3]]) + 1).copy_masked(-100).raw_tensor.tolist()
        [[2, 3], [4, -100]]
        """
        return padding.masked("copy_masked", self, fill_value("copy_masked", value, self._dtype))

    def to(self, backend: Any = None, device: Any = None, *, non_blocking: bool = False) -> Tensor:
        """The Tensor on another backend or device. The arguments are those of `TensorDict.to`.

        The result has new dynamic Dims. So move Tensors that share Dims together, in one TensorDict.

        >>> rfx.from_list([[1, 2], [3]]).to("torch").raw_tensor.dtype
        torch.int64
        """
        return transfer.mover("Tensor.to", backend, device, non_blocking)(self)

    def to_list(self) -> Any:
        """The values without padding, as nested Python lists.

        The lists nest in the order of `dims`, except that a Dim comes after those that its lengths vary along.
        """
        return upward.to_list(self)

    def item(self) -> Any:
        """The value of a Tensor without Dims, as a Python number."""
        return self._item("item")

    def unbind(self, dim: Dim) -> tuple[Tensor, ...]:
        """A tuple of the entries along a Dim, each cut to its own lengths: `[B, T, F] -> [T, F], [T, F], ...`.

        It reads the lengths, so it waits for a device that has them, and is a ValueError in compiled code.

        >>> x = rfx.from_list([[1, 2, 3], [4]])
        >>> [entry.shape for entry in x.unbind(x.dim("batch"))]
        [(3,), (1,)]
        """
        return upward.unbind(self, dim)

    def _transposed(self, op: str, dims: Iterable[Dim]) -> Tensor:
        dims = structure.check_dims(op, dims)
        if dims == self._dims:
            return self
        structure.check_has(op, "the Tensor", self._dims, dims)
        structure.check_has(op, "the new order", dims, self._dims)
        return self._like(self._backend.transpose(self._raw, [self._dims.index(dim) for dim in dims]), dims)

    def _like(self, raw: Raw, dims: tuple[Dim, ...], backend: Backend | None = None) -> Tensor:
        """Values of the same meaning, in another array."""
        feature = self._feature if self._feature is not None and self._feature in dims else None
        return make(
            raw, dims, backend or self._backend, self._dtype, name=self._name, sparse=self._sparse, feature=feature
        )

    def _view(self) -> Array | None:
        return self._backend.view(self._raw)

    def _item(self, op: str) -> Any:
        if self._dims:
            raise TypeError(
                f"{op}: the Tensor has the Dims {structure.describe(self._dims)}. Reduce it to a scalar first."
            )
        return self.to_list()

    def __bool__(self) -> bool:
        return bool(self._item("bool"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __float__(self) -> float:
        return float(self._item("float"))

    def __format__(self, spec: str) -> str:
        return format(self._item("format"), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.asarray(upward.to_array(self), dtype)
        return array.copy() if copy else array

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError(f"{getattr(function, '__name__', function)}: {_NOT_RAW}")

    def __repr__(self) -> str:
        if backend_of(self._raw) is None:  # see `refilled`
            return f"Tensor{structure.describe(self._dims)} of {self._raw!r}"
        return upward.tensor_repr(self)

    def _repr_html_(self) -> str:
        return upward.to_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return upward.store_tensor(self)

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not is_shared(self._raw, memo):
            return self._like(copy.deepcopy(self._raw, memo), self._dims)
        x = self._like(self._raw, self._dims)
        x._assigned = {}
        return x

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

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else upward.binary("eq", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else upward.binary("ne", self, other)

    def __neg__(self) -> Tensor:
        return upward.unary("neg", self)

    def __abs__(self) -> Tensor:
        return upward.unary("abs", self)

    def __invert__(self) -> Tensor:
        return upward.unary("invert", self)


def make(
    raw: Raw,
    dims: tuple[Dim, ...],
    backend: Backend,
    dtype: str,
    *,
    name: str | None = None,
    sparse: Dim | None = None,
    feature: Dim | None = None,
) -> Tensor:
    """A Tensor from parts that are known to fit together."""
    x = object.__new__(Tensor)
    x._raw = raw
    x._dims = dims
    x._backend = backend
    x._dtype = backend.held_dtype(dtype) if backend._narrows else dtype
    x._name = name
    x._sparse = sparse
    x._feature = feature
    x._verdict = None
    return x


def refilled(raw: Any, name: str | None, dims: tuple[Dim, ...], sparse: Dim | None, feature: Dim | None) -> Tensor:
    """A Tensor around what a map over a nest has made of its array. An array must fit the Dims. Anything else, such as
    None or a shape, is only held, for the next map to read."""
    if backend_of(raw) is None:
        return make(raw, dims, NUMPY, "object", name=name, sparse=sparse, feature=feature)
    return Tensor(name, dims, raw_tensor=raw, sparse_dim=sparse, feature_dim=feature)


def _assign(x: Tensor, field: str, value: Any) -> None:
    given = getattr(x, "_assigned", None)
    if given is None:
        raise AttributeError(f"Tensor: {field} cannot be assigned. Use dataclasses.replace(x, {field}=...).")
    given[field] = value
    if field == "raw_tensor":  # the last one
        name, dims = given.get("name", x._name), given.get("dims", x._dims)
        y = refilled(value, name, dims, given.get("sparse_dim", x._sparse), given.get("feature_dim", x._feature))
        x._raw, x._dims, x._backend, x._dtype = y._raw, y._dims, y._backend, y._dtype
        x._name, x._sparse, x._feature = y._name, y._sparse, y._feature
        del x._assigned


assigned_by(_assign, Tensor)


def check_tensor(op: str, what: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        paired = isinstance(x, tuple) and len(x) > 1 and isinstance(x[0], Tensor) and isinstance(x[-1], Dim)
        remedy = "That is an op's Tensor and Dim: take [0]." if paired else "Use convert_to_tensor or from_padded."
        raise TypeError(f"{op}: {what} must be an rfx.Tensor, got {type_name(x)}. {remedy}")
    return x


def type_name(value: object) -> str:
    """As a message shows it. The frameworks call their arrays Tensor too, so those come with their package."""
    name = type(value).__name__
    return f"{type(value).__module__.partition('.')[0]}.{name}" if name.endswith("Tensor") else name


def take_in(op: str, raw: Raw) -> tuple[Raw, Backend]:
    """A user's array in the form that the ops expect, and its backend."""
    backend = backend_of(raw) or backend_of(raw := unwrap(raw))
    if backend is None:
        raise TypeError(f"{op}: expected a dense NumPy, torch, TensorFlow or JAX array, got {type(raw).__name__}.")
    if backend is not NUMPY:
        return raw, backend
    backend = host_backend()
    if backend is not NUMPY:
        return backend.convert(raw, None), backend
    if isinstance(raw, np.ma.MaskedArray):
        raise TypeError(f"{op}: a masked array would lose its mask. Pass its .filled(), and the mask to the op.")
    return np.asarray(raw, None if raw.dtype.isnative else raw.dtype.newbyteorder("=")), NUMPY


def _join(raw: Raw, backend: Backend, dim: Dim) -> tuple[Raw, Backend]:
    """Settle an array and a Dim of different backends."""
    if backend is NUMPY:  # NumPy cannot have a symbolic shape
        symbolic = (
            dim._backend.tracing() and not dim._backend._takes_adjoints()
        )  # not so under a mode that only watches
        return (dim._backend.convert(raw.copy(), None), dim._backend) if symbolic else (raw, backend)
    if dim._size is not None:
        raise site.mixed("Tensor", backend, dim._backend)
    return raw, backend


def _fit(backend: Backend, raw: Raw, dims: tuple[Dim, ...]) -> Raw:
    """Check each axis against its Dim's extent, and cut those that may be wider."""
    shape = backend.shape(raw)
    if len(shape) != len(dims):
        raise ValueError(
            f"Tensor: the array has {len(shape)} axes, but there are {len(dims)} Dims {structure.describe(dims)}. "
            "Give one Dim per axis."
        )
    for axis, (size, dim) in enumerate(zip(shape, dims)):
        if backend.decide(backend._equal(size, dim._extent)):
            continue
        cut = len(dim._deps) > 0 and not backend.is_variable(raw)
        condition = size >= dim._extent if cut else backend._equal(size, dim._extent)
        fits = backend.decide(condition)
        if fits is None:
            backend.check(condition, f"Tensor: axis {axis} of the array does not fit the Dim '{dim._name}'.")
        elif not fits:
            variable = dim._deps and size > dim._extent
            remedy = f"A Variable cannot be cut: give the Dim capacity={size}." if variable else "Check the lengths."
            raise ValueError(
                f"Tensor: the Dim {dim._name!r} needs {dim._extent} positions, but axis {axis} of the array has "
                f"{size} (its Dims are {structure.describe(dims)}). {remedy}"
            )
        if cut:
            raw = backend.narrow(raw, axis, dim._extent)
    return raw


from . import padding, site, transfer  # noqa: E402  (they build on Tensor, whose methods call them)
