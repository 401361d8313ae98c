import numpy as np
import pytest

import rfx
import rfx.testing
from tests.support import oracle
from tests.support.modes import BACKENDS
from tests.support.oracle import Axis, check, closure, minus
from tests.support.strategies import in_every_mode


def _sequence(x, axis, at):
    return [x(p) for p in oracle.positions([axis], at)]


def _leaf(draw, axes):
    """An axis on which no other depends."""
    return draw.one_of(axis for axis in axes[::-1] if not any(axis in other.deps for other in axes))


@in_every_mode
def test_reverse_and_last_count_from_each_sequences_own_end(mode, draw):
    axes = draw.axes()
    axis, default = draw.one_of(axes[::-1]), draw.one_of([0, 1])
    check(
        mode,
        lambda d, x: [
            rfx.reverse_sequence(x, axis=d(axis)),
            rfx.last(x, axis=d(axis), default=default).copy_masked(default),
        ],
        lambda x: [
            oracle.gather(x, axis, lambda at: axis.size(at) - 1 - at[axis.name], [axis]),
            oracle.gather(x, axis, lambda at: axis.size(at) - 1 if axis.size(at) else None, [], default),
        ],
        draw.ref(draw.order(axes), draw.dtype()),
    )


@in_every_mode
def test_shifts_fill_within_each_sequence(mode, draw):
    axes = draw.axes()
    axis, amount, dtype = _leaf(draw, axes), draw.one_of([1, 0, 2, 7]), draw.dtype()
    fills = [draw.ref(draw.closed_subset(minus(axes, [axis])), dtype)] if draw.flag() else []

    def plain(x, fill=lambda at: 1):
        def shifted(at, step):
            source = at[axis.name] + step
            return _sequence(x, axis, at)[source] if 0 <= source < axis.size(at) else fill(at)

        return [oracle.ref(x.axes, dtype, lambda at, step=step: shifted(at, step)) for step in (-amount, amount)]

    def run(d, x, fill=1):
        return [
            fn(x, axis=d(axis), pad_value=fill, amount=amount).copy_masked(0)
            for fn in (rfx.shift_right, rfx.shift_left)
        ]

    check(mode, run, plain, draw.ref(draw.order(axes), dtype), *fills)


@in_every_mode
def test_slice_is_pythons_with_bounds_per_sequence(mode, draw):
    axes = draw.axes()
    axis = draw.one_of(axes[::-1])
    others = [other for other in axes if axis not in closure([other])]
    bounds = {}
    for name in draw.subset(["start", draw.one_of(["end", "size"])]):
        low = 0 if name == "size" else -4
        bounds[name] = draw.integer(low, 4)
        if draw.flag():
            bounds[name] = draw.ref(
                draw.closed_subset(others), "int32", lambda at, low=low: draw.random.integers(low, 5)
            )
    refs = {name: bound for name, bound in bounds.items() if not isinstance(bound, int)}
    outer = tuple(dict.fromkeys([*axis.deps, *[other for bound in refs.values() for other in bound.axes]]))

    def kept(at):
        values = bounds | {name: bound(at) for name, bound in refs.items()}
        return range(axis.size(at))[values.get("start") : values.get("end")][: values.get("size")]

    new = oracle.axis_of(f"{axis.name}2", outer, lambda at: len(kept(at)))
    check(
        mode,
        lambda d, x, *given: rfx.slice(x, axis=d(axis), **{**bounds, **dict(zip(refs, given))})[0],
        lambda x, *given: oracle.gather(x, axis, lambda at: kept(at)[at[new.name]], [*outer, new]),
        draw.ref(draw.order(axes), draw.dtype()),
        *refs.values(),
    )


@in_every_mode
def test_concat_leaves_no_padding_between_the_parts(mode, draw):
    rest, dtype = draw.axes(high=2), draw.dtype()
    joined = [
        draw.axis("t", rest),
        *[draw.axis(name, rest) if draw.flag() else None for name in "uv"[: draw.integer(1, 2)]],
    ]
    parts = [draw.ref(draw.order([*rest, joined[0]]), dtype)]
    parts += [draw.ref(draw.closed_subset(rest, [axis] if axis else []), dtype) for axis in joined[1:]]

    def plain(*parts):
        def values(at):
            return [v for x, axis in zip(parts, joined) for v in (_sequence(x, axis, at) if axis else [x(at)])]

        new = oracle.axis_of("t2", rest, lambda at: len(values(at)))
        return oracle.ref(
            [axis if axis in rest else new for axis in parts[0].axes], dtype, lambda at: values(at)[at["t2"]], 0
        )

    check(
        mode, lambda d, *parts: rfx.concat(*[(x, axis and d(axis)) for x, axis in zip(parts, joined)])[0], plain, *parts
    )


@in_every_mode
def test_concat_along_static_dims_gives_each_part_its_gradient(mode, draw):
    rest, sizes = draw.axes(high=2), {"f": draw.integer(1, 3), "g": draw.integer(0, 2)}
    f, g, new = [
        Axis(name, (), {(): size}, static=True) for name, size in [*sizes.items(), ("f2", sum(sizes.values()) + 1)]
    ]
    parts = [
        draw.ref(axes, "float64")
        for axes in (draw.order([*rest, f]), draw.closed_subset(rest, []), draw.closed_subset(rest, [g]))
    ]

    def plain(a, single, b):
        def value(at):
            return [*_sequence(a, f, at), single(at), *_sequence(b, g, at)][at["f2"]]

        return oracle.ref([new if axis is f else axis for axis in a.axes], "float64", value, 0)

    check(mode, lambda d, a, single, b: rfx.concat((a, d(f)), (single, None), (b, d(g)))[0], plain, *parts)


def test_sequence_ops_refuse_bounds_that_make_no_sense(array):
    x = rfx.from_padded(array(np.ones((2, 3), np.int32)), [3, 1])
    batch, time = x.dims
    wide = rfx.from_padded(array(np.ones((2, 3, 2), np.int32)), [3, 1], batch=batch, time_name="other")
    tall = rfx.convert_to_tensor(array(np.ones((2, 5), np.int32)), dims=[batch, rfx.Dim(5, name="five")])
    for error, message, call in [
        (ValueError, "slice: end and size", lambda: rfx.slice(x, axis=time, end=1, size=1)),
        (ValueError, "slice: size is negative", lambda: rfx.slice(x, axis=time, size=-1)),
        (ValueError, "slice: a bound has the Dim", lambda: rfx.slice(x, axis=time, start=x)),
        (TypeError, "slice: start must be an int", lambda: rfx.slice(x, axis=time, start=0.5)),
        (ValueError, "shift_left: amount", lambda: rfx.shift_left(x, axis=time, pad_value=0, amount=-1)),
        (TypeError, "shift_right: the number 0.5", lambda: rfx.shift_right(x, axis=time, pad_value=0.5)),
        (TypeError, "concat: expected pairs", lambda: rfx.concat(x, x)),
        (ValueError, "concat: no source has", lambda: rfx.concat((wide, wide.dim("other")), (tall, None))),
        (ValueError, "concat: the sizes of", lambda: rfx.concat((x, batch), (1, None))),
    ]:
        with pytest.raises(error, match=message):
            call()


def _pipeline(x):
    time = x.dim("time")
    y, dim = rfx.concat(rfx.slice(x, axis=time, start=-2), (rfx.last(x, axis=time), None), (x, time))
    y = rfx.shift_left(rfx.reverse_sequence(y, axis=dim), axis=dim, pad_value=1)
    return rfx.softmax(rfx.cumsum(y, spatial_dim=dim), axis=dim)


def test_a_chain_of_sequence_ops_treats_each_sequence_as_if_it_were_alone(eager):
    rows = [eager.array(np.linspace(-1, 1, 2 * n).reshape(n, 2)) for n in (3, 0, 1, 4)]
    rfx.testing.assert_padding_invariant(_pipeline, rfx.from_list(rows))


@pytest.mark.tf
def test_a_chain_of_sequence_ops_is_the_same_on_every_backend():
    rfx.testing.assert_backends_agree(_pipeline, rfx.from_list([[1.0, -2, 3], [], [4]]), backends=BACKENDS)


@pytest.mark.tf
def test_strings_of_many_axes_shift_on_tensorflow():
    import tensorflow as tf

    x = rfx.from_padded(tf.reshape(tf.constant([["a", "b"], ["c", "d"]]), [2, 2, *[1] * 8]), [2, 1])
    shifted = [shift(x, axis=x.dims[1], pad_value=0).raw_tensor for shift in (rfx.shift_right, rfx.shift_left)]
    assert [raw.numpy().ravel().tolist() for raw in shifted] == [[b"", b"a", b"", b""], [b"b", b"", b"", b""]]
