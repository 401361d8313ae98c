"""apply: the way from a Tensor to a raw function and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

from ..._backends import Number
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.sharding import with_types
from ..._core.tensor import Tensor
from ..._core.totals import most_positions
from ..packing.packing import Packing
from .folding import OP, Folding, folding_of, spread
from .groups import by_groups
from .once import on_padded_rows, on_valid_rows, rows_are_known

Dims = Dim | Sequence[Dim]


@overload
def apply(
    fn: Callable[..., Any],
    x: Tensor | Sequence[Tensor],
    *,
    in_dims: Dims | Sequence[Dims] = (),
    out_dims: Dims = (),
    pad_value: Number | Sequence[Number] | None = None,
    per_sequence: bool = False,
) -> Tensor: ...
@overload
def apply(
    fn: Callable[..., Sequence[Any]],
    x: Tensor | Sequence[Tensor],
    *,
    in_dims: Dims | Sequence[Dims] = (),
    out_dims: Sequence[Sequence[Dim]],
    pad_value: Number | Sequence[Number] | None = None,
    per_sequence: bool = False,
) -> tuple[Tensor, ...]: ...
def apply(
    fn: Callable[..., Any],
    x: Any,
    *,
    in_dims: Any = (),
    out_dims: Any = (),
    pad_value: Any = None,
    per_sequence: bool = False,
) -> Any:
    """Call a raw function or layer, which sees no padding: it gets ``[N, *in_dims]``, and returns ``[N, *out_dims]``.

    The other Dims are folded into N, and come first in the result. Where only they have padding, ``fn`` is called
    once, on the valid rows. If their number takes a wait or is traced, it gets as many as their Dim's ``total``, or
    else all, and rows of padding repeat a valid one.

    Where ``in_dims`` have padding, ``fn`` is called once for each group of sequences of equal lengths, cut to them, so
    the result is that of each sequence alone. That cannot be traced, and eager JAX, which compiles each new shape, does
    it only with ``per_sequence=True``. With ``pad_value`` there is one call on the padded arrays, whose padding along
    ``in_dims`` holds that value: you vouch that it does not change what ``fn`` gives at valid positions.

    ``fn`` gets its own copy, which it may overwrite. For a tuple of Tensors it gets an array for each, and ``in_dims``
    and ``pad_value`` have an entry for each. If it returns a tuple, ``out_dims`` has a list for each array.

    >>> x = rfx.from_list([[1.0, 2.0, 6.0], [4.0]])
    >>> apply(lambda rows: rows.mean(1), x, in_dims=[x.dim("time")]).to_list()
    [3.0, 4.0]
    """
    several = isinstance(x, (tuple, list))
    inputs = x if several else (x,)
    folding = folding_of(inputs, in_dims, out_dims, several)
    if folding.site.backend._has_meshes:
        fn = with_types(fn, inputs, folding.folded, [way.own for way in folding.inputs])
    if pad_value is not None:
        if per_sequence:
            raise ValueError(f"{OP}: pad_value asks for one padded call, and per_sequence for several. Pass only one.")
        return on_padded_rows(fn, inputs, folding, _pad_values(inputs, pad_value, several))
    if folding.ragged:
        return by_groups(fn, inputs, folding, per_sequence)
    if folding.rows is not None and rows_are_known(folding.rows.dims):
        return on_valid_rows(fn, inputs, folding, folding.rows)
    most = None if folding.rows is None else most_positions(folding.rows.dims)
    if folding.rows is not None and most is not None and not any([way.padded for way in folding.outputs]):
        return _within_a_total(fn, inputs, folding, Packing(folding.rows.dims, capacity=most))
    return on_padded_rows(fn, inputs, folding, [0] * len(inputs))


def _within_a_total(fn: Callable[..., Any], inputs: Sequence[Tensor], folding: Folding, packing: Packing) -> Any:
    """The valid rows, and as many rows of padding as the total leaves room for."""
    call, rows = Call(OP, folding.site), []
    for x, way in zip(inputs, folding.inputs):
        dims = folding.folded + way.own
        rows.append(packing.pack(call.moved(x, spread(call, x, dims), dims, x._feature)))
    out_dims = [way.own for way in folding.outputs] if folding.listed else folding.outputs[0].own
    packed = folding_of(rows, [way.own for way in folding.inputs], out_dims, True)
    results = on_padded_rows(fn, rows, packed, [0] * len(rows))
    return tuple([packing.pad(y) for y in results]) if isinstance(results, tuple) else packing.pad(results)


def _pad_values(inputs: Sequence[Tensor], given: Any, several: bool) -> Sequence[Any]:
    if several and isinstance(given, (tuple, list)):
        if len(given) != len(inputs):
            raise ValueError(f"{OP}: pad_value has {len(given)} entries, but x has {len(inputs)}. Pass one each.")
        return given
    masks = [x._dtype == "bool" for x in inputs]  # beside data, bools are a mask, whose padding stays False
    return [0 if is_mask and not all(masks) else given for is_mask in masks]
