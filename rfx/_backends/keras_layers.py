"""Seeing Keras's batch normalisation in a user's function. Keras runs on every backend, and has no hook for a call."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_reasons: dict[int, list[str | None]] = {}  # by thread, for those that watch now. None skips in place of refusing.


def _checked(call: Any) -> Any:
    @functools.wraps(call)
    def checked(layer: Any, inputs: Any, training: Any = None, *args: Any, **kwargs: Any) -> Any:
        reasons = _reasons.get(threading.get_ident())
        if reasons and training and layer.trainable:
            if reasons[-1] is not None:
                raise ValueError(f"apply: fn takes batch statistics in {type(layer).__name__}, {reasons[-1]}")
            training = layer.synchronized or 0 not in tuple(inputs.shape)
        return call(layer, inputs, training, *args, **kwargs)

    return checked


def statistics_skipped() -> contextlib.AbstractContextManager[None]:
    """The mean of no rows is NaN, which the layer would keep in its moving mean for good."""
    return statistics_refused(None)


@contextlib.contextmanager
def statistics_refused(why: str | None) -> Iterator[None]:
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
