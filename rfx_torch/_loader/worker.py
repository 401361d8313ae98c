"""What a loader's worker does with a pipeline without lengths: it runs it on its share of the samples.

A state costs as much as the buffers hold, so a worker need not send one with each batch. On resuming it makes the
batches since its latest state again, and a digest tells whether they are the same.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from rfx.data.pipeline import Fingerprints, Pass, Pipeline, progress_in

from .._hooks import WorkerInfo, set_worker_info
from .base import Step, collated

_PROBES = 6


class Share(NamedTuple):
    """Where one worker stands: `since` batches after `state`."""

    #: None is the start of the epoch. In a worker's message it means the same state as before.
    state: Any = None
    since: int = 0
    digest: int = 0
    progress: float = 0.0


class Start(NamedTuple):
    """A worker's first task in a pass. Its later ones are None."""

    epoch: int
    worker: tuple[int, int]
    share: Share


@dataclass
class Opened:
    """The answer to a `Start`."""

    index: int
    #: A worker without a batch would keep the progress below 1.
    is_empty: bool
    #: How its input begins.
    prints: Fingerprints


@dataclass
class Ended:
    index: int
    #: False if it could not go on after an error.
    complete: bool
    #: Of all its input, since orders that begin alike may part later.
    prints: Fingerprints


class Worker:
    """Answers each task. The mark of a `Step` is the worker's index and its `Share`."""

    _run: Pass
    #: What it last sent, and whether its next batch comes with a state.
    _share: Share
    _due: bool
    #: The first batch of the pass, or the exception in its place, until that is sent.
    _ahead: list[Any]

    def __init__(self, pipeline: Pipeline, collate_fn: Callable[[Any], Any], every: int) -> None:
        self._pipeline, self._collate_fn, self._every = pipeline, collate_fn, every
        #: Why the pass cannot start.
        self._refusal: Exception | None = None

    def __call__(self, task: Start | None) -> Opened | Step | Ended:
        if task:
            try:
                self._refusal = None
                return self._open(task)
            except Exception as error:
                self._refusal = error
        if self._refusal:
            raise self._refusal
        # After an error a state is due, so that no error lies among the batches that are made again.
        due, self._due = self._due or self._share.since + 1 >= self._every, True
        fetched = self._ahead.pop() if self._ahead else self._fetch()
        if isinstance(fetched, StopIteration):
            self._run.finish()
            return Ended(self._index, self._run.complete, self._prints)
        if isinstance(fetched, Exception):
            raise fetched
        batch, mark = fetched
        result, progress = collated(self._collate_fn, batch), progress_in(batch) or self._share.progress
        self._run.deliver(mark)
        if due:
            self._share = Share(self._pipeline.state_of(self._run.position()), progress=progress)
        else:
            self._share = Share(None, self._share.since + 1, self._digest(batch, self._share.digest), progress)
        self._due = False
        return Step(result, (self._index, self._share))

    def _open(self, start: Start) -> Opened:
        (self._index, count), self._share = start.worker, start.share
        self._due, self._prints = start.share.state is None, Fingerprints()
        pipeline = self._pipeline.at(start.epoch)
        if start.share.state:
            pipeline.load_state_dict(start.share.state, worker=start.worker)
        self._run = pipeline.begin(worker=start.worker, around_stream=self._whole if count > 1 else None)
        digest = 0
        for batch in itertools.islice(self._run, start.share.since):
            digest = self._digest(batch, digest)
        if digest != start.share.digest:
            raise ValueError(
                "data_loader: the batches since a worker's last saved state do not come out as they did before, so "
                "the position is lost. If the lengths of samples are random, or the number of ranks may change, pass "
                "stateful=True, and no snapshot_every_n_steps. For now, start another epoch with set_epoch()."
            )
        self._ahead = [self._fetch()]
        dataset = pipeline.dataset
        if count > 1 and not self._prints and hasattr(dataset, "set_epoch"):  # it may have shuffled itself
            for index in range(_PROBES):
                with suppress(Exception):  # a damaged sample is reported when its turn comes
                    self._prints.add(index, dataset[index])
        return Opened(self._index, isinstance(self._ahead[0], StopIteration), Fingerprints(self._prints))

    def _fetch(self) -> Any:
        try:
            return self._run.fetch()
        except Exception as error:
            return error

    def _digest(self, batch: Any, before: int) -> int:
        """Of the places of the batch's samples in the epoch. Of ranks, which differ in those, only their number."""
        if (shard := self._pipeline.shard) and shard[1] > 1:
            return before + shard[1]
        samples = batch if isinstance(batch, (list, tuple)) else [batch]
        places = [sample.get("seq_idx") if isinstance(sample, Mapping) else None for sample in samples]
        return zlib.crc32(repr(places).encode(), before)

    def _whole(self, stream: Iterable[Any]) -> Iterator[Any]:
        """The stream as the only worker would get it, so that it does not split itself, however deeply it is wrapped.

        `map` is no generator, and so goes on after an error in one item.
        """
        items = _alone(iter, stream)

        def item(place: int) -> Any:
            value = _alone(next, items)
            self._prints.add(place, value)
            return value

        return map(item, itertools.count())


def _alone(function: Callable[[Any], Any], argument: Any) -> Any:
    info: Any = get_worker_info()
    set_worker_info(WorkerInfo(id=0, num_workers=1, seed=info.seed - info.id, dataset=info.dataset))
    try:
        return function(argument)
    finally:
        set_worker_info(info)
