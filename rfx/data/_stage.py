"""What all stages share: iteration, epochs and resuming, and the first stage, which reads the user's data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from . import _state
from ._items import Item, positions_in, remake
from ._samples import check_int
from ._state import Pass, StageState

T = TypeVar("T")


class Stage(Generic[T]):
    """A step of a pipeline. A subclass writes `_run`, a generator that keeps all it remembers in a `StageState`."""

    _num_buffers = 1
    _worker = (0, 1)
    #: The latest pass that this stage drove as the last one, and its own part in the latest pass through it.
    _pass: Pass | None = None
    _latest: StageState | None = None

    def __init__(self, upstream: Iterable[Any], **settings: Any) -> None:
        if not isinstance(upstream, Stage):
            upstream = Reader(upstream, type(self).__name__)
        self._reader: Reader = upstream._reader
        self._between: list[Stage] = [] if isinstance(upstream, Reader) else [*upstream._between, upstream]
        self._settings = settings

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        """The epoch that iterating gives, from 1."""
        return self._reader._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the whole pipeline give `epoch`, from its start or from where a state loaded for that epoch stands."""
        self._reader._epoch = check_int(f"{type(self).__name__}.set_epoch", "epoch", epoch)
        self._pass = self._loaded()

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, in plain numbers, strings, lists and dicts. It holds no sample data."""
        current = self._pass if self._pass and self._pass.epoch == self.epoch else self._fresh()
        if current.unknown:
            raise ValueError(f"{type(self).__name__}.state_dict: {current.unknown}")
        return _state.save(current, self._layout())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        self._pass = _state.load(f"{type(self).__name__}.load_state_dict", state, self._layout(), self._fresh())
        self._reader._epoch = self._pass.epoch

    def __iter__(self) -> Iterator[T]:
        current = self._pass = self._loaded() or self._fresh()
        current.started = True
        for stage, state in zip(self._stages(), current.states):
            stage._latest = state
        return self._iterate(current)

    def _iterate(self, current: Pass) -> Iterator[T]:
        try:
            items = self._refill(current)
            for stage, state in zip(self._stages()[1:], current.states[1:]):
                items = stage._run(items, state, current)
            for _, value in items:
                yield value
        except GeneratorExit:
            raise
        except BaseException:
            current.unknown = "an error stopped the pipeline between two batches. Resume from an earlier state."
            raise

    def _refill(self, current: Pass) -> Iterator[Item]:
        """Read again what a loaded state had in its buffers, and return the rest of the epoch's data."""
        buffers = [buffer for state in current.states for buffer in state.buffers]
        wanted = set(positions_in([recipe for buffer in buffers for recipe, _ in buffer]))
        read, rest = self._reader._open(current, wanted)
        for buffer in buffers:
            buffer[:] = [(recipe, remake(recipe, read)) for recipe, _ in buffer]
        return rest

    def _stages(self) -> list[Stage]:
        return [self._reader, *self._between, self]

    def _layout(self) -> list[dict[str, Any]]:
        reader, *rest = self._stages()
        settings = [{**reader._settings, "length": self._reader._length()}, *(stage._settings for stage in rest)]
        return [{"stage": stage._name(), "settings": entry} for stage, entry in zip(self._stages(), settings)]

    def _name(self) -> str:
        return type(self).__name__

    def _fresh(self) -> Pass:
        states = [StageState([[] for _ in range(stage._num_buffers)]) for stage in self._stages()]
        return Pass(self.epoch, self._worker, states)

    def _loaded(self) -> Pass | None:
        return self._pass if self._pass and not self._pass.started and self._pass.epoch == self.epoch else None


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except TypeError:  # tqdm, a DataLoader and a tf.data.Dataset have a __len__ even if they have no length
        return None


class Reader(Stage[T]):
    """The first stage of every pipeline. It numbers the items of a sequence or an iterable, and changes none."""

    _num_buffers = 0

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

    def _open(self, current: Pass, wanted: set[int]) -> tuple[dict[int, Any], Iterator[Item]]:
        """The items at the `wanted` positions, which lie in the past, and an iterator over those still to come."""
        if isinstance(self._dataset, Iterator) and self._opened:
            raise ValueError(
                f"{self._owner}: its input is a {type(self._dataset).__name__}, which can be read only once. "
                "Pass a sequence, or an object whose __iter__ starts afresh."
            )
        self._opened = True
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(current.epoch)
        return self._open_sequence(current, wanted) if self._indexed else self._open_stream(current, wanted)

    def _open_sequence(self, current: Pass, wanted: set[int]) -> tuple[dict[int, Any], Iterator[Item]]:
        (worker, num_workers), state = current.worker, current.states[0]
        dataset, order = self._dataset, self._order(current.epoch)
        length = len(order)

        def read(position: int) -> Any:
            index = int(order[position])
            return self._wrap(dataset[index], position, index, length, current)

        def rest() -> Iterator[Item]:
            for position in range(worker + state.count * num_workers, length, num_workers):
                state.count += 1
                yield position, read(position)

        return {position: read(position) for position in sorted(wanted)}, rest()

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
        (worker, num_workers), length = current.worker, self._length()
        for position, value in enumerate(self._stream(length)):
            if position % num_workers == worker:
                yield position, self._wrap(value, position, position, length, current)

    def _stream(self, length: int | None) -> Iterable[Any]:
        return self._dataset
