"""The dataset and the batch sampler of a loader with lengths, from which trainers build loaders of their own.

Lightning and Fabric make a new batch sampler around a DistributedSampler, and keep the loader's class. accelerate puts
the parts into a plain DataLoader, with the batch sampler inside one that keeps every n-th batch or skips the first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import Dataset, DistributedSampler

from rfx.data.pipeline import Order, Pipeline

from .base import world_size
from .epochs import Epochs


def equal_steps(pipeline: Pipeline, ranks: int) -> int:
    if pipeline.scheduled:
        raise TypeError(f"data_loader: this loader has no len(): {_SCHEDULED} len(pipeline) is that of one epoch.")
    return pipeline.steps(ranks)


_SCHEDULED = "a limit of its Batcher depends on the epoch, so its epochs cannot all have the same number of steps."


class Samples(Dataset):
    """Reads the batch that an `Order` describes. It also holds what must outlive a rebuilt loader."""

    #: accelerate's dispatcher reads this, and then `num_processes`.
    batch_size = None

    def __init__(self, pipeline: Pipeline, collate_fn: Callable[[Any], Any]) -> None:
        self.pipeline, self.collate_fn, self.epochs = pipeline, collate_fn, Epochs(pipeline)
        #: While the loader itself starts a pass: what the batch sampler is to give.
        self.own_orders: Iterator[Order] | None = None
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
        self.epochs.set_by_trainer(epoch)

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

    def checked_ranks(self, ranks: tuple[int, int], dealt: bool) -> tuple[int, int]:
        """The rank and the world size by which the batches are divided. A Shard's hold, and it is not done twice."""
        shard = self.pipeline.shard
        if shard and dealt and ranks[1] not in (1, shard[1]):
            raise ValueError(
                f"data_loader: the trainer has {ranks[1]} ranks, but Shard has world_size={shard[1]}. "
                "Give it the trainer's rank and world size, or leave it out."
            )
        return shard or ranks


class Orders:
    """The batch sampler. Lightning builds it anew with these very arguments."""

    batch_size = None

    def __init__(self, sampler: Any, batch_size: None = None, drop_last: bool = False) -> None:
        distributed = isinstance(sampler, DistributedSampler)
        self.ranks: tuple[int, int] | None = (sampler.rank, sampler.num_replicas) if distributed else None
        #: Lightning and accelerate set the epoch on a batch sampler's `sampler`.
        self.sampler: Samples = _samples_in(sampler)
        self._divided = False

    @property
    def drop_last(self) -> bool:
        """accelerate's wrapper that keeps every n-th batch copies this, and then needs the batches of all ranks.

        The one that only skips batches does not, and needs those of this rank.
        """
        self._divided = True
        return False

    def set_epoch(self, epoch: int) -> None:
        """As the loader's own. The Trainer calls this in its place in the epoch that it resumes."""
        self.sampler.epochs.set_by_user(epoch)

    def __len__(self) -> int:
        ranks = self._ranks()[1]
        return equal_steps(self.sampler.pipeline, ranks) * (ranks if self._divided else 1)

    def __iter__(self) -> Iterator[Order]:
        return self.sampler.own_orders or self._for_another_loader()

    def _ranks(self) -> tuple[int, int]:
        ranks = self.ranks or (0, world_size() if self._divided else 1)
        return self.sampler.checked_ranks(ranks, self._divided or self.ranks is not None)

    def _for_another_loader(self) -> Iterator[Order]:
        pipeline, (rank, ranks) = self.sampler.pipeline, self._ranks()
        if pipeline.scheduled:
            raise ValueError(
                f"data_loader: accelerate can rebuild only a loader with a len(), and {_SCHEDULED} Make the limit "
                "constant, or keep this loader out of prepare() and skip_first_batches(), and resume it by its state."
            )
        number = self.sampler.epochs.begin(own=False)
        run = pipeline.begin(rank=rank, ranks=ranks, steps=pipeline.steps(ranks))
        pipeline.refuse_state(
            "another loader was built from this one's parts, and does not tell how far it has come. "
            "Resume it as its trainer does: for accelerate, by set_epoch and skip_first_batches."
        )
        first, stride = (0, 1) if self._divided else (run.rank, ranks)
        yield from map(run.deal.__getitem__, range(run.step * ranks + first, len(run.deal), stride))
        if number is None:  # no trainer will set the next epoch
            run.finish()


def _samples_in(sampler: Any) -> Samples:
    """To predict on several ranks, Lightning puts the loader's sampler inside a dataset inside its own."""
    while not isinstance(sampler, Samples):
        sampler = next(
            getattr(sampler, name) for name in ("data_source", "dataset", "_sampler") if hasattr(sampler, name)
        )
    return sampler


class NoBatchSize:
    """A loader's `batch_size`, which accelerate compares with 1 if it is to split the batches."""

    def __gt__(self, other: object) -> NoReturn:
        raise ValueError(
            "data_loader: its batches differ in size, so split_batches=True cannot cut them into equal parts. "
            "Leave that out, and divide the Batcher's limits by the number of ranks."
        )

    def __bool__(self) -> bool:
        return False
