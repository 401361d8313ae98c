"""How the results of a call on a Mesh are sharded: along each Dim as the arguments are.

``rfx/_backends/meshes.py`` says why that must be decided. If an op uses up a sharded Dim, as packing does the batch,
the first axis of a result takes its place, provided that it is new and can be divided. Only speed depends on all this.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .._backends import Raw, backend_of, meshes, under_dynamo
from .._backends.meshes import Mesh, Shard
from .._backends.verdicts import Verdict, thread
from .contents import is_packing, tensors_in
from .dim import Dim
from .tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class _Shards:
    """What the Dims of some arguments are sharded over."""

    def __init__(self, mesh: Mesh, arguments: Sequence[Any]) -> None:
        self.mesh, self.given = mesh, tensors_in(arguments, {})
        dims = [dim for dim in self.given.values() if isinstance(dim, Dim)]
        sizes = {id(dim._size) for dim in dims}
        tensors = [x for x in self.given.values() if isinstance(x, Tensor)]
        data = [x for x in tensors if id(x) not in sizes]
        self.old = [dim for x in data for dim in x._dims]
        self.known: list[tuple[Dim, Shard]] = []
        self.learn([*data, *tensors])
        # Lengths on NumPy cannot say how their batch was sharded before it was packed.
        for dim in dims:
            if dim._shard is not None and dim._shard[0] == mesh and not any(_same(dim, old) for old in self.old):
                self.known.append((dim, dim._shard[1]))
        self.used = [shard for _, shard in self.known if shard is not None]

    def learn(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self.known += [pair for pair in zip(x._dims, self.mesh.shards(x._raw) or ()) if pair[1] is not None]

    def of(self, dim: Dim) -> Shard:
        return next((shard for other, shard in self.known if _same(other, dim) and shard is not None), None)

    def along(self, dims: Sequence[Dim]) -> list[Shard]:
        shards = [self.of(dim) for dim in dims]
        if dims and shards[0] is None and not any(_same(dims[0], dim) for dim in self.old):
            shards[0] = next((shard for shard in self.used if shard not in shards), None)
        return shards

    def typed(self, raw: Raw, shards: Sequence[Shard]) -> Raw:
        fitting = [shard if size % self.mesh.count(shard) == 0 else None for shard, size in zip(shards, raw.shape)]
        return self.mesh.typed(raw, fitting)

    def like_batch(self, value: Any) -> Any:
        """Arrays without Dims. One whose first axis is as long as a sharded Dim is taken to lie along that."""
        if type(value) is tuple:
            return tuple(map(self.like_batch, value))
        if backend_of(value) is None:
            return value
        return self.typed(value, [next((s for dim, s in self.known if (dim._extent,) == value.shape[:1]), None)])


def _same(a: Dim, b: Dim) -> bool:
    return a is b or (a._static and b._static and a._name is not None and a == b)


def reopen(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The plan in a Packing never gets a type, so no backend could tell that it was made on a Mesh."""
    for value in (*args, *kwargs.values()):
        if is_packing(value) and hasattr(value, "_selection") and value.dim._shard is not None:
            if meshes.thread.mesh is None:
                value.dim._shard[0].renewed().open()


def closed() -> Mesh | None:
    mesh = meshes.thread.mesh
    if mesh is not None:
        mesh.close()
    return mesh


def typed(mesh: Mesh, arguments: Sequence[Any], verdicts: Iterable[Verdict], result: Any) -> Any:
    """The result of a call that has opened a Mesh. Its new Tensors and Dims, which nobody has yet, change in place."""
    shards, found = _Shards(mesh, arguments), tensors_in(result, {})
    new = [x for key, x in found.items() if isinstance(x, Tensor) and key not in shards.given]
    shards.learn(new)  # those that only wrap an array of the user's
    for raw in arguments:
        own = None if backend_of(raw) is None else mesh.shards(raw)
        if own and new:
            pairs = zip(new[0]._dims, own, raw.shape)
            shards.known += [(dim, shard) for dim, shard, size in pairs if size == dim._extent]
    for x in new:
        x._raw = shards.typed(x._raw, shards.along(x._dims))
    for verdict in verdicts:
        verdict.failed = mesh.typed(verdict.failed, ())
    batches = [dep for dim in (shards.given | found).values() if isinstance(dim, Dim) for dep in dim._deps]
    for dim in batches:
        if (shard := shards.of(dim)) is not None:
            dim._shard = mesh.renewed(), shard
    for dim in [value.dim for value in (result if type(result) in (tuple, list) else [result]) if is_packing(value)]:
        dim._shard = dim._shard or (mesh.renewed(), None)
    return shards.like_batch(result)


def on_meshes(function: Function) -> Function:
    """For what computes outside of any public call, and so is not wrapped by ``checked``."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if under_dynamo() or thread.deferred is not None:
            return function(*args)
        thread.deferred = []
        try:
            if meshes.used:
                reopen(args, {})
            result = function(*args)
        finally:
            thread.deferred, mesh = None, closed()
        return result if mesh is None else typed(mesh, args, (), result)

    return call  # type: ignore[return-value]


def with_types(
    fn: Callable[..., Any], inputs: Sequence[Tensor], folded: Sequence[Dim], own: Sequence[Sequence[Dim]]
) -> Callable[..., Any]:
    """A user's function of arrays ``[N, *own]``, to run as outside rfx, since its weights have types."""

    def call(*raws: Raw) -> Any:
        mesh, deferred, thread.deferred = closed(), thread.deferred, None
        try:
            if mesh is not None:
                shards = _Shards(mesh, inputs)
                rows = next((shard for shard in map(shards.of, folded) if shard is not None), None)
                raws = tuple([shards.typed(raw, [rows, *map(shards.of, dims)]) for raw, dims in zip(raws, own)])
            return fn(*raws)
        finally:
            thread.deferred = deferred
            if mesh is not None:
                mesh.open()

    return call
