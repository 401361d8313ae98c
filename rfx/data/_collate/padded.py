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
    """Pad a list of samples into a TensorDict on NumPy, whose Tensors share a Dim named `batch`.

    `samples` may also be a table: a pandas DataFrame, an Arrow Table, or a Hugging Face dataset in any format. To give
    a loader options, bind them, as in `collate_fn=functools.partial(collate, pad_value=-100)`.

    | In the samples | In the batch |
    |---|---|
    | a sequence `[T, F]` | a Tensor `[batch, <key>_time, <key>_feature]`; several feature Dims are numbered from 1 |
    | a number | a Tensor `[batch]` |
    | a dict with a sequence in it | its entries, as `<key>.<entry>` |
    | `epoch`, `num_seqs`, `complete_frac` | one value in `meta`, that of the furthest sample |
    | other metadata, and the keys in `meta_keys` | a list in `meta`, with each value as it was |

    `meta` also has `epoch_continuous`, which is `epoch - 1 + complete_frac`. Without `complete_frac` it comes from
    `seq_idx` and `num_seqs`, or is None. Samples that have that key, or use the other three for anything but progress,
    are refused.

    **Dtypes.** All samples must have the same keys, and the arrays under one key must agree in dtype and feature shape.
    Python's numbers take the dtype of those arrays, and must fit it. Otherwise they become int64, float64 or bool, and
    a key with only empty lists becomes int64. Apple's GPUs have no float64, so give float32 arrays there.

    **`time_dims`** renames time Dims. Each key has its own by default, so give keys the same name if you want to
    combine them. They must then have the same lengths. A tuple has a name for each axis that is padded, and None for a
    fixed one. A name in brackets has a length for each entry of the axes before it. The axes are never guessed, but
    those in `Source(time_axes=...)` need no tuple.

    | A sample | Its entry in `time_dims` | The batch |
    |---|---|---|
    | channels first, `[C, T]` | `(None, "time")` | `[batch, <key>_feature, time]` |
    | an image, `[H, W, 3]` | `("height", "width")` | `[batch, height, width, <key>_feature]` |
    | a list of words, each a list of characters | `("words", ["chars"])` | `[batch, words, chars]` |

    **`pad_to_multiple`**, an int or a dict by key, rounds up every padded axis, so that a compiler sees fewer shapes.
    Give `Batcher` the same value, since padding a batch beyond its `batch_size` is an error. A batch of one sample is
    not checked, nor is a plain list: `collate(list(batch), ...)` goes beyond the limit on purpose.

    **`pad_value`** is one number for all keys, or a dict for some, while the others get 0. It must fit the key's dtype,
    and matters only to code that reads the raw array, such as a framework's loss.

    **None** among numbers or sequences is an error, unless an option names the key:

    - In `meta_keys`, it stays None in the list.
    - In the dict `pad_value`, a missing number becomes the pad value. If `time_dims` names the key too, a missing
      sequence becomes empty, or is filled with the pad value to the length of another key that shares the Dim.
    - If a key is None throughout the batch, numbers take the type of the pad value, so write `-100.0` for floats.
      Sequences become int64.

    **Nested dicts** are opened to any depth, unless they are in `meta_keys`, and the options name their entries as
    `<key>.<entry>`. An entry whose values make no array is a list in `meta`, with a warning, or an error if an option
    names it. The dicts themselves are in `meta` too, so a loader's worker sends their arrays twice: give a long array a
    key of its own. A tuple such as `(wave, rate)` is an error, so make it a dict.

    >>> from rfx.data import collate
    >>> samples = [{"x": [1, 2], "y": [3, 4], "text": "ab"}, {"x": [5], "y": [6], "text": "c"}]
    >>> batch = collate(samples, time_dims={"x": "time", "y": "time"}, pad_value={"y": -100})
    >>> (batch["x"] + batch["y"]).to_list(), batch.meta["text"]
    ([[4, 6], [11]], ['ab', 'c'])
    >>> batch["y"].raw_tensor.tolist()
    [[3, 4], [6, -100]]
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
