"""attention."""

from __future__ import annotations

from typing import Any

from ..._backends.dtypes import as_number
from ..._backends.protocol import Attending
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.frames import Frame
from ..._core.padding import masked
from ..._core.site import site_of
from ..._core.structure import check_dims, describe, volume
from ..._core.tensor import Tensor, check_tensor, make
from ..._core.totals import most_positions
from ..apply.once import rows_are_known
from ..packing.packing import Packing, without_holes
from ..sequence.derive import as_count
from .packed import by_a_kernel, by_runs, runs_that_gain
from .padded import on_padded
from .roles import OP, Axis, Roles, roles_of


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    axis: Dim | Packing,
    feature: Dim,
    kv_axis: Dim | Packing | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0,
) -> Tensor:
    """`softmax(q·k * scale + bias) · v` within each sequence: `[B, T, H, F] -> [B, T, H, F]`.

    The result has the Dims of `q`, with the features of `v` in the place of `feature`. The other Dims of `q`, such as
    heads, are batch Dims, and `k` and `v` may lack some of them. A query that sees no key gives zero, as does padding.

    | Argument | Meaning |
    |---|---|
    | `axis` | The time Dim of the queries, or the `Packing` of packed rows. |
    | `kv_axis` | The same for `k` and `v`, in cross-attention. |
    | `feature` | The Dim that `q` and `k` are summed over. |
    | `causal` | A query sees no later key. It is refused with `kv_axis`. |
    | `window` | A query sees only the keys that are less than so many positions away. |
    | `scale` | By default, 1 over the square root of the size of `feature`. |
    | `bias` | Floats over any of the batch Dims and the two axes, where -inf hides a key. |
    | `dropout` | The rate for the weights. It uses the framework's global generator, so NumPy and JAX refuse it. |

    In self-attention, `axis` in a bias stands for the keys. For a bias over both queries and keys, give the keys a copy
    of that Dim, from `replace_dim`.

    On torch it calls `scaled_dot_product_attention`, so a gradient of the second order needs
    `sdpa_kernel(SDPBackend.MATH)`. Nothing of the size N x N is built for N packed rows. Without a `bias`, padding is
    skipped:

    - in eager NumPy, torch and TensorFlow on the CPU, by a call for each sequence where that is faster;
    - on CUDA from Ampere on, by the `varlen_attn` of torch 2.13 or later. That needs 16-bit floats, heads whose size is
      a multiple of 8 up to 128, and no dropout. It also needs lengths on the host, a `Dim.total`, or packed rows.

    Everywhere else padding is masked, and packed rows are padded first. So in compiled code, give
    `Packing.from_cu_seqlens` its `max_seqlen`.

    >>> x = rfx.from_list([[[2.0], [4.0], [9.0]], [[5.0]]])
    >>> rfx.attention(x * 0, x, x, axis=x.dim("time"), feature=x.dim("feature"), causal=True).to_list()
    [[[2.0], [3.0], [5.0]], [[5.0]]]
    """
    if causal and kv_axis is not None:
        raise ValueError(f"{OP}: causal needs one axis for queries and keys, but kv_axis is given. Pass only one.")
    has = () if bias is None else check_tensor(OP, "bias", bias)._dims
    queries = _side(axis, has)
    keys = queries if kv_axis is None or kv_axis is axis else _side(kv_axis, has)
    roles = roles_of((q, k, v), feature, _described(queries), _described(keys))
    site = roles.site if bias is None else site_of(OP, [q, k, v, bias], (*roles.queries.dims, *roles.keys.dims))
    call = Call(OP, site, roles.dims, roles.dtype)
    how = _options(call, feature, (causal, window, scale, dropout))
    y = None if bias is not None else _on_packed_rows(call, roles, [q, k, v], (queries, keys), how)
    if y is None:
        for side in (keys, queries):
            bias = side.pad(bias) if isinstance(side, Packing) and bias is not None and side.dim in bias._dims else bias
        y = on_padded(call, roles, [_padded(q, queries), _padded(k, keys), _padded(v, keys)], bias, how)
        y = queries.pack(y) if isinstance(queries, Packing) else masked(OP, y, None)
    y = y._transposed(OP, roles.dims)
    return make(y._raw, y._dims, y._backend, y._dtype, feature=roles.values[-1] if roles.values else None)


def _side(axis: Any, of_the_bias: tuple[Dim, ...]) -> Dim | Packing:
    if not isinstance(axis, Packing):
        return check_dims(OP, [axis])[0]
    return without_holes(OP, axis, narrow=axis.dims[-1] not in of_the_bias)


def _described(side: Dim | Packing) -> Axis:
    if isinstance(side, Packing):
        return (*side._selection.groups, side.dim), side.dims
    return (side,), (side,)


def _options(call: Call, feature: Dim, given: tuple[Any, ...]) -> Attending:
    causal, window, scale, dropout = given
    window = None if window is None else as_count(OP, "window", window, 1)
    if scale is None and not feature._static and type(feature._extent) is not int:
        raise ValueError(f"{OP}: the size of {describe([feature])} is not known while tracing. Pass scale=.")
    scale, dropout = max(feature._extent, 1) ** -0.5 if scale is None else as_number(scale), as_number(dropout)
    if not isinstance(scale, (int, float)) or not isinstance(dropout, (int, float)):
        raise TypeError(f"{OP}: scale and dropout must be real numbers. For a learned scale, multiply q by it.")
    if not 0 <= dropout <= 1:
        raise ValueError(f"{OP}: dropout is {dropout}, but must be from 0 to 1.")
    if dropout > 0 and not call.backend._has_generator:
        raise ValueError(
            f"{OP}: {call.backend.name} has no global generator of random numbers, so it has no dropout. "
            "Pass dropout=0, or drop weights yourself between rfx.softmax and rfx.matmul."
        )
    return Attending(float(scale), bool(causal), window, float(dropout))


def _padded(x: Tensor, side: Dim | Packing) -> Tensor:
    return side.pad(x) if isinstance(side, Packing) else masked(OP, x, None)


def _on_packed_rows(
    call: Call, roles: Roles, operands: list[Tensor], sides: tuple[Dim | Packing, Dim | Packing], how: Attending
) -> Tensor | None:
    """The result, if it is had sooner without the padding."""
    if len(roles.queries.bounds) == len(roles.keys.bounds) == 0:
        return None
    runs = runs_that_gain(call, roles)
    if runs is None and not _has_a_kernel(call, roles, sides, how):
        return None
    queries = _over_the_lines(sides[0], roles.queries)
    keys = queries if sides[1] is sides[0] else _over_the_lines(sides[1], roles.keys)
    rows = []
    for x, side, packing in zip(operands, (sides[0], sides[1], sides[1]), (queries, keys, keys)):
        rows.append(x if packing is side else packing.pack(side.pad(x) if isinstance(side, Packing) else x))
    if runs is None:
        y = by_a_kernel(call, roles, rows, (queries, keys), how)
    else:
        y = by_runs(call, roles, rows, (queries, keys), runs, how=how)
    if queries is sides[0]:
        return y
    return sides[0].pack(queries.pad(y)) if isinstance(sides[0], Packing) else queries.pad(y)


def _has_a_kernel(call: Call, roles: Roles, sides: tuple[Dim | Packing, Dim | Packing], how: Attending) -> bool:
    """Whether the framework has one for packed rows, and those can be had without waiting."""
    size, backend = roles.feature._extent, call.backend
    if call.device is None or how.dropout > 0 or not backend._attends_to_rows(call.device, roles.dtype, size):
        return False
    if volume(roles.values) != size or (how.window is not None and sides[0] is not sides[1]):
        return False  # such kernels align a window at the sequences' ends
    for side, frame in zip(sides, (roles.queries, roles.keys)):
        if not (_is_over(side, frame) or rows_are_known(frame.dims) or most_positions(frame.dims) is not None):
            return False
    return backend.decide(volume(roles.queries.dims) * volume(roles.keys.dims) > 0) is True


def _is_over(side: Dim | Packing, frame: Frame) -> bool:
    return isinstance(side, Packing) and side._selection.dims == frame.dims


def _over_the_lines(side: Any, frame: Frame) -> Packing:
    if _is_over(side, frame):
        return side
    return Packing(frame.dims, capacity=None if rows_are_known(frame.dims) else most_positions(frame.dims))
