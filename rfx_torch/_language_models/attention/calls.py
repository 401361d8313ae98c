"""The calls of models that are running, from which a layer learns what its model has not passed on to it."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class ModelCall:
    model_id: int
    config: Any
    boundaries: dict[str, Any]  # the arguments that tell the sequences apart
    has_mask: bool  # whether the caller gave one: some models make one of ones if there is none
    divided: bool = False  # whether a layer has attended within several sequences of a row


#: From the outermost call to the innermost.
RUNNING: ContextVar[tuple[ModelCall, ...]] = ContextVar("RUNNING", default=())


def call_around(layer: Any) -> ModelCall | None:
    """That of the model that the layer belongs to."""
    calls = RUNNING.get()
    return calls[-1] if calls and calls[-1].config is getattr(layer, "config", None) else None


def note_division() -> None:
    for call in RUNNING.get():
        call.divided = True
