"""Results, plans and memory are no larger than the valid data needs, and what is too large is refused."""

import itertools

import numpy as np
import pytest

import rfx
from benchmarks.growth import peak
from tests.support import modes

BOUNDS = [None, -9, -3, -1, 0, 1, 3, 9]


def test_a_slice_has_the_least_capacity_that_holds_it(array):
    x = rfx.from_padded(array(np.zeros((7, 6))), np.arange(7))
    for start, end in itertools.product(BOUNDS, BOUNDS):
        dim = rfx.slice(x, axis=x.dim("time"), start=start, end=end)[1]
        assert dim.capacity == max(len(range(n)[start:end]) for n in range(7)), (start, end)
    for start, size in itertools.product(BOUNDS, [0, 2, 9]):
        dim = rfx.slice(x, axis=x.dim("time"), start=start, size=size)[1]
        assert dim.capacity == max(len(range(n)[start:][:size]) for n in range(7)), (start, size)


def test_a_cache_of_the_last_steps_does_not_grow(eager):
    x = rfx.from_padded(eager.array(np.zeros((2, 8), np.int64)), [8, 0])
    time = x.dim("time")
    for step in range(1, 21):
        x, time = rfx.concat((x, time), (step, None))
        x, time = rfx.slice(x, axis=time, start=-8)
    assert tuple(x.raw_tensor.shape) == (2, 8) and x.to_list() == [list(range(13, 21))] * 2


@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.EAGER if mode.backend == "numpy"))
def test_packed_rows_need_no_memory_for_padding(mode):
    batch = rfx.Dim(4001, name="batch")
    time = rfx.Dim(rfx.convert_to_tensor([4000] + [1] * 4000, dims=[batch]), name="time")

    def run():
        packing = rfx.Packing([batch, time])
        return packing.reduce(rfx.cast(packing.position_ids, "float32"))

    with mode.active():
        sums, held = peak(run)
    assert sums.to_list() == [sum(range(4000))] + [0] * 4000 and held < 2e6  # a bool for each position is 16e6


LONG = 4000  # one sequence of so many rows among as many of one row: 16 million padded positions
SKEWED = np.array([1] * (LONG // 2) + [LONG] + [1] * (LONG // 2))
STEPS = np.concatenate([np.arange(length) for length in SKEWED])
OWNERS = np.arange(len(SKEWED)).repeat(SKEWED)


def skewed_dims(lengths):
    batch = rfx.Dim(len(SKEWED), name="batch")
    return batch, rfx.Dim(rfx.convert_to_tensor(lengths, dims=[batch]), name="time", capacity=LONG)


def coords(dims, **options):
    packing = rfx.Packing(dims, **options)
    return [packing.coords(dim).raw_tensor for dim in dims]


@pytest.mark.parametrize("time_major", [False, True])
def test_coords_need_no_memory_for_padding(eager, time_major):
    dims, wanted = skewed_dims(eager.array(SKEWED)), np.stack([OWNERS, STEPS])
    if time_major:
        dims, wanted = dims[::-1], wanted[::-1, np.lexsort(wanted)]
    found, held = peak(coords, dims)
    assert (np.stack([eager.numpy(raw) for raw in found]) == wanted).all() and held < 2e6


@pytest.mark.parametrize("capacity", [None, 70])
@pytest.mark.parametrize("beams", [(), (2,)])
def test_a_time_major_order_that_is_mostly_padding_moves_the_same_rows(mode, capacity, beams):
    lengths = np.array([1, 0, 30, 1, 2] + [0] * 145)
    values = np.random.default_rng(0).normal(size=(30, 150, *beams, 2))  # time comes first
    valid = np.broadcast_to((np.arange(30)[:, None] < lengths).reshape(30, 150, *[1] * len(beams)), values.shape[:-1])

    def run(raw, lengths):
        batch, *rest = [rfx.Dim(size) for size in values.shape[1:]]
        dims = [rfx.Dim(rfx.convert_to_tensor(lengths, dims=[batch]), capacity=30), batch, *rest[:-1]]
        rows, dim = rfx.pack_padded(rfx.convert_to_tensor(raw, dims=[*dims, rest[-1]]), dims=dims, capacity=capacity)
        return [rows.raw_tensor, rfx.pad_packed(rows, in_dim=dim, dims=dims).raw_tensor]

    rows, padded = mode.run(run, [values, lengths])
    assert (rows[: valid.sum()] == values[valid]).all() and not rows[valid.sum() :].any()
    assert (padded == values * valid[..., None]).all()


def running_sums(rows, lengths):
    packing = rfx.Packing(skewed_dims(lengths), capacity=2 * LONG)
    x = rfx.convert_to_tensor(rows, dims=[packing.dim, rfx.Dim(rows.shape[1])])
    return rfx.cumsum(x, axis=packing).raw_tensor


def test_running_sums_of_packed_rows_take_a_few_copies_of_them():
    rows = np.ones((2 * LONG, 64), np.float32)
    with modes.Mode("numpy-portable", kernels=False).active():
        sums, held = peak(running_sums, rows, SKEWED)
    assert (sums == STEPS[:, None] + 1).all() and held < 25 * rows.nbytes  # NumPy sums a table in float64


@pytest.mark.jax
def test_nothing_that_is_jitted_has_the_size_of_the_padding():
    import jax

    def run(rows, lengths):
        gradient = jax.grad(lambda rows: running_sums(rows, lengths).sum())(rows)
        return gradient, *coords(skewed_dims(lengths), capacity=2 * LONG)

    inputs = modes.JAX.arrays([np.ones((2 * LONG, 64), np.float32), SKEWED])
    compiled = jax.jit(run).lower(*inputs).compile()
    gradient, owners, steps = compiled(*inputs)
    assert (gradient == (SKEWED[OWNERS] - STEPS)[:, None]).all() and (owners == OWNERS).all() and (steps == STEPS).all()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * inputs[0].nbytes


@pytest.mark.parametrize("options", [{}, {"pad_value": 1}, {"ceil_mode": True, "pad_value": 1}], ids=str)
def test_a_window_that_fits_no_sequence_takes_no_memory(eager, options):
    x = rfx.from_padded(eager.array([[1.0, 2.0], [3.0, 0.0]]), [2, 1])
    y, *dims = rfx.window(x, axis=x.dim("time"), size=2**33, **options)
    assert tuple(y.raw_tensor.shape) == (2, 0, 2**33) and y.to_list() == [[], []]
    assert rfx.overlap_add(y, dims=dims, out_dim=x.dim("time")).to_list() == [[0, 0], [0]]


def test_hundreds_of_sources_are_joined(eager):
    x = rfx.from_padded(eager.array([[1, 2], [3, 9]]), [2, 1])
    assert rfx.concat(*[(x + i, x.dim("time")) for i in range(300)])[0].to_list()[1] == list(range(3, 303))


HUGE = {
    "pack_padded": lambda x, b, t, f: rfx.pack_padded(x, dims=[b, t]),
    "masked_select": lambda x, b, t, f: rfx.masked_select(x, mask=rfx.sequence_mask(t), dims=[t]),
    "Packing.pack": lambda x, b, t, f: rfx.Packing([b, t]).pack(x),
    "gather": lambda x, b, t, f: rfx.gather(x, indices=rfx.range_over_dim(t), axis=t),
    "scatter": lambda x, b, t, f: rfx.scatter(x, indices=rfx.range_over_dim(t), indices_dim=t, out_dim=t),
    "copy_masked": lambda x, b, t, f: x.copy_masked(0),
    "softmax": lambda x, b, t, f: rfx.softmax(x, axis=t),
    "cumsum": lambda x, b, t, f: rfx.cumsum(x, spatial_dim=t),
    "reverse_sequence": lambda x, b, t, f: rfx.reverse_sequence(x, axis=t),
    "shift_left": lambda x, b, t, f: rfx.shift_left(x, axis=t, pad_value=0),
    "slice": lambda x, b, t, f: rfx.slice(x, axis=t, start=1),
    "concat": lambda x, b, t, f: rfx.concat((x, t), (1, None)),
    "add": lambda x, b, t, f: x + 1,
    "neg": lambda x, b, t, f: -x,
    "cast": lambda x, b, t, f: rfx.cast(x, "int64"),
    "where": lambda x, b, t, f: rfx.where(rfx.sequence_mask(t), x, 0),
    "clip_by_value": lambda x, b, t, f: rfx.clip_by_value(x, 0, 1),
    "apply": lambda x, b, t, f: rfx.apply(abs, x),
}


@pytest.mark.parametrize("op", HUGE)
@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.EAGER if mode.backend != "tf"))
def test_a_result_that_no_machine_holds_is_refused(mode, op):
    shape, one = (2, 1024, 2**28), mode.array(np.float32(1))  # a view that takes no memory, which TensorFlow lacks
    x = rfx.from_padded(np.broadcast_to(one, shape) if mode.backend == "numpy" else one.expand(shape), [1024, 1000])
    with mode.active(), pytest.raises(ValueError, match=f"{op}: a result over .* more than 256 GiB"):
        HUGE[op](x, *x.dims)
