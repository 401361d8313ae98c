"""Seeing Keras's batch normalisation in a user's function. Keras runs on every backend, and has no hook for a call."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_reasons: dict[int, list[str]] = {}  # by thread, for those that refuse now


def _checked(call: Any) -> Any:
    @functools.wraps(call)
    def checked(layer: Any, inputs: Any, training: Any = None, *args: Any, **kwargs: Any) -> Any:
        reasons = _reasons.get(threading.get_ident())
        if reasons and training and layer.trainable:
            raise ValueError(f"apply: fn takes batch statistics in {type(layer).__name__}, {reasons[-1]}")
        return call(layer, inputs, training, *args, **kwargs)

    return checked


@contextlib.contextmanager
def statistics_refused(why: str) -> Iterator[None]:
    """The layer's class has a check before its ``call`` for as long as any thread is in here."""
    layers, thread = sys.modules.get("keras.layers"), threading.get_ident()
    if layers is None:
        yield
        return
    watched = layers.BatchNormalization
    with _lock:
        if not _reasons:
            watched.call = _checked(watched.call)
        _reasons.setdefault(thread, []).append(why)
    try:
        yield
    finally:
        with _lock:
            _reasons[thread].pop()
            if not _reasons[thread]:
                del _reasons[thread]
            if not _reasons:
                watched.call = watched.call.__wrapped__
