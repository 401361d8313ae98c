"""What all stages share: iteration, epochs and resuming, and the first stage, which reads the user's data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Literal, TypeVar

from . import _hugging_face, _saved
from ._audit import audit
from ._items import Item, Remaker, positions_in
from ._journal import Buffer, Queue
from ._lengths import Lengths
from ._plan import Plan
from ._samples import Sample, check_int
from ._state import Mark, Pass, StageState

T = TypeVar("T")
#: What the items of a plan are. "mixed" is single samples, among which may be an empty batch.
Holds = Literal["samples", "batches", "mixed"]
_READ_AHEAD = 32


class Stage(Generic[T]):
    """A step of a pipeline. A subclass writes `_run`, a generator that keeps all it remembers in a `StageState`.

    One that can do its work on lengths alone also writes `_plans` and `_plan`.
    """

    _num_buffers = 1
    _worker = (0, 1)
    #: Whether the stage goes by all of a sample's sequences, and not only by those that it names.
    _counts_all = False
    #: The latest pass that this stage drove as the last one, and its own part in the latest pass through it.
    _pass: Pass | None = None
    _latest: StageState | None = None
    #: The latest plan up to this stage: what it is for, the plan, and what each stage has counted.
    _kept_plan: tuple[Any, Plan, list[StageState]] | None = None

    def __init__(self, upstream: Iterable[Any], **settings: Any) -> None:
        if not isinstance(upstream, Stage):
            upstream = Reader(upstream, type(self).__name__)
        self._reader: Reader = upstream._reader
        self._between: list[Stage] = [] if isinstance(upstream, Reader) else [*upstream._between, upstream]
        self._settings = settings
        if self._reader._lengths and self._is_planned():
            self._reader._lengths.check_keys(type(self).__name__, self._length_keys())

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        raise NotImplementedError

    def _plans(self, holds: Holds) -> Holds | None:
        """What its plan holds, given what the plan before it holds; None if it has to see the data."""
        return None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        """What `_run` would make of the items of `plan`. Counts go into `state`."""
        raise NotImplementedError

    def _piece(self, sample: Sample, position: int, index: int) -> tuple[int, Sample]:
        """Of a stage that cuts: the number of pieces that the sample gives, and the one with that `index`."""
        raise NotImplementedError

    def _length_keys(self) -> list[str]:
        """The keys that it names for their lengths."""
        return []

    def _apply(self, value: Any) -> Any:
        """Of a stage that changes data: what it makes of `value`, when a resumed pipeline needs that again."""
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        """The epoch that iterating gives, from 1."""
        return self._reader._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the whole pipeline give `epoch`, from its start or from where a state loaded for that epoch stands."""
        self._enter(check_int(f"{type(self).__name__}.set_epoch", "epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stood when it last gave a batch, in plain numbers, strings, lists and dicts.

        It holds no sample data, and may be asked for at any moment: in a signal handler, or after an exception.
        """
        current = self._pass if self._pass and self._pass.epoch == self.epoch else self._fresh()
        if current.unknown:
            raise ValueError(f"{type(self).__name__}.state_dict: {current.unknown}")
        return _saved.save(current, self._layout())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        self._pass = self._checked(f"{type(self).__name__}.load_state_dict", state, self._worker)
        self._reader._epoch = self._pass.epoch

    def __iter__(self) -> Iterator[T]:
        return self._iterate(self._begin())

    def __len__(self) -> int:
        """The number of items in the whole of the current epoch. It needs `Source(lengths=)`."""
        if not self._is_planned():
            raise TypeError(f"{type(self).__name__} has no len(): {self._why_unplanned()}")
        return len(self._planned(self.epoch)[0])

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept_plan"}

    def _enter(self, epoch: int) -> None:
        self._reader._epoch = epoch
        self._pass = self._loaded()

    def _checked(self, caller: str, state: Mapping[str, Any], worker: tuple[int, int]) -> Pass:
        layout, fresh = self._layout(), replace(self._fresh(), worker=worker)
        return _saved.load(caller, state, layout, fresh, lambda loaded: audit(loaded, layout, self._reader._indexed))

    def _begin(self, fitted: int = 0) -> Pass:
        """Start the pass that `state_dict` reports on. A loaded one stays fitted, or not, as it was."""
        current = self._loaded() or self._fresh()
        if not current.states[0].count:
            current.fitted = fitted
        for stage, state in zip(self._stages(), current.states):
            state.buffers, state.queue = list(map(Buffer, state.buffers)), Queue(state.queue)
            stage._latest = state
        current.delivered, current.started = current.mark(), True
        self._pass = current
        return current

    def _iterate(self, current: Pass) -> Iterator[T]:
        for value, mark in self._marked(current):
            current.delivered = mark
            yield value
        current.delivered = current.mark()

    def _marked(self, current: Pass) -> Iterator[tuple[T, Mark]]:
        """Each value, with what the caller has to store in `current.delivered` once the user gets it."""
        if current.fitted > 1:
            raise ValueError(
                f"{type(self).__name__}: the loaded state is from a trainer that dealt the batches to {current.fitted} "
                "ranks. Resume it in that trainer, or start an epoch afresh with set_epoch()."
            )
        stages, first = self._stages(), max(self._num_planned(), 1)
        items = self._refill(current)
        for stage, state in zip(stages[first:], current.states[first:]):
            items = stage._run(items, state, current)
        for _, value in items:
            yield value, current.mark()

    def _refill(self, current: Pass) -> Iterator[Item]:
        """Read again what a loaded state had in its buffers, and return the rest of the epoch's data."""
        stages, num_planned = self._stages(), self._num_planned()
        wanted = set(positions_in([recipe for s in current.states for buffer in s.buffers for recipe, _ in buffer]))
        if num_planned:
            plan, planned = stages[num_planned - 1]._open_plan(current), stages[:num_planned]

            def items(numbers: Sequence[int]) -> Iterator[Item]:
                return ((number, self._reader._read_item(plan.item(number), planned)) for number in numbers)

            read, rest = _open_sequence(current, wanted, len(plan), items)
        else:
            read, rest = self._reader._open(current, wanted)
        remaker = Remaker(read, [stage._apply for stage in stages])
        for state in current.states:
            state.buffers = [Buffer((recipe, remaker.make(recipe)) for recipe, _ in each) for each in state.buffers]
        return rest

    def _num_planned(self) -> int:
        """How many stages, from the first, work on lengths alone."""
        if self._reader._lengths is None:
            return 0
        holds: Holds | None = "samples"
        for number, stage in enumerate(self._stages()[1:], 1):
            if (holds := holds and stage._plans(holds)) is None:
                return number if number > 1 else 0
        return len(self._stages())

    def _is_planned(self) -> bool:
        return self._num_planned() == len(self._stages())

    def _why_unplanned(self) -> str:
        if self._reader._lengths is None:
            return "the number of batches depends on the samples' lengths. Start it with Source(dataset, lengths=...)."
        return (
            f"its {self._stages()[max(self._num_planned(), 1)]._name()} has to see the samples themselves, so lengths "
            "cannot tell what it yields. Do that step in the dataset or in collate_fn."
        )

    def _planned(self, epoch: int, fitted: int = 0) -> tuple[Plan, list[StageState]]:
        from ._fitting import fitted_plan

        kept = self._kept_plan
        if kept is None or kept[0] != (epoch, fitted):
            kept = self._kept_plan = None  # or two plans would be alive
            made = fitted_plan(self, epoch, fitted) if fitted else self._make_plan(epoch, epoch)
            kept = self._kept_plan = ((epoch, fitted), *made)
        return kept[1], kept[2]

    def _make_plan(self, epoch: int, draw: int) -> tuple[Plan, list[StageState]]:
        stages = self._stages()
        plan, counted = self._reader._first_plan(epoch, draw, stages), [StageState([]) for _ in stages]
        for stage, state in zip(stages[1:], counted[1:]):
            plan = stage._plan(plan, state)
        return plan, counted

    def _open_plan(self, current: Pass) -> Plan:
        """The plan for a pass, which gets the counts and gives the warnings of its whole epoch at once."""
        self._reader._tell_epoch(current.epoch)
        plan, counted = self._planned(current.epoch, current.fitted)
        for state, counts in zip(current.states, counted):
            state.dropped_samples, state.dropped_batches = counts.dropped_samples, counts.dropped_batches
            state.cut_samples = counts.cut_samples
        for note in plan.notes:
            warnings.warn(note, stacklevel=1)
        return plan

    def _stages(self) -> list[Stage]:
        return [self._reader, *self._between, self]

    def _layout(self) -> list[dict[str, Any]]:
        reader, *rest = self._stages()
        settings = [{**reader._settings, "length": self._reader._length()}, *(stage._settings for stage in rest)]
        return [{"stage": stage._name(), "settings": entry} for stage, entry in zip(self._stages(), settings)]

    def _name(self) -> str:
        return type(self).__name__

    def _fresh(self) -> Pass:
        states = [StageState([Buffer() for _ in range(stage._num_buffers)]) for stage in self._stages()]
        return Pass(self.epoch, self._worker, states)

    def _loaded(self) -> Pass | None:
        return self._pass if self._pass and not self._pass.started and self._pass.epoch == self.epoch else None


def _length(dataset: Any) -> int | None:
    if isinstance(dataset, Stage):  # its length changes with the epoch
        return None
    try:
        return len(dataset)
    except TypeError:  # tqdm, a DataLoader and a tf.data.Dataset have a __len__ even if they have no length
        return None


def _open_sequence(
    current: Pass, wanted: set[int], length: int, read: Callable[[Sequence[int]], Iterator[Item]]
) -> tuple[dict[int, Any], Iterator[Item]]:
    (worker, num_workers), state = current.worker, current.states[0]

    def rest() -> Iterator[Item]:
        for item in read(range(worker + state.count * num_workers, length, num_workers)):
            state.count += 1
            yield item

    return dict(read(sorted(wanted))), rest()


class Reader(Stage[T]):
    """The first stage of every pipeline. It numbers the items of a sequence or an iterable, and changes none."""

    _num_buffers = 0
    _lengths: Lengths | None = None
    #: What a loader's worker puts around a stream.
    _around_stream: Callable[[Iterable[Any]], Iterable[Any]] | None = None

    def __init__(self, dataset: Any, owner: str, **settings: Any) -> None:
        # torch's and Hugging Face's streams have a __getitem__ that takes no index.
        stream = any(cls.__name__ == "IterableDataset" for cls in type(dataset).__mro__)
        self._indexed = hasattr(dataset, "__getitem__") and not stream and _length(dataset) is not None
        if isinstance(dataset, (Mapping, str, bytes)) or not (self._indexed or isinstance(dataset, Iterable)):
            raise TypeError(
                f"{owner}: expected a sequence or an iterable, got a {type(dataset).__name__}. "
                "Pass a list of samples, one split of a dataset, or the stage before this one."
            )
        self._dataset, self._owner, self._settings = dataset, owner, settings
        self._between = []
        self._epoch = 1
        self._opened = False

    @property
    def _reader(self) -> Reader:  # type: ignore[override]
        return self

    def _stages(self) -> list[Stage]:
        return [self]

    def _name(self) -> str:
        return "iterable"

    def _length(self) -> int | None:
        return _length(self._dataset)

    def _shares(self, num_workers: int) -> list[int] | None:
        """How many samples each worker reads, if each reports progress through its own share."""
        return None

    def _order(self, epoch: int) -> Any:
        return range(len(self._dataset))

    def _wrap(self, value: Any, position: int, index: int, length: int | None, current: Pass) -> Any:
        return value

    def _first_plan(self, epoch: int, draw: int, stages: Sequence[Stage]) -> Plan:
        raise NotImplementedError

    def _read_item(self, item: Plan, stages: Sequence[Stage]) -> Any:
        raise NotImplementedError

    def _open(self, current: Pass, wanted: set[int]) -> tuple[dict[int, Any], Iterator[Item]]:
        """The items at the `wanted` positions, which lie in the past, and an iterator over those still to come."""
        dataset = self._dataset
        if isinstance(dataset, Iterator) and self._opened:
            raise ValueError(
                f"{self._owner}: its input is a {type(dataset).__name__}, which can be read only once. "
                "Pass a sequence, or an object whose __iter__ starts afresh."
            )
        self._opened = True
        self._tell_epoch(current.epoch)
        if not self._indexed:
            return self._open_stream(current, wanted)
        order = self._order(current.epoch)
        length = len(order)

        def one_by_one(positions: Sequence[int]) -> Iterator[Item]:
            for position in positions:
                index = int(order[position])
                yield position, self._wrap(dataset[index], position, index, length, current)

        def in_batches(positions: Sequence[int]) -> Iterator[Item]:
            for start in range(0, len(positions), _READ_AHEAD):
                block = positions[start : start + _READ_AHEAD]
                indices = [int(order[position]) for position in block]
                for position, index, value in zip(block, indices, dataset.__getitems__(indices)):
                    yield position, self._wrap(value, position, index, length, current)

        read = in_batches if _hugging_face.reads_in_batches(dataset) else one_by_one
        return _open_sequence(current, wanted, length, read)

    def _tell_epoch(self, epoch: int) -> None:
        if isinstance(self._dataset, Stage):
            self._dataset._enter(epoch)
        elif hasattr(self._dataset, "set_epoch") and not _hugging_face.is_stream(self._dataset):
            self._dataset.set_epoch(epoch)

    def _open_stream(self, current: Pass, wanted: set[int]) -> tuple[dict[int, Any], Iterator[Item]]:
        state = current.states[0]
        items = self._read_stream(current)
        past = {}
        for _ in range(state.count):
            position, value = next(items, (None, None))
            if position is None:
                raise ValueError(
                    f"{self._owner}: the loaded state had read {state.count} items, but the input ends before that. "
                    "It must give the same items as when the state was saved."
                )
            if position in wanted:
                past[position] = value

        def rest() -> Iterator[Item]:
            for item in items:
                state.count += 1
                yield item

        return past, rest()

    def _read_stream(self, current: Pass) -> Iterator[Item]:
        (worker, num_workers), length, stream = current.worker, self._length(), self._dataset
        if _hugging_face.is_stream(stream):
            stream = _hugging_face.stream_in_epoch(stream, current.epoch - (0 if current.from_format_1 else 1))
        if self._around_stream:
            stream = self._around_stream(stream)
        for position, value in enumerate(self._counted(stream, length)):
            if position % num_workers == worker:
                yield position, self._wrap(value, position, position, length, current)

    def _counted(self, stream: Iterable[Any], length: int | None) -> Iterable[Any]:
        return stream
