"""Hand-written TensorFlow, with the same jobs and arguments as the torch idioms. Shapes may be unknown."""

import tensorflow as tf


def _flat(x):
    return tf.reshape(x, [-1, *x.shape[2:]])


def _rows(mask):
    return tf.where(tf.reshape(mask, [-1]))


def _shape(mask, packed):
    return tf.concat([tf.shape(mask, tf.int64), tf.constant(packed.shape.as_list()[1:], tf.int64)], 0)


def _cumsum_gather(packed, mask):
    ones = tf.cast(tf.reshape(mask, [-1]), tf.int32)
    rows = tf.concat([tf.zeros([1, *packed.shape[1:]]), packed], 0)
    return tf.gather(rows, tf.reshape(tf.cumsum(ones) * ones, tf.shape(mask)))


SELECT_ALL = {
    "boolean_mask": tf.boolean_mask,
    "gather": lambda x, mask: tf.gather(_flat(x), tf.squeeze(_rows(mask), 1)),
    "gather_nd": lambda x, mask: tf.gather_nd(x, tf.where(mask)),
}
SCATTER_ALL = {
    "scatter_nd": lambda packed, mask: tf.scatter_nd(tf.where(mask), packed, _shape(mask, packed)),
    "cumsum + gather": _cumsum_gather,
}
PACK = {name: lambda x, n, _, f=f: f(x, tf.sequence_mask(n, tf.shape(x)[1])) for name, f in SELECT_ALL.items()}
PACK["RaggedTensor.from_tensor"] = lambda x, n, _: tf.RaggedTensor.from_tensor(x, n).flat_values
PAD = {name: lambda p, n, _, width, f=f: f(p, tf.sequence_mask(n, width)) for name, f in SCATTER_ALL.items()}
PAD["RaggedTensor.to_tensor"] = lambda p, n, _, width: tf.RaggedTensor.from_row_lengths(
    p, n, validate=False
).to_tensor()


def _select(select_all, pad):
    def select(x, mask):
        counts = tf.reduce_sum(tf.cast(mask, tf.int64), 1)
        return pad(select_all(x, mask), counts, None, tf.reduce_max(counts))

    return select


def _scatter_by_gather(y, counts, mask):
    index = tf.maximum(tf.cumsum(tf.cast(mask, tf.int32), 1) - 1, 0)
    return tf.where(mask if y.shape.rank == 2 else mask[..., None], tf.gather(y, index, batch_dims=1), 0.0)


SELECT = {f"{a}, {b}": _select(f, g) for a, f in SELECT_ALL.items() for b, g in PAD.items()}
SELECT["ragged.boolean_mask"] = lambda x, mask: tf.ragged.boolean_mask(x, mask).to_tensor()
SCATTER = {
    f"{a}, {b}": lambda y, counts, mask, f=f, g=g: g(f(y, counts, None), mask)
    for a, f in PACK.items()
    for b, g in SCATTER_ALL.items()
}
SCATTER["batched cumsum + gather"] = _scatter_by_gather


def _clipped(indices, lengths):
    return tf.minimum(tf.maximum(indices, 0), tf.expand_dims(lengths, 1) - 1)


def _gather_flat(x, indices, lengths):
    shape = tf.shape(x, tf.int64)
    return tf.gather(_flat(x), _clipped(indices, lengths) + tf.expand_dims(tf.range(shape[0]) * shape[1], 1))


GATHER = {"batched gather": lambda x, i, n: tf.gather(x, _clipped(i, n), batch_dims=1), "flat gather": _gather_flat}
