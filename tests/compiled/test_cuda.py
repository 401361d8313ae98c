"""On a GPU: what synchronises, CUDA graphs, and inductor's kernels."""

import contextlib

import numpy as np
import pytest
import torch

import rfx
import rfx_torch
from tests.compiled import table
from tests.compiled.compilers import Compiler, assert_same
from tests.compiled.torch_modes import INDUCTOR_CASES, inductor
from tests.support import modes, programs

pytestmark = pytest.mark.cuda

GPU = modes.TorchCuda("cuda")


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def step(fn, raws):
    """Results, and the gradient of their sum for the first input."""
    results = fn(*raws)
    floats = [y for y in results if y.requires_grad]
    return *results, *torch.autograd.grad(floats, raws[0], [torch.ones_like(y) for y in floats])


def leaves(mode, inputs):
    return [raw.requires_grad_(raw.is_floating_point()) for raw in mode.arrays(inputs)]


def assert_as_on_the_host(results, fn, inputs):
    expected = step(fn, leaves(modes.TORCH, inputs))
    torch.testing.assert_close([y.cpu() for y in results], list(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", table.cases("CUDA graph"), ids=str)
def test_with_a_capacity_nothing_synchronises(case):
    program, capacity = case
    raws = leaves(GPU, program.inputs())
    with no_synchronisation():
        results = step(program.bind(capacity), raws)
    assert_as_on_the_host(results, program.bind(capacity), program.inputs())


@pytest.mark.parametrize("name", ["pack_and_pad", "pack_sorted", "pack_time_major", "packed_reductions"])
@pytest.mark.parametrize("holder", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_with_lengths_on_the_host_packing_does_not_synchronise_without_a_capacity(name, holder):
    program = programs.PROGRAMS[name]
    x, lengths = program.inputs()
    raws = [*leaves(GPU, [x]), holder(lengths)]
    with no_synchronisation():
        results = step(lambda *raws: [torch.as_tensor(y) for y in program.bind()(*raws)], raws)
    assert_as_on_the_host(results, program.bind(), [x, lengths])


@pytest.mark.parametrize("program", table.SIZED, ids=str)
def test_with_neither_it_synchronises(program):
    raws = GPU.arrays(program.inputs())
    with no_synchronisation(), pytest.raises(RuntimeError, match="synchronizing"):
        program.bind()(*raws)


@pytest.mark.parametrize("case", table.cases("CUDA graph"), ids=str)
def test_a_captured_graph_replays_with_new_lengths(case):
    program, capacity = case
    fn, raws, side = program.bind(capacity), leaves(GPU, program.inputs()), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(fn, raws)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step(fn, raws)
    arrays = programs.batch((1, 4, 3), seed=2)  # the same shapes
    for raw, values in zip(raws, program.inputs(arrays)):
        raw.detach().copy_(torch.as_tensor(values))
    graph.replay()
    program.assert_results([GPU.numpy(y) for y in results[:-1]], arrays)
    assert_as_on_the_host(results, fn, program.inputs(arrays))


def pooled(x):
    y, time = rfx.slice(x, axis=x.dims[1], start=1)
    packing = rfx.Packing(y.dims, capacity=None if time.capacity is None else 6)
    return packing.reduce(packing.pack(y)).raw_tensor


def test_moved_lengths_need_no_synchronisation_on_any_stream():
    batch, side = rfx.Dim(2, name="batch"), torch.cuda.Stream()
    time = rfx.Dim(rfx.convert_to_tensor([3, 2], dims=[batch]), name="time")
    x = rfx.convert_to_tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 9.0]], dims=[batch, time]).to("cuda")
    pooled(x)  # loading a kernel may wait
    side.wait_stream(torch.cuda.current_stream())
    with no_synchronisation():
        results = [pooled(x)]
        with torch.cuda.stream(side):
            results.append(pooled(x))
    torch.cuda.synchronize()
    assert [y.tolist() for y in results] == [[5, 5]] * 2


def test_a_graph_refuses_lengths_that_were_set_outside_it():
    x = rfx.from_padded([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [3, 2]).to("cuda")
    pooled(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="were set outside this CUDA graph"):
        pooled(x)


def test_a_capture_asks_for_a_capacity():
    program = programs.PROGRAMS["pack_and_pad"]
    raws = GPU.arrays(program.inputs())
    program.bind()(*raws)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="CUDA graph.*Pass capacity="):
        program.bind()(*raws)


@pytest.mark.parametrize("on_host", [True, False], ids=["host lengths", "capacity"])
def test_a_compiled_call_does_not_synchronise(on_host):
    def fn(x):
        packed, frames = rfx.pack_padded(x, dims=x.dims[:2], capacity=None if on_host else 16)
        return rfx.pad_packed(packed * 2, in_dim=frames, dims=x.dims[:2]), packed

    def batch(lengths):
        x = Compiler("torch").batch(lengths)
        return rfx.from_padded(x.raw_tensor.cuda(), lengths if on_host else torch.tensor(lengths).cuda())

    compiled, x = rfx_torch.compile(fn, fullgraph=True), batch([4, 1, 2, 5])
    compiled(batch([2, 3]))
    with no_synchronisation(), torch.compiler.set_stance("fail_on_recompile"):
        results = compiled(x)
    assert_same(results, fn(x))


def test_reduce_overhead_replays_with_new_lengths():
    def fn(x):
        packed, frames = rfx.pack_padded(x, dims=x.dims[:2], capacity=12)
        return rfx.pad_packed(packed * 2, in_dim=frames, dims=x.dims[:2])

    compiled, raw = rfx_torch.compile(fn, mode="reduce-overhead"), torch.randn(3, 4, 2, device="cuda")
    for lengths in ([4, 0, 2], [1, 1, 1], [3, 4, 4], [0, 0, 0], [2, 3, 1]):
        x = rfx.from_padded(raw, torch.tensor(lengths).cuda())
        assert compiled(x).to_list() == fn(x).to_list()


def test_a_dim_keeps_its_own_lengths_on_the_device():
    lengths = torch.tensor([2, 1], device="cuda")
    batch = rfx.TensorDict(x=rfx.from_padded(torch.ones(2, 2, device="cuda"), lengths))
    lengths += 1
    assert batch.to("numpy")["x"].to_list() == [[1, 1], [1]]


@pytest.mark.parametrize("cases", INDUCTOR_CASES, ids=str)
def test_one_inductor_graph_serves_other_shapes_and_lengths(cases):
    table.check(GPU, inductor, cases)
