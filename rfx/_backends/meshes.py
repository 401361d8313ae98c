"""Devices on which an array's type says how it is sharded, as on a mesh of JAX's with explicit axes.

Such types refuse most of what the portable engine does, since a flat index has no sharding that follows from its
operands'. So a backend that meets such an array during a call opens a ``Mesh``, and from then on computes on arrays
whose sharding is left to the compiler. When the call ends, ``rfx/_core/sharding.py`` gives each result a type again.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from .protocol import Raw

#: What one axis of an array is sharded over, in the framework's own terms; None if every device has all of it.
Shard = Hashable
used: list[bool] = []  # while it is empty, no call need ask whether a Mesh is open


class Mesh(ABC):
    """A mesh, as the running call uses it. It equals that of another call on the same mesh."""

    def open(self) -> None:
        used[:] = [True]
        thread.mesh = self

    def close(self) -> None:
        thread.mesh = None

    @abstractmethod
    def renewed(self) -> Mesh:
        """The same mesh for another call. It holds no array."""

    @abstractmethod
    def shards(self, raw: Raw) -> Sequence[Shard] | None:
        """One for each axis, if this is an array whose type has them."""

    @abstractmethod
    def count(self, shard: Shard) -> int:
        """Into how many parts this cuts an axis."""

    @abstractmethod
    def typed(self, raw: Raw, shards: Sequence[Shard]) -> Raw:
        """What was computed while this was open, as users are to get it. Any other value stays as it is."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mesh: Mesh | None = None


thread = _Thread()
