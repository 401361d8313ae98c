"""Every public op as a call on a batch of NumPy arrays, for ``benchmarks.growth``.

Each entry makes a ``partial``, whose arguments are the op's input. Its Dims are new, and have cached nothing.
"""

from functools import cached_property, partial

import numpy as np

import rfx

from . import workloads

MODES = ["sum", "mean", "max", "min", "logsumexp"]
REDUCTIONS = [f"reduce_{mode}" for mode in [*MODES, "argmax", "argmin"]] + ["moments"]
FUNCTIONS = ["exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "softplus", "log_sigmoid", "isfinite", "stop_gradient"]


class Padded:
    """A workload as Tensors."""

    def __init__(self, work: workloads.Workload, rows: np.ndarray, picked: np.ndarray):
        self.work, self._rows, self._picked = work, rows, picked
        self.x = rfx.from_padded(work.values, work.lengths)
        self.batch, self.time, self.feature = self.x.dims
        self.dims = [self.batch, self.time]
        self.mask = rfx.convert_to_tensor(work.mask, dims=self.dims)
        self.picks = rfx.Dim(work.indices.shape[1], name="picks")
        self.indices = rfx.convert_to_tensor(work.indices, dims=[self.batch, self.picks])

    @classmethod
    def maker(cls, *shape: int):
        work = workloads.make(shape)
        work.indices %= work.lengths[:, None]
        valid = np.arange(shape[1]) < work.lengths[:, None]
        return partial(cls, work, work.values[valid], work.values[work.mask])

    def _over(self, raw, dim):
        return rfx.convert_to_tensor(raw, dims=[dim, self.feature])

    def pad(self, picked=False):
        """The arguments that put all rows back, or those of the mask."""
        raw = self._picked if picked else self._rows
        rows = rfx.Dim(len(raw), name="rows")
        return {"source": self._over(raw, rows), "in_dim": rows, "dims": self.dims}

    @cached_property
    def packing(self):
        return rfx.Packing(self.dims)

    @property
    def packed(self):
        return self._over(self._rows, self.packing.dim)

    @property
    def sequences(self):
        return [row[:length] for row, length in zip(self.work.values, self.work.lengths)]


class Skewed:
    """One sequence of ``count`` rows among ``count`` of one row. Only the packed rows exist."""

    def __init__(self, lengths: np.ndarray, rows: np.ndarray):
        self.batch, feature = rfx.Dim(len(lengths), name="batch"), rfx.Dim(rows.shape[1], name="feature")
        self.time = rfx.Dim(rfx.convert_to_tensor(lengths, dims=[self.batch]), name="time")
        self.dims, self.feature = [self.batch, self.time], feature
        self.packing = rfx.Packing(self.dims)
        self.rows = self.packing.dim
        self.packed = rfx.convert_to_tensor(rows, dims=[self.rows, feature])
        self.each = rfx.convert_to_tensor(rows[: len(lengths)], dims=[self.batch, feature])

    @classmethod
    def maker(cls, count: int, features: int):
        lengths = np.ones(count + 1, np.int64)
        lengths[count // 2] = count
        return partial(cls, lengths, np.random.default_rng(0).standard_normal((2 * count, features), np.float32))


class Sources:
    """Many small Tensors over the same Dims."""

    def __init__(self, work: workloads.Workload, count: int):
        self.x = rfx.from_padded(work.values, work.lengths)
        self.batch, self.time, _ = self.x.dims
        self.dims, self.work, self.count = [self.batch, self.time], work, count
        self.mask = rfx.convert_to_tensor(work.mask, dims=self.dims)

    @classmethod
    def maker(cls, count: int, *shape: int):
        return partial(cls, workloads.make(shape), count)

    def entries(self, value):
        return {f"entry{number}": value for number in range(self.count)}

    def undo(self, op, **options):
        """The arguments that put back what ``op`` takes from each entry."""
        packed, rows = op(self.x, dims=self.dims, **options)
        return {"source": self.entries(packed), "in_dim": rows, "dims": self.dims, **options}


def _along(name, operand="x", axis="time", **options):
    return lambda b: partial(getattr(rfx, name), getattr(b, operand), axis=getattr(b, axis), **options)


def _split(b):
    dims = [rfx.Dim(2, name="half"), rfx.Dim(b.feature.dimension // 2, name="rest")]
    return partial(rfx.split_dims, b.x, axis=b.feature, dims=dims)


def _attention(b):
    """With a fixed number of queries, since the work is that of all pairs."""
    queries = rfx.Dim(4, name="queries")
    q = rfx.convert_to_tensor(b.work.values[:, :4], dims=[b.batch, queries, b.feature])
    return partial(rfx.attention, q, b.x, b.x, axis=queries, kv_axis=b.time, feature=b.feature)


def _overlap_add(b):
    y, *dims = rfx.window(b.x, axis=b.time, size=2, step=2)
    return partial(rfx.overlap_add, y, dims=dims, out_dim=b.time, step=2)


def _attribute(name):
    return lambda b: partial(getattr, b.packing, name)


def _reduce(mode):
    return lambda b: partial(rfx.Packing.reduce, b.packing, b.packed, mode)


def _scatter(mode):
    return lambda b: partial(rfx.scatter, b.x, indices=b.mask * 1, indices_dim=b.time, out_dim=b.picks, mode=mode)


_PACKING = {
    "Packing": lambda b: partial(rfx.Packing, b.dims),
    "Packing.coords": lambda b: partial(rfx.Packing.coords, b.packing, b.time),
    **{f"Packing.{name}": _attribute(name) for name in ["position_ids", "cu_seqlens", "max_seqlen"]},
    **{f"Packing.reduce, {mode}": _reduce(mode) for mode in MODES},
}

PADDED = {
    "convert_to_tensor": lambda b: partial(rfx.convert_to_tensor, b.work.values, dims=b.x.dims, dtype="float64"),
    "from_padded": lambda b: partial(rfx.from_padded, b.work.values, b.work.lengths),
    "from_list": lambda b: partial(rfx.from_list, b.sequences),
    "from_attention_mask": lambda b: partial(rfx.from_attention_mask, b.work.values, b.work.mask),
    "range_over_dim": lambda b: partial(rfx.range_over_dim, b.time),
    "sequence_mask": lambda b: partial(rfx.sequence_mask, b.dims),
    "Tensor.copy_masked": lambda b: partial(rfx.Tensor.copy_masked, b.x, -1.0),
    "Tensor.copy_transpose": lambda b: partial(rfx.Tensor.copy_transpose, b.x, b.x.dims[::-1]),
    "pack_padded": lambda b: partial(rfx.pack_padded, b.x, dims=b.dims),
    "pack_padded, sorted": lambda b: partial(rfx.pack_padded, b.x, dims=b.dims, enforce_sorted=True),
    "pack_padded, time-major": lambda b: partial(rfx.pack_padded, b.x, dims=b.dims[::-1]),
    "pad_packed": lambda b: partial(rfx.pad_packed, **b.pad()),
    "masked_select": lambda b: partial(rfx.masked_select, b.x, mask=b.mask, dims=b.dims),
    "masked_select, in each": lambda b: partial(rfx.masked_select, b.x, mask=b.mask, dims=[b.time]),
    "masked_scatter": lambda b: partial(rfx.masked_scatter, backup=b.x, mask=b.mask, **b.pad(picked=True)),
    "gather": lambda b: partial(rfx.gather, b.x, indices=b.indices, axis=b.time),
    "clip_by_value": lambda b: partial(rfx.clip_by_value, b.x, -1.0, 1.0),
    "combine": lambda b: partial(rfx.combine, b.x, "*", b.x),
    "logical_not": lambda b: partial(rfx.logical_not, b.mask),
    "minimum": lambda b: partial(rfx.minimum, b.x, 0.0),
    "maximum": lambda b: partial(rfx.maximum, b.x, 0.0),
    "where": lambda b: partial(rfx.where, b.mask, b.x, 0.0),
    "cast": lambda b: partial(rfx.cast, b.x, "int32"),
    **{name: _along(name) for name in [*REDUCTIONS, "softmax", "log_softmax", "reverse_sequence", "last"]},
    **{name: _along(name, "mask") for name in ["reduce_any", "reduce_all"]},
    "cumsum": lambda b: partial(rfx.cumsum, b.x, spatial_dim=b.time),
    "cumsum, discounted": _along("cumsum", reverse=True, discount=0.99),
    "reduce_mean, with a mask": lambda b: partial(rfx.reduce_mean, b.x, axis=b.time, mask=b.mask),
    "logaddexp": lambda b: partial(rfx.logaddexp, b.x, b.x),
    "to_attention_mask": lambda b: partial(rfx.to_attention_mask, b.x, side="left"),
    "split_batch": lambda b: partial(rfx.split_batch, b.x, axis=b.batch, batch_size=4 * b.time.get_dim_value()),
    "Packing.from_segment_ids": lambda b: partial(rfx.Packing.from_segment_ids, rfx.range_over_dim(b.time) // 9 + 1),
    **{name: _along(name, pad_value=0.0) for name in ["shift_right", "shift_left"]},
    "slice": _along("slice", start=1, end=-1),
    "concat": lambda b: partial(rfx.concat, (b.x, b.time), (b.x, b.time)),
    **{f"scatter, {mode}": _scatter(mode) for mode in [*MODES, "first"]},
    **{name: lambda b, name=name: partial(getattr(rfx, name), b.x) for name in FUNCTIONS},
    "conv_dim": lambda b: partial(rfx.conv_dim, b.time, size=3, step=2),
    "derive_dim": lambda b: partial(rfx.derive_dim, b.time, lambda n: n // 2),
    "pad": _along("pad", left=1, right=1),
    "window": _along("window", size=3, step=2),
    "overlap_add": _overlap_add,
    "repeat": lambda b: partial(rfx.repeat, b.x, axis=b.time, repeats=b.mask * 2),
    "top_k": _along("top_k", k=4),
    "sort": _along("sort"),
    "attention": _attention,
    "matmul": lambda b: partial(rfx.matmul, b.x, b.x, reduce=b.time),
    "stack": lambda b: partial(rfx.stack, [b.x, b.x]),
    "split": _along("split", axis="feature", out_dims=[4, 12]),
    "replace_dim": lambda b: partial(rfx.replace_dim, b.x, in_dim=b.time, out_dim="copy"),
    "merge_dims": lambda b: partial(rfx.merge_dims, b.x, dims=[b.time, b.feature]),
    "split_dims": _split,
    "apply": lambda b: partial(rfx.apply, np.negative, b.x, in_dims=b.x.dims[1:], out_dims=b.x.dims[1:]),
    **_PACKING,
    "Packing, with a mask": lambda b: partial(rfx.Packing, b.dims, mask=b.mask),
    "Packing.pack": lambda b: partial(rfx.Packing.pack, b.packing, b.x),
    "Packing.pad": lambda b: partial(rfx.Packing.pad, b.packing, b.packed),
}

_WITHIN = ["cumsum", "reverse_sequence", "sort", "softmax", "moments", "last", "reduce_argmax"]
SKEWED = {
    **_PACKING,
    "Packing.pack of [B, F]": lambda b: partial(rfx.Packing.pack, b.packing, b.each),
    "pack_padded of [B, F]": lambda b: partial(rfx.pack_padded, b.each, dims=b.dims),
    "pack_padded, sorted": lambda b: partial(rfx.pack_padded, b.each, dims=b.dims, enforce_sorted=True),
    "pack_padded, time-major": lambda b: partial(rfx.pack_padded, b.each, dims=b.dims[::-1]),
    "gather": lambda b: partial(rfx.gather, b.each, indices=b.packing.coords(b.batch), axis=b.batch),
    "scatter": lambda b: partial(
        rfx.scatter, b.packed, indices=b.packing.coords(b.batch), indices_dim=b.rows, out_dim=b.batch
    ),
    "masked_select": lambda b: partial(rfx.masked_select, b.packed, mask=b.packing.position_ids == 0, dims=[b.rows]),
    **{name: _along(name, "packed", "rows") for name in ["reduce_sum", "moments", "softmax"]},
    **{f"{name}, within": _along(name, "packed", "packing") for name in _WITHIN},
    "shift_left, within": _along("shift_left", "packed", "packing", pad_value=0.0),
    "top_k, within": _along("top_k", "packed", "packing", k=2),
    "Packing.coords, time-major": lambda b: partial(rfx.Packing.coords, rfx.Packing(b.dims[::-1]), b.time),
    "Packing.from_cu_seqlens": lambda b: partial(rfx.Packing.from_cu_seqlens, b.packing.cu_seqlens),
    "Packing.from_position_ids": lambda b: partial(rfx.Packing.from_position_ids, b.packing.position_ids),
    "apply": lambda b: partial(rfx.apply, np.negative, b.packed, in_dims=b.feature, out_dims=b.feature),
}

SOURCES = {
    "concat": lambda b: partial(rfx.concat, *[(b.x, b.time)] * b.count),
    "concat, single entries": lambda b: partial(rfx.concat, (b.x, b.time), *[(1.0, None)] * b.count),
    "from_list": lambda b: partial(rfx.from_list, [b.work.values[0]] * b.count),
    "stack": lambda b: partial(rfx.stack, [b.x] * b.count),
    "TensorDict": lambda b: partial(rfx.TensorDict, b.entries(b.x)),
    "from_attention_mask": lambda b: partial(rfx.from_attention_mask, b.entries(b.work.values), b.work.mask),
    "pack_padded": lambda b: partial(rfx.pack_padded, b.entries(b.x), dims=b.dims),
    "pad_packed": lambda b: partial(rfx.pad_packed, **b.undo(rfx.pack_padded)),
    "masked_select": lambda b: partial(rfx.masked_select, b.entries(b.x), mask=b.mask, dims=b.dims),
    "masked_scatter": lambda b: partial(rfx.masked_scatter, **b.undo(rfx.masked_select, mask=b.mask)),
    "gather": lambda b: partial(rfx.gather, b.entries(b.x), indices=0, axis=b.time),
}
