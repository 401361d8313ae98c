"""On a GPU: what synchronises, CUDA graphs, and inductor's kernels."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import rfx
import rfx_torch
from tests.compiled import table
from tests.compiled.compilers import Compiler, assert_same
from tests.compiled.torch_modes import INDUCTOR_CASES, inductor
from tests.support import modes, one_call, programs, triton_calls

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


@pytest.mark.parametrize("where", ["cuda", "cpu"], ids=["device lengths", "host lengths"])
@pytest.mark.parametrize("name", one_call.CALLS)
def test_a_single_call_does_not_synchronise(name, where):
    raw, lengths = one_call.batch(device="cuda")
    lengths = lengths.to(where)
    one_call.run(name, raw, lengths)
    with no_synchronisation():
        result = one_call.run(name, raw, lengths)
    one_call.assert_as_on_the_host(name, result)


@pytest.mark.parametrize("warm", [True, False], ids=["after a warm-up", "with no kernel loaded"])
@pytest.mark.parametrize("name", one_call.CALLS)
def test_a_single_call_is_captured_and_replays_with_a_new_batch(name, warm):
    raws, graph = one_call.batch(device="cuda"), torch.cuda.CUDAGraph()
    for kernel in triton_calls.kernels():
        kernel._compiled.clear()
    if warm:
        one_call.run(name, *raws)
    with torch.cuda.graph(graph):
        result = one_call.run(name, *raws)
    for raw, values in zip(raws, one_call.batch(seed=1)):
        raw.copy_(values)
    graph.replay()
    one_call.assert_as_on_the_host(name, result, seed=1)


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


def test_reduce_overhead_replays_a_custom_op_that_uses_rfx():
    """Its warm-up is eager but takes memory from the graph's pool, where no constant of rfx's may stay."""

    @torch.library.custom_op("rfx_tests::thresholded", mutates_args=())
    def thresholded(raw: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x = rfx.from_padded(raw, lengths)
        return rfx.where(x > 2, x, 0.375).copy_masked(0).raw_tensor.clone()

    thresholded.register_fake(lambda raw, lengths: torch.empty_like(raw))
    compiled = torch.compile(lambda raw, lengths: thresholded(raw + 0.5, lengths) - 1, mode="reduce-overhead")
    for seed in range(4):
        raw, lengths = one_call.batch(seed)
        expected = thresholded(raw + 0.5, lengths) - 1
        torch.testing.assert_close(compiled(raw.cuda(), lengths.cuda()).cpu(), expected)
        torch.testing.assert_close(thresholded(raw.cuda() + 0.5, lengths.cuda()).cpu() - 1, expected)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("lengths", "capacity"), [([260, 0, 41, 128], None), ([129, 2], 384), ([4, 7], None)], ids=str)
def test_compiled_flex_attention_keeps_the_sequences_of_a_block_mask_apart(lengths, capacity, causal):
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()
    x = rfx.from_padded(torch.zeros(len(lengths), max(lengths), device="cuda"), torch.tensor(lengths).cuda())
    mask, rows = rfx_torch.block_mask(rfx.Packing(x.dims, capacity=capacity), causal=causal), sum(lengths)
    qkv = torch.randn(3, 1, 2, capacity or rows, 64, device="cuda", requires_grad=True)
    found = torch.compile(flex_attention)(*qkv, block_mask=mask)
    parts = [part for part in qkv[..., :rows, :].split(lengths, 3) if part.numel()]
    alone = torch.cat([scaled_dot_product_attention(*part, is_causal=causal) for part in parts], 2)
    expected = torch.nn.functional.pad(alone, (0, 0, 0, found.shape[2] - rows))
    pairs = [(y, *torch.autograd.grad(y.square().sum(), qkv)) for y in (found, expected)]
    torch.testing.assert_close(*pairs, rtol=1e-2, atol=2e-2)


def test_a_dim_keeps_its_own_lengths_on_the_device():
    lengths = torch.tensor([2, 1], device="cuda")
    batch = rfx.TensorDict(x=rfx.from_padded(torch.ones(2, 2, device="cuda"), lengths))
    lengths += 1
    assert batch.to("numpy")["x"].to_list() == [[1, 1], [1]]


@pytest.mark.parametrize("cases", INDUCTOR_CASES, ids=str)
def test_one_inductor_graph_serves_other_shapes_and_lengths(cases):
    table.check(GPU, inductor, cases)
