"""Gradients and training on torch."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling, is_exporting

from rfx._frameworks import Backend, Raw

from .. import _hooks, _watching
from .._autograd import apply_linear, apply_nonlinear
from .._hooks import dispatch_modes, forward_mode, transformed
from .tracing import exporting


def is_dual(raw: Raw) -> bool:
    """Whether the array carries a tangent. The forward mode is on for all threads, or for none."""
    return isinstance(raw, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(raw).tangent is not None


class TorchGradients(Backend):
    def gradients_enabled(self) -> bool:
        return is_grad_enabled()

    def records_gradient(self, raw: Raw) -> bool:
        if raw.requires_grad and is_grad_enabled():
            return True
        if transformed():  # a batched array shows no gradient or tangent, and no_grad does not stop the forward mode
            return raw.is_floating_point() and (is_grad_enabled() or is_dynamo_compiling() or forward_mode())
        if is_dynamo_compiling() or (dispatch_modes() and exporting()):  # an export may be differentiated later
            return is_exporting() and is_grad_enabled() and raw.is_floating_point()
        return forward_mode() and is_dual(raw)

    def _records_eagerly(self, raw: Raw) -> bool:
        return raw.requires_grad and is_grad_enabled()

    def stop_gradient(self, raw: Raw) -> Raw:
        return raw.detach()

    linear = staticmethod(apply_linear)
    _with_adjoint = staticmethod(apply_nonlinear)

    def _refusing_statistics(self, why: str) -> AbstractContextManager[Any]:
        return _watching.StatisticsRefused(why)

    def _refusing_sharding(self, why: str) -> AbstractContextManager[Any]:
        return _watching.sharding_refused(why)

    def _takes_adjoints(self, sums: bool = False) -> bool:
        # A mode that only watches, as one that counts does, must not change what a checkpoint saves.
        return not (is_dynamo_compiling() or transformed() or forward_mode() or _hooks.recording_graph())
