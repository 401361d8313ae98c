"""Operands that may be Tensors or numbers, and the Dims and the dtype that several have together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._backends import NUMPY, Number, Raw, backend_named, backend_of, host_backend, under_dynamo, unwrap
from ..._backends.dtypes import as_number, promote, promote_number
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.structure import axes_of, check_dims, describe, extents, union
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes, arranged

Operand = Tensor | Number

_OUTER = "If every combination is meant, pass allow_broadcast_all_sources=True (to rfx.combine, for an operator)."


def as_operand(op: str, value: Any) -> Operand:
    if type(value) is float or isinstance(value, Tensor) or (type(value) is int and not under_dynamo()):
        return value
    if type(value).__name__ == "SymInt" or (type(value) is int and host_backend().decide(value < 2**62) is None):
        torch = backend_named("torch")  # its symbol for an int, which under torch.compile passes for one
        return make(torch.full((), value, torch._index, None), (), torch, torch._index)
    number = as_number(value)
    if number is not None:
        return number
    backend = backend_of(value) or backend_of(value := unwrap(value))
    if backend is not None and not len(backend.shape(value)):
        return Tensor(None, (), raw_tensor=value)
    return check_tensor(op, "an operand that is not a number", value)


def tensors_of(operands: Sequence[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def joint_dims(op: str, tensors: Sequence[Tensor], allow_broadcast_all_sources: bool) -> tuple[Dim, ...]:
    """The result's Dims: those of the first operand that holds all, or else all in the order of appearance."""
    dims = union(*[x._dims for x in tensors])
    for x in tensors:
        if len(x._dims) == len(dims):
            return x._dims
    check_dims(op, dims)
    if tensors and not allow_broadcast_all_sources:
        remedy = _OUTER
        if len([dim for dim in dims if dim._deps]) > 1:
            remedy = f"To make one axis of two, see collate's time_dims= and replace_dim. {remedy}"
        unshared = [dim for dim in dims if dim._static and not all([dim in x._dims for x in tensors])]
        if len(unshared) == 2 and unshared[0]._extent == unshared[1]._extent:
            remedy = f"If {describe(unshared)} are one axis, give both the same Dim with rfx.replace_dim. {remedy}"
        if any([(dim._name or "").startswith("packed") for dim in dims]):
            remedy = f"To give packed rows a value for each sequence, pack that too. {remedy}"
        held = ", ".join([describe(x._dims) for x in tensors])
        raise ValueError(f"{op}: no operand has all the Dims of the others: {held}. {remedy}")
    return dims


def joint_dtype(op: str, operands: Sequence[Operand]) -> str:
    tensors = tensors_of(operands)
    dtype = tensors[0]._dtype if tensors else "bool"
    for x in tensors:
        dtype = promote(op, dtype, x._dtype)
    for number in operands:
        if not isinstance(number, Tensor):
            dtype = promote_number(op, dtype, number)
    return dtype


def broadcast_axes(x: Any, dims: tuple[Dim, ...]) -> Axes:
    """For a recipe: how to align an operand with the result. Frameworks add missing axes in front by themselves."""
    if not isinstance(x, Tensor) or x._dims == dims[len(dims) - len(x._dims) :]:
        return None
    return axes_of(x._dims, dims)


def expanded(call: Call, raw: Raw, x: Any, dims: tuple[Dim, ...]) -> Raw:
    """An aligned operand, broadcast in advance if it has a gradient, so that this is summed precisely."""
    if not isinstance(x, Tensor) or len(x._dims) == len(dims) or not call.backend.records_gradient(raw):
        return raw
    return adjoints.expand(call.backend, raw, extents(dims), [i for i, dim in enumerate(dims) if dim not in x._dims])


def aligned(call: Call, x: Tensor, axes: Axes, dtype: str, saved: bool = False) -> Raw:
    """A Tensor as an array of this dtype. One that is ``saved`` for a gradient is copied if it is NumPy's, since a
    framework cannot tell when such an array is overwritten."""
    backend, raw = call.backend, x._raw
    if x._backend is not backend or call.device is not None or backend.is_variable(raw):
        raw = call.engine.bring(raw.copy() if saved and x._backend is NUMPY and not under_dynamo() else raw)
    raw = raw if axes is None else arranged(backend, raw, axes)
    return raw if x._dtype == dtype else backend.cast(raw, dtype)
