"""What rfx gives in one thread does not depend on what another is compiling or tracing."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import rfx
import rfx_torch
from tests.support import modes, programs


def _compile(pause):
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: pause() or graph.forward)(torch.ones(2))


def _rfx_compile(pause):
    compiled = rfx_torch.compile(lambda x: x + 1, backend=lambda graph, inputs: pause() or graph.forward)
    compiled(rfx.from_padded(torch.ones(2, 2), [2, 1]))


def _export(pause):
    class Paused(torch.nn.Module):
        def forward(self, x):
            return pause() or x + 1

    torch.export.export(Paused(), (torch.ones(2),))


def _tf_function(pause):
    import tensorflow as tf

    tf.function(lambda x: pause() or x + 1, autograph=False)(tf.ones(2))


def _forward_mode(pause):
    with torch.autograd.forward_ad.dual_level():
        pause()


@contextlib.contextmanager
def paused_in(work):
    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=[lambda: inside.set() or done.wait(120) and None])
    thread.start()
    try:
        assert inside.wait(120)
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    "work", [_compile, _rfx_compile, _export, _forward_mode, pytest.param(_tf_function, marks=pytest.mark.tf)]
)
def test_another_thread_changes_no_result_and_no_error(work, monkeypatch):
    large = 2**63 + 1
    if work is _forward_mode:  # torch has that on for all threads or for none, and a kernel has no tangent
        monkeypatch.setattr(type(modes.TORCH), "engine", "portable")
    with paused_in(work):
        batch = rfx.data.collate([{"x": [large, 1]}, {"x": [large]}])
        for x in (rfx.from_list([[large, 1], [large]]), batch["x"]):
            assert type(x.raw_tensor) is np.ndarray and x.to_list() == [[large, 1], [large]]
        assert type(rfx.Dim(3).get_size_tensor().raw_tensor) is np.ndarray
        for mode in (modes.NUMPY, modes.TORCH):
            for name in ("pack_and_pad", "reductions", "arithmetic"):
                programs.check(mode, programs.PROGRAMS[name])
        x = rfx.from_padded(torch.ones(2, 2), torch.tensor([2, 1]))
        with pytest.raises(IndexError, match="the index 1 at batch 1"):
            rfx.gather(x, indices=1, axis=x.dim("time"))
        assert not rfx_torch._backend.is_compiling()
