from typing import Any

def learn(dim: type, tensor: type, backend: type, /) -> None:
    """Tell the module the three classes. This comes first."""

def describe(function: Any, arguments: tuple[Any, ...], /) -> tuple[int, Any, tuple[Any, ...]] | None:
    """The hash and the key of a call, and its Dims and arrays by their numbers. None if an argument has no pattern."""

def recall(templates: dict[Any, Any], function: Any, arguments: tuple[Any, ...], /) -> Any:
    """The template for a call's key, filled with its Dims and arrays; or None."""
