"""A batch on its way through a framework's layers: the Dim logic of ``rfx_torch.call``.

A layer asks for the batch as rows or as a padded array, and puts its result back. The batch moves only when the next
layer wants the other form, so a stretch of layers on rows packs once.
"""

from __future__ import annotations

from typing import Any

from .._backends import Array, Number, Raw, Size
from .._backends.dtypes import INT_RANGE
from .._core.call import Call, call_nearest
from .._core.dim import Dim, static_dim
from .._core.like import Like
from .._core.padding import masked, padding_recipe
from .._core.structure import (
    check_dims,
    check_has,
    depends_on,
    describe,
    extents,
    fresh_name,
    has_padding,
    outer_first,
    volume,
    without,
)
from .._core.tensor import Tensor, make
from .._core.totals import most_positions
from .._engines.rules import Rule
from .._ops.apply.once import rows_are_known, with_safe_rows
from .._ops.packing.packing import Packing, without_holes
from .._ops.sequence.derive import derived, window_rule

ROWS, PADDED = "rows", "padded"


class Flow:
    """Rows are ``[N, *inner]``, and the padded array is ``[B, T, *inner]``.

    The inner Dims are the features, and with ``two_inner`` a static Dim before those. Integers have none. All other
    Dims but time are folded into the batch. ``channels`` tells the features from that static Dim, if it is known.
    """

    def __init__(self, op: str, x: Tensor, axis: Any, *, two_inner: bool = False, channels: int | None = None) -> None:
        self.op, self._backend = op, x._backend
        self._given = given = without_holes(op, axis) if isinstance(axis, Packing) else None
        if given is not None:
            check_has(op, "x", x._dims, (*given._selection.groups, given.dim), "Pack it with this Packing.")
        self.time = given.dims[-1] if given is not None else _time_of(op, x, axis)
        sequences = given.dims if given is not None else () if self.time is None else outer_first([self.time])
        others = without(x._dims, sequences if given is None else (*sequences, given.dim))
        self._inner = self._first_inner = _inner_of(op, x, others, 2 if two_inner else 1, channels)
        self._batch = sequences[:-1] + without(others, self._inner)
        if self.time is not None and len(self._batch) == 0:
            _check_one_sequence(op, x, self.time, self._inner)
        if self.time is not None and any([depends_on(dim, [self.time]) for dim in self._batch]):
            raise ValueError(
                f"{op}: lengths among {describe(self._batch)} vary along the axis {describe([self.time])}, so they "
                "are no batch of sequences. Reduce those Dims first, or use rfx.apply."
            )
        # While each length is `n * times + plus` of the first ones, they may become those again.
        self._first_time, self._affine = self.time, (1, 0)
        self._packing: Packing | None = None
        self._raw, self._form, self._is_finite = None, PADDED, False
        if given is not None and given._selection.dims == self._outer:
            self._packing, self._form = given, ROWS
            self._raw = self._with_safe_rows(x._transposed(op, (given.dim, *self._inner)))
        else:
            x = x if given is None else given.pad(x)
            self._raw = x._transposed(op, self._outer + self._inner)._raw

    @property
    def _outer(self) -> tuple[Dim, ...]:
        return self._batch if self.time is None else (*self._batch, self.time)

    @property
    def row_dims(self) -> tuple[Dim, ...]:
        """The Dims of the rows. Where their number is not known, some rows are padding, and repeat a valid one."""
        return self._outer if self._packing is None else (self._packing.dim,)

    @property
    def axis(self) -> Dim | Packing:
        """What an op on the rows is to take for the sequences."""
        time = self._needed_time()
        return time if self._packing is None else self._packing

    def rows(self) -> Raw:
        if self._form == PADDED:
            x, packing = self._tensor(), self.packing()
            self._raw, self._form = self._with_safe_rows(x if packing is None else packing.pack(x)), ROWS
        return self._raw

    def packing(self) -> Packing | None:
        """That of the rows, if they can be packed without waiting for a device or reading a traced value."""
        outer = self._outer
        if self._packing is None and has_padding(outer):
            known, most = rows_are_known(outer), most_positions(outer)
            if known or most is not None:
                self._packing = Packing(outer, capacity=None if known else most)
        return self._packing

    def padded(self, fill: Number = 0) -> Raw:
        time, x = self._needed_time(), self._padded_tensor(fill)
        return self._backend.reshape(x._raw, [volume(self._batch), time._extent, *extents(x._dims[len(self._outer) :])])

    def as_it_is(self) -> tuple[Raw, bool]:
        """For an elementwise layer: the array in either form, with finite padding; and whether that is as rows."""
        return (self._raw, False) if self._form == PADDED and self._is_finite else (self.rows(), True)

    def put_rows(self, raw: Raw) -> None:
        self._raw, self._form = raw, ROWS

    def put_padded(self, raw: Raw, *, is_finite: bool = True) -> None:
        """It may be wider than the time Dim."""
        backend, width = self._backend, self._needed_time()._extent
        shape = backend.shape(raw)
        if backend._compiling() or shape[1] != width:  # to compare symbols would give each parity a graph of its own
            raw = backend.narrow(raw, 1, width)
        self.put_as_it_was(backend.reshape(raw, [*extents(self._outer), *shape[2:]]), False)
        self._is_finite = is_finite

    def put_as_it_was(self, raw: Raw, as_rows: bool) -> None:
        self._raw, self._form = raw, ROWS if as_rows else PADDED

    def result(self) -> Tensor:
        given = self._given
        if given is None or self.time is not self._first_time:
            y = self._padded_tensor(0)
            if self.time is not None:  # the other static Dims follow time
                first = outer_first([dim for dim in self._outer if dim._padded or dim is self.time])
                first = (*without(first, [self.time]), self.time) if self.time._deps else self._outer
                y = y._transposed(self.op, first + without(y._dims, first))
        elif self._packing is given and self._form == ROWS:
            y = masked(self.op, self._tensor(), None)
        else:
            y = given.pack(self._padded_tensor(0))
        return make(y._raw, y._dims, y._backend, y._dtype, feature=self._inner[-1] if self._inner else None)

    # The lengths

    def is_on_the_host(self) -> bool:
        return not self._backend.on_device(self._raw)

    def padded_shape(self) -> tuple[Size, Size]:
        return volume(self._batch), self._needed_time()._extent

    def lengths(self) -> Raw:
        """Of each sequence in the padded array, beside that. They are in the order of the packed rows."""
        at, batch = Like(self.op, self._raw), self._batch
        sizes = at.masked(at.expand(at.sizes(self._needed_time(), batch), batch), batch, 0)
        return self._backend.reshape(sizes, [volume(batch)])

    def lengths_on_the_host(self) -> Array | None:
        """The same, even if that has to wait for a device. None while they are traced or captured."""
        if self._backend._compiling() or self._backend._capturing(self._raw):
            return None
        at, batch = call_nearest(self.op, [], (*self._batch, self._needed_time())), self._batch
        values = at.backend._values(at.masked(at.expand(at.sizes(self._needed_time(), batch), batch), batch, 0))
        return None if values is None else values.reshape(-1)

    def valid_rows(self) -> Raw | None:
        """Whether each row is no padding. None if all are known to be."""
        at, dims = Like(self.op, self._raw), self.row_dims
        valid = at.valid(dims)
        return None if valid is None else self._backend.reshape(at.expand(valid, dims), [volume(dims)])

    def require_length(self, least: int, unless_below: int, problem: str, remedy: str) -> None:
        """Check that each sequence is ``least`` long, or shorter than ``unless_below``."""
        time = self._needed_time()
        if unless_below < least:
            at, batch = call_nearest(self.op, [], (*self._batch, time)), self._batch
            sizes = at.expand(at.sizes(time, batch), batch)
            at.require((sizes >= least) | (sizes < unless_below), batch, problem, remedy)

    def convolve(self, span: int, step: int, padding: tuple[int, int], ceil_mode: bool = False) -> None:
        """From now on the lengths are those after a convolution or a pooling."""
        rule, (times, plus) = window_rule(span, step, padding, ceil_mode), self._affine
        if not self._returns(times // step if times % step == 0 else 0, (plus + rule.plus) // step, (rule.plus, step)):
            time = self._needed_time()
            self._retime(derived(self.op, time, time._name, rule))

    def stretch(self, times: int, plus: int) -> None:
        """The same for ``n * times + plus``, as after a transposed convolution. An empty sequence stays empty."""
        if not self._returns(self._affine[0] * times, self._affine[1] * times + plus, (plus, times)):
            time = self._needed_time()
            self._retime(derived(self.op, time, time._name, Rule(times, plus, 1, None, True)))

    def fix_length(self, length: int) -> None:
        self._affine = 0, 0
        self._retime(static_dim(self._needed_time()._name, length))

    def _returns(self, times: int, plus: int, change: tuple[int, int]) -> bool:
        """Note the new lengths' form, and say whether they have a Dim already. ``times`` is 0 if there is none."""
        self._affine = (times, plus) if times > 0 and times + plus > 0 else (0, 0)
        if self._affine == (1, 0) and self.time is not self._first_time:
            self._retime(self._first_time)
        return self._affine == (1, 0) or change == (0, 1)

    def _retime(self, time: Dim | None) -> None:
        self.time, self._packing = time, None

    # Between arrays and Tensors

    def _needed_time(self) -> Dim:
        if self.time is None:
            raise ValueError(
                f"{self.op}: this layer works along time, but none of {describe(self._batch + self._inner)} has "
                "lengths. Pass the time Dim as axis=, or for packed rows their Packing."
            )
        return self.time

    def _tensor(self) -> Tensor:
        """The array over its Dims. An inner one keeps its name, and is the first one again at that one's size."""
        backend, outer = self._backend, self.row_dims if self._form == ROWS else self._outer
        sizes = backend.shape(self._raw)[1 if self._form == ROWS else len(outer) :]
        if len(sizes) > len(self._inner):  # an embedding has made the features
            self._inner = self._first_inner = (static_dim(fresh_name("feature", self._outer), sizes[-1]),)
        self._inner = tuple(
            [
                first if backend.decide(first._extent == size) else Dim(size, name=first._name)
                for first, size in zip(self._first_inner, sizes)
            ]
        )
        raw = (
            self._raw
            if self._form == PADDED or len(outer) == 1
            else backend.reshape(self._raw, [*extents(outer), *sizes])
        )
        return make(raw, outer + self._inner, backend, backend.dtype(raw))

    def _padded_tensor(self, fill: Number) -> Tensor:
        x = self._tensor()
        if self._form == ROWS and self._packing is not None:
            return self._packing.pad(x, pad_value=fill)
        return x.copy_masked(fill)

    def _with_safe_rows(self, x: Tensor) -> Raw:
        raw, count = x._raw, len(x._dims) - len(self._inner)
        if has_padding(x._dims):
            site, frame = padding_recipe(self.op, x, None)
            call = Call(self.op, site)
            raw = with_safe_rows(call, x, x._dims, call.plan(frame))
        return raw if count == 1 else self._backend.reshape(raw, [volume(x._dims[:count]), *extents(self._inner)])


def _time_of(op: str, x: Tensor, axis: Any) -> Dim | None:
    if axis is not None:
        check_has(op, "x", x._dims, check_dims(op, [axis]))
        return x._dims[x._dims.index(axis)]
    found = [dim for dim in x._dims if len(dim._deps) > 0]
    if len(found) > 1:
        raise ValueError(f"{op}: several Dims have lengths: {describe(found)}. Say which is time, as axis=.")
    return found[0] if len(found) > 0 else None


def _inner_of(op: str, x: Tensor, others: tuple[Dim, ...], count: int, channels: int | None) -> tuple[Dim, ...]:
    """The features are ``feature_dim``, or else the last of the other Dims."""
    if x._dtype in INT_RANGE:
        return ()
    free = [dim for dim in others if dim._static and not any([dim in other._deps for other in x._dims])]
    if len(free) < count:
        wanted = "a static Dim and one of channels" if count == 2 else "a Dim of features"
        raise ValueError(
            f"{op}: x has the Dims {describe(x._dims)}, but needs {wanted} beside batch and time. "
            'For a single channel, add one by rfx.stack([x], name="feature")[0].'
        )
    fitting = [dim for dim in free if channels is not None and dim._extent == channels] or free
    feature = x._feature if x._feature is not None and x._feature in fitting else fitting[-1]
    return (*without(free, [feature])[len(free) - count :], feature)


def _check_one_sequence(op: str, x: Tensor, time: Dim, inner: tuple[Dim, ...]) -> None:
    """With no Dim left for the batch, a static one before time is likelier to be the batch than to be features."""
    before = x._dims[: x._dims.index(time)] if time in x._dims else ()
    if any([dim in before and dim is not x._feature for dim in inner]):
        raise ValueError(
            f"{op}: x has the Dims {describe(x._dims)}, of which this module would take {describe(inner)} for features "
            "or channels, and none for the batch. Add the Dim that is missing with rfx.stack([x], name=...)."
        )
