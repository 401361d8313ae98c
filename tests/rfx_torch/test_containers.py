"""Tensor and TensorDict in torch's pytrees, and under the wrappers that rely on those."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import rfx


def a_tensor():
    return rfx.from_padded(torch.tensor([[1.0, 2.0], [3.0, torch.nan]]), torch.tensor([2, 1]))


def total(x):
    return rfx.reduce_sum(x * x, axis=x.dims).raw_tensor


def test_the_leaves_are_the_arrays_and_a_map_keeps_dims_and_meta():
    x = a_tensor()
    batch = rfx.TensorDict(x=x, y=x + 1, meta={"names": ["a", "b"], "starts": torch.zeros(2)})
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(batch)[0]]
    assert paths == ["['x'].raw_tensor", "['y'].raw_tensor"] and pytree.tree_leaves(batch)[0] is x.raw_tensor
    mapped = pytree.tree_map(lambda a, b: (a + b).double(), batch, batch)
    assert (mapped["x"].dtype, mapped["x"].dims, mapped["y"].dims) == ("float64", x.dims, x.dims)
    assert mapped["y"].to_list() == [[4, 6], [8]] and mapped.meta == batch.meta


def test_packed_rows_keep_their_order_through_a_map():
    x = rfx.from_padded(torch.tensor([[1.0, 0.0, 0.0], [2.0, 3.0, 4.0]]), torch.tensor([1, 3]))
    rows = rfx.pack_padded(x, dims=x.dims, enforce_sorted=True)[0]
    for y in (pytree.tree_map(torch.neg, rows), pytree.tree_map(torch.neg, rfx.TensorDict(y=rows))["y"]):
        assert rfx.pad_packed(y, in_dim=y.dims[0], dims=x.dims, enforce_sorted=True).to_list() == [[-1], [-2, -3, -4]]
        with pytest.raises(ValueError, match="were packed .* longest first"):
            rfx.pad_packed(y, in_dim=y.dims[0], dims=x.dims)


def test_what_has_a_gradient_in_the_meta_is_a_leaf():
    batch = rfx.TensorDict(meta={"loss": torch.ones((), requires_grad=True), "epoch": 1})
    assert pytree.tree_map(lambda raw: raw.detach() * 2, batch).meta == {"loss": 2, "epoch": 1}


def test_a_map_may_give_anything_but_an_array_that_does_not_fit():
    batch = rfx.TensorDict(x=a_tensor())
    assert pytree.tree_leaves(pytree.tree_map(torch.numel, batch)) == [4]
    with pytest.raises(ValueError, match="1 axes, but there are 2 Dims"):
        pytree.tree_map(lambda raw: raw[0], batch)


def test_torch_func_differentiates_with_respect_to_a_tensor():
    x = a_tensor()
    gradient = torch.func.grad(total)(x)
    assert gradient.dims == x.dims and gradient.raw_tensor.tolist() == [[2, 4], [6, 0]]
    scaled = torch.func.vmap(lambda scale, x: total(x) * scale, in_dims=(0, None))(torch.tensor([1.0, 2.0]), x)
    assert scaled.tolist() == [14, 28]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_does_not_keep_the_lengths_of_its_example(strict):
    class Takes(torch.nn.Module):
        def forward(self, x):
            return total(x)

    class Returns(torch.nn.Module):
        def forward(self, raw, lengths):
            return rfx.from_padded(raw, lengths)

    with pytest.raises(TypeError, match="Pass the raw array and the lengths"):
        torch.export.export(Takes(), (a_tensor(),), strict=strict)
    inputs = torch.ones(2, 3), torch.tensor([3, 1])
    with pytest.raises(Exception, match="Dim.* is not a constant" if strict else "Pass the raw array and the lengths"):
        torch.export.export(Returns(), inputs, strict=strict).module()(*inputs)


@pytest.mark.slow
def test_a_model_of_tensors_trains_on_two_ranks_as_in_one_process(tmp_path):
    script, environment = Path(__file__).with_name("two_ranks.py"), {**os.environ, "OMP_NUM_THREADS": "1"}
    options = dict(env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    ranks = [subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store"], **options) for rank in (0, 1)]
    try:
        for rank in ranks:
            output = rank.communicate(timeout=300)[0]
            assert rank.returncode == 0 and output.count("trained:") == 21, output
    finally:
        for rank in ranks:
            rank.kill()
