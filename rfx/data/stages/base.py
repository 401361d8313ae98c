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
        """The current epoch, counted from 1.

        The order depends only on the seeds and the epoch. A pipeline shuffles if it has `shuffle=True`, a
        `ShuffleBuffer` or a shuffled Hugging Face stream. Without `set_epoch`, iterating again after a complete pass
        gives:

        - the next epoch, if the pipeline shuffles. Until then, this attribute and the state name the finished one;
        - an error, if it also has a `Shard` of several ranks, since an extra pass on one rank would put the ranks in
          different epochs;
        - the same epoch, if it does not shuffle.

        A pass that you break off does not count, so `next(iter(batches))` only looks at the first batch. Pipelines that
        share a `Source` each have their own epoch and position.
        """
        return self._pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch for this stage and all before it. A dataset that has a `set_epoch` is told too.

        The epoch of a loaded state keeps its position. Any other starts from its beginning.
        """
        self._pipeline.set_epoch(check_int(f"{type(self).__name__}.set_epoch", "epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that your loop received, for `load_state_dict`.

        Ask the object that you iterate over, which is the last stage or a torch loader. An earlier stage has no
        position, and says so. You may ask at any moment, also in a signal handler or after an exception. A batch that
        was received counts as done, even if the model has not learnt from it yet.

        A look with `next(iter(batches))` in the middle of an epoch does not move the state. A longer pass, such as an
        evaluation, does so until your loop takes its next batch. So save before it, or give it a pipeline of its own.

        The state has the positions of the buffered samples, never their data, in numbers, strings, lists and dicts. It
        passes through JSON, `torch.load` and `torch.distributed.checkpoint`, which takes a pipeline or a loader as it
        is: `dcp.save({"data": batches}, ...)`. Stages and loaders can also be pickled, if their dataset and functions
        can. A new pass over such a copy starts the epoch again, as one over the original does, so resume from a state.

        >>> from rfx.data import Batcher, Source
        >>> def pipeline():
        ...     return Batcher(Source([{"x": [n]} for n in range(6)], shuffle=True), max_seqs=2)
        >>> batches, resumed = pipeline(), pipeline()
        >>> running = iter(batches)
        >>> first = next(running)
        >>> resumed.load_state_dict(batches.state_dict())
        >>> list(resumed) == list(running)
        True
        """
        return self._pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from the state of a pipeline that was built in the same way: the next pass is the rest of that epoch.

        The position is kept until a pass has finished the epoch, or another epoch is set. The state of a finished epoch
        gives one empty pass, and a pipeline that shuffles then moves on. The number of ranks may change: see `Shard`.

        | The input | What resuming reads again |
        |---|---|
        | a dataset with `Source(lengths=...)` | no batch that was delivered |
        | a dataset that can be indexed | the samples that were waiting in buffers, and a few to check the order |
        | a stream | everything from its start |

        Loading refuses a state that was edited, or saved with other stages, settings or `lengths`, or for a dataset of
        another length. Nothing changes then. Functions are not compared.

        A dataset in another order, or a stream that shuffles itself without a fixed seed, is refused before the first
        batch. For that, a state has checksums of about ten samples: the first six, ever fewer later ones, and one of
        the last 256 that were read. With `lengths` it relies on those, or on six samples if most lengths are equal. A
        change that misses all of these, such as two samples swapped, goes unnoticed. Random augmentation does not count
        as another order, but a stream needs one key that tells its samples apart and stays the same, such as a
        `seq_tag`, a label or the length.

        States and pickles of earlier versions load too, and give the samples that the run had not seen. They have no
        checksums of samples. In those versions `Shard` and `BucketBatcher` dropped samples by default. A `Shard` that
        is the last stage now delivers the whole rest of the epoch. Any other, and a `BucketBatcher`, warn and drop as
        before until that epoch ends.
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
