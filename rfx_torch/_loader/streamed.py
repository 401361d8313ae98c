"""The loader for a pipeline without lengths, which has to read the samples to make its batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

from torch.utils.data import IterableDataset

import rfx
from rfx.data.pipeline import Fingerprints, Pass, Pipeline, Position, with_progress

from . import states
from .base import Batch, Loader, Step, collated
from .epochs import Epochs
from .worker import Ended, Opened, Share, Start, Worker


class Streaming(IterableDataset):
    """The loader's `dataset`. Only a loader that accelerate has built reads it, or sets its epoch."""

    def __init__(self, pipeline: Pipeline, collate_fn: Callable[[Any], Any], every: int) -> None:
        self.pipeline, self.collate_fn, self.epochs = pipeline, collate_fn, Epochs(pipeline)
        #: How many batches a worker makes between two of its states.
        self.every = every

    def __iter__(self) -> NoReturn:
        raise ValueError(
            f"data_loader: accelerate can rebuild only a loader with a len(), and {self.pipeline.why_unplanned()} "
            "Or keep this loader out of prepare() and skip_first_batches(), and resume it by its own state."
        )

    def set_epoch(self, epoch: int) -> None:
        iter(self)  # on all ranks, while only the first would read


class StreamedLoader(Loader[Batch]):
    dataset: Streaming

    def __init__(self, dataset: Streaming, **options: Any) -> None:
        super().__init__(dataset, **options)
        # Where Lightning and the Trainer look. A DataLoader allows no assignment to its batch sampler.
        vars(self.sampler)["set_epoch"] = dataset.epochs.offer
        vars(self)["batch_sampler"] = SimpleNamespace(batch_sampler=dataset.epochs)

    def __len__(self) -> int:
        raise TypeError(f"data_loader: this loader has no len(): {self.dataset.pipeline.why_unplanned()}")

    def state_dict(self) -> dict[str, Any]:
        return states.wrapped(super().state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = states.unwrapped(state, self.dataset.pipeline)
        self._check_workers(self.dataset.pipeline.position_in(state))
        super().load_state_dict(state)

    def _check_workers(self, start: Position) -> None:
        before = len(start.workers["shares"]) if start.workers else 0
        if start.started and not start.ended and before != self.num_workers:
            raise ValueError(
                f"data_loader: the state was saved within an epoch with num_workers={before}, and here "
                f"num_workers={self.num_workers}. The batches depend on that number, so use the same."
            )

    def _begin(self, pipeline: Pipeline) -> tuple[Pass, Iterator[Step]]:
        dataset, count = self.dataset, self.num_workers
        if not count:
            run = pipeline.begin()

            def step(_: None) -> Step:
                batch, mark = run.fetch()
                return Step(collated(dataset.collate_fn, batch), mark)

            return run, self._map(step, itertools.repeat(None), pipeline)
        self._check_workers(start := pipeline.next_start())
        pipeline.report_on(run := InWorkers(start))
        if start.ended:
            return run, iter(())
        workers = start.workers or {"shares": [Share()] * count, "turn": 0, "skip": 0}
        # torch asks its worker 0 first, so that one takes the share whose turn it is.
        indices = [(workers["turn"] + number) % count for number in range(count)]
        starts = [Start(start.epoch, (index, count), Share(*workers["shares"][index])) for index in indices]
        worker = Worker(dataset.pipeline, dataset.collate_fn, dataset.every)
        answers = self._map(worker, itertools.chain(starts, itertools.repeat(None)), pipeline)
        return run, _Merged(answers, run, workers, pipeline.shares(count))


class InWorkers(Pass):
    """A pass that workers run. A mark has each one's `Share`, whose `turn` it is, and how many batches to `skip`."""

    def __init__(self, start: Position) -> None:
        super().__init__(start)
        self._mark = start.workers
        #: False once a worker has given up after an error.
        self.is_whole = True

    def deliver(self, mark: Any) -> None:
        self._mark = mark

    def finish(self) -> None:
        self.complete = self.is_whole

    def position(self) -> Position:
        if self.complete:
            return replace(self.start, workers=None, drained=True)
        return replace(self.start, workers=self._mark)


class _Merged(Iterator[Step]):
    """The workers' batches, with their common progress. `sizes` are those of their shares, if they are known."""

    def __init__(self, answers: Iterator[Any], run: InWorkers, workers: Any, sizes: list[int] | None) -> None:
        self._answers, self._run, self._sizes = answers, run, sizes
        self._shares, self._skip = [Share(*share) for share in workers["shares"]], workers["skip"]
        self._running = set(range(len(self._shares)))
        self._prints: list[Fingerprints] = []
        self._agree = True

    def __next__(self) -> Step:
        while self._running and self._agree:
            answer = next(self._answers)
            if isinstance(answer, Opened):
                self._note(answer)
            elif isinstance(answer, Ended):
                self._running.discard(answer.index)
                self._run.is_whole &= answer.complete
                self._compare(answer.prints)
            else:
                index, share = answer.mark
                self._shares[index] = share._replace(state=share.state or self._shares[index].state)
                if not self._skip:
                    mark = {"shares": list(self._shares), "turn": (index + 1) % len(self._shares), "skip": 0}
                    return Step(self._stamped(answer.batch), mark)
                self._skip -= 1
        self._answers = iter(())  # ends the workers
        if self._agree:
            raise StopIteration
        raise ValueError(
            "data_loader: the workers see different samples at the same place in the input, so samples would be lost "
            "and repeated. Seed its order by the epoch alone, do random changes to samples in a Map, or use "
            "num_workers=1."
        )

    def _note(self, opened: Opened) -> None:
        if opened.is_empty and self._sizes:
            self._shares[opened.index] = self._shares[opened.index]._replace(progress=1.0)
        self._compare(opened.prints)

    def _compare(self, prints: Fingerprints) -> None:
        self._agree = all(prints.agrees(other) for other in self._prints)
        self._prints.append(prints)

    def _stamped(self, batch: Any) -> Any:
        progress, sizes = [share.progress for share in self._shares], self._sizes
        if len(progress) == 1 or not any(progress) or not isinstance(batch, rfx.TensorDict):
            return batch
        total = sum(part * size for part, size in zip(progress, sizes)) / sum(sizes) if sizes else max(progress)
        return with_progress(batch, total)
