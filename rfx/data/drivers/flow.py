"""Applying the stages' rules to data as it comes. All that must be saved is in each stage's `Held`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from .._ruler import Ruler, aligned
from .._samples import Sample, describe, empty_batch, is_sequence, progress_in, progress_of, samples_in, stamp
from ..stages.base import Stage
from ..stages.cutting import single_length
from ..stages.map import Map
from ..stages.shard import Shard, in_steps, too_few
from ..state.origins import Item, Origin, position_of, reporting, with_stamps
from ..state.position import Held, Position, Tally
from .pieces import Pieces, check_free, ruler_of

#: How many steps a Shard holds back at most, to have batches that it can cut.
_REACH = 1000


def flow(stage: Stage, items: Iterator[Item], held: Held, start: Position) -> Iterator[Item]:
    """What a stage makes of the items."""
    if isinstance(stage, Map):
        yield from _mapped(stage, items, held)
    elif isinstance(stage, Shard):
        yield from _dealt(stage, items, held, start.epoch)
    else:
        items = _cut(stage, items, held) if stage._cut else items
        yield from _ruled(stage, _Arrivals(stage, items, held, start), held) if stage._yields else items
    warn(stage, held, start.epoch)


def warn(stage: Stage, held: Held, epoch: int) -> None:
    if text := stage._warning(held, epoch):
        warnings.warn(text, stacklevel=1)


def _cut(stage: Stage, items: Iterator[Item], held: Held) -> Iterator[Item]:
    ruler = ruler_of(stage)
    for item in chain([held.cutting] if held.cutting else [], items):
        origin, sample = item
        first, held.cutting, held.piece = held.piece, None, 0
        pieces = Pieces(stage, ruler, sample, position_of(origin))
        if pieces.long and not first:
            dropped, batches, cut = held.tally
            held.tally = Tally(dropped, batches, cut + 1) if pieces.count else Tally(dropped + 1, batches, cut)
        if not pieces.count:
            held.raise_last(progress_of(sample))
        for index in range(first, pieces.count):
            held.cutting, held.piece = (item, index + 1) if index + 1 < pieces.count else (None, 0)
            yield pieces.piece(index, origin)


class _Arrivals:
    """Gives a rule first what waits, and then what comes, which waits from then on."""

    def __init__(self, stage: Stage, items: Iterator[Item], held: Held, start: Position) -> None:
        self._stage, self._items, self._held, self._ruler = stage, items, held, ruler_of(stage)
        self.epoch = self.draw = start.epoch
        self.worker, self.done = start.worker[0], held.count
        #: Whether the rule is at work on the newest arrival, so that an error is that one's.
        self.at_newest = False

    def items(self) -> Iterator[object]:
        return self._measured(lambda value, position: None)

    def lengths(self, key: str | None) -> Iterator[int]:
        ruler, name = self._ruler, self._stage._name

        def measure(sample: Sample, position: int) -> int:
            found = ruler.lengths(sample, position)
            if key is not None:
                return found[key]
            return single_length(name, aligned(found, sample, 2**62), sample, position)

        return self._measured(measure)

    def by_key(self) -> Iterator[Mapping[Any, int]]:
        return self._measured(self._ruler.lengths)

    def metadata(self, number: int) -> Sample:
        origin, sample = self._held.waiting[number]
        return {"seq_idx": position_of(origin), **sample}

    def _measured(self, measure: Callable[[Any, int], Any]) -> Iterator[Any]:
        stage, held = self._stage, self._held
        waiting, staying, rows = held.waiting, stage._staying, stage._yields == "rows"
        for origin, value in list(waiting.values()):
            yield measure(value, position_of(origin))
        for item in self._items:
            origin, value = item
            position = origin if type(origin) is int else position_of(origin)
            measured = measure(value, position)
            if rows and "row_idx" in value:
                check_free(stage, "row_idx", value, position)
            if staying:
                held.queue += [_staying_values(stage, sample, position) for sample in samples_in(value)]
            waiting[held.arrived] = item
            held.arrived += 1
            self.at_newest = True
            yield measured
            self.at_newest = False


def _staying_values(stage: Stage, sample: Sample, position: int) -> dict[str, Any]:
    values = {}
    for key in stage._staying:
        if key == "complete_frac":
            if (progress := progress_of(sample)) is not None:
                values[key] = progress
        elif key in sample and not is_sequence(sample[key]):
            values[key] = sample[key]
        else:
            raise ValueError(
                f"{stage._name}: {describe(sample, position)} has no scalar under the key {key!r}, "
                f"which monotonic_data_keys names. Its keys are {list(sample)}."
            )
    return values


def _ruled(stage: Stage, arrivals: _Arrivals, held: Held) -> Iterator[Item]:
    try:
        for chosen in stage._rule(arrivals):
            held.count += 1
            if stage._yields == "items":
                (origin,), (value,) = held.take((chosen,))
                yield with_stamps(origin, value, held.dequeue(len(samples_in(value))))
            elif stage._yields == "rows":
                yield _batch(held, list(chain(*chosen)), [row for row, numbers in enumerate(chosen) for _ in numbers])
            else:
                yield _batch(held, chosen) if stage._staying else held.take(chosen)
    except Exception:
        if arrivals.at_newest:
            held.take((held.arrived - 1,))
        raise


def _batch(held: Held, numbers: Sequence[int], rows: Sequence[int] = ()) -> Item:
    origins, samples = held.take(numbers)
    updates = held.dequeue(len(numbers))
    if rows:
        updates = [{"row_idx": row, **update} for row, update in zip(rows, updates)]
    return with_stamps(origins, samples, updates)


def _mapped(stage: Map, items: Iterator[Item], held: Held) -> Iterator[Item]:
    """Each result waits for the next one. If none comes, it has to report the end of the epoch."""
    number = len(stage._before)
    for origin, value in items:
        result = stage._call(value)
        if result is None:
            dropped = len(value) if isinstance(value, list) else 1
            held.tally = Tally(dropped_samples=held.tally.dropped_samples + dropped)
            for earlier in _take_first(held, 1):
                held.add(reporting(earlier, progress_in(value)))
            continue
        held.count += 1
        ready = _take_first(held, 1)
        held.add(({"of": origin, "map": number}, result))
        yield from ready
    yield from _take_first(held, 1)


def _dealt(stage: Shard, items: Iterator[Item], held: Held, epoch: int) -> Iterator[Item]:
    ranks = stage._world_size

    def sizes() -> Iterator[int]:
        yield from [_size(batch) for _, batch in held.waiting.values()]
        for item in items:
            held.add(item)
            yield _size(item[1])

    for run in in_steps(sizes(), ranks, stage._drop, _REACH):
        if stage._drop is None and len(run) % ranks:
            raise too_few("Shard", epoch, -len(run) % ranks, ranks)
        if len(run) > len(held.waiting):
            _recut(held, run)
        if stage._drop:  # what follows the last whole step goes with it, which has to report the end of the epoch
            runs = [len(run)]
        else:
            runs = [min(ranks, len(run) - start) for start in range(0, len(run), ranks)]
        for count in runs:
            step = _take_first(held, count)
            if stage._drop and (dropped := step[len(step) // ranks * ranks :]):
                samples = sum(len(batch) if isinstance(batch, (list, tuple)) else 1 for _, batch in dropped)
                held.tally = Tally(samples, len(dropped))
                if len(dropped) == len(step):
                    return
            own = step[stage._rank] if stage._rank < len(step) else _emptied(*step[0])
            reported = [progress for _, batch in step if (progress := progress_in(batch)) is not None]
            yield reporting(own, max(reported, default=None))


def _size(batch: Any) -> int:
    """The number of samples into which a batch can be cut. A list such as `[inputs, labels]` is not cut."""
    if isinstance(batch, list) and all(isinstance(sample, (dict, int, str, Mapping)) for sample in batch):
        return len(batch)
    return 1


def _recut(held: Held, sizes: Sequence[int]) -> None:
    coming = iter(sizes)
    for origin, batch in _take_first(held, len(held.waiting)):
        start, stop = 0, next(coming)
        if stop == _size(batch):
            held.add((origin, batch))
            continue
        while start < len(batch):
            held.add(({"of": origin, "part": [start, stop]}, _part(batch, start, stop)))
            start, stop = stop, stop + (next(coming) if stop < len(batch) else 0)


def _part(batch: list[Any], start: int, stop: int) -> list[Any]:
    samples = batch[start:stop]
    if samples and all(isinstance(sample, Mapping) and "row_idx" in sample for sample in samples):
        return [{**sample, "row_idx": sample["row_idx"] - samples[0]["row_idx"]} for sample in samples]
    return samples


def _emptied(origin: Origin, batch: Any) -> Item:
    return {"of": origin, "empty": None}, empty_batch(samples_in(batch) if isinstance(batch, (list, tuple)) else ())


def _take_first(held: Held, count: int) -> list[Item]:
    return list(zip(*held.take(list(islice(held.waiting, count)))))


class Remaker:
    """Makes values from origins, given the items that were `read` by their positions."""

    def __init__(self, read: Mapping[int, Any], stages: Sequence[Stage]) -> None:
        self._read, self._stages = read, stages
        self._mapped: dict[str, Any] = {}  # the chunks of one sample come from one call

    def item(self, origin: Origin) -> Item:
        return origin, self._make(origin)

    def _make(self, origin: Origin) -> Any:
        if isinstance(origin, int):
            return self._read[origin]
        if isinstance(origin, list):
            return [self._make(part) for part in origin]
        if "map" in origin:
            return self._map(origin)
        value = self._make(origin["of"])
        if "stamp" in origin:
            return stamp(value, origin["stamp"])
        if "cut" in origin:
            spans = dict(origin["cut"])
            ruler = Ruler(self._stages[-1]._name, self._stages[0]._reader._time_axes)
            return ruler.cut(value, ruler.lengths(value, 0, spans), spans)
        return _part(value, *origin["part"]) if "part" in origin else _emptied(None, value)[1]

    def _map(self, origin: Origin) -> Any:
        if (name := repr(origin)) not in self._mapped:
            stage = self._stages[origin["map"]]
            assert isinstance(stage, Map)
            self._mapped[name] = stage._call(self._make(origin["of"]))
        if self._mapped[name] is None:
            raise ValueError(
                "Map: on resuming, fn returned None for a sample that it had kept when the state was saved. "
                "Let it decide by the sample alone: seed any randomness with the sample's epoch and dataset_idx."
            )
        return self._mapped[name]
