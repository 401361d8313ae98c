"""The gradients of a function under test, and what must hold for them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._backends import NUMPY, Raw
from .._backends.dtypes import PLAIN_FLOATS, accumulator
from .._core.dim import Dim
from .._core.structure import extents, outer_first
from .._core.tensor import Tensor, make
from .._ops.math.elementwise import cast
from .._ops.math.reduce import reduce_sum
from ._autodiff import AUTODIFF, named_weights
from ._calls import call, has_dim, leaves_of, map_leaves, matches, results_of
from ._compare import Comparison, wrapped
from ._forms import on_backend, one_sequence


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x._backend is not NUMPY and x._dtype in PLAIN_FLOATS


class Gradients:
    """Those of a weighted sum of the valid float results: for each float Tensor among the inputs, and each weight."""

    def __init__(
        self, op: str, fn: Callable[..., Any], inputs: Any, weights: Any, batch: Dim | None, comparison: Comparison
    ) -> None:
        self._op, self._fn, self._batch, self._comparison = op, fn, batch, comparison
        self._dtypes: dict[str, str] = {}
        named = {} if weights is None else named_weights(op, weights)
        taken = {id(x._raw) for x in leaves_of(inputs).values() if isinstance(x, Tensor)}  # checked as inputs
        self._weights = {
            f"weights{path}": x for path, raw in named.items() if _is_float(x := wrapped(raw)) and id(raw) not in taken
        }
        if weights is not None and not any(_is_float(wrapped(raw)) for raw in named.values()):
            raise ValueError(f"{op}: weights holds no float array of a framework. Pass those that fn computes with.")

    def of(self, inputs: Any, case: str, per_sequence: bool = False, first: int = 0) -> dict[str, Tensor]:
        """On NumPy, by path. They must be finite, and zero in padding.

        With ``per_sequence``, only results over the batch count. The inputs start at its sequence ``first``.
        """
        op, floats = self._op, {f"inputs{path}": x for path, x in leaves_of(inputs).items() if _is_float(x)}
        sources = floats | self._weights
        backend = next((x._backend for x in sources.values()), NUMPY)
        if backend.name not in AUTODIFF or any(x._backend is not backend for x in sources.values()):
            raise ValueError(
                f"{op}: gradients need float Tensors or weights, all of one of {', '.join(AUTODIFF)}. "
                "Move the inputs there, as TensorDict.to does, or pass weights."
            )

        def loss(inputs: Any, raws: Sequence[Raw]) -> Raw:
            traced = iter(raws)
            inputs = map_leaves(lambda x: x._like(next(traced), x._dims) if _is_float(x) else x, inputs)
            terms = []
            for path, y in results_of(op, call(op, self._fn, inputs, f"{case}, for its gradients")).items():
                if _is_float(y := wrapped(y)) and (not per_sequence or has_dim(y, self._batch)):
                    y = y if y._dtype == "float64" else cast(y, "float32")
                    terms.append(reduce_sum(y * self._factors(path, y, first), axis=y._dims))
            return sum(terms[1:], terms[0])._raw if terms else None

        raws, weights = [x._raw for x in floats.values()], [x._raw for x in self._weights.values()]
        found = AUTODIFF[backend.name](op, loss, inputs, raws, weights)
        return {path: self._checked(path, x, raw, case) for (path, x), raw in zip(sources.items(), found)}

    def _factors(self, path: str, y: Tensor, first: int) -> Tensor:
        """They differ from place to place, or a softmax would have no gradient. No extent changes them."""
        phase = np.full(extents(y._dims), zlib.crc32(path.encode()) % 100.0)
        for number, dim in enumerate(outer_first(y._dims)):
            steps = np.arange(dim._extent) + (first if matches(dim, self._batch) else 0)
            rate = 0.7 + zlib.crc32(str(dim._name or number).encode()) % 1000 / 500
            phase += rate * steps.reshape([-1 if other is dim else 1 for other in y._dims])
        return make(np.asarray(np.sin(phase) + 0.25, y._dtype), y._dims, NUMPY, y._dtype)

    def _checked(self, path: str, x: Tensor, raw: Raw, case: str) -> Tensor:
        wide = accumulator(self._op, x._dtype)
        raw = x._backend.full(extents(x._dims), None, wide, None) if raw is None else x._backend.cast(raw, wide)
        gradient = on_backend(NUMPY, make(raw, x._dims, x._backend, wide))
        valid = gradient.copy_masked(0)._raw
        if not np.isfinite(valid).all():
            raise AssertionError(
                f"{self._op}: the gradient of {path} is not finite {case}. If padding poisons it, mask the operands "
                "of raw functions, and not only their results, or call them through rfx.apply."
            )
        if (wrong := np.argwhere(gradient._raw != valid)).size:
            position = ", ".join(f"{dim._name or '_'} {i}" for dim, i in zip(x._dims, wrong[0]))
            raise AssertionError(
                f"{self._op}: the padding of {path} gets the gradient {gradient._raw[tuple(wrong[0])]} at {position} "
                f"{case}. Mask the operands of raw functions, or call them through rfx.apply."
            )
        self._dtypes[path] = x._dtype
        return gradient

    def check_reached(self, gradients: dict[str, Tensor]) -> None:
        """Gradients that are all zero would pass every check."""
        paths = list(self._weights or gradients)
        if not any(gradients[path]._raw.any() for path in paths):
            raise ValueError(
                f"{self._op}: no gradient reaches the {'weights' if self._weights else 'inputs'}, so there is "
                "nothing to check. Return floats that are computed from them."
            )

    def difference(self, a: dict[str, Tensor], b: dict[str, Tensor]) -> str | None:
        """A gradient is a sum, whose rounding goes with its largest terms. So ``atol`` grows with the largest entry."""
        for path in b:
            scale = max(1.0, float(np.abs(a[path]._raw).max(initial=0)))
            if problem := self._comparison.suiting(self._dtypes[path], scale).difference(a[path], b[path], path):
                return problem
        return None

    def check_each_sequence(self, inputs: Any, count: int) -> None:
        """A sequence's own inputs get what they get alone. What all sequences share gets the sum of that."""
        together = self.of(inputs, "on the inputs as given", True)
        own = {path: x for path, x in together.items() if has_dim(x, self._batch)}
        sums = {path: cast(x, "float64") * 0 for path, x in together.items() if path not in own}
        for i in range(count):
            alone = self.of(one_sequence(inputs, self._batch, i), f"on sequence {i} alone", True, i)
            sums = {path: x._like(x._raw + alone.pop(path)._raw, x._dims) for path, x in sums.items()}
            if problem := self.difference(one_sequence(own, self._batch, i), alone):
                raise AssertionError(
                    f"{self._op}: the gradients of sequence {i} depend on the rest of the batch. Between it in the "
                    f"batch and alone, {problem}"
                )
        if problem := self.difference(together, sums):
            raise AssertionError(
                f"{self._op}: the gradients are not the sum of those of each sequence alone. Between the two, {problem}"
            )
