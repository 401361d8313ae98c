"""What ``apply`` knows of a call from its Dims alone: which are folded, where the padding is, and what comes back."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import NUMPY, Backend, Raw, backend_named
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.frames import Frame, padding_of
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import (
    axes_of,
    check_closed,
    check_dims,
    check_has,
    depends_on,
    describe,
    has_padding,
    union,
    without,
)
from ..._core.tensor import Tensor, check_tensor
from ..math.operands import aligned, expanded

OP = "apply"


class Way(NamedTuple):
    """A Tensor's way into ``fn``, or a result's way out."""

    own: tuple[Dim, ...]  # its in_dims or out_dims
    padded: tuple[Dim, ...]  # those of them that have padding
    feature: Dim | None  # of a result


class Folding(NamedTuple):
    site: Site
    folded: tuple[Dim, ...]
    rows: Frame | None  # the padding among the folded Dims, if it makes up whole rows
    inputs: tuple[Way, ...]
    outputs: tuple[Way, ...]
    listed: bool  # out_dims has a list for each result
    ragged: bool  # an input has padding within its rows
    cut: tuple[Dim, ...]  # the Dims with padding within the rows of any input or result
    nested: tuple[Dim, ...]  # the Dims whose lengths vary within a row
    tangled: bool  # the lengths of a folded Dim vary along in_dims, so no row is valid or padding as a whole


@recipe
def folding_of(inputs: Sequence[Tensor], in_dims: Any, out_dims: Any, several: bool) -> Folding:
    inners = [check_dims(OP, dims) for dims in (_for_each(inputs, in_dims) if several else [in_dims])]
    listed = isinstance(out_dims, (tuple, list)) and any([isinstance(dims, (tuple, list)) for dims in out_dims])
    produced = [check_dims(OP, dims) for dims in (out_dims if listed else [out_dims])]
    for x, inner in zip(inputs, inners):
        check_has(OP, "x", check_tensor(OP, "x", x)._dims, inner)
    inside = union(*inners)
    folded = union(*[without(x._dims, inner) for x, inner in zip(inputs, inners)])
    both = [dim for dim in folded if dim in inside]
    if both:
        raise ValueError(
            f"{OP}: {describe(both)} is among the in_dims of one Tensor, and another has it too. "
            "Put it in that one's in_dims as well."
        )
    outputs = []
    for own in produced:
        check_closed(OP, check_dims(OP, folded + own))
        outputs.append(_way(own, _feature(inputs[0]._feature, folded, own)))
    tangled = any([depends_on(dim, inside) for dim in folded])
    within = union(inside, *produced)
    cut = tuple([dim for dim in within if dim._padded])
    return Folding(
        site=site_of(OP, inputs, union(*produced)),
        folded=folded,
        rows=padding_of(folded) if has_padding(folded) and not tangled else None,
        inputs=tuple([_way(inner, None) for inner in inners]),
        outputs=tuple(outputs),
        listed=listed,
        ragged=tangled or has_padding(inside),
        cut=cut,
        nested=tuple([dim for dim in folded + cut if depends_on(dim, within)]),
        tangled=tangled,
    )


def _way(own: tuple[Dim, ...], feature: Dim | None) -> Way:
    return Way(own, tuple([dim for dim in own if dim._padded]), feature)


def _feature(given: Dim | None, folded: tuple[Dim, ...], own: tuple[Dim, ...]) -> Dim | None:
    if given is None or given in folded + own:
        return given
    return own[-1] if own else None


def _for_each(inputs: Sequence[Tensor], in_dims: Any) -> Sequence[Any]:
    if not inputs:
        raise ValueError(f"{OP}: x is empty. Pass at least one Tensor.")
    if not isinstance(in_dims, (tuple, list)) or any([isinstance(dims, Dim) for dims in in_dims]):
        raise TypeError(f"{OP}: x is a tuple, so in_dims needs a list of Dims for each: ([time, feature], [time]).")
    if len(in_dims) not in (0, len(inputs)):
        raise ValueError(f"{OP}: in_dims has {len(in_dims)} lists, but x has {len(inputs)} Tensors. Pass one each.")
    return in_dims or [()] * len(inputs)


def spread(call: Call, x: Tensor, dims: tuple[Dim, ...]) -> Raw:
    """An input as an array over ``dims``, which may be a view. It is broadcast over the folded Dims that it lacks."""
    call.check_size(dims, x._dtype)
    raw = aligned(call, x, None if x._dims == dims else axes_of(x._dims, dims), x._dtype)
    if len(x._dims) == len(dims):
        return raw
    return call.backend.broadcast_to(expanded(call, raw, x, dims), [dim._extent for dim in dims])


def watcher_of(backend: Backend) -> Backend:
    """The backend whose layers ``fn`` may call. It may hand NumPy's arrays to those of torch."""
    if backend is NUMPY and "torch" in sys.modules:
        with contextlib.suppress(ImportError):  # a torch that is too old for rfx must not stop work on NumPy
            return backend_named("torch")
    return backend


def results_of(folding: Folding, returned: Any) -> list[tuple[Any, Way]]:
    """Each array that ``fn`` has returned, with its way out."""
    outputs = folding.outputs
    if not isinstance(returned, (tuple, list)):
        if len(outputs) == 1:
            return [(returned, outputs[0])]
        found = "1 results"
    elif not folding.listed and not outputs[0].own:
        return [(raw, outputs[0]) for raw in returned]
    elif folding.listed and len(returned) == len(outputs):
        return list(zip(returned, outputs))
    else:
        found = f"{len(returned)} results in a tuple"
    raise TypeError(
        f"{OP}: fn returned {found}, but out_dims describes {len(outputs) if folding.listed else 'a single array'}. "
        "Give it one list of Dims for each result."
    )


def wrong_shape(shape: Sequence[Any], wanted: Sequence[Any], way: Way) -> ValueError:
    if len(shape) != len(wanted):
        remedy = "Name each axis after the first in out_dims."
    else:
        remedy = "Check their sizes." + " conv_dim and derive_dim give the lengths after a layer." * bool(way.padded)
    return ValueError(
        f"{OP}: fn returned the shape {tuple(shape)}, but out_dims {describe(way.own)} needs {tuple(wanted)}. {remedy}"
    )
