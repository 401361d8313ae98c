"""Checks of values that cannot raise on the spot, as under XLA, in JAX's traces and in an export.

There ``Backend.check`` hands its outcome to ``defer``, and the op goes on within bounds. The outcome is a Verdict: one
traced bool. ``rfx/_core/checked.py`` passes it from each call's arguments to its results. It takes effect only where an
array leaves rfx, so that a chain of ops pays for it once.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Iterable
from typing import Any

from .dtypes import INT_RANGE, KINDS, PLAIN_FLOATS
from .protocol import Backend, Raw

enabled = os.environ.get("RFX_CHECKS") != "0"
FRAMEWORKS = frozenset(["jax", "tensorflow"])  # these may defer a check at any time, and torch only while it exports
alive: set[int] = set()  # while there is no Verdict, no call need look for one among its arguments
_serials = itertools.count()


class Verdict:
    """Whether any of some checks has failed."""

    __slots__ = ("backend", "failed", "checks")

    def __init__(self, backend: Backend, failed: Raw, checks: frozenset[int]) -> None:
        self.backend, self.failed, self.checks = backend, failed, checks
        alive.add(id(self))

    def __del__(self, forget: Any = alive.discard) -> None:  # bound now, since a module's names go first at exit
        forget(id(self))

    def applied(self, raw: Raw) -> Raw:
        """The array; or after a failure, NaN with a gradient of NaN, the largest integer of its dtype, or False."""
        backend = self.backend
        raw = backend.convert(raw, None)
        dtype = backend.dtype(raw)
        if dtype in (*PLAIN_FLOATS, "complex64", "complex128"):
            # Choosing NaN would give a gradient of zero, and multiplying alone would change the bits of some values.
            factor = backend.where(self.failed, math.nan, backend.full((), 1, dtype, None))
            return backend.where(self.failed, backend.elementwise("mul", raw, factor), raw)
        if dtype in INT_RANGE:
            return backend.where(self.failed, INT_RANGE[dtype][1], raw)
        return backend.where(self.failed, math.nan if dtype in KINDS and dtype != "bool" else None, raw)


def joined(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    result = None
    for verdict in verdicts:
        if verdict is None or (result is not None and verdict.checks <= result.checks):
            continue
        if result is None or result.checks <= verdict.checks:
            result = verdict
        else:
            failed = result.backend.elementwise("or_", result.failed, verdict.failed)
            result = Verdict(result.backend, failed, result.checks | verdict.checks)
    return result


class _Thread(threading.local):
    def __init__(self) -> None:
        self.deferred: list[Verdict] | None = None  # by the call that is running


thread = _Thread()


def defer(backend: Backend, failed: Raw) -> None:
    """Take the outcome of a check, a bool scalar, for the results of the call that is running."""
    if thread.deferred is not None:
        thread.deferred.append(Verdict(backend, failed, frozenset([next(_serials)])))
