"""The arguments with which a model of Hugging Face's transformers keeps packed sequences apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import rfx
from rfx.data._samples import check_int

_OP = "transformers_inputs"
_IGNORED_LABEL = -100
#: What is read from a batch, besides the rows' segment_ids. The last two are only checked.
_TOKEN_KEYS = ("input_ids", "labels", "token_type_ids", "attention_mask", "position_ids")


def transformers_inputs(batch: Mapping[str, rfx.Tensor], *, position_ids_start: int = 0) -> dict[str, Any]:
    """All that ``model(**inputs)`` needs to keep the sequences of a batch apart, on the batch's device.

    A batch from ``collate`` becomes one row without padding, and one from ``collate_rows`` keeps its rows. It must have
    ``input_ids``; ``labels`` and ``token_type_ids`` are passed on too. Labels are -100 at each sequence's start, which
    the token before it must not learn to predict, and in a row's tail. RoBERTa and its kin count positions from
    ``position_ids_start=model.config.pad_token_id + 1``.

    Some models mix the sequences all the same, without an error: check yours with :func:`assert_packing_safe`.

    >>> batch = rfx.data.collate([{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7, 8], "labels": [7, 8]}])
    >>> inputs = transformers_inputs(batch)
    >>> [inputs[key].tolist() for key in ("input_ids", "position_ids", "labels", "cu_seq_lens_q")]
    [[[5, 6, 7, 8]], [[0, 1, 0, 1]], [[-100, 6, -100, 8]], [0, 2, 4]]
    """
    first_position = check_int(_OP, "position_ids_start", position_ids_start, 0)
    tokens, segments = _rows(_checked(batch))
    if not segments.numel():  # no model runs on nothing, and a rank with an empty batch still has to take its step
        segments = segments.new_zeros(1, 1)
        tokens = dict.fromkeys(tokens, segments)

    # A row's tail counts as one more sequence: a kernel would leave garbage in positions that belong to none.
    used, starts = segments != 0, torch.ones_like(segments, dtype=torch.bool)
    starts[:, 1:] = segments[:, 1:] != segments[:, :-1]
    offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
    numbers = starts.flatten().cumsum(0).view_as(starts) - 1
    # Positions do not rise in the tail, which may be longer than the model's table of positions.
    positions = (torch.arange(starts.numel(), device=starts.device).view_as(starts) - offsets[numbers]) * used
    _check_unpacked(tokens, used, positions)

    # One pad value may have been given for all keys: -100 is no token, and a token's id is no type.
    inputs: dict[str, Any] = {"input_ids": tokens["input_ids"] * (used | (tokens["input_ids"] >= 0))}
    if "token_type_ids" in tokens:
        inputs["token_type_ids"] = tokens["token_type_ids"] * used
    if "labels" in tokens:
        inputs["labels"] = tokens["labels"].masked_fill(starts | ~used, _IGNORED_LABEL)
    longest, offsets = int(offsets.diff().max()), offsets.int()
    return inputs | {
        "position_ids": positions + first_position,
        "seq_idx": numbers.int(),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,  # with a cache, as with an attention_mask, transformers ignores that positions restart
    }


def _checked(batch: Mapping[str, rfx.Tensor]) -> rfx.TensorDict:
    """The entries that matter, on torch."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("input_ids"), rfx.Tensor | None):
        raise TypeError(
            f"{_OP}: expected a batch of rfx Tensors, got a {type(batch).__name__} without them. Pass the result of "
            "collate or collate_rows, or for a tokenizer's padded output that of rfx.from_attention_mask."
        )
    if "input_ids" not in batch:
        raise ValueError(f"{_OP}: the batch has no 'input_ids', only {list(batch)}. Put the tokens under that key.")
    for key in ("labels", "token_type_ids"):
        if key not in batch and key in getattr(batch, "meta", ()):
            raise ValueError(
                f"{_OP}: {key!r} is in the batch's .meta, and not a sequence. Give one for each token, and name the "
                "key in pad_value if it is sometimes None. A result for each sequence needs a loss of your own."
            )
    in_rows = "segment_ids" in batch and all(dim.dimension is not None for dim in batch["input_ids"].dims)
    keys = [key for key in (*_TOKEN_KEYS, *["segment_ids"] * in_rows) if key in batch]
    entries = rfx.TensorDict({key: batch[key] for key in keys})
    for key, x in entries.items():
        if len(x.dims) != 2:
            raise ValueError(
                f"{_OP}: {key!r} has the Dims {[dim.name for dim in x.dims]}, but needs one number for each token. "
                "A result for each sequence needs a loss of your own: give it another key."
            )
        if "int" not in x.dtype and key != "attention_mask":
            raise TypeError(f"{_OP}: {key!r} has the dtype {x.dtype}. Give integers.")
    return entries.to("torch")


def _rows(batch: rfx.TensorDict) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The entries as int64 ``[rows, length]``, and which sequence of its row each position belongs to, or 0."""
    ids = batch["input_ids"]
    if "segment_ids" in batch:
        tokens = {key: x.to_raw(*ids.dims).long() for key, x in batch.items()}
        return tokens, tokens.pop("segment_ids")
    tokens, lengths = {}, _lengths(ids)
    for key, x in batch.items():
        if x.dims != ids.dims and (other := _lengths(x)) != lengths:
            raise ValueError(
                f"{_OP}: {key!r} has the lengths {other!s:.80}, but 'input_ids' has {lengths!s:.80}. Give one for each "
                "token: labels are not shifted, and are -100 where there is nothing to learn."
            )
        tokens[key] = rfx.pack_padded(x, dims=_batch_and_time(x))[0].raw_tensor.long()[None]
    counts = torch.tensor(lengths, dtype=torch.int64, device=ids.raw_tensor.device)
    return tokens, torch.repeat_interleave(counts, output_size=sum(lengths))[None] + 1


def _batch_and_time(x: rfx.Tensor) -> tuple[rfx.Dim, ...]:
    return x.dims[::-1] if x.dims[0].get_size_tensor().dims else x.dims


def _lengths(x: rfx.Tensor) -> list[int]:
    batch, time = _batch_and_time(x)
    sizes = time.get_size_tensor()
    return sizes.to_list() if sizes.dims else [int(sizes)] * int(batch.get_size_tensor())


def _check_unpacked(tokens: Mapping[str, torch.Tensor], used: torch.Tensor, positions: torch.Tensor) -> None:
    """A sample's own mask and positions are not passed on, which is right only if they say nothing new."""
    if "attention_mask" in tokens and (used & (tokens["attention_mask"] == 0)).any():
        raise ValueError(
            f"{_OP}: the attention_mask has a 0, so the samples hold padding of their own. Tokenize without padding."
        )
    if "position_ids" in tokens and (used & (tokens["position_ids"] != positions)).any():
        raise ValueError(
            f"{_OP}: the batch has position_ids that do not count from 0 through each sample. Give each sequence as "
            "a sample of its own, without that key; position_ids_start= moves the first position."
        )
