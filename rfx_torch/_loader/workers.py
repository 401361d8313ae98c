"""A pipeline without lengths in loader workers: each runs it on its share, and the main process merges the batches."""

from __future__ import annotations

import copy
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

import rfx
from rfx.data.pipeline import Fingerprints, Pipeline, progress_in, with_progress

from .._hooks import WorkerInfo, set_worker_info
from .steps import Step, collated

_FAILED = -1
_PROBES = 6
_NOT_AS_BEFORE = (
    "data_loader: the batches since the workers' last saved state do not come out as they did before, so the position "
    "is lost. If the lengths of samples are random, pass stateful=True, and no snapshot_every_n_steps. For now, start "
    "another epoch with set_epoch()."
)
_STOPPED = "data_loader: a worker could not go on after its error, so the rest of its share of this epoch is missing."


class Position(NamedTuple):
    """Where the workers stand: at a moment for which all have sent their state, and some steps beyond."""

    progress: tuple[float, ...]
    #: Each worker's state or snapshot at that moment. None is the start of the epoch.
    states: tuple[Any, ...]
    #: Whose batch came next.
    turn: int = 0
    #: A digest of each later step, or None if that is not known. A resumed pass makes these again, and compares.
    since: tuple[int | None, ...] = ()

    @classmethod
    def start(cls, num_workers: int) -> Position:
        return cls((0.0,) * num_workers, (None,) * num_workers)


@dataclass
class Report(Step):
    """What a worker sends. Its `mark` is a snapshot, if one was due. The first and the last have no batch."""

    worker: int
    progress: float | None = None
    #: Of the batch, if there is one.
    digest: int | None = None
    #: In the first: how this worker's input begins.
    prints: Fingerprints | None = None


class Shares(IterableDataset):
    """The dataset of the private DataLoader."""

    def __init__(self, pipeline: Pipeline, collate_fn: Callable[[Any], Any], every: int, start: Position) -> None:
        self.pipeline, self.collate_fn, self.every, self.start = pipeline, collate_fn, every, start
        # Persistent workers keep their copy of the pipeline, so the epoch reaches them through shared memory.
        with torch.inference_mode(False):
            self.epoch = torch.tensor(pipeline.epoch, device="cpu").share_memory_()

    def __iter__(self) -> Iterator[Report]:
        return _Share(self)


class _Share:
    """What one worker runs."""

    def __init__(self, shares: Shares) -> None:
        info, pipeline = get_worker_info(), shares.pipeline
        assert info is not None
        # torch asks its worker 0 first, so that one takes the share whose turn it is.
        self._index = (info.id + shares.start.turn) % info.num_workers
        self._shares, self._several = shares, info.num_workers > 1
        self._prints, self._is_stream = Fingerprints(), False
        self._ahead: list[Any] | None = None
        self._turns, self._ended = 0, False
        worker, state = (self._index, info.num_workers), shares.start.states[self._index]
        if state is None:
            pipeline.restart(int(shares.epoch))
        else:
            pipeline.load_state_dict(state, worker=worker)
        self._run = pipeline.begin(worker=worker, around_stream=self._whole if self._several else None)

    def __iter__(self) -> _Share:
        return self

    def __next__(self) -> Report:
        if self._ahead is None:
            self._ahead = []
            return self._opening()
        if self._ended:
            raise StopIteration
        due, self._turns = self._turns % self._shares.every == 0, self._turns + 1
        fetched = self._ahead.pop() if self._ahead else self._fetch()
        if isinstance(fetched, StopIteration):
            self._ended = True
            self._run.finish()
            if not self._run.complete:  # it could not go on after an error
                raise StopIteration
            return Report(None, self._run.position(), self._index)
        if isinstance(fetched, Exception):
            raise fetched
        batch, mark = fetched
        result, snapshot = collated(self._shares.collate_fn, batch), self._run.snapshot(mark) if due else None
        self._run.deliver(mark)
        return Report(result, snapshot, self._index, progress_in(batch), _digest(batch))

    def _fetch(self) -> Any:
        try:
            return self._run.fetch()
        except Exception as error:
            return error

    def _opening(self) -> Report:
        """Before any batch, each worker tells whether it has one. One without would keep the progress below 1."""
        self._ahead = [first := self._fetch()]
        dataset = self._shares.pipeline.dataset
        if self._several and not self._is_stream and hasattr(dataset, "set_epoch"):  # it may have shuffled itself
            for index in range(min(_PROBES, len(dataset))):
                try:
                    self._prints.add(index, dataset[index])
                except Exception:  # a damaged sample is reported when its turn comes
                    continue
        progress = 1.0 if isinstance(first, StopIteration) else None
        return Report(None, None, self._index, progress, prints=copy.deepcopy(self._prints))

    def _whole(self, stream: Iterable[Any]) -> Iterator[Any]:
        self._is_stream = True
        return _Whole(stream, self._prints)


class _Whole:
    """Reads a stream as if in the only worker, so that it does not split itself, however deeply it is wrapped."""

    def __init__(self, stream: Iterable[Any], prints: Fingerprints) -> None:
        self._stream, self._prints, self._count = stream, prints, 0
        self._items: Iterator[Any] | None = None

    def __iter__(self) -> _Whole:
        return self

    def __next__(self) -> Any:
        info = get_worker_info()
        assert info is not None
        set_worker_info(WorkerInfo(id=0, num_workers=1, seed=info.seed - info.id, dataset=info.dataset))
        try:
            if self._items is None:
                self._items = iter(self._stream)
            item = next(self._items)
        finally:
            set_worker_info(info)
        self._prints.add(self._count, item)
        self._count += 1
        return item


def _digest(batch: Any) -> int:
    """Of the places that the batch's samples have in the epoch."""
    samples = batch if isinstance(batch, (list, tuple)) else [batch]
    places = [sample.get("seq_idx") if isinstance(sample, Mapping) else None for sample in samples]
    return zlib.crc32(repr(places).encode())


class Merged:
    """The workers' batches with their common progress. The mark of each step is a `Position`."""

    def __init__(self, reports: Iterator[Report], start: Position, shares: list[int] | None) -> None:
        self._reports, self._shares = reports, shares
        self._progress, self._states = list(start.progress), list(start.states)
        #: The workers that have sent a batch since their latest snapshot.
        self._beyond: set[int] = set()
        self._running = len(start.states)
        self._position = start._replace(since=())
        self._to_repeat = deque(start.since)
        self._prints: list[Fingerprints] = []
        self._refusal: str | None = None

    def __iter__(self) -> Merged:
        return self

    def __next__(self) -> Step:
        while not self._refusal:
            try:
                report = next(self._reports)
            except StopIteration:
                if self._to_repeat:
                    self._refusal = _NOT_AS_BEFORE
                elif self._running:
                    self._refusal = _STOPPED
                else:
                    raise
                continue
            except Exception:
                self._position = self._position._replace(since=(*self._position.since, _FAILED))
                if not self._to_repeat or self._to_repeat[0] != _FAILED:
                    raise
                self._to_repeat.popleft()
                continue
            self._note(report)
            if report.digest is None:
                continue
            if not self._to_repeat:
                return Step(self._stamped(report), self._position)
            if self._to_repeat.popleft() not in (None, report.digest):
                self._refusal = _NOT_AS_BEFORE
        self._reports = iter(())  # ends the workers
        raise ValueError(self._refusal)

    def _note(self, report: Report) -> None:
        if report.progress is not None and (self._shares or report.prints is None):
            self._progress[report.worker] = report.progress
        if report.prints is not None:
            self._compare(report.prints)
            return
        self._running -= report.digest is None
        if report.mark is None:
            self._beyond.add(report.worker)
        else:
            self._beyond.discard(report.worker)
            self._states[report.worker] = report.mark
        if not self._beyond:
            self._position = Position((), tuple(self._states), (report.worker + 1) % len(self._states))
        elif report.digest is not None:
            self._position = self._position._replace(since=(*self._position.since, report.digest))
        self._position = self._position._replace(progress=tuple(self._progress))

    def _compare(self, prints: Fingerprints) -> None:
        if not all(prints.agrees(other) for other in self._prints):
            self._refusal = (
                "data_loader: the workers see different samples at the same place in the input, so samples would be "
                "lost and repeated. Seed its order by the epoch alone, do random changes to samples in a Map, or use "
                "num_workers=1."
            )
        self._prints.append(prints)

    def _stamped(self, report: Report) -> Any:
        progress, shares = self._progress, self._shares
        if len(progress) == 1 or report.progress is None or not isinstance(report.batch, rfx.TensorDict):
            return report.batch
        total = sum(p * n for p, n in zip(progress, shares)) / sum(shares) if shares else max(progress)
        return with_progress(report.batch, total)
