"""The axes along which samples differ in length: the option `time_dims`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Axis(NamedTuple):
    """An axis that is padded. It has a length for each sample, and there for each entry of the axes `within`."""

    name: str
    within: tuple[str, ...] = ()


#: The leading axes of a sample's array. None stands for one of a fixed size.
Axes = tuple[Axis | None, ...]


def parse_time_dims(time_dims: Any) -> dict[str, Axes]:
    if time_dims is None:
        return {}
    if isinstance(time_dims, Mapping):
        parsed = {key: _parse(key, entry) for key, entry in time_dims.items()}
        named = dict.fromkeys(axis for axes in parsed.values() for axis in axes if axis)
        names = [axis.name for axis in named]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(
                    f"collate: time_dims nests the Dim {name!r} in different ways for different keys. "
                    "Put it in brackets after the same names in each, or give it another name in one."
                )
        if "batch" not in names:
            return parsed
    raise ValueError(f"collate: time_dims must map keys to Dim names other than 'batch', got {time_dims!r}.")


def _parse(key: str, entry: Any) -> Axes:
    parts = entry if isinstance(entry, (list, tuple)) else [entry]
    axes: list[Axis | None] = []
    names: list[str] = []
    for part in parts:
        nested = isinstance(part, (list, tuple)) and len(part) == 1 and len(names) == len(axes) > 0
        name = part[0] if nested else part
        if part is not None and (not isinstance(name, str) or name in names):
            break
        axes.append(None if part is None else Axis(name, tuple(names) if nested else ()))
        names += [] if part is None else [name]
    if not names or len(axes) < len(parts):
        raise ValueError(
            f"collate: time_dims[{key!r}] is {entry!r}. Give each axis that is padded a name of its own, and None to "
            "the others, as in (None, 'time'). A name in brackets may follow only names, as in ('words', ['chars'])."
        )
    return tuple(axes)
