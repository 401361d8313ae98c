"""The C kernels against plain loops, on awkward and on wrong input. NumPy only, so that it runs under sanitizers."""

import ctypes
import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rfx._backend import NUMPY
from rfx._native import CLIP, HOLES, STRICT

import rfx
from rfx import _kernels as kernels
from rfx import _native

WILD = [-1, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
LAYOUTS = ["plain", "fortran", "spaced", "reversed", "broadcast", "unaligned", "read_only"]
THREADS = [1, 2, 3, 7]
JUNK = 0xA5  # what a result holds beforehand, so that a byte which is never written shows


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.setattr(_native, "kernels", kernels)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise(rng, shape, dtype):
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()


def blank(shape, dtype):
    result = np.empty(shape, dtype)
    result.reshape(-1).view(np.uint8)[:] = JUNK
    return result


def same(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def laid_out(array, layout):
    """The array in another memory layout. Only "broadcast" changes its values."""
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "spaced":
        wide = np.zeros([max(0, 2 * n - 1) for n in array.shape], array.dtype)
        view = wide[(slice(None, None, 2),) * array.ndim]
    elif layout == "reversed":
        view = np.flip(np.empty_like(array))
    elif layout == "unaligned":
        view = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    elif layout == "broadcast":
        return np.broadcast_to(array[..., :1].copy(), array.shape)
    else:
        view = np.empty_like(array)
    view[...] = array
    view.flags.writeable = layout != "read_only"
    return view


def byte_mask(rng, shape, share=0.5):
    """A bool array whose True entries are any byte but 0."""
    return (rng.integers(1, 256, shape, np.uint8) * (rng.random(shape) < share)).astype(np.uint8).view(bool)


def chosen(lines, width, lengths, mask):
    """For each line, the positions that are selected."""
    flags = [[1] * width] * lines if mask is None else mask.view(np.uint8).tolist()
    return [[t for t in range(width if lengths is None else lengths[i]) if flags[i][t]] for i in range(lines)]


def planned(groups, lines, width, lengths=None, mask=None):
    runs, totals = blank((lines, 2), np.int64), blank(groups, np.int64)
    return runs, totals, kernels.plan(runs, totals, lengths, mask, width)


def check_pack_and_pad(source, groups, lengths, mask, fill=None, threads=(1,), spare=1):
    """Plan, pack and pad a source ``[lines, width, row...]``."""
    lines, width, *row = source.shape
    positions, per_group = chosen(lines, width, lengths, mask), lines // max(groups, 1)
    starts, ends = [], [0] * groups
    for line, picks in enumerate(positions):
        starts.append(ends[line // per_group])
        ends[line // per_group] += len(picks)
    runs, totals, largest = planned(groups, lines, width, lengths, mask)
    assert runs.tolist() == [[start, len(picks)] for start, picks in zip(starts, positions)]
    assert (totals.tolist(), largest) == (ends, max(ends, default=0))

    extent = largest + spare
    packed, padded = np.zeros((groups, extent, *row), source.dtype), np.zeros(source.shape, source.dtype)
    if fill is not None:
        packed[...] = padded[...] = fill
    for line, (start, picks) in enumerate(zip(starts, positions)):
        packed[line // per_group, start : start + len(picks)] = padded[line, picks] = source[line, picks]
    for count in threads:
        result = blank(packed.shape, source.dtype)
        kernels.pack(result, source, 1, extent, runs, totals, mask, fill, count)
        assert same(result, packed)
        result = blank(padded.shape, source.dtype)
        kernels.pad(result, packed, 1, width, runs, totals, mask, fill, count)
        assert same(result, padded)


def check_take(source, index, limits, counts, mode, threads=(1,)):
    lines, width, *row = source.shape
    expected, refused = np.zeros((*index.shape, *row), source.dtype), False
    for line in range(lines):
        limit, places, picks = width if limits is None else int(limits[line]), [], []
        for j, i in enumerate(index[line, : None if counts is None else counts[line]].tolist()):
            i = min(max(i, 0), limit - 1) if mode == CLIP else i
            if 0 <= i < limit:
                places.append(j), picks.append(i)
            elif mode == STRICT:
                refused = True
        expected[line, places] = source[line, picks]
    for count in threads:
        result = blank(expected.shape, source.dtype)
        assert kernels.take(result, source, 1, index, limits, counts, mode, count) == -refused
        assert same(result, expected)


def check_every_move(rng, source, groups=1):
    lines, width = source.shape[:2]
    lengths, fill = rng.integers(0, width + 1, lines), noise(rng, (), source.dtype)
    for mask, value in itertools.product([None, byte_mask(rng, (lines, width))], [None, fill]):
        check_pack_and_pad(source, groups, lengths, mask, value)
    for mode in (STRICT, CLIP, HOLES):
        check_take(source, rng.integers(-2, width + 2, (lines, 5)), lengths, rng.integers(0, 6, lines), mode)


# Values


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "S3", "V16"])
def test_rows_of_every_size_move_exactly(rng, dtype):
    for items in [*range(18), 31, 32, 33, 64, 65, 1100]:
        check_every_move(rng, noise(rng, (4, 9, items), dtype), groups=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row", [(), (1,), (3,), (2, 1, 3)])
def test_sources_of_every_layout_move_exactly(rng, layout, row):
    for dtype in ["u1", "u2", "u4", "u8", "V16"]:
        check_every_move(rng, laid_out(noise(rng, (4, 7, *row), dtype), layout), groups=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pad_reads_packed_rows_of_every_layout(rng, layout):
    mask = np.array([[1, 0, 1], [0, 1, 1]], bool)
    for row, given in itertools.product([(), (3,), (2, 2)], [None, mask]):
        source = laid_out(noise(rng, (2, 2, *row), "u4"), layout)
        runs, totals, _ = planned(2, 2, 3, np.array([2, 2]) if given is None else None, given)
        expected, result = np.zeros((2, 3, *row), "u4"), blank((2, 3, *row), "u4")
        for line, picks in enumerate(chosen(2, 3, [2, 2] if given is None else None, given)):
            expected[line, picks] = source[line]
        kernels.pad(result, source, 1, 3, runs, totals, given, None, 1)
        assert same(result, expected)


def test_lines_may_span_several_axes_in_any_order(rng):
    for order in itertools.permutations(range(4)):
        source = noise(rng, (2, 3, 4, 5), "u2").transpose(order)
        lines, width = source.size // source.shape[3], source.shape[3]
        runs, totals, largest = planned(1, lines, width)
        result = blank(largest, "u2")
        kernels.pack(result, source, 3, largest, runs, totals, None, None, 1)
        assert result.tolist() == [source[index] for index in np.ndindex(source.shape)]


@pytest.mark.parametrize("shape", list(itertools.product([0, 2], repeat=3)))
def test_any_extent_may_be_zero(rng, shape):
    for groups in [1, 2] if shape[0] else [0, 1, 2]:
        check_every_move(rng, noise(rng, shape, "u4"), groups)


@pytest.mark.parametrize("share", [0, 0.03, 0.5, 0.97, 1])
def test_masks_of_every_density_and_width_count_any_nonzero_byte(rng, share):
    for width, row in itertools.product([1, 7, 8, 9, 63, 64, 65, 239, 240, 241, 256, 1000], [(), (3,)]):
        source, mask = noise(rng, (2, width, *row), "u4"), byte_mask(rng, (2, width), share)
        check_pack_and_pad(source, 1, None, mask, spare=0)
        check_pack_and_pad(source, 2, rng.integers(0, width + 1, 2), mask, spare=0)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("layout", ["plain", "unaligned", "read_only"])
def test_lengths_and_indices_may_be_narrow_or_unaligned(rng, dtype, layout):
    source = noise(rng, (3, 4), "u8")
    lengths, index = (laid_out(np.array(x, dtype), layout) for x in ([4, 0, 2], [[3, -1, 0, 9]] * 3))
    check_pack_and_pad(source, 1, lengths, None)
    check_take(source, index, lengths, lengths, CLIP)


@pytest.mark.parametrize("mode", [STRICT, CLIP, HOLES])
@pytest.mark.parametrize("row", [(), (3,), (0,)])
def test_take_survives_wild_indices(rng, mode, row):
    source, index = noise(rng, (3, 4, *row), "u4"), np.array([[1, 4, *WILD]] * 3)
    check_take(source, index, None, None, mode)
    check_take(source, index, np.array([4, 0, 2]), None, mode)
    check_take(source, index, None, np.array([1, 0, 1]), mode)  # here they are all padding


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_add_sums_in_order_and_passes_over_wild_indices(rng, dtype):
    for rows, columns, count in [(5, 3, 40), (0, 3, 9), (5, 0, 9), (1, 1, 9), (2, 1024, 2000), (301, 1024, 2000)]:
        source, index = rng.random((count, columns), dtype), rng.integers(-1, rows + 1, count)
        index[: len(WILD)] = WILD
        expected = np.zeros((rows, columns), dtype)
        for j, i in enumerate(index.tolist()):
            if 0 <= i < rows:
                expected[i] += source[j]
        for threads in THREADS:
            result = np.zeros((rows, columns), dtype)
            kernels.add(result, source, index, threads)
            assert same(result, expected)


# Wrong arguments


@pytest.mark.parametrize("length", [5, *WILD])
def test_plan_refuses_a_length_outside_its_line(length):
    for mask in [None, np.ones((2, 4), bool)]:
        assert planned(1, 2, 4, np.array([1, length]), mask)[2] == -1


@pytest.mark.parametrize("value", [5, *WILD])
def test_take_refuses_a_limit_or_count_outside_its_line(value):
    source, index, bad = np.zeros((2, 4)), np.zeros((2, 4), np.int64), np.array([1, value])
    for mode, (limits, counts) in itertools.product([STRICT, CLIP, HOLES], [(bad, None), (None, bad)]):
        assert kernels.take(np.empty((2, 4)), source, 1, index, limits, counts, mode, 1) == -1


def arguments(name):
    """A correct call of a kernel, as a dict in the order of its arguments."""
    mask, lengths, index = np.ones((2, 4), bool), np.array([3, 2]), np.zeros((2, 3), np.int64)
    runs, totals, _ = planned(1, 2, 4, lengths, mask)
    padded, packed = np.ones((2, 4, 3), "f4"), np.ones((1, 5, 3), "f4")
    plan = dict(runs=runs, totals=totals, mask=mask, fill=np.array(7, "f4"), threads=1)
    return {
        "plan": dict(runs=runs, totals=totals, lengths=lengths, mask=mask, width=4),
        "pack": dict(result=packed, source=padded, axis=1, extent=5, **plan),
        "pad": dict(result=padded, source=packed, axis=1, width=4, **plan),
        "take": dict(result=np.ones((2, 3, 3), "f4"), source=padded, axis=1, index=index)
        | dict(limits=lengths, counts=lengths, mode=CLIP, threads=1),
        "add": dict(result=np.zeros((4, 3), "f4"), source=np.ones((6, 3), "f4"), index=index, threads=1),
    }[name]


KERNELS = ["plan", "pack", "pad", "take", "add"]


def test_every_kernel_is_tested_here():
    assert sorted([*KERNELS, "empty"]) == [name for name in dir(kernels) if not name.startswith("_")]


@pytest.mark.parametrize("name", ["pack", "pad"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_run_outside_the_packed_rows_is_refused(name, masked):
    for field, value in itertools.product([0, 1], [4, 6, *WILD]):
        given = arguments(name) | ({} if masked else {"mask": None})
        given["runs"][1, field] = value
        with pytest.raises(ValueError, match="outside the packed rows"):
            getattr(kernels, name)(*given.values())


@pytest.mark.parametrize("total", [6, *WILD])
def test_a_total_outside_the_packed_rows_is_refused(total):
    with pytest.raises(ValueError, match="outside the packed rows"):
        kernels.pack(*(arguments("pack") | {"totals": np.array([total])}).values())


@pytest.mark.parametrize("name", KERNELS)
def test_buffers_that_do_not_fit_together_are_refused(name):
    call, good = getattr(kernels, name), arguments(name)
    assert call(*good.values()) >= 0
    for key, value in good.items():
        if key in ("axis", "extent", "width"):
            wrong = [value + 2, *WILD]
        elif isinstance(value, np.ndarray):
            wrong = [np.zeros(value.nbytes + 1, "u1"), "text", 3]
            wrong += [value.ravel()[1:].copy(), np.zeros(value.size + 1, value.dtype)] if key != "totals" else []
            wrong += [None] if key in ("result", "source", "runs", "totals", "index") else []
        else:
            continue
        for other in wrong:
            with pytest.raises((ValueError, TypeError)):
                call(*(good | {key: other}).values())


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("layout", ["read_only", "spaced", "reversed"])
def test_a_result_that_is_read_only_or_strided_is_refused(name, layout):
    given = arguments(name)
    key = next(iter(given))
    given[key] = laid_out(given[key], layout)
    before = given[key].copy()
    with pytest.raises(ValueError):
        getattr(kernels, name)(*given.values())
    assert same(given[key], before)


@pytest.mark.parametrize("name", KERNELS)
def test_no_call_keeps_a_buffer(name):
    given = arguments(name)
    arrays = [value for value in given.values() if isinstance(value, np.ndarray)]
    before = [sys.getrefcount(array) for array in arrays]
    getattr(kernels, name)(*given.values())
    for key in given:
        with pytest.raises(TypeError):
            getattr(kernels, name)(*(given | {key: "text"}).values())
    assert [sys.getrefcount(array) for array in arrays] == before


@pytest.mark.parametrize("name", KERNELS)
def test_random_wrong_arguments_write_nothing_outside_the_result(name):
    draw, outcomes = random.Random(0), set()

    def spoiled(value):
        if not isinstance(value, np.ndarray):
            return draw.choice([0, 1, 2, 3, 4, 5, *WILD])
        if value.dtype.kind in "ib" and draw.random() < 0.6:
            values = [draw.choice([0, 0, 1, 1, 2, 2, 3, 4, 5, draw.choice(WILD)]) for _ in range(value.size)]
            return np.array(values).astype(value.dtype).reshape(value.shape)
        shape = [draw.choice([n, n, n, 0, 1, n + 1]) for n in value.shape][draw.random() < 0.1 :]
        array = np.ones(shape, draw.choice([value.dtype, value.dtype, "u1", "i2", "i4", "i8"]))
        return laid_out(array, draw.choice(LAYOUTS)) if array.ndim else array

    for _ in range(1500):
        given = arguments(name)
        first, *others = given
        guarded = blank(given[first].size + 16, given[first].dtype)
        given[first] = guarded[8:-8].reshape(given[first].shape)
        given[first][...] = 0
        for key in draw.sample(others, draw.randint(1, 2)):
            given[key] = spoiled(given[key])
        try:
            getattr(kernels, name)(*given.values())
            outcomes.add("ran")
        except ValueError:
            outcomes.add("refused")
        assert set(guarded[:8].tobytes() + guarded[-8:].tobytes()) == {JUNK}
    assert outcomes == {"ran", "refused"}


def test_a_buffer_that_gives_no_strides_is_refused():
    with pytest.raises(ValueError, match="no strides"):
        kernels.take(np.empty(1, "i4"), (ctypes.c_int32 * 4)(), 0, np.array([1]), None, None, STRICT, 1)


def test_offsets_beyond_32_bits_are_exact():
    source = np.zeros((3, 2**31 + 8), np.uint8)  # pages that are never touched take no memory
    source[2, -1], source[2, 0] = 7, 9
    result, index = blank((3, 2), np.uint8), np.array([[source.shape[1] - 1, 0]] * 3)
    assert kernels.take(result, source, 1, index, None, None, STRICT, 1) == 0
    assert result.tolist() == [[0, 0], [0, 0], [7, 9]]
    runs, totals, _ = planned(1, 3, source.shape[1], np.array([0, 1, 1]))
    kernels.pack(result[0], source, 1, 2, runs, totals, None, None, 1)
    assert result[0].tolist() == [0, 9]


# DLPack's C exchange table, by which torch's tensors come and go. A stand-in brings that code under the sanitizers.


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
        self.array, self.tensor = array, DLTensor(**fields | changes)


class LentByALaterVersion(Lent):
    __dlpack_c_exchange_api__, _kept_alive = exchange_table(2)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("changes", [{}, {"strides": None}])
def test_every_argument_may_be_lent(name, changes):
    expected, given = arguments(name), arguments(name)
    first = next(iter(given))
    expected[first][...] = given[first][...] = 0
    lent = [Lent(value, **changes) if isinstance(value, np.ndarray) else value for value in given.values()]
    assert getattr(kernels, name)(*lent) == getattr(kernels, name)(*expected.values())
    assert same(given[first], expected[first]) and given[first].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lent_sources_of_every_layout_move_exactly(rng, layout):
    source, result = laid_out(noise(rng, (2, 4, 3), "u2"), layout), blank((2, 2, 3), "u2")
    assert kernels.take(result, Lent(source), 1, np.array([[3, 0]] * 2), None, None, STRICT, 1) == 0
    assert result.tolist() == [[line[3], line[0]] for line in source.tolist()]


def test_a_lent_array_without_items_needs_no_memory():
    source, result = Lent(np.zeros((2, 0), "u4"), data=None), blank((2, 1), "u4")
    assert kernels.take(result, source, 1, np.array([[0], [5]]), None, None, CLIP, 1) == 0
    assert result.tolist() == [[0], [0]]


@pytest.mark.parametrize("key", ["result", "source", "index"])
def test_a_lent_array_that_is_not_plain_memory_is_refused(key):
    good = arguments("take")
    array = good[key]
    shapes = [(ctypes.c_int64 * array.ndim)(*[n] * array.ndim) for n in (-1, 2**62)]
    faults = [{"device_type": 2}, {"lanes": 2}, {"bits": 4}, {"bits": 0}, {"ndim": 33}, {"data": None}]
    wrong = [Lent(array, **fault) for fault in (*faults, *[{"shape": shape} for shape in shapes])]
    wrong += [LentByALaterVersion(array), *([] if key == "source" else [Lent(laid_out(array, "spaced"))])]
    for other in wrong:
        with pytest.raises(ValueError):
            kernels.take(*(good | {key: other}).values())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 7), (1,) * 32, (3, 2**19 + 1)])
def test_empty_hands_over_aligned_memory_for_the_whole_shape(shape):
    owned = kernels.empty(shape, Lent(np.zeros(1, "f4"), code=2))
    made, expected = owned.tensor, np.empty([max(n, 1) for n in shape], "u1")
    assert (made.shape[: made.ndim], made.strides[: made.ndim]) == (list(shape), list(expected.strides))
    assert (made.code, made.bits, made.device_type, made.offset, made.data % 64) == (2, 32, 1, 0, 0)
    ctypes.memset(made.data, 1, 4 * int(np.prod(shape)))
    owned.release(ctypes.addressof(owned))


@pytest.mark.parametrize(
    "shape", [(-1,), (0, -1), (2**62,), (2**32, 2**32), (0, 2**62, 4), (2**64,), (1,) * 33, (1.5,), ("a", 2), [2]]
)
def test_empty_refuses_an_impossible_shape(shape):
    with pytest.raises((ValueError, TypeError, OverflowError)):
        kernels.empty(shape, Lent(np.zeros(1, "f4")))


# Threads. A result of less than 1 MiB per thread is moved by fewer.


@pytest.mark.parametrize(
    ("lines", "width", "row", "groups"),
    [(1, 300_001, (), 1), (3, 100_003, (), 3), (2, 9001, (65,), 1), (3, 2, (300_000,), 1), (600, 40, (64,), 4)],
)
@pytest.mark.parametrize("masked", [False, True])
def test_every_thread_count_gives_the_same_result(rng, lines, width, row, groups, masked):
    source = noise(rng, (lines, width, *row), "u8")
    lengths, mask = rng.integers(width * 0.95, width + 1, lines), byte_mask(rng, (lines, width), 0.95)
    assert source.nbytes * 0.89 > 2 << 20
    check_pack_and_pad(source, groups, lengths, mask if masked else None, noise(rng, (), "u8"), THREADS)
    index = rng.integers(-2, width + 2, (lines, width))
    check_take(source, index, lengths, lengths[::-1].copy(), CLIP if masked else STRICT, THREADS)


def test_absurd_thread_counts_are_limited(rng):
    check_pack_and_pad(noise(rng, (3, 500, 300), "u8"), 1, np.array([500, 0, 490]), None, threads=[0, 1000, *WILD])


def test_a_bad_run_is_refused_whichever_thread_meets_it():
    source = np.zeros((64, 16, 1024))
    for line in [0, 31, 63]:
        runs, totals, largest = planned(1, 64, 16)
        runs[line, 0] = largest
        with pytest.raises(ValueError, match="outside the packed rows"):
            kernels.pack(np.empty_like(source), source, 1, largest, runs, totals, None, None, 4)


def threaded_round_trip(seed):
    rng = np.random.default_rng(seed)
    source, mask = noise(rng, (8, 64, 1024), "u8"), byte_mask(rng, (8, 64), 0.9)
    check_pack_and_pad(source, 2, None, mask, threads=[3, 3])
    return seed


def test_several_python_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(threaded_round_trip, range(8))) == list(range(8))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_after_a_fork():
    threaded_round_trip(0)
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)  # a deadlock fails the test instead of hanging it
            status = threaded_round_trip(0)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_mask_that_changes_during_a_move_never_leads_outside_the_result():
    mask, source, done = np.zeros((4, 50_000), bool), np.ones((4, 50_000, 3), "u8"), threading.Event()
    mask[:, ::2] = True
    runs, totals, largest = planned(1, 4, 50_000, None, mask)

    def flip():
        for value in itertools.takewhile(lambda _: not done.wait(1e-4), itertools.cycle([True, False])):
            mask[...] = value

    thread = threading.Thread(target=flip)
    thread.start()
    try:
        for rows in [source, source[..., :1]] * 5:
            packed, padded = np.zeros((largest + 2, rows.shape[2]), "u8"), np.zeros((6, *rows.shape[1:]), "u8")
            kernels.pack(packed[1:-1], rows, 1, largest, runs, totals, mask, None, 2)
            kernels.pad(padded[1:-1], packed[1:-1], 0, 50_000, runs, totals, mask, np.array(1, "u8"), 2)
            assert not (packed[[0, -1]].any() or padded[[0, -1]].any())
    finally:
        done.set()
        thread.join()


# Through the public ops. A lone Tensor may take a shortcut, and a dict takes the general path.


@pytest.fixture(params=["tensor", "dict"])
def call(request):
    def call(op, x, **options):
        if request.param == "tensor":
            return op(x, **options)
        result = op({"x": x}, **options)
        return (result[0]["x"], result[1]) if isinstance(result, tuple) else result["x"]

    return call


def check_public_ops(call, raw, lengths, flags, index):
    x = rfx.from_padded(raw, lengths)
    batch, time = dims = x.dims[:2]
    rows = [raw[i, :n].tolist() for i, n in enumerate(lengths.tolist())]
    packed, frames = call(rfx.pack_padded, x, dims=dims)
    assert packed.to_list() == [row for sequence in rows for row in sequence]
    assert call(rfx.pad_packed, packed, in_dim=frames, dims=dims).to_list() == rows

    mask, picks = rfx.convert_to_tensor(flags, dims=dims), chosen(*flags.shape, lengths, flags)
    selected, kept = call(rfx.masked_select, x, mask=mask, dims=[time])
    assert selected.to_list() == [[sequence[t] for t in own] for sequence, own in zip(rows, picks)]
    zero = np.zeros(raw.shape[2:], raw.dtype).tolist()
    assert call(rfx.masked_scatter, selected, mask=mask, dims=[time], in_dim=kept).to_list() == [
        [row if t in own else zero for t, row in enumerate(sequence)] for sequence, own in zip(rows, map(set, picks))
    ]

    indices = rfx.convert_to_tensor(index, dims=[batch, rfx.Dim(index.shape[1])])
    assert call(rfx.gather, x, indices=indices, axis=time, clip_to_valid=True).to_list() == [
        [sequence[min(max(i, 0), len(sequence) - 1)] if sequence else zero for i in own]
        for sequence, own in zip(rows, index.tolist())
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 3), (0, 5), (3, 0, 2), (3, 5, 0)])
def test_ops_take_every_layout_of_data_lengths_masks_and_indices(rng, call, layout, shape):
    arrays = noise(rng, shape, "i4"), rng.integers(0, shape[1] + 1, shape[0]), byte_mask(rng, shape[:2])
    index = np.tile([1, 0, 4, *WILD], (shape[0], 1))
    check_public_ops(call, *[laid_out(array, layout) for array in (*arrays, index)])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "u8", ">i4", ">i8"])
def test_ops_take_lengths_and_indices_of_every_integer_dtype(rng, call, dtype):
    index = np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]] * 3, dtype)
    check_public_ops(call, noise(rng, (3, 5), "i2"), np.array([5, 0, 2], dtype), byte_mask(rng, (3, 5)), index)


@pytest.mark.parametrize("dtype", [object, "T", "U30", "M8[s]", "i4,O"])
def test_values_that_hold_references_or_have_no_buffer_format_move(rng, call, dtype):
    raw = (np.arange(15).reshape(3, 5) + 10**9).astype(dtype)
    check_public_ops(call, raw, np.array([5, 0, 2]), byte_mask(rng, (3, 5)), np.array([[0, 9]] * 3))


def test_ops_follow_the_backends_thread_count(rng, call, monkeypatch):
    asked = []
    monkeypatch.setattr(type(NUMPY), "threads", lambda self: asked.append(3) or 3)
    raw = noise(rng, (3, 40), "S65536")
    check_public_ops(call, raw, np.array([40, 0, 33]), byte_mask(rng, (3, 40), 0.9), rng.integers(0, 40, (3, 30)))
    assert asked


@pytest.mark.parametrize("index", [2, 3, *WILD])
def test_gather_refuses_a_wild_index(call, index):
    x = rfx.from_padded(np.ones((2, 3)), [3, 2])
    indices = rfx.convert_to_tensor(np.array([[0], [index]]), dims=[x.dim("batch"), rfx.Dim(1)])
    with pytest.raises(IndexError, match=f"gather: the index {index} "):
        call(rfx.gather, x, indices=indices, axis=x.dim("time"))


@pytest.mark.parametrize("length", [4, *WILD])
def test_lengths_changed_in_place_never_lead_outside_the_array(call, length):
    lengths = np.array([3, 2])
    x = rfx.from_padded(np.arange(1, 7).reshape(2, 3), lengths)
    batch, time = x.dims
    mask, indices = x > 0, rfx.convert_to_tensor(np.array([[0], [2**40]]), dims=[batch, rfx.Dim(1)])
    packed, frames = rfx.pack_padded(x, dims=x.dims)
    lengths[1] = length
    for op, source, options in [
        (rfx.pack_padded, x, {}),
        (rfx.masked_select, x, {"mask": mask}),
        (rfx.pad_packed, packed, {"in_dim": frames}),
        (rfx.masked_scatter, packed, {"mask": mask, "in_dim": frames}),
    ]:
        with pytest.raises(ValueError, match="changed in place"):
            call(op, source, dims=x.dims, **options)
    assert call(rfx.gather, x, indices=indices, axis=time, clip_to_valid=True).to_list() == [[1], [6 * (length > 0)]]


def test_lengths_changed_within_range_no_longer_match_the_packed_rows(call):
    lengths = np.array([3, 1])
    x = rfx.from_padded(np.ones((2, 3)), lengths)
    packed, frames = rfx.pack_padded(x, dims=x.dims)
    lengths[1] = 3
    with pytest.raises(ValueError, match="give 6 positions.* has 4"):
        call(rfx.pad_packed, packed, in_dim=frames, dims=x.dims)


@pytest.mark.parametrize("length", WILD)
def test_a_wild_length_in_padding_is_never_used(call, length):
    batch = rfx.Dim(2, name="batch")
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch]), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[1, 2], [2, length]], dims=[batch, hyps]), name="time")
    x = rfx.convert_to_tensor(np.arange(8).reshape(2, 2, 2), dims=[batch, hyps, time])
    packed, frames = call(rfx.pack_padded, x, dims=x.dims)
    assert packed.to_list() == [0, 2, 3, 4, 5]
    assert call(rfx.pad_packed, packed, in_dim=frames, dims=x.dims).to_list() == [[[0], [2, 3]], [[4, 5]]]
