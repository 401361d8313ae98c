import numpy as np
import pytest
import torch
from torch.nn import functional

import rfx
from tests.support import oracle
from tests.support.oracle import REDUCTIONS, check, minus, positions
from tests.support.strategies import in_every_mode


def _windows(draw, axis):
    """Options, and the axes of the windows and of a frame."""
    size, step, left = draw.integer(1, 3), draw.integer(1, 3), draw.integer(0, 2)
    right, ceil_mode = draw.integer(0, size - 1), draw.flag()

    def count(n):
        fitting = [start for start in range(-left, n + right, step) if start + size <= n + right]
        following = fitting[-1] + step if fitting else -left
        extra = ceil_mode and following < n and following - step + size < n + right
        return len(fitting) + extra if n else 0

    windows = oracle.axis_of(f"{axis.name}2", axis.deps, lambda at: count(axis.size(at)), count(axis.extent))
    options = {"step": step, "padding": (left, right)}
    return options, ceil_mode, windows, oracle.Axis("frame", (), {(): size}, static=True)


def _position(options, windows, at):
    return at[windows.name] * options["step"] + at["frame"] - options["padding"][0]


@in_every_mode
def test_a_frame_holds_its_own_sequence_and_else_the_pad_value(mode, draw):
    axes = draw.axes(high=3)
    axis, value = draw.one_of(axes[::-1]), draw.one_of([0, 1])
    options, ceil_mode, windows, frame = _windows(draw, axis)

    def run(d, x):
        y, _, _ = rfx.window(x, axis=d(axis), size=frame.extent, ceil_mode=ceil_mode, pad_value=value, **options)
        return y.copy_masked(value)

    def source(at):
        return _position(options, windows, at) if 0 <= _position(options, windows, at) < axis.size(at) else None

    x = draw.ref(draw.order(axes), draw.dtype())
    check(mode, run, lambda x: oracle.gather(x, axis, source, [windows, frame], value), x)


@in_every_mode
def test_overlap_add_combines_the_frames_that_cover_a_position(mode, draw):
    *outer, axis = draw.axes(high=3)
    (options, _, windows, frame), how = _windows(draw, axis), draw.one_of(["sum", "mean"])
    y = draw.ref(draw.order([*outer, windows, frame]))
    split = min(y.axes.index(windows), y.axes.index(frame))

    def plain(y):
        def combined(at):
            found = [p for p in positions([windows, frame], at) if _position(options, windows, p) == at[axis.name]]
            return REDUCTIONS[how]([y(p) for p in found])

        return oracle.ref((*y.axes[:split], axis, *minus(y.axes[split:], [windows, frame])), "float64", combined)

    def run(d, y):
        return rfx.overlap_add(y, dims=d([windows, frame]), out_dim=d(axis), mode=how, **options).copy_masked(0)

    check(mode, run, plain, y, axes=[axis], exact=False)


def test_window_and_overlap_add_are_torchs_unfold_and_fold_on_each_sequence_alone(array):
    rows = [np.arange(n) + 1.0 for n in (4, 11, 6)]
    x = rfx.from_list([array(row) for row in rows])
    y, windows, frame = rfx.window(x, axis=x.dim("time"), size=4, step=3, padding=1)
    unfolded = [functional.pad(torch.tensor(row), (1, 1)).unfold(0, 4, 3) for row in rows]
    assert y.to_list() == [frames.tolist() for frames in unfolded]
    folded = [functional.fold(f.T, (1, len(row)), (1, 4), 1, (0, 1), (1, 3))[0, 0] for f, row in zip(unfolded, rows)]
    back = rfx.overlap_add(y, dims=[windows, frame], out_dim=x.dim("time"), step=3, padding=1)
    assert back.to_list() == [row.tolist() for row in folded]


@pytest.mark.tf
def test_window_is_tensorflows_frame_on_each_sequence_alone():
    import tensorflow as tf

    rows = [tf.range(n) + 1 for n in (4, 11, 0, 2)]
    x = rfx.from_list(rows)
    for padding, pad_end in [(0, False), ((0, 3), True)]:
        y, _, _ = rfx.window(x, axis=x.dim("time"), size=4, step=3, padding=padding, pad_value=-1)
        assert y.to_list() == [tf.signal.frame(row, 4, 3, pad_end, -1).numpy().tolist() for row in rows]


def test_a_large_step_takes_no_memory(array):
    x = rfx.from_padded(array([[1, 2, 3]]), [3])
    assert rfx.window(x, axis=x.dim("time"), size=4, step=2**35, ceil_mode=True, pad_value=9)[0].to_list() == [
        [[1, 2, 3, 9]]
    ]


def test_a_static_dim_as_size_is_that_of_the_frames(array):
    x, frame = rfx.from_padded(array([[1, 2, 3]]), [3]), rfx.Dim(2, name="chunk")
    y, _, found = rfx.window(x, axis=x.dim("time"), size=frame)
    assert found is frame and y.dims[2] is frame and y.to_list() == [[[1, 2], [2, 3]]]


def test_bad_arguments_are_refused(array):
    x = rfx.from_padded(array(np.ones((2, 6), np.int32)), [6, 3])
    batch, time = x.dims
    y, *dims = rfx.window(x, axis=time, size=2, step=2)
    for error, message, call in [
        (ValueError, "window: step is 0", lambda: rfx.window(x, axis=time, size=2, step=0)),
        (ValueError, "window: size is 0", lambda: rfx.window(x, axis=time, size=0)),
        (ValueError, "window: all frames have one size", lambda: rfx.window(x, axis=time, size=time)),
        (TypeError, "window: the number 0.5", lambda: rfx.window(x, axis=time, size=2, pad_value=0.5)),
        (ValueError, "window: .* more than 256 GiB", lambda: rfx.window(x, axis=time, size=2**20, padding=2**20)),
        (ValueError, "overlap_add: the windows do not fit", lambda: rfx.overlap_add(y, dims=dims, out_dim=time)),
        (ValueError, "overlap_add: step is 0", lambda: rfx.overlap_add(y, dims=dims, out_dim=time, step=0)),
        (ValueError, "overlap_add: dims is", lambda: rfx.overlap_add(y, dims=dims[::-1], out_dim=time)),
        (ValueError, "'max' is not a mode", lambda: rfx.overlap_add(y, dims=dims, out_dim=time, step=2, mode="max")),
    ]:
        with pytest.raises(error, match=message):
            call()
