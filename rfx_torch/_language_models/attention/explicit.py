"""Attention with an explicit mask or explicit scores, for what ``rfx.attention`` has no option for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

#: From the indices of rows, queries and keys, which broadcast to ``[sequences, 1, length, length]``, to a mask there.
Entries = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Scoring(NamedTuple):
    scale: float
    dropout: float
    softcap: float | None
    sinks: torch.Tensor | None  # [heads]: the score of one more key, whose value is zero
    bias: torch.Tensor | None  # to be broadcast to [rows, heads, queries, keys]


def on_whole_rows(operands: Sequence[torch.Tensor], mask: torch.Tensor | None, how: Scoring) -> torch.Tensor:
    """``[rows, heads, length, size] -> [rows, length, heads, size]``. A query that sees no key gives zero."""
    q, k, v = operands
    added, has_keys = how.bias, None
    mask = None if mask is None else mask.to(q.device)
    if mask is not None and mask.dtype == torch.bool:
        has_keys = mask.any(3, keepdim=True)
        mask = torch.where(mask | ~has_keys, q.new_zeros(()), -math.inf)
    if mask is not None:
        added = mask if added is None else added + mask
    if k.shape[1] != q.shape[1]:
        k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]
    if how.softcap is None and how.sinks is None:
        added = None if added is None else added.to(q.dtype)
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, added, how.dropout, scale=how.scale)
    else:
        y = _weights(q @ k.mT, added, how).to(v.dtype) @ v
    return (y if has_keys is None else y.masked_fill(~has_keys, 0)).transpose(1, 2)


def _weights(products: torch.Tensor, added: torch.Tensor | None, how: Scoring) -> torch.Tensor:
    scores = products.to(torch.promote_types(products.dtype, torch.float32)) * how.scale
    if how.softcap is not None:
        scores = (scores / how.softcap).tanh() * how.softcap
    if added is not None:
        scores = scores + added
    if how.sinks is not None:
        scores = torch.cat([scores, how.sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    return torch.nn.functional.dropout(scores.softmax(3)[..., : products.shape[3]], how.dropout)


def by_sequence(operands: Sequence[torch.Tensor], lengths: list[int], mask: Entries, how: Scoring) -> torch.Tensor:
    """`on_whole_rows` within each sequence. Neighbours of one length share a call."""
    rows, _, width, _ = operands[0].shape
    runs = [(len(list(equal)), length) for length, equal in itertools.groupby(lengths)]
    sizes = [count * length for count, length in runs]
    tokens = torch.arange(rows * width, device=operands[0].device).split(sizes)
    parts = [x.transpose(1, 2).flatten(0, 1).split(sizes) for x in operands]
    results = []
    for run, flat, *arrays in zip(runs, tokens, *parts):
        index = flat.view(run)[:, None, :, None]
        where = (index[:, :, :1] // width, index % width, index.mT % width)
        bias = None if how.bias is None else entries_of(how.bias, rows, width)(*where)
        arrays = [x.unflatten(0, run).transpose(1, 2) for x in arrays]
        results.append(on_whole_rows(arrays, mask(*where), how._replace(bias=bias)).flatten(0, 1))
    return torch.cat(results).unflatten(0, (rows, width))


def entries_of(array: torch.Tensor, rows: int, width: int) -> Entries:
    """For an array that broadcasts to ``[rows, heads, width, width]``."""
    array = array.expand(torch.broadcast_shapes(array.shape, (rows, 1, width, width)))
    heads = torch.arange(array.shape[1], device=array.device).view(-1, 1, 1)
    return lambda row, query, key: array[row, heads, query, key]
