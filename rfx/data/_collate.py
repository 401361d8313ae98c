"""From a list of samples to a TensorDict of padded sequences."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import rfx

from ._collate_axes import Axis, Column, Place, check_bytes, copy_into, feature_dims, parse_time_dims, read
from ._collate_fill import Fill
from ._collate_keys import Keys
from ._columns import Origin
from ._samples import Sample, check_ints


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
    shared = {axis.name: axis for axes in layouts.values() for axis in axes if axis}

    def convert(origin: Origin, values: list[Any]) -> Column | np.ndarray | None:
        key = origin.key
        axes = layouts.get(key) or (Axis(f"{key}_time"),)
        column = read(origin, values, axes, optional=key in layouts and key in fill.named)
        return fill.numbers(origin, values) if column is None else column

    multiple_keys = multiples if isinstance(multiples, dict) else {}
    keys = Keys("collate", samples, convert, meta_keys, [*layouts, *multiple_keys, *fill.named])
    columns = {key: data for key, data in keys.data.items() if isinstance(data, Column)}
    keys.check("time_dims", layouts, columns, "sequences")
    keys.check("pad_to_multiple", multiple_keys, columns, "sequences")
    keys.check("pad_value", fill.named, keys.data, "sequences and numbers")

    groups: dict[Axis, dict[str, dict[Place, int]]] = {}
    for key, column in columns.items():
        for axis, lengths in column.lengths.items():
            groups.setdefault(axis, {})[key] = lengths if keys.size else {}

    shared_lengths = {axis: _shared_lengths(axis, group, keys) for axis, group in groups.items()}
    extents: dict[Axis, int] = {}
    for axis, group in groups.items():
        multiple = multiples if isinstance(multiples, int) else math.lcm(*(multiples.get(key, 1) for key in group))
        extents[axis] = -(-max(shared_lengths[axis].values(), default=0) // multiple) * multiple
    size = sum(column.frame_bytes * math.prod(map(extents.__getitem__, column.lengths)) for column in columns.values())
    size += sum(8 * math.prod(extents[shared[name]] for name in axis.within) for axis in groups if axis.within)
    check_bytes("collate", keys.size * size, "the lengths and pad_to_multiple")

    batch: rfx.Dim | None = None
    dims: dict[Axis, rfx.Dim] = {}
    for axis, lengths in shared_lengths.items():
        extent = extents[axis]
        if batch and axis.within:
            dims[axis] = _nested_dim(axis, [batch, *(dims[shared[name]] for name in axis.within)], lengths, extent)
        else:
            sizes = list(map(lengths.get, range(keys.size), itertools.repeat(0)))
            batch, dims[axis] = _batch_and_time(batch, axis.name, sizes, extent)
    batch = batch or _batch_and_time(None, None, [0] * keys.size, 0)[0]

    tensors = {
        key: _padded(key, data, batch, dims, fill)
        if isinstance(data, Column)
        else rfx.Tensor(key, (batch,), raw_tensor=data[: keys.size])
        for key, data in keys.data.items()
    }
    return rfx.TensorDict(tensors, meta=keys.meta)


def _shared_lengths(axis: Axis, group: Mapping[str, dict[Place, int]], keys: Keys[Any]) -> dict[Place, int]:
    (_, known), *others = group.items()
    for key, lengths in others:
        if lengths == known:
            continue
        for place, length in lengths.items():
            if known.get(place, length) != length:
                first = next(first for first in group if place in group[first])
                raise ValueError(
                    f"collate: {first!r} and {key!r} are to share the Dim {axis.name!r}, but their lengths are "
                    f"{known[place]} and {length} in {keys.name(place[0] if axis.within else place)}. "
                    "Give them different names in time_dims."
                )
        known = known | lengths
    return known


def _batch_and_time(batch: rfx.Dim | None, name: Any, lengths: list[int], extent: int) -> tuple[rfx.Dim, ...]:
    blank = np.ndarray((len(lengths), extent), bool, bytes(1), strides=(0, 0))  # a shape that takes no memory
    return rfx.from_padded(blank, np.array(lengths, np.int64), batch=batch, time_name=name).dims


def _nested_dim(axis: Axis, outer: list[rfx.Dim], lengths: dict[Place, int], extent: int) -> rfx.Dim:
    sizes = np.zeros([dim.get_dim_value() for dim in outer], np.int64)
    for place, length in lengths.items():
        sizes[place] = length
    return rfx.Dim(rfx.Tensor(None, outer, raw_tensor=sizes), name=axis.name, capacity=extent)


def _padded(key: str, column: Column, batch: rfx.Dim, times: Mapping[Axis, rfx.Dim], fill: Fill) -> rfx.Tensor:
    features = feature_dims(key, column.features)
    dims = [batch, *features]
    for number, axis in enumerate(column.axes, 1):
        if axis:
            dims.insert(number, times[axis])
    raw = fill.array(key, [dim.get_dim_value() for dim in dims], column.arrays[0].dtype)
    if len(raw):
        copy_into(raw, column)
    return rfx.Tensor(key, dims, raw_tensor=raw, feature_dim=features[-1] if features else None)
