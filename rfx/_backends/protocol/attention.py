"""The part of the backend protocol for a framework's attention kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from .arrays import Raw, Size
from .derived import Derived
from .gradients import Gradients


class Attending(NamedTuple):
    """The options of one call of ``attention``."""

    scale: float
    causal: bool = False
    window: int | None = None
    dropout: float = 0.0


class Attention(Derived, Gradients):
    """The default is made of matrix products."""

    _has_generator = False  # of random numbers, for dropout

    def _attention(self, q: Raw, k: Raw, v: Raw, mask: Raw, how: Attending) -> Raw:
        """``[B, H, T, D]``, ``[B, G, S, D]`` and ``[B, G, S, E] -> [B, H, T, E]``, where G divides H.

        ``mask`` is None, bools that are True where a key is seen, or floats to add, to be broadcast to
        ``[B, H, T, S]``. It leaves each query a key, and has the window in it. With a mask, ``causal`` is False.
        """
        (count, heads, length, size), (_, groups, keys, width) = self.shape(q), self.shape(v)
        dtype, compute = self.dtype(q), self.elementwise
        wide = "float64" if dtype == "float64" else "float32"
        rows = length * (heads // groups) if heads else length
        q = self.reshape(compute("mul", self.cast(q, wide), how.scale), [count * groups, rows, size])
        k = self.transpose(self.reshape(self.cast(k, wide), [count * groups, keys, size]), [0, 2, 1])
        scores = self.reshape(self.matmul(q, k), [count, heads, length, keys])
        if how.causal:
            like = q if self.on_device(q) else None
            mask = self.reshape(self.arange(length, like), [length, 1]) >= self.arange(keys, like)
        if mask is not None and self.dtype(mask) == "bool":
            scores = self.where(mask, scores, -math.inf)
        elif mask is not None:
            scores = compute("add", scores, self.cast(mask, wide))
        weights = self.reshape(self._weights(scores, how.dropout), [count * groups, rows, keys])
        result = self.matmul(weights, self.reshape(self.cast(v, wide), [count * groups, keys, width]))
        return self.cast(self.reshape(result, [count, heads, length, width]), dtype)

    def _weights(self, scores: Raw, dropout: float) -> Raw:
        """The softmax along the last of four axes, and then dropout."""
        lines = [*self.shape(scores)[:3], 1]
        peak = self.reshape(self.reduce("max", self.stop_gradient(scores), 3, -math.inf), lines)
        weights = self.elementwise("exp", self.elementwise("sub", scores, peak))
        return self.elementwise("truediv", weights, self.reshape(self.reduce("sum", weights, 3, 0), lines))

    def _attends_to_rows(self, like: Raw, dtype: str, size: Size) -> bool:
        """Whether ``_attention_on_rows`` serves the device of ``like``, that dtype and heads of that size."""
        return False

    def _attention_on_rows(
        self, rows: tuple[Raw, Raw, Raw], offsets: tuple[Raw, Raw], longest: tuple[Size, Size], how: Attending
    ) -> Raw:
        """``_attention`` within the sequences of packed ``[N, heads, D]``, without dropout.

        The queries and the keys each have int32 offsets, and a bound on their lengths. Rows after the last sequence
        may get anything, and so may their gradients.
        """
        raise NotImplementedError
