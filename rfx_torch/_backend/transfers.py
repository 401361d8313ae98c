"""Moving an array to another device. An upload to CUDA returns before it is done, and does not wait for the stream."""

from __future__ import annotations

from typing import Any

import torch

from rfx._frameworks import Backend, Raw

_MOST_STAGED = 2**28  # bytes; torch keeps pinned memory for good, and the system cannot swap it out
_WIDE = {torch.float64: "float64", torch.complex128: "complex128"}


def moved(backend: Backend, raw: Raw, device: Any, *, stays: bool) -> Raw:
    """``stays`` says that the array's owner leaves it as it is until the copy is done."""
    kind = torch.device(device).type
    if kind == "mps" and raw.dtype in _WIDE:
        raise TypeError(
            f"to: Apple's GPUs have no {_WIDE[raw.dtype]}. Python's floats become float64 in collate and from_list. "
            "Give float32 arrays, or use rfx.cast(x, 'float32') before the move."
        )
    if kind != "cuda" or not raw.is_cpu:  # other devices, such as Apple's, would read memory that has been freed
        return raw.to(device, non_blocking=False)
    if not backend._compiling() and torch.cuda.is_initialized():  # until then there is no work, and no pinned memory
        if torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "rfx: an array on the host cannot be uploaded inside a CUDA graph, whose replays would not see its "
                "later values. Keep it on the device, and copy new values into it before each replay. "
                "For an array that rfx makes, as range_over_dim does, pass like=."
            )
        if not backend.tracing() and _needs_staging(raw, stays):
            raw = torch.empty_like(raw, pin_memory=True).copy_(raw)
    return raw.to(device, non_blocking=True)


def _needs_staging(raw: Raw, stays: bool) -> bool:
    """CUDA reads pinned memory later, when its owner may have used it again. It reads other memory at once, but may
    first wait for the stream."""
    return not stays if raw.is_pinned() else raw.nbytes <= _MOST_STAGED
