"""Two streams on the stand-in for a device: Dims and Packings are made on one, and all else runs on the other."""

import contextlib
import functools
import traceback
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import rfx
from rfx_torch._backend import TorchBackend
from tests.support import interpreter
from tests.support.counting import Work


def _addresses(nest):
    raws = [raw for raw in tree_leaves(nest) if torch.is_tensor(raw) and raw.numel()]
    return {raw.untyped_storage().data_ptr(): raw for raw in raws}


class Streams(Work):
    """``unheld`` says where the main stream has read memory of the side stream's that was not held for it."""

    def __init__(self):
        super().__init__()
        self.current, self.unheld, self.held = "main", [], set()
        self.of_the_side = {}  # it keeps the arrays, so that no address comes twice

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result, given = super().__torch_dispatch__(op, types, arguments, options), _addresses((arguments, options))
        if not op.is_view and not op.overloadpacket.__name__.startswith("new_"):
            self.read(given)
        if self.current == "side":
            self.of_the_side |= {address: raw for address, raw in _addresses(result).items() if address not in given}
        return result

    def read(self, addresses):
        if self.current == "main" and (addresses.keys() & self.of_the_side.keys()) - self.held:
            frames = [frame for frame in traceback.extract_stack() if "/rfx/" in frame.filename]
            self.unheld.append(" > ".join(f"{frame.name}:{frame.lineno}" for frame in frames))

    def hold(self, raw):
        if self.current == "main":
            self.held |= _addresses(raw).keys()

    def on_the_side(self, function):
        @functools.wraps(function)
        def call(*arguments, **options):
            with mock.patch.object(self, "current", "side"):
                return function(*arguments, **options)

        return call

    @contextlib.contextmanager
    def prefetching(self, kernels):
        interpret, uploaded = interpreter.interpret, TorchBackend._from_numpy

        def launch(kernel, programs, arrays, *rest):
            self.read(_addresses(arrays))
            interpret(kernel, programs, arrays, *rest)

        backend = {
            "_queue": lambda _, like: self.current,
            "_hold_for_queue": lambda _, raw: self.hold(raw),
            "_from_numpy": lambda backend, array: uploaded(backend, array).clone(),
        }
        with (
            mock.patch.multiple(TorchBackend, **backend),
            mock.patch.object(interpreter, "interpret", launch),
            mock.patch.object(rfx, "from_padded", self.on_the_side(rfx.from_padded)),
            mock.patch.object(rfx.Packing, "__init__", self.on_the_side(rfx.Packing.__init__)),
            self.counting(kernels),
            mock.patch("rfx_torch._triton.launch.current_stream", lambda device: self.current),
        ):
            yield self
