"""softmax and log_softmax, over the valid values alone."""

from __future__ import annotations

from ..._core.call import Call
from ..._core.tensor import Tensor, make
from ..._engines import adjoints
from ..packing.packing import Packing, with_mask
from ..packing.within import softmax_within
from .along import Axis, along_recipe


def _normalize(op: str, x: Tensor, axis: Axis, mask: Tensor | None, log: bool) -> Tensor:
    if isinstance(axis, Packing) and axis._is_over_segment_ids(x):
        return axis._via_packed_rows(op, x, lambda x: _normalize(op, x, axis, mask, log))
    if mask is not None:
        x, mask = with_mask(op, x, axis, mask)
    if isinstance(axis, Packing):
        return softmax_within(op, log, axis._sequences(op), x, mask)
    site, frame, axes, _, dtype, _, _ = along_recipe(op, "softmax", x, axis)
    call = Call(op, site, x._dims, dtype)
    plan = call.plan(frame) if mask is None else call.engine.chosen(call.plan(frame), call.align(mask, x._dims), axes)
    raw = adjoints.softmax(call.engine, log, plan, call.raw(x), axes)
    return make(raw, x._dims, call.backend, dtype, feature=x._feature)


def softmax(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The softmax over the valid values along `axis`. The Dims stay, and the padding is zero.

    `axis` and `mask` are as in `reduce_sum`. What the mask leaves out is zero too, and so is a sequence that is all
    -inf.

    >>> x = rfx.from_list([[0.0, 0.0, 9.0], []])
    >>> rfx.softmax(x, axis=x.dim("time"), mask=x < 9).to_list()
    [[0.5, 0.5, 0.0], []]
    """
    return _normalize("softmax", x, axis, mask, False)


def log_softmax(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The logarithm of `softmax`, computed without overflow.

    The padding is zero, and so is what `mask` leaves out. That is not -inf, so give the mask to a later argmax too.

    >>> x = rfx.from_list([[1000.0], []])
    >>> rfx.log_softmax(x, axis=x.dim("time")).to_list()
    [[0.0], []]
    """
    return _normalize("log_softmax", x, axis, mask, True)
