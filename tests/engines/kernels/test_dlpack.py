"""DLPack's C exchange table, by which torch's tensors come and go. A stand-in brings it under the sanitizers."""

import ctypes

import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP, STRICT
from tests.engines.kernels.helpers import (
    KERNELS,
    LAYOUTS,
    MAKING_ARRAYS,
    OFFSETS,
    TOTALS,
    Plan,
    arguments,
    column,
    laid_out,
    noise,
    same,
    with_arrays,
)

CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *[(name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")],
        *[(name, ctypes.c_uint8) for name in ("code", "bits")],
        ("lanes", ctypes.c_uint16),
        *[(name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")],
        ("offset", ctypes.c_uint64),
    ]


class DLOwned(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("release", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    ]


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(DLTensor))
def export_borrowed(lent, out):
    out[0] = lent.tensor
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(DLOwned), ctypes.POINTER(ctypes.c_void_p))
def import_owned(pointer, out):
    owned = pointer.contents
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owned))
    out[0] = id(owned)
    return 0


def exchange_table(major):
    functions = [ctypes.cast(function, ctypes.c_void_p) for function in (import_owned, export_borrowed)]
    version = ctypes.c_void_p.from_buffer_copy((ctypes.c_uint32 * 2)(major, 0))
    table, name = (ctypes.c_void_p * 7)(version, 0, 0, 0, *functions, 0), b"dlpack_exchange_api"
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(table, name, None), (table, name)


class Lent:
    """A NumPy array that offers only the exchange table. ``changes`` replace fields of its description."""

    __dlpack_c_exchange_api__, _kept_alive = exchange_table(1)

    def __init__(self, array, **changes):
        ints = ctypes.c_int64 * array.ndim
        fields = dict(data=array.ctypes.data - 16, offset=16, device_type=1, ndim=array.ndim, bits=8 * array.itemsize)
        fields |= dict(lanes=1, shape=ints(*array.shape), strides=ints(*[n // array.itemsize for n in array.strides]))
        self.array, self.tensor = array, DLTensor(**fields | {"code": CODES[array.dtype.kind]} | changes)
        self.is_cpu, self.is_neg, self.is_conj = True, lambda: False, lambda: False


class LentByALaterVersion(Lent):
    __dlpack_c_exchange_api__, _kept_alive = exchange_table(2)


def taken_over(owned):
    """A copy of a result, whose own memory is released."""
    made = owned.tensor
    shape, kind = made.shape[: made.ndim], {code: kind for kind, code in CODES.items()}[made.code]
    assert made.strides[: made.ndim] == list(np.empty([max(n, 1) for n in shape], "u1").strides)
    assert (made.device_type, made.lanes, made.offset, made.data % 64) == (1, 1, 0, 0)
    memory = ctypes.string_at(made.data, int(np.prod(shape)) * made.bits // 8)
    result = np.frombuffer(memory, f"{kind}{made.bits // 8}").reshape(shape)
    owned.release(ctypes.addressof(owned))
    return result


def test_the_rows_to_order_may_be_lent():
    lent, plain = arguments("order"), arguments("order")
    kernels.order(*(lent | {"x": Lent(lent["x"])}).values())
    kernels.order(*plain.values())
    assert same(lent["out"], plain["out"]) and plain["out"].any()


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "order"])  # which writes into a buffer
@pytest.mark.parametrize("changes", [{}, {"strides": None}])
def test_every_array_may_be_lent(name, changes):
    call, given = getattr(kernels, name), tuple(arguments(name).values())
    result, expected = call(*with_arrays(given, lambda array: Lent(array, **changes))), call(*given)
    if name in MAKING_ARRAYS:
        assert same(taken_over(result), expected) and expected.any() == (name != "zeros")
    elif name in ("plan", "cut", "chain"):
        result, expected = [plan if name == "plan" else plan[-2] for plan in (result, expected)]
        assert [column(result, which) for which in (TOTALS, OFFSETS)] == [
            column(expected, which) for which in (TOTALS, OFFSETS)
        ]
    else:
        assert result == expected


def take(source, index, mode=STRICT):
    lines, width = source.array.shape[:2]
    plans = Plan([width] * lines, width, 1), Plan([len(index)] * lines, len(index), 1)
    return taken_over(kernels.take(None, *[p.handle for p in plans], np.array([index]), None, mode, source, None))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lent_sources_of_every_layout_move_exactly(rng, layout):
    source = laid_out(noise(rng, (2, 4, 3), "u2"), layout)
    assert take(Lent(source), [3, 0]).tolist() == [[line[3], line[0]] for line in source.tolist()]


def test_an_axis_with_one_position_may_have_any_stride():
    source = Lent(np.array([[4, 5]], "u8"), strides=(ctypes.c_int64 * 2)(2**62, 1))
    assert take(source, [1, 0]).tolist() == [[5, 4]]


def test_a_lent_array_without_items_needs_no_memory():
    assert take(Lent(np.zeros((2, 0), "u4"), data=None), [5], CLIP).tolist() == [[0], [0]]


@pytest.mark.parametrize("key", ["source", "index"])
def test_a_lent_array_that_is_not_plain_memory_is_refused(key):
    good = arguments("take")
    array = good[key]
    shapes = [(ctypes.c_int64 * array.ndim)(*[n] * array.ndim) for n in (-1, 2**62)]
    faults = [{"device_type": 2}, {"lanes": 2}, {"bits": 4}, {"bits": 0}, {"ndim": 33}, {"ndim": -1}, {"data": None}]
    wrong = [Lent(array, **fault) for fault in (*faults, *[{"shape": shape} for shape in shapes])]
    for other in [*wrong, LentByALaterVersion(array)]:
        assert not kernels.readable([other], (Lent, LentByALaterVersion))
        with pytest.raises(ValueError):
            kernels.take(*(good | {key: other}).values())


def test_lent_floats_are_no_index():
    with pytest.raises(ValueError, match="expected integers"):
        kernels.extremes(Lent(np.zeros(2)))


def test_only_buffers_and_plain_arrays_of_the_named_types_are_readable():
    array = np.zeros(2, "c8")
    assert kernels.readable([], ()) and kernels.readable((array, Lent(array)), (Lent,))
    assert not kernels.readable([array, Lent(array)], ()) and not kernels.readable([None], (type(None),))
    for name, value in [("is_cpu", False), ("is_neg", lambda: True), ("is_conj", lambda: True), ("is_neg", None)]:
        lent = Lent(array)
        setattr(lent, name, value)
        assert not kernels.readable([lent], (Lent,))
    for wrong in [(3, ()), ([], [Lent]), ([],)]:
        with pytest.raises(TypeError):
            kernels.readable(*wrong)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 7), (1,) * 20, (3, 2**19 + 1), (2**23 + 1,)])
def test_a_result_is_handed_over_in_aligned_memory_for_its_whole_shape(shape):
    class OneThread:
        def threads(self):
            return 1

    source = np.broadcast_to(np.float32(3), shape)
    plan = kernels.plan([], 0, True, (), None, None, False)
    assert same(taken_over(kernels.keep(OneThread(), plan, Lent(source), None, False)), source)


@pytest.mark.parametrize("extent", [-1, 2**58, 2**62, 2**63 - 1, 2**64, 1.5])
def test_a_result_of_an_impossible_shape_is_refused(extent):
    given = arguments("pack")
    with pytest.raises((ValueError, TypeError, OverflowError, MemoryError)):
        kernels.pack(*(given | {"source": Lent(given["source"]), "extent": extent}).values())
