"""What flows between stages: a sample or a batch, with the recipe that makes it again from the dataset.

A saved state holds the recipes of whatever waits in a buffer, and never the data. So it is small, and plain enough
for JSON. A recipe is one of:

    7                          the 8th item that the epoch reads from the dataset
    [recipe, ...]              a batch of these
    {"of": recipe, edit: arg}  that, after one of the edits below
    {"of": recipe, "map": 2}   that, after the function of the Map that is stage 2
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import rfx

from ._samples import Sample, epoch_continuous, progress_of

Recipe = Any
Item = tuple[Recipe, Any]


class EmptyBatch(list):
    """An empty batch that remembers one sample, from which `collate` takes keys, shapes, dtypes and progress."""

    def __init__(self, like: Sequence[Sample] = ()) -> None:
        super().__init__()
        self.like = list(like[:1])


def samples_in(value: Any) -> Sequence[Sample]:
    """The mappings that hold the metadata of a batch, a collated batch or a single sample."""
    if type(value) is dict:
        return (value,)
    if isinstance(value, EmptyBatch):
        return value.like
    if isinstance(value, (list, tuple)):
        return value if all(isinstance(sample, Mapping) for sample in value) else ()
    if isinstance(value, rfx.TensorDict):
        return (value.meta,)
    return (value,) if isinstance(value, Mapping) else ()


def batch_progress(value: Any) -> float | None:
    return max((frac for frac in map(progress_of, samples_in(value)) if frac is not None), default=None)


def stamp(value: Any, updates: Sequence[Sample]) -> Any:
    """A copy of `value` with one update applied to each of `samples_in(value)`."""
    if type(value) is dict:
        return {**value, **updates[0]}
    samples = [{**sample, **update} for sample, update in zip(samples_in(value), updates)]
    if isinstance(value, EmptyBatch):
        return EmptyBatch(samples)
    if isinstance(value, (list, tuple)):
        return samples
    (sample,) = samples
    if isinstance(value, rfx.TensorDict):
        sample["epoch_continuous"] = epoch_continuous(sample.get("epoch"), progress_of(sample))
        return rfx.TensorDict(value, meta=sample)
    return sample


def _cut(sample: Sample, spans: Mapping[str, Sequence[int]]) -> Sample:
    return {**sample, **{key: sample[key][start:stop] for key, (start, stop) in spans.items()}}


def _empty(batch: Any, _: None) -> EmptyBatch:
    return EmptyBatch(samples_in(batch) if isinstance(batch, (list, tuple)) else ())


_EDITS: dict[str, Callable[[Any, Any], Any]] = {"stamp": stamp, "cut": _cut, "empty": _empty}


def edited(item: Item, edit: str, arg: Any = None) -> Item:
    recipe, value = item[0], _EDITS[edit](item[1], arg)
    if edit == "stamp" and type(recipe) is dict and "stamp" in recipe:  # one stamp for two keeps the state small
        recipe, arg = recipe["of"], [{**old, **new} for old, new in zip(recipe["stamp"], arg)]
    return {"of": recipe, edit: arg}, value


def with_progress(item: Item, progress: float | None) -> Item:
    count = 0 if progress is None else len(samples_in(item[1]))
    return edited(item, "stamp", [{"complete_frac": progress}] * count) if count else item


def batch_of(items: Sequence[Item]) -> Item:
    return [item[0] for item in items], [item[1] for item in items]


def positions_in(recipe: Recipe) -> Iterator[int]:
    """The dataset reads that a recipe needs."""
    if isinstance(recipe, list):
        for part in recipe:
            yield from positions_in(part)
    elif isinstance(recipe, dict) and len(recipe) == 2 and ("map" in recipe or recipe.keys() & _EDITS.keys()):
        yield from positions_in(recipe["of"])
    elif isinstance(recipe, int):
        yield recipe
    else:
        raise ValueError(f"{recipe!r} is not a recipe")


def position_of(recipe: Recipe) -> int:
    while type(recipe) is dict:
        recipe = recipe["of"]
    return recipe if type(recipe) is int else next(positions_in(recipe), 0)


class Remaker:
    """Makes values from recipes, given the dataset's items by position and each stage's function by its number."""

    def __init__(self, read: Mapping[int, Any], functions: Sequence[Callable[[Any], Any]]) -> None:
        self._read, self._functions = read, functions
        self._mapped: dict[str, Any] = {}  # the chunks of one sample come from one call

    def make(self, recipe: Recipe) -> Any:
        if isinstance(recipe, int):
            return self._read[recipe]
        if isinstance(recipe, list):
            return [self.make(part) for part in recipe]
        (edit,) = recipe.keys() - {"of"}
        if edit != "map":
            return _EDITS[edit](self.make(recipe["of"]), recipe[edit])
        if (name := repr(recipe)) not in self._mapped:
            self._mapped[name] = self._functions[recipe["map"]](self.make(recipe["of"]))
        return self._mapped[name]
