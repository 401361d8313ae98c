"""What the loaders with and without lengths share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

import rfx
from rfx.data.pipeline import Pass, Pipeline, never_stopping

from .._hooks import pin_nest
from .batches import Batches

Batch = TypeVar("Batch", covariant=True)

#: The arguments of a DataLoader that say how it works, and not what it yields.
OPTIONS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


@dataclass
class Step:
    """A batch on its way to the loop, and where the pass stands once it has arrived."""

    batch: Any
    mark: Any

    def pin_memory(self) -> Step:
        self.batch = self.batch.pin_memory() if isinstance(self.batch, rfx.TensorDict) else pin_nest(self.batch)
        return self


class Loader(DataLoader[Batch]):
    """What `data_loader` returns. All that must outlive a loader that Lightning builds anew is in its `dataset`."""

    dataset: Any
    #: The private DataLoader, if it has persistent workers.
    _kept: DataLoader | None = None
    _passes = 0

    @property
    def epoch(self) -> int:
        """The epoch that is running, or that has just ended, from 1."""
        return self.dataset.pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Give `epoch` next, from its start or from where a state loaded for that epoch stands. It may be 0."""
        self.dataset.epochs.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stood when it last gave a batch."""
        pipeline, held = self.dataset.pipeline, self.dataset.epochs.held()
        if pipeline.latest and pipeline.latest.loader not in (None, id(self.dataset)) and held and held.run:
            return pipeline.state_of(held.run.position())  # another loader has used the pipeline since
        return pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        self.dataset.pipeline.load_state_dict(state)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return Batches(self)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        from .._stored import store_loader

        return store_loader(self)

    def _begin(self, pipeline: Pipeline) -> tuple[Pass, Iterator[Step]]:
        """Start a pass of the loader's pipeline, or of a twin of it."""
        raise NotImplementedError

    def _ranks(self) -> tuple[int, int] | None:
        """The rank and the world size, if a Shard or a trainer divides the batches."""
        return self.dataset.pipeline.shard

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS if hasattr(self, name)}

    def _seeding(self, pipeline: Pipeline) -> torch.Generator:
        """What the workers' seeds are drawn from. They follow `torch.manual_seed`, and differ from pass to pass.

        A draw from torch's own generator would change dropout in a resumed run, which starts one pass more.
        """
        if self.generator is not None:
            return self.generator
        self._passes += 1
        copy = torch.Generator().set_state(torch.get_rng_state())
        drawn = int(torch.randint(2**62, (), generator=copy, device="cpu"))
        return torch.Generator().manual_seed(hash((drawn, pipeline.epoch, self._passes)))

    def _map(self, function: Callable[[Any], Any], tasks: Iterator[Any], pipeline: Pipeline) -> Iterator[Any]:
        """`map(function, tasks)`, by the workers in turn. Persistent ones keep their first function."""
        keep = self.persistent_workers and pipeline is self.dataset.pipeline  # a twin runs beside the loader's pass
        loader: Any = self._kept if keep else None
        if loader is None:
            options = {**self._options(), "persistent_workers": keep, "generator": self._seeding(pipeline)}
            loader = DataLoader(_Calls(function), batch_size=None, sampler=_Tasks(), collate_fn=unchanged, **options)
        if keep:
            self._kept = loader
        loader.sampler.tasks = tasks
        with on_the_host():
            return iter(loader)


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> Any:
        return self._function(task)


class _Tasks:
    tasks: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


def collated(collate_fn: Callable[[Any], Any], batch: Any) -> Any:
    result = never_stopping(collate_fn, batch)
    if not isinstance(result, rfx.TensorDict):
        return result
    with on_the_host():
        return result.to("torch")


def on_the_host() -> AbstractContextManager[Any]:
    """Batches, and the seed that torch draws for its workers, belong on the host, whatever the default device is."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def unchanged(step: Any) -> Any:
    return step
