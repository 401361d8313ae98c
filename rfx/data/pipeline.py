"""The driver of a chain of stages: its epoch, its state and its passes. This is what loaders are written against.

Where `Source(lengths=)` allows, the stages' rules are applied to the lengths of a whole epoch, which gives a `Deal` of
`Order`s that any process can `read`. From the first stage that has to see the data, they are applied as the data comes.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ._samples import Batch, check_int, never_stopping, progress_in, with_progress
from .drivers.deal import Deal, Planner
from .drivers.flow import warn
from .drivers.inputs import Indexed, Input, Planned, Streamed, check_order, fingerprints_of
from .drivers.orders import Order, OrderReader
from .drivers.passes import FlowingPass, Pass, PlannedPass
from .drivers.pieces import ruler_of
from .stages.base import Stage
from .stages.batcher import Batcher
from .stages.map import Map
from .stages.shard import Shard
from .stages.source import Reader, Source
from .state import migrations, saved
from .state.fingerprints import Fingerprints
from .state.position import Held, Place, Position

__all__ = [
    "Claim",
    "Deal",
    "Fingerprints",
    "Order",
    "Pass",
    "Pipeline",
    "PlannedPass",
    "Position",
    "check_int",
    "never_stopping",
    "pipeline_of",
    "progress_in",
    "with_progress",
]

#: Tells which of two calls of `set_epoch` came later.
_CLOCK = itertools.count(1)


def as_stage(batches: Iterable[Any], owner: str) -> Stage:
    if not isinstance(batches, Stage):
        return Reader(batches, owner)
    if type(batches).__iter__ is not Stage.__iter__:
        raise TypeError(
            f"{owner}: it would bypass the __iter__ of {type(batches).__name__}. Do that step in a Map, or in an "
            "iterable of your own that holds the stage."
        )
    return batches


def pipeline_of(batches: Iterable[Any], owner: str) -> Pipeline:
    """The pipeline that ends with this stage, or one that reads this iterable. Errors name `owner`."""
    return as_stage(batches, owner)._pipeline


class Pipeline:
    """Each stage has one, for when it is the last. So pipelines that share stages share no epoch and no position."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages, self._reader = stages, stages[0]._reader
        self._num_planned = _num_planned(stages)
        #: Whether all stages work on lengths alone.
        self.planned = self._num_planned == len(stages)
        if self.planned and self._reader._lengths:
            self._reader._lengths.check_keys(stages[-1]._name, stages[-1]._keys)
        self.shuffles = any(stage._shuffles for stage in stages)
        #: Whether stages follow a Shard, so that a rank does not know the batches of the others.
        self.shards_early = any(isinstance(stage, Shard) for stage in stages[:-1])
        #: Why its epochs cannot be fitted to one number of steps, if so.
        self.uneven: str | None = None
        if any(isinstance(stage, Batcher) and stage._goes_by_epoch() for stage in stages):
            self.uneven = "a limit of its Batcher depends on the epoch"
        elif self.shards_early and self.shuffles:
            self.uneven = "it shuffles, and its Shard is not the last stage"
        #: The rank and the world size of its Shard.
        self.shard = next(((each._rank, each._world_size) for each in stages if isinstance(each, Shard)), None)
        self._epoch = 1
        #: Whether an epoch was set since the last pass began or the last state was loaded.
        self.epoch_was_set = False
        #: When this pipeline was last told an epoch, and which. Later stages follow that, unless they were told later.
        self._told, self._heard = (0, 1), 0
        #: The loaded position, the latest pass, and why that does not tell where the pipeline stands.
        self._loaded: Position | None = None
        self._pass: Pass | None = None
        self._refusal: str | None = None
        self._claim: Callable[[], Claim | None] = lambda: None
        #: The pipeline that has last read this one's stages as a part of its own.
        self._later: Callable[[], Pipeline | None] = lambda: None
        self._planners: dict[bool, Planner] = {}
        #: JSON data of a loader's, which is saved and loaded with the state.
        self.note: Any = None
        self._probed: tuple[int, Fingerprints] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        from .state.pickles import stored

        return stored("Pipeline", self.stages[-1])

    @property
    def dataset(self) -> Any:
        return self._reader._dataset

    def why_unplanned(self) -> str:
        if self._reader._lengths is None:
            return "the number of batches depends on the samples' lengths. Start it with Source(dataset, lengths=...)."
        return (
            f"its {self.stages[max(self._num_planned, 1)]._name} has to see the samples themselves, so lengths "
            "cannot tell what it yields. Do that step in the dataset or in collate_fn."
        )

    def shares(self, num_workers: int) -> list[int] | None:
        """How many samples each worker reads, if each reports progress through its own share."""
        if self._num_planned or not isinstance(self._reader, Source):
            return None
        return [len(range(worker, self._reader._length() or 0, num_workers)) for worker in range(num_workers)]

    @property
    def epoch(self) -> int:
        if self._pass is None or self._pass.complete:
            self._follow()
        return self._epoch

    @property
    def resuming(self) -> bool:
        """Whether passes start at a loaded position. They do until one is complete, or another epoch is set."""
        return self._loaded is not None and not (self._pass and self._pass.complete)

    @property
    def complete(self) -> bool:
        """Whether the latest pass, or the one whose state was loaded, has delivered the last batch of the epoch."""
        return bool((self._pass and self._pass.complete) or (self._loaded and self._loaded.ended))

    @property
    def latest(self) -> Pass | None:
        """The pass that `state_dict` reports on, unless an epoch was set or a state loaded since."""
        return self._pass

    def set_epoch(self, epoch: int) -> None:
        """The epoch of a loaded state keeps its position. Any other starts afresh."""
        self._enter(epoch)
        self._told = next(_CLOCK), epoch
        self._heard = self._told[0]

    def offer_epoch(self, epoch: int) -> None:
        """Follow a pipeline that reads this one through an iterable, unless the user sets this one's epochs."""
        if not any(stage._pipeline._told[0] for stage in self.stages):
            self._enter(epoch)

    def _enter(self, epoch: int) -> None:
        if not self.resuming or epoch != self._epoch:
            self._loaded = None
        self._epoch, self._pass, self._refusal, self.epoch_was_set = epoch, None, None, True

    def _follow(self) -> None:
        time, epoch = max(stage._pipeline._told for stage in self.stages)
        if time > self._heard and not self.resuming:
            self._heard = time
            self._enter(epoch)

    def begin(
        self,
        *,
        rank: int = 0,
        ranks: int = 1,
        steps: int | None = None,
        worker: tuple[int, int] = (0, 1),
        around_stream: Callable[[Any], Iterable[Any]] | None = None,
    ) -> Any:
        """Start the pass that `state_dict` reports on. One that shuffles moves on if the last pass was complete.

        With lengths it gives the batches of `rank`, out of an epoch of so many `steps`, or of as few as hold it.
        Without, it takes the share of `worker`, an `(index, count)`, and reads a stream through `around_stream`.
        """
        start = self.next_start()
        if start.workers is not None:
            raise ValueError(
                "The loaded state was saved within an epoch by a loader with workers. The batches depend on their "
                "number, so resume it in such a loader."
            )
        if start.worker != worker:
            if start.started:
                raise ValueError(f"The loaded state is that of worker {start.worker}, but this pass is of {worker}.")
            start = replace(start, worker=worker)
        run: Pass
        if self.planned:
            rank, ranks = (0, 1) if self.shard else (rank, ranks)  # what a Shard divides is not divided again
            deal = self._planner(start).deal_at(start, ranks, steps)
            self._announce(deal, start)
            run = PlannedPass(start, deal, rank, self.read)
        else:
            stages = migrations.under_old_defaults(self.stages) if start.old_defaults else self.stages
            open_input = partial(self._input, around_stream)
            run = FlowingPass(start, stages, max(self._num_planned, 1), open_input, self.labelled)
        self.report_on(run)
        return run

    def next_start(self) -> Position:
        """Where the next pass starts. A pipeline that shuffles moves on if the last pass was complete."""
        self._follow()
        self._check_earlier_stages()
        if self._pass and self._pass.complete:
            if self.shuffles and self.shard and self.shard[1] > 1:
                raise ValueError(
                    f"Shard: epoch {self._epoch} is complete. A shuffling pipeline of several ranks does not move on "
                    "by itself, since an extra pass on one rank would lose samples. Call set_epoch() before each pass."
                )
            self._enter(self._epoch + self.shuffles)
        return self._loaded or self._fresh()

    def _check_earlier_stages(self) -> None:
        for earlier in (stage._pipeline for stage in self.stages[:-1] if not stage._pipeline._pass):
            earlier._later = weakref.ref(self)
            if earlier._loaded and earlier._loaded.started and earlier._told[0] > self._told[0]:
                raise earlier._not_last("load_state_dict", self)

    def _not_last(self, method: str, later: Pipeline) -> ValueError:
        return ValueError(
            f"{self._caller(method)}: it is read by a later stage, which alone has the position. "
            f"Save and load on the last stage, which is a {type(later.stages[-1]).__name__}."
        )

    def report_on(self, run: Pass) -> None:
        """Make `run` the pass whose position `state_dict` gives."""
        self._pass, self._refusal, self.epoch_was_set = run, None, False

    def at(self, epoch: int) -> Pipeline:
        """Another pipeline of the same stages, at the start of `epoch`. It shares no position with this one."""
        other = Pipeline(self.stages)
        other.set_epoch(epoch)
        return other

    def _fresh(self) -> Position:
        return Position(self.epoch, [Place()] * len(self.stages))

    def _input(self, around_stream: Any, start: Position) -> Input:
        if self._num_planned:
            deal = self._planner(start).deal(start.epoch, 1, None)
            self._announce(deal, start)
            return Planned(self._reader, start, deal, self._orders)
        return Indexed(self._reader, start) if self._reader._indexed else Streamed(self._reader, start, around_stream)

    def _announce(self, deal: Deal, start: Position) -> None:
        """A planned pass has the counts and gives the warnings of its whole epoch at once."""
        self._reader._open(start.epoch)
        if start.fingerprints and not start.ended:
            check_order(self._reader, start.fingerprints, self._probes())
        for stage, tally in zip(self.stages, deal.tallies):
            stage._latest = Held(Place(tally=tally))
            warn(stage, stage._latest, start.epoch)

    def _planner(self, position: Position | None) -> Planner:
        old_defaults = bool(position and position.old_defaults)
        if old_defaults not in self._planners:
            stages = migrations.under_old_defaults(self.stages) if old_defaults else self.stages
            self._planners = {old_defaults: Planner(stages[: self._num_planned], self.shuffles)}
        return self._planners[old_defaults]

    def steps(self, ranks: int = 1) -> int:
        """A number of steps to which every epoch can be fitted. A Shard's own number of ranks wins."""
        return self._planner(self._loaded).steps(1 if self.shard else ranks)

    def length(self) -> int:
        """The number of steps in the whole of the current epoch."""
        epoch = self.epoch
        return self._planner(self._loaded).deal(epoch, 1, None).steps

    @cached_property
    def _orders(self) -> OrderReader:
        return OrderReader(self.stages[: self._num_planned])

    def read(self, order: Order) -> Any:
        """The batch that an order of this pipeline, or of a copy of it, stands for."""
        return self.labelled(never_stopping(self._orders.read, order))

    @cached_property
    def _batcher(self) -> Stage | None:
        """The stage that made the batches, unless a Map has changed them since."""
        makers = [stage for stage in self.stages if isinstance(stage, Map) or stage._yields in ("batches", "rows")]
        return makers[-1] if makers and not isinstance(makers[-1], Map) else None

    def labelled(self, value: Any) -> Any:
        """A batch with what `collate` has to know of it. Anything else stays as it is."""
        batcher = self._batcher
        if batcher is None or not isinstance(value, list):
            return value
        batch = value if isinstance(value, Batch) else Batch(value)
        batch.time_axes = self._reader._time_axes
        if isinstance(batcher, Batcher):
            batch.batch_size = budget = batcher._limits.batch_size
            if callable(budget):  # of a schedule, only what was counted is known to be within it
                ruler = ruler_of(batcher)
                batch.batch_size = batcher._frames([ruler.lengths(sample, 0) for sample in batch])
        return batch

    def refuse_state(self, reason: str) -> None:
        """Until the next pass, epoch or loaded state, `state_dict` raises a ValueError with this reason."""
        self._refusal = reason

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass stood at its last delivery."""
        if self._refusal:
            raise ValueError(f"{self._caller('state_dict')}: {self._refusal}")
        if not (self._pass or self._loaded) and (later := self._later()) and later._pass and not later.complete:
            raise self._not_last("state_dict", later)
        fresh = self._fresh()  # first, since an earlier stage may have been told another epoch
        return self.state_of(self._pass.position() if self._pass else self._loaded or fresh)

    def state_of(self, snapshot: Position) -> dict[str, Any]:
        """The state for what a pass's `snapshot` gave."""
        lengths = self._reader._lengths
        if self._num_planned and lengths and not lengths.tell_the_order and snapshot.started and not snapshot.ended:
            if self._probed is None or self._probed[0] != snapshot.epoch:
                self._probed = snapshot.epoch, snapshot.fingerprints or fingerprints_of(self._reader, self._probes())
            snapshot = replace(snapshot, fingerprints=self._probed[1])
        return saved.save(replace(snapshot, note=self.note), self.stages)

    def _probes(self) -> dict[int, int]:
        """The samples by which to know a planned dataset, if its lengths say too little of its order."""
        count = self._reader._length() or 0
        return dict(enumerate(range(0, count, count // 6 + 1)))

    def load_state_dict(self, state: Mapping[str, Any], *, worker: tuple[int, int] = (0, 1)) -> None:
        position = self.position_in(state, worker=worker)
        self.set_epoch(position.epoch)
        self._loaded, self.epoch_was_set, self.note = position, False, position.note

    def restore(self, epoch: int, loaded: Position | None, latest: Pass | None) -> None:
        """For unpickling."""
        self._epoch, self._loaded, self._pass, self._heard = epoch, loaded, latest, next(_CLOCK)

    def position_in(self, state: Mapping[str, Any], *, worker: tuple[int, int] = (0, 1)) -> Position:
        """What a state of any format says. It refuses what `load_state_dict` would, and changes nothing."""
        return saved.load(self._caller("load_state_dict"), state, self, worker)

    def _caller(self, method: str) -> str:
        return f"{type(self.stages[-1]).__name__}.{method}"


class Claim(Iterator[Any]):
    """A pass, as long as the user's iterator lives. It keeps a look at one batch in mid-epoch from moving the state.

    A newer pass is reported on in its place until this one gives another batch, or until that look is dropped.
    """

    def __init__(self, pipeline: Pipeline, run: Pass) -> None:
        self._pipeline, self._run, self._count = pipeline, run, 0
        self._loaded, self._heard = pipeline._loaded, pipeline._heard
        self._earlier, pipeline._claim = pipeline._claim, weakref.ref(self)

    def __next__(self) -> Any:
        self.count_batch()
        return next(self._run)

    def count_batch(self) -> None:
        self._count += 1
        if self._pipeline._pass is not self._run:
            self._renew()

    def _renew(self) -> None:
        pipeline = self._pipeline
        if pipeline._heard == self._heard and not self._run.complete:  # no epoch was set, and no state loaded
            pipeline._epoch, pipeline._loaded, pipeline._claim = self._run.epoch, self._loaded, weakref.ref(self)
            pipeline.report_on(self._run)

    def __del__(self) -> None:
        is_look = self._count <= 1 and self._pipeline._pass is self._run and not self._run.complete
        if is_look and (earlier := self._earlier()):
            earlier._renew()


def _num_planned(stages: list[Stage]) -> int:
    """How many stages, from the first, work on lengths alone."""
    if stages[0]._reader._lengths is None:
        return 0
    batches = mixed = False
    for number, stage in enumerate(stages[1:], 1):
        if mixed or not stage._plans(batches):
            return number if number > 1 else 0
        mixed = isinstance(stage, Shard) and stage._drop is False and not batches  # an empty batch among samples
        batches = batches or stage._yields in ("batches", "rows")
    return len(stages)
