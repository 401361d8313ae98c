"""Making plans in the framework's own ops."""

from __future__ import annotations

from collections.abc import Sequence

from ..._backends import NUMPY, Backend, Device, Raw, Size
from ..._backends.dtypes import check_positions, index_beside, index_number
from ..axes import Axes, arranged, both, product, take_vector
from ..plans import Layout, Lines, Refused, largest_of
from .indices import aligned, positions_along, within


def planned(backend: Backend, device: Device, layout: Layout) -> Lines:
    """``Engine.plan``. A length out of range is refused on NumPy, and clamped elsewhere."""
    if backend._narrows:
        check_positions(backend, product(layout.shape))
    frame = Lines(backend, device, layout)
    last, sizes, inside = len(frame.outer), None, None
    mask = None if layout.mask is None else aligned(frame, layout.mask, layout.mask_axes)
    for axis, raw, axes in layout.bounds:
        raw = index_beside(backend, raw, device)
        bound = aligned(frame, raw, axes)
        if axis == last:  # a compiler finds this very clamp in the Dim's check
            given, sizes = bound, aligned(frame, backend.clamp(raw, 0, frame.width), axes)
        elif frame.widthless or (axes is not None and axes[last] < 0):
            inside = both(backend, inside, backend.elementwise("lt", positions_along(frame, axis), bound))
        else:  # a time-major order
            mask = both(backend, mask, backend.elementwise("lt", positions_along(frame, axis), bound))
    if sizes is not None and backend is NUMPY and both(backend, inside, given != sizes).any():
        raise Refused
    lines = Lines(backend, device, layout, sizes=sizes, inside=inside)
    lines = lines if mask is None else chosen(lines, mask)
    if not layout.longest_first:
        return lines
    return Lines(backend, device, layout, sizes=sizes, inside=inside, mask=lines.mask, starts=_longest_first(lines))


def _layout(lines: Lines) -> Layout:
    return Layout(lines.shape, lines.group_axes, lines.widthless)


def chosen(lines: Lines, mask: Raw) -> Lines:
    """A plan without a mask, but only those of its positions count at which an aligned array is True."""
    backend, valid = lines.backend, within(lines)
    mask = backend.elementwise("or_", mask, False) if valid is None else both(backend, valid, mask)  # a copy either way
    result = Lines(backend, lines.device, _layout(lines), sizes=lines.sizes, inside=lines.inside, mask=mask)
    if lines.sizes is not None:
        result.once("within", lambda: valid)
    return result


def unmasked(lines: Lines) -> Lines:
    """The inverse of ``chosen``."""
    result = Lines(lines.backend, lines.device, _layout(lines), sizes=lines.sizes, inside=lines.inside)
    if lines.sizes is not None:
        result.once("within", lambda: within(lines))
    return result


def _longest_first(lines: Lines) -> Raw:
    """The start of each line in that order."""
    backend, (groups, count, width), counts = lines.backend, lines.flat_shape, lines.counts()
    keys = backend.reshape(backend.arange(groups, lines.device), [groups, 1]) * (width + 1) - counts
    order = backend.argsort(backend.reshape(keys, [groups * count]))
    counts = backend.reshape(take_vector(backend, backend.reshape(counts, [groups * count]), order), [groups, count])
    starts = backend.reshape(backend.cumsum(counts, 1) - counts, [groups * count, 1])
    return backend.reshape(backend.scatter_rows("sum", starts, order, groups * count, 0), [groups, count])


def beside(lines: Lines, backend: Backend, device: Device) -> Lines:
    """The plan, or if that is on NumPy, the same on another backend. Its order is not kept."""
    if lines.backend is backend:
        return lines
    sizes, inside, mask = [
        None if raw is None else backend.convert(raw, device) for raw in (lines.sizes, lines.inside, lines.mask)
    ]
    return Lines(backend, device, _layout(lines), sizes=sizes, inside=inside, mask=mask)


def with_lengths(lines: Lines, lengths: Raw, width: Size | None) -> Lines:
    """The same lines with other lengths, an array over ``outer`` that is 0 for a line that is padding."""
    backend, outer = lines.backend, lines.outer
    lengths = backend.broadcast_to(lengths, outer)
    width = largest_of(backend, backend.reshape(lengths, [product(outer)])) if width is None else width
    layout = Layout([*outer, width], lines.group_axes)
    return Lines(backend, lines.device, layout, sizes=backend.reshape(lengths, [*outer, 1]))


def cut(lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
    """``Engine.cut``, for bounds that the plan's backend can take."""
    backend, elementwise, lengths = lines.backend, lines.backend.elementwise, lines.lengths()

    def given(raw: Raw, own: Axes) -> Raw:
        if isinstance(raw, int):
            return index_number(backend, raw)
        return arranged(backend, index_beside(backend, raw, lines.device), own)

    def not_negative(raw: Raw) -> Raw:
        return max(raw, 0) if isinstance(raw, int) else elementwise("maximum", raw, 0)

    def position(raw: Raw) -> Raw:
        if isinstance(raw, int):
            return not_negative(lengths + raw) if raw < 0 else elementwise("minimum", lengths, raw)
        return backend.clamp(backend.where(raw < 0, elementwise("add", raw, lengths), raw), 0, lengths)

    start, stop, size = [None if raw is None else given(raw, own) for raw, own in zip(bounds, axes)]
    first = position(start)
    left = lengths - first if stop is None else not_negative(elementwise("sub", position(stop), first))
    left = left if size is None else elementwise("minimum", left, not_negative(size))
    return first, with_lengths(lines, left, width)
