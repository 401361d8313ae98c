"""torch's compilers, transformations and queues of work."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from rfx._frameworks import Array, Backend, Raw, Size, verdicts

from .. import _hooks
from .._hooks import dispatch_modes, jit_tracing, transformed
from .dtypes import PLAIN

_ONE_QUEUE = ("cpu", "mps", "meta")  # these devices have no streams and capture no graphs


def is_compiling() -> bool:
    """Whether this thread compiles or exports. torch's own function of this name is true if any thread does."""
    return is_dynamo_compiling() or (torch.compiler.is_compiling() and _hooks.recording_graph())


def exporting() -> bool:
    return is_exporting() and is_compiling()


def jit_refused() -> RuntimeError:
    return RuntimeError("torch.jit.trace would record this batch's lengths as constants. Use torch.export.")


def _as_literal(message: str) -> str:
    """inductor pastes a message between the quotes of a C++ string, and that code into a Python string."""
    printable = message if message.isprintable() else repr(message)
    return printable.replace("\\", "%5C").replace('"', "%22").replace("''", "'%27")


@torch.library.custom_op("rfx::all_batches", mutates_args=())
def _all_batches(condition: torch.Tensor) -> torch.Tensor:
    """``all``, over the axes of vmap too. It is an op because torch.compile cannot trace the unwrapping."""
    return condition.all()


_all_batches.register_fake(lambda condition: condition.new_empty(()))
_all_batches.register_vmap(lambda info, axes, condition: (_hooks.of_all_batches(condition).all(), None))


class TorchTracing(Backend):
    def tracing(self) -> bool:
        if is_dynamo_compiling():
            return True
        if jit_tracing():
            raise jit_refused()
        return transformed() or dispatch_modes() > 0

    def size(self, raw: Raw) -> Size:
        size = raw.item()
        if is_compiling():
            _hooks.check(size >= 0)
        return size

    def fixed_shapes(self, raw: Raw) -> str | None:
        if is_compiling():
            return None
        raw = _hooks.unwrapped(raw)
        if raw is None:
            return "vmap"
        if raw.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph"
        return "the meta device" if raw.is_meta else None

    def decide(self, condition: Any) -> bool | None:
        if not is_dynamo_compiling() and type(condition) is bool:
            return condition
        return True if guard_or_false(condition) else None if guard_or_true(condition) else False

    def check(self, condition: Any, message: str) -> None:
        if not isinstance(condition, torch.Tensor):
            _hooks.check(condition)
        elif is_compiling():
            every = _all_batches(condition) if _hooks.transformed() else condition  # vmap has no rule for an assert
            _hooks.assert_async(every.all() if every.ndim else every, _as_literal(message))
        else:
            every = _hooks.of_all_batches(condition)
            _hooks.assert_async(every.all() if every.ndim else every, message)
        if not is_dynamo_compiling() and exporting() and verdicts.enabled:  # it may go to ONNX, which has no assert
            if not isinstance(condition, torch.Tensor):
                condition = torch.scalar_tensor(condition, dtype=torch.bool)
            verdicts.defer(self, ~condition.all())

    def at_most(self, counts: Raw, limit: Size) -> Raw:
        if not exporting():
            return counts
        return counts + counts.new_zeros(1).index_select(0, (counts > limit).sum()[None])  # ONNX does check an index

    def _queue(self, like: Raw) -> Any:
        if not self._takes_adjoints() or type(like) not in PLAIN:
            return None
        device = like.device
        if device.type != "cuda":
            return device if device.type in _ONE_QUEUE else None
        if torch.cuda.is_current_stream_capturing():
            return None
        return device, torch.accelerator.current_stream(device).stream_id  # a Stream compares only with its kind

    def _hold_for_queue(self, raw: Raw) -> None:
        if raw.is_cuda and not self._compiling() and not torch.cuda.is_current_stream_capturing():
            with _hooks.outside_transforms():
                _hooks.of_all_batches(raw).record_stream(torch.cuda.current_stream(raw.device))

    def _capturing(self, like: Raw) -> bool:
        return like is not None and self.on_device(like) and self.fixed_shapes(like) == "a CUDA graph"

    def _compiling(self) -> bool:
        return is_dynamo_compiling() or _hooks.recording_graph()

    def _values(self, raw: Raw) -> Array | None:
        if self._compiling() or self.fixed_shapes(raw) is not None:
            return None
        with _hooks.outside_transforms():
            return self.to_numpy(_hooks.unwrapped(raw))

    def _trace(self) -> Any:
        return _hooks.fake_mode()
