"""The one way from the core to the layers that are built on it.

Operators, ``repr`` and pickling are methods of the classes, but their work is done further up.
``rfx/__init__.py`` puts the functions that do it here.
"""

from collections.abc import Callable
from typing import Any

binary: Callable[..., Any]
unary: Callable[..., Any]
unbind: Callable[..., Any]
to_list: Callable[..., Any]
to_array: Callable[..., Any]
header: Callable[..., str]
tensor_repr: Callable[..., str]
dim_with_sizes: Callable[..., str]
to_html: Callable[..., str]
store_dim: Callable[..., tuple[Any, ...]]
store_tensor: Callable[..., tuple[Any, ...]]
store_tensor_dict: Callable[..., tuple[Any, ...]]
store_packing: Callable[..., tuple[Any, ...]]
parts_in_plan: Callable[..., tuple[Any, ...]]
