"""The loader for a pipeline with lengths: the main process plans the epoch, and workers read and collate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rfx.data.pipeline import Order, Pass, Pipeline

from .base import Batch, Loader, Step, collated
from .parts import NoBatchSize, Orders, Samples


def planned_loader(pipeline: Pipeline, collate_fn: Callable[[Any], Any], **options: Any) -> Loader:
    samples = Samples(pipeline, collate_fn)
    loader: Loader = PlannedLoader(
        samples, batch_sampler=Orders(samples), collate_fn=partial(collated, collate_fn), **options
    )
    vars(loader)["batch_size"] = NoBatchSize()  # a DataLoader allows no assignment to it
    return loader


class PlannedLoader(Loader[Batch]):
    """Lightning builds it anew, with a batch sampler that knows the rank."""

    dataset: Samples
    batch_sampler: Any

    def __len__(self) -> int:
        return self.dataset.steps((self._ranks() or (0, 1))[1])

    def _ranks(self) -> tuple[int, int] | None:
        return self.dataset.ranks(self.batch_sampler.dealt)

    def _begin(self, pipeline: Pipeline) -> tuple[Pass, Iterator[Step]]:
        rank, ranks = self._ranks() or (0, 1)
        run = pipeline.begin(rank=rank, ranks=ranks, steps=None if pipeline.uneven else len(self))
        rank, ranks = run.rank, run.deal.ranks
        # The orders pass through the batch sampler, since Lightning notes there what it predicts on.
        self.dataset.own_orders = map(run.deal.__getitem__, range(run.step * ranks + rank, len(run.deal), ranks))
        tasks, self.dataset.own_orders = enumerate(self.batch_sampler, run.step + 1), None
        steps = self._map(partial(_read, self.dataset), tasks, pipeline)
        if self.num_workers > 1 and not self.in_order:
            pipeline.refuse_state("with in_order=False, the batches that have arrived are no position. Leave that out.")
            steps = map(lambda step, done: Step(step.batch, done), steps, range(run.step + 1, run.deal.steps + 2))
        return run, steps


def _read(samples: Samples, task: tuple[int, Order]) -> Step:
    done, order = task
    return Step(collated(samples.collate_fn, samples.pipeline.read(order)), done)
