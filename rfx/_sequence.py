"""Ops along a sequence. Each works out an index from the lengths, and gathers by it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._backend import Raw, Size
from ._dim import Dim, full_dim, sized_dim
from ._dims import check_closed, check_dims, check_has, describe, fresh_name, union, without
from ._elementwise import Operand, as_operand, joint_dtype, prepare, tensors_of, where
from ._gather import as_integers, integers, take_along
from ._place import Place, fill_value, nearest, place
from ._tensor import Tensor, check_tensor, make


def _places(op: str, x: Tensor, axis: Dim, others: Sequence[Tensor] = ()) -> tuple[Place, Place]:
    """Where the result belongs, and where to work out the index."""
    check_has(op, "x", check_tensor(op, "x", x)._dims, check_dims(op, [axis]))
    home = place(op, [x, *others])
    return home, nearest(home, [x, *others], union(x._dims, *[other._dims for other in others]))


def _take(op: str, home: Place, at: Place, x: Tensor, index: Raw, frame: Any, axis: Dim, default: Any = 0) -> Tensor:
    """Gather by an aligned index, with a number or a Tensor as ``default`` wherever it is outside its sequence."""
    inside = at.backend.elementwise("and_", index >= 0, at.backend.elementwise("lt", index, at.safe_sizes(axis, frame)))
    default = as_operand(op, default)
    fill = None if isinstance(default, Tensor) else fill_value(op, default, x._dtype)
    y = take_along(op, home, at, {None: x}, at.backend.where(inside, index, -1), frame, axis, fill)[None]
    if not isinstance(default, Tensor):
        return y
    check_has(op, "the result", y._dims, default._dims)
    return where(at.tensor(at.expand(inside, frame), frame, "bool"), y, default).copy_transpose(y._dims)


def _new_name(axis: Dim, dims: Sequence[Dim]) -> str | None:
    return None if axis._name is None else fresh_name(axis._name.rstrip("0123456789"), dims)


def reverse_sequence(x: Tensor, *, axis: Dim) -> Tensor:
    """Reverse each sequence within its own length. The padding stays at the end, and is zero.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> reverse_sequence(x, axis=x.dim("time")).to_list()
    [[3, 2, 1], [4]]
    """
    op = "reverse_sequence"
    home, at = _places(op, x, axis)
    frame = (*axis._deps, axis)
    index = at.backend.elementwise("sub", at.safe_sizes(axis, frame) - 1, at.positions(axis, frame))
    return _take(op, home, at, x, index, frame, axis)


def last(x: Tensor, *, axis: Dim, default: Operand = 0) -> Tensor:
    """The last valid entry of each sequence, or ``default`` for an empty one: ``[B, T, F] -> [B, F]``.

    >>> x = rfx.from_list([[1, 2, 3], [], [4]])
    >>> last(x, axis=x.dim("time"), default=-1).to_list()
    [3, -1, 4]
    """
    home, at = _places("last", x, axis)
    return _take("last", home, at, x, at.safe_sizes(axis, axis._deps) - 1, axis._deps, axis, default)


def _shift(op: str, x: Tensor, axis: Dim, pad_value: Operand, amount: Any, sign: int) -> Tensor:
    home, at = _places(op, x, axis)
    steps = as_integers(op, "amount", amount)
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"{op}: amount must be an int of 0 or more, got {amount!r}. Shift the other way, or gather.")
    frame = (*axis._deps, axis)
    return _take(op, home, at, x, at.positions(axis, frame) + sign * steps, frame, axis, pad_value)


def shift_right(x: Tensor, *, axis: Dim, pad_value: Operand, amount: int = 1) -> Tensor:
    """Delay each sequence: ``pad_value`` enters at the start, and its last entries drop out. The Dims stay.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> shift_right(x, axis=x.dim("time"), pad_value=9).to_list()
    [[9, 1, 2], [9]]
    """
    return _shift("shift_right", x, axis, pad_value, amount, -1)


def shift_left(x: Tensor, *, axis: Dim, pad_value: Operand, amount: int = 1) -> Tensor:
    """Advance each sequence: its first entries drop out, and ``pad_value`` enters at its own end. The Dims stay.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> shift_left(x, axis=x.dim("time"), pad_value=9).to_list()
    [[2, 3, 9], [9]]
    """
    return _shift("shift_left", x, axis, pad_value, amount, 1)


def slice(
    x: Tensor,
    *,
    axis: Dim,
    start: Tensor | int | None = None,
    end: Tensor | int | None = None,
    size: Tensor | int | None = None,
) -> tuple[Tensor, Dim]:
    """``sequence[start:end]`` of each sequence, or at most ``size`` entries from ``start``. Returns it and its Dim.

    Each bound is an int or a Tensor. As in Python, a negative ``start`` or ``end`` counts from the sequence's own
    end, and bounds beyond it are cut back.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> slice(x, axis=x.dim("time"), start=-2)[0].to_list()
    [[2, 3], [4]]
    """
    op = "slice"
    if end is not None and size is not None:
        raise ValueError(f"{op}: end and size both say where to stop. Pass only one of them.")
    named = {"start": 0 if start is None else start, "end": end, "size": size}
    first, stop, count = [None if value is None else as_integers(op, what, value) for what, value in named.items()]
    bounds = tensors_of([first, stop, count])
    home, at = _places(op, x, axis, bounds)
    outer = check_dims(op, union(axis._deps, *[bound._dims for bound in bounds]))
    if axis in outer:
        raise ValueError(f"{op}: a bound has the Dim {describe([axis])} that is sliced. Give one bound per sequence.")
    elementwise, sizes = at.backend.elementwise, at.safe_sizes(axis, outer)

    def position(bound: Any) -> Raw:
        raw = integers(at, bound, outer)
        raw = at.backend.where(raw < 0, elementwise("add", raw, sizes), raw)
        return elementwise("minimum", elementwise("maximum", raw, 0), sizes)

    begin = position(first)
    lengths = elementwise("maximum", elementwise("sub", sizes if stop is None else position(stop), begin), 0)
    if count is not None:
        wanted, problem = integers(at, count, outer), f"{op}: size is negative"
        at.require(wanted >= 0, outer, ValueError, problem, lambda position: f"{problem}{position}. Pass 0 or more.")
        lengths = elementwise("minimum", lengths, elementwise("maximum", wanted, 0))
    name = _new_name(axis, x._dims + outer)
    if axis._static and not bounds:
        kept = range(axis._extent)[first:stop][:count]  # type: ignore[index]
        dim = Dim(len(kept), name=name)
    else:
        capacity = axis._extent if axis._capped or axis._static else None
        if capacity is not None and isinstance(count, int):
            capacity = (count + capacity - abs(count - capacity)) // 2  # the smaller, also of symbols
        dim = _sized(op, home, at, lengths, outer, name, capacity)
    frame = (*outer, dim)
    index = elementwise("add", at.arrange(at.expand(begin, outer), outer, frame), at.positions(dim, frame))
    return _take(op, home, at, x, index, frame, axis), dim


def _sized(op: str, home: Place, at: Place, sizes: Raw, dims: tuple[Dim, ...], name: str | None, capacity: Size) -> Dim:
    return sized_dim(op, home.bring(at.tensor(at.expand(sizes, dims), dims, "int64")), name, capacity)


def concat(*sources: tuple[Operand, Dim | None]) -> tuple[Tensor, Dim]:
    """Join sequences with no padding in between: ``[B, T], [B, U] -> [B, T+U]``. Returns the Tensor and its new Dim.

    Each source is a Tensor and its Dim to join along. With None as the Dim, the Tensor or number is a single entry,
    such as a new token. One source must hold all the other Dims of the rest.

    >>> x = rfx.from_list([[1, 2], [3]])
    >>> concat((x, x.dim("time")), (9, None))[0].to_list()
    [[1, 2, 9], [3, 9]]
    """
    op = "concat"
    if not sources or not all(isinstance(source, (tuple, list)) and len(source) == 2 for source in sources):
        raise TypeError(f"{op}: expected pairs of a Tensor and its Dim, as in concat((a, a_time), (b, b_time)).")
    parts = [as_operand(op, part) for part, _ in sources]
    axes = [Dim(1) if axis is None else axis for _, axis in sources]
    others = []
    for part, (_, axis) in zip(parts, sources):
        have, joined = part._dims if isinstance(part, Tensor) else (), check_dims(op, [] if axis is None else [axis])
        check_has(op, "a source", have, joined)
        others.append(without(have, joined))
    rest, tensors = check_dims(op, union(*others)), tensors_of(parts)
    if not any(len(dims) == len(rest) for dims in others) or without(rest, axes) != rest:
        raise ValueError(
            f"{op}: no source holds all the other Dims of the rest: {', '.join(map(describe, others))}. "
            "Sources may differ only in the Dim that they are joined along."
        )
    check_closed(op, rest)
    home, dtype = place(op, tensors), joint_dtype(op, parts)
    at = nearest(home, tensors, union(*[x._dims for x in tensors]))
    raws = []
    for part, axis in zip(parts, axes):
        raw, dims = prepare(op, home, part, (axis, *rest), dtype), (axis, *rest)
        raws.append(home.expand(raw, dims) if isinstance(part, Tensor) else home.full(dims, raw, dtype))
    wide = full_dim(None, sum([axis._extent for axis in axes]), home.backend)
    outer, name = (
        union(*[axis._deps for axis in axes]),
        _new_name(next((axis for axis in axes if axis._name), axes[0]), (*rest, *axes)),
    )
    sizes = [at.safe_sizes(axis, outer) for axis in axes]
    ends = sizes[:1]
    for size in sizes[1:]:
        ends.append(at.backend.elementwise("add", ends[-1], size))
    if all(axis._static for axis in axes):
        dim = Dim(wide._extent, name=name)
    else:
        fixed = all(axis._capped or axis._static for axis in axes)
        dim = _sized(op, home, at, ends[-1], outer, name, wide._extent if fixed else None)
    frame = (*outer, dim)
    index = positions = at.positions(dim, frame)
    for axis, size, end in zip(axes[:-1], sizes, ends):  # past the end of a part, skip its padding
        end, skip = [at.arrange(at.expand(raw, outer), outer, frame) for raw in (end, axis._extent - size)]
        index = at.backend.elementwise(
            "add", index, at.backend.where(at.backend.elementwise("ge", positions, end), skip, 0)
        )
    model = next((x for x in tensors if len(x._dims) > len(rest)), None)
    sparse = union([x._sparse for x in tensors if x._sparse is not None])
    joint = make(
        home.backend.concat(raws), (wide, *rest), home.backend, dtype, None, sparse[0] if len(sparse) == 1 else None
    )
    y = _take(op, home, at, joint, index, frame, wide)
    if model is None:
        return y.copy_transpose((*rest, dim)), dim
    y._feature = model._feature and (model._feature if model._feature in rest else dim)
    return y.copy_transpose([other if other in rest else dim for other in model._dims]), dim
