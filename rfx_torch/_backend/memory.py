"""How kernels read and make torch's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from rfx._frameworks import Array, Backend, Raw, native

from .. import _triton
from .._hooks import dispatch_modes, forward_mode, has_storage, jit_tracing, transformed
from .dtypes import IN_NUMPY, INTEGERS, NAMES, PLAIN
from .gradients import is_dual
from .tracing import jit_refused

_EXCHANGES = type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"


class TorchMemory(Backend):
    _openmp = torch.backends.openmp.is_available()
    _exchanges = _EXCHANGES

    def view(self, raw: Raw) -> Array | None:
        if self.tracing() or type(raw) not in PLAIN or not raw.is_cpu:
            return None
        try:
            raw = raw.detach() if raw.requires_grad else raw
            return (raw if raw.dtype in IN_NUMPY else raw.view(INTEGERS[raw.element_size()])).numpy()
        except RuntimeError:  # a lazy conjugate or negation, or a batch of gradients without memory of its own
            return None

    def lend(self, raw: Raw) -> Raw | None:
        if type(raw) not in PLAIN or not raw.is_cpu or raw.is_neg() or raw.is_conj() or not has_storage(raw):
            return None
        if forward_mode() and is_dual(raw):
            return None
        return raw if _EXCHANGES else self.view(raw)

    def adopt(self, array: Array, dtype: str) -> Raw:
        raw = torch.from_numpy(array)
        return raw if NAMES[raw.dtype] == dtype else raw.view(getattr(torch, dtype))

    def threads(self) -> int:
        return torch.get_num_threads()

    def _lends(self, arrays: Sequence[Raw]) -> bool:
        if is_dynamo_compiling() or transformed() or dispatch_modes() or forward_mode():  # a kernel has no tangent
            return False
        if jit_tracing():
            raise jit_refused()
        kernels = native.kernels
        return kernels.readable(arrays, PLAIN) if _EXCHANGES and kernels is not None else super()._lends(arrays)

    def _device_engine(self, like: Raw, arrays: Sequence[Raw]) -> Any:
        return _triton.engine_for(self, like, arrays)

    def _multiplies_into(self, dtype: str) -> bool:
        return dtype in ("float32", "float64") and self._takes_adjoints() and not torch.is_autocast_enabled("cpu")

    def _matmul_into(self, a: Raw, b: Raw, result: Raw) -> None:
        torch.bmm(a, b, out=result)
