"""The function that a layer of transformers calls for its attention. It chooses how that is computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import rfx

from .calls import call_around, note_division
from .explicit import Scoring, by_sequence, entries_of, on_whole_rows
from .keywords import check_agreement, checked_keywords
from .mask import OP, OTHERWISE, Mask, mask_of_flags
from .rule import Rule
from .sequences import lengths_of, sequences_of, stated_starts

Operands = Sequence[torch.Tensor]


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    """``[rows, heads, length, size] -> [rows, length, heads, size]``, and None for the weights."""
    keywords = checked_keywords(module, given)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    how = Scoring(scale, dropout, keywords.get("softcap"), keywords.get("s_aux"), keywords.get("position_bias"))
    operands = _as_autocast_says([query, key, value])
    mask = attention_mask
    if isinstance(mask, Mask) and mask.call is None:
        mask.call = call_around(module)
    if mask is None:
        causal = keywords.get("is_causal", getattr(module, "is_causal", False))
        mask = mask_of_flags(query, key, causal=causal, window=keywords.get("sliding_window"))
    if not isinstance(mask, Mask):
        return _with_an_array(operands, mask, keywords, how).contiguous(), None

    check_agreement(keywords, mask.rule, key.shape[2])
    fits = mask.shape == (len(query), 1, query.shape[2], key.shape[2]) and len(key) == len(query)
    if fits and (mask.rule.causal or (mask.square and not _is_cross_attention(module))):
        return _within_sequences(operands, mask, keywords, how).contiguous(), None
    starts = stated_starts(keywords, len(query), query.shape[2])
    if starts is not None and starts[:, 1:].any():
        raise _other_keys()
    return on_whole_rows(operands, mask.whole(), how).contiguous(), None


def _within_sequences(operands: Operands, mask: Mask, keywords: Mapping[str, Any], how: Scoring) -> torch.Tensor:
    rule, (lengths, packing, several) = mask.rule, sequences_of(mask, keywords)
    if several:
        note_division()
    if packing is not None and how.softcap is None and how.sinks is None and how.bias is None:
        return _on_packed_rows(operands, packing, rule, how)
    if packing is not None:
        return by_sequence(operands, lengths, lambda row, query, key: _in_sight(rule, query - key), how)
    if len(lengths) == mask.shape[0]:
        return on_whole_rows(operands, mask.whole(), how)
    if not mask.square:
        raise _other_keys()
    if mask.has_own_function or rule.chunk is not None:
        raise ValueError(
            f"{OP}: the model's mask has an or_mask_function or and_mask_function, or chunks with holes. rfx cannot "
            "tell whether that counts positions in the row or in the sequence. Pass padded batches, not packed rows."
        )
    return by_sequence(operands, lengths, mask.at, how)


def _on_packed_rows(operands: Operands, packing: rfx.Packing, rule: Rule, how: Scoring) -> torch.Tensor:
    query, key, value = [x.transpose(1, 2).flatten(0, 1) for x in operands]
    groups, heads = rfx.Dim(key.shape[1], name="groups"), rfx.Dim(query.shape[1] // key.shape[1], name="heads")
    feature, values = rfx.Dim(key.shape[2], name="feature"), rfx.Dim(value.shape[2], name="values")
    y = rfx.attention(
        rfx.convert_to_tensor(query.unflatten(1, (key.shape[1], -1)), dims=[packing.dim, groups, heads, feature]),
        rfx.convert_to_tensor(key, dims=[packing.dim, groups, feature]),
        rfx.convert_to_tensor(value, dims=[packing.dim, groups, values]),
        axis=packing,
        feature=feature,
        causal=rule.causal,
        window=rule.window,
        scale=how.scale,
        dropout=how.dropout,
    )
    rows, count, length, _ = operands[0].shape
    return y.raw_tensor.reshape(rows, length, count, value.shape[2])


def _with_an_array(operands: Operands, mask: Any, keywords: Mapping[str, Any], how: Scoring) -> torch.Tensor:
    """Such a mask has the direction and the window in it. It may let tokens see a prefix that their positions skip."""
    if (
        not isinstance(mask, torch.Tensor)
        or mask.ndim != 4
        or not (mask.dtype == torch.bool or mask.is_floating_point())
    ):
        kind = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"{OP}: a layer's attention mask is {kind}. Expected [rows, 1, queries, keys], of bools or of floats to "
            f"add. {OTHERWISE}"
        )
    rows, _, length, _ = operands[0].shape
    starts = stated_starts(keywords, rows, length)
    if starts is None or not starts[:, 1:].any():
        return on_whole_rows(operands, mask, how)
    if operands[1].shape[2] != length:
        raise _other_keys()
    note_division()
    return by_sequence(operands, lengths_of(starts), entries_of(mask, rows, length), how)


def _in_sight(rule: Rule, behind: torch.Tensor) -> torch.Tensor:
    seen = behind >= 0 if rule.causal else torch.ones_like(behind, dtype=torch.bool)
    return seen if rule.window is None else seen & (behind.abs() < rule.window)


def _as_autocast_says(operands: Operands) -> Operands:
    """Rotary embeddings leave the queries and keys in float32, for which a GPU has no kernel on packed rows."""
    kind = operands[0].device.type
    if not torch.is_autocast_enabled(kind) or operands[0].dtype == torch.float64:
        return operands
    return [x.to(torch.get_autocast_dtype(kind)) for x in operands]


def _is_cross_attention(module: Any) -> bool:
    """The sizes do not tell, since an encoder's rows may be as long as the decoder's. Models mark it in three ways."""
    in_a_decoder = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
    return in_a_decoder or getattr(module, "is_cross_attention", False) or "CrossAttention" in type(module).__name__


def _other_keys() -> ValueError:
    return ValueError(
        f"{OP}: a row holds several sequences, but the keys come from a cache or from cross-attention, and nothing "
        "says which sequence each belongs to. Pass padded batches, or for a cache use_cache=False."
    )
