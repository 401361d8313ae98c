"""A call's results carry the Verdict on its arguments, and on the checks that it could not raise itself.

Every public op and method is wrapped by ``checked``, so an op only has to call ``Backend.check``. A Tensor holds its
Verdict, and a Dim's is that of its sizes. It follows the data and no global state, so it never leaves its own trace.
The same wrapper ends a call on a mesh of devices; see sharding.py.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._backends import backend_of
from .._backends.meshes import used as meshes_used
from .._backends.verdicts import FRAMEWORKS, Verdict, alive, joined, thread
from . import sharding
from .contents import is_packing, tensors_in
from .dim import Dim
from .tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
_modules, _loaded = sys.modules, sys.modules.keys()


class _CallingBack(list[Verdict]):
    """The checks of an op that runs a user's function. That may trace by itself, so its calls keep theirs apart."""


def checked(op: Function, calls_back: bool = False) -> Function:
    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = _modules.get("torch")  # `under_dynamo`, written out
        if torch is not None and torch.compiler.is_dynamo_compiling():  # its checks raise
            return op(*args, **kwargs)
        if _loaded.isdisjoint(FRAMEWORKS) and not (torch and torch.compiler.is_exporting()):
            return op(*args, **kwargs)  # the rest is a twentieth of a small call
        outer = thread.deferred
        if type(outer) is list:  # a step of another op
            return op(*args, **kwargs)
        own = thread.deferred = _CallingBack() if calls_back else []
        try:
            if meshes_used:
                sharding.reopen(args, kwargs)
            result = op(*args, **kwargs)
        finally:
            thread.deferred = outer
            mesh = sharding.closed() if meshes_used else None
        if mesh is not None:
            if op.__name__ == "__init__":
                sharding.typed(mesh, (*args[1:], *kwargs.values()), own, args[0])
            else:
                result = sharding.typed(mesh, (*args, *kwargs.values()), own, result)
        if not alive:
            return result
        if op.__name__ == "__init__":
            _hand_on((args[1:], kwargs), own, args[0])
            return None
        return _hand_on((args, kwargs), own, result)

    return call  # type: ignore[return-value]


def _hand_on(arguments: Any, own: list[Verdict], result: Any) -> Any:
    given, found = tensors_in(arguments, {}), tensors_in(result, {})
    verdict = joined([*map(_verdict_on, (given | found).values()), *own])
    if verdict is None:
        return result
    if backend_of(result) is not None:
        return verdict.applied(result)
    # Sizes that can be read owe nothing to a traced value, and their Dim may outlive the trace.
    known = {id(dim._size) for dim in found.values() if isinstance(dim, Dim) and _has_readable_sizes(dim)}
    new = [x for key, x in found.items() if isinstance(x, Tensor) and key not in given and key not in known]
    if not new and verdict not in map(_verdict_on, found.values()):
        dim = result.dim if is_packing(result) else result
        if isinstance(dim, Dim):  # an out_dim, or one without sizes
            dim._doubt = verdict.backend._trace(), verdict
    # The NaN that comes back from the results would become a gradient of zero for just the values that a mask drops.
    # So it is put in again wherever floats meet this Verdict for the first time.
    floats = [x for x in given.values() if isinstance(x, Tensor) and _has_gradient(x)]
    sources = [x._raw for x in floats if x._verdict is not verdict]
    for x in new:
        x._verdict = verdict
        if (sources or not floats) and _has_gradient(x) and not x._backend.is_variable(x._raw):
            x._raw = x._backend._spoiling_gradients(x._raw, sources, verdict.failed)
    return result


def _verdict_on(value: Tensor | Dim) -> Verdict | None:
    if isinstance(value, Tensor):
        return value._verdict
    if value._doubt is None:
        return None
    trace, verdict = value._doubt
    return verdict if trace == verdict.backend._trace() else None  # the Dim may be older than that trace


def _has_readable_sizes(dim: Dim) -> bool:
    return dim._size is not None and dim._size._view() is not None


def _has_gradient(x: Tensor) -> bool:
    return x._backend.records_gradient(x._raw) and "float8" not in x._dtype
