"""A torch DataLoader over an `rfx.data` pipeline. Without lengths, each worker runs the pipeline on its share."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rfx
from rfx.data import collate
from rfx.data._items import batch_progress, stamp
from rfx.data._stage import Reader, Stage
from rfx.data._state import Mark, Pass

from . import _loader_callers as callers
from ._hooks import pin_nest
from ._loader_base import Batch, checked_epoch, collated, on_the_host, warn_unless_sharded
from ._loader_planned import PlannedLoader, planned_loader
from ._loader_streams import WholeStream


@overload
def data_loader(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], Batch], stateful: bool = False, **options: Any
) -> Loader[Batch] | PlannedLoader[Batch]: ...
@overload
def data_loader(
    batches: Iterable[Any], *, stateful: bool = False, **options: Any
) -> Loader[rfx.TensorDict] | PlannedLoader[rfx.TensorDict]: ...
def data_loader(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], Any] = collate, stateful: bool = False, **options: Any
) -> Loader | PlannedLoader:
    """A `DataLoader` that yields the batches of a pipeline as TensorDicts on torch. It has `epoch` and `set_epoch`.

    `options` go to the DataLoader: `num_workers`, `persistent_workers`, `pin_memory` and so on.

    With `Source(lengths=)`, the workers only read and collate. The loader then has `len()`, `state_dict()` and
    `load_state_dict()`, and suits the Hugging Face Trainer, Lightning and accelerate. Without lengths, each worker runs
    the pipeline over every `num_workers`-th sample, so which samples share a batch depends on their number.
    `stateful=True` then gives torchdata's `StatefulDataLoader`, whose `state_dict()` covers the workers too.

    >>> from rfx.data import Batcher, Source
    >>> loader = data_loader(Batcher(Source([{"x": [1, 2]}, {"x": [3]}]), max_seqs=2))
    >>> [batch["x"].raw_tensor.tolist() for batch in loader]
    [[[1, 2], [3, 0]]]
    """
    for name in ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"):
        if name in options:
            raise TypeError(f"data_loader: {name} has no meaning here. The pipeline orders and batches the samples.")
    pipeline = batches if isinstance(batches, Stage) else Reader(batches, "data_loader")
    if pipeline._is_planned():
        if stateful:
            options.pop("snapshot_every_n_steps", None)
        return planned_loader(pipeline, collate_fn, options)
    _check_workers(pipeline._reader._dataset, options.get("num_workers", 0))
    cls: type[Loader] = Loader
    if stateful:
        from ._loader_stateful import StatefulLoader

        cls = StatefulLoader
    loader = cls(_Steps(pipeline, collate_fn), batch_size=None, collate_fn=_unchanged, **options)
    loader.sampler.set_epoch = loader.dataset.set_trainers_epoch  # type: ignore[attr-defined]  # where Lightning looks
    return loader


def _check_workers(dataset: Any, num_workers: int) -> None:
    if num_workers > 0 and isinstance(dataset, Iterator):
        raise ValueError(
            f"data_loader: workers cannot share a {type(dataset).__name__}, which can be read only once. "
            "Start the pipeline from a sequence or an object whose __iter__ starts afresh, or use num_workers=0."
        )
    if num_workers > 1 and isinstance(dataset, IterableDataset):
        raise ValueError(
            f"data_loader: {type(dataset).__name__} is an IterableDataset, which may split itself among workers. "
            "Splitting it again would lose samples. Use num_workers=1, or a dataset that can be indexed."
        )


def _unchanged(step: Any) -> Any:
    return step


@dataclass
class _Step:
    """A batch on its way from a worker, with that worker's own progress."""

    worker: int
    progress: float | None
    batch: Any = None
    #: Set in the step without a batch by which each of several workers begins.
    fingerprints: Sequence[int] | None = None
    #: Set without workers: where the pipeline stands once this batch is delivered.
    mark: Mark | None = None

    def pin_memory(self) -> _Step:
        if isinstance(self.batch, rfx.TensorDict):
            self.batch = self.batch.pin_memory()
        else:
            self.batch = pin_nest(self.batch)
        return self


class _Steps(IterableDataset):
    """What each worker runs."""

    def __init__(self, pipeline: Stage, collate_fn: Callable[[Any], Any]) -> None:
        self.pipeline, self.collate_fn = pipeline, collate_fn
        # Persistent workers keep their copy of the pipeline, so the epoch reaches them through shared memory.
        self.epoch = _shared(pipeline.epoch)
        self._opened = self._loaded = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.epoch.is_shared():
            self.epoch = _shared(int(self.epoch))

    def set_trainers_epoch(self, epoch: int) -> None:
        """`epoch` counts from 0. A pass of that epoch may have begun already, and goes on."""
        warn_unless_sharded(self.pipeline)
        if checked_epoch(epoch) + 1 != self.pipeline.epoch:
            self.pipeline.set_epoch(epoch + 1)

    def _join(self) -> tuple[int, int]:
        if info := get_worker_info():
            self.pipeline._worker = (info.id, info.num_workers)
        return self.pipeline._worker

    def __iter__(self) -> Iterator[_Step]:
        if callers.in_accelerate_loader():
            raise ValueError(
                f"data_loader: accelerate can rebuild only a loader with a len(), and {self.pipeline._why_unplanned()} "
                "Or keep this loader out of prepare(), and resume it by its own state."
            )
        worker, num_workers = self._join()
        self.pipeline._enter(int(self.epoch))
        self._opened = num_workers == 1 or (self._loaded and self._opened)
        self._loaded = False
        stream = self.pipeline._reader._around_stream = WholeStream() if num_workers > 1 else None
        return self._steps(self.pipeline._begin(), worker, stream.fingerprints if stream else [])

    def _steps(self, current: Pass, worker: int, fingerprints: list[int]) -> Iterator[_Step]:
        batches, in_worker = self.pipeline._marked(current), get_worker_info() is not None
        if not self._opened:
            # Before any batch, each worker tells whether it has one. One without would keep the progress below 1.
            first, self._opened = list(itertools.islice(batches, 1)), True
            yield _Step(worker, None if first else 1.0, fingerprints=list(fingerprints))
            batches = itertools.chain(first, batches)
        for batch, mark in batches:
            step = _Step(worker, batch_progress(batch), collated(self.collate_fn, batch))
            if in_worker:  # torchdata sends the state along with the step
                current.delivered = mark
            else:
                step.mark = mark
            yield step
        current.delivered = current.mark()

    def state_dict(self) -> dict[str, Any]:
        return {"opened": self._opened, "pipeline": self.pipeline.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._join()
        self.pipeline.load_state_dict(state["pipeline"])
        self._opened, self._loaded = state["opened"], True


def _shared(epoch: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(epoch, device="cpu").share_memory_()


class Position(NamedTuple):
    """Where a loader stands within an epoch."""

    progress: tuple[float, ...]
    ended: bool = False
    #: torchdata's state of the workers.
    workers: Mapping[str, Any] | None = None


@dataclass
class Run:
    """One pass of a loader. `position` is replaced at one stroke, just before each batch is delivered."""

    epoch: int
    position: Position


class Loader(DataLoader[Batch]):
    """What `data_loader` returns for a pipeline without lengths."""

    dataset: _Steps
    _run: Run | None = None

    if TYPE_CHECKING:  # no type tells whether a pipeline has lengths, and trainers look for these at run time

        def state_dict(self) -> dict[str, Any]: ...
        def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    @property
    def epoch(self) -> int:
        """The epoch that iterating gives, from 1."""
        return self.dataset.pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the pipeline's epoch. The Trainer of transformers, which counts from 0, gets the one after."""
        if by_trainer := callers.is_trainer():
            warn_unless_sharded(self.dataset.pipeline)
        self.dataset.pipeline._enter(checked_epoch(epoch) + by_trainer)
        self._run = None

    def __len__(self) -> int:
        raise TypeError(f"data_loader: this loader has no len(): {self.dataset.pipeline._why_unplanned()}")

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if (epoch := callers.lightning_first_epoch()) is not None:
            self.dataset.set_trainers_epoch(epoch)
        return self._start(self._first_position())

    def _first_position(self) -> Position:
        return Position((0.0,) * max(self.num_workers, 1))

    def _workers_state(self, steps: Any) -> Mapping[str, Any] | None:
        return None

    def _start(self, position: Position) -> Iterator[Any]:
        pipeline = self.dataset.pipeline
        if self.num_workers > 0:
            advice = "Pass stateful=True to data_loader, and save and load the loader's state."
            if (loaded := pipeline._loaded()) and loaded.states[0].count:
                raise ValueError(f"data_loader: workers cannot go on from a state loaded into the pipeline. {advice}")
            pipeline._pass = pipeline._fresh()
            pipeline._pass.started, pipeline._pass.unknown = True, f"this pipeline runs in loader workers. {advice}"
        self.dataset.epoch.fill_(self.epoch)
        run = self._run = Run(self.epoch, position)
        self._started()
        if position.ended:
            return iter(())
        with on_the_host():
            steps = super().__iter__()
        assert pipeline._pass
        return self._batches(steps, run, pipeline._pass, callers.lightning_fetches_ahead())

    def _started(self) -> None:
        """Called once `_run` stands for the new pass."""

    def _batches(self, steps: Iterator[_Step], run: Run, current: Pass, lagging: bool) -> Iterator[Any]:
        """If `lagging`, the caller keeps one batch in hand, which counts as delivered when it takes the next."""
        progress, fingerprints = list(run.position.progress), []
        shares = self.dataset.pipeline._reader._shares(len(progress))
        shares = None if self.dataset.pipeline._num_planned() else shares
        in_hand = run.position, current.delivered
        for step in steps:
            if step.progress is not None and (shares or step.fingerprints is None):
                progress[step.worker] = step.progress
            if step.fingerprints is not None:
                fingerprints.append(step.fingerprints)
                if len(fingerprints) == len(progress):
                    _compare(fingerprints)
                continue
            batch = step.batch
            if len(progress) > 1 and step.progress is not None and isinstance(batch, rfx.TensorDict):
                total = sum(p * n for p, n in zip(progress, shares)) / sum(shares) if shares else max(progress)
                batch = stamp(batch, [{"complete_frac": total}])
            reached = Position(tuple(progress), False, self._workers_state(steps)), step.mark
            run.position, current.delivered = in_hand if lagging else reached
            in_hand = reached
            yield batch
        run.position = Position(tuple(progress), ended=True)


def _compare(fingerprints: Sequence[Sequence[int]]) -> None:
    if any(len(set(each)) > 1 for each in zip(*fingerprints)):
        warnings.warn(
            "data_loader: the workers see different samples at the same place in the stream. If its order differs "
            "among them, samples are lost and repeated. Seed it by the epoch alone, or use num_workers=1.",
            stacklevel=1,
        )
