import numpy as np
import pytest

import rfx


def _sums(packing, rows):
    y = rfx.convert_to_tensor(rows, dims=[packing.dim])
    return [
        packing.reduce(y).raw_tensor,
        packing.pad(y).raw_tensor,
        packing.cu_seqlens,
        packing.position_ids.raw_tensor,
    ]


@pytest.mark.parametrize("capacity", [None, 6])
def test_offsets_give_the_packing_of_rows_that_are_packed_already(mode, capacity):
    def run(offsets, rows):
        return _sums(rfx.Packing.from_cu_seqlens(offsets, capacity=capacity, max_seqlen=capacity and 3), rows)

    found = mode.run(run, [np.array([0, 2, 2, 5], np.int32), np.arange(1.0, 1 + (capacity or 5))])
    assert [y.tolist() for y in found] == [
        [3, 0, 12],
        [[1, 2, 0], [0, 0, 0], [3, 4, 5]],
        [0, 2, 2, 5],
        [0, 1, 0, 1, 2, 0][: capacity or 5],
    ]


@pytest.mark.parametrize("most", [None, 4])
def test_position_ids_give_it_too(mode, most):
    def run(ids, rows):
        return _sums(rfx.Packing.from_position_ids(ids, max_sequences=most), rows)

    sums, padded, offsets, ids = mode.run(run, [np.array([[0, 1, 0], [0, 1, 2]]), np.arange(1.0, 7)])
    assert (sums[:3].tolist(), padded[:3, :3].tolist()) == ([3, 3, 15], [[1, 2, 0], [3, 0, 0], [4, 5, 6]])
    assert (offsets[:4].tolist(), ids.tolist()) == ([0, 2, 3, 6], [0, 1, 0, 0, 1, 2])


def test_the_rows_of_collate_rows_keep_their_dims(backend):
    samples = [{"ids": np.array(ids), "row_idx": row} for ids, row in [([1, 2], 0), ([3], 0), ([4, 5, 6], 1)]]
    batch = rfx.data.collate_rows(samples, length=3).to(backend)
    packing = rfx.Packing.from_position_ids(batch["position_ids"])
    assert packing.dim is batch["ids"].dims[1] and packing.dims[0] is batch["ids"].dims[0]
    assert packing.pad(batch["ids"]).to_list() == [[[1, 2], [3]], [[4, 5, 6]]]
    assert rfx.shift_left(batch["ids"], axis=packing, pad_value=-100).to_list() == [[2, -100, -100], [5, 6, -100]]


def test_a_tensor_of_ids_with_a_capacity_keeps_its_dim(array):
    x = rfx.from_padded(array([[1, 2], [3, 9]]), [2, 1])
    first = rfx.Packing(x.dims, capacity=5)
    second = rfx.Packing.from_position_ids(first.position_ids)
    assert second.dim is first.dim and second.pad(first.pack(x)).to_list() == x.to_list()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64"])
def test_any_integers_will_do_and_so_will_none(array, dtype):
    assert rfx.Packing.from_cu_seqlens(array(np.array([0, 3], dtype))).dims[1].dyn_size_ext.to_list() == [3]
    for packing in (rfx.Packing.from_cu_seqlens(array(np.zeros(1, dtype))), rfx.Packing.from_position_ids([])):
        assert (packing.dim.get_dim_value(), packing.dims[0].get_dim_value()) == (0, 0)


def test_bad_offsets_and_ids_are_refused(array):
    offsets, ids = rfx.Packing.from_cu_seqlens, rfx.Packing.from_position_ids
    for error, message, call in [
        (ValueError, "the first offset is not 0", lambda: offsets(array([2, 3]))),
        (ValueError, "the offsets decrease at batch 1", lambda: offsets(array(np.array([0, 3, 2], np.uint8)))),
        (ValueError, "the offsets have the Dims", lambda: offsets([])),
        (ValueError, "the offsets have the shape", lambda: offsets(array([[0, 1]]))),
        (TypeError, "must be integers", lambda: offsets(array([0.0, 1.0]))),
        (ValueError, "longer than max_seqlen at batch 0", lambda: offsets(array([0, 3]), max_seqlen=2)),
        (ValueError, "do not count up from 0 at packed 0", lambda: ids(array([2, 3, 2]))),
        (ValueError, "do not count up from 0 at packed 2", lambda: ids(array([0, 1, 3]))),
        (ValueError, "from_position_ids: there are more sequences", lambda: ids(array([0, 0]), max_sequences=1)),
    ]:
        with pytest.raises(error, match=message):
            call()
