"""On a GPU: uploads and prefetching, while a stream is kept busy so that a race would be lost."""

import numpy as np
import pytest
import torch

import rfx

pytestmark = pytest.mark.cuda


def keep_busy():
    """Occupy the current stream for a good part of a second. The event says when that is over."""
    torch.cuda._sleep(10**9)
    return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])
@pytest.mark.parametrize("count", [50, 20_000, 5_000_000])
def test_an_upload_does_not_wait_and_its_source_may_be_overwritten_at_once(count, pinned):
    source = torch.arange(count).pin_memory() if pinned else np.arange(count)
    x = rfx.convert_to_tensor(source, dims=[rfx.Dim(count)])
    x.to("cuda")  # the first allocation of a size may wait
    torch.cuda.synchronize()
    over = keep_busy()
    y = x.to("cuda")
    assert not over.query()
    source[:] = -1
    assert torch.equal(y.raw_tensor.cpu(), torch.arange(count))


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_graph_refuses_an_upload_from_pinned_memory(non_blocking):
    x = rfx.convert_to_tensor(torch.ones(4).pin_memory(), dims=[rfx.Dim(4)])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="inside a CUDA graph"):
        x.to("cuda", non_blocking=non_blocking)


@pytest.mark.parametrize(
    "use",
    [lambda x, packing: packing.pack(x), lambda x, packing: rfx.reduce_sum(x, axis=x.dims[1])],
    ids=["Packing", "Dim"],
)
def test_the_next_prefetched_batch_overwrites_nothing_that_is_still_to_be_read(use):
    side, main, values = torch.cuda.Stream(), torch.cuda.current_stream(), torch.rand(48, 20, 4)

    def batch(lengths, device):
        x = rfx.from_padded(values, lengths).to(device)
        return x, rfx.Packing(x.dims[:2])

    def prefetched(lengths):
        with torch.cuda.stream(side):
            return batch(lengths, "cuda")

    for _ in range(2):  # the first turn loads the kernels, which waits
        x, packing = prefetched([20, 3] * 24)
        main.wait_stream(side)
        x.raw_tensor.record_stream(main)
        keep_busy()
        result = use(x, packing).raw_tensor
        del x, packing
        following = [prefetched([1] * 48) for _ in range(8)]
        torch.cuda.synchronize()
        del following
        torch.testing.assert_close(result.cpu(), use(*batch([20, 3] * 24, "cpu")).raw_tensor)
