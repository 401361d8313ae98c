"""Where the sequences start in a batch of rows, from all that a model tells its attention.

That is worked out in NumPy, which neither torch's default device nor the transforms of torch.func reach.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

import rfx

from ..._backend import TORCH
from .mask import OP, Mask

#: The keywords that tell the sequences apart.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids")
_STATE_THEM = (
    "Say where the sequences start: pass cu_seq_lens_q and cu_seq_lens_k, as transformers_inputs does, or a seq_idx "
    "that numbers them. For one sequence in each row, that is seq_idx=torch.zeros_like(input_ids)."
)


class Sequences(NamedTuple):
    lengths: list[int]  # of the parts of the rows that attend only to themselves, with the rows laid end to end
    packing: rfx.Packing | None  # of those, if the mask says no more within them than `causal` and `window`
    several: bool  # whether a row has several sequences, apart from its padding and its chunks


def sequences_of(mask: Mask, keywords: Mapping[str, Any]) -> Sequences:
    """For self-attention. The layers of a forward pass share the answer, which waits for a GPU."""
    keywords = keywords if mask.call is None else {**mask.call.boundaries, **keywords}
    given = [keywords.get(name) for name in BOUNDARIES]
    if mask.found is None or any(old is not new for old, new in zip(mask.found[0], given)):
        mask.found = given, _find(mask, keywords)
    return mask.found[1]


def _find(mask: Mask, keywords: Mapping[str, Any]) -> Sequences:
    rule, (rows, _, length, _) = mask.rule, mask.shape
    valid, is_known = _valid(mask.valid, rows, length)
    starts = stated_starts(keywords, rows, length)
    if starts is None and rule.segments is not None:
        starts = _changes(_on_host(rule.segments, "position_ids"))
    if starts is None:
        has_mask = mask.valid is not None and (mask.call is None or mask.call.has_mask)
        starts = _restarts(keywords.get("position_ids"), valid, has_mask)
    several = bool(starts[:, 1:].any())

    # Only a causal mask is sure to be for self-attention. With another, the keys' padding may not be the queries'.
    is_plain = is_known and mask.square and rule.complete and (rule.causal or valid.all())
    if not (is_plain and _without_holes(starts, valid)):
        return Sequences(lengths_of(starts), None, several)
    starts = starts | _changes(valid)  # a stretch of padding attends to itself
    if rule.chunk is not None:
        offsets = _offsets(starts)
        within = np.arange(starts.size) - offsets[:-1].repeat(np.diff(offsets))
        starts = (within % rule.chunk == 0).reshape(starts.shape)
    return Sequences(lengths_of(starts), rfx.Packing.from_cu_seqlens(_offsets(starts)), several)


def is_packed(arguments: Mapping[str, Any]) -> bool:
    """Whether the arguments of a model say that a row holds several sequences."""
    tokens, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    shape: Any = getattr(arguments.get("inputs_embeds"), "shape", ())[:-1] if tokens is None else tokens.shape
    if len(shape) != 2 or shape[1] < 2:
        return False
    starts = stated_starts(arguments, shape[0], shape[1])
    if starts is None and (mask is None or (isinstance(mask, torch.Tensor) and mask.shape == shape)):
        starts = _restarts(arguments.get("position_ids"), _valid(mask, shape[0], shape[1])[0], mask is not None)
    return starts is not None and bool(starts[:, 1:].any())


def stated_starts(keywords: Mapping[str, Any], rows: int, length: int) -> np.ndarray | None:
    """``[rows, length]``: the first token of each sequence, if keywords that exist for that purpose say so."""
    given = [_on_host(keywords[name], name).tolist() for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in keywords]
    if not given and "seq_idx" in keywords:
        return _changes(_on_host(keywords["seq_idx"], "seq_idx").reshape(rows, length))
    if not given:
        return None
    offsets, total = given[0], rows * length
    fits = offsets == sorted(offsets) and offsets[:1] == [0] and offsets[-1] == total
    if not fits or offsets != given[-1] or not set(range(0, total, length)) <= set(offsets):
        raise ValueError(
            f"{OP}: cu_seq_lens_q and cu_seq_lens_k are {given!s:.120}, for {rows} row(s) of {length} tokens. They "
            f"must be equal, rise from 0 to {total}, and include each row's start. transformers_inputs makes them so."
        )
    starts = np.zeros(total + 1, bool)
    starts[offsets] = True
    return starts[:-1].reshape(rows, length)


def lengths_of(starts: np.ndarray) -> list[int]:
    return np.diff(_offsets(starts)).tolist()


def _restarts(positions: torch.Tensor | None, valid: np.ndarray, has_mask: bool) -> np.ndarray:
    """Each row's start, and those that its positions show. The positions of padding mean nothing."""
    starts = np.zeros(valid.shape, bool)
    starts[:, 0] = True
    # Other shapes are the coordinates of patches in an image.
    if positions is None or positions.shape not in (valid.shape, (1, valid.shape[1])) or valid.shape[1] == 1:
        return starts
    for row, values in enumerate(np.broadcast_to(_on_host(positions, "position_ids"), valid.shape)):
        places = np.flatnonzero(valid[row])
        if places.size:
            starts[row, places[1:]] = _counts_anew(values[places], has_mask, row)
    return starts


def _counts_anew(positions: np.ndarray, has_mask: bool, row: int) -> np.ndarray:
    """For each token of a row but its first: whether it starts a sequence."""
    steps, lowest = np.diff(positions), positions[1:] == positions.min()
    is_packing = lowest.any() and (lowest | (steps == 1)).all()
    if is_packing and not has_mask:
        return lowest
    if not is_packing and (steps >= 0).all():  # one sequence, whose tokens may share or skip positions
        return np.zeros_like(lowest)
    if is_packing:
        doubt = "as in a packed row, but with an attention_mask transformers takes a row for one sequence"
    else:
        doubt = "but they do not count up from one first position, as those of packed sequences do"
    raise ValueError(
        f"{OP}: the position_ids of row {row} start again ({positions.tolist()!s:.80}), {doubt}. {_STATE_THEM}"
    )


def _valid(padding: torch.Tensor | None, rows: int, length: int) -> tuple[np.ndarray, bool]:
    """Which tokens are no padding, and whether that is known. Under vmap it is not, and all tokens count."""
    if padding is not None:
        with suppress(ValueError):
            return np.broadcast_to(_on_host(padding, "attention_mask").astype(bool), (rows, length)), True
    return np.ones((rows, length), bool), padding is None


def _on_host(x: torch.Tensor, name: str) -> np.ndarray:
    values = TORCH._values(x)
    if values is None:
        raise ValueError(
            f"{OP}: it finds the sequences from the values of {name}, which cannot be read under a vmap over them, or "
            'on the meta device. Use attn_implementation="eager" there.'
        )
    return values


def _without_holes(starts: np.ndarray, valid: np.ndarray) -> bool:
    """Whether the valid tokens of each sequence are one stretch."""
    numbers = starts.cumsum()[(valid & (starts | _changes(valid))).ravel()]
    return bool((np.diff(numbers) > 0).all())


def _changes(values: np.ndarray) -> np.ndarray:
    changes = np.ones(values.shape, bool)
    changes[:, 1:] = values[:, 1:] != values[:, :-1]
    return changes


def _offsets(starts: np.ndarray) -> np.ndarray:
    return np.append(np.flatnonzero(starts), starts.size)
