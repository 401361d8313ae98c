import numpy as np
import pytest

import rfx
from tests.support import oracle
from tests.support.oracle import Axis, check, closure
from tests.support.strategies import in_every_mode


def _twin(draw, name, deps):
    """An axis of that name with lengths of its own."""
    own = oracle.axis_of(name, deps, lambda at: draw.integer(0, 3))
    own.capacity, own.on_host = draw.capacity(own.extent), draw.flag()
    return own


@in_every_mode
def test_stack_keeps_the_lengths_of_each_source(mode, draw):
    shared, dtype = draw.axes(high=2), draw.dtype()
    times = [_twin(draw, name, draw.closed_subset(shared, shared[:1])) for name in "tu"] if draw.flag() else []
    parts = [draw.ref(draw.order([*shared, *times[i : i + 1]]), dtype) for i in range(2)]
    side = Axis("stack", (), {(): 2}, static=True)
    time = oracle.axis_of("t", (side, *shared), lambda at: times[at["stack"]].size(at)) if times else None

    def plain(*parts):
        axes = [side, *[time if axis in times else axis for axis in parts[0].axes]]
        return oracle.ref(axes, dtype, lambda at: parts[at["stack"]]({**at, "u": at.get("t")}), 0)

    check(mode, lambda d, *parts: rfx.stack(parts)[0].copy_masked(0), plain, *parts, loose=["t"])


@in_every_mode
def test_concat_joins_batches_whose_time_dims_differ(mode, draw):
    outer, dtype = draw.axes(high=1) if draw.flag() else (), draw.dtype()
    batches = [draw.axis(name, outer) for name in "mn"]
    times = [_twin(draw, name, closure([batch])) for name, batch in zip("tu", batches)]
    parts = [draw.ref(draw.order([*outer, batch, time]), dtype) for batch, time in zip(batches, times)]

    def source(at):
        first = batches[0].size(at)
        return (0, {**at, "m": at["m2"]}) if at["m2"] < first else (1, {**at, "n": at["m2"] - first, "u": at.get("t")})

    batch = oracle.axis_of("m2", outer, lambda at: batches[0].size(at) + batches[1].size(at))
    time = oracle.axis_of("t", (*outer, batch), lambda at: times[source(at)[0]].size(source(at)[1]))

    def plain(*parts):
        axes = [{batches[0]: batch, times[0]: time}.get(axis, axis) for axis in parts[0].axes]
        return oracle.ref(axes, dtype, lambda at: parts[source(at)[0]](source(at)[1]), 0)

    def run(d, a, b):
        return rfx.concat((a, d(batches[0])), (b, d(batches[1])))[0].copy_masked(0)

    check(mode, run, plain, *parts, loose=["t"])


@in_every_mode
def test_split_cuts_each_sequence_into_its_parts(mode, draw):
    outer = draw.axes(high=2)
    parts = [draw.axis(name, outer) for name in "tuv"[: draw.integer(1, 3)]]
    whole = oracle.axis_of("whole", outer, lambda at: sum(part.size(at) for part in parts))
    if all(part.static for part in parts):
        whole = Axis("whole", (), {(): sum(part.extent for part in parts)}, static=True)
    x = draw.ref(draw.order([*outer, whole]), draw.dtype())

    def plain(x):
        def piece(number, part):
            return oracle.gather(x, whole, lambda at: sum(p.size(at) for p in parts[:number]) + at[part.name], [part])

        return [piece(number, part) for number, part in enumerate(parts)]

    check(
        mode,
        lambda d, x: [y.copy_masked(0) for y in rfx.split(x, axis=d(whole), out_dims=d(parts))],
        plain,
        x,
        axes=parts,
    )


def test_whole_batches_with_nested_lengths_are_stacked_joined_and_split_again(array):
    lists = [[[[1, 2], [3]], [[4]]], [[[5, 6, 7]], [[8], [9], [1, 1]], [[2]]]]
    a, b = [rfx.from_list(rows) for rows in lists]
    a, b = [rfx.convert_to_tensor(array(x.raw_tensor), dims=x.dims) for x in (a, b)]
    with pytest.raises(ValueError, match=r"stack: the sizes of \(batch=2\) and \(batch=3\) differ"):
        rfx.stack([a, b])
    stacked, _ = rfx.stack([a, rfx.from_list(lists[1][:2])])
    assert stacked.to_list() == [lists[0], lists[1][:2]] and stacked.dims[1] is a.dims[0]
    joined, batch = rfx.concat((a, a.dims[0]), (b, b.dims[0]))
    assert joined.to_list() == lists[0] + lists[1]
    assert [y.to_list() for y in rfx.split(joined, axis=batch, out_dims=[a.dims[0], b.dims[0]])] == lists
    assert rfx.concat((a, a.dims[0]), (a, a.dims[0]), name="twice")[0].to_list() == lists[0] * 2


def test_stack_broadcasts_and_promotes(array):
    x = rfx.from_padded(array(np.array([[1, 2], [3, 0]], np.int32)), [2, 1])
    y, dim = rfx.stack([rfx.reduce_mean(x, axis=x.dim("time")), x])
    assert (y.dtype, dim.dimension, y.to_list()) == ("float32", 2, [[[1.5, 1.5], [3]], [[1, 2], [3]]])


def test_one_dim_may_stand_for_several_parts(array):
    x, half = rfx.from_padded(array([[[1, 2, 3, 4]]]), [1]), rfx.Dim(2, name="half")
    a, b = rfx.split(x, axis=x.feature_dim, out_dims=[half, half])
    assert (a * b).to_list() == [[[3, 8]]] and a.feature_dim is half
    a, b, c = [y.feature_dim for y in rfx.split(x, axis=x.feature_dim, out_dims=[1, 2, 1])]
    assert a is c and a.name != b.name


def test_bad_arguments_are_refused(array):
    x, y = [rfx.from_padded(array(np.ones((2, 3, n))), [3, 1]) for n in (2, 4)]
    batch, time, feature = x.dims
    for error, message, call in [
        (ValueError, "stack: the list is empty", lambda: rfx.stack([])),
        (TypeError, "stack: expected a list", lambda: rfx.stack(x)),
        (TypeError, "stack: a source must be", lambda: rfx.stack([x, 1])),
        (ValueError, "stack: no source has", lambda: rfx.stack([x, y])),
        (ValueError, "concat: two different Dims", lambda: rfx.concat((x, batch), (y, y.dims[0]))),
        (ValueError, "concat: .* do not pair up", lambda: rfx.concat((x, batch), (time.dyn_size_ext, batch))),
        (ValueError, "split: the sizes .* add up to 3", lambda: rfx.split(x, axis=feature, out_dims=[1, 2])),
        (ValueError, "split: the sizes .* at batch 1: 3 and 1", lambda: rfx.split(x, axis=time, out_dims=[1, 2])),
        (ValueError, "split: a size is -1", lambda: rfx.split(x, axis=feature, out_dims=[3, -1])),
        (TypeError, "split: out_dims must be a list", lambda: rfx.split(x, axis=feature, out_dims=2)),
    ]:
        with pytest.raises(error, match=message):
            call()
