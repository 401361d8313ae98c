"""What the moving ops share: several Tensors under one plan, and lengths that move with their sequences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._backends import Number, Raw, Size
from .._core.call import Call, call_at
from .._core.dim import Dim, sized_dim
from .._core.padding import masked
from .._core.site import site_of
from .._core.structure import depends_on, has_padding, without
from .._core.tensor import Tensor, check_tensor
from .._core.tensor_dict import TensorDict
from .._engines import adjoints
from .._engines.choose import choose
from .._engines.plans import Copy, Layout

Source = TypeVar("Source", Tensor, TensorDict, dict[str, Tensor])
Entries = dict[Any, Any]  # a source's Tensors by key. A lone Tensor has the key None.


def entries_of(source: Any) -> Entries:
    """They are not checked yet."""
    if type(source) is Tensor:
        return {None: source}
    if type(source) is dict:
        return source
    return dict(source) if isinstance(source, Mapping) else {None: source}


def check_entries(op: str, entries: Entries) -> None:
    site_of(op, [check_tensor(op, called(key), x) for key, x in entries.items()])


def called(key: Any) -> str:
    return "the source" if key is None else f"the entry {key!r}"


def same_kind(source: Any, results: list[Tensor], meta: Mapping[str, Any] | None = None) -> Any:
    """The results of a source's entries, as the source holds those: by default with its own ``meta``."""
    if isinstance(source, Tensor):
        return results[0]
    entries = dict(zip(source, results))
    if not isinstance(source, TensorDict):
        return entries
    return TensorDict(entries, meta=source.meta if meta is None else meta)


def carried_by(x: Tensor, handled: Sequence[Dim]) -> tuple[Dim, ...]:
    """For a recipe: the Dims that a move of ``handled`` only carries along, if one of them has padding."""
    carried = without(x._dims, handled)
    return carried if has_padding(carried) else ()


def feature_among(x: Tensor, dims: Sequence[Dim]) -> Dim | None:
    return x._feature if x._feature is not None and x._feature in dims else None


class Carrier:
    """Mends the Dims that a move has carried along: their padding, and their sizes if those depend on ``gone``.

    ``move`` moves such sizes as it moved the data, and passes this Carrier on. ``adopt`` may name another Dim to take
    the moved sizes of an old one.
    """

    def __init__(
        self,
        op: str,
        gone: Sequence[Dim],
        move: Callable[[Tensor, Carrier], Tensor],
        adopt: Callable[[Dim, Tensor], Dim | None] | None = None,
    ) -> None:
        self._op, self._gone, self._move, self._adopt = op, gone, move, adopt
        self._followed: list[tuple[Dim, Dim]] = []

    def mend(self, y: Tensor, carried: Sequence[Dim], fill: Number | None) -> Tensor:
        new = [self.follow(old) for old in carried]
        return masked(self._op, with_dims(self._op, y, carried, new), fill, new)

    def follow(self, old: Dim) -> Dim:
        if not depends_on(old, self._gone):
            return old
        for known, new in self._followed:
            if known is old:
                return new
        sizes = old.get_size_tensor()
        at = call_at(self._op, [sizes])
        sizes = self._move(at.tensor(at.index(sizes), sizes._dims), self)
        adopted = None if self._adopt is None else self._adopt(old, sizes)
        self._followed.append((old, adopted or sized_dim(self._op, sizes, old._name, old.capacity)))
        return self._followed[-1][1]


def with_dims(op: str, x: Tensor, old: Sequence[Dim], new: Sequence[Dim]) -> Tensor:
    """The Tensor with new Dims in place of old ones, each axis cut or filled with zeros to its new extent."""
    at = call_at(op, [x], new)
    raw, dims, feature = at.raw(x), list(x._dims), x._feature
    for before, after in zip(old, new):
        if after is not before and before in dims:
            raw = resize(at, raw, dims, dims.index(before), after._extent)
            dims[dims.index(before)] = after
            feature = after if feature is before else feature
    return at.moved(x, raw, tuple(dims), feature)


def resize(at: Call, raw: Raw, dims: Sequence[Dim], axis: int, extent: Size) -> Raw:
    """An array over ``dims``, with one axis cut or filled with zeros to a new extent."""
    backend, dim = at.backend, dims[axis]
    if backend.decide(extent == dim._extent):
        return raw
    if backend.decide(extent <= dim._extent):
        return backend.narrow(raw, axis, extent)
    engine = choose(backend, [raw])
    source, target = [engine.plan(Layout([size])) for size in (dim._extent, extent)]
    return adjoints.move(engine, "copy", Copy(source, target, between=axis), raw)
