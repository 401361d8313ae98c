"""pad: more entries at each sequence's own ends."""

from __future__ import annotations

from typing import Literal

from ..._core.call import Call, call_nearest
from ..._core.dim import Dim
from ..._core.structure import describe
from ..._core.tensor import Tensor
from ..._engines.plans import CLIP, MIRROR
from ..._engines.rules import Rule
from ..indexing.gather import taken
from ..math.operands import Operand
from .copies import as_default, copy_along, copy_recipe, or_default
from .derive import as_count, chosen_name, derived, new_name, over_out_dim

_OP = "pad"


def pad(
    x: Tensor,
    *,
    axis: Dim,
    left: int = 0,
    right: int = 0,
    value: Operand = 0,
    mode: Literal["constant", "reflect", "replicate"] = "constant",
    name: str | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """Extend each sequence at its own ends: `[B, T, F] -> [B, left+T+right, F]`. Returns the Tensor and its new Dim.

    The new entries are valid ones, not padding.

    | `mode` | The new entries |
    |---|---|
    | `"constant"` | are `value`, a number or a Tensor. |
    | `"reflect"` | mirror the sequence, which must be longer than `left` and `right`, and so not empty. |
    | `"replicate"` | repeat its first and its last entry. An empty sequence gets `value`. |

    >>> x = rfx.from_list([[1, 2, 3], [4, 5]])
    >>> rfx.pad(x, axis=x.dim("time"), right=1, value=9)[0].to_list()
    [[1, 2, 3, 9], [4, 5, 9]]
    >>> rfx.pad(x, axis=x.dim("time"), left=1, right=1, mode="reflect")[0].to_list()
    [[2, 1, 2, 3, 2], [5, 4, 5, 4]]
    """
    how = copy_recipe(_OP, x, axis, (), True)
    left, right = as_count(_OP, "left", left), as_count(_OP, "right", right)
    if mode not in ("constant", "reflect", "replicate"):
        raise ValueError(f"{_OP}: {mode!r} is not a mode. Use one of constant, reflect, replicate.")
    name = chosen_name(_OP, name, out_dim, new_name(axis, x._dims), how.before + how.after)
    if mode == "constant":
        return over_out_dim(_OP, *extended(_OP, x, axis, (left, right), value=value, name=name), out_dim)
    call, dim = Call(_OP, how.site), _longer(_OP, axis, left + right, name)
    at, default = call.for_indices(), as_default(_OP, value, x)
    call.check_size((*how.before, dim, *how.after), x._dtype)
    steps = at.tensor(at.backend.arange(dim._extent, at.device) - left, [dim])
    if mode == "reflect" and left + right > 0:
        _check_reflection(axis, max(left, right))
        y = taken(_OP, x, steps, axis, MIRROR)
    else:
        y = taken(_OP, x, steps, axis, CLIP)
        y = y if default is None else or_default(_OP, axis.get_size_tensor() > 0, y, default)
    return over_out_dim(_OP, y, dim, out_dim)


def extended(
    op: str, x: Tensor, axis: Dim, padding: tuple[int, int], *, value: Operand, name: str | None
) -> tuple[Tensor, Dim]:
    left, right = padding
    dim = _longer(op, axis, left + right, name)
    return copy_along(op, x, copy_recipe(op, x, axis, (), True), dim, first=-left, default=value), dim


def _longer(op: str, axis: Dim, more: int, name: str | None) -> Dim:
    return derived(op, axis, name, Rule(plus=more))


def _check_reflection(axis: Dim, widest: int) -> None:
    at, problem = call_nearest(_OP, [], [axis]), "a reflection is as wide as its sequence, or wider"
    sizes = at.sizes(axis, axis._deps)
    at.require(
        sizes > widest,
        axis._deps,
        problem,
        'Pad by less, or use mode="replicate".',
        shown=[sizes],
        explain=lambda where, size: f"{problem}: {widest} entries of {size} along {describe([axis])}{where}",
    )
