"""The part of the backend protocol for gradients and training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .arrays import Raw, Saved
from .tracing import Tracing


class Gradients(Tracing):
    """The defaults suit a framework that has no gradients."""

    def gradients_enabled(self) -> bool:
        """Whether any gradient may be recorded now, such as that of a weight which rfx does not see."""
        return False

    def records_gradient(self, raw: Raw) -> bool:
        """Whether ops on this array are being recorded for a gradient."""
        return False

    def _records_eagerly(self, raw: Raw) -> bool:
        """``records_gradient`` where the C kernels run, so that nothing traces or transforms."""
        return self.records_gradient(raw)

    def stop_gradient(self, raw: Raw) -> Raw:
        """The same values, through which no gradient passes."""
        return raw

    def linear(self, raw: Raw, forward: Callable[[Raw], Raw], adjoint: Callable[[Raw], Raw]) -> Raw:
        """``forward(raw)`` in eager mode, with ``adjoint`` as its gradient. The adjoint is itself differentiable."""
        return forward(raw)

    def _with_adjoint(
        self, forward: Callable[..., Raw], adjoint: Callable[..., Sequence[Raw]], saves: Saved, *raws: Raw
    ) -> Raw | None:
        """As ``linear``, for ``forward(*raws)``; or None if the framework cannot.

        ``adjoint(gradient, wanted, *saved)`` gives a gradient for each of ``raws`` that is ``wanted``, and else None.
        """
        return None

    def _takes_adjoints(self, sums: bool = False) -> bool:
        """Whether ``linear`` is to be called now. If not, the framework differentiates the ops that it is shown.

        ``sums`` says that the gradient adds up many values, which the framework's own might do imprecisely.
        """
        return not self.tracing() and type(self).linear is not Gradients.linear

    def _spoiling_gradients(self, raw: Raw, sources: Sequence[Raw], failed: Raw) -> Raw:
        """The array. If a check has ``failed``, its whole gradient is NaN, and so is that of each of the sources."""
        return raw

    def _refusing_statistics(self, why: str) -> AbstractContextManager[Any]:
        """A context in which a layer that takes batch statistics is an error. ``why`` ends its message."""
        return nullcontext()

    def _refusing_sharding(self, why: str) -> AbstractContextManager[Any]:
        """The same for a layer that all ranks must call equally often."""
        return nullcontext()
