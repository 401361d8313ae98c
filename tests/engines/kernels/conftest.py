"""The C kernels against plain loops, on awkward and on wrong input. NumPy only, so that it runs under sanitizers."""

import numpy as np
import pytest

from rfx._engines import _kernels, native

pytest.register_assert_rewrite("tests.engines.kernels.helpers", "tests.engines.kernels.checks")


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.setattr(native, "kernels", _kernels)
    monkeypatch.setattr(native.loading, "kernels", _kernels)


@pytest.fixture(autouse=True)
def quiet_floats():
    """NaN and infinities are ordinary input here."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
