"""The wrapper of the public ops is not seen from outside, and keeps each call's checks to that call."""

import copy
import gc
import inspect
import pickle
import traceback
import typing
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import rfx
from rfx._backends import NUMPY, verdicts
from rfx._core.checked import checked

OPS = [name for name in rfx.__all__ if hasattr(getattr(rfx, name), "__wrapped__")]


def test_every_function_of_tensors_is_wrapped():
    functions = {name for name in rfx.__all__ if inspect.isfunction(getattr(rfx, name))}
    assert functions - set(OPS) == {"register_backend", "show_config", "to_attention_mask"}  # this wraps its work


@pytest.mark.parametrize("name", OPS)
def test_an_op_shows_its_own_parameters_docstring_and_source_and_pickles_by_name(name):
    op, own = getattr(rfx, name), getattr(rfx, name).__wrapped__
    assert inspect.signature(op) == inspect.signature(own)
    assert (op.__name__, op.__doc__, inspect.getsource(op)) == (name, own.__doc__, inspect.getsource(own))
    assert typing.get_type_hints(op) == typing.get_type_hints(own)
    assert pickle.loads(pickle.dumps(op)) is op and b"rfx._" not in pickle.dumps(op)


def test_errors_and_tracebacks_name_the_op():
    x = rfx.from_list([[1], [2, 3]])
    with pytest.raises(TypeError, match=r"^reduce_sum\(\) missing 1 required keyword-only argument: 'axis'"):
        rfx.reduce_sum(x)
    with pytest.raises(IndexError) as caught:
        rfx.gather(x, indices=1, axis=x.dims[1])
    assert traceback.extract_tb(caught.tb)[2].name == "gather"


@pytest.fixture(autouse=True)
def _numpy_may_defer(monkeypatch):
    monkeypatch.setattr("rfx._core.checked.FRAMEWORKS", frozenset(["numpy"]))


@checked
def doubled(x, failed, then=list):
    verdicts.defer(NUMPY, np.bool_(failed))
    then()
    return x + x


def test_a_failure_reaches_what_is_computed_from_it_and_nothing_else():
    x = rfx.convert_to_tensor(1.0)
    good, bad = doubled(x, False), doubled(x, True)
    assert np.isnan([y.raw_tensor for y in (bad, -bad, good + bad, copy.copy(bad), copy.deepcopy(bad))]).all()
    assert [y.raw_tensor for y in (x, good, good + x)] == [1, 2, 3]


def test_a_call_that_raises_leaves_no_verdict_behind():
    gc.collect()
    x, before = rfx.convert_to_tensor(1.0), set(verdicts.alive)
    with pytest.raises(ZeroDivisionError):
        doubled(x, True, lambda: 1 / 0)
    gc.collect()
    assert verdicts.alive <= before and doubled(x, False).raw_tensor == 2


def test_threads_keep_their_checks_apart():
    x, both = rfx.convert_to_tensor(1.0), Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        good, bad = pool.map(lambda failed: doubled(x, failed, both.wait), [False, True])
    assert good.raw_tensor == 2 and np.isnan(bad.raw_tensor)
