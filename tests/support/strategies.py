"""Hypothesis draws of nested axes and of values over them, and the decorator that runs a property in every mode."""

import zlib

import numpy as np
import pytest
from hypothesis import assume, given, note, seed, settings
from hypothesis import strategies as st

from rfx._backends.dtypes import KINDS
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes
from tests.support.oracle import Axis, Ref, closure, key, positions

DTYPES = sorted(KINDS)
INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
_SHARE = {"numpy": 1.5, "torch": 1, "tf": 0.4, "jax": 0.07}  # of the profile's examples, by what one costs


def in_every_mode(test=None, *, compiled=False):
    """Run ``test(mode, draw)`` on many examples in each eager mode, and on a few larger ones under ``tf.function``.

    ``compiled`` adds torch.compile, which takes seconds for each example.
    """
    if test is None:
        return lambda test: in_every_mode(test, compiled=compiled)

    chosen = [mode for mode in modes.MODES + modes.JAX_X64 if compiled or mode.name != "torch-compile"]

    @pytest.mark.parametrize("mode", modes.params(chosen))
    def run(mode):
        share = _SHARE[mode.backend] * (0.2 if mode in modes.TRACED else 0.34 if mode in modes.TRITON else 1)
        count = 1 if mode.name == "torch-compile" else max(1, int(settings().max_examples * share))

        completed = []

        @settings(max_examples=count)
        @given(st.data())
        def each(data):
            try:
                test(mode, Draw(data, mode.traced or mode.backend == "jax", mode.fixed))
            except ValueError as error:
                assume(not (mode.fixed and "needs a capacity" in str(error)))  # for a Dim that the test draws none for
                raise
            completed.append(True)

        (seed(zlib.crc32(f"{test.__name__} {mode}".encode()))(each) if settings().derandomize else each)()
        assert completed, "no example ran to its end"

    run.__name__ = run.__qualname__ = test.__name__
    return run


class Draw:
    """Hypothesis draws the structure, which it can then shrink, and a seed for the values."""

    def __init__(self, data, large, fixed=False):
        self.data, self.large, self.fixed = data, large, fixed
        self.random = np.random.default_rng(self.integer(0, 999))

    def integer(self, low, high):
        return self.data.draw(st.integers(low, high))

    def flag(self):
        return self.data.draw(st.booleans())

    def one_of(self, options):
        options = list(options)
        assume(options)
        return options[self.integer(0, len(options) - 1)]

    def order(self, items):
        """The items, often in the order given."""
        items = tuple(items)
        return items if len(items) < 2 or self.flag() else tuple(self.data.draw(st.permutations(items)))

    def subset(self, items):
        return tuple(item for item in items if self.flag())

    def closed_subset(self, axes, including=()):
        """Some of the axes, in some order, with all that they depend on."""
        wanted = closure([*including, *self.subset(axes)])
        return self.order(axis for axis in dict.fromkeys((*axes, *wanted)) if axis in wanted)

    def removable(self, axes):
        """At least one of the axes, in some order, with all that depend on them."""
        chosen = {self.one_of(axes[::-1]), *self.subset(axes)}
        return self.order(axis for axis in axes if chosen & set(closure([axis])))

    def axis(self, name, outer=()):
        kind = self.one_of(["ragged", "static", "ragged", "scalar", "ragged"])
        deps = self.closed_subset(outer, [self.one_of(outer[::-1])]) if kind == "ragged" and outer else ()
        pool = [2, 3, 1, 2, 0, 3] if deps else [2, 3, 1, 2, 3, 2, 3, 0, 3]
        sizes = {key(deps, at): self.one_of(pool) for at in positions(deps)}
        if kind == "static":
            return Axis(name, (), sizes, static=True)
        axis = Axis(name, deps, sizes, dtype=self.one_of(INTEGERS[:2] * 4 + INTEGERS), on_host=self.flag())
        axis.capacity = self.capacity(axis.extent)
        return axis

    def capacity(self, needed):
        if self.fixed:
            return needed + self.integer(0, 2)
        return self.one_of([None, needed, None, needed + 1, None, needed + 2])

    def axes(self, low=1, high=4):
        axes = []
        for name in "abcdef"[: max(low, self.one_of([3, 2, 4, 3, 1, 2]))][:high]:
            axes.append(self.axis(name, axes))
        assume(not self.large or (len(positions(axes)) > 4 and len(set(axes[-1].sizes.values())) > 1))
        note(f"axes: {axes}")
        return tuple(axes)

    def dtype(self):
        """Often float64, since that has its gradients checked."""
        return "float64" if self.large or not self.flag() else self.one_of(DTYPES)

    def ref(self, axes, dtype="float64", fn=None):
        """Values by ``fn(position)``, or else random ones: any bits at all, but for float64 and bool."""
        axes, where = tuple(axes), positions(axes)
        if fn is not None:
            values = [fn(at) for at in where]
        elif dtype == "float64":
            values = (self.random.uniform(0.2, 2, len(where)) * self.random.choice([-1, 1], len(where))).tolist()
        elif dtype == "bool":
            values = (self.random.random(len(where)) < self.one_of([0.6, 0.6, 1, 0.3, 0])).tolist()
        else:
            values = np.frombuffer(self.random.bytes(16 * len(where)), numpy_dtype(dtype))
            if dtype.startswith("float8"):  # TensorFlow keeps their NaNs, but not which one each is
                values = np.where(np.isnan(values), np.ones_like(values), values)
        x = Ref(axes, {key(axes, at): value for at, value in zip(where, values)}, dtype)
        x.wider, x.layout = self.one_of([0, 0, 1]), self.order(range(len(axes)))
        note(f"{dtype} over {[axis.name for axis in axes]}: {x.values}")
        return x
