"""Pickles of the collate functions, alone, bound and inside a pipeline, as each release wrote them."""

import pickle
from pathlib import Path

import pytest

from rfx.data import collate, collate_rows

SAMPLES = [{"input_ids": [5, 6]}, {"input_ids": [7]}]


def stored(release):
    return pickle.loads((Path(__file__).parent / f"functions_{release}.pkl").read_bytes())


@pytest.mark.parametrize("release", ["c497768", "d56a091"])
def test_collate_opens_with_its_options(release):
    functions = stored(release)
    x = functions["partial"](SAMPLES)["input_ids"]
    assert functions["collate"] is collate
    assert (x.raw_tensor.tolist(), x.dims[1].name) == ([[5, 6, 0, 0], [7, 0, 0, 0]], "time")


def test_collate_rows_and_pipelines_that_map_either_open():
    functions = stored("d56a091")
    assert functions["rows"](SAMPLES)["input_ids"].to_list() == [[5, 6, 7, -1]]
    assert [batch["input_ids"].to_list() for batch in functions["mapped"]] == [[[5, 6], [7]]]
    assert [batch["input_ids"].to_list() for batch in functions["mapped rows"]] == [[[5, 6, 7, -1]]]


@pytest.mark.parametrize("function", [collate, collate_rows])
def test_a_new_pickle_names_no_private_module(function):
    assert b"._" not in pickle.dumps(function) and pickle.loads(pickle.dumps(function)) is function
