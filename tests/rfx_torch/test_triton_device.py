"""On a GPU: what only the compiled Triton kernels and the real driver can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rfx
from rfx_torch import _triton
from tests.support import one_call, triton_calls

pytestmark = pytest.mark.cuda
GPU = "cuda"


@pytest.fixture(autouse=True)
def the_kernels_stay_on():
    """Or the portable engine would pass these tests in their place."""
    yield
    assert _triton.status() == "on"


def unload_kernels():
    torch.cuda.synchronize()
    for kernel in triton_calls.kernels():
        kernel._compiled.clear()
        kernel.function.device_caches.clear()


def run_all(gradients=False):
    raw, lengths = one_call.batch(device=GPU)
    for name in one_call.CALLS:
        result = one_call.run(name, raw.requires_grad_(gradients), lengths)
        if result.requires_grad:
            assert torch.autograd.grad(result.sum(), raw)[0].isfinite().all()
        one_call.assert_as_on_the_host(name, result.detach())


def test_the_first_launch_and_the_direct_one_give_the_values_of_the_host():
    from rfx_torch._triton import launch

    unload_kernels()
    run_all(), run_all()
    assert launch.direct


def test_threads_compile_at_once_after_inference_mode():
    unload_kernels()
    with torch.inference_mode():
        run_all()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_all, [True] * 3))


def test_torchs_deterministic_mode_refuses_no_call():
    torch.use_deterministic_algorithms(True)
    try:
        raw, lengths = one_call.batch(device=GPU)
        for name in one_call.CALLS.keys() - {"softmax and cumsum"}:  # torch may refuse a cumsum of floats
            result = one_call.run(name, raw.requires_grad_(), lengths)
            one_call.assert_as_on_the_host(name, result.detach())
            if result.requires_grad:
                assert torch.equal(*[torch.autograd.grad(result.sum(), raw, retain_graph=True)[0] for _ in range(2)])
    finally:
        torch.use_deterministic_algorithms(False)


def test_kernels_that_found_the_memory_full_load_once_it_is_free():
    run_all()  # so that torch has loaded its own
    unload_kernels()
    blocks = []
    for size in (2**32, 2**28, 2**24, 2**21):
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(size, dtype=torch.uint8, device=GPU))
    blocks.clear()  # torch's cache has it all now, and the driver has none
    try:
        run_all()
    except RuntimeError as error:  # the portable engine needs kernels of torch's, which may not load either
        assert "out of memory" in str(error)
    finally:
        torch.cuda.empty_cache()
    run_all()


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[1] < 20 * 2**30:
        pytest.skip("this needs 20 GiB on the device")
    width = 2**21
    raw = torch.empty(3, width, 701, dtype=torch.int8, device=GPU).random_(100)  # an odd row moves item by item
    x = rfx.from_padded(raw, [width, width, width - 1])
    packing, last = rfx.Packing(x.dims[:2]), raw[-1, :-1]
    assert torch.equal(packing.pack(x).raw_tensor[2 * width :], last)
    assert torch.equal(packing.pad(packing.pack(x)).raw_tensor[-1, :-1], last)
    steps = rfx.range_over_dim(x.dims[1], like=x)
    assert torch.equal(rfx.gather(x, indices=steps, axis=x.dims[1]).to_raw(*x.dims)[-1, :-1], last)
    del raw, x, last
    raw = torch.zeros(2**13 + 1, 2**9, 2**10, dtype=torch.float16, device=GPU)
    raw[-1] = 1
    x = rfx.from_padded(raw, [2**9] * 2**13 + [300])
    assert rfx.reduce_sum(x, axis=x.dims[1]).raw_tensor[-2:].unique().tolist() == [0, 300]


FAILING = """
import torch, rfx
raw, lengths = torch.ones(2, 3, device="cuda"), torch.tensor([3, 1], device="cuda")
x = rfx.from_padded(raw, lengths)
for bad in (0, 0, 1):
    {}
    torch.cuda.synchronize()
    print("passed", flush=True)
"""


@pytest.mark.parametrize(
    "call",
    [
        "rfx.gather(x, indices=rfx.convert_to_tensor(lengths - 1 + bad, dims=x.dims[:1]), axis=x.dims[1])",
        "rfx.from_padded(raw, lengths + bad)",
        "rfx.Packing(x.dims, capacity=4 - bad).pack(x)",
    ],
    ids=["index", "length", "capacity"],
)
def test_an_assertion_fires_in_a_direct_launch(call):
    """It ends the CUDA context, and so takes a process of its own."""
    done = subprocess.run([sys.executable, "-c", FAILING.format(call)], capture_output=True, text=True, timeout=300)
    assert done.stdout.count("passed") == 2 and "device-side assert" in done.stderr


def test_subnormal_numbers_are_not_flushed_to_zero():
    raw = torch.tensor([2.0**-130, 2.0**-140, 3 * 2.0**-128], device=GPU).repeat(2, 2, 1).requires_grad_()
    x = rfx.from_padded(raw, [2, 1])
    found = [x / 2.0, x / x, rfx.reduce_mean(x, axis=x.dims[1]), rfx.reduce_max(x, axis=x.dims[1])]
    first = raw[0].cpu()
    for y, expected in zip(found, [first / 2, first / first, first[0], first[0]]):
        assert torch.equal(y.raw_tensor[0].cpu(), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)], ids=str)
def test_a_softmax_keeps_the_digits_of_small_weights(dtype, tolerance):
    scores = torch.linspace(0, -75, 400, dtype=dtype)
    x = rfx.from_padded(scores.repeat(2, 1).to(GPU), [400, 2])
    found = rfx.softmax(x, axis=x.dims[1]).raw_tensor[0].cpu().double()
    torch.testing.assert_close(found, scores.double().softmax(0), rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("features", "offset"), [(1, 0), (5, 0), (16, 0), (16, 1)])
def test_atomic_sums_take_any_row_and_address(dtype, features, offset):
    lengths = [12, 1, 7]
    raw = torch.ones(offset + 3 * 12 * features, dtype=dtype, device=GPU)[offset:].view(3, 12, -1).requires_grad_()
    x = rfx.from_padded(raw, lengths)
    firsts = rfx.convert_to_tensor(torch.zeros(3, 12, dtype=torch.int32, device=GPU), dims=x.dims[:2])
    (gradient,) = torch.autograd.grad(rfx.gather(x, indices=firsts, axis=x.dims[1]).raw_tensor, raw, raw.detach())
    assert gradient.tolist() == [[[length] * features] + [[0] * features] * 11 for length in lengths]
