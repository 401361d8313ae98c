"""What a stage is: settings, and one rule over lengths.

A rule is a generator. It takes the lengths of the samples as they arrive, and yields the numbers of those that leave,
counted from 0 in the order of arrival. It never sees data, so the same rule plans an epoch from `Source(lengths=)` and
runs on a stream. It keeps no state that must be saved either: to resume, a driver starts it anew, lets the samples that
were waiting arrive first, and tells it how many have left before. It must then go on as it would have.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from .._samples import Sample, check_int
from ..state.position import Held, Tally

if TYPE_CHECKING:
    from ..pipeline import Pipeline
    from .cutting import Cut
    from .source import Reader

T = TypeVar("T")


class Arrivals(Protocol):
    """What comes to a rule. It iterates over one of `items`, `lengths` and `by_key`."""

    epoch: int
    #: What a random order depends on, beside its seed: the epoch, unless that is drawn again, and the loader's worker.
    draw: int
    worker: int
    #: How many items have left the stage in this epoch before the rule was started.
    done: int

    def items(self) -> Iterator[object]:
        """Something for each sample or batch."""

    def lengths(self, key: str | None) -> Iterator[int]:
        """Each sample's length under `key`, or with None the one that all its sequences have."""

    def by_key(self) -> Iterator[Mapping[Any, int]]:
        """The lengths of each sample's sequences."""

    def metadata(self, number: int) -> Sample:
        """The keys of `Source` for a sample that has arrived and not left."""


class Stage(Generic[T]):
    """A step of a pipeline. Iterating over it, and all its public methods, cover the stages before it too."""

    #: The name in saved states and pickles.
    _name: str
    #: What becomes of a long sample, before the rule sees it.
    _cut: Cut | None = None
    #: What the rule yields: a number, a list of numbers, or a list of rows of numbers. None if there is no rule.
    _yields: Literal["items", "batches", "rows"] | None = None
    #: The keys whose values leave in the order in which they came, while their samples change places.
    _staying: Sequence[str] = ("complete_frac",)
    #: The keys that it goes by, and whether it goes by all other sequences too.
    _keys: Sequence[str] = ()
    _every = False
    _shuffles = False
    #: Its part in the latest pass through it.
    _latest: Held | None = None

    def __init__(self, upstream: Iterable[Any] | None, **arguments: Any) -> None:
        from ..pipeline import Pipeline, as_stage

        self._before: list[Stage] = [] if upstream is None else as_stage(upstream, self._name)._stages
        self._arguments = arguments
        self._pipeline: Pipeline = Pipeline(self._stages)

    def _rule(self, arrivals: Arrivals) -> Iterator[Any]:
        raise NotImplementedError

    def _plans(self, batches: bool) -> bool:
        """Whether lengths are enough for it, if it is given `batches` or else samples."""
        return not batches

    def _settings(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        return self._arguments

    def _warning(self, held: Held, epoch: int) -> str | None:
        """What there is to say of a whole epoch."""
        return None

    def _sets(self, key: str) -> bool:
        """Whether it sets `chunk_idx` or `row_idx`."""
        return self._yields == "rows" if key == "row_idx" else bool(self._cut and self._cut.numbers_pieces)

    @property
    def _stages(self) -> list[Stage]:
        return [*self._before, self]

    @property
    def _reader(self) -> Reader:
        return self._stages[0]  # type: ignore[return-value]

    @property
    def _tally(self) -> Tally:
        return self._latest.tally if self._latest else Tally()

    @property
    def epoch(self) -> int:
        """The epoch, from 1. One that shuffles moves on when it is iterated again after a complete pass."""
        return self._pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the whole pipeline give `epoch`, from its start or from where a state loaded for that epoch stands."""
        self._pipeline.set_epoch(check_int(f"{type(self).__name__}.set_epoch", "epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stood when it last gave a batch, in plain numbers, strings, lists and dicts.

        It holds no sample data, and may be asked for at any moment: in a signal handler, or after an exception.
        """
        return self._pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make iterators go on from `state` until one has finished that epoch.

        A state that is refused changes nothing.
        """
        self._pipeline.load_state_dict(state)

    def __iter__(self) -> Iterator[T]:
        from ..pipeline import Claim

        return Claim(self._pipeline, self._pipeline.begin())

    def __len__(self) -> int:
        """The number of items in the whole of the current epoch. It needs `Source(lengths=)`."""
        if not self._pipeline.planned:
            raise TypeError(f"{type(self).__name__} has no len(): {self._pipeline.why_unplanned()}")
        return self._pipeline.length()

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        from ..state.pickles import store_stage

        return store_stage(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        from ..state.old_pickles import restore

        restore(self, attributes)
