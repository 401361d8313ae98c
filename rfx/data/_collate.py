"""From a list of samples to a TensorDict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import rfx

from . import _columns
from ._items import EmptyBatch, batch_progress
from ._samples import METADATA_KEYS, Sample, check_ints, check_sample, describe, epoch_continuous


def collate(
    samples: Iterable[Sample],
    *,
    pad_to_multiple: int | Mapping[str, int] = 1,
    time_dims: Mapping[str, str] | None = None,
) -> rfx.TensorDict:
    """Pad a list of samples with zeros into NumPy Tensors that share a Dim named `batch`.

    A sequence `[T, F]` becomes `[batch, <key>_time, <key>_feature]`, and a number `[batch]`. `time_dims` maps keys to
    other names; keys with the same name share one Dim, and must have the same lengths. Each time axis is rounded up to
    `pad_to_multiple`, an int or a dict for some keys.

    `.meta` has `epoch`, `complete_frac` (the largest; -1 if unknown), `epoch_continuous` (None if unknown) and
    `num_seqs`, and a list with one entry per sample for every other key, such as `dataset_idx` or a string.

    >>> batch = collate([{"x": [1, 2], "y": 7, "text": "ab"}, {"x": [3], "y": 8, "text": "c"}])
    >>> batch["x"].to_list(), batch["y"].to_list(), batch.meta["text"]
    ([[1, 2], [3]], [7, 8], ['ab', 'c'])
    """
    multiples = check_ints("collate", "pad_to_multiple", pad_to_multiple)
    if time_dims is not None and (not isinstance(time_dims, Mapping) or "batch" in time_dims.values()):
        raise ValueError(f"collate: time_dims must map keys to Dim names other than 'batch', got {time_dims!r}.")
    if isinstance(samples, Mapping):
        raise TypeError("collate: expected a list of samples, got a single dict. Put a Batcher before it.")
    # An empty batch from Shard is collated from the sample that it remembers, of which no row is kept.
    rows = samples.like if isinstance(samples, EmptyBatch) and not samples else list(samples)
    size = len(samples) if isinstance(samples, EmptyBatch) else len(rows)

    columns = _by_key(rows)
    meta = _progress(rows, columns)
    sequences, scalars = {}, {}
    for key, values in columns.items():
        if key in METADATA_KEYS:
            meta.setdefault(key, values[:size])
        elif (arrays := _columns.sequences(key, values, rows)) is not None:
            sequences[key] = arrays
        elif (array := _columns.scalars(key, values, rows)) is not None:
            scalars[key] = array[:size]
        else:
            meta.setdefault(key, values[:size])

    for option, named in (("time_dims", time_dims), ("pad_to_multiple", multiples)):
        for key in named if rows and isinstance(named, Mapping) else ():
            if key not in sequences:
                raise ValueError(
                    f"collate: {option} names the key {key!r}, but the sequences of {describe(rows[0], 0)} are "
                    f"{list(sequences)}."
                )
    groups: dict[str, list[str]] = {}
    for key in sequences:
        groups.setdefault((time_dims or {}).get(key, f"{key}_time"), []).append(key)

    batch, tensors = None, {}
    for name, keys in groups.items():
        lengths = _shared_lengths(name, {key: sequences[key][:size] for key in keys}, rows)
        multiple = multiples if isinstance(multiples, int) else math.lcm(*(multiples.get(key, 1) for key in keys))
        extent = -(-max(lengths, default=0) // multiple) * multiple
        raws = {key: _pad(sequences[key], lengths, extent) for key in keys}
        batch, time = rfx.from_padded(raws[keys[0]], np.array(lengths, np.int64), batch=batch, time_name=name).dims[:2]
        for key, raw in raws.items():
            features = _feature_dims(key, raw)
            feature_dim = features[-1] if features else None
            tensors[key] = rfx.Tensor(key, (batch, time, *features), raw_tensor=raw, feature_dim=feature_dim)
    batch = batch or rfx.from_padded(np.zeros((size, 0)), [0] * size).dims[0]
    tensors.update({key: rfx.Tensor(key, (batch,), raw_tensor=array) for key, array in scalars.items()})
    return rfx.TensorDict({key: tensors[key] for key in columns if key in tensors}, meta=meta)


def _by_key(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    if not samples:
        return {}
    first = samples[0]
    for index, sample in enumerate(samples):
        if type(sample) is not dict:
            check_sample("collate", sample, index)
        if sample.keys() != first.keys():
            key = next(key for key in (*first, *sample) if (key in first) != (key in sample))
            has, lacks = (0, index) if key in first else (index, 0)
            raise ValueError(
                f"collate: {describe(samples[lacks], lacks)} has no key {key!r}, which {describe(samples[has], has)} "
                "has. Give every sample the same keys."
            )
    return {key: [sample[key] for sample in samples] for key in first}


def _progress(samples: Sequence[Sample], columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    epochs = [epoch for epoch in columns.get("epoch", ()) if epoch is not None]
    epoch = int(max(epochs)) if epochs else None
    fracs = columns.get("complete_frac", [])
    if epochs and min(epochs) != epoch:
        samples = [sample for sample in samples if sample["epoch"] == epoch]
        fracs = [sample.get("complete_frac") for sample in samples]
    frac = float(max([frac for frac in fracs if frac is not None], default=-1))
    num_seqs = samples[-1].get("num_seqs") if samples else None
    known = frac if frac >= 0 else batch_progress(samples) if num_seqs else None
    return {
        "epoch": epoch,
        "complete_frac": frac,
        "epoch_continuous": epoch_continuous(epoch, known),
        "num_seqs": -1 if num_seqs is None else int(num_seqs),
    }


def _shared_lengths(name: str, sequences: Mapping[str, list[np.ndarray]], samples: Sequence[Sample]) -> list[int]:
    (first, lengths), *others = ((key, list(map(len, arrays))) for key, arrays in sequences.items())
    for key, other in others:
        if other != lengths:
            index = next(index for index, (a, b) in enumerate(zip(lengths, other)) if a != b)
            raise ValueError(
                f"collate: {first!r} and {key!r} are to share the Dim {name!r}, but their lengths are "
                f"{lengths[index]} and {other[index]} in {describe(samples[index], index)}. "
                "Give them different names in time_dims."
            )
    return lengths


def _pad(arrays: Sequence[np.ndarray], lengths: Sequence[int], extent: int) -> np.ndarray:
    raw = np.zeros((len(lengths), extent, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, length in enumerate(lengths):
        raw[row, :length] = arrays[row]
    return raw


def _feature_dims(key: str, raw: np.ndarray) -> list[rfx.Dim]:
    """Named, so that they are equal in all batches and all workers."""
    if raw.ndim == 3:
        return [rfx.Dim(raw.shape[2], name=f"{key}_feature")]
    return [rfx.Dim(size, name=f"{key}_feature{axis}") for axis, size in enumerate(raw.shape[2:], 1)]
