"""pack, pad, keep, copy, join and take move bytes exactly."""

import itertools

import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP, FROM_END, MIRROR, STRICT
from tests.engines.kernels.checks import check_copy, check_every_move, check_join, check_pack_pad_and_keep, check_take
from tests.engines.kernels.helpers import HOST, LAYOUTS, WILD, Plan, byte_mask, laid_out, noise, ragged, same


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "S3", "V16"])
def test_rows_of_every_size_move_exactly(rng, dtype):
    for items in [*range(18), 31, 32, 33, 64, 65, 1100]:
        check_every_move(rng, noise(rng, (2, 2, 9, items), dtype), 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row", [(), (1,), (3,), (2, 1, 3)])
def test_sources_of_every_layout_move_exactly(rng, layout, row):
    for dtype in ["u1", "u2", "u4", "u8", "V16"]:
        check_every_move(rng, laid_out(noise(rng, (2, 3, 7, *row), dtype), layout), 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pad_reads_packed_rows_of_every_layout(rng, layout):
    plans = [Plan([2, 2], 3, 1), Plan([3, 3], 3, 1, np.array([[1, 0, 1], [0, 1, 1]], bool))]
    for row, plan in itertools.product([(), (3,), (2, 2)], plans):
        source, expected = laid_out(noise(rng, (2, 2, *row), "u4"), layout), np.zeros((2, 3, *row), "u4")
        expected[plan.valid] = source.reshape(4, *row)
        assert same(kernels.pad(HOST, plan.handle, source, None, None, None, None), expected)


def test_lines_may_span_several_axes_in_any_order(rng):
    source = noise(rng, (2, 3, 4, 5), "u2")
    for axes in itertools.permutations(range(4)):
        arranged = source.transpose(axes)
        plan = kernels.plan(list(arranged.shape), 0, False, (), None, None, False)
        result = kernels.pack(HOST, plan, source, axes, source.size, None)
        assert result.tolist() == [arranged[index] for index in np.ndindex(arranged.shape)]


def test_an_axis_that_an_array_lacks_is_broadcast():
    plan, row = Plan([2, 3], 3, 0, np.array([[0, 1, 1], [1, 0, 1]], bool)).handle, np.array([4, 5, 6])
    assert kernels.pack(HOST, plan, row, (-1, 0), 3, None).tolist() == [5, 4, 6]
    assert kernels.pad(HOST, plan, row, None, None, np.array([8, 9]), (0, -1)).tolist() == [[8, 4, 0], [5, 9, 6]]


@pytest.mark.parametrize("shape", list(itertools.product([0, 2], repeat=4)))
def test_any_extent_may_be_zero(rng, shape):
    for _ in range(3):
        check_every_move(rng, noise(rng, shape, "u4"), 3)


@pytest.mark.parametrize("share", [0, 0.03, 0.5, 0.97, 1])
def test_masks_of_every_density_and_width_count_any_nonzero_byte(rng, share):
    for width, row in itertools.product([1, 7, 8, 9, 63, 64, 65, 239, 240, 241, 256, 513, 1100], [(), (3,)]):
        source, mask = noise(rng, (2, width, *row), "u4"), byte_mask(rng, (2, width), share)
        full = Plan([width] * 2, width, 1)
        for plan in [Plan([width] * 2, width, 1, mask), ragged(rng, (2, width), 1, mask=mask)]:
            check_pack_pad_and_keep(source, plan, spare=0)
            check_take(source, full, plan, rng.integers(0, width, (2, width)), STRICT)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_indices_and_shifts_may_have_any_layout_and_integer_dtype(rng, dtype, layout):
    source, plan, info = noise(rng, (3, 4), "u8"), Plan([4, 0, 2], 4, 1), np.iinfo(dtype)
    index = laid_out(np.array([[3, info.min, 1, info.max]] * 3, dtype), layout)
    check_take(source, plan, Plan([4] * 3, 4, 1), index, CLIP)
    check_copy(source, plan, plan, laid_out(np.array([1, info.min, info.max], dtype), layout), 0)


@pytest.mark.parametrize("mode", [STRICT, CLIP, FROM_END, MIRROR])
@pytest.mark.parametrize("row", [(), (3,), (0,)])
def test_take_survives_wild_indices(rng, mode, row):
    source = noise(rng, (3, 4, *row), "u4")
    for wild in [4, -5, *WILD]:
        index = np.array([[-1 if mode == FROM_END else 1, wild]] * 3)
        for limits, counts in [([4] * 3, [2] * 3), ([4, 0, 2], [2] * 3), ([4] * 3, [1, 0, 1])]:
            check_take(source, Plan(limits, 4, 1), Plan(counts, 2, 1), index, mode)


@pytest.mark.parametrize("layout", [*LAYOUTS, "shared"])
def test_many_short_lines_of_a_group_take_their_own_rows(rng, layout):
    source, plan = noise(rng, (3, 9, 2), "u4"), Plan([9, 1, 5], 9, 1)
    lengths = np.array([[4] * 200 + [0] * 100, [0, 4, 4, 2, 0, 4] * 50, rng.choice([0, 1, 4, 4], 300)])
    index = rng.integers(0, 9, (3, 300, 4))
    index = np.broadcast_to(index[0], index.shape) if layout == "shared" else laid_out(index, layout)
    check_take(source, plan, Plan(lengths, 4, 1), index, CLIP)


def test_an_int_names_one_row_of_each_line():
    source, target = Plan([3, 1], 3, 1).handle, kernels.plan([2], 1, True, (), None, None, False)
    assert kernels.take(HOST, source, target, -1, None, FROM_END, np.arange(6).reshape(2, 3), None).tolist() == [2, 3]


@pytest.mark.parametrize("flips", range(4))
def test_copy_takes_every_shift(rng, flips):
    array, lengths = noise(rng, (25, 4, 2), "u2"), np.arange(25)
    for first in [*range(-6, 7), *WILD]:
        check_copy(array, Plan(lengths // 5, 4), Plan(lengths % 5, 5), first, flips, b"ab")


@pytest.mark.parametrize("middle", [(3,), (2, 3), (0,)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_axes_between_the_lines_and_the_width_share_their_lines_lengths(rng, middle, layout):
    array, plans = laid_out(noise(rng, (4, *middle, 5, 2), "u4"), layout), [ragged(rng, (4, 5)) for _ in range(2)]
    check_copy(array, *plans, rng.integers(-2, 3, 4), 1, None, len(middle))
    check_join([array, np.flip(array)], plans, 1, len(middle))


def test_join_takes_parts_of_one_row_and_more_parts_than_an_array_has_axes():
    lines, widthless = Plan([2, 0], 2, 1).handle, kernels.plan([2], 1, True, (), None, None, False)
    parts = ((lines, np.array([[1, 2], [9, 9]]), None), *[(widthless, np.array([i, -i]), None) for i in range(50)])
    target, _ = kernels.chain([part[0] for part in parts], None)
    assert kernels.join(HOST, target, parts, 0).tolist() == [[1, 2, *range(50)], [*range(0, -50, -1), 0, 0]]


def test_a_result_that_comes_zeroed_from_the_system_is_complete(rng):
    source = np.broadcast_to(noise(rng, (2, 9, 1), "u8"), (2, 9, 2**18))
    plan = Plan([3, 1], 9, 1, np.array([[1, 0, 1] * 3] * 2, bool))
    result = kernels.keep(HOST, plan.handle, source, None, False)
    assert result.nbytes > 2**25 and (result == np.where(plan.valid, source[..., 0], 0)[..., None]).all()


def test_offsets_beyond_32_bits_are_exact():
    width = 2**31 + 8
    source = np.zeros((3, width), np.uint8)  # pages that are never touched take no memory
    source[2, -1], source[2, 0] = 7, 9
    whole, pairs = kernels.plan([3, width], 1, False, (), None, None, False), Plan([2] * 3, 2, 1).handle
    result = kernels.take(HOST, whole, pairs, np.array([[width - 1, 0]]), None, STRICT, source, None)
    assert result.tolist() == [[0, 0], [0, 0], [7, 9]]
    assert kernels.copy(HOST, whole, pairs, source, None, 0, width - 2, 0, None).tolist() == [[0, 0], [0, 0], [0, 7]]
    short = kernels.plan([3, width], 0, False, ((1, np.array([0, 1, 1]), (0, -1)),), None, None, False)
    assert kernels.pack(HOST, short, source, None, 2, None).tolist() == [0, 9]
