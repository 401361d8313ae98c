"""Pickles of the functions for language models, as a release wrote them."""

import pickle
from pathlib import Path

import pytest

import rfx_torch
from rfx.data import collate


def test_they_open_with_their_options():
    functions = pickle.loads((Path(__file__).parent / "functions_d56a091.pkl").read_bytes())
    assert functions["inputs"](collate([{"input_ids": [5, 6]}]))["position_ids"].tolist() == [[2, 3]]
    assert (functions["check"], functions["mask"].func) == (rfx_torch.assert_packing_safe, rfx_torch.block_mask)


@pytest.mark.parametrize("name", ["assert_packing_safe", "block_mask", "transformers_inputs"])
def test_a_new_pickle_names_no_private_module(name):
    function = getattr(rfx_torch, name)
    assert b"._" not in pickle.dumps(function) and pickle.loads(pickle.dumps(function)) is function
