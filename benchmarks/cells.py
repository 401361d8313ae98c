"""The rivals of each cell: one job on one workload, in one framework."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

import rfx

from .race import Rival
from .workloads import Workload

FORWARD = ("pack", "pad", "select", "scatter", "gather")
LAYOUTS = ("select all", "scatter all", "time-major", "nested")
ELEMENTWISE = ("clip", "add", "multiply", "add + grad")


@dataclass
class Framework:
    idioms: ModuleType
    array: Callable[[np.ndarray], Any]  # onto the device
    host_array: Callable[[np.ndarray], Any]
    to_numpy: Callable[[Any], np.ndarray]
    copies: Callable[[Any], dict[str, Callable[[], Any]]]  # ways to copy an array's bytes into a warm buffer
    wait: Callable[[], None] = lambda: None
    trace: Callable[..., Callable] | None = None  # takes a function, its arguments and perhaps their shapes
    everyday: ModuleType | None = None  # the idioms of the everyday calls
    leaf: Callable[[Any], Any] = lambda raw: raw  # makes an array one whose gradient can be taken
    backward: Callable[[Callable, list, Any], tuple] | None = None  # a function's result, and the leaves' gradients
    tolerance: float = 1e-4  # of a result's largest value, where the order of a sum may differ
    device: str = "cpu"


class Library:
    """rfx's spelling of wrapping. RETURNN's ops have the same names and keywords, so it shares the calls below."""

    side, ops = "rfx", rfx

    def dim(self, size, name, over=()):
        return rfx.Dim(self.tensor(size, over) if over else size, name=name)

    def tensor(self, raw, dims):
        return rfx.convert_to_tensor(raw, dims=dims)

    def raw(self, x, dims):
        return x.to_raw(*dims)


class Cell:
    def __init__(self, workload: Workload, framework: Framework, libraries: list[Library]):
        w, self.framework, self.libraries = workload, framework, libraries
        self.shape, self.workload = w.values.shape, w
        self.x, self.lengths, self.mask, self.indices = map(framework.array, (w.values, w.lengths, w.mask, w.indices))
        self.sizes = framework.host_array(w.lengths)

    def rivals(self, job: str) -> list[Rival]:
        return getattr(self, "_" + job.replace(" + ", "_").replace(" ", "_").replace("-", "_"))()

    def _race(self, idioms, hand_args, wrap, raw_args, op) -> list[Rival]:
        """``wrap(library, *raw_args)`` makes fresh Dims and Tensors. ``op`` gives a Tensor and its axis order."""
        trace, rivals = self.framework.trace, []
        for lib in self.libraries:
            if trace:  # a graph takes raw arrays, so here the wrapping is timed too
                whole = trace(lambda *raws, lib=lib: lib.raw(*op(lib.ops, *wrap(lib, *raws))), raw_args)
                rivals.append(Rival(lib.side, lib.side, whole, lambda: raw_args))
            else:
                fresh = functools.partial(wrap, lib, *raw_args)
                rivals.append(
                    Rival(lib.side, lib.side, functools.partial(op, lib.ops), fresh, lambda r, lib=lib: lib.raw(*r))
                )
        for name, idiom in idioms.items():
            rivals.append(Rival("hand", name, trace(idiom, hand_args) if trace else idiom, lambda: hand_args))
        result = rivals[0].result(rivals[0].call(*rivals[0].fresh()))
        return rivals + [Rival("copy", name, copy) for name, copy in self.framework.copies(result).items()]

    def _dims(self, lib, lengths):
        batch = lib.dim(self.shape[0], "batch")
        return batch, lib.dim(lengths, "time", [batch]), [lib.dim(size, "feature") for size in self.shape[2:]]

    def _padded(self, lib, x, lengths, mask=None):
        batch, time, rest = self._dims(lib, lengths)
        mask = None if mask is None else lib.tensor(mask, [batch, time])
        return lib.tensor(x, [batch, time, *rest]), mask, batch, time, rest

    def _packed(self, lib, packed, lengths, mask=None):
        batch, time, rest = self._dims(lib, lengths)
        rows, mask = (
            lib.dim(packed.shape[0] or self.rows, "rows"),
            None if mask is None else lib.tensor(mask, [batch, time]),
        )
        return lib.tensor(packed, [rows, *rest]), mask, batch, time, rest, rows

    @staticmethod
    def _pack_op(ops, x, mask, batch, time, rest):
        y, rows = ops.pack_padded(x, dims=[batch, time])
        return y, [rows, *rest]

    def _pack(self):
        hand_args = (self.x, self.lengths, self.sizes)
        return self._race(self.framework.idioms.PACK, hand_args, self._padded, hand_args[:2], self._pack_op)

    def _pad(self):
        w = self.workload
        packed = self.framework.array(w.values[np.arange(self.shape[1]) < w.lengths[:, None]])
        self.rows = packed.shape[0]

        def op(ops, packed, mask, batch, time, rest, rows):
            return ops.pad_packed(packed, in_dim=rows, dims=[batch, time]), [batch, time, *rest]

        hand_args = (packed, self.lengths, self.sizes, self.shape[1])
        return self._race(self.framework.idioms.PAD, hand_args, self._packed, hand_args[:2], op)

    def _select(self):
        def op(ops, x, mask, batch, time, rest):
            y, picks = ops.masked_select(x, mask=mask, dims=[time])
            return y, [batch, picks, *rest]

        raws = (self.x, self.lengths, self.mask)
        return self._race(self.framework.idioms.SELECT, (self.x, self.mask), self._padded, raws, op)

    def _scatter(self):
        w = self.workload
        counts = w.mask.sum(1)
        picked = np.zeros((len(counts), counts.max(), *self.shape[2:]), np.float32)
        picked[np.arange(counts.max()) < counts[:, None]] = w.values[w.mask]
        hand_args = (self.framework.array(picked), self.framework.array(counts), self.mask)

        def wrap(lib, y, counts, mask, lengths):
            batch, time, rest = self._dims(lib, lengths)
            picks = lib.dim(counts, "picks", [batch])
            return lib.tensor(y, [batch, picks, *rest]), lib.tensor(mask, [batch, time]), batch, time, rest, picks

        def op(ops, y, mask, batch, time, rest, picks):
            return ops.masked_scatter(y, mask=mask, dims=[time], in_dim=picks), [batch, time, *rest]

        return self._race(self.framework.idioms.SCATTER, hand_args, wrap, (*hand_args, self.lengths), op)

    def _gather(self):
        def wrap(lib, x, indices, lengths):
            x, _, batch, time, rest = self._padded(lib, x, lengths)
            dims = [batch, lib.dim(self.shape[1] // 2, "picks")]
            return x, lib.tensor(indices, dims), time, dims + rest

        def op(ops, x, indices, time, dims):
            return ops.gather(x, indices=indices, axis=time, clip_to_valid=True), dims

        args = (self.x, self.indices, self.lengths)
        return self._race(self.framework.idioms.GATHER, args, wrap, args, op)

    def _pack_pad_backward(self):
        import torch

        leaf, upstream = self.x.clone().requires_grad_(), self.x + 1

        def backward(y):
            return torch.autograd.grad(y, leaf, upstream)[0]

        def call(lib, x, mask, batch, time, rest):
            packed, rows = lib.ops.pack_padded(x, dims=[batch, time])
            return backward(lib.raw(lib.ops.pad_packed(packed, in_dim=rows, dims=[batch, time]), [batch, time, *rest]))

        return [
            Rival(
                lib.side,
                lib.side,
                functools.partial(call, lib),
                functools.partial(self._padded, lib, leaf, self.lengths),
            )
            for lib in self.libraries
        ] + [
            Rival("hand", name, lambda f=f: backward(f(leaf, self.lengths, self.sizes)))
            for name, f in self.framework.idioms.ROUND_TRIP.items()
        ]

    def _select_all(self):
        def op(ops, x, mask, batch, time, rest):
            y, rows = ops.masked_select(x, mask=mask, dims=[batch, time])
            return y, [rows, *rest]

        raws = (self.x, self.lengths, self.mask)
        return self._race(self.framework.idioms.SELECT_ALL, (self.x, self.mask), self._padded, raws, op)

    def _scatter_all(self):
        def op(ops, y, mask, batch, time, rest, rows):
            return ops.masked_scatter(y, mask=mask, dims=[batch, time], in_dim=rows), [batch, time, *rest]

        y = self.x[self.mask]
        return self._race(
            self.framework.idioms.SCATTER_ALL, (y, self.mask), self._packed, (y, self.lengths, self.mask), op
        )

    def _time_major(self):
        def wrap(lib, x, lengths):
            batch, time, rest = self._dims(lib, lengths)
            return lib.tensor(x, [time, batch, *rest]), None, batch, time, rest

        args = (self.x.transpose(0, 1).contiguous(), self.lengths, self.sizes)
        return self._race(self.framework.idioms.PACK_TIME_MAJOR, args, wrap, args[:2], self._pack_op)

    def _nested(self):
        """The same sequences as [B/4, 4, T], with 4, 3, 2, 4, ... hypotheses valid."""
        counts = self.framework.array(4 - np.arange(self.shape[0] // 4) % 3)

        def wrap(lib, x, counts, lengths):
            batch = lib.dim(len(counts), "batch")
            hyps = lib.dim(counts, "hyps", [batch])
            time = rfx.Dim(lib.tensor(lengths, [batch, hyps]), name="time", capacity=self.shape[1])
            return lib.tensor(x, [batch, hyps, time, *self._dims(lib, self.lengths)[2]]), [batch, hyps, time]

        def op(ops, x, dims):
            return ops.pack_padded(x, dims=dims)[0], ()

        args = (self.x.unflatten(0, (-1, 4)), counts, self.lengths.view(-1, 4))
        return self._race(self.framework.idioms.PACK_NESTED, args, wrap, args, op)

    def _elementwise(self, raw_op, op, gradient=False):
        x, other = self.x.clone().requires_grad_(gradient), self.x.clone().requires_grad_(gradient)

        def fresh():
            a = self._padded(self.libraries[0], x, self.lengths)[0]
            return a, rfx.convert_to_tensor(other, dims=a.dims)

        return [Rival("rfx", "rfx", op, fresh, rfx.Tensor.to_raw), Rival("hand", "raw op", raw_op, lambda: (x, other))]

    def _clip(self):
        return self._elementwise(lambda a, b: a.clamp(-1, 1), lambda a, b: rfx.clip_by_value(a, -1, 1))

    def _add(self, gradient=False):
        return self._elementwise(lambda a, b: a + b, lambda a, b: a + b, gradient)

    def _multiply(self):
        return self._elementwise(lambda a, b: a * b, lambda a, b: a * b)

    _add_grad = functools.partialmethod(_add, True)
