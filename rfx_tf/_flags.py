"""XLA drops asserts, so ``rfx_tf.function`` returns a flag for each check beside its results, and raises outside."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from rfx._frameworks import Raw

Flags = list[tuple[str, Raw]]  # the message of each check, and whether it has failed


class FailedCheck(tf.errors.InvalidArgumentError, ValueError):
    """It is caught as the failure of an assert is, and as that of an eager check."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.graph: Any = None
        self.flags: Flags = []


_thread = _Thread()


@contextlib.contextmanager
def collecting() -> Iterator[Flags]:
    outer = _thread.graph, _thread.flags
    _thread.graph, _thread.flags = tf.compat.v1.get_default_graph(), []
    try:
        yield _thread.flags
    finally:
        _thread.graph, _thread.flags = outer


def collect(failed: Raw, message: str) -> None:
    if failed.graph is _thread.graph:  # no flag can leave the body of a loop or a branch
        _thread.flags.append((message, failed))
