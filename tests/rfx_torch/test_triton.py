"""The Triton engine against the portable one, on sizes that cross its blocks, and what it launches."""

import contextlib
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import rfx
from benchmarks.everyday import calls
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes, programs, triton_calls

DEVICE, HOST_LENGTHS = modes.TRITON
PORTABLE = modes.Torch("torch-portable", kernels=False)
WITH_TRITON = modes.params([DEVICE, modes.CUDA[0]])
interpreted = pytest.mark.triton
LAUNCHES = Path(__file__).with_name("launches.md").read_text("utf-8")


@interpreted
@pytest.mark.parametrize("mode", modes.TRITON, ids=repr)
@pytest.mark.again
def test_the_catalogue_runs_on_the_kernels(mode):
    for program in programs.PROGRAMS.values():
        mode.run(program.bind(programs.CAPACITY), program.inputs())
        assert set(mode.launched) - {"measure", "tabulate"}, program


@pytest.mark.parametrize("mode", modes.params([*modes.TRITON, *modes.CUDA]))
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((600, 2), "bool", marks=pytest.mark.again),
        pytest.param((2, 1100), "int64", marks=pytest.mark.again),
        ((3, 70, 16), "float16"),
        pytest.param((2, 3, 523), "float32", marks=pytest.mark.again),
        ((3, 5, 48), "uint8"),
    ],
    ids=str,
)
def test_rows_move_as_they_do_the_portable_way(mode, shape, dtype):
    arrays = triton_calls.batch(shape, dtype)
    for found, wanted in zip(
        mode.run(triton_calls.moves, arrays), PORTABLE.run(triton_calls.moves, arrays), strict=True
    ):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("mode", WITH_TRITON)
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((2, 600), "float64", 1e-11),
        ((2, 140, 3), "float32", 1e-4),
        ((2, 35, 72), "bfloat16", 2e-2),
        ((3, 5, 8), "float16", 3e-3),
    ],
    ids=str,
)
@pytest.mark.again
def test_floats_and_their_gradients_are_those_of_the_portable_way(mode, shape, dtype, tolerance):
    arrays = triton_calls.batch(shape, dtype)
    (results, gradients), expected = [m.run_with_gradients(triton_calls.sums, arrays) for m in (mode, PORTABLE)]
    for found, wanted in zip(results + gradients, expected[0] + expected[1], strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), tolerance, 4 * tolerance, equal_nan=False)


@pytest.mark.parametrize("mode", WITH_TRITON)
@pytest.mark.parametrize("name", triton_calls.ALONG)
def test_nan_infinity_and_ties_give_what_they_give_the_portable_way(mode, name):
    inf, nan = np.inf, np.nan
    values = np.array([[1, nan, 2], [inf, 1, inf], [-inf, -inf, 9], [3, 3, -inf], [nan, nan, nan]], np.float32)

    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [getattr(rfx, name)(x, axis=x.dims[1]).raw_tensor]

    found, wanted = [m.run_with_gradients(run, [values, np.array([3, 3, 2, 3, 0])]) for m in (mode, modes.TORCH)]
    for part in (0, 1):
        np.testing.assert_allclose(found[part], wanted[part], 1e-6, 1e-6)


@pytest.mark.parametrize("mode", WITH_TRITON)
def test_16_bit_floats_add_up_in_float32(mode):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        sent = rfx.scatter(x, indices=rfx.cast(x, "int64") - 1, indices_dim=x.dims[1], out_dim=rfx.Dim(1))
        return rfx.reduce_sum(x, axis=x.dims[1]).raw_tensor, sent.raw_tensor[:, 0]

    results = mode.run(run, [np.ones((1, 1100), numpy_dtype("bfloat16")), np.array([1024])])
    assert [y.astype(float).tolist() for y in results] == [[1024], [1024]]


@pytest.mark.parametrize("mode", WITH_TRITON)
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda z: z, [1 + 2j, 3 + 4j, 5 + 6j]),
        (lambda z: z.to(torch.complex128), [1 + 2j, 3 + 4j, 5 + 6j]),
        (lambda z: z.conj(), [1 - 2j, 3 - 4j, 5 - 6j]),
        (lambda z: z.conj().imag, [-2, -4, -6]),
        (lambda z: z.real.T, [1, 5, 3]),
        (
            lambda z: torch.arange(17.0, device=z.device)[1:].view(2, 2, 4),
            [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]],
        ),
    ],
    ids=["complex", "16 bytes", "conjugated", "negated", "strided", "unaligned"],
)
def test_unusual_arrays_move_as_they_read(mode, change, expected):
    with mode.active():
        x = rfx.from_padded(change(mode.array(np.array([[1 + 2j, 3 + 4j], [5 + 6j, 0]], "F"))), mode.array([2, 1]))
        assert rfx.pack_padded(x, dims=x.dims[:2])[0].to_list() == expected


@pytest.mark.parametrize("mode", WITH_TRITON)
def test_arrays_overwritten_before_the_backward_pass_change_no_gradient(mode):
    with mode.active():
        raw, lengths = mode.array([[1.0, 2.0], [3.0, 4.0]]).requires_grad_(), mode.array([2, 1])
        keep, index = mode.array([[False, True], [True, True]]), mode.array([0, 0])
        x = rfx.from_padded(raw, lengths)
        picked, _ = rfx.masked_select(x, mask=rfx.convert_to_tensor(keep, dims=x.dims), dims=x.dims)
        taken = rfx.gather(x, indices=rfx.convert_to_tensor(index, dims=x.dims[:1]), axis=x.dims[1])
        total = picked.raw_tensor.sum() + 10 * taken.raw_tensor.sum() + 100 * x.copy_masked(0).raw_tensor.sum()
        keep.logical_not_(), index.fill_(1), lengths.zero_()
        total.backward()
    assert raw.grad.tolist() == [[110, 101], [111, 0]]


@pytest.mark.parametrize("mode", modes.params([*modes.TRITON, *modes.CUDA]))
def test_the_portable_engine_uses_the_plans_for_gradients_of_the_second_order(mode):
    def run(raw, *others):
        total = sum((y.double() ** 2).sum() for y in triton_calls.sums(raw, *others))
        return torch.autograd.grad(total, raw, create_graph=True)

    arrays = triton_calls.batch((2, 4, 2), "float64")
    np.testing.assert_allclose(
        mode.run_with_gradients(run, arrays), PORTABLE.run_with_gradients(run, arrays), 1e-9, 1e-9
    )


@interpreted
@pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)
def test_the_portable_engine_can_do_all_the_rest_by_the_kernels_plans(program):
    from rfx_torch._triton import Unsupported, engine

    with mock.patch.object(engine, "vectors", side_effect=Unsupported):
        programs.check(DEVICE, program, programs.CAPACITY)
    assert "tabulate" in DEVICE.launched and not {"pad", "keep", "copy", "pick_and_take", "reduce"} & set(
        DEVICE.launched
    )


@interpreted
def test_a_packing_made_by_the_kernels_serves_compiled_code_and_batches_of_gradients():
    with DEVICE.active():
        x = rfx.from_padded(torch.ones(2, 2), torch.tensor([2, 2]))
        mask = rfx.convert_to_tensor(torch.tensor([[False, True], [True, True]]), dims=x.dims)
        packing = rfx.Packing(x.dims, mask=mask)

        def pack(raw):
            return packing.pack(rfx.convert_to_tensor(raw, dims=x.dims)).raw_tensor + packing.position_ids.raw_tensor

        jacobian = torch.autograd.functional.jacobian(pack, x.raw_tensor, vectorize=True)
        assert jacobian.reshape(3, 4).tolist() == torch.eye(4)[1:].tolist()
        assert torch.compile(pack, fullgraph=True, backend="eager")(torch.arange(4.0).view(2, 2)).tolist() == [1, 2, 4]


@interpreted
def test_the_kernels_assert_indices_and_totals():
    with DEVICE.active():
        x = rfx.from_padded(torch.ones(2, 3), torch.tensor([3, 1]))
        for index in (1, -2, rfx.convert_to_tensor(torch.tensor([2, -1]), dims=x.dims[:1])):
            with pytest.raises(RuntimeError, match="an index of gather or scatter is outside its sequence"):
                rfx.gather(x, indices=index, axis=x.dims[1])
        for lengths in ([4, 1], [-1, 1]):
            with pytest.raises(RuntimeError, match="negative or above its capacity"):
                rfx.from_padded(x.raw_tensor, torch.tensor(lengths))
        with pytest.raises(RuntimeError, match="negative or above its capacity"):
            rfx.Packing(x.dims, capacity=3)
        for rows in (rfx.Dim(3), rfx.Dim(5)):
            with pytest.raises(RuntimeError, match="another number of positions"):
                rfx.pad_packed(rfx.convert_to_tensor(torch.ones(rows.dimension), dims=[rows]), in_dim=rows, dims=x.dims)


@interpreted
def test_the_size_of_each_sequence_is_asserted_by_the_kernel_that_moves_it():
    with DEVICE.active():
        x = rfx.from_padded(torch.ones(2, 3), torch.tensor([3, 1]))
        picked, picks = rfx.masked_select(x, mask=x > 0, dims=x.dims[1:])
        DEVICE.launched.clear()
        assert rfx.masked_scatter(picked, mask=x > 0, dims=x.dims[1:], in_dim=picks).to_list() == [[1, 1, 1], [1]]
        assert DEVICE.launched[:2] == ["measure", "pad"]
        with pytest.raises(RuntimeError, match="another number of positions"):
            rfx.masked_scatter(picked, mask=rfx.range_over_dim(x.dims[1]) < x, dims=x.dims[1:], in_dim=picks)


WITH_A_PACKED_DIM = {
    "pad_packed": lambda x, y: rfx.pad_packed(y, in_dim=y.dims[0], dims=x.dims),
    "pack_padded": lambda x, y: rfx.pack_padded(rfx.cast(x, y.dtype), dims=x.dims, out_dim=y.dims[0]),
    "masked_select": lambda x, y: rfx.masked_select(rfx.cast(x, y.dtype), mask=x > 0, dims=x.dims, out_dim=y.dims[0]),
    "masked_scatter": lambda x, y: rfx.masked_scatter(y, mask=x > 0, dims=x.dims, in_dim=y.dims[0]),
    "over a Tensor": lambda x, y: rfx.masked_scatter(y, x, mask=x > 0, dims=x.dims, in_dim=y.dims[0]),
    "over a dict": lambda x, y: rfx.masked_scatter({"y": y}, {"y": x}, mask=x > 0, dims=x.dims, in_dim=y.dims[0]),
    "nothing": lambda x, y: rfx.pad_packed({}, in_dim=y.dims[0], dims=x.dims),
}


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=["by a kernel", "which no kernel moves"])
@pytest.mark.parametrize("op", WITH_A_PACKED_DIM)
def test_the_number_of_packed_rows_is_checked_whatever_moves_them(op, dtype):
    with DEVICE.active():
        x = rfx.from_padded(torch.ones(2, 3), torch.tensor([3, 1]))
        for size, capacity in [(4, None), (4, 6), (0, None), (3, None), (5, None), (3, 6), (5, 6)]:
            rows = rfx.Dim(rfx.convert_to_tensor(torch.tensor(size)), capacity=capacity) if capacity else rfx.Dim(size)
            y = rfx.convert_to_tensor(torch.ones(capacity or size, dtype=dtype), dims=[rows])
            refused = pytest.raises(RuntimeError, match="another number of positions")
            with contextlib.nullcontext() if size == 4 else refused:
                WITH_A_PACKED_DIM[op](x, y)


@interpreted
def test_given_its_plan_pad_packed_is_one_launch():
    from tests.support.counting import Work

    with Work().counting() as work:
        x = rfx.from_padded(torch.ones(2, 3), torch.tensor([3, 1]))
        y, rows = rfx.pack_padded(x, dims=x.dims)
        work.launched.clear()
        rfx.pack_padded(rfx.pad_packed(y, in_dim=rows, dims=x.dims), dims=x.dims, out_dim=rows)
    assert work.launched == ["pad", "pack"]


@pytest.mark.parametrize("mode", WITH_TRITON)
def test_a_group_that_is_padding_need_not_have_the_packed_size(mode):
    with mode.active():
        x = rfx.from_padded(mode.array(np.ones((2, 2, 3), np.float32)), mode.array([2, 1]))
        rows = rfx.Dim(3)
        source = rfx.convert_to_tensor(x.raw_tensor * 2, dims=[*x.dims[:2], rows])
        result = rfx.masked_scatter(source, mask=x > 0, dims=x.dims[2:], in_dim=rows)
        assert result.to_list() == [[[2] * 3] * 2, [[2] * 3]]


@interpreted
def test_an_index_that_the_host_can_check_is_refused_there():
    with DEVICE.active():
        x = rfx.from_padded(torch.ones(2, 3), np.array([3, 1]))
        with pytest.raises(IndexError, match="the index 1 at batch 1 is outside"):
            rfx.gather(x, indices=1, axis=x.dims[1])
        x = rfx.convert_to_tensor(torch.arange(3), dims=[rfx.Dim(3)])
        assert [rfx.gather(x, indices=index, axis=x.dims[0]).to_list() for index in (-3, 2)] == [0, 2]
        for index in (-4, 3):
            with pytest.raises(IndexError, match=f"the index {index} is outside"):
                rfx.gather(x, indices=index, axis=x.dims[0])


@interpreted
def test_where_torch_is_asked_to_be_deterministic_no_sum_is_atomic():
    program, launched = programs.PROGRAMS["gather"], []
    for deterministic in (False, True):
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=deterministic):
            programs.check(DEVICE, program)
        launched.append("add_rows" in DEVICE.launched)
    assert launched == [True, False]


@interpreted
def test_a_few_very_long_sums_are_left_to_torch():
    with DEVICE.active():
        x = rfx.from_padded(torch.ones(2, 40_000), torch.tensor([40_000, 7]))
        assert rfx.reduce_sum(x, axis=x.dims[1]).to_list() == [40_000, 7]
    assert DEVICE.launched == ["tabulate"]


def in_the_table(name):
    """The cells of an everyday call in the table of launches."""
    (row,) = [line for line in LAUNCHES.splitlines() if line.startswith(f"| {name} |")]
    return [cell.strip() for cell in row.split("|")[2:-1]]


@interpreted
@pytest.mark.parametrize("name", calls.CALLS)
def test_an_everyday_call_launches_uploads_and_waits_as_the_table_says(name):
    from tests.support.counting import everyday

    for lengths, cell in zip(("device", "host", "moved", "graph"), in_the_table(name)):
        if (name, lengths) != (calls.WRAP, "moved"):
            launches, uploads, waits = everyday(name, lengths=lengths)[1].totals
            assert f"{launches}{', an upload' * uploads}{', a wait' * waits}" == cell, lengths


@interpreted
def test_the_portable_engine_launches_what_the_table_says_beside_hand_written_code():
    from tests.support.counting import leanest, one_batch

    own = [one_batch(), one_batch()][1]  # the first batch also makes the constants
    counts = {name: (own[name], leanest(name)) for name in own}
    assert {name: list(map(str, pair)) for name, pair in counts.items()} == {n: in_the_table(n)[4:] for n in own}
    ratio = statistics.geometric_mean([ours / by_hand for ours, by_hand in counts.values()])
    assert f"launches {ratio:.1f} times as many ops" in LAUNCHES and ratio < 3.05


@pytest.mark.parametrize("mode", WITH_TRITON)
@pytest.mark.parametrize("shape", [(3, 600), (3, 40, 72)], ids=str)
def test_a_softmax_of_packed_rows_is_one_launch_each_way(mode, shape):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        packing = rfx.Packing(x.dims[:2], capacity=3 * shape[1])
        return [softmax(packing.pack(x), axis=packing).raw_tensor for softmax in (rfx.softmax, rfx.log_softmax)]

    arrays = triton_calls.batch(shape, "float32")[:2]
    found, wanted = [m.run_with_gradients(run, arrays) for m in (mode, PORTABLE)]
    for part in (0, 1):
        np.testing.assert_allclose(found[part], wanted[part], 1e-4, 1e-4, equal_nan=False)
    assert mode is not DEVICE or mode.launched.count("spread") == 4
