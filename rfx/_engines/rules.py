"""The arithmetic by which an op's new lengths follow from old ones."""

from __future__ import annotations

from typing import NamedTuple

from .._backends import Backend, Raw, Size
from .._backends.dtypes import index_number


class Rule(NamedTuple):
    """``(n * times + plus) // step``, but at least 0 and at most ``most``. With ``spares_empty``, 0 stays 0."""

    times: int = 1
    plus: int = 0
    step: int = 1
    most: int | None = None
    spares_empty: bool = False

    def extent(self, old: Size) -> Size:
        """The same arithmetic on an extent, which may be a symbol."""
        times, plus, step, most, spares_empty = self
        new = old if times == 1 else old * times
        new = new + plus if plus else new
        new = new if step == 1 else new // step
        new = new if most is None else smaller(new, most)
        if spares_empty and plus >= step:
            return new * smaller(old, 1)
        return larger(new, 0) if plus < 0 else new

    def __call__(self, backend: Backend, lengths: Raw) -> Raw:
        """A new array, from lengths in the backend's dtype for indices. It takes only the steps that matter."""
        times, plus, step, most, spares_empty = self
        sizes = lengths if times == 1 else lengths * times
        sizes = sizes + plus if plus or (times == step == 1 and most is None) else sizes
        sizes = sizes if step == 1 else backend.elementwise("floordiv", sizes, step)
        sizes = sizes if most is None else backend.elementwise("minimum", sizes, index_number(backend, most))
        if spares_empty and plus >= step:
            return backend.where(lengths >= 1, sizes, 0)
        return backend.elementwise("maximum", sizes, 0) if plus < 0 else sizes


def smaller(a: Size, b: Size) -> Size:
    """``min``, which for symbols takes no guard and no branch."""
    return (a + b - abs(a - b)) // 2


def larger(a: Size, b: Size) -> Size:
    return (a + b + abs(a - b)) // 2
