import numpy as np
import pytest
from hypothesis import assume

import rfx
from tests.support import modes, oracle
from tests.support.oracle import check, closure
from tests.support.strategies import INTEGERS, in_every_mode


def _index_axes(draw, axes, axis):
    """Batch axes, perhaps the axis itself, and perhaps a new one."""
    batch = [other for other in axes if axis not in closure([other])]
    chosen = draw.closed_subset(batch, axis.deps if draw.flag() else ())
    kind = draw.one_of(["new", "none", "new", "same"])
    extra = [draw.axis("index", batch)] if kind == "new" else [axis] if kind == "same" else []
    return draw.order(closure([*chosen, *extra]))


def _clipped(index, size):
    return max(0, min(index, size - 1)) if size else None


@in_every_mode(compiled=True)
def test_gather_clips_each_index_to_its_own_sequence(mode, draw):
    axes = draw.axes()
    axis, dtype = draw.one_of(axes[1:] + axes[:1]), draw.one_of(INTEGERS[:2] * 3 + INTEGERS)
    limits = np.iinfo(dtype)
    pool = [0, 1, 2, 3, limits.max, limits.min, max(-1, limits.min)]
    indices = draw.ref(_index_axes(draw, axes, axis), dtype, lambda at: pool[draw.random.integers(len(pool))])
    check(
        mode,
        lambda d, x, indices: rfx.gather(x, indices=indices, axis=d(axis), clip_to_valid=True),
        lambda x, indices: oracle.gather(x, axis, lambda at: _clipped(indices(at), axis.size(at)), indices.axes),
        draw.ref(draw.order(axes), draw.dtype()),
        indices,
    )


@in_every_mode
def test_gather_takes_the_indexed_entries_or_raises_for_one_outside_its_sequence(mode, draw):
    axes = draw.axes()
    axis, x = draw.one_of(axes[1:] + axes[:1]), draw.ref(draw.order(axes), draw.dtype())
    reach = draw.one_of([0, 0, 0, 1])

    def index(at):
        size = axis.size(at) if all(dep.name in at for dep in axis.deps) else min(axis.sizes.values(), default=1)
        return int(draw.random.integers(-reach, max(1, size + reach)))

    indices = draw.ref(_index_axes(draw, axes, axis), draw.one_of(INTEGERS[:4]), index)
    inside = all(0 <= indices(at) < axis.size(at) for at in oracle.positions(closure([*axis.deps, *indices.axes])))

    def run():
        check(
            mode,
            lambda d, x, indices: rfx.gather(x, indices=indices, axis=d(axis)),
            lambda x, indices: oracle.gather(x, axis, indices if inside else lambda at: None, indices.axes),
            x,
            indices,
        )

    if inside:
        run()
    else:
        assume(mode.device is None)  # a failed assert would end the CUDA context
        with pytest.raises(mode.errors(IndexError), match="gather: .* outside its sequence"):
            run()


@in_every_mode
def test_an_int_index_is_clipped_or_counts_from_each_end(mode, draw):
    axes = draw.axes()
    axis, index = draw.one_of(axes[1:] + axes[:1]), draw.one_of([-1, 0, 1, -2, 2, 10**30, -(10**30)])
    clip = draw.flag() or not all(-size <= index < size for size in axis.sizes.values())

    def position(at):
        return _clipped(index, axis.size(at)) if clip else index % axis.size(at)

    check(
        mode,
        lambda d, x: rfx.gather(x, indices=index, axis=d(axis), clip_to_valid=clip),
        lambda x: oracle.gather(x, axis, position, ()),
        draw.ref(draw.order(axes), draw.dtype()),
    )


def test_axis_defaults_to_the_sparse_dim_of_the_indices(eager):
    vocab, feature = rfx.Dim(3, name="vocab"), rfx.Dim(2, name="feature")
    table = rfx.convert_to_tensor(eager.array([[0, 1], [2, 3], [4, 5]]), dims=[vocab, feature])
    ids = rfx.convert_to_tensor(rfx.from_padded(eager.array([[2, 0], [1, -77]]), [2, 1]), sparse_dim=vocab)
    y = rfx.gather(table, indices=ids)
    assert y.dims == (*ids.dims, feature) and y.to_list() == [[[4, 5], [0, 1]], [[2, 3]]]


def test_the_entries_of_a_dict_share_their_reordered_lengths(eager):
    x = rfx.from_padded(eager.array([[1, 2, 3], [4, 0, 0]]), eager.array([3, 1]))
    pointers = rfx.convert_to_tensor(eager.array([1, 1, 0]), dims=[rfx.Dim(3, name="beam")])
    y = rfx.gather({"a": x, "b": -x}, indices=pointers, axis=x.dim("batch"))
    assert y["a"].dims == y["b"].dims and y["a"].dim("time") != x.dim("time")
    assert y["b"].to_list() == [[-4], [-4], [-1, -2, -3]]


def test_gather_refuses_bad_indices(eager):
    x = rfx.from_padded(eager.array([[1, 2, 3], [0, 0, 0]]), eager.array([3, 1]))
    batch, time = x.dims
    huge = rfx.convert_to_tensor(eager.array(np.array([0, 2**64 - 1], np.uint64)), dims=[batch])
    for error, message, indices, axis in [
        (IndexError, "the index -2 at batch 1", -2, time),
        (IndexError, "the index 1 at batch 1", 1, time),
        (IndexError, "the index -1 at batch 1, time 0", x - 1, time),
        (IndexError, "outside its sequence", huge, time),
        (TypeError, "got float32", x / 2, time),
        (TypeError, "got bool. For a mask, use masked_select", x > 1, time),
        (TypeError, "got bool", True, time),
        (TypeError, "must be an rfx.Tensor", [0, 0], time),
        (TypeError, "expected a Dim", 0, 1),
        (ValueError, "no axis", 0, None),
        (ValueError, "but not", 0, rfx.Dim(3)),
        (ValueError, "the indices cannot differ along that Dim", x * 0, batch),
    ]:
        with pytest.raises(error, match=f"gather: .*{message}"):
            rfx.gather(x, indices=indices, axis=axis)


@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.MODES if mode.name != "torch-compile"))
@pytest.mark.parametrize("rows, columns, picks", [(2, 0, 0), (2, 0, 2), (0, 0, 2), (0, 2, 2), (2, 2, 0)])
def test_any_extent_may_be_zero(mode, rows, columns, picks):
    axis, feature, pick = [oracle.Axis(name, (), {(): size}) for name, size in zip("afp", (rows, columns, picks))]
    check(
        mode,
        lambda d, x, indices: rfx.gather(x, indices=indices, axis=d(axis), clip_to_valid=True),
        lambda x, indices: oracle.gather(x, axis, lambda at: _clipped(indices(at), rows), [pick]),
        oracle.ref([axis, feature], "float64", lambda at: 1.5),
        oracle.ref([pick], "int64", lambda at: 1),
    )


def test_an_ignored_index_gives_zero_and_no_gradient(mode):
    def run(raw, lengths, indices):
        x = rfx.from_padded(raw, lengths)
        indices = rfx.convert_to_tensor(indices, dims=[x.dims[0], rfx.Dim(2, name="picks")])
        results = [rfx.gather(x, indices=indices, axis=x.dims[1], ignore_index=-100, clip_to_valid=c) for c in (0, 1)]
        return [y.raw_tensor for y in (*results, rfx.gather(x, indices=-1, axis=x.dims[1], ignore_index=-1))]

    inputs = [np.array([[np.nan, 2], [np.nan, np.nan]]), np.array([2, 0]), np.array([[-100, 1], [-100, -100]])]
    assert [y.tolist() for y in mode.run(run, inputs)] == [[[0, 2], [0, 0]]] * 2 + [[0, 0]]
    if mode.differentiable:
        assert (mode.run_with_gradients(run, inputs)[1][0] != 0).tolist() == [[False, True], [False, False]]


def test_another_bad_index_is_still_refused_beside_an_ignored_one(array):
    x = rfx.from_padded(array([[-100, -1]]), [2])
    with pytest.raises(IndexError, match="the index -1 at batch 0, time 1"):
        rfx.gather(x, indices=x, axis=x.dim("time"), ignore_index=-100)
