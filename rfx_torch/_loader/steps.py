"""A batch on its way from the process that makes it to the loop that asked for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

import rfx

from .._hooks import pin_nest


@dataclass
class Step:
    batch: Any
    #: Where the pass stands once the batch is delivered.
    mark: Any

    def pin_memory(self) -> Step:
        self.batch = self.batch.pin_memory() if isinstance(self.batch, rfx.TensorDict) else pin_nest(self.batch)
        return self


def collated(collate_fn: Callable[[Any], Any], batch: Any) -> Any:
    result = collate_fn(batch)
    if not isinstance(result, rfx.TensorDict):
        return result
    with on_the_host():
        return result.to("torch")


def on_the_host() -> AbstractContextManager[Any]:
    """Batches, and the seed that torch draws for its workers, belong on the host, whatever the default device is."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def unchanged(step: Any) -> Any:
    return step
