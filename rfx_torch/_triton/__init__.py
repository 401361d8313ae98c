"""The Triton engine, for CUDA tensors in eager mode. Only this module can be imported without Triton.

``engine`` turns each primitive into a launch of one of the ``kernels``. ``tables`` holds the plans that those read,
``operands`` prepares their arrays, and ``launch`` starts them.

- A plan is a table of each sequence's length and first packed row. Unless a Dim or a Packing has it ready, it takes one
  launch, or two with a mask or more than 512 sequences. A sorted or time-major order, and more than two ragged Dims,
  add some of torch's ops.
- Given a plan, a call is one launch, and so is its gradient for each operand. An array that is not contiguous in the
  order that the op needs is copied first. Rows move as bits, 16 bytes at a time if their size and address allow.
- A kernel is compiled on first use for the dtype, the alignment and the kind of plan, but not for a length or a feature
  width. Reductions have variants for rows of 1, up to 16, and more items. On ROCm, an array whose storage has 2 GiB or
  more gets a variant too.
- 16-bit floats add up in float32. Atomic sums in which more than 65,536 rows may meet add in float64, which takes a
  float64 copy of the result.
- An index or a number of rows on the device is checked by an assertion, as torch checks its own indices.

The portable engine does the rest, with the same results:

- compiled and traced code, ``torch.func``, the forward mode, code under a ``TorchDispatchMode``, and tensor subclasses;
- tensors on another device than the current one, and complex128;
- ``cumsum``, reductions and softmax with ``mask=``, and the positions of ``sort``, ``top_k``, argmax and argmin;
- reductions of integers and bools, ``scatter`` by another mode than sum, and ``concat`` of more than three parts;
- reductions over a few very long sequences, which the kernels would not spread over the device;
- second derivatives of reductions, softmax and clipping.

It also takes over for the rest of the process if Triton cannot find its driver, or compile or launch a kernel. If
memory runs out while a kernel loads, it takes only that call. The same holds for the first 16 warnings that
``-W error`` raises inside Triton; a further one turns the kernels off, since each costs a compilation.
"""

from __future__ import annotations

import errno
import importlib
import logging
from collections.abc import Sequence
from typing import Any

import torch

from rfx._engines import native
from rfx._frameworks import Backend, Raw, require

from .._hooks import forward_mode, has_storage, is_zero

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_engine: Any = None  # the class, once it is loaded
_failure: str | None = None  # why it is off for good
# A warning that is an error may come back with each attempt to compile, which takes far longer than the call.
_warnings_left = 16


class Unsupported(Exception):
    """The kernels cannot do this call, so the portable engine does."""


def failed(error: Exception) -> None:
    """Take note of an error of Triton's. Unless it may pass, all further calls are left to the portable engine."""
    global _engine, _failure, _warnings_left
    causes = _with_causes(error)
    if _failure is not None or any([_is_out_of_memory(cause) for cause in causes]):
        return
    if _warnings_left > 0 and any([isinstance(cause, Warning) for cause in causes]):
        _warnings_left -= 1
        return
    last_line = str(error).strip().rpartition("\n")[2]
    _engine, _failure = None, f"{type(error).__name__}: {last_line}"
    # A warning could itself be an error, and end a call that the portable engine can do.
    logging.getLogger("rfx").warning(
        "rfx: the Triton kernels are off (%s). Calls on the GPU give the same results from more launches.", _failure
    )


def _with_causes(error: BaseException | None) -> list[BaseException]:
    """Triton's compiler wraps an error once for each function that it was in."""
    return [] if error is None else [error, *_with_causes(error.__cause__ or error.__context__)]


def _is_out_of_memory(error: BaseException) -> bool:
    """The drivers of CUDA and ROCm tell it only in words. torch's cache may hold all that they could load into."""
    on_the_host = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    return on_the_host or "out of memory" in str(error)


def _load() -> Any:
    global _engine
    if _engine is None and _failure is None:
        try:
            require("The Triton engine", "triton", importlib.import_module("triton").__version__, "3.6")
            importlib.import_module("triton.runtime").driver.active.get_current_target()
            _engine = importlib.import_module(f"{__name__}.engine").Triton
        except Exception as error:  # without libcuda it is an AssertionError, and without a compiler one of several
            failed(error)
    return _engine


def status() -> str:
    """Whether the engine runs, or else why not."""
    if native.kernels is None:
        return "off (as the native kernels are)"
    if not torch.cuda.is_available():
        return "off (no CUDA device)"
    if _load() is not None:
        return "on"
    return f"off ({_failure or 'for now: loading it ran out of memory, or a warning was an error'})"


def current_device(like: Raw) -> int | None:
    """The number of the array's device, if that is where Triton launches."""
    return like.get_device() if like.is_cuda and like.get_device() == torch.cuda.current_device() else None


def engine_for(backend: Backend, like: Raw, arrays: Sequence[Raw]) -> Any:
    """The engine for the device of ``like``, or None unless the memory of each array holds just what it reads as."""
    device = current_device(like)
    if device is None or forward_mode():  # a kernel would drop a tangent
        return None
    for raw in arrays:
        if isinstance(raw, torch.Tensor):
            if type(raw) not in _PLAIN or not has_storage(raw) or raw.is_neg() or raw.is_conj() or is_zero(raw):
                return None
            if raw is not like and not raw.is_cpu and raw.device != like.device:
                return None
    engine = _engine or _load()
    return None if engine is None else engine(backend, like, device)
