"""The arithmetic by which an op's new lengths follow from old ones."""

from __future__ import annotations

from typing import NamedTuple

from .._backends import Backend, Raw
from .._backends.dtypes import index_number


class Rule(NamedTuple):
    """``(n * times + plus) // step``, but at least 0 and at most ``most``. With ``spares_empty``, 0 stays 0."""

    times: int = 1
    plus: int = 0
    step: int = 1
    most: int | None = None
    spares_empty: bool = False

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
