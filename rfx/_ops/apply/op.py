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
    """Call a function or a layer of raw arrays so that it sees no padding: `[N, *in_dims] -> [N, *out_dims]`.

    `in_dims` must name every Dim that `fn` works along. Without any, it gets all values of the batch as one vector, so
    it must be elementwise.

    The other Dims of `x` are folded into N, and come first in the result. `fn` gets a copy, which it may overwrite, and
    must return exactly the sizes of `out_dims`. `conv_dim` and `derive_dim` give the Dim for lengths that change. For
    torch's stock layers, `rfx_torch.call` is shorter and faster, and compiles.

    For a tuple of Tensors, `fn` gets an array for each, and `in_dims` has a list for each. If `fn` returns a tuple,
    `out_dims` has a list for each of its arrays.

    **If only the folded Dims have padding**, as for a Linear over the features, `fn` is called once, on the valid rows.
    Where their number is traced or only on a device, it gets as many rows as `Dim.total` says, or else all, and the
    spare ones repeat a valid row. If no row is valid it gets N = 0, and a dummy row if it fails on that.

    **If `in_dims` have padding**, as for an LSTM or a convolution over time, `fn` is called once for each group of
    sequences of equal length, cut to that length. So each sequence gets the result that it would get alone.

    - A sequence whose result would be empty, as when it is shorter than a kernel, is skipped. One whose inputs are all
      empty gets zeros. If none is left, `fn` runs once on a dummy, so that its weights get gradients of zero.
    - Lengths on a device are fetched once. In compiled code they are unknown, which is a ValueError. It is one in eager
      JAX too, which would compile `fn` for each length, unless you accept that with `per_sequence=True`.
    - Lengths that vary within one of the N rows, as with both batch and time in `in_dims`, are a ValueError.
    - A module under `DistributedDataParallel` or FSDP must be called equally often on all ranks, so it is a ValueError
      too. Call `apply` inside that module.

    **With `pad_value`** there is one call on the padded arrays instead, with that value in the padding along `in_dims`.
    It is then up to you that the value changes no valid result: 0 suits a single convolution with zero padding, and
    -inf a max pool. For a tuple of Tensors, give a value for each, or a single one, which leaves the padding of bool
    Tensors False. A mask that is True in the padding, such as `src_key_padding_mask`, needs its own True.

    **BatchNorm** takes its statistics over all rows of a call, which is right only in the one call on the valid rows.
    So give it just the features as `in_dims`, and no `pad_value` along time. In a call for each group or with repeated
    rows, torch's and Keras's batch normalisation in training mode is a ValueError, also inside a closure: use `moments`
    there. rfx cannot detect statistics that are taken by hand, by a JAX library, in TorchScript, or in a `tf.function`
    that was traced before.

    >>> import torch
    >>> x = rfx.from_list([torch.tensor([1.0, 3.0, 10.0]), torch.tensor([2.0, 4.0, 6.0, 8.0])])
    >>> time = x.dim("time")
    >>> rfx.apply(lambda rows: rows.mean(1), x * 3, in_dims=[time]).to_list()
    [14.0, 15.0]
    >>> pooled = rfx.conv_dim(time, size=2, step=2, ceil_mode=True)
    >>> rfx.apply(torch.nn.AvgPool1d(2, ceil_mode=True), x, in_dims=[time], out_dims=[pooled]).to_list()
    [[2.0, 10.0], [3.0, 7.0]]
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
