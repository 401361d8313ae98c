"""The loader for a pipeline without lengths, which has to read the samples to make its batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

from torch.utils.data import IterableDataset

from rfx.data.pipeline import Pipeline

from . import states
from .base import Batch, Loader, Run
from .epochs import Epochs
from .states import Saved
from .steps import Step, collated, on_the_host
from .workers import Merged, Position, Shares

_ADVICE = "Save and load the loader's state instead."


class Streaming(IterableDataset):
    """The loader's `dataset`. It holds what must outlive a loader that Lightning builds anew."""

    def __init__(self, pipeline: Pipeline, collate_fn: Callable[[Any], Any], every: int) -> None:
        self.pipeline, self.collate_fn, self.epochs = pipeline, collate_fn, Epochs(pipeline)
        #: How many batches a worker makes between two snapshots.
        self.every = every
        self.loaded: Saved | None = None
        self.latest: _InWorkers | None = None

    def __iter__(self) -> NoReturn:
        raise ValueError(
            f"data_loader: accelerate can rebuild only a loader with a len(), and {self.pipeline.why_unplanned()} "
            "Or keep this loader out of prepare() and skip_first_batches(), and resume it by its own state."
        )

    def set_epoch(self, epoch: int) -> None:
        """Only a loader that accelerate has built calls this."""
        iter(self)

    def waiting(self) -> Saved | None:
        """The loader's state that the next pass goes on from."""
        valid = self.loaded and self.pipeline.resuming and self.loaded.epoch == self.pipeline.epoch
        return self.loaded if valid else None

    def reached(self) -> Saved | None:
        """Where the latest pass stands, if workers run it."""
        return self.latest.saved() if self.latest and self.latest.is_current() else None

    def saved_states(self) -> list[Any]:
        """What a pickle needs beyond the pipeline's."""
        return [saved and states.written(saved, self.pipeline) for saved in (self.waiting(), self.reached())]

    def restore_states(self, saved: list[Any], num_workers: int) -> None:
        self.restore(*(state and states.read(state, self.pipeline, num_workers) for state in saved))

    def restore(self, loaded: Saved | None, reached: Saved | None) -> None:
        pipeline, self.loaded = self.pipeline, loaded
        if reached:
            self.latest = _InWorkers(pipeline, pipeline.latest or pipeline.begin(), reached.workers)
            if reached.part == "end":
                self.latest.finish()


class StreamedLoader(Loader[Batch]):
    dataset: Streaming

    def __init__(self, dataset: Streaming, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.sampler.set_epoch = dataset.epochs.set_by_trainer  # type: ignore[attr-defined]  # where Lightning looks

    def __len__(self) -> int:
        raise TypeError(f"data_loader: this loader has no len(): {self.dataset.pipeline.why_unplanned()}")

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self._adopt_the_pipelines_state()
        return super().__iter__()

    def _adopt_the_pipelines_state(self) -> None:
        pipeline = self.dataset.pipeline
        if self.num_workers and pipeline.resuming and not self.dataset.waiting():
            if (saved := states.of_pipeline(pipeline)).part == "within":
                raise ValueError(f"data_loader: workers cannot go on from a state loaded into the pipeline. {_ADVICE}")
            self.dataset.loaded = saved

    def _save(self) -> dict[str, Any]:
        pipeline = self.dataset.pipeline
        saved = self.dataset.reached() if pipeline.latest else self.dataset.waiting()
        return states.written(saved or states.of_pipeline(pipeline), pipeline)

    def _load(self, state: Mapping[str, Any]) -> bool:
        saved = states.read(state, self.dataset.pipeline, self.num_workers)
        self.dataset.pipeline.load_state_dict(saved.pipeline)
        self.dataset.loaded, self.dataset.latest = saved, None
        return saved.part == "end"

    def _begin(self) -> tuple[Run, Iterator[Step]]:
        self._adopt_the_pipelines_state()
        pipeline, waiting = self.dataset.pipeline, self.dataset.waiting()
        run, ended = pipeline.begin(), bool(waiting and waiting.part == "end")
        if not self.num_workers and not ended:
            return run, self._in_process(run.fetch)
        start = waiting and waiting.workers or Position.start(self.num_workers)
        self.dataset.latest = _InWorkers(pipeline, run, start)
        # Persistent workers cannot be told a position, so a resumed pass has workers of its own.
        return self.dataset.latest, iter(()) if ended else self._in_workers(start, keep=not waiting)

    def _look(self) -> Iterator[Step]:
        if self.num_workers:
            return self._in_workers(Position.start(self.num_workers), keep=False)
        batches = self.dataset.pipeline.peek()
        return self._in_process(lambda: (next(batches), None))

    def _in_process(self, fetch: Callable[[], tuple[Any, Any]]) -> Iterator[Step]:
        with on_the_host():
            return iter(self._private(_Fetching(fetch, partial(collated, self.dataset.collate_fn)), keep=False))

    def _in_workers(self, start: Position, *, keep: bool) -> Iterator[Step]:
        pipeline = self.dataset.pipeline
        start = start._replace(states=states.of_workers(start, pipeline))
        loader = self._private(Shares(pipeline, self.dataset.collate_fn, self.dataset.every, start), keep=keep)
        loader.dataset.epoch.fill_(pipeline.epoch)
        with on_the_host():
            return Merged(iter(loader), start, pipeline.shares(self.num_workers))


class _Fetching(IterableDataset):
    def __init__(self, fetch: Callable[[], tuple[Any, Any]], collate: Callable[[Any], Any]) -> None:
        self._fetch, self._collate = fetch, collate

    def __iter__(self) -> _Fetching:
        return self

    def __next__(self) -> Step:
        batch, mark = self._fetch()
        return Step(self._collate(batch), mark)


class _InWorkers:
    """The position of a pass that workers run. The pipeline's own pass learns only of its end."""

    def __init__(self, pipeline: Pipeline, run: Any, start: Position | None) -> None:
        pipeline.refuse_state(f"this pipeline runs in loader workers. {_ADVICE}")
        self._pipeline, self._run, self._position = pipeline, run, start
        self.epoch: int = run.epoch

    def is_current(self) -> bool:
        return self._pipeline.latest is self._run

    def mark(self) -> Position | None:
        return self._position

    def deliver(self, mark: Position) -> None:
        self._position = mark

    def finish(self) -> None:
        self._run.finish()

    def saved(self) -> Saved:
        position, start = self._position, self._pipeline.start_state()
        if self._pipeline.complete:
            return Saved(self.epoch, "end", start)
        if position and (position.since or any(position.states)):
            return Saved(self.epoch, "within", start, position)
        return Saved(self.epoch, "start", start)
