"""Wrong arguments raise an error, lead outside no array, and leave no reference behind."""

import ctypes
import random
import sys

import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from tests.engines.kernels.helpers import (
    JUNK,
    KERNELS,
    LAYOUTS,
    MAKING_ARRAYS,
    WILD,
    Host,
    Plan,
    arguments,
    blank,
    laid_out,
    with_arrays,
)

FLAGS = {
    "engine",
    "widthless",
    "longest_first",
    "repeats_valid",
    "packed",
    "integers",
    "spares_empty",
}  # whatever is not True counts as False


def call(name, given):
    return getattr(kernels, name)(*given.values())


def test_every_kernel_is_tested_here():
    assert sorted([*KERNELS, "readable"]) == [name for name in dir(kernels) if not name.startswith("_")]


@pytest.mark.parametrize("name", KERNELS)
def test_too_few_or_too_many_arguments_are_refused(name):
    given = list(arguments(name).values())
    for wrong in [[], given[:-1], [*given, None]]:
        with pytest.raises(TypeError):
            getattr(kernels, name)(*wrong)


@pytest.mark.parametrize("name", KERNELS)
def test_an_argument_of_another_type_is_refused(name):
    good = arguments(name)
    assert call(name, good) is not None or good["out"].any()
    for key in good.keys() - FLAGS:
        for other in ["text", object(), {}, ["text"] * 3, ("text",) * 3]:
            with pytest.raises((ValueError, TypeError)):
                call(name, good | {key: other})


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in KERNELS
        if name not in ("extremes", "derive", "zeros", "chain", "largest", "has_mask", "column", "positions")
    ],
)
def test_an_array_that_does_not_fit_the_plan_is_refused(name):
    good = arguments(name)
    keys = [key for key, value in good.items() if isinstance(value, np.ndarray) or key in ("bounds", "parts")]
    assert keys
    for key in keys:
        changes = [lambda a: a[:0], lambda a: np.zeros((1,) * 21, a.dtype), lambda a: np.zeros((), a.dtype)]
        for change in changes[: 2 if name.startswith("pointwise") else 3]:
            with pytest.raises(ValueError):
                call(name, good | {key: with_arrays(good[key], change)})


@pytest.mark.parametrize(
    "name, key, values",
    [
        ("plan", "group_axes", [2, *WILD]),
        ("plan", "mask", [np.ones((2, 4), "i2"), np.ones((2, 4, 2), bool)]),
        ("plan", "bounds", [((2, 1, None),), ((-1, 1, None),), ((1, 1),), ((1, 1, None),) * 21]),
        ("cut", "bounds", [(), (0, None), (0, None, None, None)]),
        ("column", "which", [6, *WILD]),
        ("positions", "extent", [4, -1, 2**62]),
        ("derive", "step", [0, -1]),
        ("derive", "lengths", [np.ones(2, "i4"), np.ones(2)]),
        ("zeros", "shape", [[-1], [2**62, 2], [1] * 21]),
        ("pack", "extent", [4, -1, 2**62]),
        ("pack", "fill", [b"", b"12345"]),
        ("pack", "axes", [(), (0, 1), (0, 1, 1), (0, 1, 3), (0, 1, -2), (1, 0, 2), (0, 1, 2, *[-1] * 18)]),
        ("pad", "source", [np.ones((4, 3), "f4")]),
        ("pad", "backup", [np.ones((2, 4, 3)), np.ones((2, 4, 2), "f4"), np.ones((2, 4), "f4")]),
        ("copy", "between", [1, 2, 3, *WILD]),
        ("copy", "target_plan", [Plan([1] * 3, 3).handle, Plan([1, 1], 1, 0, np.ones((2, 1), bool)).handle]),
        ("join", "parts", [(), ((),)]),
        ("slide", "extent", [4, -1, 2**62]),
        ("slide", "source", [np.ones((4, 3), "f4")]),
        ("extrema", "by", [0, 4, *WILD]),
        ("extrema", "integers", [True]),
        ("extrema", "start", [b"", b"12345678"]),
        ("take", "mode", [5, *WILD]),
        ("take", "target_plan", [Plan([3, 1], 3, 0).handle, Plan([1] * 3, 3, 1).handle]),
        ("add", "dtype", [1, 2, 4, *WILD]),
        ("reduce", "mode", [5, -3, 2**62, -(2**63)]),
        ("reduce", "dtype", [1, 3, 4, *WILD]),
        ("reduce", "plan", [Plan([3, 2], 4, 1, np.ones((2, 4), bool)).handle]),
        ("reduce_gradient", "gradient", [np.ones((2, 4), "f4"), np.ones((2, 3))]),
        ("softmax", "mode", [4, 7, *WILD]),
        ("softmax", "gradient", [np.ones((2, 4, 2), "f4"), np.ones((2, 4, 3))]),
        ("scan", "backward", [2, *WILD]),
        ("order", "k", [1, 3, *WILD]),
        ("order", "out", [np.zeros((2, 2, 3), "i4"), laid_out(np.zeros((2, 2, 3), "i8"), "unaligned")]),
        ("pointwise", "op", [8, *WILD]),
        ("pointwise", "a", [np.ones((2, 4, 2), "f4"), np.ones((2, 4, 3)), np.ones((3, 2, 4, 3), "f4")]),
    ],
)
def test_arguments_that_do_not_fit_together_are_refused(name, key, values):
    for value in values:
        with pytest.raises(ValueError):
            call(name, arguments(name) | {key: value})


def test_parts_with_other_rows_are_not_joined():
    good = arguments("join")
    first = plan, array, _ = good["parts"][0]
    for other in [array[..., :2], array.astype("f8"), array[..., None]]:
        with pytest.raises(ValueError, match="the parts do not fit"):
            call("join", good | {"parts": (first, (plan, other, None))})


def test_a_buffer_that_gives_no_strides_is_refused():
    with pytest.raises(ValueError, match="no strides"):
        kernels.extremes((ctypes.c_int32 * 4)())


class Spoiling(Host):
    def __init__(self, change):
        self.change = change

    def empty(self, shape, like, zeroed):
        return self.change(super().empty(shape, like, zeroed))


@pytest.mark.parametrize("name", MAKING_ARRAYS)
def test_a_result_that_is_read_only_strided_or_of_another_size_is_refused(name):
    for layout in ["read_only", "spaced", "reversed"]:
        with pytest.raises(ValueError):
            call(name, arguments(name) | {"engine": Spoiling(lambda array, own=layout: laid_out(array, own))})
    for change, error in [(lambda a: a[1:], ValueError), (lambda a: None, TypeError), (lambda a: {}[0], KeyError)]:
        with pytest.raises(error):
            call(name, arguments(name) | {"engine": Spoiling(change)})


@pytest.mark.parametrize("name", MAKING_ARRAYS)
def test_a_result_may_be_unaligned(name):
    result = call(name, arguments(name) | {"engine": Spoiling(lambda array: laid_out(array, "unaligned"))})
    assert not result.flags.aligned and result.tolist() == call(name, arguments(name)).tolist()


@pytest.mark.parametrize("name", KERNELS)
def test_no_call_keeps_a_buffer_a_plan_or_its_result(name):
    made, watched = [], []
    given = arguments(name)
    with_arrays(tuple(given.values()), watched.append)
    watched += [value for key, value in given.items() if key.endswith(("plan", "plans"))]
    if "engine" in given:
        given["engine"] = Spoiling(lambda array: made.append(array) or array)
    before = list(map(sys.getrefcount, watched))
    call(name, given)
    for key in given.keys() - FLAGS:
        with pytest.raises((TypeError, ValueError)):
            call(name, given | {key: "text"})
    if "index" in given:
        assert call(name, given | {"mode": 0, "index": 9}) is None
    if name == "join":
        with pytest.raises(TypeError):
            call(name, given | {"parts": (*given["parts"], None)})
    assert list(map(sys.getrefcount, watched)) == before
    assert list(map(sys.getrefcount, made)) == list(map(sys.getrefcount, [np.zeros(1) for _ in made]))


class Guarding(Host):
    """Its results lie between bytes that no kernel may touch."""

    def __init__(self):
        super().__init__()
        self.memory = blank(128, "u1")

    def empty(self, shape, like, zeroed):
        size = int(np.prod(shape, dtype=object)) * like.itemsize
        if size > 2**20:
            raise MemoryError
        self.memory = blank(size + 128, "u1")
        return self.memory[64:-64]


@pytest.mark.parametrize("name", [name for name in KERNELS if name not in ("largest", "has_mask")])
def test_random_wrong_arguments_write_nothing_outside_the_result(name):
    draw, good, outcomes = random.Random(0), arguments(name), set()

    def plan():
        shape = [
            draw.choice([2, 2, 0, 1]),
            *[draw.choice([0, 1, 3, 4, 4]) for _ in range(draw.choice([0, 1, 1, 1, 2]))],
        ]
        widthless, mask = draw.random() < 0.2, np.ones(shape, bool) if draw.random() < 0.2 else None
        bounds = ((len(shape) - 1, draw.randint(0, shape[-1]), None),)
        return kernels.plan(
            shape, draw.randrange(len(shape) + widthless), widthless, bounds, mask, None, draw.random() < 0.5
        )

    def spoiled(value):
        if isinstance(value, (tuple, list)):
            items = [spoiled(item) if draw.random() < 0.4 else item for item in value]
            if draw.random() < 0.3:
                draw.shuffle(items)
            return type(value)(items[draw.random() < 0.1 :])
        if type(value).__name__ == "PyCapsule":
            return plan()
        if isinstance(value, bool):
            return not value
        if not isinstance(value, np.ndarray):  # no int is so large that it asks for gigabytes, and gets them
            return draw.choice([None, -1, 0, 1, 2, 3, 4, 5, 6, 2**62, 2**63 - 1, -(2**63)])
        if value.dtype.kind in "ib" and draw.random() < 0.6:
            values = [draw.choice([0, 0, 1, 1, 2, 2, 3, 4, 5, draw.choice(WILD)]) for _ in range(value.size)]
            return np.array(values).astype(value.dtype).reshape(value.shape)
        shape = [draw.choice([n, n, n, 0, 1, n + 1]) for n in value.shape][draw.random() < 0.1 :]
        array = np.ones(shape, draw.choice([value.dtype] * 4 + ["u1", "i2", "i4", "f8"]))
        return laid_out(array, draw.choice(LAYOUTS))

    for _ in range(1500):
        host, keys = Guarding(), [key for key in good if key != "engine"]
        given = good | {key: spoiled(good[key]) for key in draw.choices(keys, k=draw.randint(1, 3))}
        try:
            call(name, given | ({"engine": host} if "engine" in good else {}))
            outcomes.add("ran")
        except (ValueError, TypeError, MemoryError):
            outcomes.add("refused")
        assert set(host.memory[:64].tobytes() + host.memory[-64:].tobytes()) == {JUNK}
    assert outcomes == {"ran", "refused"}


@pytest.mark.parametrize("name", KERNELS)
def test_no_call_keeps_or_drops_a_reference_to_none_or_a_bool(name):
    """Python 3.11 counts these, although the headers that a wheel was built with may take them for immortal."""
    given = arguments(name)
    refused = given | {"mode": 0, "index": 9} if "index" in given else given
    before = np.array([sys.getrefcount(value) for value in (None, True, False)])
    for _ in range(200):
        call(name, given), call(name, refused)
    assert abs([sys.getrefcount(value) for value in (None, True, False)] - before).max() < 100
