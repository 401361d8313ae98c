import itertools
import pickle

import numpy as np
import pytest

import rfx

ROWS = [[1], [2, 3, 4]]
ORDERS = {
    "plain": lambda batch, time: dict(dims=[batch, time]),
    "sorted": lambda batch, time: dict(dims=[batch, time], enforce_sorted=True),
    "time-major": lambda batch, time: dict(dims=[time, batch]),
}
OTHER = [(a, b) for a in ORDERS for b in ORDERS if a != b]
REFUSAL = "the rows along 'packed' were packed over"


@pytest.mark.parametrize(("packed_as", "padded_as"), OTHER)
def test_rows_are_padded_only_in_the_order_that_they_were_packed_in(mode, packed_as, padded_as):
    def round_trip(back):
        def fn(raw, lengths):
            x = rfx.from_padded(raw, lengths)
            packed, rows = rfx.pack_padded(x, **ORDERS[packed_as](*x.dims))
            return [rfx.pad_packed(packed * 2, in_dim=rows, **ORDERS[back](*x.dims)).to_raw(*x.dims)]

        return mode.run(fn, [np.array([[1, 9, 9], [2, 3, 4]]), np.array([1, 3])])[0].tolist()

    assert round_trip(packed_as) == [[2, 0, 0], [4, 6, 8]]
    with pytest.raises(Exception, match=REFUSAL):  # a compiler may wrap the ValueError
        round_trip(padded_as)


def test_every_way_back_and_every_reuse_of_the_dim_looks_at_the_order():
    x = rfx.from_list(ROWS)
    batch, time = x.dims
    packed, rows = rfx.pack_padded(x, dims=[time, batch])
    plain = rfx.Packing(x.dims)
    for call in (
        lambda: rfx.masked_scatter(packed, mask=x > 0, dims=x.dims, in_dim=rows),
        lambda: rfx.pack_padded(x, dims=x.dims, out_dim=rows),
        lambda: rfx.masked_select(x, mask=x > 0, dims=x.dims, out_dim=rows),
        lambda: rfx.replace_dim(packed, in_dim=rows, out_dim=plain.dim),
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            call()


def test_the_order_of_static_axes_counts_too():
    x = rfx.convert_to_tensor([[1, 2], [3, 4]], dims=[rfx.Dim(2), rfx.Dim(2)])
    packed, rows = rfx.pack_padded(x, dims=x.dims)
    with pytest.raises(ValueError, match=REFUSAL):
        rfx.pad_packed(packed, in_dim=rows, dims=x.dims[::-1])


def test_a_renamed_dim_keeps_the_order():
    x = rfx.from_list(ROWS)
    packed, rows = rfx.pack_padded(x, dims=x.dims, enforce_sorted=True)
    packed, rows = rfx.replace_dim(packed, in_dim=rows, out_dim="tokens")
    with pytest.raises(ValueError, match="'tokens' were packed over .batch, time., longest first"):
        rfx.pad_packed(packed, in_dim=rows, dims=x.dims)


@pytest.mark.parametrize("orders", [*itertools.product(ORDERS, repeat=2)], ids=" and ".join)
def test_the_rows_of_two_batches_are_those_of_the_joined_batch_only_in_the_plain_order(orders):
    batches = [rfx.from_list(ROWS), rfx.from_list([[5, 6], [], [7, 8, 9, 1]])]
    both, _ = rfx.concat(*[(x, x.dims[0]) for x in batches])
    parts = [rfx.pack_padded(x, **ORDERS[order](*x.dims)) for x, order in zip(batches, orders)]
    packed, rows = pickle.loads(pickle.dumps(rfx.concat(*parts)))
    for back in ORDERS:
        if {back, *orders} == {"plain"}:
            assert rfx.pad_packed(packed, in_dim=rows, dims=both.dims).to_list() == both.to_list()
            continue
        with pytest.raises(ValueError, match="were packed over" if orders == ("plain",) * 2 else "concat has joined"):
            rfx.pad_packed(packed, in_dim=rows, **ORDERS[back](*both.dims))
    for x, order, y in zip(batches, orders, rfx.split(packed, axis=rows, out_dims=[dim for _, dim in parts])):
        assert (
            rfx.pad_packed(y, in_dim=y.dims[0], **ORDERS[order](*x.dims)).copy_transpose(x.dims).to_list()
            == x.to_list()
        )
    picked, picks = rfx.masked_select(packed, mask=packed > 4, dims=[rows])
    assert rfx.masked_scatter(picked, packed, mask=packed > 4, dims=[rows], in_dim=picks).to_list() == packed.to_list()


def test_a_dim_that_is_made_from_a_packed_one_keeps_the_order():
    x = rfx.from_list(ROWS)
    packed, rows = rfx.pack_padded(x, dims=x.dims, enforce_sorted=True)
    for y, dim in (
        rfx.slice(packed, axis=rows, start=0),
        rfx.merge_dims(packed, dims=[rows]),
        rfx.concat((packed, rows)),
        rfx.pad(packed, axis=rows),
        rfx.masked_select(packed, mask=packed > 0, dims=[rows]),
    ):
        assert rfx.pad_packed(y, in_dim=dim, dims=x.dims, enforce_sorted=True).to_list() == ROWS
        with pytest.raises(ValueError, match="were packed over"):
            rfx.pad_packed(y, in_dim=dim, dims=x.dims)


def test_packed_rows_are_split_only_in_their_order():
    x = rfx.convert_to_tensor([[1, 2], [3, 4]], dims=[rfx.Dim(2, name="a"), rfx.Dim(2, name="b")])
    packed, rows = rfx.pack_padded(x, dims=x.dims)
    assert rfx.split_dims(packed, axis=rows, dims=x.dims).to_list() == x.to_list()
    with pytest.raises(ValueError, match=REFUSAL):
        rfx.split_dims(packed, axis=rows, dims=x.dims[::-1])


def test_rows_may_go_to_other_dims_in_the_same_order():
    x, y = rfx.from_list(ROWS), rfx.from_list([[0, 0], [0, 0]], time_name="other")
    packed, rows = rfx.pack_padded(x, dims=x.dims)
    assert rfx.pad_packed(packed, in_dim=rows, dims=y.dims).to_list() == [[1, 2], [3, 4]]


def test_rows_that_the_user_wrapped_go_in_any_order():
    x, rows = rfx.from_list(ROWS), rfx.Dim(4, name="packed")
    packed = rfx.convert_to_tensor([2, 3, 4, 1], dims=[rows])
    assert rfx.pad_packed(packed, in_dim=rows, dims=x.dims, enforce_sorted=True).to_list() == ROWS


def test_under_a_mask_a_static_axis_may_be_time():
    x = rfx.from_list(ROWS)
    batch, time = x.dims
    grid = rfx.convert_to_tensor([[1, 2], [0, 3], [0, 4]], dims=[rfx.Dim(3, name="width"), batch])
    selected, rows = rfx.masked_select(grid, mask=grid > 0, dims=grid.dims)
    assert rfx.pad_packed(selected, in_dim=rows, dims=[time, batch]).copy_transpose(x.dims).to_list() == ROWS
    packed, rows = rfx.pack_padded(x, dims=[time, batch])
    assert rfx.masked_scatter(packed, mask=grid > 0, dims=grid.dims, in_dim=rows).to_list() == grid.to_list()
    packed, rows = rfx.pack_padded(x, dims=[batch, time])
    with pytest.raises(ValueError, match=REFUSAL):
        rfx.masked_scatter(packed, mask=grid > 0, dims=grid.dims, in_dim=rows)
