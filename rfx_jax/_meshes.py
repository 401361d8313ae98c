"""Meshes with explicit axes. During a call, arrays lie on a twin of the mesh whose axes are automatic.

``jax.sharding.auto_axes`` does the same for a function of arrays. It needs the shardings of the results beforehand,
and cannot reach the lengths inside a Dim. So here each array changes over as it reaches a method of the backend.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding, PartitionSpec, SingleDeviceSharding

from rfx._frameworks import Raw, meshes, verdicts

from . import _hooks

_EXPLICIT = AxisType.Explicit
# Transposing is valid for every type, and its own rule also serves `to_raw`, whose result has no Dims to go by.
_FOLLOWING = ["transpose"]
_OPENING = """
    arange argsort broadcast_to cast check clamp concat convert cumsum elementwise full function matmul narrow order
    reduce reshape scatter_rows take_rows where _attention _divided _flipped _split _sum_rows _take_often
""".split()


def _mesh_of(raw: Any) -> Any:
    sharding = jax.typeof(raw).sharding if isinstance(raw, Tracer) else getattr(raw, "sharding", None)
    return sharding.mesh.abstract_mesh if type(sharding) is NamedSharding else None


class ExplicitMesh(meshes.Mesh):
    def __init__(self, explicit: Any) -> None:
        names = [name for name, kind in zip(explicit.axis_names, explicit.axis_types) if kind == _EXPLICIT]
        self._explicit, self._twin = explicit, explicit.update_axis_types(dict.fromkeys(names, AxisType.Auto))
        self._context = contextlib.ExitStack()
        self._taken: list[tuple[Raw, Raw]] = []  # each array that has changed over, and what it became

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExplicitMesh) and self._explicit == other._explicit

    def open(self) -> None:
        super().open()
        if jax.sharding.get_abstract_mesh() == self._explicit:
            self._context.enter_context(jax.sharding.use_abstract_mesh(self._twin))

    def close(self) -> None:
        self._context.close()
        super().close()

    def renewed(self) -> ExplicitMesh:
        return ExplicitMesh(self._explicit)

    def shards(self, raw: Raw) -> Sequence[meshes.Shard] | None:
        return tuple(jax.typeof(raw).sharding.spec) if _mesh_of(raw) == self._explicit else None

    def count(self, shard: meshes.Shard) -> int:
        return math.prod(self._explicit.shape[name] for name in jax.tree.leaves(shard))

    def typed(self, raw: Raw, shards: Sequence[meshes.Shard]) -> Raw:
        if _mesh_of(raw) != self._twin:
            return raw
        seen: set[str] = set()
        spec = []
        for shard in shards:  # an axis of the mesh can serve only one of the array's
            names = jax.tree.leaves(shard)
            spec.append(shard if seen.isdisjoint(names) else None)
            seen.update(names)
        return _hooks.reshard(raw, NamedSharding(self._explicit, PartitionSpec(*spec)))

    def untyped(self, value: Any) -> Any:
        if type(value) is list:
            return [self.untyped(item) for item in value]
        if _mesh_of(value) != self._explicit:
            return value
        for given, taken in self._taken:
            if given is value:
                return taken
        self._taken.append((value, _hooks.reshard(value, NamedSharding(self._twin, PartitionSpec()))))
        return self._taken[-1][1]


def _opened(arguments: Sequence[Any]) -> ExplicitMesh | None:
    found = _explicit_mesh_of(arguments) or jax.sharding.get_abstract_mesh()
    if _EXPLICIT not in found.axis_types:
        return None
    mesh = ExplicitMesh(found)
    mesh.open()
    return mesh


def _explicit_mesh_of(arguments: Sequence[Any]) -> Any:
    for value in arguments:
        mesh = _explicit_mesh_of(value) if type(value) is list else _mesh_of(value)
        if mesh is not None and _EXPLICIT in mesh.axis_types:
            return mesh
    return None


def _on_the_twin(method: Callable[..., Any], opens: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        mesh: Any = meshes.thread.mesh
        if mesh is None and opens and verdicts.thread.deferred is not None:  # only a running call will close it
            mesh = _opened(arguments)
        return method(self, *(arguments if mesh is None else map(mesh.untyped, arguments)), **options)

    return call


def _unless_on_one_device(convert: Callable[..., Raw]) -> Callable[..., Raw]:
    """A call of the C kernels converts each array several times. Looking for a mesh would add a tenth to it."""

    @functools.wraps(convert)
    def call(self: Any, raw: Raw, like: Raw) -> Raw:
        if not isinstance(raw, Tracer) and type(getattr(raw, "sharding", None)) is SingleDeviceSharding:
            return raw
        return convert(self, raw, like)

    return call


def serve(backend: Any) -> None:
    """Have those methods of the backend that compute work on the twin."""
    for name in _FOLLOWING + _OPENING:
        setattr(backend, name, _on_the_twin(getattr(backend, name), name in _OPENING))
    backend.convert = _unless_on_one_device(backend.convert)
