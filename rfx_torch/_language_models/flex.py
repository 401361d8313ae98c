"""A mask for torch's flex_attention that keeps the sequences of a Packing apart."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

import rfx

_BLOCK = 128  # flex_attention's own default, for which its kernels are tuned


def block_mask(packing: rfx.Packing, *, causal: bool, device: Any = None) -> BlockMask:
    """The `BlockMask` with which `flex_attention` keeps the sequences of a Packing apart.

    It is for queries, keys and values of the shape `[1, heads, N, size]`, where N is the number of packed rows. Each
    position attends to its own sequence: to all of it, or with `causal=True` up to itself. The unused rows of a Packing
    with a capacity attend to nothing, and get zeros.

    The mask has one entry for each pair of blocks of 128 positions, so nothing of the size N x N is built. It is on the
    device of the lengths, so pass `device` if those are on the host and the data is not. Wrap `flex_attention` in
    `torch.compile`, or it computes all pairs regardless. On a CPU it has no gradient.

    >>> import rfx_torch
    >>> packing = rfx.Packing(rfx.from_list([[1] * 256, [2] * 100]).dims)
    >>> mask = rfx_torch.block_mask(packing, causal=True)
    >>> mask.shape, mask.to_dense()[0, 0].tolist()
    ((1, 1, 356, 356), [[1, 0, 0], [1, 1, 0], [0, 0, 1]])
    """
    if not isinstance(packing, rfx.Packing):
        raise TypeError(f"block_mask: expected an rfx.Packing, got {type(packing).__name__}. Pass rfx.Packing(x.dims).")
    if causal not in (True, False):
        raise TypeError(f"block_mask: causal must be True or False, got {causal!r}.")
    offsets, extent = torch.as_tensor(packing.cu_seqlens, device=device), packing.dim.get_dim_value()

    # A query sees the keys from `low` up to `high`. A kernel may ask for any position of the last block.
    blocks = (extent + _BLOCK - 1) // _BLOCK
    queries = torch.arange(blocks * _BLOCK, dtype=offsets.dtype, device=offsets.device)
    after = torch.searchsorted(offsets, queries, right=True)
    low, used = offsets[after - 1], after < len(offsets)
    high = (queries + 1 if causal else offsets[after.clamp(max=len(offsets) - 1)]) * used

    def mask_mod(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (low[query] <= key) & (key < high[query])

    # The keys of neighbouring queries adjoin, so a block of queries sees one range of keys too.
    lows, highs, first = low.view(blocks, _BLOCK), high.view(blocks, _BLOCK), queries[::_BLOCK]
    some = (lows.amin(1, keepdim=True) < first + _BLOCK) & (first < highs.amax(1, keepdim=True))
    full = (lows.amax(1, keepdim=True) <= first) & (first + _BLOCK <= highs.amin(1, keepdim=True))
    return BlockMask.from_kv_blocks(
        *_listed(some & ~full), *_listed(full), BLOCK_SIZE=_BLOCK, mask_mod=mask_mod, seq_lengths=(extent, extent)
    )


def _listed(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each block of queries, how many blocks of keys are chosen, and the numbers of all with those first."""
    order = chosen.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1, dtype=torch.int32)[None, None], order.int()[None, None]
