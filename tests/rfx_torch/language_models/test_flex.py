import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import rfx
from rfx_torch import block_mask


def packing(lengths, tail=None):
    dims = rfx.from_padded(np.zeros((len(lengths), max(lengths, default=0)), bool), lengths).dims
    return rfx.Packing(dims, capacity=None if tail is None else sum(lengths) + tail)


def allowed(lengths, tail, causal):
    squares = [torch.ones(length, length, dtype=torch.bool) for length in lengths]
    mask = torch.block_diag(*squares, torch.zeros(tail, tail, dtype=torch.bool))
    return mask.tril() if causal else mask


def blocks(mask):
    """The partial and the full blocks, by query and by key."""
    kinds = [(f"{kind}_num_blocks", f"{kind}_indices") for kind in ("kv", "full_kv", "q", "full_q")]
    pairs = [(getattr(mask, counts)[0, 0], getattr(mask, indices)[0, 0]) for counts, indices in kinds]
    return [[row[:count].tolist() for count, row in zip(*pair)] for pair in pairs]


SIZES = st.sampled_from([0, 1, 2, 127, 128, 129, 256, 300])


@given(st.lists(SIZES, max_size=4), st.none() | SIZES, st.booleans())
@example([128, 0, 256], 128, False)
@example([0], 200, True)
def test_the_mask_equals_the_one_that_torch_makes_from_all_pairs(lengths, tail, causal):
    lengths = lengths if sum(lengths) or tail else [1]
    expected = allowed(lengths, tail or 0, causal)
    mask, size = block_mask(packing(lengths, tail), causal=causal), len(expected)
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, size, size, "cpu")[0, 0], expected)
    reference = create_block_mask(lambda batch, head, query, key: expected[query, key], 1, 1, size, size, "cpu")
    assert (mask.shape, blocks(mask)) == (reference.shape, blocks(reference))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "attend",
    [flex_attention, pytest.param(torch.compile(flex_attention), marks=pytest.mark.slow)],
    ids=["eager", "compiled"],
)
def test_attention_equals_that_of_each_sequence_alone(attend):
    query, key, value = torch.randn(3, 1, 2, 700, 16, generator=torch.Generator().manual_seed(0))
    for lengths, causal in [([300, 0, 1, 130], True), ([1, 390, 0, 309], False)]:
        tail = 700 - sum(lengths)
        output = attend(query, key, value, block_mask=block_mask(packing(lengths, tail), causal=causal))
        parts = zip(*(x.split([*lengths, tail], dim=2)[:-1] for x in (query, key, value)))
        expected = [scaled_dot_product_attention(*part, is_causal=causal) for part in parts]
        torch.testing.assert_close(output, torch.cat([*expected, torch.zeros(1, 2, tail, 16)], dim=2))


def test_a_packing_by_a_mask_counts_only_what_it_packs():
    ids = rfx.from_padded(torch.tensor([[0, 7, 0], [8, 0, 9]]), torch.tensor([3, 3]))
    mask = block_mask(rfx.Packing(ids.dims, mask=ids != 0), causal=False)
    assert create_mask(mask.mask_mod, 1, 1, 3, 3, "cpu")[0, 0].tolist() == [[1, 0, 0], [0, 1, 1], [0, 1, 1]]


def test_a_batch_of_nothing_has_a_mask_of_nothing():
    assert block_mask(packing([]), causal=True).shape == (1, 1, 0, 0)


def test_the_mask_lies_on_the_device_that_is_named():
    assert block_mask(packing([3]), causal=True, device="meta").kv_indices.is_meta


def test_no_array_grows_with_the_square_of_the_positions():
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(x.numel() for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    with Record():
        block_mask(packing([4096] * 4), causal=True)
    assert 128**2 <= max(sizes) < 2 * 128**2


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="block_mask: expected an rfx.Packing, got list"):
        block_mask([0, 3], causal=True)
    with pytest.raises(TypeError, match="block_mask: causal must be True or False"):
        block_mask(packing([3]), causal=None)
