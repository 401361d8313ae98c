"""The fixtures of the equivalence suite. ``-m "not tf and not jax"`` runs it without those; nothing is skipped."""

import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support import modes

# ``--hypothesis-profile=thorough`` draws new examples, many more of them, and shrinks a failure.
settings.register_profile(
    "thorough", database=None, deadline=None, max_examples=500, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "suite",
    settings.get_profile("thorough"),
    derandomize=True,
    max_examples=30,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("suite")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is all the time that a test of JAX takes
pytest.register_assert_rewrite("tests.support.oracle", "tests.support.programs")


def _has_cuda():
    import torch

    return torch.cuda.is_available()


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through the millions of objects that the frameworks have made


_PROGRAMS = ("tests/examples/", "tests/test_benchmarks.py")  # whole programs, whose parts have their own tests
_DEAR = ("torch-triton", "torch-triton-host-lengths", "tf-function", "tf-portable", "jax-x64")


def _is_a_dear_repeat(item):
    """An op's own test once more, in a mode that is slow. The catalogue has all ops there too."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    dear = any(isinstance(value, modes.Mode) and value.name in _DEAR for value in values)
    return dear and item.nodeid.startswith("tests/ops/") and item.path.name != "test_programs.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        marked = item.get_closest_marker("dynamo") or item.get_closest_marker("again")
        if marked or _is_a_dear_repeat(item) or item.nodeid.startswith(_PROGRAMS):
            item.add_marker("slow")
    for marker, available in [("cuda", _has_cuda), ("triton", lambda: sys.platform == "linux")]:
        needy = [item for item in items if item.get_closest_marker(marker)]
        if needy and not available():
            config.hook.pytest_deselected(items=needy)
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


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


@pytest.fixture(params=modes.params(mode for mode in modes.EAGER if mode.differentiable))
def differentiable(request):
    """torch and TensorFlow in eager mode, with the kernels on and off."""
    return request.param
