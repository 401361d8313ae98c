"""The fixtures of the equivalence suite. ``-m "not tf"`` runs it where TensorFlow is missing; nothing is skipped."""

import pytest
from hypothesis import HealthCheck, settings

from tests import modes

settings.register_profile(
    "suite", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("suite"), derandomize=False, max_examples=1000)
settings.load_profile("suite")
pytest.register_assert_rewrite("tests.oracle", "tests.programs")


def pytest_configure(config):
    config.addinivalue_line("markers", "tf: needs TensorFlow")


def pytest_collection_modifyitems(config, items):
    needy = [item for item in items if item.get_closest_marker("cuda")]
    if needy:
        import torch

        if not torch.cuda.is_available():
            config.hook.pytest_deselected(items=needy)
            items[:] = [item for item in items if not item.get_closest_marker("cuda")]


@pytest.fixture(params=[pytest.param(name, marks=modes.marks(name)) for name in modes.BACKENDS])
def backend(request):
    """The name of each backend."""
    return request.param


@pytest.fixture
def array(backend):
    """Makes a raw array of each backend from a NumPy array or a list."""
    return modes.BY_BACKEND[backend].array


@pytest.fixture(params=modes.params(modes.MODES))
def mode(request):
    """Each way to run a function of raw arrays."""
    return request.param


@pytest.fixture(params=modes.params(modes.EAGER))
def eager(request):
    """Each backend in eager mode, with the kernels on and off for the whole test."""
    with request.param.active():
        yield request.param
