"""Launching. ``function[grid](...)`` takes longer than a small move, so compiled kernels are kept and run directly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from rfx._frameworks import Raw

from . import Unsupported, failed

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_MAX_PROGRAMS = 2**31 - 1
# The releases whose `CompiledKernel.run` is known to take its arguments as they are given here.
direct = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
OPTIONS = {"enable_fp_fusion": True}  # the default, but Triton 3.9 warns that it will change unless it is named
_ROCM = torch.version.hip is not None


def current_stream(device: int) -> int:
    return triton.runtime.driver.active.get_current_stream(device)


def capturing(like: Raw) -> bool:
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


class Kernel:
    """A Triton function whose parameters are arrays or None, then ``tl.int64`` numbers, then constants.

    It is compiled for the arrays' dtypes and alignment and for the constants, and never for the numbers. The key of a
    kept kernel must tell apart all that Triton does. The first ``words`` arrays are read as integers of their items'
    width. With ``asserts``, its assertions are kept.
    """

    def __init__(self, function: Callable[..., None], words: int, asserts: bool) -> None:
        parameters = inspect.signature(function).parameters
        numbers = [name for name, parameter in parameters.items() if parameter.annotation is tl.int64]
        self.function = triton.jit(function, do_not_specialize=numbers, debug=asserts)
        self.words = words
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, device: int, programs: int, arrays: Sequence[Raw], numbers: Sequence[int], *constants: Any
    ) -> None:
        """Launch on the current stream of ``device``, which is the current one. The arrays are contiguous."""
        if not 0 < programs <= _MAX_PROGRAMS:
            raise Unsupported
        try:
            self._launch(device, programs, arrays, (*numbers, *constants), [device, *constants])
        except Unsupported:
            raise
        except Exception as error:
            failed(error)
            raise Unsupported from error

    def _launch(self, device: int, programs: int, arrays: Sequence[Raw], rest: Sequence[Any], key: list[Any]) -> None:
        global direct
        pointers: list[int | None] = []
        for raw in arrays:
            if raw is None:
                pointers.append(None)
                key.append(None)
            else:
                pointer = raw.data_ptr()
                pointers.append(pointer)
                key.append((raw.dtype, pointer % 16 == 0, raw.is_cuda))  # only Triton's own launch refuses a host's
        if _ROCM:  # there Triton addresses an array in 32 bits if that reaches all of its storage
            key += [raw.untyped_storage().nbytes() < 2**31 for raw in arrays if raw is not None]
        compiled = self._compiled.get(tuple(key))
        if compiled is None:
            if capturing(arrays[0]):  # loading a kernel could spoil the capture
                raise Unsupported
            self._compiled[tuple(key)] = self.function[programs, 1, 1](*self.typed(arrays), *rest, **OPTIONS)
            return
        if direct:
            try:
                head = (current_stream(device), compiled.function, compiled.packed_metadata, None, None, None)
                compiled.run(programs, 1, 1, *head, *pointers, *rest)
                return
            except (TypeError, AttributeError):  # it refused the arguments, so nothing has run
                direct = False
        compiled[programs, 1, 1](*arrays, *rest)

    def typed(self, arrays: Sequence[Raw]) -> list[Any]:
        """The arrays with the dtypes that the function sees."""
        return [
            raw if raw is None or number >= self.words else triton.reinterpret(raw, _WORDS[raw.element_size()])
            for number, raw in enumerate(arrays)
        ]


def kernel(words: int = 0, asserts: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, words, asserts)
