"""Gradients on TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from rfx._frameworks import Backend, Raw, Saved

from .. import _hooks
from .arrays import scalar


class TensorFlowGradients(Backend):
    def gradients_enabled(self) -> bool:
        return _hooks.taping() or not tf.executing_eagerly()  # a graph may be differentiated later

    def records_gradient(self, raw: Raw) -> bool:
        return self.gradients_enabled() and (raw.dtype.is_floating or raw.dtype.is_complex)

    def stop_gradient(self, raw: Raw) -> Raw:
        return tf.stop_gradient(raw)

    def linear(self, raw: Raw, forward: Callable[[Raw], Raw], adjoint: Callable[[Raw], Raw]) -> Raw:
        return self._with_adjoint(forward, lambda gradient, wanted: [adjoint(gradient)], "nothing", raw)

    def _takes_adjoints(self, sums: bool = False) -> bool:
        return tf.executing_eagerly() or (sums and not _hooks.under_xla() and not _hooks.vectorizing())

    def _spoiling_gradients(self, raw: Raw, sources: Sequence[Raw], failed: Raw) -> Raw:
        def adjoint(gradient: Raw, wanted: Sequence[bool], *raws: Raw) -> list[Raw]:
            blanks = [self.where(failed, math.nan, scalar(0, source.dtype)) for source in raws[1:]]
            spread = [self.broadcast_to(blank, self.shape(source)) for blank, source in zip(blanks, raws[1:])]
            return [self.where(failed, math.nan, gradient), *spread]

        return self._with_adjoint(lambda raw, *_: raw, adjoint, "operands", raw, *sources)

    def _with_adjoint(
        self, forward: Callable[..., Raw], adjoint: Callable[..., Sequence[Raw]], saves: Saved, *raws: Raw
    ) -> Raw:
        raws, wanted = tuple([self.convert(raw, None) for raw in raws]), [True] * len(raws)

        def with_gradient(*raws: Raw) -> tuple[Raw, Callable[[Raw], Sequence[Raw]]]:
            result = forward(*raws)
            result = tf.identity(result) if any(result is raw for raw in raws) else result
            saved = raws if saves == "operands" else [result] if saves == "result" else []
            return result, lambda gradient: adjoint(tf.convert_to_tensor(gradient), wanted, *saved)

        if not tf.executing_eagerly():
            return tf.custom_gradient(with_gradient)(*raws)
        with _hooks.stop_recording():  # as tf.custom_gradient does, but without its slow search for variables
            result, backward = with_gradient(*raws)
        _hooks.record_operation("rfx", [result], raws, backward)
        return result
