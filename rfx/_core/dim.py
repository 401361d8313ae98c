"""Dim: an axis that knows its lengths.

A batch of sequences is an array with padding, and a length per sequence that says where the padding starts. A Dim
ties the two together: it names an axis, and holds the lengths as a Tensor over the axes that they vary along. Since
that Tensor has Dims itself, lengths nest to any depth. Ops find axes by Dim and read the lengths from it, so no
caller passes an axis number or a padding mask, and none can pass the wrong one.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from .._backends import NUMPY, Backend, Size, backend_named, backend_of, host_backend, under_dynamo
from .._backends.dtypes import INT_RANGE
from . import upward

if TYPE_CHECKING:
    from .._engines.mirrors import Mirror
    from .._engines.plans import Lines
    from .call import Call
    from .row_order import RowOrder
    from .tensor import Tensor

MAX_EXTENT = 2**36


class _Scope(threading.local):
    def __init__(self) -> None:  # not a class attribute, which torch.compile 2.11 would read in place of this one
        self.current: str | None = None  # names the function that a compile boundary is running


scope = _Scope()


class Dim:
    """An axis of a Tensor, which knows its size or the length of each sequence along it.

    Ops find axes by their Dim and read the lengths from it, so you pass neither axis numbers nor padding masks.
    `from_padded`, `from_list` and `collate` make the Dims for you.

    | `size` | Kind of Dim | Example |
    |---|---|---|
    | an int | static | features, a vocabulary |
    | an integer Tensor without Dims | dynamic | the batch, a packed axis |
    | an integer Tensor over other Dims | dynamic, with a length for each sequence | time, over the batch |

    Lengths nest to any depth, as for words over `[batch, hypotheses]`. The array's axis has the *padded length*, which
    is the largest size unless you give a `capacity`.

    - `capacity` fixes the padded length, so that shapes stay the same from batch to batch. Without it, lengths on a GPU
      make this call wait for the device.
    - `total` is a bound on the sum of the lengths, and is checked. See `Dim.total`.
    - `like` is the data that the Dim is for. If that is on a GPU, lengths from the host are kept in both places, so
      later ops neither upload them nor wait for them.

    A Dim never changes: it copies the lengths, and hands out copies. Dims, Tensors, TensorDicts and Packings can be
    pickled. Dynamic Dims stay shared only within one pickle, so pickle together what belongs together.

    >>> batch = rfx.Dim(2, name="batch")
    >>> time = rfx.Dim(rfx.convert_to_tensor([3, 1], dims=[batch]), name="time")
    >>> time, time.dimension, time.get_dim_value()
    (Dim(time=[3,1]), None, 3)
    """

    __slots__ = (
        *"_name _size _deps _extent _static _capped _padded _backend _origin".split(),
        *"_scope _replayed _mirror _plans _order _total _selected _doubt _shard _label __weakref__".split(),
    )

    _name: str | None
    _size: Tensor | None  # None where the extent is the size
    _deps: tuple[Dim, ...]  # the Dims of the size
    _extent: Size
    _static: bool
    _capped: bool  # the extent is a capacity
    _padded: bool  # a size may be below the extent; decided without looking at a value, so it is safe to trace
    _backend: Backend
    _origin: str | None  # of a static Dim that an op has named: the axes that it stands for
    _scope: str | None  # where it was made
    _replayed: bool  # a CUDA graph made its sizes, and makes them anew in each replay
    # These are no part of a recipe's pattern.
    _mirror: Mirror | None  # the sizes as ops on a device want them
    _plans: dict[int, Lines]  # of it alone, on the host, by the number of axes that are groups
    _order: RowOrder  # of its rows, if it is a packed Dim
    _total: Size | None  # the sum of its sizes is no larger
    _selected: tuple[Any, ...] | None  # if its sizes were selected from others: their array, and the mask's
    _doubt: tuple[Any, Any] | None  # a trace, and a Verdict in it that no new sizes could carry; see checked.py
    _label: object  # or None. A Dim of a micro-batch has one, by which it is known again after a move with `to`
    _shard: tuple[Any, Any] | None  # of a batch or a packed Dim: a mesh, and its part in it; see sharding.py

    def __init__(
        self,
        size: int | Tensor,
        *,
        name: str | None = None,
        capacity: int | None = None,
        total: int | None = None,
        like: Any = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Dim: the name must be a string or None, got {name!r}.")
        data = None if like is None else beside.Like("Dim", like)
        if isinstance(size, tensor.Tensor):
            size, extent, mirror = sizes.checked_sizes("Dim", size, name, capacity, data)
            _set_sizes(self, name, size, extent, capacity is not None, mirror)
        else:
            extent, backend = as_size("Dim", f"the size of {name!r}", size)
            if capacity is not None and capacity != extent:
                raise ValueError(
                    f"Dim: {name!r} has the static size {size}, so it cannot have the capacity {capacity}. "
                    f"For a Dim with padding, pass the size as rfx.convert_to_tensor({size})."
                )
            _set_full(self, name, extent, backend, backend.name != "tf", capacity is not None)
        if total is not None:
            totals.with_checked_total("Dim", self, total)

    @property
    def name(self) -> str | None:
        """The name that printouts and errors show, and by which `Tensor.dim` finds the Dim; or None."""
        return self._name

    @property
    def dimension(self) -> int | None:
        """The size of a static Dim, or None for a dynamic one."""
        return self._extent if self._static else None

    @property
    def dyn_size_ext(self) -> Tensor | None:
        """The lengths of a dynamic Dim as a Tensor, or None for a static one."""
        return None if self._static else self.get_size_tensor()

    @property
    def capacity(self) -> int | None:
        """The padded length if it is fixed, or None if it is just the largest of the lengths."""
        return self._extent if self._capped else None

    @property
    def total(self) -> int | None:
        """A bound on the sum of the lengths, or None.

        Compiled code and CUDA graphs need shapes that do not depend on the lengths, so there layers run on all frames.
        With a total, `rfx_torch.call` and `apply` run them on that many packed rows instead, and one graph still serves
        all batches. The `packed_batch_size` of a `Batcher` is a natural total. To pack by hand, use
        `Packing(dims, capacity=time.total)`.

        Give it to `Dim` or `from_padded`. The Dims that convolutions, `pad`, `slice`, `concat` and the like make from
        this one inherit a bound. That of `derive_dim` does not under `torch.compile`, or where the padded length is
        symbolic.
        """
        return self._total

    def get_size_tensor(self, like: Any = None) -> Tensor:
        """A copy of the size or the lengths as a Tensor, for a static Dim too.

        With `like`, a Tensor or a raw array, it is on that one's backend and device.

        >>> import torch
        >>> rfx.from_list([[1, 2], [3]]).dim("time").get_size_tensor(like=torch.ones(1)).raw_tensor
        tensor([2, 1])
        """
        structure.check_not_captured("get_size_tensor", (self,))
        if like is not None:
            return beside.Like("get_size_tensor", like).size_tensor(self)
        if self._size is not None:
            return sizes.handed_out(self, self._size)
        backend = host_backend() if self._backend is NUMPY else self._backend
        return tensor.make(backend.full((), self._extent, backend._index, None), (), backend, backend._index)

    def get_dim_value(self) -> int:
        """The padded length, which is the size of the array's axis. While a framework traces, it may be symbolic."""
        structure.check_not_captured("get_dim_value", (self,))
        return self._extent

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Dim):
            return False
        if self._scope != other._scope and scope.current is not None:
            structure.check_comparable(self, other)
        return (
            self._static
            and other._static
            and self._name is not None
            and self._name == other._name
            and self._extent == other._extent
            and (self._origin is None or other._origin is None or self._origin == other._origin)
        )

    def __ne__(self, other: object) -> bool:
        return not self.__eq__(other)

    def __hash__(self) -> int:
        return hash(self._name)  # id() would make torch.compile recompile for each batch

    def __repr__(self) -> str:
        return f"Dim({upward.dim_with_sizes(self)})"

    def __copy__(self) -> Dim:
        return self

    def __deepcopy__(self, memo: object) -> Dim:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return upward.store_dim(self)


def _set_full(dim: Dim, name: str | None, extent: Size, backend: Backend, static: bool, capped: bool) -> None:
    dim._name = name
    dim._size = None
    dim._deps = ()
    dim._extent = extent
    dim._static = static
    dim._capped = capped
    dim._padded = False
    dim._backend = backend
    dim._plans = {}
    dim._mirror = dim._order = dim._total = dim._selected = dim._doubt = dim._origin = None
    dim._shard = dim._label = None
    dim._replayed = False
    dim._scope = scope.current


def static_dim(name: str | None, extent: Size, capped: bool = False, origin: str | None = None) -> Dim:
    dim = object.__new__(Dim)
    _set_full(dim, name, extent, NUMPY, True, capped)
    dim._origin = origin
    return dim


def full_dim(name: str | None, extent: Size, backend: Backend, capped: bool = False) -> Dim:
    """A dynamic Dim without padding: its size is its extent, so it needs no array, mask or check."""
    dim = object.__new__(Dim)
    _set_full(dim, name, extent, backend, False, capped)
    return dim


def trusted_dim(name: str | None, size: Tensor, extent: Size, capped: bool, mirror: Mirror | None = None) -> Dim:
    """A dynamic Dim whose extent is known, and whose sizes need no check and are in an array that no user has."""
    dim = object.__new__(Dim)
    _set_sizes(dim, name, size, extent, capped, mirror)
    return dim


def _set_sizes(dim: Dim, name: str | None, size: Tensor, extent: Size, capped: bool, mirror: Mirror | None) -> None:
    dim._name = name
    dim._size = size
    dim._mirror, dim._plans = mirror, {}
    dim._order = dim._total = dim._selected = dim._doubt = dim._origin = dim._shard = dim._label = None
    dim._replayed = size._backend._capturing(size._raw)
    dim._deps = size._dims
    dim._extent = extent
    dim._static = False
    dim._capped = capped
    dim._padded = capped or len(size._dims) > 0
    dim._backend = size._backend
    dim._scope = scope.current


def sized_dim(op: str, size: Tensor, name: str | None, capacity: Size | None, data: Call | None = None) -> Dim:
    """``Dim(size, ...)``, with errors that name ``op``."""
    size, extent, mirror = sizes.checked_sizes(op, size, name, capacity, data)
    return trusted_dim(name, size, extent, capacity is not None, mirror)


def remember_selection(dim: Dim, selected: tuple[Any, ...]) -> Dim:
    """For a Dim that is being made, and that nothing else has yet."""
    dim._selected = selected
    return dim


def remember_label(dim: Dim, label: object) -> Dim:
    """For a Dim that is being made, and that nothing else has yet."""
    dim._label = label
    return dim


def as_size(op: str, what: str, value: Any) -> tuple[Size, Backend]:
    """Check an int that is to be an extent. Returns it and NumPy, or a traced symbol for it and its backend."""
    if type(value) is not int:
        if type(value).__name__ == "SymInt":
            return value, backend_named("torch")
        backend = backend_of(value)
        if backend is None or backend.dtype(value) not in INT_RANGE or len(backend.shape(value)):
            raise TypeError(
                f"{op}: {what} must be an int, got {value!r}. "
                "Lengths per sequence go in a Tensor: rfx.convert_to_tensor(lengths, dims=[batch])."
            )
        value = backend.size(value)
        if not isinstance(value, int):
            return value, backend
    outside = (value < 0) | (value > MAX_EXTENT)
    if host_backend().decide(outside) if under_dynamo() else outside:
        raise ValueError(f"{op}: {what} is {value}, but must be from 0 to {MAX_EXTENT}. Check where it comes from.")
    return value, NUMPY


# A Dim's sizes are a Tensor, which has Dims. These come last, and in this order, since each builds on those before it.
from . import structure, tensor, like as beside, sizes, totals  # noqa: E402, I001
