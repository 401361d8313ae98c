"""Awkward arrays, plans that show what they hold, and a correct call of each kernel."""

import ml_dtypes
import numpy as np

from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP

WILD = [-1, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
LAYOUTS = ["plain", "fortran", "spaced", "reversed", "broadcast", "unaligned", "read_only"]
JUNK = 0xA5  # what a result holds beforehand, so that a byte which is never written shows

# The numbers of the enums in csrc.
FLOATS = {np.dtype(dtype): code for code, dtype in enumerate(["f4", "f8", ml_dtypes.bfloat16, "f2"])}
SUM, MEAN, MAXIMUM, MINIMUM, LOGSUMEXP, SOFTMAX, LOG_SOFTMAX = range(7)
PLUS, MINUS, TIMES, OVER, CLAMP, CLAMP_GRADIENT, TANH, TANH_GRADIENT = range(8)
STARTS, COUNTS, LIMITS, TOTALS, MASK, OFFSETS = range(6)


def noise(rng, shape, dtype):
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()


def blank(shape, dtype):
    result = np.empty(shape, dtype)
    result.reshape(-1).view(np.uint8)[:] = JUNK
    return result


def same(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def laid_out(array, layout):
    """The array in another memory layout. Only "broadcast" changes its values."""
    if not array.ndim:
        return array
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "spaced":
        wide = np.zeros([max(0, 2 * n - 1) for n in array.shape], array.dtype)
        view = wide[(slice(None, None, 2),) * array.ndim]
    elif layout == "reversed":
        view = np.flip(np.empty_like(array))
    elif layout == "unaligned":
        view = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    elif layout == "broadcast":
        return np.broadcast_to(array[..., :1].copy(), array.shape)
    else:
        view = np.empty_like(array)
    view[...] = array
    view.flags.writeable = layout != "read_only"
    return view


def byte_mask(rng, shape, share=0.5):
    """A bool array whose True entries are any byte but 0."""
    return (rng.integers(1, 256, shape, np.uint8) * (rng.random(shape) < share)).astype(np.uint8).view(bool)


class Host:
    """What the kernels ask of an engine."""

    def __init__(self, count=1):
        self.count, self.asked = count, False

    def empty(self, shape, like, zeroed):
        return np.zeros(shape, like.dtype) if zeroed else blank(shape, like.dtype)

    def threads(self):
        self.asked = True
        return self.count


HOST = Host()


class Plan:
    """A plan of the kernels' over ``lengths.shape`` and a width, and beside it the same worked out by loops."""

    def __init__(self, lengths, width, group_axes=0, mask=None, longest_first=False):
        self.lengths = lengths = np.asarray(lengths)
        self.outer, self.groups, self.shape = lengths.shape, lengths.shape[:group_axes], (*lengths.shape, width)
        self.group_axes, self.width = group_axes, width
        bounds = ((lengths.ndim, lengths, (*range(lengths.ndim), -1)),)
        self.handle = kernels.plan(list(self.shape), group_axes, False, bounds, mask, None, longest_first)
        self.within = np.arange(width) < lengths[..., None]
        self.valid = self.within if mask is None else self.within & (mask.view(np.uint8) != 0)
        self.counts, self.starts = np.asarray(self.valid.sum(-1)), np.zeros(self.outer, int)
        self.totals = np.zeros(self.groups, int)
        lines = list(np.ndindex(self.outer))
        for line in sorted(lines, key=lambda line: -self.counts[line]) if longest_first else lines:
            self.starts[line] = self.totals[line[:group_axes]]
            self.totals[line[:group_axes]] += self.counts[line]
        self.largest = int(self.totals.max(initial=0))

    def rows_of(self, line):
        """Where a line lies in a packed array."""
        return (*line[: self.group_axes], slice(self.starts[line], self.starts[line] + self.counts[line]))


def ragged(rng, shape, group_axes=0, **options):
    """A plan of random lengths."""
    return Plan(rng.integers(0, shape[-1] + 1, shape[:-1]), shape[-1], group_axes, **options)


def column(handle, which):
    return np.frombuffer(kernels.column(handle, which), np.int64).tolist()


def arguments(name):
    """A correct call of a kernel, as a dict in the order of its arguments."""
    lengths, index = np.array([3, 2]), np.array([[0, 1, 0], [1, 1, 0]])
    padded, packed = np.arange(24, dtype="f4").reshape(2, 4, 3), np.arange(15, dtype="f4").reshape(5, 3)
    wide = np.arange(128, dtype="f4").reshape(2, 4, 16)
    mask, fill = np.ones((2, 4), bool), np.float32(7).tobytes()
    flat, each = Plan(lengths, 4, 0, mask).handle, Plan(lengths, 4, 1).handle
    target = Plan([3, 1], 3, 1).handle
    picks = dict(engine=HOST, source_plan=each, target_plan=target, index=index, index_axes=(0, 1), mode=CLIP)
    along = dict(plan=each, packed=False, dtype=0, x=padded, axes=(0, 1, 2))
    source = dict(source=padded, axes=(0, 1, 2))
    bounds = dict(shape=[2, 4], group_axes=1, widthless=False, bounds=((1, lengths, (0, -1)),))
    return {
        "plan": dict(**bounds, mask=mask, mask_axes=(0, 1), longest_first=True),
        "cut": dict(plan=each, bounds=(1, lengths, None), axes=(None, (0,), None), width=4),
        "chain": dict(plans=[each, target], width=7),
        "largest": dict(plan=flat),
        "has_mask": dict(plan=flat),
        "has_totals": dict(plan=each, totals=lengths, axes=(0,)),
        "column": dict(plan=flat, which=OFFSETS),
        "positions": dict(plan=flat, extent=5),
        "extremes": dict(integers=index),
        "derive": dict(engine=HOST, lengths=index, times=2, plus=1, step=3, most=4, spares_empty=True),
        "zeros": dict(engine=HOST, shape=[2, 3], like=padded),
        "pack": dict(engine=HOST, plan=flat, **source, extent=6, fill=fill),
        "pad": dict(engine=HOST, plan=flat, source=packed, axes=(0, 1), fill=fill, backup=padded, backup_axes=None),
        "keep": dict(engine=HOST, plan=flat, source=padded, fill=fill, repeats_valid=True),
        "copy": dict(engine=HOST, source_plan=each, target_plan=target, **source, between=0, first=lengths - 2)
        | dict(flips=1, fill=fill),
        "join": dict(engine=HOST, target_plan=target, parts=((each, padded, None), (each, -padded, None)), between=0),
        "slide": dict(engine=HOST, plan=flat, source=packed, axes=(0, 1), extent=6, first=1, flags=1, fill=fill),
        "extrema": dict(**picks, rows=padded[:, :3].copy(), axes=(0, 1, 2), dtype=0, integers=False)
        | dict(by=MAXIMUM, start=fill),
        "take": dict(**picks, **source),
        "add": dict(**picks, rows=padded[:, :3].copy(), axes=(0, 1, 2), dtype=0),
        "average": dict(**picks, rows=padded[:, :3].copy(), axes=(0, 1, 2), dtype=0),
        "reduce": dict(engine=HOST, mode=LOGSUMEXP, **along),
        "reduce_gradient": dict(engine=HOST, mode=MAXIMUM, **along, gradient=packed[:2].copy(), extent=4),
        "softmax": dict(engine=HOST, mode=SOFTMAX, **along, gradient=-padded),
        "scan": dict(engine=HOST, backward=1, plan=flat, packed=True, dtype=0, x=packed, discount=0.5),
        "order": dict(engine=HOST, direction=1, plan=each, packed=False, dtype=0, x=padded, k=2)
        | dict(out=np.zeros((2, 2, 3), np.int64)),
        "pointwise": dict(engine=HOST, op=TIMES, plan=flat, dtype=0, a=padded, b=-padded, low=0.0, high=1.0),
        "pointwise_if_faster": dict(engine=HOST, op=TIMES, plan=flat, dtype=0, a=wide, b=-wide, low=0.0, high=1.0),
    }[name]


MAKING_ARRAYS = "derive zeros pack pad keep copy join slide take add average extrema".split()
MAKING_ARRAYS += "reduce reduce_gradient softmax scan pointwise pointwise_if_faster".split()
KERNELS = "plan cut chain largest has_mask has_totals column positions extremes order".split() + MAKING_ARRAYS


def with_arrays(value, change):
    """An argument with ``change`` applied to each array in it."""
    if isinstance(value, tuple):
        return tuple(with_arrays(item, change) for item in value)
    return change(value) if isinstance(value, np.ndarray) else value
