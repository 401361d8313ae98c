"""The arguments with which a model of Hugging Face's transformers keeps packed sequences apart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

import rfx
from rfx._frameworks import check_int

from .entries import LOSS_MASKS, OP, read

NO_LABEL = -100


def transformers_inputs(
    batch: Mapping[str, rfx.Tensor],
    *,
    position_ids_start: int = 0,
    causal: bool | None = None,
    ignore: Iterable[str] = (),
) -> dict[str, Any]:
    """The keyword arguments with which a model of transformers keeps the packed sequences of a batch apart.

    A batch from `collate_rows` keeps its rows. One from `collate` or `from_attention_mask` becomes a single row without
    padding, whose length varies. Some models mix the sequences all the same, without an error, so check yours with
    `assert_packing_safe`. RoBERTa and its kin need `position_ids_start=model.config.pad_token_id + 1`.

    **The batch** must have `input_ids`. Every array in it either takes effect or is an error:

    | Entry | Effect |
    |---|---|
    | `input_ids`, `labels`, `token_type_ids` | One integer for each token. They are passed on. |
    | `completion_mask`, `assistant_masks` | A 0 for a token makes its label -100. Labels default to the tokens then. |
    | `seq_lengths` | The lengths of the sequences that a sample consists of. Each is kept apart from the others. |
    | `pixel_values` | A sample's image, or its images `[images, channels, height, width]`, all of one size. |
    | `attention_mask`, `position_ids` | An error, unless they are all 1, and count from 0 in each sequence. |
    | texts, single numbers, `special_tokens_mask`, `offset_mapping`, `length` | They are left out. |
    | any other array, also in `meta` | An error, unless `ignore` names the key. |

    `seq_lengths` and `pixel_values` do not run along the tokens. So give `RowPacker` the option
    `length_key="input_ids"`, and name them in the `meta_keys` of `collate_rows`.

    **The result** is on the batch's device. Do not add an `attention_mask` or turn the cache on: with either,
    transformers ignores that the positions restart.

    | Key | Value |
    |---|---|
    | `input_ids`, and any `token_type_ids` | int64 `[rows, length]` |
    | `labels`, if there are labels or a mask for them | Not shifted, and -100 in the unused end of a row. |
    | `pixel_values`, if there are any | All images in the order of their tokens, as Llava takes them. |
    | `position_ids` | From `position_ids_start` in each sequence. Eager and sdpa attention go by them. |
    | `cu_seq_lens_q`, `cu_seq_lens_k` | int32 offsets for flash attention. A row's unused end counts as a sequence. |
    | `max_length_q`, `max_length_k` | The longest length, as an int. |
    | `seq_idx` | int32 `[rows, length]`: the number of each position's sequence, for recurrent layers. |
    | `use_cache` | False |

    **The first label of a sequence** would be predicted by the previous sequence's last token in a causal loss, so
    `causal=True` makes it -100. An encoder's loss does not shift its labels, and `causal=False` keeps it. By default it
    becomes -100 if it is the token itself, as in a causal model's data, and any other label there is an error.

    >>> import rfx_torch
    >>> samples = [{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7, 8], "labels": [7, 8]}]
    >>> inputs = rfx_torch.transformers_inputs(rfx.data.collate(samples))
    >>> [inputs[key].tolist() for key in ("input_ids", "position_ids", "labels", "cu_seq_lens_q")]
    [[[5, 6, 7, 8]], [[0, 1, 0, 1]], [[-100, 6, -100, 8]], [0, 2, 4]]
    """
    first_position = check_int(OP, "position_ids_start", position_ids_start, 0)
    if causal not in (None, True, False):
        raise TypeError(f"{OP}: causal must be True, False or None, got {causal!r}.")
    tokens, segments, samples = read(batch, {ignore} if isinstance(ignore, str) else set(ignore))
    if not segments.numel():  # no model runs on nothing, and a rank with an empty batch still has to take its step
        segments = segments.new_zeros(1, 1)
        tokens = dict.fromkeys(tokens, segments)

    # A row's tail counts as one more sequence: a kernel would leave garbage in positions that belong to none.
    used, starts = segments != 0, torch.ones_like(segments, dtype=torch.bool)
    starts[:, 1:] = segments[:, 1:] != segments[:, :-1]
    in_sample = _positions(starts)
    if "seq_lengths" in samples:
        starts = _divided(starts, used, samples["seq_lengths"])
    positions = _positions(starts) * used  # a tail may be longer than the model's table of positions
    _check_unpacked(tokens, samples, used, (positions, in_sample))

    # One pad value may have been given for all keys: -100 is no token, and a token's id is no type.
    inputs: dict[str, Any] = {"input_ids": tokens["input_ids"] * (used | (tokens["input_ids"] >= 0))}
    if "token_type_ids" in tokens:
        inputs["token_type_ids"] = tokens["token_type_ids"] * used
    if tokens.keys() & {"labels", *LOSS_MASKS}:
        inputs["labels"] = _labels(tokens, used, starts, causal)
    if images := [each for each in samples.get("pixel_values", ()) if each.numel()]:
        inputs["pixel_values"] = _stacked(images).to(segments.device)
    offsets = _offsets(starts).int()
    longest = int(offsets.diff().max())
    return inputs | {
        "position_ids": positions + first_position,
        "seq_idx": _numbers(starts).int(),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,  # with a cache, as with an attention_mask, transformers ignores that positions restart
    }


def _offsets(starts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())


def _numbers(starts: torch.Tensor) -> torch.Tensor:
    return starts.flatten().cumsum(0).view_as(starts) - 1


def _positions(starts: torch.Tensor) -> torch.Tensor:
    return torch.arange(starts.numel(), device=starts.device).view_as(starts) - _offsets(starts)[_numbers(starts)]


def _divided(starts: torch.Tensor, used: torch.Tensor, seq_lengths: list[torch.Tensor]) -> torch.Tensor:
    """`starts` with those of the sequences within each sample."""
    parts = [each.flatten().tolist() for each in seq_lengths]
    lengths = [length for each in parts for length in each if length]
    totals, actual = [sum(each) for each in parts if any(each)], _offsets(starts[used]).diff().tolist()
    if totals != actual or any(length < 0 or length % 1 for length in lengths):
        raise ValueError(
            f"{OP}: the 'seq_lengths' are {parts!s:.80}, but the samples have {actual!s:.80} tokens. Give each sample "
            "the lengths of its sequences, and do not cut it afterwards."
        )
    counts = torch.tensor(lengths, device=starts.device).long()
    within = torch.zeros(sum(actual), dtype=torch.bool, device=starts.device)
    within[counts.cumsum(0) - counts] = True
    return starts.masked_scatter(used, within)


def _labels(
    tokens: Mapping[str, torch.Tensor], used: torch.Tensor, starts: torch.Tensor, causal: bool | None
) -> torch.Tensor:
    labels = tokens.get("labels", tokens["input_ids"]).masked_fill(~used, NO_LABEL)
    for key in tokens.keys() & LOSS_MASKS:
        if (used & (tokens[key] != 0) & (tokens[key] != 1)).any():
            raise ValueError(f"{OP}: {key!r} holds a value other than 0 and 1. Weights need a loss of your own.")
        labels = labels.masked_fill(tokens[key] == 0, NO_LABEL)
    if causal is None and (starts & (labels != NO_LABEL) & (labels != tokens["input_ids"])).any():
        raise ValueError(
            f"{OP}: a sequence starts with a label that is not its token, and a causal loss would leave that out. "
            "Pass causal=False for an encoder, which keeps it, or causal=True. Do not shift labels: the model does."
        )
    return labels.masked_fill(starts, NO_LABEL) if causal in (None, True) else labels


def _stacked(images: list[torch.Tensor]) -> torch.Tensor:
    """All samples' images in the order of their tokens, in which the model takes them."""
    shapes = {tuple(each.shape[-3:]) for each in images}
    if len(shapes) > 1 or any(each.ndim not in (3, 4) for each in images):
        raise ValueError(
            f"{OP}: the 'pixel_values' have the shapes {[tuple(each.shape) for each in images]!s:.80}. Give each "
            "sample [images, channels, height, width], all of one size, or train this model on padded batches."
        )
    stacked = torch.cat([each.reshape(-1, *each.shape[-3:]) for each in images])
    return stacked.float() if stacked.dtype == torch.float64 else stacked  # from lists of Python's floats


def _check_unpacked(
    tokens: Mapping[str, torch.Tensor],
    samples: Mapping[str, list[torch.Tensor]],
    used: torch.Tensor,
    positions: Sequence[torch.Tensor],
) -> None:
    """A sample's own mask and positions are not passed on, which is right only if they say nothing new."""

    def says_more(key: str, known: Sequence[torch.Tensor]) -> bool:
        given = [tokens[key].float()[used]] if key in tokens else []
        if samples.get(key):
            given.append(torch.cat([each.flatten().float().to(used.device) for each in samples[key]]))
        return not all(any(torch.equal(x, each[used].float()) for each in known) for x in given)

    if says_more("attention_mask", [used]):
        raise ValueError(
            f"{OP}: the attention_mask has a 0, or another value than 1, so the samples hold padding or several "
            "sequences. Tokenize without padding, and give a sample of several sequences their 'seq_lengths'."
        )
    if says_more("position_ids", positions):
        raise ValueError(
            f"{OP}: the batch has position_ids that do not count from 0 through each sequence. Leave that key out, "
            "and give a sample of several sequences their 'seq_lengths'. position_ids_start= moves the first position."
        )
