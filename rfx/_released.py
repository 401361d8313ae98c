"""What the pickles of both releases of rfx 0.1 name besides ``rfx._stored.load``: Packings, and public names.

A pickle finds a class or a function by the module that defined it, so the names of those modules have to answer.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from ._backends import NUMPY, backend_named
from ._core.call import Call
from ._core.dim import Dim
from ._core.structure import extents
from ._core.tensor import Tensor, make
from ._engines.portable import Engine
from ._ops.packing.packing import packing_from

#: The modules that defined public names, in one release or the other.
_MODULES = (
    "_apply _attention_mask _backend _clip _convert _dim _elementwise _gather _native _pack _packing _reduce _scatter "
    "_sequence _shape _tensor _tensor_dict _ops.apply _ops.attention_mask _ops.clip _ops.concat _ops.create "
    "_ops.derive _ops.elementwise _ops.functions _ops.gather _ops.matmul _ops.order _ops.pack _ops.packing _ops.pad "
    "_ops.reduce _ops.repeat _ops.scatter _ops.sequence _ops.shape _ops.stack _ops.window"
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
    return Call("Packing", Engine(home, plan.home.like)).bring(mask), plan.dim, plan.dims


def answer_to_old_names(public: dict[str, Any]) -> None:
    def public_name(name: str) -> Any:
        if name not in public:
            raise AttributeError(name)
        return public[name]

    for name in _MODULES.split():
        old_module(f"rfx.{name}", __getattr__=public_name)  # some are folders now, whose own names must stay
    old_module("rfx._ops.packing", packing_from=packing_from)
    old_module("rfx._plan", Plan=_Fields)
    old_module("rfx._place", Place=_Fields)
    old_module("rfx._native", Runs=_Fields)
    old_module("rfx._numpy_backend", NumpyBackend=type(NUMPY))
