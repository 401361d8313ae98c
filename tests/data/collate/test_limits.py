"""A batch above 256 GiB is refused before any of it is allocated."""

import tracemalloc

import numpy as np
import pytest

from rfx.data import collate, collate_rows

ONE = {"x": [1]}
VIEW = np.broadcast_to(np.float32(0), (2**20, 2**20))
NESTED = {"x": ("words", ["chars"])}

TOO_LARGE = {
    "a multiple": lambda: collate([ONE] * 64, pad_to_multiple=2**35),
    "a multiple beyond 64 bits": lambda: collate([ONE], pad_to_multiple=10**30),
    "a later key": lambda: collate([{"x": [1], "y": [2]}], pad_to_multiple={"x": 2**22, "y": 2**36}, pad_value=-1),
    "all keys together": lambda: collate([{"x": [1], "y": [2], "z": [3]}], pad_to_multiple=2**34),
    "two axes": lambda: collate([{"x": [[1]]}], time_dims={"x": ("height", "width")}, pad_to_multiple=2**18),
    "nested lists": lambda: collate([{"x": [[1], [2, 3]]}], time_dims=NESTED, pad_to_multiple=2**22),
    "only the nested lengths": lambda: collate([{"x": [[]]}] * 8, time_dims=NESTED, pad_to_multiple=2**35),
    "a view": lambda: collate([{"x": VIEW}]),
    "length": lambda: collate_rows([ONE], length=2**35),
    "rows": lambda: collate_rows([ONE], length=4, rows=2**35),
    "row_idx": lambda: collate_rows([{**ONE, "row_idx": 2**35}], length=4),
    "only the ids": lambda: collate_rows([], length=2**18, rows=2**18),
    "features": lambda: collate_rows([{"x": VIEW[:1]}], length=2**20),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_batch_that_no_machine_holds_is_refused(case):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="collate.*: the batch would take more than 256 GiB"):
            TOO_LARGE[case]()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_wide_batch_of_nothing_takes_no_memory():
    assert collate([{"x": np.zeros((1, 0))}] * 64, pad_to_multiple=2**35)["x"].raw_tensor.shape == (64, 2**35, 0)
    assert collate_rows([], length=2**36)["segment_ids"].raw_tensor.shape == (0, 2**36)
