"""A plugin for ``make test-oldest``. It leaves out what torch 2.8 cannot do, or what is not installed beside it."""

import os
import re

import jax.experimental
import jax.export  # which later releases load by themselves
import pytest
import torch

import rfx_torch

# Triton, ONNX and the trainers, and the manual and doctest that compile.
_LEFT_OUT = [
    "*triton*",
    "test_cuda.py",
    "test_onnx.py",
    "test_trainers.py",
    "test_docs.py",
    "test_fields.py",
    "_compile.py",
]


def pytest_ignore_collect(collection_path):
    return any(map(collection_path.match, _LEFT_OUT)) or None


def _skip(*args, **kwargs):
    pytest.skip("compiling and exporting need torch 2.10")


def _compile(fn=None, **options):
    """A module may compile a function as it is imported, and then it is the call that skips."""
    if "PYTEST_CURRENT_TEST" in os.environ:
        _skip()
    return _compile if fn is None else _skip


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if re.search(r"test_threads.py.*(compile|export)\]", item.nodeid):  # another thread cannot skip the test
        _skip()
    if "torchs_varlen_attention" in item.name:
        pytest.skip("torch 2.8 has no varlen attention")


class Switch:
    """``jax.enable_x64`` of later releases, which the tests use."""

    value = property(lambda self: jax.config.jax_enable_x64)
    __call__ = staticmethod(jax.experimental.enable_x64)


def pytest_configure():
    jax.enable_x64 = Switch()
    torch.compile = rfx_torch.compile = _compile
    torch.export.export = rfx_torch._hooks.compiling_backward_at_once = _skip
