"""Results, plans and memory are no larger than the valid data needs, and what is too large is refused."""

import itertools
import tracemalloc

import numpy as np
import pytest

import rfx
from tests import modes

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
    with mode.active():
        tracemalloc.start()
        try:
            packing = rfx.Packing([batch, time])
            positions = packing.position_ids
            sums = packing.reduce(rfx.cast(positions, "float32"))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sums.to_list() == [sum(range(4000))] + [0] * 4000 and peak < 2e6  # a bool for each position is 16e6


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
