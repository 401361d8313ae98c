"""A torch DataLoader over an `rfx.data` pipeline."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rfx
from rfx.data import _state, collate
from rfx.data._items import batch_progress, stamp
from rfx.data._stage import Reader, Stage


def data_loader(
    batches: Iterable[Any], *, collate_fn: Callable[[Any], Any] = collate, stateful: bool = False, **options: Any
) -> Loader:
    """A `DataLoader` that yields the batches of a pipeline as TensorDicts on torch. It has `epoch` and `set_epoch`.

    `options` go to the DataLoader: `num_workers`, `persistent_workers`, `pin_memory` and so on. Each worker runs the
    pipeline over every `num_workers`-th sample, so which samples share a batch depends on their number.
    `stateful=True` gives torchdata's `StatefulDataLoader`, whose `state_dict()` covers the workers too.

    >>> from rfx.data import Batcher, Source
    >>> loader = data_loader(Batcher(Source([{"x": [1, 2]}, {"x": [3]}]), max_seqs=2))
    >>> [batch["x"].raw_tensor.tolist() for batch in loader]
    [[[1, 2], [3, 0]]]
    """
    for name in ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"):
        if name in options:
            raise TypeError(f"data_loader: {name} has no meaning here. The pipeline orders and batches the samples.")
    pipeline = batches if isinstance(batches, Stage) else Reader(batches, "data_loader")
    _check_workers(pipeline._reader._dataset, options.get("num_workers", 0))
    cls: type[Loader] = Loader
    if stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader

        cls = type("StatefulLoader", (_Resumable, StatefulDataLoader), {})
    return cls(_Steps(pipeline, collate_fn), batch_size=None, collate_fn=_unchanged, **options)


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


class _Step:
    """A batch on its way from a worker, with that worker's own progress."""

    def __init__(self, worker: int, progress: float | None, batch: Any, *, opening: bool = False) -> None:
        self.worker, self.progress, self.batch, self.opening = worker, progress, batch, opening

    def pin_memory(self) -> _Step:
        if isinstance(self.batch, rfx.TensorDict):
            self.batch = self.batch.pin_memory()
        else:
            self.batch = torch.utils.data._utils.pin_memory.pin_memory(self.batch)
        return self


class _Steps(IterableDataset):
    """What each worker runs."""

    def __init__(self, pipeline: Stage, collate_fn: Callable[[Any], Any]) -> None:
        self.pipeline, self.collate_fn = pipeline, collate_fn
        # Persistent workers keep their copy of the pipeline, so the epoch reaches them through shared memory.
        self.epoch = torch.tensor(pipeline.epoch).share_memory_()
        self._opened = self._loaded = False
        self._before_peek: dict[str, Any] | None = None

    def _join(self) -> tuple[int, int]:
        if info := get_worker_info():
            self.pipeline._worker = (info.id, info.num_workers)
        return self.pipeline._worker

    def __iter__(self) -> Iterator[_Step]:
        worker, num_workers = self._join()
        self.pipeline.set_epoch(int(self.epoch))
        self._opened = num_workers == 1 or (self._loaded and self._opened)
        self._loaded, self._before_peek = False, None
        return self._steps(iter(self.pipeline), worker)

    def _steps(self, batches: Iterator[Any], worker: int) -> Iterator[_Step]:
        if not self._opened:
            # Before any batch, each worker tells whether it has one. One without would keep the progress below 1.
            self._opened, self._before_peek = True, self.pipeline.state_dict()
            first = list(itertools.islice(batches, 1))
            yield _Step(worker, None if first else 1.0, None, opening=True)
            self._before_peek, batches = None, itertools.chain(first, batches)
        for batch in batches:
            result = self.collate_fn(batch)
            if isinstance(result, rfx.TensorDict):
                result = result.to("torch")
            yield _Step(worker, batch_progress(batch), result)

    def state_dict(self) -> dict[str, Any]:
        return {"opened": self._opened, "pipeline": self._before_peek or self.pipeline.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._join()
        self.pipeline.load_state_dict(state["pipeline"])
        self._opened, self._loaded = state["opened"], True


class Loader(DataLoader):
    """What `data_loader` returns."""

    dataset: _Steps
    #: The latest pass: its epoch, each worker's progress, whether it has ended.
    _position: dict[str, Any] | None = None

    @property
    def epoch(self) -> int:
        """The epoch that iterating gives, from 1."""
        return self.dataset.pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the pipeline's epoch. Workers learn it when the next iterator is made."""
        self.dataset.pipeline.set_epoch(epoch)
        self._position = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start({"epoch": self.epoch, "progress": [0.0] * max(self.num_workers, 1), "ended": False})

    def _start(self, position: dict[str, Any]) -> Iterator[Any]:
        pipeline = self.dataset.pipeline
        if self.num_workers > 0:
            advice = "Pass stateful=True to data_loader, and save and load the loader's state."
            if (loaded := pipeline._loaded()) and loaded.states[0].count:
                raise ValueError(f"data_loader: workers cannot go on from a state loaded into the pipeline. {advice}")
            pipeline._pass = pipeline._fresh()
            pipeline._pass.started, pipeline._pass.unknown = True, f"this pipeline runs in loader workers. {advice}"
        self.dataset.epoch.fill_(self.epoch)
        self._position = position
        return self._batches(iter(()) if position["ended"] else super().__iter__(), position)

    def _batches(self, steps: Iterator[_Step], position: dict[str, Any]) -> Iterator[Any]:
        progress = position["progress"]
        shares = self.dataset.pipeline._reader._shares(len(progress))
        for step in steps:
            if step.progress is not None and (shares or not step.opening):
                progress[step.worker] = step.progress
            if step.opening:
                continue
            if len(progress) > 1 and step.progress is not None and isinstance(step.batch, rfx.TensorDict):
                total = sum(p * n for p, n in zip(progress, shares)) / sum(shares) if shares else max(progress)
                yield stamp(step.batch, [{"complete_frac": total}])
            else:
                yield step.batch
        position["ended"] = True


class _Resumable(Loader):
    """Goes before StatefulDataLoader, and makes its states behave like a pipeline's.

    Left alone, it would carry a loaded position into another epoch, and repeat an epoch that was saved at its end.
    """

    _resume: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, in all workers."""
        if self._resume and self._resume["pipeline"]["epoch"] == self.epoch:
            return copy.deepcopy(self._resume)
        pipeline = self.dataset.pipeline
        position = self._position if self._position and self._position["epoch"] == self.epoch else None
        return {
            "pipeline": _state.save(pipeline._loaded() or pipeline._fresh(), pipeline._layout()),
            "num_workers": self.num_workers,
            "position": copy.deepcopy(position),
            "torchdata": super().state_dict() if position and not position["ended"] else {},  # type: ignore[misc]
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        if not isinstance(state, Mapping) or set(state) != {"pipeline", "num_workers", "position", "torchdata"}:
            raise ValueError("data_loader: this is not the state of a loader. Pass what its state_dict() returned.")
        if state["position"] and not state["position"]["ended"] and state["num_workers"] != self.num_workers:
            raise ValueError(
                f"data_loader: the state was saved within an epoch with num_workers={state['num_workers']}, and here "
                f"num_workers={self.num_workers}. The batches depend on that number, so use the same."
            )
        self.dataset.pipeline.load_state_dict(state["pipeline"])
        self._resume, self._position = copy.deepcopy(dict(state)), None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state, self._resume = self._resume, None
        if not state or not state["position"] or state["position"]["epoch"] != self.epoch:
            return super().__iter__()
        super().load_state_dict(state["torchdata"])  # type: ignore[misc]
        return self._start(state["position"])
