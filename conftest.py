import pytest

import rfx


@pytest.fixture(autouse=True)
def _doctests_see_rfx(doctest_namespace):
    doctest_namespace["rfx"] = rfx
