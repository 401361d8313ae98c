import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import rfx
from rfx._backends.dtypes import FLOAT, KINDS
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes, oracle
from tests.support.oracle import Plan, check, closure, minus
from tests.support.strategies import DTYPES, in_every_mode


def _packable(draw, axes):
    """Axes to pack, on which none of those that stay depends."""
    dims = draw.order({draw.one_of(axes[::-1]): 0, **dict.fromkeys(draw.subset(axes))})
    between = [axis for axis in closure(dims) if set(closure([axis])) & set(dims)]
    return draw.order(between)


def _with_capacity(draw, plan):
    plan.axis.capacity = draw.capacity(plan.axis.extent)
    return plan.axis.capacity


def _sorted(draw, dims):
    return not any(dims[-1] in axis.deps for axis in dims) and draw.flag() and draw.flag()


def _source(draw, axes, dims):
    """Over all axes, or lacking some."""
    own = draw.closed_subset(axes, [draw.one_of(dims)]) if draw.flag() else draw.order(axes)
    return draw.ref(own, draw.dtype())


def _packed_source(draw, axes, plan):
    """Over the packed axes and others, one of which may have a size for each packed row."""
    others = [axis for axis in minus(axes, plan.padded) if not set(closure([axis])) & set(plan.dims)]
    others += [draw.axis("own", plan.packed)] if draw.flag() and draw.flag() else []
    return draw.ref(draw.order((*plan.packed, *others)), draw.dtype())


@in_every_mode(compiled=True)
def test_pack_padded_lists_the_valid_positions_in_the_order_of_dims(mode, draw):
    axes = draw.axes()
    dims = _packable(draw, axes)
    x, longest_first = _source(draw, axes, dims), _sorted(draw, dims)
    plan = Plan(dims, longest_first=longest_first)
    options = {"enforce_sorted": longest_first, "capacity": _with_capacity(draw, plan)}
    check(mode, lambda d, x: rfx.pack_padded(x, dims=d(dims), **options)[0], plan.pack, x, axes=dims)


@in_every_mode(compiled=True)
def test_pad_packed_puts_each_row_back_and_pad_value_elsewhere(mode, draw):
    axes = draw.axes()
    dims = _packable(draw, axes)
    options = {"enforce_sorted": _sorted(draw, dims), "pad_value": draw.one_of([0, 1])}
    plan = Plan(dims, longest_first=options["enforce_sorted"])
    _with_capacity(draw, plan)
    check(
        mode,
        lambda d, y: rfx.pad_packed(y, in_dim=d(plan.axis), dims=d(dims), **options),
        lambda y: plan.pad(y, options["pad_value"]),
        _packed_source(draw, axes, plan),
        axes=dims,
    )


@in_every_mode(compiled=True)
def test_masked_select_lists_the_true_positions_in_the_order_of_dims(mode, draw):
    axes = draw.axes()
    mask = draw.ref(draw.closed_subset(axes, [draw.one_of(axes[::-1])]), "bool")
    dims = draw.removable(mask.axes)
    plan = Plan(dims, mask)
    capacity = _with_capacity(draw, plan)
    check(
        mode,
        lambda d, x, mask: rfx.masked_select(x, mask=mask, dims=d(dims), capacity=capacity)[0],
        lambda x, mask: plan.pack(x),
        _source(draw, axes, dims),
        mask,
    )


@in_every_mode(compiled=True)
def test_masked_scatter_puts_each_row_back_and_the_backup_elsewhere(mode, draw):
    axes = draw.axes()
    mask = draw.ref(draw.closed_subset(axes, [draw.one_of(axes[::-1])]), "bool")
    dims = draw.removable(mask.axes)
    plan = Plan(dims, mask)
    _with_capacity(draw, plan)
    y = _packed_source(draw, axes, plan)
    number = draw.one_of([None, 1, "tensor"])
    shared = [axis for axis in plan.pad(y).axes if axis in axes]
    backups = [draw.ref(draw.closed_subset(shared), y.dtype)] if number == "tensor" else []

    def plain(y, mask, backup=None):
        moved = plan.pad(y, 1 if number == 1 else 0)
        if backup is None:
            return moved
        return oracle.ref(moved.axes, y.dtype, lambda at: (moved if mask(at) else backup)(at), 0)

    def scatter(d, y, mask, backup=number):
        return rfx.masked_scatter(y, backup, mask=mask, dims=d(dims), in_dim=d(plan.axis))

    check(mode, scatter, plain, y, mask, *backups)


@in_every_mode
def test_one_plan_moves_all_entries_of_a_dict_and_out_dim_is_used_again(mode, draw):
    axes = draw.axes()
    mask = draw.ref(draw.closed_subset(axes, [draw.one_of(axes[::-1])]), "bool")
    dims = draw.removable(mask.axes)
    plan, kind = Plan(dims, mask), draw.one_of([dict, rfx.TensorDict])
    capacity = _with_capacity(draw, plan)
    dtype = draw.dtype()

    def select(d, a, b, mask):
        picked, dim = rfx.masked_select(kind(a=a, b=b), mask=mask, dims=d(dims), capacity=capacity)
        again, same = rfx.masked_select(b, mask=mask, dims=d(dims), out_dim=dim)
        assert type(picked) is kind and same is dim and dim in again.dims
        assert picked["b"].dims_set <= picked["a"].dims_set
        return picked["a"], picked["b"], again

    a, b = draw.ref(draw.order(axes), dtype), draw.ref(draw.closed_subset(axes, dims[:1]), "int32")
    check(mode, select, lambda a, b, mask: (plan.pack(a), plan.pack(b), plan.pack(b)), a, b, mask)


@in_every_mode
def test_pad_packed_undoes_pack_padded(mode, draw):
    axes = draw.axes()
    dims = _packable(draw, axes)
    x, longest_first = draw.ref(draw.order(axes), draw.dtype()), _sorted(draw, dims)

    def there_and_back(d, x):
        packed, dim = rfx.pack_padded(x, dims=d(dims), enforce_sorted=longest_first)
        y = rfx.pad_packed(packed, in_dim=dim, dims=d(dims), enforce_sorted=longest_first)
        return y.copy_transpose([y.dim(old.name) for old in x.dims])

    check(mode, there_and_back, lambda x: replace(x, fill=0), x)


def _batch(mode, dtype="float32"):
    x = rfx.from_padded(mode.array(np.arange(24).reshape(3, 4, 2).astype(dtype)), mode.array([2, 0, 3]))
    return x, *x.dims


def _all_five(x):
    """What each moving op makes of ``x[B, T, ...]``."""
    batch, time = x.dims[:2]
    mask, first = rfx.range_over_dim(time) != 1, rfx.range_over_dim(time) // 2
    packed, frames = rfx.pack_padded(x, dims=[batch, time])
    picked, picks = rfx.masked_select(x, mask=mask, dims=[time])
    return [
        packed,
        picked,
        rfx.pad_packed(packed, in_dim=frames, dims=[batch, time]),
        rfx.masked_scatter(picked, mask=mask, dims=[time], in_dim=picks),
        rfx.gather(x, indices=first, axis=time),
        rfx.gather(x, indices=1, axis=time, clip_to_valid=True),
    ]


def _plain_five(rows, zero):
    return [
        [value for row in rows for value in row],
        [row[:1] + row[2:] for row in rows],
        rows,
        [[zero if t == 1 else value for t, value in enumerate(row)] for row in rows],
        [[row[t // 2] for t in range(len(row))] for row in rows],
        [row[:2][-1] if row else zero for row in rows],
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_moving_ops_copy_the_bits_of_every_dtype(eager, dtype):
    special = [-0.0, np.nan, 1.0, -2.0] if KINDS[dtype] >= FLOAT else [1, 0, 1, 1]
    values = np.array([special, special, special[::-1]], numpy_dtype(dtype))
    x = rfx.from_padded(eager.array(values), [4, 0, 3])
    for y, expected in zip(_all_five(x), _plain_five(x.to_list(), np.zeros(1, values.dtype).tolist()[0])):
        assert y.dtype == dtype and y.raw_tensor.dtype == x.raw_tensor.dtype
        assert repr(y.to_list()) == repr(expected)


@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.EAGER if mode.backend != "torch"))
def test_the_moving_ops_take_strings(mode):
    with mode.active():
        x = rfx.from_padded(mode.array([[b"a", b"bc", b"d"], [b"e", b"", b"?"]]), [3, 1])
        assert [y.to_list() for y in _all_five(x)] == _plain_five([[b"a", b"bc", b"d"], [b"e"]], b"")


def test_the_moving_ops_keep_sparse_dim_and_feature_dim_and_change_no_input(eager):
    x, *_, feature = _batch(eager, "int32")
    vocab, before = rfx.Dim(24, name="vocab"), eager.numpy(x.raw_tensor).copy()
    x = rfx.convert_to_tensor(x, sparse_dim=vocab)
    for y in _all_five(x):
        assert (y.sparse_dim, y.feature_dim) == (vocab, feature)
        assert not np.shares_memory(eager.numpy(y.raw_tensor), eager.numpy(x.raw_tensor))
    np.testing.assert_array_equal(eager.numpy(x.raw_tensor), before)


_VIEWS = {
    "reversed": lambda a: a[::-1].copy()[::-1],
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "column-major": np.asfortranarray,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": lambda a: np.frombuffer(b"-" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("view", _VIEWS)
def test_any_view_of_data_or_lengths_gives_the_same_as_a_fresh_array(eager, view):
    values, lengths = np.arange(24.0).reshape(3, 4, 2), np.array([4, 0, 3])
    expected = _plain_five([row[:n] for row, n in zip(values.tolist(), lengths)], [0, 0])
    for raw, sizes in [(_VIEWS[view](values), eager.array(lengths)), (eager.array(values), _VIEWS[view](lengths))]:
        assert [y.to_list() for y in _all_five(rfx.from_padded(raw, sizes))] == expected


@pytest.mark.parametrize("rank", [10, 15])
def test_many_axes_in_any_order_work(eager, rank):
    shape = [2, 3, *[2 if i % 3 == 0 else 1 for i in range(rank - 2)]]
    values = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)

    def run(raw):
        x = rfx.from_padded(raw, [3, 1])
        batch, time, *rest = x.dims
        mixed = x.copy_transpose([*rest[::2], time, *rest[1::2], batch])
        packed, frames = rfx.pack_padded(mixed, dims=[batch, time])
        y = rfx.pad_packed(packed, in_dim=frames, dims=[batch, time])
        y = rfx.clip_by_value(y, rfx.reduce_min(mixed, axis=rest[::3]), None) * rfx.cast(mixed >= 0, "float64")
        y = rfx.gather(rfx.cumsum(y, spatial_dim=time), indices=-1, axis=time) + rfx.reduce_max(mixed, axis=time)
        return [y.to_raw(batch, *rest)]

    [result] = eager.run_with_gradients(run, [values])[0] if eager.differentiable else eager.run(run, [values])
    np.testing.assert_array_equal(result, [values[0].sum(0) + values[0, 2], 2 * values[1, 0]])


def test_a_source_that_lacks_a_dim_is_broadcast_by_indexing(eager):
    batch, time, label, feature = rfx.Dim(2), rfx.Dim(300), rfx.Dim(300), rfx.Dim(10**4)
    flags = np.zeros((2, 300, 300), bool)
    flags[1, 7, 9] = True  # [batch, time, label, feature] would be 1.8 GB
    x = rfx.convert_to_tensor(eager.array(np.ones((2, 300, 10**4), np.uint8)), dims=[batch, time, feature])
    mask = rfx.convert_to_tensor(eager.array(flags), dims=[batch, time, label])
    tracemalloc.start()
    try:
        y, _ = rfx.masked_select(x, mask=mask, dims=mask.dims)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert y.to_list() == [[1] * 10**4] and peak < 50e6


def test_the_native_scatter_equals_the_cumsum_and_gather_fallback(backend):
    random, mode = np.random.default_rng(0), modes.BY_BACKEND[backend]

    def scatter(raw, lengths, flags):
        x = rfx.from_padded(raw, lengths)
        time, mask = x.dim("time"), rfx.convert_to_tensor(flags, dims=x.dims[:2])
        y, dim = rfx.masked_select(-x, mask=mask, dims=[time])
        taken = rfx.gather(y, indices=rfx.cumsum(mask, spatial_dim=time) - 1, axis=dim, clip_to_valid=True)
        results = rfx.masked_scatter(y, x, mask=mask, dims=[time], in_dim=dim), rfx.where(mask, taken, x)
        plain = rfx.masked_scatter(y, mask=mask, dims=[time], in_dim=dim), rfx.where(mask, taken, 0)
        return [z.copy_masked(0).to_raw(*x.dims) for z in (*results, *plain)]

    inputs = [random.normal(size=(9, 150, 3)), random.integers(0, 151, 9), random.random((9, 150)) < 0.4]
    native, portable = mode.run(scatter, inputs), type(mode)("portable", kernels=False).run(scatter, inputs)
    np.testing.assert_array_equal(native, portable)
    np.testing.assert_array_equal(native[::2], native[1::2])


def test_the_packed_order_is_that_of_torchs_pack_padded_sequence():
    import torch

    raw, lengths = torch.arange(60.0).reshape(5, 4, 3), torch.tensor([4, 4, 3, 1, 1])
    x = rfx.from_padded(raw, lengths)
    packed, frames = rfx.pack_padded(x, dims=x.dims[1::-1])
    theirs = torch.nn.utils.rnn.pack_padded_sequence(raw, lengths, batch_first=True)
    assert torch.equal(packed.raw_tensor, theirs.data)
    padded = rfx.pad_packed(packed, in_dim=frames, dims=x.dims[1::-1], pad_value=-1)
    assert torch.equal(padded.raw_tensor, torch.nn.utils.rnn.pad_packed_sequence(theirs, padding_value=-1)[0])


@pytest.mark.tf
def test_packing_selecting_and_padding_are_those_of_ragged_tensors():
    import tensorflow as tf

    x, batch, time, _ = _batch(modes.TF)
    theirs = tf.RaggedTensor.from_tensor(x.raw_tensor, time.dyn_size_ext.raw_tensor)
    packed, frames = rfx.pack_padded(x, dims=[batch, time])
    np.testing.assert_array_equal(packed.raw_tensor, theirs.values)
    padded = rfx.pad_packed(packed, in_dim=frames, dims=[batch, time], pad_value=-1)
    np.testing.assert_array_equal(padded.raw_tensor, theirs.to_tensor(-1, shape=[3, 4, 2]))
    picked, _ = rfx.masked_select(x, mask=rfx.gather(x, indices=0, axis=x.feature_dim) % 4 == 0, dims=[time])
    assert picked.to_list() == tf.ragged.boolean_mask(theirs, theirs[:, :, 0] % 4 == 0).to_list()
    np.testing.assert_array_equal(rfx.Packing([batch, time]).cu_seqlens, theirs.row_splits)


def test_lengths_move_back_into_the_backups_dim_if_they_agree(eager):
    x, batch, time, _ = _batch(eager)
    keep = time.dyn_size_ext > 0
    picked, picks = rfx.masked_select(x, mask=keep, dims=[batch])
    assert picked.dim("time") != time and picked.dim("time").dyn_size_ext.to_list() == [2, 3]
    assert rfx.masked_scatter(picked, x, mask=keep, dims=[batch], in_dim=picks).dims == x.dims
    assert rfx.masked_scatter(picked, mask=keep, dims=[batch], in_dim=picks).dim("time") != time
    other = rfx.from_padded(x.raw_tensor, [2, 4, 1], batch=batch)
    mixed = rfx.masked_scatter(picked, other, mask=keep, dims=[batch], in_dim=picks)
    assert mixed.to_list() == [x.to_list()[0], other.to_list()[1], x.to_list()[2]]
    assert mixed.dim("time") not in (time, other.dim("time"))


def test_a_dict_of_sources_takes_a_dict_of_backups_and_keeps_its_meta(eager):
    x, _, time, _ = _batch(eager)
    steps = rfx.range_over_dim(time)
    picked, picks = rfx.masked_select(rfx.TensorDict(x=x, t=steps, meta={"epoch": 3}), mask=steps > 0, dims=[time])
    back = rfx.masked_scatter(picked, {"x": x, "t": -1}, mask=steps > 0, dims=[time], in_dim=picks)
    assert (back["x"].to_list(), back["t"].to_list(), back.meta) == (
        x.to_list(),
        [[-1, 1], [], [-1, 1, 2]],
        {"epoch": 3},
    )


def test_a_new_dim_avoids_the_names_that_are_there(eager):
    dims = [rfx.Dim(2, name="batch"), rfx.Dim(3, name="packed")]
    y, dim = rfx.pack_padded(rfx.convert_to_tensor(eager.array(np.ones((2, 3))), dims=dims), dims=dims[:1])
    assert y.dims == (dim, dims[1]) and dim.name == "packed2"


def test_a_mask_changed_after_the_call_does_not_change_the_gradient(differentiable):
    def run(raw, flags):
        x = rfx.from_padded(raw, [2, 2])
        y, _ = rfx.masked_select(x, mask=rfx.convert_to_tensor(flags, dims=x.dims), dims=x.dims)
        flags[:] = ~flags
        return [y.raw_tensor]

    _, [gradient] = differentiable.run_with_gradients(lambda raw: run(raw, np.eye(2, dtype=bool)), [np.ones((2, 2))])
    assert (gradient != 0).tolist() == [[True, False], [False, True]]


def test_bad_arguments_raise_the_same_errors_on_every_backend(eager):
    x, batch, time, feature = _batch(eager)
    dims, mask, stranger = [batch, time], rfx.range_over_dim(time) != 1, rfx.Dim(3, name="stranger")
    packed, frames = rfx.pack_padded(x, dims=dims)
    picked, picks = rfx.masked_select(x, mask=mask, dims=[time])
    every, over_stranger = rfx.sequence_mask(time), rfx.range_over_dim(stranger)

    def scatter(backup=None, mask=mask):
        return rfx.masked_scatter(picked, backup, mask=mask, dims=[time], in_dim=picks)

    for error, message, call in [
        (ValueError, "pack_padded: dims is empty", lambda: rfx.pack_padded(x, dims=[])),
        (ValueError, "pack_padded: .* occurs twice", lambda: rfx.pack_padded(x, dims=[batch, time, batch])),
        (ValueError, "pack_padded: .* but not .stranger", lambda: rfx.pack_padded(x, dims=[stranger])),
        (TypeError, "pack_padded: .* ordered list", lambda: rfx.pack_padded(x, dims={batch, time})),
        (TypeError, "pack_padded: expected a Dim", lambda: rfx.pack_padded(x, dims=[0, 1])),
        (TypeError, "pack_padded: the source must be", lambda: rfx.pack_padded(x.raw_tensor, dims=dims)),
        (TypeError, "pack_padded: the entry 'n' must be", lambda: rfx.pack_padded({"x": x, "n": 3}, dims=dims)),
        (ValueError, "pack_padded: .* size 5, .* only 4", lambda: rfx.pack_padded(x, dims=dims, capacity=4)),
        (ValueError, "pack_padded: .*capacity.* -1", lambda: rfx.pack_padded(x, dims=dims, capacity=-1)),
        (TypeError, "pack_padded: .*capacity.* int", lambda: rfx.pack_padded(x, dims=dims, capacity=8.0)),
        (ValueError, "pack_padded: .* 5 .* out_dim has 3", lambda: rfx.pack_padded(x, dims=dims, out_dim=stranger)),
        (TypeError, "pack_padded: expected a Dim", lambda: rfx.pack_padded(x, dims=dims, out_dim=5)),
        (ValueError, "pad_packed: .* but not", lambda: rfx.pad_packed(packed, in_dim=stranger, dims=dims)),
        (ValueError, "pad_packed: .* give 3 .* has 5", lambda: rfx.pad_packed(packed, in_dim=frames, dims=[batch])),
        (ValueError, "pad_packed: .* twice", lambda: rfx.pad_packed(packed, in_dim=frames, dims=[*dims, batch])),
        (TypeError, "pad_packed: .* number", lambda: rfx.pad_packed(packed, in_dim=frames, dims=dims, pad_value="0")),
        (TypeError, "masked_select: the mask must be bool", lambda: rfx.masked_select(x, mask=mask * 1, dims=dims)),
        (TypeError, "masked_select: the mask must be an", lambda: rfx.masked_select(x, mask=mask.to_raw(), dims=dims)),
        (TypeError, "masked_select: the mask is None", lambda: rfx.masked_select(x, mask=None, dims=dims)),
        (ValueError, "masked_select: dims is empty", lambda: rfx.masked_select(x, mask=mask, dims=[])),
        (ValueError, "masked_select: the mask has", lambda: rfx.masked_select(x, mask=mask, dims=[feature])),
        (ValueError, "masked_select: .* cannot stay", lambda: rfx.masked_select(x, mask=mask, dims=[batch])),
        (ValueError, "masked_scatter: .* selects 2 .* at batch 0, .* has 1", lambda: scatter(mask=every)),
        (ValueError, "masked_scatter: the backup has the Dims .stranger", lambda: scatter(over_stranger)),
        (ValueError, "masked_scatter: a dict as backup", lambda: scatter({"x": x})),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_counts_that_agree_only_in_total_are_refused(mode):
    def scatter(raw, lengths, flags):
        y = rfx.from_padded(raw, lengths)
        mask = rfx.convert_to_tensor(flags, dims=[y.dims[0], rfx.Dim(2, name="slot")])
        return [rfx.masked_scatter(y, mask=mask, dims=mask.dims[1:], in_dim=y.dims[1]).raw_tensor]

    raw, flags = np.arange(1.0, 7).reshape(2, 3), np.array([[True, True], [False, True]])
    assert mode.run(scatter, [raw, np.array([2, 1]), flags])[0].tolist() == [[1, 2], [0, 4]]
    if mode.device is None:  # a failed assert would end the CUDA context
        with pytest.raises(mode.errors(ValueError), match="masked_scatter: the mask selects"):
            mode.run(scatter, [raw, np.array([1, 2]), flags])


@pytest.mark.parametrize("absurd", [2**35, 10**12, 2**62, 2**63 - 1])
def test_absurd_sizes_are_refused_before_anything_is_allocated(eager, absurd):
    x, batch, time, _ = _batch(eager, "float64")
    packed, frames = rfx.pack_padded(x, dims=[batch, time])

    def long():
        return rfx.Dim(rfx.convert_to_tensor(eager.array([absurd, 0, 1]), dims=[batch]), name="long")

    for call in (
        lambda: rfx.pack_padded(x, dims=[batch, time], capacity=absurd),
        lambda: rfx.masked_select(x, mask=rfx.sequence_mask(time), dims=[time], capacity=absurd),
        lambda: rfx.pad_packed(packed, in_dim=frames, dims=[batch, long()]),
        lambda: rfx.pad_packed(packed, in_dim=frames, dims=[batch, rfx.Dim(time.dyn_size_ext, capacity=absurd)]),
        lambda: rfx.sequence_mask(long()),
        lambda: rfx.replace_dim(x, in_dim=time, out_dim=rfx.Dim(time.dyn_size_ext, capacity=absurd)),
        lambda: rfx.scatter(x, indices=rfx.range_over_dim(time), indices_dim=time, out_dim=rfx.Dim(absurd)),
        lambda: rfx.from_padded(x.raw_tensor, eager.array([absurd, 0, 1])),
    ):
        with pytest.raises(ValueError, match=str(absurd)):
            call()


def test_sequences_of_new_lengths_are_scattered_over_the_old_ones(mode):
    def run(raw, lengths, flags):
        x = rfx.from_padded(raw, lengths)
        batch = x.dim("batch")
        mask = rfx.convert_to_tensor(flags, dims=[batch])
        picked, picks = rfx.masked_select(x, mask=mask, dims=[batch])
        longer = rfx.concat((picked, picked.dim("time")), (9, None))[0]
        y = rfx.masked_scatter(longer, x, mask=mask, dims=[batch], in_dim=picks)
        return [y.raw_tensor, y.dim("time").get_size_tensor().raw_tensor]

    inputs = [np.array([[1, 2], [3, np.nan], [4, np.nan]]), np.array([2, 1, 1]), np.array([True, False, True])]
    assert [y.tolist() for y in mode.run(run, inputs)] == [[[1, 2, 9], [3, 0, 0], [4, 9, 0]], [3, 1, 2]]


def test_a_mask_is_broadcast_over_the_dims_that_it_lacks(mode):
    def run(raw, flags):
        batch, time = dims = [rfx.Dim(2, name="batch"), rfx.Dim(3, name="time")]
        x, mask = rfx.convert_to_tensor(raw, dims=dims), rfx.convert_to_tensor(flags, dims=[time])
        picked, picks = rfx.masked_select(x, mask=mask, dims=dims)
        return [picked.raw_tensor, rfx.masked_scatter(picked, -1, mask=mask, dims=dims, in_dim=picks).raw_tensor]

    results = mode.run(run, [np.arange(6.0).reshape(2, 3), np.array([True, False, True])])
    assert [y.tolist() for y in results] == [[0, 2, 3, 5], [[0, -1, 2], [3, -1, 5]]]


def test_a_mask_over_whole_sequences_selects_their_valid_positions(eager):
    x, batch, time, _ = _batch(eager)
    mask = rfx.convert_to_tensor(eager.array([False, True, True]), dims=[batch])
    assert rfx.masked_select(x, mask=mask, dims=[batch, time])[0].to_list() == x.to_list()[2]


@pytest.mark.parametrize(
    "pack", [lambda x, dims: rfx.pack_padded(x, dims=dims)[0], lambda x, d: rfx.Packing(d).pack(x)]
)
def test_an_entry_with_a_time_dim_of_its_own_is_refused(pack):
    samples = [{"ids": [1, 2], "labels": [3, 4]}, {"ids": [5], "labels": [6]}]
    batch = rfx.data.collate(samples)
    with pytest.raises(ValueError, match="has .labels_time.* in place of .ids_time.*time_dims=.*coords"):
        pack(batch, batch["ids"].dims)
    packing = rfx.Packing(batch["ids"].dims)
    repeated = rfx.gather(batch["labels"], indices=packing.coords(batch["ids"].dims[0]))  # the remedy
    assert repeated.to_list() == [[3, 4], [3, 4], [6]]
    with pytest.raises(ValueError, match="no operand has all.*time_dims="):
        batch["ids"] + batch["labels"]
    shared = rfx.data.collate(samples, time_dims={"ids": "time", "labels": "time"})
    assert pack(shared, shared["ids"].dims)["labels"].to_list() == [3, 4, 6]


def test_a_frameworks_own_tensor_is_named_with_its_package():
    import torch

    with pytest.raises(TypeError, match="must be an rfx.Tensor, got torch.Tensor"):
        rfx.pack_padded(torch.ones(2), dims=[rfx.Dim(2)])


def test_equal_names_say_nothing_of_the_lengths_of_scattered_sequences(mode):
    def fn(raw, lengths, new, new_lengths, chosen):
        x = rfx.from_padded(raw, lengths)
        batch = x.dims[0]
        mask = rfx.convert_to_tensor(chosen, dims=[batch])
        rows = rfx.masked_select(mask, mask=mask, dims=[batch], capacity=1)[1]
        source = rfx.from_padded(new, new_lengths, batch=rows)
        y = rfx.masked_scatter(source, x, mask=mask, dims=[batch], in_dim=rows)
        return [y.copy_masked(0).raw_tensor, y.dim("time").get_size_tensor().raw_tensor]

    inputs = [[[1, 2, 3], [4, 5, 9]], [3, 2], [[10, 20, 30]], [3], [False, True]]
    assert [y.tolist() for y in mode.run(fn, map(np.array, inputs))] == [[[1, 2, 3], [10, 20, 30]], [3, 3]]
