"""A third party's backend that implements only what the protocol demands."""

import operator

import numpy as np
import pytest

import rfx
from rfx._backends import NUMPY, registry
from tests.support import modes, programs


class Box:
    """An array that is not NumPy's, with only the operators that the protocol allows rfx to use."""

    __array_ufunc__ = None

    def __init__(self, values):
        self.values = np.asarray(values)

    def __getitem__(self, index):  # this and division are for the function that a program passes to apply
        return Box(self.values[index])


def _opened(value):
    return [_opened(item) for item in value] if isinstance(value, list) else getattr(value, "values", value)


def _operator(name, reflected):
    return lambda *operands: Box(getattr(operator, name)(*map(_opened, operands[:: -1 if reflected else 1])))


for _name in ("add", "sub", "mul", "truediv", "lt", "le", "ge", "and_"):
    setattr(Box, f"__{_name.rstrip('_')}__", _operator(_name, False))
    setattr(Box, f"__r{_name.rstrip('_')}__", _operator(_name, True))


def _method(name):
    def method(self, *arguments):
        result = getattr(NUMPY, name)(*map(_opened, arguments))
        return result if name in ("shape", "dtype", "view", "to_numpy") else Box(result)

    return method


class Boxed(modes.Mode):
    @property
    def engine(self):
        return "portable" if registry._registered[0].view(self.array([1])) is None else "native"

    def array(self, values):
        return Box(np.array(values))

    def numpy(self, raw):
        return np.asarray(_opened(raw))


@pytest.fixture(params=["readable", "opaque"])
def boxed(request, monkeypatch):
    methods = {name: _method(name) for name in rfx.Backend.__abstractmethods__}
    methods |= {"name": "box", "owns": lambda self, raw: isinstance(raw, Box)}
    if request.param == "opaque":
        methods["view"] = lambda self, raw: None
    monkeypatch.setattr(registry, "_registered", [])
    backend = type("BoxBackend", (rfx.Backend,), methods)()
    rfx.register_backend(backend)
    return backend


@pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)
def test_every_op_runs_on_a_registered_backend(boxed, program):
    programs.check(Boxed("box"), program)


def test_a_tensor_dict_moves_to_a_registered_backend(boxed):
    x = rfx.TensorDict(x=rfx.from_list([[1, 2], [3]])).to("box")["x"]
    assert type(x.raw_tensor) is Box and x.to_list() == [[1, 2], [3]]


def test_registering_refuses_a_taken_name_and_a_class(boxed):
    with pytest.raises(ValueError, match="'box' is taken"):
        rfx.register_backend(boxed)
    with pytest.raises(TypeError, match="an instance of rfx.Backend"):
        rfx.register_backend(type(boxed))


def test_numpy_data_moves_by_the_lengths_of_a_registered_backend(boxed):
    x = rfx.from_padded(np.array([[1, 2], [3, 9]]), Box([2, 1]))
    assert rfx.pack_padded(x, dims=x.dims[:1])[0].to_list() == [[1, 2], [3]]


def test_without_linear_a_backend_differentiates_its_own_ops(boxed, monkeypatch):
    monkeypatch.setattr(type(boxed), "records_gradient", lambda self, raw: self.dtype(raw) == "float64")
    monkeypatch.setattr(type(boxed), "stop_gradient", lambda self, raw: Box(raw.values * np.nan))
    x = rfx.from_padded(Box([[1.0, 2.0], [3.0, 9.0]]), [2, 1])
    assert rfx.cumsum(rfx.where(x > 1, x, 0), spatial_dim=x.dim("time")).to_list() == [[0, 2], [3]]
