"""Converters between padded Tensors and tf.RaggedTensor, eager or traced. Gradients pass through both."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from rfx import Dim, Tensor
from rfx._frameworks import checked
from rfx._frameworks import ragged as ragged_layouts

from ._backend import TF


@tf.autograph.experimental.do_not_convert
def to_ragged(x: Tensor) -> tf.RaggedTensor:
    """Convert a padded Tensor, in any axis order, to a `tf.RaggedTensor` of any depth.

    The Dims with lengths come first, each after those that its lengths vary along. The data is copied once, or not at
    all if lengths on the host show that there is no padding. Both converters pass gradients on, and work inside
    `tf.function`.

    >>> import rfx_tf
    >>> rfx_tf.to_ragged(rfx.from_list([[1, 2], [], [3]]))
    <tf.RaggedTensor [[1, 2], [], [3]]>
    """
    ragged, levels = ragged_layouts.to_levels("to_ragged", x, TF, nested=True)
    for count, lengths in reversed(levels):
        if len(getattr(lengths, "shape", ())):
            ragged = tf.RaggedTensor.from_row_lengths(ragged, lengths, validate=False)
        else:
            ragged = tf.RaggedTensor.from_uniform_row_length(ragged, tf.cast(lengths, tf.int64), count, validate=False)
    return ragged


@tf.autograph.experimental.do_not_convert
@checked
def from_ragged(ragged: tf.RaggedTensor, *, dims: Sequence[Dim] | None = None) -> Tensor:
    """Convert a `tf.RaggedTensor` to a padded Tensor with the same axes.

    The Dims are new, and named as by `from_padded`. Nested levels are `time1`, `time2` and so on, and a uniform level
    becomes a static Dim. To combine the result with other Tensors, pass their Dims for the first axes as `dims`, whose
    lengths are checked.

    >>> import tensorflow as tf, rfx_tf
    >>> rfx_tf.from_ragged(tf.ragged.constant([[[1, 2], []], [[3]]])).dims
    (Dim(batch=2), Dim(time1=[2,1]), Dim(time2=[[2,0],[1]]))
    """
    if not isinstance(ragged, tf.RaggedTensor):
        raise TypeError(
            f"from_ragged: expected a tf.RaggedTensor, got {type(ragged).__name__}. "
            "For a dense array, use rfx.from_padded or rfx.convert_to_tensor."
        )
    count = ragged.nrows(tf.int64) if ragged.shape[0] is None else ragged.shape[0]
    rows, levels = ragged, []
    while isinstance(rows, tf.RaggedTensor):
        if rows.uniform_row_length is None:
            levels.append(rows.row_lengths())
        else:
            levels.append(rows.uniform_row_length if rows.shape[1] is None else rows.shape[1])
        rows = rows.values
    return ragged_layouts.from_levels("from_ragged", rows, count, levels, dims)
