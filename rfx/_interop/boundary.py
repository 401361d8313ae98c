"""Crossing a compile boundary: nests of Tensors and Dims as arrays, and a key that says how they fit together.

A compiler takes arrays. So all arguments of a call are flattened together: Dims are numbered as they appear, their
sizes become arrays too, and the key keeps names, static sizes and which array has which Dim. An extent crosses as
the shape of an array. The key is thus the same for every batch, and differs whenever other Dims are shared. Inside,
the Dims are rebuilt. The results come back the same way, with the numbering continued, which gives the caller its
own Dims again.

torch.compile traces the inner half of this, so it uses no ``id`` and no Dim as the key of a dict.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._backends import NUMPY, Backend, Raw, backend_of
from .._core.dim import Dim, full_dim, scope, sized_dim, static_dim, trusted_dim
from .._core.queues import guard_lengths
from .._core.row_order import remember_order, without_dims
from .._core.site import mixed
from .._core.structure import check_not_captured
from .._core.tensor import Tensor, make
from .._core.tensor_dict import TensorDict, Withheld
from .._core.totals import remember_total, with_checked_total
from .._core.transfer import converted
from .._ops.packing.packing import Packing, packing_from, parts_of

# A key is (nodes, dims, layouts): plain tuples, which compilers take as constants.
#   node:   (kind, what, children)
#   dim:    (name, capped, static size, array of sizes, array with the total, array with the extent, its axis,
#           order of its rows or origin), or a captured static Dim
#   layout: (numbers of an array's Dims, dtype, name, number of its sparse_dim, number of its feature_dim)
Key = tuple[Any, ...]
Node = tuple[str, Any, tuple[Any, ...]]


class Flat:
    """A list of values as ``key``, ``arrays``, and the ``others`` that hold nothing of rfx.

    For the results of a function, ``known`` are the Dims of its arguments. With ``keep_dims`` no Dim or Packing
    crosses: only the Tensors' own arrays do, to be rebuilt over ``dims``.
    """

    __slots__ = ("key", "arrays", "others", "dims", "metas", "_op", "_backend", "_inside", "_keeps", "_new", "_layouts")

    def __init__(
        self,
        op: str,
        backend: Backend,
        values: Sequence[Any],
        known: Sequence[Dim] | None = None,
        keep_dims: bool = False,
    ) -> None:
        self.arrays: list[Raw] = []
        self.others: list[Any] = []
        self.dims: list[Dim] = [] if known is None else list(known)
        self.metas: list[Mapping[str, Any]] = []
        self._op, self._backend, self._inside, self._keeps = op, backend, known is not None, keep_dims
        self._new: list[tuple[Dim, int | None, int | None]] = []  # with the arrays of its sizes and its total
        self._layouts: list[tuple[Any, ...]] = []
        nodes = tuple([self._node(value) or self._other(value) for value in values])
        first = len(self.dims) - len(self._new)
        dims = [self._describe(first + i, *new) for i, new in enumerate(list(self._new))]
        dims += [self._describe(0, *new) for new in self._new[len(dims) :]]
        self.key: Key = (nodes, tuple(dims), tuple(self._layouts))

    def _node(self, value: Any) -> Node | None:
        """None for a value that holds nothing of rfx: it crosses whole, by the framework's own rules."""
        if isinstance(value, Tensor):
            return "tensor", self._array(value), ()
        if isinstance(value, Dim):
            return "dim", self._number(value), ()
        if isinstance(value, TensorDict):
            entries = [self._node(x) for x in value._entries.values()]
            return "batch", tuple(value._entries), (self._meta(value._meta), *entries)
        if isinstance(value, Packing) and not self._keeps:
            mask, dim, dims, rows = parts_of(value)
            nodes = [self._node(part) or self._other(None) for part in (mask, rows, dim, *dims)]
            return "packing", None, tuple(nodes)
        if isinstance(value, (tuple, list)):
            return self._nest("fields" if hasattr(value, "_fields") else "items", type(value), value)
        if type(value) in (dict, OrderedDict, defaultdict):
            factory = value.default_factory if type(value) is defaultdict else None
            return self._nest("dict", (type(value), tuple(value), factory), list(value.values()))
        if backend_of(value) is None and hasattr(type(value), "__dataclass_fields__"):
            names = tuple([field.name for field in dataclasses.fields(value) if field.init])
            return self._nest("keywords", (type(value), names), [getattr(value, name) for name in names])
        return None

    def _nest(self, kind: str, what: Any, values: Sequence[Any]) -> Node | None:
        nodes = [self._node(value) for value in values]
        if not any([node is not None for node in nodes]):
            return None
        return kind, what, tuple([node or self._other(value) for node, value in zip(nodes, values)])

    def _other(self, value: Any) -> Node:
        self.others.append(value)
        return "other", len(self.others) - 1, ()

    def _meta(self, meta: Any) -> Node:
        if not self._inside:
            self.metas.append(meta)
            return "meta", len(self.metas) - 1, ()
        if isinstance(meta, Withheld):
            return "meta", meta.number, ()
        return self._node(meta) or self._other(meta)

    def _array(self, x: Tensor) -> int:
        numbers = tuple([self._number(dim) for dim in x._dims])
        sparse = None if x._sparse is None else self._number(x._sparse)
        feature = None if x._feature is None else self._number(x._feature)
        raw, dtype = x._raw, x._dtype
        if x._backend is not self._backend:
            if x._backend is not NUMPY:
                raise mixed(self._op, self._backend, x._backend)
            raw = converted(self._op, x, self._backend) if self._backend._narrows else self._backend.convert(raw, None)
            dtype = self._backend.dtype(raw)
        self.arrays.append(raw if x._verdict is None else x._verdict.applied(raw))
        self._layouts.append((numbers, dtype, x._name, sparse, feature))
        return len(self.arrays) - 1

    def _number(self, dim: Dim) -> int:
        for number, other in enumerate(self.dims):
            if other is dim or (dim._static and other._name == dim._name and dim._name is not None and other == dim):
                return number
        if not self._keeps:
            check_not_captured(self._op, [dim])
            if dim._size is not None:
                guard_lengths([dim], dim._size._backend, dim._size._raw)
            sizes = None if dim._size is None else self._array(dim._size)
            total = None if dim._total is None else self._carrying(full_dim(None, dim._total, self._backend), sizes)
            self._new.append((dim, sizes, total))
        self.dims.append(dim)
        return len(self.dims) - 1

    def _describe(self, number: int, dim: Dim, sizes: int | None, total: int | None) -> Any:
        if dim._static:
            if self._inside and dim._name is None and dim._scope != scope.current:
                return dim
            return dim._name, dim._capped, dim._extent, None, None, None, None, dim._origin
        order = without_dims(dim._order)
        for array, layout in enumerate(self._layouts):
            if number in layout[0]:
                return dim._name, dim._capped, None, sizes, total, array, layout[0].index(number), order
        return dim._name, dim._capped, None, sizes, total, self._carrying(dim, sizes), 0, order

    def _carrying(self, dim: Dim, beside: int | None) -> int:
        """An empty array that carries the extent of a Dim which no other array has."""
        near = None if beside is None or not self._backend.on_device(self.arrays[beside]) else self.arrays[beside]
        empty = self._backend.full([dim._extent, 0], None, "bool", near)
        return self._array(make(empty, (dim, static_dim("", 0)), self._backend, "bool"))


def may_hold_dims(leaf: Any) -> bool:
    """For a framework that takes tuples, lists and dicts apart by itself: whether to flatten what is left."""
    return isinstance(leaf, (Tensor, Dim, TensorDict, Packing)) or hasattr(type(leaf), "__dataclass_fields__")


def static_shapes(key: Key) -> list[list[int | None]]:
    """The shape of each array of the arguments, with None where it may change from call to call."""
    _, dims, layouts = key
    return [[dims[number][2] for number in layout[0]] for layout in layouts]


class Rebuilt:
    """The inverse of :class:`Flat`: ``values`` and their ``dims``. Without ``metas``, they are withheld.

    With ``check``, the name of an op, sizes are checked against their capacity wherever that needs no waiting.
    """

    __slots__ = ("values", "dims", "_backend", "_layouts", "_arrays", "_others", "_metas")

    def __init__(
        self,
        backend: Backend,
        key: Key,
        arrays: Sequence[Raw],
        others: Sequence[Any],
        known: Sequence[Dim] = (),
        metas: Sequence[Mapping[str, Any]] | None = None,
        check: str | None = None,
    ) -> None:
        nodes, dims, self._layouts = key
        self._backend, self._arrays, self._others, self._metas = backend, arrays, others, metas
        self.dims = list(known)
        for dim in dims:
            if type(dim) is tuple:
                name, capped, static, *sizes, last = dim
                if static is None:
                    dim = remember_order(self._dim(check, name, capped, sizes), last)
                else:
                    dim = static_dim(name, static, capped, last)
            self.dims.append(dim)
        self.values = [self._value(*node) for node in nodes]

    def _dim(self, check: str | None, name: Any, capped: bool, arrays: Sequence[Any]) -> Dim:
        backend, (sizes, total, array, axis) = self._backend, arrays
        extent = backend.shape(self._arrays[array])[axis]
        if sizes is None:
            return full_dim(name, extent, backend, capped)
        size = self._tensor(sizes)
        if check is not None and capped and not backend.tracing() and not backend.on_device(size._raw):
            dim = sized_dim(check, size, name, extent)
            return dim if total is None else with_checked_total(check, dim, backend.shape(self._arrays[total])[0])
        dim = trusted_dim(name, size, extent, capped)
        return dim if total is None else remember_total(dim, backend.shape(self._arrays[total])[0])

    def _tensor(self, array: int) -> Tensor:
        (numbers, dtype, name, sparse, feature), dims = self._layouts[array], self.dims
        return make(
            self._arrays[array],
            tuple([dims[number] for number in numbers]),
            self._backend,
            dtype,
            name=name,
            sparse=None if sparse is None else dims[sparse],
            feature=None if feature is None else dims[feature],
        )

    def _value(self, kind: str, what: Any, children: Sequence[Node]) -> Any:
        if kind == "tensor":
            return self._tensor(what)
        if kind == "dim":
            return self.dims[what]
        if kind == "other":
            return self._others[what]
        if kind == "meta":
            return Withheld(what) if self._metas is None or what is None else self._metas[what]
        values = [self._value(*child) for child in children]
        if kind == "batch":
            return TensorDict(dict(zip(what, values[1:])), meta=values[0])
        if kind == "items":
            return what(values)
        if kind == "fields":
            return what(*values)
        if kind == "keywords":
            return what[0](**dict(zip(what[1], values)))
        if kind == "dict":
            entries = dict(zip(what[1], values))
            return defaultdict(what[2], entries) if what[0] is defaultdict else what[0](entries)
        return packing_from(values[0], values[2], values[3:], values[1])


def call(op: str, backend: Backend, fn: Callable[..., Any], given: Rebuilt, keywords: Sequence[str]) -> Flat:
    """The inside of a boundary: call ``fn``, whose last arguments are the ``keywords``, and flatten its result."""
    count = len(given.values) - len(keywords)
    result = fn(*given.values[:count], **dict(zip(keywords, given.values[count:])))
    return Flat(op, backend, [result], given.dims)
