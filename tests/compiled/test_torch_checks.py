"""Every check of values fails in eager mode and in each of torch's modes, where a Dim's name stays text."""

import re

import numpy as np
import pytest
import torch

import rfx
from tests.compiled.torch_modes import Module
from tests.support import failing, modes
from tests.support.failing import CASES, VALUES

run = failing.joint(CASES)


def arrays(case=None):
    return modes.TORCH.arrays(failing.inputs(CASES, case))


def test_each_check_raises_in_eager_mode(eager):
    for case in CASES:
        with pytest.raises((ValueError, IndexError), match=re.escape(case.message.partition(":")[0])):
            case(eager.array(VALUES), eager.array(np.int32(case.bad)))


@pytest.mark.parametrize("gradient", [False, True], ids=["vmap", "vmap(grad)"])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_check_raises_under_vmap(case, gradient):
    mapped = torch.func.vmap(torch.func.grad(case, has_aux=True) if gradient else case)
    values = torch.tensor(np.stack([VALUES, VALUES]))
    assert mapped(values, torch.tensor([case.good, case.good], dtype=torch.int32))[0].isfinite().all()
    with pytest.raises(RuntimeError, match=re.escape(case.message)):
        mapped(values, torch.tensor([case.good, case.bad], dtype=torch.int32))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["inductor", "export"])
def test_each_check_raises_when_compiled(way):
    if way == "export":
        compiled = torch.export.export(Module(run), tuple(arrays())).module()
    else:
        compiled = torch.compile(run, fullgraph=True)
    failing.assert_right(compiled(*arrays()), CASES)
    for case in CASES:
        with pytest.raises(RuntimeError, match=re.escape(case.message)):
            compiled(*arrays(case))


@pytest.mark.parametrize(
    "compiler", [pytest.param("eager", marks=pytest.mark.again), pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("transforms", ["vmap", "vmap grad", "vmap vmap", "grad"])
def test_a_check_raises_under_compiled_transforms(transforms, compiler):
    def fn(values, lengths):
        x = rfx.from_padded(values, lengths)
        return rfx.reduce_sum(x * x, axis=x.dims).raw_tensor

    values, good, bad = torch.tensor(VALUES), torch.tensor([3, 1]), torch.tensor([4, 1])
    for name in reversed(transforms.split()):
        fn = getattr(torch.func, name)(fn)
        if name == "vmap":
            values, good, bad = torch.stack([values, values]), torch.stack([good, good]), torch.stack([good, bad])
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=compiler, fullgraph=True)
    torch.testing.assert_close(compiled(values, good), fn(values, good))
    # A graph of grad that raises leaves these hooks off, which checkpoints need. The context puts back what it found.
    with torch.autograd.graph.disable_saved_tensors_hooks("by a test"):
        with pytest.raises(RuntimeError, match="from_padded: a size of 'time'"):
            compiled(values, bad)


@pytest.mark.slow
def test_a_name_stays_text_in_the_code_that_inductor_writes():
    names = ['a"b', "ends\\", "two\nlines\r\0", "''", "'''\"\"\"", "{x} %s ??/", "时间 é", '"); abort(); ("', "\ud800"]

    def totals(values, *lengths):
        return [failing.ragged(values, n, name).copy_masked(0).raw_tensor.sum() for name, n in zip(names, lengths)]

    compiled, good = torch.compile(totals, fullgraph=True), [torch.tensor([3, 1]) for _ in names]
    assert [float(total) for total in compiled(torch.tensor(VALUES), *good)] == [10] * len(names)
    for number, shown in [(0, "a%22b"), (6, "时间 é"), (7, "abort")]:
        with pytest.raises(RuntimeError, match=f"from_padded: a size of '.*{shown}"):
            compiled(torch.tensor(VALUES), *[n + (i == number) for i, n in enumerate(good)])


def test_under_vmap_a_message_has_the_name_as_it_is():
    with pytest.raises(RuntimeError, match="'a\"b'"):
        mapped = torch.func.vmap(lambda values, n: rfx.from_padded(values, n, time_name='a"b').raw_tensor)
        mapped(torch.ones(1, 2, 3), torch.tensor([[4, 1]]))
