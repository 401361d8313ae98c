import itertools
import pickle

import numpy as np
import pytest
from hypothesis import assume

import rfx
from tests.support import modes, oracle
from tests.support.oracle import REDUCTIONS, Plan, check, minus, positions
from tests.support.strategies import in_every_mode


def _plan(draw, whole=False):
    """Axes, and a plan of them in which each sequence is contiguous, from a mask or from lengths."""
    axes = draw.axes(high=3)
    own = draw.closed_subset(axes, [axes[-1]])
    dims = draw.order(own if whole else draw.removable(own))
    assume(not any(dims[-1] in axis.deps for axis in own))
    masks = [draw.ref(own, "bool")] if draw.flag() else []
    plan = Plan(dims, *masks)
    plan.axis.name, plan.axis.capacity = "packed", draw.capacity(plan.axis.extent)
    return axes, masks, plan


def _sequence(plan, at):
    """The positions that are packed of the sequence that a position is in."""
    return [p for p in positions(plan.dims[-1:], at) if plan.row(p) is not None]


@in_every_mode
def test_a_packing_packs_pads_and_tells_where_each_row_is_from(mode, draw):
    axes, masks, plan = _plan(draw)
    axis = draw.one_of(plan.padded)

    def run(d, x, mask=None):
        packing = rfx.Packing(d(plan.dims), mask=mask, capacity=plan.axis.capacity)
        packed = packing.pack(x)
        return packed, packing.pad(packed, pad_value=1), packing.coords(d(axis)), packing.position_ids

    def plain(x, mask=None):
        def position_id(at):
            return _sequence(plan, plan.position(at)).index(plan.position(at))

        coords = oracle.ref(plan.packed, "int64", lambda at: plan.position(at)[axis.name], 0)
        return plan.pack(x), plan.pad(plan.pack(x), 1), coords, oracle.ref(plan.packed, "int64", position_id, 0)

    check(mode, run, plain, draw.ref(draw.order(axes), draw.dtype()), *masks)


@in_every_mode
def test_reduce_gives_one_result_per_sequence(mode, draw):
    axes, masks, plan = _plan(draw)
    name = draw.one_of(REDUCTIONS)
    others = [axis for axis in minus(axes, plan.padded) if not set(axis.deps) & set(plan.dims)]
    y = draw.ref(draw.order([*plan.packed, *others]))

    def run(d, y, mask=None):
        packing = rfx.Packing(d(plan.dims), mask=mask, capacity=plan.axis.capacity)
        y, _ = rfx.replace_dim(y, in_dim=d(plan.axis), out_dim=packing.dim)
        return packing.reduce(y, mode=name).copy_masked(0)

    def plain(y, mask=None):
        return oracle.ref(
            plan.padded[:-1] + minus(y.axes, plan.packed),
            "float64",
            lambda at: REDUCTIONS[name]([y({**at, **plan.row(p)}) for p in _sequence(plan, at)]),
        )

    check(mode, run, plain, y, *masks, axes=plan.dims, exact=False)


@in_every_mode
def test_cu_seqlens_and_max_seqlen_describe_the_sequences(mode, draw):
    _, masks, plan = _plan(draw, whole=True)
    lines, capped = plan.dims[:-1], plan.axis.capacity is not None
    counts = [len(_sequence(plan, at)) for at in positions(lines)]
    counts += [0] * (int(np.prod([axis.extent for axis in lines])) - len(counts)) * capped
    ends = [0, *itertools.accumulate(counts)]
    axis = oracle.Axis("ends", (), {(): len(ends)}, static=True)

    def run(d, mask=None):
        packing = rfx.Packing(d(plan.dims), mask=mask, capacity=plan.axis.capacity)
        longest = rfx.convert_to_tensor(packing.max_seqlen)
        assert mode.traced or type(packing.max_seqlen) is int
        bound = capped and (mode.traced or mode.device)
        fits = longest >= max(counts, default=0) if bound else longest == max(counts, default=0)
        return rfx.convert_to_tensor(packing.cu_seqlens, dims=[d(axis)]), fits

    def plain(mask=None):
        return oracle.ref([axis], "int32", lambda at: ends[at["ends"]]), oracle.ref([], "bool", lambda at: True)

    check(mode, run, plain, *masks, axes=[*plan.dims, axis])


def test_a_total_beyond_int32_is_refused_without_allocating_it(array):
    batch = rfx.Dim(3, name="batch")

    def packing(last):
        return rfx.Packing([batch, rfx.Dim(rfx.convert_to_tensor(array([2**30, 0, last]), dims=[batch]))])

    assert np.asarray(packing(2**30 - 1).cu_seqlens).tolist() == [0, 2**30, 2**30, 2**31 - 1]
    with pytest.raises(ValueError, match="int32.* not 2147483648. Split the batch"):
        _ = packing(2**30).cu_seqlens


def test_whatever_needs_sequences_refuses_a_time_major_order(array):
    x = rfx.from_padded(array(np.ones((2, 3))), array([3, 1]))
    packing = rfx.Packing(x.dims[::-1])
    assert packing.coords(x.dim("time")).to_list() == [0, 0, 1, 2]
    for call in (
        lambda: packing.position_ids,
        lambda: packing.cu_seqlens,
        lambda: packing.max_seqlen,
        lambda: packing.reduce(packing.pack(x)),
        lambda: rfx.pack_padded(x, dims=x.dims[::-1], enforce_sorted=True),
    ):
        with pytest.raises(ValueError, match="time-major"):
            call()


def test_a_packing_refuses_rows_of_another(array):
    x = rfx.from_padded(array(np.ones((2, 3))), [3, 1])
    packing, other = rfx.Packing(x.dims), rfx.Packing(x.dims)
    for method in (packing.pad, packing.reduce):
        with pytest.raises(ValueError, match="another Dim of that name: see rfx.replace_dim"):
            method(other.pack(x))
    with pytest.raises(ValueError, match="cu_seqlens needs one packed axis"):
        _ = rfx.Packing([x.dim("time")]).cu_seqlens


def test_a_packing_outlives_changes_to_its_mask(eager):
    flags = np.array([[True, False], [True, True]])
    x = rfx.from_padded(eager.array([[1, 2], [3, 4]]), [2, 2])
    packing = rfx.Packing(x.dims, mask=rfx.convert_to_tensor(flags, dims=x.dims))
    flags[:] = False
    assert packing.pack(x).to_list() == [1, 3, 4]


@pytest.mark.parametrize("mode", modes.params([modes.TORCH, modes.EAGER[3]]))
def test_a_packing_made_in_inference_mode_serves_a_backward_pass(mode):
    import torch

    raw = torch.ones(2, 3, dtype=torch.float16, requires_grad=True)
    with mode.active():
        x = rfx.from_padded(raw, torch.tensor([3, 1]))
        with torch.inference_mode():
            packing = rfx.Packing(x.dims)
            packing.reduce(packing.pack(x)), packing.pad(packing.pack(x))
        (packing.reduce(packing.pack(x)).raw_tensor.sum() + packing.pad(packing.pack(x)).raw_tensor.sum()).backward()
    assert raw.grad.tolist() == [[2, 2, 2], [2, 0, 0]]


@pytest.mark.parametrize(
    ("op", "capacity"),
    [("softmax", None), ("softmax", 9), ("log_softmax", 9), ("reduce_mean", None), ("reduce_max", 9)],
)
def test_a_packing_as_axis_gives_what_the_padded_op_does(mode, op, capacity):
    def run(raw, lengths, on_packed_rows):
        x = rfx.from_padded(raw, lengths)
        batch, time, feature = x.dims
        if not on_packed_rows:
            return [getattr(rfx, op)(x, axis=time).raw_tensor]
        packing = rfx.Packing([batch, time], capacity=capacity)
        y = getattr(rfx, op)(packing.pack(x).copy_transpose([feature, packing.dim]), axis=packing)
        return [(packing.pad(y) if "softmax" in op else y).raw_tensor]

    lengths = np.array([3, 0, 4])
    inputs = [np.where(np.arange(4)[:, None] < lengths[:, None, None], modes.weights((3, 4, 2)), np.nan), lengths]
    how = "run_with_gradients" if mode.differentiable else "run"
    found = getattr(mode, how)(lambda *raws: run(*raws, True), inputs)
    expected = getattr(modes.TORCH, how)(lambda *raws: run(*raws, False), inputs)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-12, equal_nan=False)


def test_a_pickled_packing_packs_as_before(array):
    x = rfx.from_padded(array([[1, 0, 3], [4, 9, 9]]), [3, 1])
    x, packing = pickle.loads(pickle.dumps([x, rfx.Packing(x.dims, mask=x != 0)]))
    assert packing.pack(x).to_list() == [1, 3, 4] and type(packing.cu_seqlens) is type(x.raw_tensor)
