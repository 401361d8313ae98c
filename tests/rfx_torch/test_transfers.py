"""Uploads, with torch's own calls replaced, and arrays that a device or rfx cannot take."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rfx
from rfx_torch._backend import TORCH
from tests.support import one_call


@pytest.fixture
def cuda(monkeypatch):
    """``sent`` has, for each copy, whether it read the caller's array or a pinned copy, and whether it was to wait."""
    state, staged = SimpleNamespace(pinned=False, capturing=False, sent=[]), []

    def empty_like(like, pin_memory):
        assert pin_memory
        staged.append(torch.zeros(like.shape, dtype=like.dtype))
        return staged[-1]

    def to(raw, device, non_blocking):
        state.sent.append(("staged" if any(raw is copy for copy in staged) else "own", not non_blocking))
        return raw

    monkeypatch.setattr(torch, "empty_like", empty_like)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda raw: state.pinned)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    return state


def vector(raw):
    return rfx.convert_to_tensor(raw, dims=[rfx.Dim(len(raw))])


@pytest.mark.parametrize(
    ("device", "pinned", "non_blocking", "source", "waits"),
    [
        ("cuda", False, False, "staged", False),
        ("cuda", False, True, "staged", False),
        ("cuda", True, False, "staged", False),
        ("cuda", True, True, "own", False),
        ("mps", False, True, "own", True),
    ],
)
def test_an_upload_returns_early_only_from_memory_that_is_safe(cuda, device, pinned, non_blocking, source, waits):
    cuda.pinned = pinned
    batch = rfx.TensorDict(x=vector(torch.tensor([3.0, 4.0]))).to(device, non_blocking=non_blocking)
    assert cuda.sent == [(source, waits)] and batch["x"].to_list() == [3, 4]


def test_what_an_op_brings_to_its_data_is_staged_too(cuda):
    assert TORCH.convert(np.arange(3), SimpleNamespace(device="cuda:1")).tolist() == [0, 1, 2]
    assert cuda.sent == [("staged", False)]


def test_a_very_large_upload_takes_no_pinned_memory(cuda):
    vector(torch.zeros(1).expand(2**26 + 1)).to("cuda")
    assert cuda.sent == [("own", False)]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_cuda_graph_refuses_an_upload(cuda, pinned, non_blocking):
    cuda.pinned, cuda.capturing = pinned, True
    with pytest.raises(ValueError, match="inside a CUDA graph.*Keep it on the device"):
        vector(torch.ones(2)).to("cuda", non_blocking=non_blocking)
    assert cuda.sent == []


@pytest.mark.parametrize("device", ["mps", "mps:0", torch.device("mps")], ids=repr)
def test_pythons_floats_are_refused_by_an_apple_gpu_with_a_remedy_that_works(cuda, device):
    batch = rfx.data.collate([{"x": [0.5, 1.5]}, {"x": [2.5]}])
    with pytest.raises(TypeError, match="Apple's GPUs have no float64.*rfx.cast"):
        batch.to(device)
    assert rfx.cast(batch["x"], "float32").to(device).to_list() == [[0.5, 1.5], [2.5]]


@pytest.fixture
def sharded():
    """Makes a DTensor of which this process holds the first of two shards."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = DeviceMesh("cpu", [0, 1])
    yield lambda raw: DTensor.from_local(raw, mesh, [Shard(0)])
    torch.distributed.destroy_process_group()


def test_a_dtensor_is_refused_wherever_it_enters_with_a_remedy_that_works(sharded):
    raw = sharded(torch.ones(2, 3))
    x = rfx.from_padded(raw.to_local(), [3, 1])
    assert rfx.reduce_sum(x, axis=x.dims[1]).to_list() == [3, 1]
    for enter in [
        lambda: rfx.from_padded(raw, [3, 1, 2, 2]),
        lambda: rfx.from_padded(torch.ones(4, 3), sharded(torch.tensor([3, 1]))),
        lambda: rfx.from_list([raw]),
        lambda: rfx.from_attention_mask(raw, torch.ones(4, 3, dtype=torch.bool)),
        lambda: rfx.convert_to_tensor(raw, dims=[rfx.Dim(4), rfx.Dim(3)]),
        lambda: rfx.apply(lambda rows: sharded(rows[:2]), x, in_dims=[], out_dims=[]),
    ]:
        with pytest.raises(TypeError, match=r"cannot hold a DTensor.*to_local\(\)"):
            enter()


@pytest.mark.triton
def test_a_number_among_the_operands_takes_no_upload_which_a_cuda_graph_would_refuse():
    from tests.support.counting import Work, capturing

    for name in one_call.CALLS:
        with capturing(), Work().counting(kernels=False) as work:
            result = one_call.run(name, *one_call.batch())
        assert work.totals[1:] == (0, 0), name
        one_call.assert_as_on_the_host(name, result)
