"""Tensor and TensorDict as dataclasses, which is how FSDP, DDP and Lightning find and replace the arrays in them.

There are two ways to rebuild a dataclass. torch calls the constructor with the fields. Lightning takes a copy that
shares the fields, and assigns each of them. A Tensor allows that on such a copy alone, and once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def with_fields(*names: str) -> Callable[[Class], Class]:
    """Make a class pass for a dataclass of these attributes, which its constructor takes as keywords."""

    def decorate(cls: Class) -> Class:
        model: Any = dataclasses.make_dataclass(cls.__name__, names, init=False, repr=False, eq=False)
        for name in ("__dataclass_fields__", "__dataclass_params__"):
            setattr(cls, name, getattr(model, name))
        return cls

    return decorate


def assigned_by(assign: Callable[[Any, str, Any], None], cls: Any) -> None:
    """Give each field, which is a property, the setter ``assign(instance, name, value)``."""

    def setter(name: str) -> Callable[[Any, Any], None]:
        return lambda instance, value: assign(instance, name, value)

    for field in dataclasses.fields(cls):
        setattr(cls, field.name, getattr(cls, field.name).setter(setter(field.name)))


def is_shared(field: object, memo: dict[int, Any]) -> bool:
    """Whether the caller of ``deepcopy`` has said that the copy is to share this field, in order to assign it."""
    return id(field) in memo and memo[id(field)] is field
