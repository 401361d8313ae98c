"""The kernels for a backend whose arrays they cannot read as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backends import Backend, Raw
from . import loading

_PLAIN = {type(None), bool, int, float, bytes, list, np.ndarray}  # asking a backend about these would take longer


class Lending:
    """Has each kernel as a method, for which the backend lends its arrays' memory, and adopts that of the result."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        backend, kernel = self._backend, getattr(loading.kernels, name)

        def lent(values: Sequence[Any], owned: list[Raw]) -> list[Any]:
            results = list(values)
            for place, value in enumerate(values):
                if type(value) in _PLAIN:
                    continue
                if type(value) is tuple:
                    results[place] = tuple(lent(value, owned))
                elif backend.owns(value):
                    owned.append(value)
                    results[place] = backend._memory(value)
            return results

        def call(*arguments: Any) -> Any:
            owned: list[Raw] = []  # the last array among a kernel's arguments has the dtype of its result
            result = kernel(*lent(arguments, owned))
            return backend.adopt(result, backend.dtype(owned[-1])) if type(result) is np.ndarray else result

        setattr(self, name, call)
        return call
