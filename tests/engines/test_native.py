"""The moving ops on the engines that have kernels, against plain loops and against the portable engine."""

import subprocess
import sys

import numpy as np
import pytest

import rfx
from tests.support import modes

WITH_KERNELS = modes.params([modes.NUMPY, modes.TORCH, modes.TF, *modes.CUDA])
# Rows of one word, of an odd size, and wider than a GPU block; lines longer than a block, and than a batch of picks.
SHAPES = [(3, 5), (1, 2500), (1100, 3), (4, 7, 3), (3, 1300, 5), (5, 40, 2, 150)]


def batch(shape, dtype):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, shape[1] + 1, shape[0])
    lengths[0] = shape[1]
    values = rng.integers(1, 100, shape).astype(dtype)
    mask = rng.random(shape[:2]) < 0.4
    mask[0, 1] = True
    return values, lengths, mask, rng.integers(-2, shape[1] + 2, (shape[0], shape[1] // 2))


def padded(rows, width):
    result = np.zeros((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(result, rows):
        target[: len(row)] = row
    return result


def every_move(raw, lengths, mask, indices):
    x = rfx.from_padded(raw, lengths)
    b, t = x.dims[:2]
    mask = rfx.convert_to_tensor(mask, dims=[b, t])
    packed, frames = rfx.pack_padded(x, dims=[b, t])
    results = [packed, rfx.pad_packed(packed, in_dim=frames, dims=[b, t])]
    for dims in ([b, t], [t]):
        picked, picks = rfx.masked_select(x, mask=mask, dims=dims)
        results += [picked, rfx.masked_scatter(picked, mask=mask, dims=dims, in_dim=picks)]
    indices = rfx.convert_to_tensor(indices, dims=[b, rfx.Dim(indices.shape[1])])
    return [y.raw_tensor for y in (*results, rfx.gather(x, indices=indices, axis=t, clip_to_valid=True))]


@pytest.mark.parametrize("mode", WITH_KERNELS)
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
@pytest.mark.parametrize("shape", SHAPES)
def test_rows_of_every_size_move_rightly(mode, dtype, shape):
    values, lengths, mask, indices = inputs = batch(shape, dtype)
    rows = [row[:n] for row, n in zip(values, lengths)]
    picks = [row[keep[: len(row)]] for row, keep in zip(rows, mask)]
    back = padded(rows, shape[1])
    back[~mask] = 0
    taken = [row[np.clip(i, 0, len(row) - 1)] if len(row) else row for row, i in zip(rows, indices)]
    expected = [np.concatenate(rows), padded(rows, shape[1]), np.concatenate(picks), back]
    expected += [padded(picks, max(map(len, picks))), back, padded(taken, shape[1] // 2)]
    for result, wanted in zip(mode.run(every_move, inputs), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("mode", WITH_KERNELS[1:])
@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_equal_those_of_the_portable_way(mode, shape):
    inputs = batch(shape, "float64")
    expected = modes.Torch("portable", kernels=False).run_with_gradients(every_move, inputs)[1]
    np.testing.assert_allclose(mode.run_with_gradients(every_move, inputs)[1], expected, atol=1e-9)


@pytest.mark.parametrize("mode", modes.params([modes.TORCH, *modes.CUDA]))
def test_a_mask_overwritten_before_the_backward_pass_changes_no_gradient(mode):
    raw, keep = mode.array([[1.0, 2.0], [3.0, 4.0]]).requires_grad_(), mode.array([[True, False], [False, True]])
    x = rfx.from_padded(raw, mode.array([2, 2]))
    picked, _ = rfx.masked_select(x, mask=rfx.convert_to_tensor(keep, dims=x.dims), dims=x.dims)
    keep.logical_not_()
    picked.raw_tensor.sum().backward()
    assert raw.grad.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("mode", modes.params([modes.TORCH, *modes.CUDA]))
def test_a_batch_of_gradients_passes_through(mode):
    import torch

    def select(raw):
        x = rfx.from_padded(raw, mode.array([2, 1]))
        mask = rfx.convert_to_tensor(mode.array([[False, True], [True, True]]), dims=x.dims)
        return rfx.masked_select(x, mask=mask, dims=x.dims)[0].raw_tensor

    jacobian = torch.autograd.functional.jacobian(select, mode.array(np.ones((2, 2))), vectorize=True)
    assert jacobian.tolist() == [[[0, 1], [0, 0]], [[0, 0], [1, 0]]]


def test_lazily_negated_and_conjugated_values_move_as_they_read():
    import torch

    z = torch.tensor([[1 + 2j, 3 + 4j], [5 + 6j, 0j]])
    for raw, expected in ((z.conj(), [1 - 2j, 3 - 4j, 5 - 6j]), (z.conj().imag, [-2, -4, -6])):
        x = rfx.from_padded(raw, [2, 1])
        assert rfx.pack_padded(x, dims=x.dims)[0].to_list() == expected


def test_strided_lengths_are_read_where_they_lie(array):
    x = rfx.from_padded(array([[1, 2], [3, 9]]), np.array([2, 7, 1, 7])[::2])
    assert rfx.pack_padded(x, dims=x.dims)[0].to_list() == [1, 2, 3]


@pytest.mark.parametrize("mode", WITH_KERNELS[:3])
def test_a_result_that_gets_zeroed_pages_has_zeros_in_its_padding(mode):
    def run(raw):
        x = rfx.from_padded(raw, [3, 1])
        batch, time, feature = x.dims
        wide = rfx.Dim(time.dyn_size_ext, name="wide", capacity=1100)  # above 32 MiB
        packed, frames = rfx.pack_padded(x, dims=[batch, time])
        y = rfx.pad_packed(packed, in_dim=frames, dims=[batch, wide])
        results = y, y.copy_masked(0), rfx.reverse_sequence(y, axis=wide), rfx.softmax(y, axis=wide) * 4096
        return [z.raw_tensor for z in results]

    for result in mode.run(run, [np.ones((2, 3, 4096), np.float32)]):
        assert (result != 0).sum((1, 2)).tolist() == [3 * 4096, 4096]


@pytest.mark.parametrize("mode", [modes.Torch("torch-portable", kernels=False)])
@pytest.mark.parametrize("shape", SHAPES)
def test_results_are_the_same_in_the_memory_that_very_large_ones_get(mode, shape, monkeypatch):
    inputs = batch(shape, "float32")
    expected = mode.run(every_move, inputs)
    monkeypatch.setattr("rfx_torch._backend.derived._MAPPED_BYTES", 0)
    for result, wanted in zip(mode.run(every_move, inputs), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


THREADED = """
import os, signal, threading, torch, rfx
torch.set_num_threads(2)
raw, lengths = torch.arange(8 * 512 * 512).reshape(8, 512, 512), torch.arange(8) * 64
expected = torch.cat([row[:n] for row, n in zip(raw, lengths)]).numpy()  # this starts torch's threads
def right():
    x = rfx.from_padded(raw, lengths)
    return (rfx.pack_padded(x, dims=x.dims[:2])[0].raw_tensor.numpy() == expected).all()
results = [right()]
threads = [threading.Thread(target=lambda: results.append(right())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(not right())
print(sum(results), os.waitpid(child, 0)[1])
"""


@pytest.mark.again
def test_torch_s_threads_serve_several_python_threads_and_a_forked_child_does_not_wait_for_them():
    done = subprocess.run([sys.executable, "-c", THREADED], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["5", "0"], done.stderr


@pytest.mark.parametrize("mode", WITH_KERNELS[:3])
def test_arithmetic_on_large_arrays_gives_the_same_values_in_any_layout(mode):
    rng, lengths = np.random.default_rng(0), [1100, 0, 5, 600]
    values, bias = rng.normal(size=(4, 1100, 256)).astype("f4"), rng.normal(size=256).astype("f4")
    valid = np.arange(1100) < np.array(lengths)[:, None]

    def run(raw, transposed, raw_bias):
        x = rfx.from_padded(raw, lengths)
        batch, time, feature = x.dims
        y, b = (
            rfx.convert_to_tensor(transposed, dims=[batch, feature, time]),
            rfx.convert_to_tensor(raw_bias, dims=[feature]),
        )
        return [z.copy_transpose(x.dims).raw_tensor for z in (x + b, 3 - x, x / b, x * y, y * b)]

    results = mode.run(run, [values, values.transpose(0, 2, 1).copy(), bias])
    for result, expected in zip(results, [values + bias, 3 - values, values / bias, values * values, values * bias]):
        np.testing.assert_allclose(result[valid], expected[valid], rtol=2e-7)
    assert not results[0][~valid].any()  # the kernel has run, and skipped the padding


def test_a_dim_without_lengths_is_planned_once_as_a_width_and_once_as_groups():
    x = rfx.from_padded(np.arange(6).reshape(2, 3), [3, 1])
    batch, time = x.dims
    for plans in (3, 0):
        with modes.NUMPY.active():
            assert rfx.reduce_sum(rfx.last(x, axis=time), axis=batch).item() == 5
        assert modes.NUMPY.kernel_calls["plan"] == plans
