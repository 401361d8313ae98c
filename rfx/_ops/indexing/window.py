"""window, and its inverse overlap_add."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ..._backends import NUMPY, under_dynamo
from ..._core.call import Call, call_nearest
from ..._core.dim import Dim, static_dim
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import check_dims, check_has, describe, fresh_name, union, without
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines.plans import SKIP
from ..._engines.rules import Rule
from ..math.operands import Operand
from ..sequence.copies import as_default
from ..sequence.derive import Padding, as_count, as_padding, chosen_name, derived, new_name, over_out_dim, window_rule
from ..sequence.pad import extended
from .gather import Index, taken
from .scatter import sent


def window(
    x: Tensor,
    *,
    axis: Dim,
    size: int | Dim,
    step: int = 1,
    padding: Padding = 0,
    ceil_mode: bool = False,
    pad_value: Operand = 0,
    name: str | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim, Dim]:
    """Cut each sequence into sliding windows: `[B, T, F] -> [B, W, size, F]`.

    Returns the Tensor, the Dim W that counts the windows, and the Dim along one window. Each sequence has as many
    windows as `conv_dim` says for these arguments. Positions outside the sequence contain `pad_value`. `size` is an
    int, or a static Dim to use along a window. `name` and `out_dim` are for W.

    >>> x = rfx.from_list([[1, 2, 3, 4, 5], [6, 7]])
    >>> rfx.window(x, axis=x.dim("time"), size=2, step=2, ceil_mode=True)[0].to_list()
    [[[1, 2], [3, 4], [5, 0]], [[6, 7]]]
    """
    op = "window"
    site, others, default, frame_name = _window_recipe(x, axis)
    frame = size if isinstance(size, Dim) else static_dim(frame_name, as_count(op, "size", size, 1))
    if not frame._static:
        raise ValueError(f"{op}: all frames have one size, but {describe([frame])} is dynamic. Pass an int.")
    (left, right), step = as_padding(op, padding), as_count(op, "step", step, 1)
    rule = window_rule(as_count(op, "size", frame._extent, 1), step, (left, right), bool(ceil_mode))
    windows = derived(op, axis, chosen_name(op, name, out_dim, default, (*others, frame)), rule)
    call = Call(op, site, (*others, windows, frame), x._dtype)
    if as_default(op, pad_value, x) is not None:  # a position outside its sequence is taken as zero
        if ceil_mode and not _is_empty(windows):
            right = max(right, frame._extent)
        (x, axis), left = extended(op, x, axis, (left, right), value=pad_value, name=None), 0
    positions = _positions(call, windows, frame, step, left)
    y = taken(op, x, positions, axis, SKIP, overlap=frame._extent // step + 1)
    return *over_out_dim(op, y, windows, out_dim), frame


@recipe
def _window_recipe(x: Tensor, axis: Dim) -> tuple[Site, tuple[Dim, ...], str | None, str]:
    check_has("window", "x", check_tensor("window", "x", x)._dims, check_dims("window", [axis]))
    return site_of("window", [x]), without(x._dims, [axis]), new_name(axis, x._dims), fresh_name("frame", x._dims)


def _is_empty(windows: Dim) -> bool:
    """Then nothing may be made that is as long as a frame, since the result sets that no limit."""
    return type(windows._extent) is int and not under_dynamo() and windows._extent == 0


def _positions(call: Call, windows: Dim, frame: Dim, step: int, left: int) -> Tensor:
    """Where each entry of each window lies in its sequence. That is the same for all sequences."""
    if _is_empty(windows):
        return make(NUMPY.full([0, frame._extent], 0, "int64", None), (windows, frame), NUMPY, "int64")
    at = call.for_indices()
    call.check_size((windows, frame), at.backend._index)
    starts = at.backend.reshape(at.backend.arange(windows._extent, at.device) * step - left, [windows._extent, 1])
    return at.tensor(starts + at.backend.arange(frame._extent, at.device), (windows, frame))


def overlap_add(
    y: Tensor,
    *,
    dims: Sequence[Dim],
    out_dim: Dim,
    step: int = 1,
    padding: Padding = 0,
    mode: Literal["sum", "mean"] = "sum",
) -> Tensor:
    """Undo `window`: `[B, W, size, F] -> [B, T, F]`, where `dims` is `[W, size]` and `out_dim` is T.

    Where windows overlap they are added, or with `mode="mean"` averaged. What lies outside its sequence is dropped, and
    a position that no window covers is zero. W must have the lengths that `window` gives for `out_dim` with this `step`
    and `padding`. `out_dim` stands where the earlier of `dims` stood.

    >>> x = rfx.from_list([[1, 2, 3], [4, 5]])
    >>> y, windows, frame = rfx.window(x, axis=x.dim("time"), size=2)
    >>> rfx.overlap_add(y, dims=[windows, frame], out_dim=x.dim("time")).to_list()
    [[1, 4, 3], [4, 5]]
    """
    op = "overlap_add"
    site, windows, frame = _overlap_recipe(y, dims, out_dim)
    if mode not in ("sum", "mean"):
        raise ValueError(f"{op}: {mode!r} is not a mode. Use sum or mean.")
    (left, right), step = as_padding(op, padding), as_count(op, "step", step, 1)
    rules = [window_rule(frame._extent, step, (left, right), ceil_mode) for ceil_mode in (False, True)]
    _check_windows(op, windows, out_dim, rules)
    positions = _positions(Call(op, site), windows, frame, step, left)
    return sent(op, y, Index(positions, SKIP, overlap=frame._extent // step + 1), (windows, frame), out_dim, mode=mode)


@recipe
def _overlap_recipe(y: Tensor, dims: Sequence[Dim], out_dim: Dim) -> tuple[Site, Dim, Dim]:
    op = "overlap_add"
    dims = check_dims(op, dims)
    check_has(op, "y", check_tensor(op, "y", y)._dims, dims)
    if len(dims) != 2 or not dims[1]._static:
        raise ValueError(f"{op}: dims is {describe(dims)}. Pass [windows, frame], where the frame's Dim is static.")
    return site_of(op, [y], check_dims(op, [out_dim])), dims[0], dims[1]


def _check_windows(op: str, windows: Dim, dim: Dim, rules: Sequence[Rule]) -> None:
    outer = union(windows._deps, dim._deps)
    at = call_nearest(op, [], [windows, dim, *outer])
    compute, given, sizes = at.backend.elementwise, at.sizes(windows, outer), at.sizes(dim, outer)
    floor, ceil = [compute("eq", given, rule(at.backend, sizes)) for rule in rules]
    at.require(
        compute("or_", floor, ceil),
        outer,
        "the windows do not fit out_dim",
        "Pass the Dim, step and padding that window was given.",
        shown=(given, sizes),
        explain=lambda where, count, size: (
            f"the windows do not fit out_dim{where}: {count} of them for {size} positions"
        ),
    )
