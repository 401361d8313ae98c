"""Lengths in both places: the host knows extents without waiting, and a device plans without an upload.

A Dim for a device gets a Mirror when it is made, and a plan from such Dims gets a twin on the other side. Both are only
short cuts, so where they are out of reach, the Dim's own sizes are planned as if they were not there. That is so while
tracing, and in a CUDA graph. On another queue than its own, only the part on the host counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends import NUMPY, Array, Backend, Device, Raw, Size, under_dynamo
from .axes import Axes
from .choose import choose, engine_of
from .plans import Layout, Lines
from .portable import Engine
from .portable.indices import aligned
from .portable.planning import chosen


class Mirror(NamedTuple):
    """The sizes of a Dim that is for a device."""

    backend: Backend
    device: Device
    queue: Any  # that has put them there
    host: Array | None  # if they were ever on the host
    near: Raw | Lines  # on the device: an array, or if all of them count, the plan of a line for each

    def on_host(self) -> Array | None:
        """The sizes, if they can be read now without waiting."""
        return None if under_dynamo() or self.backend._queue(self.device) is None else self.host

    def beside(self, backend: Backend, device: Device) -> Raw | None:
        """The sizes on that device, or on the host, if they are at hand there. They must not be changed."""
        if device is None:
            host = self.on_host()
            return None if host is None else backend.convert(host, None)
        return self.sizes() if backend._queue(device) == self.queue else None

    def sizes(self) -> Raw:
        return self.near.lengths() if isinstance(self.near, Lines) else self.near


def _mirror(backend: Backend, host: Array | None, near: Raw | Lines) -> Mirror | None:
    device = near.device if isinstance(near, Lines) else near
    queue = backend._queue(device)
    return None if queue is None else Mirror(backend, device, queue, host, near)


def from_host(backend: Backend, device: Device, near: Raw | None, host: Array, width: Size | None) -> Mirror | None:
    """For sizes that the host can read: one upload, unless they are ``near`` too and no plan is wanted.

    With a ``width``, all count, and their plan is made ready.
    """
    if backend._queue(device) is None:
        return None
    engine = choose(backend, [device])
    if width is None:
        return _mirror(backend, host, engine.bring(host) if near is None else near)
    bound = host.ndim, host, (*range(host.ndim), -1)
    lines = choose(NUMPY, [host]).plan(Layout([*host.shape, width], bounds=(bound,)))
    return _mirror(backend, host, engine.upload(lines).regrouped(0))


def of_lengths(engine: Engine, lines: Lines) -> tuple[Raw, Mirror | None]:
    """The lengths of a new plan as an array of the engine's, and their Mirror."""
    if engine.device is None or engine.backend._queue(engine.device) is None:
        return engine.bring(lines.lengths()), None
    host, near = lines.on_host(), (engine.upload(lines) if lines.backend is NUMPY else lines).regrouped(0)
    return near.lengths(), _mirror(engine.backend, None if host is None else host.lengths(), near)


def of_totals(engine: Engine, lines: Lines) -> tuple[Raw, Mirror | None]:
    """The same for the totals of a plan, which is the engine's own."""
    totals = engine.bring(lines.totals())
    if lines.host is not None:
        return totals, _mirror(engine.backend, lines.host.totals(), totals)
    if lines.near is None:
        return totals, None
    (near, queue), host = lines.near, engine.backend.view(totals)
    if host is None or near.backend._queue(near.device) != queue:
        return totals, None
    return totals, _mirror(near.backend, host, near.totals())


def plan(engine: Engine, layout: Layout, mirrors: Sequence[Any]) -> Lines:
    """``Engine.plan``, where each bound has a Mirror or None."""
    queue = None if engine.device is None else engine.backend._queue(engine.device)
    everywhere = layout.mask is None and all([mirror is not None for mirror in mirrors])
    if queue is None:
        lines = engine.plan(layout)
        # A mask on the host has to be uploaded anyway, and an order is sooner uploaded than sorted on the device.
        if everywhere and engine.device is None and lines.backend is NUMPY and lines.in_order:
            lines.near = _near(layout, mirrors)
        return lines
    usable = [mirror if mirror is not None and mirror.queue == queue else None for mirror in mirrors]
    known = everywhere and all([mirror.host is not None for mirror in mirrors])
    if not known and any([m is None and _on_host(engine, raw) for m, (_, raw, _) in zip(usable, layout.bounds)]):
        return engine.plan(layout)  # perhaps all on the host
    lines = _regrouped(layout, usable) or engine.plan(_with_sizes(layout, [m and m.sizes() for m in usable]))
    if known and lines.backend is not NUMPY:
        lines.host = choose(NUMPY, ()).plan(_with_sizes(Layout(*layout[:4]), [mirror.host for mirror in mirrors]))
    return lines


def _near(layout: Layout, mirrors: Sequence[Mirror]) -> tuple[Lines, Any] | None:
    """The plan on the Mirrors' device and its queue, if that is the one of them all."""
    backend, device, queue = mirrors[0][:3]
    lines = _regrouped(layout, mirrors)
    if lines is None and all([mirror.queue == backend._queue(device) for mirror in mirrors]):
        lines = choose(backend, [device]).plan(_with_sizes(layout, [mirror.sizes() for mirror in mirrors]))
    return None if lines is None else (lines, queue)


def _on_host(engine: Engine, raw: Raw) -> bool:
    return type(raw) is np.ndarray or not engine.backend.on_device(raw)


def _with_sizes(layout: Layout, sizes: Sequence[Raw | None]) -> Layout:
    bounds = [(axis, raw if own is None else own, axes) for (axis, raw, axes), own in zip(layout.bounds, sizes)]
    return layout._replace(bounds=tuple(bounds))


def _regrouped(layout: Layout, mirrors: Sequence[Mirror | None]) -> Lines | None:
    """The plan that a Mirror holds ready, if it is the one of this layout."""
    ready = None if mirrors[0] is None or len(mirrors) > 1 else mirrors[0].near
    if not isinstance(ready, Lines) or layout.widthless or layout.longest_first:
        return None
    if layout.bounds[0][2] != (*range(len(layout.shape) - 1), -1):
        return None
    if layout.mask is None:
        return ready.regrouped(layout.group_axes)
    if type(ready) is not Lines:  # kernels measure the lengths and a mask in one launch
        return None
    lines = ready.regrouped(layout.group_axes)
    return chosen(lines, aligned(lines, layout.mask, layout.mask_axes))


def cut(
    engine: Engine, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None
) -> tuple[Raw, Lines]:
    """``Engine.cut``. If the host has the plan and can read the bounds, it cuts too, and so knows the width."""
    views = None if lines.host is None else Engine(engine.backend, None).on_host(bounds)
    if lines.host is None or views is None:
        return engine.cut(lines, bounds, axes, width)
    host = engine_of(lines.host).cut(lines.host, views, axes, width)[1]
    first, result = engine.cut(lines, bounds, axes, host.width)
    result.host = host
    return first, result


def chain(engine: Engine, parts: Sequence[Lines], width: Size | None) -> Lines:
    """``Engine.chain``, in the same way."""
    if not any([lines.host for lines in parts]) or not all([lines.on_host() or lines.whole for lines in parts]):
        return engine.chain(parts, width)
    planner = choose(NUMPY, ())
    hosts = [lines.on_host() or planner.plan(Layout(lines.shape, lines.group_axes, lines.widthless)) for lines in parts]
    host = planner.chain(hosts, width)
    result = engine.chain(parts, host.width)
    result.host = host
    return result
