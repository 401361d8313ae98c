"""The kernels behind the public ops, which hand over whatever arrays they are given."""

import numpy as np
import pytest

import rfx
from rfx._backends import NUMPY
from tests.engines.kernels.helpers import LAYOUTS, WILD, byte_mask, laid_out, noise

SINCE_NUMPY_2 = pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 has no such dtype")


def chosen(lines, width, lengths, mask):
    """For each line, the positions that are selected."""
    flags = [[1] * width] * lines if mask is None else mask.view(np.uint8).tolist()
    return [[t for t in range(width if lengths is None else lengths[i]) if flags[i][t]] for i in range(lines)]


@pytest.fixture(params=["tensor", "dict"])
def call(request):
    def call(op, x, **options):
        if request.param == "tensor":
            return op(x, **options)
        result = op({"x": x}, **options)
        return (result[0]["x"], result[1]) if isinstance(result, tuple) else result["x"]

    return call


def check_public_ops(call, raw, lengths, flags, index):
    x = rfx.from_padded(raw, lengths)
    batch, time = dims = x.dims[:2]
    rows = [raw[i, :n].tolist() for i, n in enumerate(lengths.tolist())]
    packed, frames = call(rfx.pack_padded, x, dims=dims)
    assert packed.to_list() == [row for sequence in rows for row in sequence]
    assert call(rfx.pad_packed, packed, in_dim=frames, dims=dims).to_list() == rows

    mask, picks = rfx.convert_to_tensor(flags, dims=dims), chosen(*flags.shape, lengths, flags)
    selected, kept = call(rfx.masked_select, x, mask=mask, dims=[time])
    assert selected.to_list() == [[sequence[t] for t in own] for sequence, own in zip(rows, picks)]
    zero = np.zeros(raw.shape[2:], raw.dtype).tolist()
    assert call(rfx.masked_scatter, selected, mask=mask, dims=[time], in_dim=kept).to_list() == [
        [row if t in own else zero for t, row in enumerate(sequence)] for sequence, own in zip(rows, map(set, picks))
    ]

    indices = rfx.convert_to_tensor(index, dims=[batch, rfx.Dim(index.shape[1])])
    assert call(rfx.gather, x, indices=indices, axis=time, clip_to_valid=True).to_list() == [
        [sequence[min(max(i, 0), len(sequence) - 1)] if sequence else zero for i in own]
        for sequence, own in zip(rows, index.tolist())
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 3), (0, 5), (3, 0, 2), (3, 5, 0)])
def test_ops_take_every_layout_of_data_lengths_masks_and_indices(rng, call, layout, shape):
    arrays = noise(rng, shape, "i4"), rng.integers(0, shape[1] + 1, shape[0]), byte_mask(rng, shape[:2])
    index = np.tile([1, 0, 4, *WILD], (shape[0], 1))
    check_public_ops(call, *[laid_out(array, layout) for array in (*arrays, index)])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "u8", ">i4", ">i8"])
def test_ops_take_lengths_and_indices_of_every_integer_dtype(rng, call, dtype):
    index = np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]] * 3, dtype)
    check_public_ops(call, noise(rng, (3, 5), "i2"), np.array([5, 0, 2], dtype), byte_mask(rng, (3, 5)), index)


@pytest.mark.parametrize("dtype", [object, pytest.param("T", marks=SINCE_NUMPY_2), "U30", "M8[s]", "i4,O"])
def test_values_that_hold_references_or_have_no_buffer_format_move(rng, call, dtype):
    raw = (np.arange(15).reshape(3, 5) + 10**9).astype(dtype)
    check_public_ops(call, raw, np.array([5, 0, 2]), byte_mask(rng, (3, 5)), np.array([[0, 9]] * 3))


def test_ops_follow_the_backends_thread_count(rng, call, monkeypatch):
    asked = []
    monkeypatch.setattr(type(NUMPY), "threads", lambda self: asked.append(3) or 3)
    raw = noise(rng, (3, 40), "S65536")
    check_public_ops(call, raw, np.array([40, 0, 33]), byte_mask(rng, (3, 40), 0.9), rng.integers(0, 40, (3, 30)))
    assert asked


@pytest.mark.parametrize("index", [2, 3, *WILD])
def test_gather_refuses_a_wild_index(call, index):
    x = rfx.from_padded(np.ones((2, 3)), [3, 2])
    indices = rfx.convert_to_tensor(np.array([[0], [index]]), dims=[x.dim("batch"), rfx.Dim(1)])
    with pytest.raises(IndexError, match=f"gather: the index {index} "):
        call(rfx.gather, x, indices=indices, axis=x.dim("time"))


@pytest.mark.parametrize("length", [4, *WILD])
def test_lengths_changed_in_place_never_reach_a_kernel(call, length):
    lengths = np.array([3, 2])
    x = rfx.from_padded(np.arange(1, 7).reshape(2, 3), lengths)
    batch, time = x.dims
    mask, indices = x > 0, rfx.convert_to_tensor(np.array([[0], [2**40]]), dims=[batch, rfx.Dim(1)])
    packed, frames = rfx.pack_padded(x, dims=x.dims)
    lengths[1] = length
    for op, options in [(rfx.pack_padded, {}), (rfx.masked_select, {"mask": mask})]:
        assert call(op, x, dims=x.dims, **options)[0].to_list() == [1, 2, 3, 4, 5]
    for op, options in [(rfx.pad_packed, {}), (rfx.masked_scatter, {"mask": mask})]:
        assert call(op, packed, dims=x.dims, in_dim=frames, **options).to_list() == [[1, 2, 3], [4, 5]]
    assert call(rfx.gather, x, indices=indices, axis=time, clip_to_valid=True).to_list() == [[1], [5]]


@pytest.mark.parametrize("length", WILD)
def test_a_wild_length_in_padding_is_never_used(call, length):
    batch = rfx.Dim(2, name="batch")
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch]), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[1, 2], [2, length]], dims=[batch, hyps]), name="time")
    x = rfx.convert_to_tensor(np.arange(8).reshape(2, 2, 2), dims=[batch, hyps, time])
    packed, frames = call(rfx.pack_padded, x, dims=x.dims)
    assert packed.to_list() == [0, 2, 3, 4, 5]
    assert call(rfx.pad_packed, packed, in_dim=frames, dims=x.dims).to_list() == [[[0], [2, 3]], [[4, 5]]]
