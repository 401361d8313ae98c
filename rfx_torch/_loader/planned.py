"""The loader for a pipeline with lengths: the main process plans the epoch, and workers read and collate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import Dataset, SequentialSampler

from rfx.data.pipeline import Order, Pipeline

from .base import Batch, Loader, Run
from .parts import NoBatchSize, Orders, Samples, equal_steps
from .steps import Step, collated, on_the_host


def planned_loader(
    pipeline: Pipeline, collate_fn: Callable[[Any], Any], *, ranks: tuple[int, int] | None = None, **options: Any
) -> PlannedLoader:
    samples = Samples(pipeline, collate_fn)
    sampler = Orders(SequentialSampler(samples))
    sampler.ranks = ranks
    loader: PlannedLoader = PlannedLoader(
        samples, batch_sampler=sampler, collate_fn=partial(collated, collate_fn), **options
    )
    vars(loader)["batch_size"] = NoBatchSize()  # a DataLoader allows no assignment to it
    return loader


class PlannedLoader(Loader[Batch]):
    """Its state is the pipeline's. Lightning builds it anew, with a batch sampler that knows the rank."""

    dataset: Samples
    batch_sampler: Any

    def __len__(self) -> int:
        return equal_steps(self.dataset.pipeline, self._ranks()[1])

    def _is_dealt(self) -> bool:
        return self.batch_sampler.ranks is not None

    def _ranks(self) -> tuple[int, int]:
        return self.dataset.checked_ranks(self.batch_sampler.ranks or (0, 1), self._is_dealt())

    def _steps_in_epoch(self) -> int | None:
        return len(self) if self._has_len() else None

    def _begin(self) -> tuple[Run, Iterator[Step]]:
        pipeline, (rank, ranks) = self.dataset.pipeline, self._ranks()
        run = pipeline.begin(rank=rank, ranks=ranks, steps=self._steps_in_epoch())
        self.dataset.epochs.dealt_anew = run.start.started and run.step == 0
        steps = self._read(run.deal, run.rank, run.step, keep=True)
        if self.num_workers > 1 and not self.in_order:
            pipeline.refuse_state("with in_order=False, the batches that have arrived are no position. Leave that out.")
            steps = map(lambda step, done: Step(step.batch, done), steps, range(run.step + 1, run.deal.steps + 2))
        return run, steps

    def _look(self) -> Iterator[Step]:
        pipeline, (rank, ranks) = self.dataset.pipeline, self._ranks()
        return self._read(pipeline.deal(pipeline.epoch, ranks, self._steps_in_epoch()), rank, 0, keep=False)

    def _read(self, deal: Any, rank: int, done: int, *, keep: bool) -> Iterator[Step]:
        numbers = range(done * deal.ranks + rank, len(deal), deal.ranks)
        # The orders pass through the batch sampler, since Lightning notes there what it predicts on.
        self.dataset.own_orders = map(deal.__getitem__, numbers)
        try:
            tasks = enumerate(self.batch_sampler, done + 1)
        finally:
            self.dataset.own_orders = None
        loader = self._private(_Reading(self.dataset), keep=keep, sampler=_Tasks())
        loader.sampler.tasks = tasks
        with on_the_host():
            return iter(loader)


class _Tasks:
    """The sampler of the private DataLoader, which outlives a pass if its workers do."""

    tasks: Iterator[tuple[int, Order]]

    def __iter__(self) -> Iterator[tuple[int, Order]]:
        return self.tasks


class _Reading(Dataset):
    def __init__(self, samples: Samples) -> None:
        self.pipeline, self.collate_fn = samples.pipeline, samples.collate_fn

    def __getitem__(self, task: tuple[int, Order]) -> Step:
        done, order = task
        return Step(collated(self.collate_fn, self.pipeline.read(order)), done)
