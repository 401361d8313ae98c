"""Dims whose sizes follow from those of another, by arithmetic that also gives their extent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._backends import NUMPY, Backend, Raw, Size, under_dynamo
from ..._backends.dtypes import INT_RANGE, as_number, check_positions, index_beside, to_index
from ..._core.call import Call, call_nearest
from ..._core.dim import MAX_EXTENT, Dim, as_size, full_dim, static_dim
from ..._core.recipes import recipe
from ..._core.row_order import remember_order
from ..._core.site import Site, site_of
from ..._core.sizes import mapped_dim
from ..._core.structure import check_dims, describe, fresh_name, outer_first, volume
from ..._core.tensor import Tensor, make, type_name
from ..._core.totals import remember_total
from ..._engines.axes import product, take_vector
from ..._engines.rules import Rule, larger
from ..math.elementwise import maximum
from ..math.operands import as_operand
from ..shape.dims import check_same_sizes, redescribed

Padding = int | tuple[int, int]


def derived(op: str, dim: Dim, name: str | None, rule: Rule) -> Dim:
    """The Dim whose sizes follow from this one's by a Rule."""
    return mapped_by(op, dim, name, rule.extent(dim._extent), rule)


def mapped_by(op: str, dim: Dim, name: str | None, extent: Size, sizes: Rule | Callable[[Backend, Raw], Raw]) -> Dim:
    """The Dim of ``sizes(backend, lengths)``. That never decreases, and maps the old extent to ``extent``."""
    if type(extent) is int:
        as_size(op, "the new extent", extent)
    if dim._static:
        new = static_dim(name, extent)
    elif not dim._padded or dim._size is None:
        new = full_dim(name, extent, dim._backend, dim._capped)
    else:
        call = Call(op, _site(op, dim))
        if call.backend._narrows:
            check_positions(call.backend, extent)
            check_positions(call.backend, dim._extent + sizes.plus if isinstance(sizes, Rule) else 0)
        new = mapped_dim(call, dim, sizes, name, extent)
        if dim._total is not None and isinstance(sizes, Rule):
            remember_total(new, (dim._total * sizes.times + volume(dim._deps) * max(sizes.plus, 0)) // sizes.step)
    return remember_order(new, dim._order)


@recipe
def _site(op: str, dim: Dim) -> Site:
    return site_of(op, [], [dim])


def as_count(op: str, what: str, value: Any, least: int = 0) -> int:
    """An option that is an int, of Python or NumPy."""
    if type(value) is int and least <= value <= MAX_EXTENT:
        return value
    number = as_number(value)
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"{op}: {what} must be an int, got {type_name(value)}.")
    if not least <= number <= MAX_EXTENT:
        raise ValueError(f"{op}: {what} is {number}, but must be from {least} to {MAX_EXTENT}.")
    return number


def as_padding(op: str, padding: Any) -> tuple[int, int]:
    if not isinstance(padding, (tuple, list)):
        return (as_count(op, "padding", padding),) * 2
    if len(padding) != 2:
        raise ValueError(f"{op}: padding has {len(padding)} entries. Pass an int, or the pair (left, right).")
    return as_count(op, "padding", padding[0]), as_count(op, "padding", padding[1])


def new_name(axis: Dim, dims: Sequence[Dim]) -> str | None:
    """For a Dim that is made from ``axis``. Static Dims are equal by name, so two axes must not lead to one name."""
    if axis._name is None:
        return None
    stem = axis._name.rstrip("0123456789")
    return fresh_name(f"{axis._name}_2" if axis._static and stem != axis._name else stem, dims)


def chosen_name(op: str, name: Any, out_dim: Any, default: str | None, others: Sequence[Dim]) -> str | None:
    """The name of a new Dim beside ``others``. One that is to give way to ``out_dim`` has none."""
    if out_dim is not None:
        if name is not None:
            raise ValueError(f"{op}: out_dim has a name already. Pass only one of name and out_dim.")
        check_dims(op, [*others, out_dim])
        return None
    if name is None:
        return default
    if not isinstance(name, str):
        raise TypeError(f"{op}: name must be a string, got {type_name(name)}. A Dim goes in out_dim.")
    if name in [dim._name for dim in others]:
        raise ValueError(f"{op}: the name {name!r} is taken by one of {describe(others)}. Choose another.")
    return name


def checked_out_dim(op: str, dim: Dim, out_dim: Dim | None) -> Dim:
    if out_dim is None:
        return dim
    check_same_sizes(op, dim, out_dim, "Pass an out_dim of the result's sizes, or leave it out.")
    return out_dim


def over_out_dim(op: str, y: Tensor, dim: Dim, out_dim: Dim | None) -> tuple[Tensor, Dim]:
    """A result and its new Dim, or with ``out_dim`` in that one's place."""
    if out_dim is None:
        return y, dim
    return redescribed(op, y, (dim,), (checked_out_dim(op, dim, out_dim),), dim), out_dim


def _name_beside(op: str, dim: Dim, name: Any, out_dim: Any) -> str | None:
    default, others = _name_recipe(op, dim)
    return chosen_name(op, name, out_dim, default, others)


@recipe
def _name_recipe(op: str, dim: Dim) -> tuple[str | None, tuple[Dim, ...]]:
    dims = outer_first(check_dims(op, [dim]))
    return new_name(dim, dims), dims[:-1]


def window_rule(span: int, step: int, padding: tuple[int, int], ceil_mode: bool) -> Rule:
    """How many windows a sequence has. An empty one has none, though its padding alone may hold one."""
    left, right = padding
    offset = left + right - span + step
    if ceil_mode:  # a last window that would start in the right padding is dropped
        offset = left + step - 1 + (min(right - span + step, 0) if right < span else right - span)
    return Rule(1, offset, step, None, True)


def conv_dim(
    dim: Dim,
    *,
    size: int,
    step: int = 1,
    padding: Padding = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
    name: str | None = None,
    out_dim: Dim | None = None,
) -> Dim:
    """The time Dim after a convolution or a pooling, for the `out_dims` of `apply`.

    It applies torch's formula to each length and to the padded length. `size` and `step` are the kernel size and the
    stride, and `padding` is an int or `(left, right)`. No length falls below 0, and an empty sequence stays empty.

    >>> rfx.conv_dim(rfx.from_list([[1] * 9, [], [1] * 4]).dim("time"), size=3, step=2, padding=1)
    Dim(time2=[5,0,2])
    """
    op = "conv_dim"
    name, step = _name_beside(op, dim, name, out_dim), as_count(op, "step", step, 1)
    span = as_count(op, "dilation", dilation, 1) * (as_count(op, "size", size, 1) - 1) + 1
    rule = window_rule(as_count(op, "the dilated size", span), step, as_padding(op, padding), bool(ceil_mode))
    return checked_out_dim(op, derived(op, dim, name, rule), out_dim)


def derive_dim(dim: Dim, fn: Callable[[Any], Any], *, name: str | None = None, out_dim: Dim | None = None) -> Dim:
    """The Dim whose lengths are `fn` of this one's, or 0 where that is negative.

    `fn` is integer arithmetic that never decreases, and it decides what becomes of an empty sequence. It is called with
    the padded length as an int and with the lengths as a Tensor, so use `minimum` and `maximum` in place of Python's
    `min` and `max`.

    >>> rfx.derive_dim(rfx.from_list([[1] * 9, [], [1] * 4]).dim("time"), lambda n: (n + 1) // 2)
    Dim(time2=[5,0,2])
    """
    op = "derive_dim"
    name = _name_beside(op, dim, name, out_dim)
    if not callable(fn):
        raise TypeError(f"{op}: fn must be a function, such as `lambda n: n // 2`, got {type_name(fn)}.")
    extent = fn(dim._extent)
    if isinstance(extent, Tensor):
        extent = extent._backend.size(_integers(extent, ())._raw)
    if isinstance(extent, (float, bool)):
        raise _no_integers(type_name(extent))
    extent = as_size(op, "the result of fn", larger(extent, 0))[0]

    def mapped(given: Tensor) -> Tensor:
        try:
            result = as_operand(op, fn(given))
        except TypeError as error:
            remedy = "Use operators, with rfx.minimum and rfx.maximum for min and max, and // to round."
            raise TypeError(f"{op}: fn failed on the lengths, which it gets as a Tensor. {remedy}") from error
        return _integers(maximum(result if isinstance(result, Tensor) else given * 0 + result, 0), given._dims)

    def sizes(backend: Backend, lengths: Raw) -> Raw:
        if backend._index == "int64":
            result = mapped(make(backend._copy(lengths), dim._deps, backend, "int64"))
        else:
            result = _in_64_bits(mapped, dim, backend, lengths)
        at, problem = call_nearest(op, [result], ()), "fn gives a shorter sequence a larger size than the extent"
        fits = at.backend.elementwise("le", at.index(result), extent)
        at.require(fits, dim._deps, problem, "Pass a function that never decreases.")
        return to_index(backend, result._raw)

    result = mapped_by(op, dim, name, extent, sizes)
    if dim._total is not None and type(dim._extent) is int and not under_dynamo():
        remember_total(result, _total_under(mapped, dim, dim._total))
    return checked_out_dim(op, result, out_dim)


def _total_under(mapped: Callable[[Tensor], Tensor], dim: Dim, total: Size) -> Size:
    """From a straight line that lies above the function at every length that there could be."""
    lengths, width = np.arange(dim._extent + 1), max(dim._extent, 1)
    sizes = mapped(make(lengths, (static_dim(None, len(lengths)),), NUMPY, "int64"))._raw
    rise = int(sizes[-1] - sizes[0])
    return (total * rise + volume(dim._deps) * int((sizes * width - lengths * rise).max())) // width


def _in_64_bits(mapped: Callable[[Tensor], Tensor], dim: Dim, backend: Backend, lengths: Raw) -> Tensor:
    """For a backend in whose 32 bits ``n * 16000 // 44100`` would overflow: NumPy maps the lengths, or if those are
    traced, every length that there could be."""
    shape, known = backend.shape(lengths), backend._values(lengths)
    values = np.arange(dim._extent + 1) if known is None else known.astype(np.int64).reshape(-1)
    result = mapped(make(values, (static_dim(None, len(values)),), NUMPY, "int64"))
    raw = index_beside(backend, result._raw, None)
    if known is None:
        raw = take_vector(backend, raw, backend.clamp(backend.reshape(lengths, [product(shape)]), 0, dim._extent))
    return make(backend.reshape(raw, shape), dim._deps, backend, backend._index)


def _integers(result: Tensor, dims: tuple[Dim, ...]) -> Tensor:
    if result._dtype not in INT_RANGE or result._dims != dims:
        raise _no_integers(f"{result._dtype} over {describe(result._dims)}")
    return result


def _no_integers(got: str) -> TypeError:
    return TypeError(f"derive_dim: fn must give one integer for each size, but gave {got}. Divide with //.")
