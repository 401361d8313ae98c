"""`collate`: one sequence in each row, padded to the longest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import rfx
from rfx._backends import NUMPY
from rfx._core.dim import as_size, full_dim, trusted_dim
from rfx._core.tensor import make

from .._samples import Batch, Sample, check_ints
from .axes import Axis, parse_time_dims
from .columns import Column, check_bytes, read_numbers, read_sequences
from .fill import Fill
from .keys import Keys
from .values import Place, Values


def collate(
    samples: Iterable[Sample],
    *,
    pad_to_multiple: int | Mapping[str, int] = 1,
    time_dims: Mapping[str, str | Sequence[Any]] | None = None,
    pad_value: complex | Mapping[str, complex] = 0,
    meta_keys: Iterable[str] = (),
) -> rfx.TensorDict:
    """Pad a list of samples into NumPy Tensors that share a Dim named `batch`.

    A sequence `[T, F]` becomes `[batch, <key>_time, <key>_feature]`, and a number `[batch]`. The entries of a nested
    dict with arrays get the keys `<key>.<entry>`. Each time axis is rounded up to `pad_to_multiple`, and filled with
    `pad_value`. Both are a number, or a dict for some keys. A key that the dict `pad_value` names may be None in a
    sample; for a sequence, `time_dims` must name it too.

    `time_dims` maps keys to other names; keys with the same name share one Dim, and must have the same lengths. A tuple
    says which axes are padded: `(None, "time")` for channels first, `("height", "width")` for two of them, and
    `("words", ["chars"])` for lists of lists that each have their own length.

    `.meta` has `epoch`, `complete_frac` (the largest; -1 if unknown), `epoch_continuous` (None if unknown) and
    `num_seqs`, and a list with one entry per sample for `meta_keys` and every other key, such as a string.

    >>> batch = collate([{"x": [1, 2], "y": 7, "text": "ab"}, {"x": [3], "y": 8, "text": "c"}])
    >>> batch["x"].to_list(), batch["y"].to_list(), batch.meta["text"]
    ([[1, 2], [3]], [7, 8], ['ab', 'c'])
    >>> collate([{"labels": [1, 2]}, {"labels": [3]}], pad_value={"labels": -100})["labels"].raw_tensor.tolist()
    [[1, 2], [3, -100]]
    """
    multiples = check_ints("collate", "pad_to_multiple", pad_to_multiple)
    layouts, fill = parse_time_dims(time_dims), Fill("collate", pad_value)

    def read(values: Values) -> Column | None:
        key = values.key
        if key in layouts:
            return read_sequences(values.without_none([]) if key in fill.named else values, layouts[key])
        if column := read_sequences(values, (Axis(f"{key}_time"),)):
            return column
        return read_numbers(values.without_none(fill.named[key]) if key in fill.named else values)

    multiple_keys = multiples if isinstance(multiples, dict) else {}
    keys = Keys("collate", samples, read, meta_keys, [*layouts, *multiple_keys, *fill.named])
    sequences = {key: column for key, column in keys.columns.items() if column.axes}
    keys.check("time_dims", layouts, sequences, "sequences")
    keys.check("pad_to_multiple", multiple_keys, sequences, "sequences")
    keys.check("pad_value", fill.named, keys.columns, "sequences and numbers")

    lengths: dict[Axis, dict[Place, int]] = {}
    widths, size = {}, 0
    for column in sequences.values():
        sample_bytes = column.frame_bytes
        for axis in column.lengths:
            if axis not in lengths:
                lengths[axis] = keys.lengths(axis, "Give them different names in time_dims.")
                multiple = _multiple(axis, sequences, multiples)
                widths[axis.name] = -(-max(lengths[axis].values(), default=0) // multiple) * multiple
                size += 8 * math.prod(map(widths.__getitem__, axis.within))  # for the lengths
            sample_bytes *= widths[axis.name]
        size += sample_bytes
    _check_budget(keys.batch, sequences, widths)
    check_bytes("collate", keys.size * size, "the lengths and pad_to_multiple")

    batch = full_dim("batch", keys.size, NUMPY, True)
    times: dict[str, rfx.Dim] = {}
    for (name, within), known in lengths.items():
        times[name] = _time_dim(name, (batch, *map(times.__getitem__, within)), known, widths[name])
    tensors = {key: _padded(key, column, batch, times, fill) for key, column in keys.columns.items()}
    return rfx.TensorDict(tensors, meta=keys.meta)


def _multiple(axis: Axis, sequences: Mapping[str, Column], multiples: int | dict[str, int]) -> int:
    """One that suits all keys with this axis."""
    if isinstance(multiples, int):
        return multiples
    return math.lcm(*(multiple for key, multiple in multiples.items() if axis in sequences[key].lengths))


def _check_budget(batch: Batch, sequences: Mapping[str, Column], widths: Mapping[str, int]) -> None:
    """Batcher keeps to its batch_size only for the padding and the axes that it knows of."""
    size, budget = len(batch), batch.batch_size
    if budget is None or size < 2:
        return
    for key, column in sequences.items():
        limit = budget.get(key, budget.get(str(key).partition(".")[0])) if isinstance(budget, Mapping) else budget
        counted = batch.time_axes.get(key, 0) % (len(column.lengths) + len(column.features))
        time = next(filter(None, column.axes[counted:] + column.axes))  # or, if that one is fixed, one that is padded
        if limit is None or size * widths[time.name] <= limit:
            continue
        if size * max(column.lengths[time].values(), default=0) <= limit:
            remedy = "Give Batcher the same pad_to_multiple, so that it counts this padding."
        else:
            remedy = "It has not counted that axis: give Source its number in time_axes, or limit only other keys."
        raise ValueError(
            f"collate: {key!r} would be padded to {size} x {widths[time.name]} frames, but the Batcher before it has "
            f"batch_size={limit}. {remedy}"
        )


def _time_dim(name: str, outer: tuple[rfx.Dim, ...], lengths: dict[Place, int], width: int) -> rfx.Dim:
    sizes = np.zeros([dim.get_dim_value() for dim in outer], np.int64)
    for place, length in lengths.items():
        sizes[place] = length
    width, _ = as_size("collate", "a padded length", width)
    return trusted_dim(name, make(sizes, outer, NUMPY, "int64"), width, True)


def _padded(key: str, column: Column, batch: rfx.Dim, times: Mapping[str, rfx.Dim], fill: Fill) -> rfx.Tensor:
    features = column.feature_dims(key)
    dims = [batch, *features]
    for number, axis in enumerate(column.axes, 1):
        if axis:
            dims.insert(number, times[axis.name])
    shape = [dim.get_dim_value() for dim in dims]
    if not column.axes and len(column.places) == shape[0]:  # numbers have no padding, so no pad value has to fit them
        return rfx.Tensor(key, dims, raw_tensor=np.asarray(column.arrays, column.dtype))
    raw = fill.array(key, shape, column.dtype)
    if len(column.axes) == 1:
        for place, array in zip(column.places, column.arrays):
            raw[place, : len(array)] = array
    else:
        for place, array in zip(column.places, column.arrays):
            indices = place if isinstance(place, tuple) else (place,)
            raw[(*indices, *map(slice, array.shape))] = array
    return rfx.Tensor(key, dims, raw_tensor=raw, feature_dim=features[-1] if features else None)
