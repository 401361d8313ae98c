"""The dataset and the batch sampler of a loader with lengths, from which trainers build loaders of their own.

Lightning and Fabric make a new batch sampler around a DistributedSampler, and keep the loader's class. accelerate puts
the parts into a plain DataLoader, with the batch sampler inside one that keeps every n-th batch or skips the first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import Dataset, DistributedSampler

from rfx.data.pipeline import Order, Pipeline

from .batches import check_shard_is_last, world_size
from .epochs import Epochs
from .gathering import gather_unequal_batches


class Samples(Dataset):
    """Reads the batch that an `Order` describes."""

    #: accelerate's dispatcher reads this, and then `num_processes`.
    batch_size = None

    def __init__(self, pipeline: Pipeline, collate_fn: Callable[[Any], Any]) -> None:
        self.pipeline, self.collate_fn, self.epochs = pipeline, collate_fn, Epochs(pipeline)
        #: While the loader itself starts a pass: what the batch sampler is to give.
        self.own_orders: Iterator[Order] | None = None
        #: Whether a loader has set the epoch here, as one from accelerate's prepare() does.
        self.was_prepared = False
        #: How often the epoch was set here since another loader's last pass.
        self.times_set = 0
        self._dispatched = False
        self._read_epoch: int | None = None
        self._saved_epoch: int | None = None

    def __len__(self) -> int:
        return len(self.pipeline.dataset)

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("data_loader: its dataset is read only in batches. Iterate over the loader itself.")

    def __getitems__(self, order: Order) -> Any:
        saved = self._saved_epoch
        if saved is not None and order.epoch not in (saved, saved + 1):
            raise ValueError(
                f"data_loader: the loaded state is from the pipeline's epoch {saved}, but epoch {order.epoch} is being "
                "read. accelerate does not save the epoch: after load_state, call set_epoch on the prepared loader "
                f"with the epoch to go on in, counted from 0. Here that is {saved - 1}, or {saved} if that had ended."
            )
        self._read_epoch, self._saved_epoch = order.epoch, None
        return self.pipeline.read(order)

    def set_epoch(self, epoch: int) -> None:
        """For trainers: `epoch` counts from 0."""
        if self._dispatched:
            self._dispatched = False
            raise ValueError(
                "data_loader: dispatch_batches=True joins the batches of a step and cuts them into equal parts, which "
                "loses samples where they differ in size. Leave it out: each rank reads only its own batches anyway."
            )
        self.was_prepared, self.times_set = True, self.times_set + 1
        self.epochs.offer(epoch)

    @property
    def num_processes(self) -> NoReturn:
        """Only accelerate's dispatcher asks a dataset for this. It ignores errors here, and then sets the epoch."""
        self._dispatched = True
        raise AttributeError("num_processes")

    def state_dict(self) -> dict[str, Any]:
        """For a StatefulDataLoader of accelerate's, which saves how many batches it gave, but not of which epoch."""
        return {"epoch": self._read_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._read_epoch = self._saved_epoch = state["epoch"]

    def ranks(self, dealt: tuple[int, int] | None) -> tuple[int, int] | None:
        """The rank and the world size, where a trainer has `dealt` these. What a Shard divides is not divided again."""
        shard = self.pipeline.shard
        if shard and dealt and dealt[1] not in (1, shard[1]):
            raise ValueError(
                f"data_loader: the trainer has {dealt[1]} ranks, but Shard has world_size={shard[1]}. "
                "Give it the trainer's rank and world size, or leave it out."
            )
        return shard or dealt

    def steps(self, ranks: int) -> int:
        if self.pipeline.uneven:
            raise TypeError(
                f"data_loader: this loader has no len(): {self.pipeline.uneven}, so its epochs differ in length. "
                "len(pipeline) is that of one epoch. accelerate's prepare() and skip_first_batches() need a len(): "
                "change that, or leave them out and resume the loader by its own state."
            )
        return self.pipeline.steps(ranks)


class Orders:
    """The batch sampler. Lightning builds it anew with these very arguments."""

    batch_size = None

    def __init__(self, sampler: Any, batch_size: None = None, drop_last: bool = False) -> None:
        distributed = isinstance(sampler, DistributedSampler)
        self.dealt: tuple[int, int] | None = (sampler.rank, sampler.num_replicas) if distributed else None
        while not isinstance(sampler, Samples):  # to predict, Lightning even puts it in a dataset of its own
            sampler = next(vars(sampler)[key] for key in ("data_source", "dataset", "_sampler") if key in vars(sampler))
        #: Lightning and accelerate set the epoch on a batch sampler's `sampler`, the Trainer on its `batch_sampler`.
        self.sampler, self.batch_sampler = sampler, sampler.epochs
        self._divided = False
        #: How often the epoch was set here since the last pass, and that pass's number, if it was read to its end.
        self._times_set, self._finished = 0, -1
        #: How many passes accelerate has not counted.
        self._uncounted = 0

    @property
    def drop_last(self) -> bool:
        """accelerate's wrapper that keeps every n-th batch copies this, and then needs the batches of all ranks.

        The one that only skips batches does not, and needs those of this rank.
        """
        self._divided = True
        return False

    def set_epoch(self, epoch: int) -> None:
        """For trainers: `epoch` counts from 0."""
        self._times_set += 1
        self.sampler.epochs.set_epoch(epoch)

    def __len__(self) -> int:
        ranks = self._world_size()
        return self.sampler.steps(ranks) * (ranks if self._divided else 1)

    def __iter__(self) -> Iterator[Order]:
        return self.sampler.own_orders or self._for_another_loader()

    def _world_size(self) -> int:
        if self._divided and world_size() == 1 and not self.sampler.pipeline.shard:
            raise ValueError(
                "data_loader: accelerate divides its batches, but torch.distributed does not tell among how many "
                "ranks, so some would come twice. End the pipeline with Shard(batches, rank=..., world_size=...)."
            )
        return (self.sampler.ranks((0, world_size()) if self._divided else self.dealt) or (0, 1))[1]

    def _caught_up(self, number: int) -> int:
        """accelerate misses a pass that was empty, skipped into, or not asked for a batch beyond its last.

        It sets its count in every iter(), so one that was set just once is not the user's choice. Each time, it tells
        the dataset, and on one rank also the sampler, which is the same object, and the batch sampler.
        """
        times = self.sampler.times_set - (0 if self._divided else self._times_set)
        if times != 1:
            self._uncounted = 0
        elif number + self._uncounted == self._finished:
            self._uncounted += 1
        self.sampler.times_set, self._times_set, self._finished = 0, 0, -1
        return number + self._uncounted

    def _for_another_loader(self) -> Iterator[Order]:
        pipeline, epochs, ranks = self.sampler.pipeline, self.sampler.epochs, self._world_size()
        check_shard_is_last(pipeline)
        if self._divided:
            gather_unequal_batches(Samples)
        if epochs.number is not None:  # accelerate resumes by its count alone, so that comes before the user's epoch
            epochs.set_epoch(self._caught_up(epochs.number))
        elif self._divided:
            raise ValueError(
                "data_loader: no epoch was set, as when skip_first_batches() gets a wrapper around the prepared "
                "loader, so the wrong samples would be skipped. Skip in the prepared loader itself, and wrap the "
                "result. In a Trainer, do that in get_resumed_dataloader."
            )
        if pipeline.resuming and pipeline.next_start().started and not self.sampler.was_prepared:
            raise ValueError(
                "data_loader: a loaded state already leaves out the batches that are done, and skip_first_batches() "
                "would leave out more. Resume in one way: load no state, or give the Trainer ignore_data_skip=True."
            )
        steps = self.sampler.steps(ranks)
        run = pipeline.begin(rank=self.dealt[0] if self.dealt else 0, ranks=ranks, steps=steps)
        number, epochs.is_used = epochs.settle(run, steps), True
        pipeline.refuse_state(
            "another loader was built from this one's parts, and does not tell how far it has come. "
            "Resume it as its trainer does: for accelerate, by set_epoch and skip_first_batches."
        )
        first, stride = (0, 1) if self._divided else (run.rank, ranks)
        yield from map(run.deal.__getitem__, range(run.step * ranks + first, len(run.deal), stride))
        if number is None:  # no trainer will set the next epoch
            run.finish()
        elif run.start.ended or (steps > 1 and not pipeline.resuming):  # a look must not use up a loaded epoch
            self._finished = number


class NoBatchSize:
    """A loader's `batch_size`, which accelerate compares with 1 if it is to split the batches."""

    def __gt__(self, other: object) -> NoReturn:
        raise ValueError(
            "data_loader: its batches differ in size, so split_batches=True cannot cut them into equal parts. "
            "Leave that out, and divide the Batcher's limits by the number of ranks."
        )

    def __bool__(self) -> bool:
        return False
