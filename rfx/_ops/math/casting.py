"""The check that values fit the integers they are cast to. Each framework would make something else of the others."""

from __future__ import annotations

from ..._backends import NUMPY, Backend, Raw
from ..._backends.dtypes import FLOAT_MAX, INT_RANGE, to_ordered
from ..._core.call import call_at
from ..._core.tensor import Tensor, make


def check_fits(x: Tensor, dtype: str) -> None:
    """Refuse a valid value that is NaN, or that an integer ``dtype`` cannot hold once its fraction is dropped."""
    backend, held = x._backend, x._backend.held_dtype(dtype)
    if held not in INT_RANGE or x._dtype == "bool" or _holds(held, x._dtype):
        return
    values = x._view()
    if values is not None and values.dtype.name == x._dtype and backend is not NUMPY:  # NumPy's calls cost least
        backend, raw = NUMPY, values
    else:
        raw = backend.stop_gradient(x._raw)
    fits = (_floats_fit if x._dtype in FLOAT_MAX else _integers_fit)(backend, raw, x._dtype, *INT_RANGE[held])
    if backend is NUMPY and fits.all():  # then the padding need not be told apart
        return
    at = call_at("cast", [x])
    problem = f"a value of {x._dtype} does not fit {held}"
    at.require(
        at.raw(make(fits, x._dims, backend, "bool")),
        x._dims,
        problem,
        "Clip the values, and replace any NaN, or cast to a wider dtype.",
        shown=[at.raw(x)],
        explain=lambda where, value: f"{problem}: {value}{where}",
    )


def _holds(wide: str, narrow: str) -> bool:
    if narrow not in INT_RANGE:
        return False
    return INT_RANGE[wide][0] <= INT_RANGE[narrow][0] and INT_RANGE[narrow][1] <= INT_RANGE[wide][1]


def _floats_fit(backend: Backend, raw: Raw, dtype: str, low: int, high: int) -> Raw:
    """``low - 1`` may be no float, but ``low`` and ``high + 1`` are 0 or powers of two. So all of this is exact."""
    raw = raw if dtype in ("float32", "float64") else backend.cast(raw, "float32")
    above = backend.elementwise("gt", backend.elementwise("sub", raw, float(low)), -1.0)
    return backend.elementwise("and_", above, backend.elementwise("lt", raw, float(high + 1)))


def _integers_fit(backend: Backend, raw: Raw, dtype: str, low: int, high: int) -> Raw:
    least, most = INT_RANGE[dtype]
    raw, working = to_ordered(backend, raw, dtype)
    shift = 2**63 if (dtype, working) == ("uint64", "int64") else 0  # as `to_ordered` has shifted the values
    above = backend.elementwise("ge", raw, max(low, least) - shift)
    return backend.elementwise("and_", above, backend.elementwise("le", raw, min(high, most) - shift))
