"""Which framework an op runs on, as far as a recipe can tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._backends import NUMPY, Backend, Raw
from .dim import Dim
from .structure import MAX_RANK, check_not_captured
from .tensor import Tensor


class Site(NamedTuple):
    """What a recipe knows of where its op will run. The arrays decide the rest, in each call."""

    backend: Backend
    arrays: tuple[Raw, ...]
    symbolic: tuple[Backend, ...]  # where all arrays are NumPy's: the frameworks whose symbols an extent may be


def site_of(
    op: str, tensors: Sequence[Tensor], dims: Sequence[Dim] = (), start: Backend = NUMPY, *, sized: Sequence[Dim] = ()
) -> Site:
    """The framework of these Tensors and of the sizes of all their Dims. NumPy mixes with any.

    Of the Dims in ``sized``, the op uses only the extent.
    """
    dims = [*dims, *[dim for x in tensors for dim in x._dims]]
    check_not_captured(op, dims)
    backend, parts = start, [*tensors]
    for dim in dims:
        if dim._size is not None and not any([dim._size is part for part in parts[-MAX_RANK:]]):
            parts.append(dim._size)
    for x in parts:
        if x._backend is not NUMPY:
            if backend is not NUMPY and backend is not x._backend:
                raise mixed(op, backend, x._backend)
            backend = x._backend
    symbolic = [dim._backend for dim in (*dims, *sized) if dim._backend is not NUMPY and backend is NUMPY]
    return Site(backend, tuple([x._raw for x in parts]), tuple(symbolic))


def site_of_data(op: str, x: Tensor, dims: Sequence[Dim], plan_backend: Backend) -> Site:
    """For a Tensor whose plan is made already, so that only its own array decides the device."""
    site = site_of(op, [x], dims, plan_backend)
    return Site(site.backend, (x._raw,), site.symbolic)


def mixed(op: str, a: Backend, b: Backend) -> TypeError:
    return TypeError(f"{op}: {a.name} and {b.name} arrays do not mix. Convert one side, as TensorDict.to does.")
