"""Converters between padded Tensors and torch's own layouts for sequences. Gradients pass through all of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from rfx import Dim, Tensor
from rfx._frameworks import ragged as ragged_layouts

from ._backend import TORCH


def to_nested(x: Tensor) -> torch.Tensor:
    """Convert a padded Tensor, in any axis order, to a jagged nested tensor `[B, T, F]`.

    The Dim with lengths is time, the Dim that they vary along is the batch, and the rest follow as features. The layout
    has one level of lengths, so flatten `[batch, hyps, time]` first, with `pack_padded(x, dims=[batch, hyps])`. torch
    takes the results of two calls to differ in shape, so convert once and derive the rest from that.

    The data is copied once, or not at all if lengths on the host show that there is no padding. Data in another axis
    order, or not contiguous, may take one more copy. Like the other converters, it passes gradients on and is for eager
    mode: it reads the lengths, and so waits for a GPU that has them.

    >>> import rfx_torch
    >>> [row.tolist() for row in rfx_torch.to_nested(rfx.from_list([[1, 2], [], [3]])).unbind()]
    [[1, 2], [], [3]]
    """
    rows, [(_, lengths)] = ragged_layouts.to_levels("to_nested", x, TORCH, nested=False)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    # Without the longest length, torch pads to the total length, and its attention reads the offsets each time.
    shortest, longest = torch.stack(lengths.aminmax()).tolist() if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(rows, offsets, min_seqlen=shortest, max_seqlen=longest)


def from_nested(nested: torch.Tensor, *, dims: Sequence[Dim] | None = None) -> Tensor:
    """Convert a jagged nested tensor to a padded Tensor `[B, T, F]`.

    It may be transposed, or have holes as from `torch.nested.narrow`. The data is copied as by `to_nested`. The Dims
    are new, and named as by `from_padded`. To combine the result with other Tensors, pass their Dims for the first axes
    as `dims`, whose lengths are checked.

    >>> import rfx_torch
    >>> x = rfx.from_list([[1, 2], [3]])
    >>> (x + rfx_torch.from_nested(rfx_torch.to_nested(x) * 10, dims=x.dims)).to_list()
    [[11, 22], [33]]
    """
    op = "from_nested"
    if not isinstance(nested, torch.Tensor) or nested.layout != torch.jagged:
        raise TypeError(
            f"{op}: expected a nested tensor with layout=torch.jagged, got {_kind(nested)}. "
            "For any other, use rfx.from_list(nested.unbind())."
        )
    ragged = next(axis for axis, size in enumerate(nested.shape) if axis and not isinstance(size, int))
    rows = nested.values().movedim(ragged - 1, 0)
    offsets, lengths = nested.offsets(), nested.lengths()  # type: ignore[attr-defined]
    if lengths is None and offsets[-1] - offsets[0] == len(rows):
        return ragged_layouts.from_levels(op, rows, len(offsets) - 1, [offsets.diff()], dims)
    lengths = offsets.diff() if lengths is None else lengths
    return ragged_layouts.from_spans(op, rows, offsets[: len(lengths)], lengths, dims)


def to_packed_sequence(x: Tensor) -> PackedSequence:
    """Convert a padded Tensor to the `PackedSequence` that `nn.LSTM` and its kin take.

    The Dims are found as by `to_nested`, and the sequences need not be sorted. The data is copied once. A
    `PackedSequence` cannot have an empty sequence, so that is a ValueError.

    >>> import rfx_torch
    >>> rfx_torch.to_packed_sequence(rfx.from_list([[1], [2, 3]])).data
    tensor([2, 1, 3])
    """
    rows, counts, order = ragged_layouts.to_time_major("to_packed_sequence", x, TORCH)
    return PackedSequence(rows, torch.from_numpy(counts), TORCH.convert(order, rows))


def from_packed_sequence(packed: PackedSequence, *, dims: Sequence[Dim] | None = None) -> Tensor:
    """Convert a `PackedSequence` to a padded Tensor `[B, T, F]`, with the sequences in their original order.

    The data is copied once. `dims` is as in `from_nested`.

    >>> import rfx_torch
    >>> packed = rfx_torch.to_packed_sequence(rfx.from_list([[1], [2, 3]]))
    >>> rfx_torch.from_packed_sequence(packed).to_list()
    [[1], [2, 3]]
    """
    op = "from_packed_sequence"
    if not isinstance(packed, PackedSequence):
        raise TypeError(f"{op}: expected a PackedSequence, got {_kind(packed)}. An RNN returns it first of two.")
    counts, ranks = TORCH.to_numpy(packed.batch_sizes), packed.unsorted_indices
    return ragged_layouts.from_time_major(
        op, packed.data, counts, np.arange(counts[0]) if ranks is None else TORCH.to_numpy(ranks), dims
    )


def _kind(value: object) -> str:
    return f"a tensor with layout={value.layout}" if isinstance(value, torch.Tensor) else type(value).__name__
