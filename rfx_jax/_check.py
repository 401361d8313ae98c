"""A check of traced values, as a primitive of JAX's.

It takes a bool that says whether the check has failed, and gives the same bool back. On the way, a compiled program
calls back into Python to raise, but only if it has. The results of an op depend on that bool, so the check stays in
every program that needs them. An effect would keep it too, but would add about 100 µs to each call of the program.

It is a primitive because only the lowering knows whether a program can raise. Where it cannot, the results are NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from rfx._frameworks import Raw

from . import _hooks

FAILED = "A check of rfx's failed. "  # JAX wraps the error of a callback in a traceback; this finds it there

_check = Primitive("rfx_check")


def raising(failed: Raw, message: str) -> Raw:
    """The same bool. Computing it raises if it is True, wherever a program can raise."""
    return _check.bind(failed, message=message)


def spoiling_gradients(raw: Raw, sources: Sequence[Raw], failed: Raw) -> Raw:
    # Without a message the primitive is a constant False wherever a check raises, so that XLA folds all this away.
    return _tied(raw, list(sources), _check.bind(failed, message=None))


@jax.custom_jvp
def _tied(raw: Raw, sources: list[Raw], failed: Raw) -> Raw:
    return raw


@_tied.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Raw, Raw]:
    (raw, _, failed), (tangent, others, _) = primals, tangents
    total = sum([other.sum().real.astype(raw.dtype) for other in others], start=tangent)
    return _tied(*primals), jnp.where(failed, total * jnp.where(failed, math.nan, 1).astype(raw.dtype), tangent)


def _eagerly(failed: Raw, message: str | None) -> Raw:
    if message is not None and failed.any():
        raise ValueError(message)
    return failed


def _raise(message: str) -> NoReturn:
    raise ValueError(FAILED + message)


def _calling_back(failed: Raw, message: str | None) -> Raw:
    if message is None:
        return jnp.zeros_like(failed)

    def call_back() -> Raw:
        return failed | jax.pure_callback(functools.partial(_raise, message), jax.ShapeDtypeStruct((), bool))

    return lax.cond(failed.any(), call_back, lambda: failed)


def _lowered(context: Any, failed: Any, message: str | None) -> Any:
    if not _hooks.can_raise(context):
        return [failed]
    return mlir.lower_fun(functools.partial(_calling_back, message=message), multiple_results=False)(context, failed)


def _checkified(*arguments: Any, message: str | None) -> tuple[checkify.Error, Raw]:
    """Under checkify a failure joins the errors so far, and does not raise."""
    *_, error, enabled, failed = arguments
    if message is None:
        return error, failed

    def report() -> None:
        checkify.check_error(error)
        checkify.check(~failed.any(), message.replace("{", "{{").replace("}", "}}"))

    return checkify.checkify(report, enabled)()[0], failed


_check.def_impl(_eagerly)
_check.def_abstract_eval(lambda failed, message: failed)
batching.defvectorized(_check)
mlir.register_lowering(_check, _lowered)
_hooks.register_checkify_rule(_check, _checkified)
