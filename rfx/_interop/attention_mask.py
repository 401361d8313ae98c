"""The way from Tensors to the arrays that a model of transformers takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from .._backends import Number, Raw
from .._backends.dtypes import fill_value
from .._core.checked import checked
from .._core.dim import Dim, full_dim
from .._core.structure import describe, union
from .._core.tensor import Tensor
from .._engines.plans import FLIP_SOURCE, FLIP_TARGET
from .._ops.carry import Entries, called, check_entries, entries_of
from .._ops.math.elementwise import as_dtype
from .._ops.sequence.copies import copy_along, copy_recipe
from .._ops.shape.dims import check_same_sizes, sequence_mask

_OP = "to_attention_mask"
_NO_LABEL = -100
_HAVE_THEIR_OWN = ("labels", "attention_mask", "completion_mask", "assistant_masks")  # meaning for the padding


def to_attention_mask(
    x: Tensor | Mapping[str, Tensor],
    *,
    side: Literal["right", "left"] = "right",
    pad_value: Number | Mapping[str, Number] = 0,
) -> tuple[Any, Raw]:
    """Undo `from_attention_mask`: return the raw array `[B, T, F]` and its int64 mask `[B, T]`.

    The padding is `pad_value`, and lies on the given `side`. A model's `generate` needs it on the left.

    A dict or a TensorDict gives a dict of arrays, whose sequences must have the same lengths, and `pad_value` may then
    be a dict. A single number pads only the `input_ids` if there are any, and never labels or masks. Entries that get
    no value in this way are padded with 0, except for `labels`, which get -100.

    >>> ids, mask = rfx.to_attention_mask(rfx.from_list([[7], [8, 9]]), side="left", pad_value=1)
    >>> ids.tolist(), mask.tolist()
    ([[1, 7], [8, 9]], [[0, 1], [1, 1]])
    """
    if side not in ("right", "left"):
        raise ValueError(f"{_OP}: side is {side!r}. Pass 'right' or 'left'.")
    entries = entries_of(x)
    check_entries(_OP, entries)
    *padded, mask = [y.raw_tensor for y in _padded(entries, side == "left", _fills(entries, pad_value))]
    return padded[0] if isinstance(x, Tensor) else dict(zip(entries, padded)), mask


def _fills(entries: Entries, pad_value: Any) -> list[Any]:
    if not isinstance(pad_value, Mapping):
        keys = ["input_ids"] if "input_ids" in entries else [key for key in entries if key not in _HAVE_THEIR_OWN]
        pad_value = dict.fromkeys(keys, pad_value)
    for key in pad_value:
        if key not in entries:
            raise ValueError(f"{_OP}: pad_value names {key!r}, but the keys are {list(entries)}. Name one of those.")
    return [pad_value.get(key, _NO_LABEL if key == "labels" else 0) for key in entries]


@checked
def _padded(entries: Entries, left: bool, fills: list[Any]) -> list[Tensor]:
    """The entries, and then the mask."""
    batch, time = _batch_and_time(entries)
    wide, flips = full_dim(time._name, time._extent, time._backend, True), FLIP_SOURCE | FLIP_TARGET if left else 0

    def placed(key: Any, x: Tensor, fill: Any) -> Tensor:
        if batch not in x._dims:
            raise ValueError(f"{_OP}: {called(key)} has the Dims {describe(x._dims)}, but not {describe([batch])}.")
        own = [dim for dim in x._dims if dim._deps or dim == time]
        if not own:
            return x._transposed(_OP, union([batch], x._dims))
        if own[0] != time:  # collate gives each key a Dim of its own
            check_same_sizes(_OP, time, own[0], "One mask cannot describe both, so pass them one by one.")
        x, fill = x._transposed(_OP, union([batch], own, x._dims)), fill_value(_OP, fill, x._dtype)
        return copy_along(_OP, x, copy_recipe(_OP, x, own[0], [batch], True), wide, flips=flips, default=fill or 0)

    like = next(x for x in entries.values() if time in x._dims)
    ones = as_dtype(sequence_mask([batch, time], like=like), "int64")
    return [*[placed(key, x, fill) for (key, x), fill in zip(entries.items(), fills)], placed(None, ones, 0)]


def _batch_and_time(entries: Entries) -> tuple[Dim, Dim]:
    """If no lengths vary, they are the first two."""
    dims = union(*[x._dims for x in entries.values()])
    varying = [dim for dim in dims if dim._deps]
    single = all([len([dim for dim in x._dims if dim._deps]) <= 1 for x in entries.values()])
    if varying and single and len(varying[0]._deps) == 1 and all([dim._deps == varying[0]._deps for dim in varying]):
        return varying[0]._deps[0], varying[0]
    if [dim._name for dim in dims[:2]] == ["row", "position"]:
        raise ValueError(
            f"{_OP}: a mask cannot keep the samples in rows from collate_rows apart. "
            "Use rfx_torch.transformers_inputs, or make the batch with collate."
        )
    if not varying and len(dims) >= 2:
        return dims[0], dims[1]
    raise ValueError(
        f"{_OP}: one mask cannot describe the Dims {describe(dims)}. It needs a batch Dim and one Dim with lengths. "
        "Join several batch Dims with merge_dims."
    )
