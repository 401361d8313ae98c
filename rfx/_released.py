"""What the pickles of rfx 0.1 name besides ``rfx._stored.load``: Packings, and the public functions and classes.

A pickle finds a class or a function by the module that defined it, so the names of those modules have to answer.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from ._backends import NUMPY, backend_named
from ._core.dim import Dim
from ._core.placement import Place
from ._core.structure import extents
from ._core.tensor import Tensor, make

_FLAT_MODULES = (
    "_apply _attention_mask _backend _clip _convert _dim _elementwise _gather _native _pack _packing _reduce _scatter "
    "_sequence _shape _tensor _tensor_dict"
)


def old_module(name: str, **members: Any) -> None:
    """Let pickle find these members under the name of a module that a release had."""
    vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


class _Fields:
    """Stands in for a private class, and takes its fields whether they were slots or not."""

    def __setstate__(self, state: Any) -> None:
        for fields in state if isinstance(state, tuple) else [state]:
            vars(self).update(fields or {})


def parts_in_plan(state: tuple[None, dict[str, Any]]) -> tuple[Tensor | None, Dim, tuple[Dim, ...]]:
    """The mask, the packed Dim and the padded ones of a Packing that was stored with its whole plan."""
    plan = state[1]["_plan"]
    if not plan._masked:
        return None, plan.dim, plan.dims
    planner, home = backend_named(plan.at.backend.name), backend_named(plan.home.backend.name)
    chosen = plan._selected if plan.runs is None else plan.runs._mask
    mask = make(planner.reshape(chosen, extents(plan.padded)), plan.padded, planner, "bool")
    return Place(home, plan.home.like).bring(mask), plan.dim, plan.dims


def answer_to_old_names(public: dict[str, Any]) -> None:
    for name in _FLAT_MODULES.split():
        old_module(f"rfx.{name}", **public)
    for name, op in public.items():  # its own module has the bare op, which would not pass a failed check on
        if hasattr(op, "__wrapped__"):
            old_module(op.__wrapped__.__module__, **{name: op})
    old_module("rfx._plan", Plan=_Fields)
    old_module("rfx._place", Place=_Fields)
    old_module("rfx._native", Runs=_Fields)
    old_module("rfx._numpy_backend", NumpyBackend=type(NUMPY))
