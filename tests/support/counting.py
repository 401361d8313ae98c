"""What an everyday call costs on the stand-in for a device: launches, uploads and waits."""

import collections
import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import rfx
from benchmarks import workloads
from benchmarks.everyday import calls, hand_torch, inputs
from rfx._core import transfer
from rfx._core.dim import trusted_dim
from rfx._engines import native
from rfx_torch._backend import TorchBackend, gradients, memory, tracing
from tests.support import interpreter

_WAITS = ("_local_scalar_dense", "nonzero")


class Work(TorchDispatchMode):
    """``launched`` names each kernel and each op of torch's that is no view. An op that waits is a launch too."""

    def __init__(self):
        super().__init__()
        self.launched, self.counts = [], collections.Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        name = op.overloadpacket.__name__
        self.counts["waits"] += name in _WAITS
        if not op.is_view and "empty" not in name and name not in ("_unsafe_view", "_local_scalar_dense"):
            self.launched.append(name)
        return op(*arguments, **options or {})

    @property
    def totals(self):
        return len(self.launched), self.counts["uploads"], self.counts["waits"]

    @contextlib.contextmanager
    def counting(self, kernels=True):
        """On the Triton engine, or without ``kernels`` on the portable one."""

        def counted(name, function):
            def call(*arguments, **options):
                self.counts[name] += 1
                with _disable_current_modes():
                    return function(*arguments, **options)

            return call

        def launch(kernel, *rest):
            self.launched.append(kernel.function.__name__)
            counts = self.counts.copy()
            with _disable_current_modes():
                interpreter.interpret(kernel, *rest)
            self.counts = counts

        with (
            interpreter.interpreting(launch),
            mock.patch.object(native, "kernels", native.kernels if kernels else None),
            mock.patch.object(tracing, "dispatch_modes", lambda: 0),  # this mode would count as tracing
            mock.patch.object(gradients, "dispatch_modes", lambda: 0),
            mock.patch.object(memory, "dispatch_modes", lambda: 0),
            mock.patch.object(torch, "from_numpy", counted("uploads", torch.from_numpy)),
            mock.patch.object(torch.Tensor, "tolist", counted("waits", torch.Tensor.tolist)),
            mock.patch.object(torch.Tensor, "numpy", counted("waits", torch.Tensor.numpy)),
            self,
        ):
            yield self


def moving_lengths():
    """``from_padded`` then gives host lengths a Dim as ``to`` would, though its data is on the device already."""
    from_padded = rfx.from_padded

    def moved(raw, lengths, **options):
        x = from_padded(raw, lengths, **options)
        batch, time, *rest = x.dims
        sizes = rfx.convert_to_tensor(torch.tensor(lengths), dims=[batch])
        time = trusted_dim(time.name, sizes, time.capacity, True, transfer._mirror_of(time, sizes))
        return rfx.convert_to_tensor(raw, dims=[batch, time, *rest], feature_dim=x.feature_dim)

    return mock.patch.object(rfx, "from_padded", moved)


def capturing():
    """As in a CUDA graph, where a Dim holds nothing ready."""
    on_the_device = lambda self, like: like is not None and self.on_device(like)  # noqa: E731
    return mock.patch.multiple(TorchBackend, _queue=lambda self, like: None, _capturing=on_the_device)


def _batch(lengths):
    given = inputs.make(workloads.make((3, 8, 4)))
    raw = SimpleNamespace(**{key: torch.tensor(array) for key, array in given.arrays.items()})
    if lengths in ("host", "moved"):
        raw.lengths, raw.suffix_lengths = given.arrays["lengths"], given.arrays["suffix_lengths"]
    return given, raw


def _once(raw, given, by_hand):
    return functools.cache(
        lambda: hand_torch.Prepared(raw, given) if by_hand else calls.Wrapped(raw, given, hand_torch.linear)
    )


def _run(call, idiom, raw, prepared):
    for name in ("x", "other"):
        getattr(raw, name).requires_grad_(name in call.leaves)
    result = (idiom or call.run)(prepared())
    if call.leaves:
        torch.autograd.grad(result, [getattr(raw, leaf) for leaf in call.leaves], getattr(raw, call.upstream))


def everyday(name, idiom=None, *, lengths="device", kernels=True):
    """The Work of an everyday call, or of a hand-written ``idiom`` for it, on a new batch and when it is repeated.

    The first includes what a model makes once a batch. ``lengths`` are on the "device", on the "host", "moved" from
    there, or on the device in a "graph".
    """
    given, raw = _batch(lengths)
    prepared, works = _once(raw, given, idiom), (Work(), Work())
    for work in works:
        setting = {"moved": moving_lengths, "graph": capturing}.get(lengths, contextlib.nullcontext)
        with setting(), work.counting(kernels):
            _run(calls.CALLS[name], idiom, raw, prepared)
    return works


def one_batch():
    """The portable engine's launches for each everyday call in turn on one batch.

    What it makes once for the batch counts for the first call that needs it.
    """
    given, raw = _batch("device")
    prepared, counts = _once(raw, given, False), {}
    for name, call in calls.CALLS.items():
        with Work().counting(kernels=False) as work:
            prepared() if name == calls.WRAP else _run(call, None, raw, prepared)
        counts[name] = len(work.launched)
    return counts


def leanest(name):
    """The fewest launches of any hand-written idiom for an everyday call, once its masks and indices are made."""
    return min(len(everyday(name, idiom, kernels=False)[1].launched) for idiom in hand_torch.IDIOMS[name].values())
