"""Packing.from_segment_ids: the samples of rows, without the tails."""

import pickle

import numpy as np
import pytest

import rfx
from rfx.data import RowPacker, Source, collate_rows

SAMPLES = [[5, 6], [], [7], [8, 9, 1, 2], [3]]


def rows(backend="numpy"):
    samples = [{"x": np.array(x, np.float32), "row_idx": row} for x, row in zip(SAMPLES, [0, 0, 0, 1, 3])]
    return collate_rows(samples, length=4, rows=5, pad_value=np.nan).to(backend)


@pytest.mark.parametrize("max_sequences", [None, 7])
def test_the_sequences_are_the_samples_in_their_order(backend, max_sequences):
    batch = rows(backend)
    packing = rfx.Packing.from_segment_ids(batch["segment_ids"], max_sequences=max_sequences)
    packed = packing.pack(batch["x"])
    assert packed.to_list() == sum(SAMPLES, []) and packing.pad(packed).to_list() == SAMPLES
    assert packing.position_ids.to_list() == packing.pack(batch["position_ids"]).to_list()
    assert np.asarray(packing.cu_seqlens)[:6].tolist() == [0, 2, 2, 3, 7, 8]
    for y in (packed, batch["x"]):
        assert packing.reduce(y).to_list() == list(map(sum, SAMPLES))
        assert rfx.reduce_argmax(y, axis=packing).to_list() == [1, 0, 0, 1, 0]
        assert rfx.moments(y, axis=packing, mask=batch["x"] > 2)[0].to_list() == [5.5, 0, 7, 8.5, 3]
    returns = packing.rows.pad(rfx.cumsum(packed, axis=packing, reverse=True))
    assert returns.dims == batch["x"].dims and returns.to_list()[:2] == [[11, 6, 7, 0], [20, 12, 3, 2]]
    both = packing.pack({"x": batch["x"], "sum": packing.reduce(packed)})
    assert both["x"].to_list() == packed.to_list() and both["sum"].to_list() == [11, 11, 7, 20, 20, 20, 20, 3]


def test_results_line_up_with_the_meta_of_a_row_packer():
    dataset = [{"x": list(range(n))} for n in np.random.default_rng(0).integers(0, 9, 80)]
    for samples in RowPacker(Source(dataset, shuffle=True), length=12, rows=3):
        batch = collate_rows(samples, length=12, rows=3)
        packing = rfx.Packing.from_segment_ids(batch["segment_ids"])
        found, given = (
            packing.pad(packing.pack(batch["x"])).to_list(),
            [dataset[i]["x"] for i in batch.meta["dataset_idx"]],
        )
        assert found == given[: len(found)] and not any(given[len(found) :])


def test_an_empty_sample_at_the_end_of_a_row_keeps_its_place():
    batch = collate_rows([{"x": x} for x in ([1, 1], [], [], [2, 2], [3])], length=2)
    assert rfx.Packing.from_segment_ids(batch["segment_ids"]).reduce(batch["x"]).to_list() == [2, 0, 0, 4, 3]
    assert batch.meta["row_idx"] == [0, 1, 1, 1, 2] and batch["segment_ids"].to_list() == [[1, 1], [3, 3], [1, 0]]


def test_ops_that_keep_the_shape_give_rows_back(backend):
    batch = rows(backend)
    ids, x = [batch[key].copy_transpose(batch[key].dims[::-1]) for key in ("segment_ids", "x")]
    packing = rfx.Packing.from_segment_ids(ids)
    for y, expected in [
        (rfx.cumsum(x, axis=packing), [5, 11, 7, 0]),
        (rfx.shift_left(x, axis=packing, pad_value=-1), [6, -1, -1, 0]),
        (rfx.softmax(x, axis=packing, mask=x > 5), [0, 1, 1, 0]),
        *zip(rfx.sort(x, axis=packing, descending=True), [[6, 5, 7, 0], [1, 0, 0, 0]]),
    ]:
        assert y.dims == x.dims and y.copy_transpose(batch["x"].dims).to_list()[0] == expected
    assert rfx.last(x, axis=packing).to_list() == [6, 0, 7, 2, 3]
    values, positions, best = rfx.top_k(x, axis=packing, k=2)
    assert values.to_list() == [[6, 5], [], [7], [9, 8], [3]] and values.dims == (packing.dims[0], best)
    assert positions.to_list() == [[1, 0], [], [0], [1, 0], [0]]
    assert packing.reduce(x, "max", mask=x < 9).to_list() == [6, -np.inf, 7, 8, 3]


def test_a_tensor_over_only_the_positions_is_the_same_in_each_row():
    packing = rfx.Packing.from_segment_ids([[1, 1, 2], [1, 1, 0]])
    assert rfx.cumsum(rfx.range_over_dim(packing.rows.dims[1]) + 1, axis=packing).to_list() == [[1, 3, 3], [1, 3, 0]]


def test_a_dim_in_place_of_the_rows_or_the_positions_is_refused():
    batch = rows()
    x, packing = batch["x"], rfx.Packing.from_segment_ids(batch["segment_ids"])
    for axis in x.dims:
        cut = rfx.slice(x, axis=axis, start=1)[0]
        for op in (rfx.reduce_sum, rfx.reduce_argmax, rfx.softmax, rfx.cumsum, rfx.moments, rfx.last, rfx.sort):
            with pytest.raises(ValueError, match=rf"{op.__name__}: x has the Dims .* but not \({axis.name}="):
                op(cut, axis=packing)
        for call in (packing.pack, packing.reduce, lambda y: packing.pack({"x": x, "y": y})):
            with pytest.raises(ValueError, match=rf"but not \({axis.name}=.*packing.rows.pack"):
                call(cut)


@pytest.mark.parametrize("ids", [[[1, 1, 2], [1, 0, 0]], np.array([[1, 1, 2], [1, 0, 0]], np.uint8), [1, 1, 2, 3, 0]])
def test_raw_ids_get_the_dims_of_collate_rows(ids):
    packing = rfx.Packing.from_segment_ids(ids)
    assert packing.dims[1].get_size_tensor().to_list() == [2, 1, 1]
    assert packing.rows.dims[-1] == rfx.Dim(np.shape(ids)[-1], name="position")


@pytest.mark.parametrize("ids", [[], [[]], np.zeros((0, 4), int), np.zeros((2, 0), int), [[0, 0]]])
def test_rows_without_samples_give_a_batch_of_0(ids):
    packing = rfx.Packing.from_segment_ids(ids)
    assert packing.cu_seqlens.tolist() == [0] and packing.reduce(packing.position_ids).to_list() == []


@pytest.mark.parametrize("ids", [[], [[]], [[], []]])
def test_so_do_no_position_ids(ids):
    assert rfx.Packing.from_position_ids(ids).cu_seqlens.tolist() == [0]


@pytest.mark.parametrize("ids", [[[0, 0, 1]], [[1, 2, 1]], [[1, 0, 2]], [[1, -1, -1]]])
def test_ids_that_do_not_count_up_from_1_are_refused(array, ids):
    with pytest.raises(ValueError, match="from_segment_ids: the segment ids do not count up from 1 at row 0, position"):
        rfx.Packing.from_segment_ids(array(ids))


@pytest.mark.parametrize(
    "ids",
    [
        [[1, 1, 2, 0], [3, 3, 4, 4]],
        [[1, 2, 2], [0, 0, 0], [2, 3, 0]],
        [[7, 7], [4, 5]],
        [[10**7] * 2],
        [[1, 2**31 - 1]],
    ],
)
def test_ids_of_a_whole_batch_or_dataset_are_refused(array, ids):
    for given in (array(ids), rfx.from_padded(array(ids), [len(row) for row in ids])):
        with pytest.raises(ValueError, match="from_segment_ids: the segment ids do not start again from 1 in each row"):
            rfx.Packing.from_segment_ids(given)


def test_the_same_ids_from_collate_rows_have_empty_samples(backend):
    batch = collate_rows([{"x": x} for x in ([1, 1], [], [2])], length=2).to(backend)
    assert batch["segment_ids"].to_list() == [[1, 1], [2, 0]]
    assert rfx.Packing.from_segment_ids(batch["segment_ids"]).reduce(batch["x"]).to_list() == [2, 0, 2]
    raw = rfx.Packing.from_segment_ids([[1, 3, 0], [2, 2, 0], [1, 0, 0]])
    assert raw.dims[1].get_size_tensor().to_list() == [1, 0, 1, 0, 2, 1]


def test_other_bad_input_is_refused():
    with pytest.raises(ValueError, match="more samples than max_sequences"):
        rfx.Packing.from_segment_ids([[1, 2], [1, 0]], max_sequences=2)
    with pytest.raises(TypeError, match="must be integers"):
        rfx.Packing.from_segment_ids([[1.0]])
    with pytest.raises(ValueError, match="have the shape"):
        rfx.Packing.from_segment_ids([[[1]]])
    with pytest.raises(ValueError, match="from_segment_ids"):
        rfx.Packing.from_segment_ids([[1, 2**50]])


def _sums(packing, x):
    return packing.reduce(x)


def test_it_survives_a_pickle():
    batch = rows()
    packing, x = pickle.loads(pickle.dumps((rfx.Packing.from_segment_ids(batch["segment_ids"]), batch["x"])))
    assert _sums(packing, x).to_list() == list(map(sum, SAMPLES))


@pytest.mark.parametrize("backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("tf", "jax")])
def test_it_crosses_into_a_compiled_function(backend):
    import rfx_jax
    import rfx_tf

    batch = rows(backend)
    packing = rfx.Packing.from_segment_ids(batch["segment_ids"], max_sequences=6)
    compiled = rfx_tf.function(_sums) if backend == "tf" else rfx_jax.jit(_sums)
    assert compiled(packing, batch["x"]).to_list() == list(map(sum, SAMPLES))
