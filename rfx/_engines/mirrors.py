"""Lengths in both places: the host knows extents without waiting, and a device plans without an upload.

A Mirror is made with its Dim and never changes. It is only ever a short cut, so where it is out of reach it is passed
over, and the Dim's own sizes are planned as if it were not there. That is so while tracing, and in a CUDA graph, whose
replays get new lengths. On another stream than its own, only its part on the host counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import NUMPY, Array, Backend, Raw, Size, under_dynamo
from .choice import choose
from .interface import Engine
from .lines import Axes, Bound, Lines


class Mirror:
    """The sizes of a Dim that is for the device of ``engine``.

    ``host`` has them on the host, if they were ever there. ``near`` has them on the device: as an array, or as the
    ready plan of one line for each size.
    """

    __slots__ = ("backend", "like", "host", "_near", "_maker", "_queue")

    def __init__(self, engine: Engine, queue: Any, host: Array | None, near: Raw | Lines) -> None:
        self.backend, self.host, self._near, self._maker, self._queue = engine.backend, host, near, engine.name, queue
        self.like = near.like if isinstance(near, Lines) else near

    def on_host(self) -> Array | None:
        """The sizes, if they can be read now without waiting."""
        if under_dynamo() or self.host is None or self.backend._queue(self.like) is None:
            return None
        return self.host

    def beside(self, backend: Backend, like: Raw) -> Raw | None:
        """The sizes on the device of ``like``, or on the host, if they are at hand there. They must not be changed."""
        if like is None:
            host = self.on_host()
            return None if host is None else backend.convert(host, None)
        queue = backend._queue(like)
        return self._sizes() if queue is not None and queue == self._queue else None

    def _sizes(self) -> Raw:
        return self._near.lengths() if isinstance(self._near, Lines) else self._near


def from_host(backend: Backend, like: Raw, near: Raw | None, host: Array, width: Size | None) -> Mirror | None:
    """For sizes that the host can read: one upload, unless they are ``near`` too and no plan is wanted.

    With a ``width``, all count, and their plan is made ready.
    """
    queue = backend._queue(like)
    if queue is None:
        return None
    engine = choose(backend, [like])
    if width is None:
        return Mirror(engine, queue, host, engine.bring(host) if near is None else near)
    bound = host.ndim, host, (*range(host.ndim), -1)
    lines = choose(NUMPY, [host]).plan([*host.shape, width], 0, False, (bound,))
    return Mirror(engine, queue, host, engine.own(lines).ready())


def from_device(backend: Backend, sizes: Raw, width: Size, problem: str) -> tuple[Raw, Mirror | None]:
    """Assert that sizes on a device are from 0 to ``width``. That yields a copy of them, and their plan."""
    engine = choose(backend, [sizes])
    return of_lengths(engine, engine.admit(sizes, width, problem))


def of_lengths(engine: Engine, lines: Lines) -> tuple[Raw, Mirror | None]:
    """The lengths of a new plan as an array of the engine's, and their Mirror."""
    queue = None if engine.like is None else engine.backend._queue(engine.like)
    if queue is None:
        return engine.bring(lines.lengths()), None
    host, ready = lines.on_host(), (engine.own(lines) if lines.backend is NUMPY else lines).ready()
    sizes = ready.lengths()
    return sizes, Mirror(engine, queue, None if host is None else host.lengths(), ready)


def of_totals(engine: Engine, lines: Lines) -> tuple[Raw, Mirror | None]:
    """The same for the totals of a plan, which is the engine's own."""
    totals, twin = engine.bring(lines.totals()), lines.twin
    if twin is None:
        return totals, None
    if lines.backend is not NUMPY:
        return totals, Mirror(engine, engine.backend._queue(totals), twin.host().totals(), totals)
    host, device = engine.backend.view(totals), twin.device()
    near = twin.near(device)
    if host is None or near is None:
        return totals, None
    return totals, Mirror(device, device.backend._queue(device.like), host, near.totals())


class Twin:
    """The way from a plan on the host to the same one on a device, or back, by the Mirrors of its bounds."""

    __slots__ = ("_layout", "_bounds", "_mirrors", "_host", "_near")

    def __init__(self, layout: Any, bounds: Sequence[Bound], mirrors: Sequence[Any], host: Lines | None = None) -> None:
        self._layout, self._bounds, self._mirrors, self._host = layout, bounds, mirrors, host
        self._near: Lines | None = None

    def host(self) -> Lines:
        if self._host is None:
            bounds = [(axis, mirror.host, axes) for (axis, _, axes), mirror in zip(self._bounds, self._mirrors)]
            shape, kept, unit = self._layout
            self._host = choose(NUMPY, ()).plan(shape, kept, unit, tuple(bounds))
        return self._host

    def device(self) -> Engine:
        return choose(self._mirrors[0].backend, [self._mirrors[0].like])

    def near(self, engine: Engine) -> Lines | None:
        """The plan on the engine's device, unless that or its stream is another than the Mirrors'."""
        queue = engine.backend._queue(engine.like)
        for mirror in self._mirrors:
            if queue is None or queue != mirror._queue:
                return None
        if self._near is None:
            shape, kept, unit = self._layout
            self._near = _planned(engine, self._mirrors, shape, kept, unit, self._bounds, None, None, False)
            self._near.like = self._mirrors[0].like  # the engine's may be the data, which a Packing must not hold
        return self._near

    def has_totals(self, total: int) -> bool:
        lines = self.host()
        if lines.handle is None:
            return bool((lines.totals() == total).all())
        return _engine_of(lines).has_totals(lines, total, None)

    def cut(self, backend: Backend, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> Twin | None:
        """That of ``Engine.cut``, if the host can read the bounds."""
        views = [backend.view(raw) if backend.owns(raw) else raw for raw in bounds]
        if any([view is None and raw is not None for view, raw in zip(views, bounds)]):
            return None
        return Twin(None, (), (), _engine_of(self.host()).cut(self.host(), views, axes, width)[1])

    @staticmethod
    def chain(parts: Sequence[Lines], width: Size | None) -> Twin | None:
        """That of ``Engine.chain``, if the host knows all the parts."""
        hosts: list[Any] = [lines.on_host() for lines in parts]
        for number, lines in enumerate(parts):
            if hosts[number] is None:
                if not lines.whole:
                    return None
                hosts[number] = choose(NUMPY, ()).plan(lines.shape, lines.kept, lines.unit, ())
        return Twin(None, (), (), _engine_of(*hosts).chain(hosts, width))


def _engine_of(*plans: Lines) -> Engine:
    return choose(NUMPY, ()) if all([lines.handle is not None for lines in plans]) else Engine(NUMPY, None)


def plan(
    engine: Engine,
    mirrors: Sequence[Mirror | None],
    shape: list[Size],
    kept: int,
    unit: bool,
    bounds: Sequence[Bound],
    mask: Raw,
    mask_axes: Axes,
    longest_first: bool,
) -> Lines:
    """``Engine.plan``, where each bound has a Mirror or None."""
    queue = None if engine.like is None else engine.backend._queue(engine.like)
    if queue is None:
        lines = engine.plan(shape, kept, unit, bounds, mask, mask_axes, longest_first)
        # A mask on the host has to be uploaded anyway, and an order is sooner uploaded than sorted on the device.
        if engine.like is None and lines.backend is NUMPY and mask is None and not longest_first:
            if all([mirror is not None for mirror in mirrors]):
                lines.pair(Twin((shape, kept, unit), bounds, mirrors))
        return lines
    near, known = [], mask is None
    for mirror in mirrors:
        near.append(mirror if mirror is not None and mirror._queue == queue else None)
        known = known and mirror is not None and mirror.host is not None
    if not known and any([mirror is None and _on_host(engine, raw) for mirror, (_, raw, _) in zip(near, bounds)]):
        return engine.plan(shape, kept, unit, bounds, mask, mask_axes, longest_first)  # perhaps all on the host
    lines = _planned(engine, near, shape, kept, unit, bounds, mask, mask_axes, longest_first)
    if known and lines.backend is not NUMPY:
        lines.pair(Twin((shape, kept, unit), bounds, mirrors))
    return lines


def _on_host(engine: Engine, raw: Raw) -> bool:
    return type(raw) is np.ndarray or not engine.backend.on_device(raw)


def _planned(
    engine: Engine,
    mirrors: Sequence[Mirror | None],
    shape: list[Size],
    kept: int,
    unit: bool,
    bounds: Sequence[Bound],
    mask: Raw,
    mask_axes: Axes,
    longest_first: bool,
) -> Lines:
    """On the device, from the Mirrors that are given."""
    first = mirrors[0]
    if first is not None and len(bounds) == 1 and first._maker == engine.name and isinstance(first._near, Lines):
        # The kernels measure lengths and a mask in one launch.
        fits = not (unit or longest_first) and (mask is None or engine.name == Engine.name)
        if fits and bounds[0][2] == (*range(len(shape) - 1), -1):
            lines = first._near.regrouped(kept)
            if mask is not None:
                lines.choose(lines.aligned(mask, mask_axes))
            return lines
    bounds = [(axis, raw if m is None else m._sizes(), axes) for (axis, raw, axes), m in zip(bounds, mirrors)]
    return engine.plan(shape, kept, unit, tuple(bounds), mask, mask_axes, longest_first)
