"""The Dim logic of a CTC loss: which Dim is which, and what a label may be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._backends import Raw
from .._backends.dtypes import FLOAT_MAX, INT_RANGE
from .._core.call import call_nearest
from .._core.dim import Dim
from .._core.structure import check_dims, describe, union, volume, without
from .._core.tensor import Tensor, check_tensor
from .._ops.apply.op import apply
from .._ops.math.elementwise import as_dtype
from .._ops.sequence.derive import as_count


def for_each_sequence(op: str, fn: Callable[..., Raw], log_probs: Tensor, labels: Tensor, blank: Any) -> Tensor:
    """``fn(log_probs [N, T, V], labels [N, U], frames [N], words [N]) -> [N]``, with zeros in the padding."""
    check_tensor(op, "log_probs", log_probs), check_tensor(op, "labels", labels)
    if labels._dtype in FLOAT_MAX and labels._backend.decide(volume(labels._dims) == 0):  # as empty lists give
        labels = as_dtype(labels, "int64")
    if log_probs._dtype not in FLOAT_MAX or labels._dtype not in INT_RANGE:
        given = f"{log_probs._dtype} and {labels._dtype}"
        raise TypeError(f"{op}: log_probs must be floats and labels integers, got {given}. Use rfx.cast.")
    (time, vocabulary), words = _of_the_frames(op, log_probs, labels), _of_the_labels(op, log_probs, labels)
    batch = check_dims(op, union(without(log_probs._dims, (time, vocabulary)), without(labels._dims, [words])))
    if len(batch) > max(len(log_probs._dims) - 2, len(labels._dims) - 1):
        raise ValueError(
            f"{op}: log_probs over {describe(log_probs._dims)} and labels over {describe(labels._dims)} have "
            "different batch Dims. Share one, as from_padded does with batch=."
        )
    if as_count(op, "blank", blank) >= vocabulary._extent:
        raise ValueError(f"{op}: blank is {blank}, but the vocabulary is {describe([vocabulary])}. Pass a label of it.")
    at = call_nearest(op, [labels], ())
    index = at.index(labels)
    at.require(
        (index >= 0) & (index < vocabulary._extent) & (index != int(blank)),
        labels._dims,
        "a label is blank, or outside the vocabulary",
        "Check the labels, and blank=.",
        shown=(index,),
        explain=lambda where, label: f"the label {label}{where} is blank, or outside {describe([vocabulary])}",
    )
    inputs = log_probs, labels, time.get_size_tensor(), words.get_size_tensor()
    return apply(fn, inputs, in_dims=([time, vocabulary], [words], [], []), pad_value=0)


def _of_the_frames(op: str, log_probs: Tensor, labels: Tensor) -> tuple[Dim, Dim]:
    """Time and the vocabulary. That is ``feature_dim``, or else the last Dim without lengths that is no batch Dim."""
    own = without(log_probs._dims, union(*[dim._deps for dim in log_probs._dims]))
    own = own if len(without(own, labels._dims)) < 2 else without(own, labels._dims)
    free = [dim for dim in own if not dim._padded]
    if len(own) != 2 or len(free) == 0:
        raise ValueError(
            f"{op}: log_probs has the Dims {describe(log_probs._dims)}, but needs time and the vocabulary beside the "
            f"batch Dims of the labels {describe(labels._dims)}. Share those, as from_padded does with batch=."
        )
    vocabulary = log_probs._feature if log_probs._feature is not None and log_probs._feature in free else free[-1]
    return without(own, [vocabulary])[0], vocabulary


def _of_the_labels(op: str, log_probs: Tensor, labels: Tensor) -> Dim:
    """The Dim along each sequence of labels: the innermost with lengths, or else the last that is no batch Dim."""
    own = without(labels._dims, union(*[dim._deps for dim in labels._dims]))
    found = [dim for dim in own if len(dim._deps) > 0] or list(without(own, log_probs._dims)[-1:])
    if len(found) != 1:
        raise ValueError(f"{op}: labels has the Dims {describe(labels._dims)}. Pass [batch, words].")
    return found[0]
