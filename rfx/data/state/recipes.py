"""What flows between stages: a sample or a batch, with the recipe that makes it again from the dataset.

A saved state holds the recipes of whatever waits in a stage, and never the data. So it is small, and plain enough
for JSON. A recipe is one of:

    7                                the 8th item that the epoch reads from the dataset
    [recipe, ...]                    a batch of these
    {"of": recipe, "stamp": [dict]}  that, with one dict of metadata set in each of its samples
    {"of": recipe, "cut": spans}     that sample, with each key cut to its [start, stop]
    {"of": recipe, "part": span}     those samples of that batch
    {"of": recipe, "empty": None}    an empty batch in place of that one
    {"of": recipe, "map": 2}         that, after the function of the Map that is stage 2
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._samples import Sample, samples_in, stamp

Recipe = Any
Item = tuple[Recipe, Any]
_EDITS = {"stamp", "cut", "part", "empty", "map"}


def with_stamps(recipe: Recipe, value: Any, updates: Sequence[Sample]) -> Item:
    if not any(updates):
        return recipe, value
    value = stamp(value, updates)
    if type(recipe) is dict and "stamp" in recipe:  # one stamp for two keeps the state small
        recipe, updates = recipe["of"], [{**old, **new} for old, new in zip(recipe["stamp"], updates)]
    return {"of": recipe, "stamp": updates}, value


def reporting(item: Item, progress: float | None) -> Item:
    return item if progress is None else with_stamps(*item, [{"complete_frac": progress}] * len(samples_in(item[1])))


def positions_in(recipe: Recipe) -> Iterator[int]:
    """The dataset reads that a recipe needs."""
    if isinstance(recipe, list):
        for part in recipe:
            yield from positions_in(part)
    elif isinstance(recipe, dict) and len(recipe) == 2 and recipe.keys() & _EDITS:
        yield from positions_in(recipe["of"])
    elif isinstance(recipe, int) and recipe >= 0:
        yield recipe
    else:
        raise ValueError(f"{recipe!r} is not a recipe")


def position_of(recipe: Recipe) -> int:
    while type(recipe) is dict:
        recipe = recipe["of"]
    return recipe if type(recipe) is int else next(positions_in(recipe), 0)
