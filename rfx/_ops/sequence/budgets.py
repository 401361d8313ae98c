"""Which sequences of a batch go into one micro-batch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._backends import Array

Budget = float | Mapping[str, float | None] | None


def grouped(
    op: str, lengths: Sequence[Array], keys: Sequence[Sequence[Any]], *, padded: Budget, packed: Budget
) -> list[Array]:
    """The numbers of the sequences in each group, the longest first.

    For each Dim with lengths there is an array ``[sequences, ...]``, and the keys of the entries that have it. If its
    lengths vary along further Dims too, all lines of a sequence count.
    """
    count, widths = len(lengths[0]), [math.prod(own.shape[1:]) for own in lengths]
    lines = [own.reshape(count, width) for own, width in zip(lengths, widths)]
    longest = np.stack([own.max(1, initial=0) * width for own, width in zip(lines, widths)], 1)
    totals = np.stack([own.sum(1) for own in lines], 1)
    order = np.argsort(-longest.sum(1), kind="stable")
    rooms = list(zip(_limits(op, "batch_size", padded, keys), _limits(op, "packed_batch_size", packed, keys)))
    starts, first, widest, used = [], 0, [0] * len(keys), [0] * len(keys)
    for place, (own_longest, own_totals) in enumerate(zip(longest[order].tolist(), totals[order].tolist())):
        widest = list(map(max, widest, own_longest))
        used = [a + b for a, b in zip(used, own_totals)]
        size = place - first + 1
        if size > 1 and any(size * a > room[0] or b > room[1] for a, b, room in zip(widest, used, rooms)):
            starts.append(first := place)
            widest, used = own_longest, own_totals
    return np.split(order, starts)


def _limits(op: str, name: str, budget: Budget, keys: Sequence[Sequence[Any]]) -> list[float]:
    """The limit for each Dim."""
    if not isinstance(budget, Mapping):
        return [as_limit(op, name, budget)] * len(keys)
    known = list(dict.fromkeys([key for own in keys for key in own if key is not None]))
    for key in budget:
        if key not in known:
            raise ValueError(f"{op}: {name} names {key!r}, but only {known} have lengths. Name one of those.")
    limits = {key: as_limit(op, f"{name}[{key!r}]", limit) for key, limit in budget.items()}
    return [min([limits.get(key, math.inf) for key in own]) for own in keys]


def as_limit(op: str, name: str, value: Any, where: str = "") -> float:
    """One limit of a batch, as `Batcher` takes it too: a number, a scalar of any framework, or None for infinity."""
    if value is None:
        return math.inf
    number = value
    if getattr(value, "shape", None) == ():
        number = (value if hasattr(value, "item") else np.asarray(value)).item()  # TensorFlow's scalars have no item
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise TypeError(f"{op}: {name} must be a number or None, got {value!r}{where}.")
    if not number >= 1:
        raise ValueError(f"{op}: {name} must be at least 1, got {value}{where}. Pass None for no limit.")
    return number
