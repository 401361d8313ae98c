"""Recipes: the part of an op that depends only on the structure of its operands, worked out once for each pattern.

A recipe is a pure function of an op's arguments. It runs every check of structure, and returns tuples of axis numbers,
names, dtypes, and the arguments' own Dims and arrays. It may look at which Dims there are, their names and kinds,
how they are shared and nested, at dtypes and backends, at strings and bools, and at the type of a number. That is the
*pattern* of a call. It may not look at a value, an extent, a Tensor's name or the keys of a dict, except to word an
error.

``pattern.c`` makes a key of the pattern, and numbers the Dims and arrays in it. What a recipe returns is kept as a
template with those numbers in their place, and filled with the Dims and arrays of each later call. So the cache holds
no Dim, array, error or engine. Without that module, and inside a compiled function, recipes run at every call.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._backends import Backend
from .dim import Dim, scope
from .tensor import Tensor

MAX_PATTERNS = 4096
Function = TypeVar("Function", bound=Callable[..., tuple[Any, ...]])

_templates: dict[int, tuple[Any, Any]] = {}  # by the hash of its key, each key and its template
_modules = sys.modules
try:
    _pattern: Any = importlib.import_module("rfx._core._pattern")
    _pattern.learn(Dim, Tensor, Backend)
except ImportError:
    _pattern = None


def recipe(function: Function) -> Function:
    @functools.wraps(function)
    def cached(*arguments: Any) -> Any:
        torch = _modules.get("torch")  # `under_dynamo`, written out
        compiling = torch is not None and torch.compiler.is_dynamo_compiling()  # it would guard on the cache's state
        if compiling or scope.current is not None or _pattern is None:
            return function(*arguments)
        return _pattern.recall(_templates, function, arguments) or _learn(function, arguments)

    return cached  # type: ignore[return-value]


def _learn(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    result, pattern = function(*arguments), _pattern.describe(function, arguments)
    if pattern is not None:
        hashed, key, things = pattern
        if len(_templates) >= MAX_PATTERNS:
            _templates.clear()  # one step, so that threads need no lock
        _templates[hashed] = key, _template(result, {id(thing): bytes([number]) for number, thing in enumerate(things)})
    return result


def _template(value: Any, numbers: dict[int, bytes]) -> Any:
    if id(value) in numbers:
        return numbers[id(value)]
    if isinstance(value, tuple):
        items = [_template(item, numbers) for item in value]
        return [type(value), *items] if any(type(item) in (bytes, list) for item in items) else value
    if value is None or isinstance(value, (int, str, Backend)):
        return value
    raise TypeError(f"A recipe returned a {type(value).__name__} that is not part of its pattern. Return tuples.")
