"""Where the sequences start in a batch of rows, from all that a model tells its attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import rfx

from .mask import OP, Mask

#: The keywords that tell the sequences apart.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids")


class Sequences(NamedTuple):
    lengths: list[int]  # of the parts of the rows that attend only to themselves, with the rows laid end to end
    packing: rfx.Packing | None  # of those, if the mask says no more within them than `causal` and `window`


def sequences_of(mask: Mask, keywords: Mapping[str, Any]) -> Sequences:
    """For self-attention. The layers of a forward pass share the answer, which takes 0.7 ms and waits for a GPU."""
    given = [keywords.get(name) for name in BOUNDARIES]
    if mask.found is None or any(old is not new for old, new in zip(mask.found[0], given)):
        mask.found = given, _find(mask, keywords)
    return mask.found[1]


def _find(mask: Mask, keywords: Mapping[str, Any]) -> Sequences:
    rule, (rows, _, length, _) = mask.rule, mask.shape
    valid = torch.ones(rows, length, dtype=torch.bool) if mask.valid is None else mask.valid.cpu().expand(rows, length)
    starts = stated_starts(keywords, rows, length)
    if starts is None:
        starts = _restarts(keywords.get("position_ids"), valid)
        if rule.segments is not None:
            starts |= _changes(rule.segments.cpu())

    # Only a causal mask is sure to be for self-attention. With another, the keys' padding may not be the queries'.
    if not (mask.square and rule.complete and (rule.causal or valid.all()) and _without_holes(starts, valid)):
        return Sequences(lengths_of(starts), None)
    starts = starts | _changes(valid)  # a stretch of padding attends to itself
    if rule.chunk is not None:
        offsets = _offsets(starts)
        within = torch.arange(starts.numel()) - offsets[:-1].repeat_interleave(offsets.diff())
        starts = (within % rule.chunk == 0).view_as(starts)
    return Sequences(lengths_of(starts), rfx.Packing.from_cu_seqlens(_offsets(starts).numpy()))


def stated_starts(keywords: Mapping[str, Any], rows: int, length: int) -> torch.Tensor | None:
    """``[rows, length]``: the first token of each sequence, if keywords that exist for that purpose say so."""
    given = [keywords[name].tolist() for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in keywords]
    if not given:
        return _changes(keywords["seq_idx"].cpu().reshape(rows, length)) if "seq_idx" in keywords else None
    offsets, total = given[0], rows * length
    fits = offsets == sorted(offsets) and offsets[:1] == [0] and offsets[-1] == total
    if not fits or offsets != given[-1] or not set(range(0, total, length)) <= set(offsets):
        raise ValueError(
            f"{OP}: cu_seq_lens_q and cu_seq_lens_k are {given!s:.120}, for {rows} row(s) of {length} tokens. They "
            f"must be equal, rise from 0 to {total}, and include each row's start. transformers_inputs makes them so."
        )
    starts = torch.zeros(total + 1, dtype=torch.bool)
    starts[offsets] = True
    return starts[:-1].view(rows, length)


def lengths_of(starts: torch.Tensor) -> list[int]:
    return _offsets(starts).diff().tolist()


def _restarts(positions: torch.Tensor | None, valid: torch.Tensor) -> torch.Tensor:
    """Each row's start, and where the positions fall or are the lowest again. Those of padding mean nothing."""
    starts = torch.zeros(valid.shape, dtype=torch.bool)
    # Other shapes are the coordinates of patches in an image.
    if positions is not None and positions.shape in (valid.shape, (1, valid.shape[1])) and valid.any():
        used = positions.cpu().expand_as(valid)[valid]
        starts[valid] = (used < used.roll(1)) | (used == used.min())
        starts &= valid.cumsum(1) > 1
    starts[:, 0] = True
    return starts


def _without_holes(starts: torch.Tensor, valid: torch.Tensor) -> bool:
    """Whether the valid tokens of each sequence are one stretch."""
    numbers = starts.flatten().cumsum(0)[(valid & (starts | _changes(valid))).flatten()]
    return bool((numbers.diff() > 0).all())


def _changes(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(values[:, 1:] != values[:, :-1], (1, 0), value=True)


def _offsets(starts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
