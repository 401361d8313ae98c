"""What flows between stages: a sample or a batch, with the origin that makes it again from the dataset.

A saved state holds the origins of whatever waits in a stage, and never the data. So it is small, and plain enough
for JSON. An origin is one of:

    7                                the 8th item that the epoch reads from the dataset
    [origin, ...]                    a batch of these
    {"of": origin, "stamp": [dict]}  that, with one dict of metadata set in each of its samples
    {"of": origin, "cut": spans}     that sample, with each key cut to its [start, stop]
    {"of": origin, "part": span}     those samples of that batch
    {"of": origin, "empty": None}    an empty batch in place of that one
    {"of": origin, "map": 2}         that, after the function of the Map that is stage 2
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._samples import Sample, samples_in, stamp

Origin = Any
Item = tuple[Origin, Any]
_EDITS = {"stamp", "cut", "part", "empty", "map"}


def with_stamps(origin: Origin, value: Any, updates: Sequence[Sample]) -> Item:
    if not any(updates):
        return origin, value
    value = stamp(value, updates)
    if type(origin) is dict and "stamp" in origin:  # one stamp for two keeps the state small
        origin, updates = origin["of"], [{**old, **new} for old, new in zip(origin["stamp"], updates)]
    return {"of": origin, "stamp": updates}, value


def reporting(item: Item, progress: float | None) -> Item:
    return item if progress is None else with_stamps(*item, [{"complete_frac": progress}] * len(samples_in(item[1])))


def positions_in(origin: Origin) -> Iterator[int]:
    """The dataset reads that an origin needs."""
    if isinstance(origin, list):
        for part in origin:
            yield from positions_in(part)
    elif isinstance(origin, dict) and len(origin) == 2 and origin.keys() & _EDITS:
        yield from positions_in(origin["of"])
    elif isinstance(origin, int) and origin >= 0:
        yield origin
    else:
        raise ValueError(f"{origin!r} is not an origin")


def position_of(origin: Origin) -> int:
    while type(origin) is dict:
        origin = origin["of"]
    return origin if type(origin) is int else next(positions_in(origin), 0)
