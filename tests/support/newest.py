"""A plugin for ``make test-newest``. It leaves out the tests of what is not installed there."""

from tests.support import modes

_LEFT_OUT = ["test_fields.py", "test_onnx.py"]  # Lightning and ONNX

modes.QUICK_XLA.clear()  # the newest XLA has no such option


def pytest_ignore_collect(collection_path):
    return collection_path.name in _LEFT_OUT or None
