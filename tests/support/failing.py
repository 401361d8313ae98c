"""Every check of values, each with integers that pass it and integers that fail it.

A case takes ``VALUES`` and its integers, and gives a Tensor of floats. ``joint`` makes one function of all cases, so
that a mode compiles once, and is then called with one case's integers spoilt at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import rfx

VALUES = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], np.float32)
CASES = []


@dataclass(frozen=True)
class Case:
    fn: Callable
    good: list
    bad: list
    message: str  # a part of it, where the values cannot be shown

    def __repr__(self):
        return self.fn.__name__

    def __call__(self, values, given):
        """A total that masks would keep clean of any NaN in the padding, and integers that come of no arithmetic."""
        y = self.fn(values, given)
        return rfx.reduce_sum(y, axis=y.dims).raw_tensor, rfx.reduce_argmax(y, axis=y.dims[-1]).raw_tensor


def case(good, bad, message):
    return lambda fn: CASES.append(Case(fn, good, bad, message))


def joint(cases):
    """A function of each case's own values and integers, which gives each case's two results."""

    def run(*raws):
        return tuple([raw for i, case in enumerate(cases) for raw in case(raws[2 * i], raws[2 * i + 1])])

    return run


def inputs(cases, failing=None):
    pairs = [(VALUES.copy(), np.array(case.bad if case is failing else case.good, np.int32)) for case in cases]
    return [array for pair in pairs for array in pair]


def whole(values):
    return rfx.convert_to_tensor(values, dims=[rfx.Dim(2, name="batch"), rfx.Dim(3, name="width")])


def over(x, given, dims=None):
    return rfx.convert_to_tensor(given, dims=dims or x.dims[:1])


def ragged(values, lengths, name="time"):
    return rfx.from_padded(values, lengths, batch=rfx.Dim(2, name="batch"), time_name=name)


def rows_of(packing, values):
    return packing.reduce(rfx.convert_to_tensor(values[0], dims=[packing.dim]))


@case([3, 1], [4, 1], "from_padded: a size of 'time' is negative or above its capacity")
def a_length_above_the_width(values, lengths):
    return ragged(values, lengths)


@case([3, 1], [-1, -2], "from_padded: a size of 'time' is negative or above its capacity")
def negative_lengths(values, lengths):
    return ragged(values, lengths)


@case([3, 1], [4, 1], "Dim: a size of 'time' is negative or above its capacity")
def a_size_above_the_capacity_of_a_dim(values, lengths):
    batch = rfx.Dim(2, name="batch")
    time = rfx.Dim(rfx.convert_to_tensor(lengths, dims=[batch]), name="time", capacity=3)
    return rfx.convert_to_tensor(values, dims=[batch, time])


@case([3, 1], [3, 2], "pack_padded: a size of 'packed' is negative or above its capacity")
def more_rows_than_the_capacity(values, lengths):
    x = ragged(values, lengths)
    return rfx.pack_padded(x, dims=x.dims, capacity=4)[0]


@case([3, 1], [3, 2], "Packing: a size of 'packed' is negative or above its capacity")
def a_packing_that_overflows(values, lengths):
    x = ragged(values, lengths)
    packing = rfx.Packing(x.dims, capacity=4)
    return packing.pad(packing.pack(x))


@case([1, 4], [0, 4], "masked_select: a size of 'selected' is negative or above its capacity")
def a_selection_that_overflows(values, least):
    x = whole(values)
    return rfx.masked_select(x, mask=x > over(x, least), dims=x.dims[1:], capacity=2)[0]


@case([3, 1], [3, 2], "pad_packed: the lengths give another number of positions")
def other_lengths_than_were_packed(values, lengths):
    x, y = ragged(values, lengths * 0 + 2), ragged(values, lengths)
    packed, rows = rfx.pack_padded(x, dims=x.dims, capacity=6)
    return rfx.pad_packed(packed, in_dim=rows, dims=y.dims)


@case([1, 4], [2, 4], "masked_scatter: the mask selects another number of positions")
def another_mask_than_selected(values, least):
    x = whole(values)
    source = rfx.convert_to_tensor(values[:, :2], dims=[x.dims[0], rfx.Dim(2, name="picks")])
    return rfx.masked_scatter(source, mask=x > over(x, least), dims=x.dims[1:], in_dim=source.dims[1])


@case([2, 0], [3, -1], "gather: an index is outside its sequence")
def gathering_outside(values, indices):
    x = whole(values)
    return rfx.gather(x, indices=over(x, indices), axis=x.dims[1])


@case([3, 2], [3, 1], "gather: an index is outside its sequence")
def gathering_from_the_end(values, lengths):
    x = ragged(values, lengths)
    return rfx.gather(x, indices=-2, axis=x.dims[1])


@case([0, 1, 1], [0, 1, 2], "scatter: an index is outside its sequence")
def scattering_outside(values, indices):
    x = whole(values)
    return rfx.scatter(x, indices=over(x, indices, x.dims[1:]), indices_dim=x.dims[1], out_dim=rfx.Dim(2, name="bin"))


@case([1, 2], [1, 0], "floordiv: an integer divisor is 0")
def dividing_by_zero(values, divisors):
    x = whole(values)
    return x * (3 // over(x, divisors))


@case([1, 2], [1, 0], "mod: an integer divisor is 0")
def a_remainder_of_zero(values, divisors):
    x = whole(values)
    return x + 3 % over(x, divisors)


@case([1, 2], [1, -1], "pow: an integer exponent is negative")
def a_negative_exponent(values, exponents):
    x = whole(values)
    return x * 2 ** over(x, exponents)


@case([1, 127], [1, 128], "cast: a value of int32 does not fit int8")
def an_integer_that_does_not_fit(values, factors):
    x = whole(values)
    return x * rfx.cast(over(x, factors), "int8")


@case([1, 2], [1, 0], "cast: a value of float32 does not fit int32")
def a_nan_as_an_integer(values, factors):
    x = whole(values)
    return x * rfx.cast(over(x, factors) / over(x, factors), "int32")


@case([1, 0, 2], [1, -1, 2], "repeat: a number of repeats is negative")
def negative_repeats(values, repeats):
    x = whole(values)
    return rfx.repeat(x, axis=x.dims[1], repeats=over(x, repeats, x.dims[1:]), capacity=4)[0]


@case([1, 0, 2], [1, 2, 2], "repeat: a size of 'width2' is negative or above its capacity")
def too_many_repeats(values, repeats):
    x = whole(values)
    return rfx.repeat(x, axis=x.dims[1], repeats=over(x, repeats, x.dims[1:]), capacity=4)[0]


@case([1, 1, 2], [1, 2, 2], "repeat: the sizes of ")
def more_repeats_than_out_dim_has(values, repeats):
    x = whole(values)
    return rfx.repeat(x, axis=x.dims[1], repeats=over(x, repeats, x.dims[1:]), out_dim=rfx.Dim(4, name="out"))[0]


@case([3, 2], [3, 1], "pad: a reflection is as wide as its sequence")
def a_reflection_too_wide(values, lengths):
    x = ragged(values, lengths)
    return rfx.pad(x, axis=x.dims[1], left=1, mode="reflect")[0]


@case([2, 1], [2, -1], "slice: size is negative")
def a_negative_size(values, sizes):
    x = whole(values)
    return rfx.slice(x, axis=x.dims[1], size=over(x, sizes))[0]


@case([2, 2], [2, 1], "split: the sizes of out_dims do not add up")
def parts_that_do_not_add_up(values, lengths):
    x = whole(values)
    return rfx.split(x, axis=x.dims[1], out_dims=[ragged(values, lengths).dims[1], 1])[0]


@case([3, 3], [3, 2], "replace_dim: the sizes of 'width' and 'time' differ")
def a_dim_of_other_sizes(values, lengths):
    x = whole(values)
    return rfx.replace_dim(x, in_dim=x.dims[1], out_dim=ragged(values, lengths).dims[1])[0]


@case([3, 3], [3, 2], "overlap_add: the windows do not fit out_dim")
def windows_of_another_sequence(values, lengths):
    x = whole(values)
    y, windows, frame = rfx.window(x, axis=x.dims[1], size=2)
    return rfx.overlap_add(y, dims=[windows, frame], out_dim=ragged(values, lengths).dims[1])


@case([3, 3], [3, 1], "derive_dim: fn gives a shorter sequence a larger size")
def sizes_that_decrease(values, lengths):
    x = ragged(values, lengths)
    return rfx.convert_to_tensor(values, dims=[x.dims[0], rfx.derive_dim(x.dims[1], lambda n: 6 - n)])


@case([[1, 1, 0], [0, 1, 1]], [[1, 2, 0], [0, 1, 1]], "from_attention_mask: the mask holds a value other than 0 and 1")
def a_mask_of_other_numbers(values, mask):
    return rfx.from_attention_mask(values, mask)


@case([0, 1, 3], [1, 1, 3], "Packing.from_cu_seqlens: the first offset is not 0")
def offsets_that_start_late(values, offsets):
    return rows_of(rfx.Packing.from_cu_seqlens(offsets, capacity=3), values)


@case([0, 1, 3], [0, 2, 1], "Packing.from_cu_seqlens: the offsets decrease")
def offsets_that_decrease(values, offsets):
    return rows_of(rfx.Packing.from_cu_seqlens(offsets, capacity=3), values)


@case([0, 1, 3], [0, 0, 3], "Packing.from_cu_seqlens: a sequence is longer than max_seqlen")
def a_sequence_longer_than_max_seqlen(values, offsets):
    return rows_of(rfx.Packing.from_cu_seqlens(offsets, capacity=3, max_seqlen=2), values)


@case([0, 1, 0], [0, 2, 0], "Packing.from_position_ids: the position ids do not count up from 0")
def position_ids_that_jump(values, ids):
    return rows_of(rfx.Packing.from_position_ids(ids, max_sequences=2), values)


@case([0, 1, 0], [0, 0, 0], "Packing.from_position_ids: there are more sequences than max_sequences")
def more_than_max_sequences(values, ids):
    return rows_of(rfx.Packing.from_position_ids(ids, max_sequences=2), values)


def samples_of(values, ids):
    packing = rfx.Packing.from_segment_ids(ids, max_sequences=2)
    return packing.reduce(rfx.convert_to_tensor(values[0], dims=packing.rows.dims))


@case([1, 2, 0], [2, 1, 0], "Packing.from_segment_ids: the segment ids do not count up from 1")
def segment_ids_that_fall(values, ids):
    return samples_of(values, ids)


@case([1, 2, 0], [2, 2, 0], "Packing.from_segment_ids: the segment ids do not start again from 1")
def segment_ids_that_count_on(values, ids):
    return samples_of(values, ids)


@case([1, 2, 0], [1, 2, 3], "Packing.from_segment_ids: there are more samples than max_sequences")
def more_samples_than_max_sequences(values, ids):
    return samples_of(values, ids)


@case([3, 2], [3, 1], "conv_dim: the sizes of ")
def an_out_dim_of_other_sizes(values, lengths):
    other = ragged(values, lengths // 3 + 2, "out")
    time = rfx.conv_dim(ragged(values, lengths).dims[1], size=1, out_dim=other.dims[1])
    return rfx.convert_to_tensor(values, dims=[other.dims[0], time])


def expected(cases):
    """What the joint function gives for the good integers."""
    return joint(cases)(*inputs(cases))


def assert_right(results, cases):
    for found, wanted in zip(results, expected(cases), strict=True):
        np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-6)


def assert_spoilt(results, cases, failing, gradients=None):
    """The failing case has NaN and the largest integer, and all others are right."""
    number, results = cases.index(failing), [np.asarray(raw) for raw in results]
    total, positions = results[2 * number : 2 * number + 2]
    assert np.isnan(total) and (positions == np.iinfo(positions.dtype).max).all(), failing
    assert_right(results[: 2 * number] + results[2 * number + 2 :], [case for case in cases if case is not failing])
    if gradients is not None:
        spoilt = [bool(np.isnan(gradient).any()) for gradient in gradients]
        assert spoilt == [case is failing for case in cases], failing
        assert np.isnan(gradients[number][0, :2]).all(), failing  # every case has these among its operands
