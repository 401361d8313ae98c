"""What the five moving ops share: several Tensors under one plan, and lengths that move with their sequences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ._backend import Number
from ._dim import Dim, sized_dim
from ._dims import depends_on, has_padding, without
from ._place import place
from ._rows import resize
from ._tensor import Tensor, check_tensor, make
from ._tensor_dict import TensorDict

Source = TypeVar("Source", Tensor, TensorDict, dict[str, Tensor])


def entries_of(op: str, source: Any) -> dict[Any, Tensor]:
    """The Tensors of a source by key. A lone Tensor has the key None."""
    if not isinstance(source, Mapping):
        return {None: check_tensor(op, "the source", source)}
    entries = {key: check_tensor(op, f"the entry {key!r}", x) for key, x in source.items()}
    place(op, list(entries.values()))
    return entries


def called(key: Any) -> str:
    return "the source" if key is None else f"the entry {key!r}"


def same_kind(source: Any, entries: dict[Any, Tensor]) -> Any:
    if isinstance(source, TensorDict):
        return TensorDict(entries, meta=source.meta)
    return entries if isinstance(source, Mapping) else entries[None]


class Mover:
    """Applies ``move`` to Tensors, and to the sizes of their other Dims that depend on the Dims ``gone``.

    ``move`` deals with the Dims ``handled`` and their padding, and carries all others along. ``adopt`` may name an
    existing Dim to take the moved sizes of an old one.
    """

    def __init__(
        self,
        op: str,
        move: Callable[[Tensor, Number | None], Tensor],
        gone: Sequence[Dim],
        handled: Sequence[Dim],
        adopt: Callable[[Dim, Tensor], Dim | None] | None = None,
    ) -> None:
        self._op, self._move, self._gone, self._handled, self._adopt = op, move, gone, handled, adopt
        self._followed: list[tuple[Dim, Dim]] = []

    def __call__(self, x: Tensor, fill: Number | None = None) -> Tensor:
        y = self._move(x, fill)
        carried = without(x._dims, self._handled)
        if has_padding(carried):
            y = self._mend(y, carried, x._feature, fill)
        y._zeroed = fill is None
        return y

    def _mend(self, y: Tensor, carried: Sequence[Dim], feature: Dim | None, fill: Number | None) -> Tensor:
        """Give the carried Dims their new sizes, and overwrite the padding that came along with them."""
        new = [self._follow(old) if depends_on(old, self._gone) else old for old in carried]
        at = place(self._op, [y], new)
        raw, dims = at.raw(y), list(y._dims)
        for old, dim in zip(carried, new):
            if dim is not old:
                raw = resize(at, raw, dims, dims.index(old), dim._extent)
                dims[dims.index(old)] = dim
                feature = dim if feature is old else feature
        raw = at.masked(raw, dims, fill, new)
        return make(raw, tuple(dims), at.backend, y._dtype, y._name, y._sparse, feature if feature in dims else None)

    def _follow(self, old: Dim) -> Dim:
        for known, new in self._followed:
            if known is old:
                return new
        sizes = old.get_size_tensor()
        at = place(self._op, [sizes])
        sizes = self(at.tensor(at.int64(sizes), sizes._dims, "int64"))
        adopted = None if self._adopt is None else self._adopt(old, sizes)
        self._followed.append((old, adopted or sized_dim(self._op, sizes, old._name, old.capacity)))
        return self._followed[-1][1]
