import math

import numpy as np
import pytest

import rfx
from rfx._backends.dtypes import FLOAT, FLOAT_MAX, INT, INT_RANGE, KINDS
from tests.support import oracle
from tests.support.oracle import Ref, check, holds, vector
from tests.support.strategies import DTYPES, in_every_mode


def _clip(value, low, high):
    value = low if low is not None and value < low else value
    return high if high is not None and value > high else value


@in_every_mode(compiled=True)
def test_clip_is_two_choices_for_any_mix_of_bounds(mode, draw):
    axes = draw.axes()
    x = draw.ref(draw.closed_subset(axes, axes if draw.flag() else ()))
    bounds = [draw.one_of(["tensor", None, -1, 0.7, "tensor"]) for _ in range(2)]
    refs = [x, *[draw.ref(draw.closed_subset(axes)) for bound in bounds if bound == "tensor"]]
    joint = tuple(dict.fromkeys(axis for ref in refs for axis in ref.axes))
    order = next((ref.axes for ref in refs if len(ref.axes) == len(joint)), joint)

    def filled(given):
        given = list(given)
        return [given.pop(0) if bound == "tensor" else bound for bound in bounds]

    def plain(x, *given):
        return oracle.ref(
            order, x.dtype, lambda at: _clip(x(at), *[b(at) if isinstance(b, Ref) else b for b in filled(given)])
        )

    def clip(d, x, *given):
        return rfx.clip_by_value(x, *filled(given), allow_broadcast_all_sources=True).copy_masked(0)

    check(mode, clip, plain, *refs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_clip_keeps_every_real_dtype_and_saturates_its_bounds(array, dtype):
    if KINDS[dtype] not in (INT, FLOAT):
        with pytest.raises(TypeError, match=f"clip_by_value: .*{dtype}"):
            rfx.clip_by_value(vector(array, [1], dtype), 0, 1)
        return
    low, high = INT_RANGE.get(dtype) or (-FLOAT_MAX[dtype], FLOAT_MAX[dtype])
    values = [low, 1, 3, 6, high]
    x = vector(array, values, dtype)

    def expect(y, lower, upper):
        saturated = [None if bound is None else _clip(bound, low, high) for bound in (lower, upper)]
        assert holds(y, array, dtype) and y.to_list() == [_clip(v, *saturated) for v in values], (lower, upper)

    for bounds in [
        (2, 4),
        (4, 2),
        (None, 4.0),
        (2, None),
        (-(10**400), 10**400),
        (10**400, None),
        (-math.inf, math.inf),
    ]:
        expect(rfx.clip_by_value(x, *bounds), *bounds)
    for other in [name for name in DTYPES if INT <= KINDS[name] <= KINDS[dtype]]:
        expect(rfx.clip_by_value(x, vector(array, [2] * 5, other), vector(array, [4] * 5, other)), 2, 4)
        ends = INT_RANGE.get(other) or (-FLOAT_MAX[other], FLOAT_MAX[other])
        if KINDS[dtype] == INT or min(-ends[0], ends[1]) > high:
            expect(rfx.clip_by_value(x, *[vector(array, [end] * 5, other) for end in ends]), *ends)
            expect(rfx.clip_by_value(x, vector(array, [ends[1]] * 5, other), None), ends[1], None)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_nan_in_x_stays_and_nan_as_a_bound_limits_nothing(array, dtype):
    values = [math.nan, 0.5, -math.inf, math.inf] * 17  # long enough for a vectorised loop
    x = vector(array, values, dtype)
    for bounds in [(0, 1), (math.nan, 1), (0, math.nan), (None, 0), (1, 0)]:
        tensors = [None if bound is None else vector(array, [bound] * len(values), dtype) for bound in bounds]
        for y in (rfx.clip_by_value(x, *tensors), rfx.clip_by_value(x, *bounds)):
            np.testing.assert_array_equal(y.to_list(), [_clip(value, *bounds) for value in values])


def test_clip_keeps_sparse_dim_and_feature_dim(array):
    n, vocab = rfx.Dim(2), rfx.Dim(9)
    x = rfx.convert_to_tensor(array([1, 8]), dims=[n], sparse_dim=vocab, feature_dim=n)
    for y in (rfx.clip_by_value(x, 2, 5), rfx.clip_by_value(x, rfx.convert_to_tensor(2), 5)):
        assert (y.to_list(), y.sparse_dim, y.feature_dim) == ([2, 5], vocab, n)


def test_clip_refuses_a_fractional_bound_on_integers_and_an_accidental_broadcast(array):
    x = vector(array, [1, 2], "int32")
    for bound in (0.5, math.nan, vector(array, [0.5, 1], "float32")):
        with pytest.raises(TypeError, match="clip_by_value: .*int32"):
            rfx.clip_by_value(x, bound, None)
    with pytest.raises(ValueError, match="clip_by_value: .*allow_broadcast_all_sources"):
        rfx.clip_by_value(x, 0, vector(array, [1, 2], "int32", rfx.Dim(2)))


def test_either_bound_may_be_left_out(array):
    x = rfx.from_padded(array([[1, 5]]), [2])
    assert [rfx.clip_by_value(x, 2).to_list(), rfx.clip_by_value(x, clip_value_max=2).to_list()] == [[[2, 5]], [[1, 2]]]
