import numpy as np
import pytest
import torch

import rfx
from tests.support import oracle
from tests.support.oracle import check, closure, minus, positions
from tests.support.strategies import in_every_mode


@in_every_mode
def test_each_entry_comes_as_often_as_its_count_says(mode, draw):
    axes = draw.axes(high=3)
    axis, times, counts = draw.one_of(axes[::-1]), draw.integer(0, 3), []
    if draw.flag() or draw.flag():
        own = draw.closed_subset([other for other in axes if axis not in closure(other.deps)])
        counts = [draw.ref(own, draw.one_of(["int64", "int8", "uint32"]), lambda at: draw.random.integers(0, 3))]
    outer = minus(dict.fromkeys([*axis.deps, *[other for ref in counts for other in ref.axes]]), [axis])

    def entries(at):
        return [p[axis.name] for p in positions([axis], at) for _ in range(counts[0](p) if counts else times)]

    new = oracle.axis_of(f"{axis.name}2", outer, lambda at: len(entries(at)))
    capacity = draw.capacity(new.extent)
    new.capacity = axis.extent * times if capacity is None and not counts else capacity
    check(
        mode,
        lambda d, x, repeats=times: rfx.repeat(x, axis=d(axis), repeats=repeats, capacity=capacity)[0],
        lambda x, *_: oracle.gather(x, axis, lambda at: entries(at)[at[new.name]], [*outer, new]),
        draw.ref(draw.order(axes), draw.dtype()),
        *counts,
    )


def test_repeat_is_torchs_repeat_interleave_on_each_sequence_alone(array):
    counts = [np.array(row, np.int64) for row in ([2, 0, 5, 0], [], [0, 1])]
    rows = [np.arange(2.0 * len(row)).reshape(-1, 2) for row in counts]
    x = rfx.from_list([array(row) for row in rows])
    repeats = rfx.convert_to_tensor(rfx.from_list(counts).copy_masked(-5).raw_tensor, dims=x.dims[:2])
    expected = [torch.tensor(row).repeat_interleave(torch.tensor(n), 0).tolist() for row, n in zip(rows, counts)]
    assert rfx.repeat(x, axis=x.dim("time"), repeats=repeats)[0].to_list() == expected


def test_bad_arguments_are_refused(array):
    x = rfx.from_padded(array(np.array([[1, 2, 3], [4, 5, 0]])), [3, 2])
    for error, message, options in [
        (ValueError, "repeats is -1", {"repeats": -1}),
        (ValueError, "negative at batch 1, time 1: -1", {"repeats": 4 - x}),
        (TypeError, "repeats must be an int or an integer Tensor", {"repeats": x / 2}),
        (ValueError, "the size 9, but there is room for only 8", {"repeats": x, "capacity": 8}),
        (ValueError, "the size 600, but", {"repeats": x * 0 + 200, "capacity": 8}),
        (ValueError, "out_dim differ at batch 0", {"repeats": x, "out_dim": x.dim("time")}),
        (ValueError, "the size 6, but there is room for only 5", {"repeats": 2, "capacity": 5}),
        (ValueError, "must be from 0 to", {"repeats": x * 0 + (2**63 - 1)}),
        (ValueError, "more than 256 GiB", {"repeats": 2**34}),
    ]:
        with pytest.raises(error, match=f"repeat: .*{message}"):
            rfx.repeat(x, axis=x.dim("time"), **options)


def test_durations_along_another_time_dim_are_refused():
    batch = rfx.data.collate([{"phones": [1, 2], "durations": [2, 0]}, {"phones": [3], "durations": [1]}])
    with pytest.raises(ValueError, match=r"repeats has \(durations_time<=2\) in place of .*time_dims="):
        rfx.repeat(batch["phones"], axis=batch["phones"].dims[1], repeats=batch["durations"])
