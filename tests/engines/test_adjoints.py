"""The kernels' gradients, on whatever the next op hands back."""

import pytest

import rfx


@pytest.mark.parametrize("general", [False, True])
def test_a_gradient_without_rows_in_memory_is_moved_back(general):
    import torch

    def gradient(loss):
        raw = torch.ones(2, 2, 1, requires_grad=True)
        x = rfx.from_padded(raw, [2, 1])
        packed = rfx.pack_padded({"x": x} if general else x, dims=x.dims[:2])[0]
        loss((packed["x"] if general else packed).raw_tensor).sum().backward()
        return raw.grad.ravel().tolist()

    assert gradient(torch.sgn) == [0, 0, 0, 0]
    assert gradient(lambda rows: torch.nn.functional.embedding(torch.tensor([2, 2]), rows, sparse=True)) == [0, 0, 2, 0]
