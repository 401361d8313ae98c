"""The C kernels. Each does what the method of ``Engine`` with its name defines, with these conventions:

- An array has the buffer protocol or DLPack's C exchange table, and any strides. A result is new and contiguous.
- ``engine.empty(shape, like, zeroed)`` makes the result for a buffer, and ``engine.threads()`` is asked by large calls.
- A fill is the bytes of one item, or None for zeros. Modes, ops and dtypes are the numbers of the enums in csrc.
- Arguments that do not fit together raise a ValueError or a TypeError. A length or index out of range returns None.
"""

from typing import Any

_Array = Any
_Plan = Any  # a capsule
_Axes = tuple[int, ...] | None
_Fill = bytes | None

def readable(arrays: Any, types: tuple[type, ...], /) -> bool:
    """Whether each array is a buffer, or a plain CPU array of one of these types that have the exchange table."""

def plan(
    shape: list[int],
    group_axes: int,
    widthless: bool,
    bounds: tuple[tuple[int, _Array, _Axes], ...],
    mask: _Array | None,
    mask_axes: _Axes,
    longest_first: bool,
    /,
) -> _Plan | None: ...
def cut(
    plan: _Plan, bounds: tuple[Any, Any, Any], axes: tuple[_Axes, _Axes, _Axes], width: int | None, /
) -> tuple[bytearray, _Plan, int]:
    """Returns each line's first row as int64, the new plan, and its width."""

def chain(plans: list[_Plan], width: int | None, /) -> tuple[_Plan, int]: ...
def largest(plan: _Plan, /) -> int: ...
def has_mask(plan: _Plan, /) -> bool: ...
def has_totals(plan: _Plan, totals: _Array | int, axes: _Axes, /) -> bool: ...
def column(plan: _Plan, which: int, /) -> bytearray | None:
    """The starts, counts, limits, totals, mask or offsets: as int64, but the mask as bytes, or None."""

def positions(plan: _Plan, extent: int, /) -> bytearray: ...
def extremes(integers: _Array, /) -> tuple[int, int]: ...
def derive(
    engine: Any, lengths: _Array, times: int, plus: int, step: int, most: int | None, spares_empty: bool, /
) -> _Array: ...
def zeros(engine: Any, shape: list[int], like: _Array, /) -> _Array: ...
def pack(engine: Any, plan: _Plan, source: _Array, axes: _Axes, extent: int, fill: _Fill, /) -> _Array: ...
def pad(
    engine: Any, plan: _Plan, source: _Array, axes: _Axes, fill: _Fill, backup: _Array | None, backup_axes: _Axes, /
) -> _Array: ...
def keep(engine: Any, plan: _Plan, source: _Array, fill: _Fill, repeats_valid: bool, /) -> _Array: ...
def copy(
    engine: Any,
    source_plan: _Plan,
    target_plan: _Plan,
    source: _Array,
    axes: _Axes,
    between: int,
    first: _Array | int,
    flips: int,
    fill: _Fill,
    /,
) -> _Array: ...
def join(
    engine: Any, target_plan: _Plan, parts: tuple[tuple[_Plan, _Array, _Axes], ...], between: int, /
) -> _Array: ...
def slide(
    engine: Any, plan: _Plan, source: _Array, axes: _Axes, extent: int, first: int, flags: int, fill: _Fill, /
) -> _Array: ...
def take(
    engine: Any,
    source_plan: _Plan,
    target_plan: _Plan,
    index: _Array | int,
    index_axes: _Axes,
    mode: int,
    source: _Array,
    axes: _Axes,
    /,
) -> _Array | None: ...
def add(
    engine: Any,
    source_plan: _Plan,
    target_plan: _Plan,
    index: _Array | int,
    index_axes: _Axes,
    mode: int,
    rows: _Array,
    axes: _Axes,
    dtype: int,
    /,
) -> _Array | None:
    """``Engine.scatter`` by sum."""

average = add  # by mean

def extrema(
    engine: Any,
    source_plan: _Plan,
    target_plan: _Plan,
    index: _Array | int,
    index_axes: _Axes,
    outside: int,
    rows: _Array,
    axes: _Axes,
    dtype: int,
    integers: bool,
    mode: int,
    start: _Fill,
    /,
) -> _Array | None:
    """``Engine.scatter`` by max or min: of float32 or float64, or with ``integers`` of int64, given as float64."""

def reduce(engine: Any, mode: int, plan: _Plan, packed: bool, dtype: int, x: _Array, axes: _Axes, /) -> _Array: ...
def reduce_gradient(
    engine: Any,
    mode: int,
    plan: _Plan,
    packed: bool,
    dtype: int,
    x: _Array | None,
    axes: _Axes,
    gradient: _Array,
    extent: int,
    /,
) -> _Array: ...
def softmax(
    engine: Any, mode: int, plan: _Plan, packed: bool, dtype: int, x: _Array, axes: _Axes, gradient: _Array | None, /
) -> _Array:
    """With a gradient this is ``Engine.softmax_gradient``, and ``x`` is the result of the softmax."""

def scan(
    engine: Any, backward: int, plan: _Plan, packed: bool, dtype: int, x: _Array, discount: float, /
) -> _Array: ...
def order(engine: Any, direction: int, plan: _Plan, packed: bool, dtype: int, x: _Array, k: int, out: Any, /) -> None:
    """``out`` holds int64 zeros. A ``k`` of -1 asks for a result over the packed rows."""

def pointwise(
    engine: Any, op: int, plan: _Plan, dtype: int, a: _Array | float, b: _Array | float, low: float, high: float, /
) -> _Array:
    """``Engine.combine``; or ``clip`` or ``tanh`` of ``a``; or their gradients, of ``a`` and the gradient ``b``."""

def pointwise_if_faster(
    engine: Any, op: int, plan: _Plan, dtype: int, a: _Array | float, b: _Array | float, low: float, high: float, /
) -> _Array | None:
    """None if there is little padding, if the lines are short, or if an operand would first be copied or widened."""
