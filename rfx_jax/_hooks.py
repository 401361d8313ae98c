"""A check of traced values that only checkify sees, and the private names of JAX's that it takes.

``checkify.debug_check`` has an effect. That takes a jitted function off JAX's fast way of calling, which adds about
100 µs to each call, and keeps it from being serialized. This primitive has none, and compiles to nothing.
"""

from __future__ import annotations

from typing import Any

import jax
from jax._src import config, core
from jax._src.checkify import checkify_jaxpr, error_checks
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

# Later releases have these as jax.enable_x64 and jax.extend.core.get_opaque_trace_state.
enable_x64, trace_state = config.enable_x64, core.get_opaque_trace_state

check = Primitive("rfx_check")
check.multiple_results = True
check.def_impl(lambda condition, message: [])
check.def_abstract_eval(lambda condition, message: [])
mlir.register_lowering(check, lambda context, condition, message: [])
batching.primitive_batchers[check] = lambda operands, axes, message: (check.bind(*operands, message=message), [])
partial_eval.dce_rules[check] = lambda used, equation: ([True], equation)  # a gradient would prune it, as unused


def _checked(error: Any, enabled: Any, condition: Any, message: str) -> Any:
    text = message.replace("{", "{{").replace("}", "}}")
    traced = jax.make_jaxpr(lambda condition: checkify.check(condition.all(), text))(condition)
    return checkify_jaxpr(traced, enabled, error, condition)


error_checks[check] = _checked
