from pathlib import Path

import pytest

import rfx


def pytest_ignore_collect(collection_path):
    """The tests' helpers have no doctests, and some import what only the tests that use them need."""
    helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return (helper and collection_path.is_relative_to(Path(__file__).parent / "tests")) or None


@pytest.fixture(autouse=True)
def _doctests_see_rfx(doctest_namespace):
    doctest_namespace["rfx"] = rfx
