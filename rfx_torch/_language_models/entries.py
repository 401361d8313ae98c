"""Reading a batch for a language model. Each array in it is used, or refused, or named as one to leave out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

import rfx
from rfx._frameworks import is_sequence
from rfx.data import collate

OP = "transformers_inputs"
#: Masks that are 1 for the tokens to learn, as TRL's datasets and a tokenizer's chat template name them.
LOSS_MASKS = ("completion_mask", "assistant_masks")
_INTEGERS = ("input_ids", "labels", "token_type_ids", "position_ids")
PER_TOKEN = (*_INTEGERS, "attention_mask", *LOSS_MASKS)
PER_SAMPLE = ("seq_lengths", "pixel_values")
#: These are checked and not passed on, so they may as well be in `.meta`.
_CHECKED = ("attention_mask", "position_ids")
#: What a tokenizer returns for its caller, and no model reads.
NOT_FOR_MODELS = ("special_tokens_mask", "offset_mapping", "length")


class Entries(NamedTuple):
    tokens: dict[str, torch.Tensor]  # each is [rows, length]
    segments: torch.Tensor  # which sample of its row each position belongs to, from 1, or 0 in the tail
    samples: dict[
        str, list[torch.Tensor]
    ]  # one for each sample that has it, in the order in which they lie in the rows


def read(batch: Mapping[str, rfx.Tensor], ignore: Collection[str]) -> Entries:
    if not isinstance(batch, Mapping) or not isinstance(batch.get("input_ids"), rfx.Tensor | None):
        raise TypeError(
            f"{OP}: expected a batch of rfx Tensors, got a {type(batch).__name__} without them. Pass the result of "
            "collate or collate_rows, or for a tokenizer's padded output that of rfx.from_attention_mask."
        )
    tensors = {key: x for key, x in batch.items() if _counts(key, ignore) and not _is_a_number(key, x)}
    meta = {key: entries for key, entries in getattr(batch, "meta", {}).items() if _counts(key, ignore)}
    if "input_ids" not in tensors:
        raise ValueError(f"{OP}: the batch has no 'input_ids', only {list(batch)}. Put the tokens under that key.")
    in_rows = "segment_ids" in batch and all(dim.dimension is not None for dim in batch["input_ids"].dims)
    if not in_rows and [dim.name for dim in batch["input_ids"].dims] == ["row", "position"]:
        raise ValueError(f"{OP}: these are rows from collate_rows, which its 'segment_ids' divide. Pass those too.")
    if in_rows:
        tensors.pop("segment_ids", None)  # collate_rows' own, which count even if the samples' are ignored
    _check_keys(tensors, meta, in_rows)

    moved = rfx.TensorDict(tensors).to("torch")
    per_token = {key: _checked(key, x) for key, x in moved.items() if key not in PER_SAMPLE}
    if in_rows:
        dims = moved["input_ids"].dims
        tokens = {key: x.to_raw(*dims) for key, x in per_token.items()}
        segments = batch["segment_ids"].to("torch").to_raw(*dims)
    else:
        tokens, segments = _one_row(per_token)
    tokens |= {key: tokens[key].long() for key in _INTEGERS if key in tokens}

    samples = {key: _each_sample(moved[key]) for key in PER_SAMPLE if key in moved}
    for key in meta.keys() & {*PER_SAMPLE, *_CHECKED}:
        row_idx = getattr(batch, "meta", {}).get("row_idx") if in_rows else None
        order = sorted(range(len(meta[key])), key=row_idx.__getitem__ if row_idx else None)
        samples[key] = [_on_torch(key, meta[key][index]) for index in order if meta[key][index] is not None]
    return Entries(tokens, segments.long(), samples)


def is_unknown(key: str, ignore: Collection[str] = ()) -> bool:
    """Whether a key neither takes effect nor is to be left out. An array under it is an error."""
    return _counts(key, ignore) and key not in PER_TOKEN and key not in PER_SAMPLE


def is_array(value: Any) -> bool:
    return is_sequence(value) and len(value) > 0


def _counts(key: str, ignore: Collection[str]) -> bool:
    return key not in ignore and key not in NOT_FOR_MODELS


def _is_a_number(key: str, x: rfx.Tensor) -> bool:
    """Whether it is one number for each sample, such as an id or a score. collate_rows has those in `.meta`."""
    return len(x.dims) < 2 and key not in (*PER_TOKEN, *PER_SAMPLE)


def _check_keys(tensors: Mapping[str, rfx.Tensor], meta: Mapping[str, Any], in_rows: bool) -> None:
    for key in PER_TOKEN:
        if key in meta and key not in tensors and key not in _CHECKED:
            raise ValueError(
                f"{OP}: {key!r} is in the batch's .meta, and not a sequence. Give one for each token, and name the "
                "key in pad_value if it is sometimes None. A result for each sequence needs a loss of your own."
            )
    for key in PER_SAMPLE:
        if key in tensors and in_rows:
            raise ValueError(
                f"{OP}: {key!r} lies in the rows as if it were tokens. Name it in collate_rows' meta_keys."
            )
    # A model takes any keyword, and says nothing of one that it does not use. So passing these on would hide them too.
    arrays = [key for key, entries in meta.items() if isinstance(entries, list) and any(map(is_array, entries))]
    if unknown := [key for key in (*tensors, *arrays) if is_unknown(key)]:
        raise ValueError(
            f"{OP}: it does not know what {unknown} would mean for packed sequences. If the model is not to get them, "
            f"pass ignore={unknown}. To keep tokens out of the loss, give 'labels' or a 'completion_mask'. "
            "A model that needs other inputs is trained on padded batches."
        )


def _on_torch(key: str, entry: Any) -> torch.Tensor:
    """An entry of `.meta`, which is still in the form that its sample had."""
    if isinstance(entry, torch.Tensor):  # it may be on a device
        return entry
    alone = collate([{key: entry}])
    if key not in alone:
        raise TypeError(f"{OP}: a sample's {key!r} is a {type(entry).__name__}. Give an array of numbers.")
    return alone[key].to("torch").raw_tensor[0]


def _checked(key: str, x: rfx.Tensor) -> rfx.Tensor:
    if len(x.dims) != 2:
        raise ValueError(
            f"{OP}: {key!r} has the Dims {[dim.name for dim in x.dims]}, but needs one number for each token. "
            "A result for each sequence needs a loss of your own: give it another key, and name that in ignore."
        )
    if key in _INTEGERS and "int" not in x.dtype:
        raise TypeError(f"{OP}: {key!r} has the dtype {x.dtype}. Give integers.")
    return x


def _one_row(batch: Mapping[str, rfx.Tensor]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    ids = batch["input_ids"]
    tokens, lengths = {}, _lengths(*_batch_and_time(ids))
    for key, x in batch.items():
        if x.dims != ids.dims and (other := _lengths(*_batch_and_time(x))) != lengths:
            raise ValueError(
                f"{OP}: {key!r} has the lengths {other!s:.80}, but 'input_ids' has {lengths!s:.80}. Give one for each "
                "token: labels are not shifted, and are -100 where there is nothing to learn."
            )
        tokens[key] = rfx.pack_padded(x, dims=_batch_and_time(x))[0].raw_tensor[None]
    counts = torch.tensor(lengths, dtype=torch.int64, device=ids.raw_tensor.device)
    return tokens, torch.repeat_interleave(counts, output_size=sum(lengths))[None] + 1


def _each_sample(x: rfx.Tensor) -> list[torch.Tensor]:
    """Without its padding."""
    batch, *others = x.dims
    sizes = [_lengths(batch, dim) for dim in others]
    return [raw[tuple(slice(each[index]) for each in sizes)] for index, raw in enumerate(x.raw_tensor)]


def _batch_and_time(x: rfx.Tensor) -> tuple[rfx.Dim, ...]:
    return x.dims[::-1] if x.dims[0].get_size_tensor().dims else x.dims


def _lengths(batch: rfx.Dim, time: rfx.Dim) -> list[int]:
    sizes = time.get_size_tensor()
    return sizes.to_list() if sizes.dims else [int(sizes)] * int(batch.get_size_tensor())
