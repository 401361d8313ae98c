"""The loader with workers that resumes. It needs torchdata."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from rfx.data import _saved

from ._loader import Loader, Position, Run

_CALLER = "data_loader"
_KEYS = {"pipeline", "num_workers", "position", "torchdata"}


class StatefulLoader(Loader, StatefulDataLoader):
    """A StatefulDataLoader whose states behave like a pipeline's.

    Left alone, it would carry a loaded position into another epoch, repeat an epoch that was saved at its end, and
    count a batch that it failed to deliver. Without workers, the pipeline's own state is all that is needed.
    """

    #: What a loaded state holds for the next iterator.
    _resume: Run | None = None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stood when it last gave a batch, in all workers."""
        pipeline = self.dataset.pipeline
        run = next((run for run in (self._resume, self._run) if run and run.epoch == self.epoch), None)
        position = run.position if run else None
        if position and not position.ended and not self.num_workers:
            own = pipeline.state_dict()
        else:
            own = _saved.save((None if position else pipeline._loaded()) or pipeline._fresh(), pipeline._layout())
        return _saved.sealed(
            {
                "version": _saved.VERSION,
                "pipeline": own,
                "num_workers": self.num_workers,
                "position": [list(position.progress), position.ended] if position else [],
                "torchdata": _saved.packed(position.workers or {} if position else {}),
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and make the next iterator go on from `state`. A state that is refused changes nothing."""
        if not isinstance(state, Mapping) or set(state) not in (_KEYS, {*_KEYS, "version", "checksum"}):
            raise ValueError(f"{_CALLER}: this is not the state of a loader. Pass what its state_dict() returned.")
        _saved.check_version(_CALLER, state.get("version", 1))
        pipeline = self.dataset.pipeline
        try:
            own, position = self._read(state) if "version" in state else self._read_format_1(state)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise _saved.damaged(_CALLER, error) from error
        loaded = pipeline._checked(_CALLER, own, (0, 1))
        if position and not position.ended and state["num_workers"] != self.num_workers:
            raise ValueError(
                f"{_CALLER}: the state was saved within an epoch with num_workers={state['num_workers']}, and here "
                f"num_workers={self.num_workers}. The batches depend on that number, so use the same."
            )
        if position and position.workers and "version" not in state:
            self._audit_workers(position.workers, loaded.epoch)
        pipeline.load_state_dict(own)
        self._resume, self._run = Run(loaded.epoch, position) if position else None, None

    def _read(self, state: Mapping[str, Any]) -> tuple[Any, Position | None]:
        _saved.check_seal(state)
        if not state["position"]:
            return state["pipeline"], None
        progress, ended = state["position"]
        return state["pipeline"], Position(tuple(progress), ended, _saved.unpacked(state["torchdata"]))

    def _read_format_1(self, state: Mapping[str, Any]) -> tuple[Any, Position | None]:
        own, saved, inner = state["pipeline"], state["position"], copy.deepcopy(state["torchdata"])
        if bool(inner) != bool(saved and not saved["ended"]) or (saved and saved["epoch"] != own["epoch"]):
            raise ValueError("its position does not agree with its workers' states")
        if not saved:
            return own, None
        if len(saved["progress"]) != max(state["num_workers"], 1):
            raise ValueError("it does not have the progress of each worker")
        if inner and not state["num_workers"]:
            own, inner = inner["dataset_state"]["pipeline"], {}
            if own["epoch"] != saved["epoch"]:
                raise ValueError("its epochs differ")
        return own, Position(tuple(saved["progress"]), saved["ended"], inner)

    def _audit_workers(self, workers: Mapping[str, Any], epoch: int) -> None:
        """Format 1 has no checksum, and a worker would refuse its part only when the loader is iterated."""
        for worker in range(self.num_workers):
            try:
                state = workers["_snapshot"]["_worker_snapshots"][f"worker_{worker}"]["dataset_state"]["pipeline"]
            except (KeyError, TypeError) as error:
                raise _saved.damaged(_CALLER, error) from error
            if self.dataset.pipeline._checked(_CALLER, state, (worker, self.num_workers)).epoch != epoch:
                raise _saved.damaged(_CALLER, ValueError("its epochs differ"))

    def _first_position(self) -> Position:
        if not self._resume or self._resume.epoch != self.epoch:
            return super()._first_position()
        StatefulDataLoader.load_state_dict(self, copy.deepcopy(self._resume.position.workers or {}))
        return self._resume.position

    def _started(self) -> None:
        self._resume = None

    def _workers_state(self, steps: Any) -> Mapping[str, Any] | None:
        return steps.state_dict() if self.num_workers else None
