"""A Tensor's padding: what it holds, and that no gradient passes through it."""

from __future__ import annotations

from collections.abc import Sequence

from .._backends import Number
from .._engines import adjoints
from .call import Call
from .dim import Dim
from .frames import Frame, padding_of
from .recipes import recipe
from .site import Site, site_of
from .structure import has_padding
from .tensor import Tensor


@recipe
def padding_recipe(op: str, x: Tensor, among: Sequence[Dim] | None) -> tuple[Site, Frame]:
    return site_of(op, [x]), padding_of(x._dims, among)


def masked(op: str, x: Tensor, fill: Number | None, among: Sequence[Dim] | None = None) -> Tensor:
    """The Tensor with ``fill`` in its padding (along ``among``), and so with no gradient there."""
    site, frame = padding_recipe(op, x, among)
    if not frame.bounds:
        return x
    call = Call(op, site, x._dims, x._dtype)
    raw = adjoints.move(call.engine, "fill_padding", call.plan(frame), call.raw(x), fill=fill)
    return call.moved(x, raw, x._dims, x._feature)


def drop_padding_gradient(op: str, x: Tensor) -> Tensor:
    """The Tensor, but a gradient that arrives in its padding goes no further."""
    if not x._backend.records_gradient(x._raw) or not has_padding(x._dims):
        return x
    site, frame = padding_recipe(op, x, None)
    call = Call(op, site)
    return call.moved(
        x, adjoints.drop_padding_gradient(call.engine, call.plan(frame), call.raw(x)), x._dims, x._feature
    )
