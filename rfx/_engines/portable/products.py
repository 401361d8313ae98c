"""Products of matrices of which only a corner counts, one run of sequences at a time, so that padding costs nothing.

``sizes`` is ``[runs, 3]``, on the host: how many rows, inner entries and columns count in each run of matrices.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..._backends import Array, Backend, Device, Raw

if TYPE_CHECKING:
    from .engine import Engine

# Each run takes a few calls of the framework. In that time one thread does about so many multiplications.
_WORTH_A_RUN = 2**21


def could_gain(runs: int, multiplications: float) -> bool:
    """Whether to leave out so many multiplications saves more time than the runs take.

    A checkpoint asks twice and must get one answer, so nothing counts here that may change, as the threads may.
    """
    return runs > 0 and multiplications >= _WORTH_A_RUN * runs


def matmul(engine: Engine, a: Raw, b: Raw, sizes: Array) -> Raw:
    """``Engine.matmul``."""
    backend = engine.backend
    plain = backend._multiplies_into(backend.dtype(a)) and not backend.tracing()
    if plain and all([backend.lend(raw) is not None and not backend.records_gradient(raw) for raw in (a, b)]):
        return by_runs(engine, a, b, sizes)
    return _by_masks(backend, engine.device, a, b, sizes)


def by_runs(engine: Engine, a: Raw, b: Raw, sizes: Array) -> Raw:
    backend = engine.backend
    (groups, rows, _), columns = backend.shape(a), backend.shape(b)[2]
    result, each = engine.zeros([groups, rows, columns], a), groups // len(sizes)
    for run, (m, k, n) in enumerate(sizes.tolist()):
        if m and k and n:
            own = slice(run * each, (run + 1) * each)
            backend._matmul_into(a[own, :m, :k], b[own, :k, :n], result[own, :m, :n])
    return result


def _by_masks(backend: Backend, device: Device, a: Raw, b: Raw, sizes: Array) -> Raw:
    sizes = sizes.repeat(backend.shape(a)[0] // len(sizes), 0)[:, :, None, None]

    def corner(raw: Raw, down: int, across: int) -> Raw:
        _, rows, columns = backend.shape(raw)
        inside = (np.arange(rows)[:, None] < sizes[:, down]) & (np.arange(columns) < sizes[:, across])
        return backend.where(backend.convert(inside, device), raw, None)

    return corner(backend.matmul(corner(a, 0, 1), corner(b, 1, 2)), 0, 2)
