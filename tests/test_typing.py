"""What a user's type checker sees: it accepts a correct program, and finds each planted mistake on its line."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.tf, pytest.mark.jax]

SETUP = """
import functools
from typing import assert_type

import numpy as np
import torch

import rfx
import rfx_jax
import rfx_tf
import rfx_torch
from rfx import Dim, Tensor, TensorDict
from rfx.data import Batcher, RowPacker, Shard, Source, collate, collate_rows

samples = [{"x": [1.0, 2.0]}, {"x": [3.0]}]
batches = Shard(Batcher(Source(samples, lengths=[2, 1]), max_seqs=2), rank=0, world_size=1)
x = rfx.from_padded(np.ones((2, 3), np.float32), [3, 1])
batch, time = x.dims


def pooled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return rfx.reduce_mean(x, axis=x.dims[1]) * scale


@rfx_torch.compile(backend="eager")
def on_torch(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return pooled(x, scale=scale)


@rfx_tf.function
def on_tf(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return pooled(x, scale=scale)


class Model(torch.nn.Module):
    width: int = 3

    @rfx_tf.function(autograph=False)
    def doubled(self, x: Tensor) -> Tensor:
        return x * 2
"""

CORRECT = """
for group in batches:
    assert_type(collate(group)["x"], Tensor)
    assert_type(collate_rows(group, length=4).to("torch"), TensorDict)

loader = rfx_torch.data_loader(batches, num_workers=0)
loader.set_epoch(loader.epoch + 1)
loader.load_state_dict(loader.state_dict())
for loaded in loader:
    assert_type(loaded, TensorDict)
    assert_type(on_torch(loaded["x"], scale=2.0), Tensor)
in_rows = functools.partial(collate_rows, length=4)
assert_type(list(rfx_torch.data_loader(RowPacker(samples, length=4), collate_fn=in_rows)), list[TensorDict])
assert_type(list(rfx_torch.data_loader(batches, collate_fn=len)), list[int])
for element in rfx_tf.dataset(batches):
    assert_type(element, TensorDict)
    assert_type(on_tf(element["x"], scale=2.0), Tensor)
    assert_type(Model().doubled(element["x"]), Tensor)
rfx_tf.dataset(batches).prefetch(2)
assert_type(rfx_torch.compile(Model()), Model)

packed, frames = rfx.pack_padded(x, dims=[batch, time])
assert_type(packed, Tensor)
assert_type(frames, Dim)
assert_type(rfx.pad_packed(2 * packed + 1, in_dim=frames, dims=[batch, time]), Tensor)
assert_type((x > 0) & (x == 1) | (1 <= x) | ~(x != 2), Tensor)
assert_type(rfx.masked_select(x, mask=x < 2, dims=[time]), tuple[Tensor, Dim])
packing = rfx.Packing(x.dims)
assert_type(packing.reduce(packing.pack(x), "logsumexp"), Tensor)
assert_type(rfx.top_k(x, axis=time, k=1), tuple[Tensor, Tensor, Dim])
assert_type(rfx.top_k(x, axis=[batch, time], k=1), tuple[Tensor, tuple[Tensor, ...], Dim])
assert_type(rfx.apply(np.exp, x, in_dims=[time], out_dims=[time]), Tensor)
assert_type(rfx.apply(np.modf, x, in_dims=[time], out_dims=([time], [time])), tuple[Tensor, ...])
assert_type(rfx.pad(x, axis=time, left=1, mode="replicate"), tuple[Tensor, Dim])
rfx.cast(x, "float64"), rfx.cast(x, np.int32), rfx.cast(x, torch.float16), rfx.cast(x > 0, x.dtype)
assert_type(rfx_jax.jit(pooled)(collate(samples).to("jax")["x"], scale=2.0), Tensor)
"""

# Each line has one mistake, and mypy's code for it.
MISTAKES = """
collate(samples).raw_tensor  # attr-defined
collate_rows(samples, length=4)["x"].ndim  # attr-defined
collate_rows(samples)  # call-arg
next(iter(batches))["x"]  # call-overload
next(iter(rfx_torch.data_loader(batches))).dims  # attr-defined
next(iter(rfx_torch.data_loader(batches, collate_fn=len)))["x"]  # index
next(iter(rfx_tf.dataset(batches))).dims  # attr-defined
rfx_torch.data_loader(batches).set_epoch("2")  # arg-type
on_torch(x, 2.0)  # call-arg
on_torch(x, scael=2.0)  # call-arg
on_torch(x).ndim  # attr-defined
rfx_torch.compile(pooled)(time)  # arg-type
rfx_torch.compile(Model()).width.upper()  # attr-defined
on_tf(x, scale="2")  # arg-type
Model().doubled(x, x)  # call-arg
rfx.reduce_sum(x, axis=1)  # arg-type
rfx.pack_padded(x, dims=[batch, time]).dims  # attr-defined
(x == 1).bit_length()  # attr-defined
(x > 1).ndim  # attr-defined
rfx.combine(x, "plus", x)  # arg-type
rfx.cast(x, "flaot32")  # arg-type
rfx.Packing(x.dims).reduce(x, "average")  # arg-type
rfx.pad(x, axis=time, mode="mirror")  # arg-type
rfx.scatter(x, indices=x, indices_dim=time, out_dim=time, mode="add")  # arg-type
rfx_jax.jit(pooled)(x, scael=2.0)  # call-arg
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The file, the text of the line and the code of each error, under ``mypy --strict`` outside the checkout."""
    folder = tmp_path_factory.mktemp("user")
    programs = {"correct.py": SETUP + CORRECT, "mistakes.py": SETUP + MISTAKES}
    for name, text in programs.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *programs]
    env = os.environ | {"MYPYPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    print(done.stdout)
    found = re.findall(r"^(\S+):(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.M)
    return {(name, programs[name].splitlines()[int(line) - 1], code) for name, line, code in found}


def test_the_correct_program_runs_and_is_accepted(errors, tmp_path):
    assert [error for error in errors if error[0] == "correct.py"] == []
    (tmp_path / "correct.py").write_text(SETUP + CORRECT)
    runpy.run_path(str(tmp_path / "correct.py"))


def test_each_mistake_is_found_on_its_line(errors):
    planted = {("mistakes.py", line, line.rpartition("# ")[2]) for line in MISTAKES.strip().splitlines()}
    assert {error for error in errors if error[0] == "mistakes.py"} == planted
