"""What each op means, as plain loops over the valid positions, and the way to hold rfx to it.

Nothing here has padding or an array: an ``Axis`` is a table of sizes, a ``Ref`` a table of values, and a position a
dict from axis names to ints. ``check`` turns Refs into Tensors with poisoned padding, and their results back.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

import rfx
from rfx._backends.on_numpy import numpy_dtype
from tests.support.modes import weights


@dataclass(eq=False)
class Axis:
    name: str
    deps: tuple  # of Axis
    sizes: dict  # by the positions of deps
    capacity: int | None = None
    static: bool = False
    dtype: str = "int64"
    on_host: bool = False  # the sizes are NumPy, whatever the backend

    def size(self, at):
        return self.sizes.get(key(self.deps, at), 0)

    @property
    def extent(self):
        return max(self.sizes.values(), default=0) if self.capacity is None else self.capacity

    def __repr__(self):
        return f"{self.name}{names(self.deps)}{self.sizes}<={self.capacity}{' static' * self.static}"


@dataclass(eq=False)
class Ref:
    axes: tuple
    values: dict  # by the positions of axes
    dtype: str
    fill: object = None  # what the padding of a result must hold, if that is promised
    wider: int = 0  # spare positions in each axis that may have them
    layout: tuple | None = field(default=None, repr=False)  # the order of the axes in memory

    def __call__(self, at):
        return self.values[key(self.axes, at)]


def key(axes, at):
    return tuple(at[axis.name] for axis in axes)


def names(axes):
    return [axis.name for axis in axes]


def minus(axes, removed):
    return tuple(axis for axis in axes if axis not in removed)


def closure(axes):
    """The axes and all that they depend on, each after those."""
    return tuple(dict.fromkeys(outer for axis in axes for outer in (*closure(axis.deps), axis)))


def positions(axes, fixed=None):
    """The valid positions of the axes beside those that are fixed, the first axis being major."""
    found = [dict(fixed or {})]
    for axis in closure(axes):
        if axis in axes:
            found = [{**at, axis.name: i} for at in found for i in range(axis.size(at))]
    return sorted(found, key=lambda at: key(axes, at))


def table(axes, fn):
    return {key(axes, at): fn(at) for at in positions(axes)}


def ref(axes, dtype, fn, fill=None):
    return Ref(tuple(axes), table(axes, fn), dtype, fill)


def axis_of(name, deps, fn, capacity=None):
    return Axis(name, tuple(deps), table(deps, fn), capacity)


# Moving


def move(x, gone, frame, source, order, fill=0):
    """``x`` over ``frame`` instead of ``gone``: ``source`` gives each position its own in ``gone``, or None.

    Axes whose sizes depend on ``gone`` are replaced. ``order`` is that of the result.
    """

    def read(fn, missing):
        return lambda at: missing if source(at) is None else fn({**at, **source(at)})

    new = {}
    for axis in minus(closure(x.axes), (*gone, *frame)):
        if set(axis.deps) & set(gone):
            deps = (*frame, *[new.get(dep, dep) for dep in minus(axis.deps, (*gone, *frame))])
            new[axis] = axis_of(axis.name, deps, read(axis.size, 0), axis.capacity)
    return ref([new.get(axis, axis) for axis in order], x.dtype, read(x, fill), fill)


class Plan:
    """For each position of the axes that stay, the selected positions of ``dims`` in their packed order."""

    def __init__(self, dims, mask=None, longest_first=False, capacity=None):
        self.dims, self.groups = tuple(dims), minus(closure(dims) if mask is None else mask.axes, dims)
        self.rows = table(self.groups, lambda at: [p for p in positions(dims, at) if mask is None or mask(p)])
        if longest_first:
            self.rows = {group: sorted(rows, key=lambda at: -dims[-1].size(at)) for group, rows in self.rows.items()}
        name = "packed" if mask is None else "selected"
        self.axis = axis_of(name, self.groups, lambda at: len(self.rows[key(self.groups, at)]), capacity)
        self.padded, self.packed = (*self.groups, *dims), (*self.groups, self.axis)
        self.row_of = {key(self.padded, at): row for rows in self.rows.values() for row, at in enumerate(rows)}

    def position(self, at):
        return self.rows[key(self.groups, at)][at[self.axis.name]]

    def row(self, at):
        row = self.row_of.get(key(self.padded, at))
        return None if row is None else {self.axis.name: row}

    def pack(self, x):
        return move(x, self.dims, self.packed, self.position, self.packed + minus(x.axes, self.padded))

    def pad(self, y, fill=0):
        return move(y, [self.axis], self.padded, self.row, self.padded + minus(y.axes, self.packed), fill)


def gather(x, axis, index, index_axes, fill=0):
    """``index`` gives each position of ``index_axes`` and of what ``axis`` depends on an index, or None."""
    frame = tuple(dict.fromkeys((*axis.deps, *index_axes)))
    split, new = x.axes.index(axis), minus(frame, minus(x.axes, [axis]))
    order = x.axes[:split] + new + x.axes[split + 1 :]
    return move(x, [axis], frame, lambda at: None if index(at) is None else {axis.name: index(at)}, order, fill)


# Computing


def logsumexp(values):
    return math.log(sum(map(math.exp, values))) if values else -math.inf


REDUCTIONS = {
    "sum": lambda values: sum(values, 0.0),
    "mean": lambda values: sum(values) / max(1, len(values)),
    "max": lambda values: max(values, default=-math.inf),
    "min": lambda values: min(values, default=math.inf),
    "logsumexp": logsumexp,
}


def reduce(x, axes, fn, dtype=None):
    return ref(minus(x.axes, axes), dtype or x.dtype, lambda at: fn([x(p) for p in positions(axes, at)]))


# From Refs to Tensors and back


def poison(dtype, shape):
    """NaN and infinities, True, or the integers at both ends of the range."""
    dtype = numpy_dtype(dtype)
    if dtype.kind in "iu":
        pool = [np.iinfo(dtype).max, np.iinfo(dtype).min, 1]
    else:
        pool = [True] if dtype.kind == "b" else [math.nan, math.inf, math.nan, -math.inf]
    return np.resize(np.array(pool).astype(dtype) if dtype.kind != "u" else np.array(pool, dtype), shape)


def to_array(x):
    shape = [axis.extent + (x.wider if axis.deps else 0) for axis in x.axes]
    layout = x.layout or range(len(shape))
    array = poison(x.dtype, [shape[i] for i in layout]).transpose(np.argsort(layout).astype(int))
    for at, value in x.values.items():
        array[at] = value
    return array


def _sizes(axis):
    return Ref(axis.deps, axis.sizes, axis.dtype)


class _Call:
    """``fn(dims, *tensors)`` as a function from raw arrays to raw arrays, so that every mode can run it."""

    def __init__(self, mode, fn, refs, axes):
        self.fn, self.refs, self.results = fn, refs, []
        self.axes = closure([*axes, *[axis for x in refs for axis in x.axes]])
        dynamic = [axis for axis in self.axes if not axis.static]
        self.host = {axis.name: to_array(_sizes(axis)) for axis in dynamic if axis.on_host and not mode.traced}
        self.inputs = [to_array(x) for x in refs] + [to_array(_sizes(a)) for a in dynamic if a.name not in self.host]
        self.dim_specs = [(a.name, a.extent if a.static else None, names(a.deps), a.capacity) for a in self.axes]
        self.names = [names(x.axes) for x in refs]

    def function(self, poisoned=False):
        """If ``poisoned``, more results follow, by which the padding of each float result gets NaN as gradient."""

        def call(*raws):
            dims, sizes = {}, list(raws[len(self.names) :])
            for name, static, deps, capacity in self.dim_specs:
                if static is None:
                    raw = self.host[name] if name in self.host else sizes.pop(0)
                    dims[name] = rfx.Dim(
                        rfx.convert_to_tensor(raw, dims=[dims[dep] for dep in deps]), name=name, capacity=capacity
                    )
                else:
                    dims[name] = rfx.Dim(static, name=name)

            def lookup(axes):
                return dims[axes.name] if isinstance(axes, Axis) else [dims[axis.name] for axis in axes]

            tensors = [rfx.convert_to_tensor(raw, dims=[dims[n] for n in own]) for raw, own in zip(raws, self.names)]
            results = self.fn(lookup, *tensors)
            results = results if isinstance(results, (tuple, list)) else [results]
            self.results = [
                (
                    y.dtype,
                    [(d.name, [dep.name for dep in d.get_size_tensor().dims], d.capacity is None) for d in y.dims],
                )
                for y in results
            ]
            raws = [part.raw_tensor for y in results for part in (y, *[dim.get_size_tensor() for dim in y.dims])]
            for y in results:
                if poisoned and y.dtype == "float64":
                    zeros = rfx.cast(rfx.where(y == y, 0, 0), "float64")
                    raws.append(y.raw_tensor * zeros.copy_masked(math.nan).raw_tensor)
            return raws

        return call


def _compare(expected, dtype, dims, array, sizes, exact, loose):
    assert [name for name, _, _ in dims] == names(expected.axes)
    assert dtype == expected.dtype == array.dtype.name
    by_name = {axis.name: axis for axis in expected.axes}
    for axis, (_, deps, tight), size, extent in zip(expected.axes, dims, sizes, array.shape):
        frame = closure([*axis.deps, *[by_name[name] for name in deps]])
        found = table(frame, lambda at, size=size, deps=deps: size[tuple(at[name] for name in deps)])
        assert found == table(frame, axis.size), f"the sizes of {axis.name}"
        if axis.capacity is not None:
            assert extent == axis.capacity, f"the extent of {axis.name}"
        elif tight and axis.name not in loose:
            own = [size[tuple(at[name] for name in deps)] for at in positions([by_name[name] for name in deps])]
            assert extent == max(own, default=0), f"the extent of {axis.name}"
    wanted = array.copy() if expected.fill is None else np.full(array.shape, expected.fill, array.dtype)
    for at, value in expected.values.items():
        wanted[at] = value
    if exact:
        assert array.tobytes() == wanted.tobytes(), f"{array} is not {wanted}"
    else:
        np.testing.assert_allclose(array, wanted, rtol=1e-6, atol=1e-9)


def _listed(results):
    return list(results) if isinstance(results, (tuple, list)) else [results]


def check(mode, fn, plain, *refs, axes=(), exact=True, loose=()):
    """``fn(dims, *tensors)`` in this mode must be ``plain(*refs)``; ``dims`` looks up the Dim of an Axis or a list.

    Results agree in dtype, axis order, sizes, extents and, if ``exact``, bits. Where the inputs are float64, the
    gradient is zero in their padding, and agrees with a difference quotient of ``plain`` in a random direction, even
    though NaN arrives in the padding of the results. The axes named in ``loose`` may be wider than their longest.
    """
    call, expected = _Call(mode, fn, refs, axes), _listed(plain(*refs))
    floats = [x for x in refs if "float" in x.dtype or "complex" in x.dtype]
    differentiate = mode.differentiable and floats and all(x.dtype == "float64" for x in floats)
    if differentiate:
        arrays, gradients = mode.run_with_gradients(call.function(poisoned=True), call.inputs)
    else:
        arrays = mode.run(call.function(), call.inputs)
    assert len(call.results) == len(expected)
    arrays = iter(arrays)
    for wanted, (dtype, dims) in zip(expected, call.results):
        _compare(wanted, dtype, dims, next(arrays), list(itertools.islice(arrays, len(dims))), exact, loose)
    if differentiate:
        _compare_gradients(plain, refs, dict(zip(floats, gradients)))


def _compare_gradients(plain, refs, gradients):
    random, step = np.random.default_rng(0), 1e-6
    directions = {x: {at: random.uniform(-1, 1) for at in x.values} for x in gradients}

    def loss(distance):
        moved = [
            replace(x, values={at: v + distance * directions[x][at] for at, v in x.values.items()})
            if x in directions
            else x
            for x in refs
        ]
        total = 0.0
        for y in _listed(plain(*moved)):
            if y.dtype == "float64":
                scale = weights([axis.extent for axis in y.axes])
                total += sum(scale[at] * value for at, value in y.values.items() if math.isfinite(value))
        return total

    slope = 0.0
    for x, gradient in gradients.items():
        padding = np.array(gradient)
        for at in x.values:
            slope += gradient[at] * directions[x][at]
            padding[at] = 0
        assert not padding.any(), f"the gradient in the padding: {gradient}"
    np.testing.assert_allclose(slope, (loss(step) - loss(-step)) / (2 * step), rtol=1e-4, atol=1e-5, equal_nan=False)


def vector(array, values, dtype, dim=None):
    dim = dim or rfx.Dim(len(values), name="n")
    return rfx.convert_to_tensor(array(np.array(values, numpy_dtype(dtype))), dims=[dim])


def holds(x, array, dtype):
    """Whether a Tensor says that it has this dtype, and its raw array has it too."""
    return x.dtype == dtype and x.raw_tensor.dtype == array(np.zeros(1, numpy_dtype(dtype))).dtype
