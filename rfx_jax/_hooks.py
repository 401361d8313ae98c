"""What differs between JAX's releases, and the two things that a primitive's rules need which JAX does not publish."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

_trace_state = getattr(jax.extend.core, "get_opaque_trace_state", None) or vars(jax.core)["get_opaque_trace_state"]
trace_state = functools.partial(_trace_state, None)  # older releases need an argument, which they ignore
reshard: Any = getattr(jax.sharding, "reshard", None)  # older releases have it only as an experiment


def can_raise(context: Any) -> bool:
    """Whether the program that is being lowered may raise from a callback.

    An export rejects callbacks. On several devices, those that do not raise would wait for the one that does for ever.
    """
    module, axes = context.module_context, context.module_context.axis_context
    devices = axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", None)  # pmap's has neither
    return devices == 1 and not module.lowering_parameters.for_export


def register_checkify_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """If JAX moves this table, all else still works, and a failed check raises under checkify as it does without."""
    try:
        importlib.import_module("jax._src.checkify").error_checks[primitive] = rule
    except (ImportError, AttributeError):
        pass
