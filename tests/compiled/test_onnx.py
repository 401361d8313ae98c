"""Exports to ONNX, run in onnxruntime on other shapes and lengths."""

import subprocess
import sys

import onnxruntime
import pytest
import torch

from tests.compiled import table
from tests.compiled.torch_modes import Module, dynamic_shapes
from tests.support import failing, modes, programs


def exported(joint):
    raws = modes.TORCH.arrays(joint.inputs(table.BATCHES[0]))
    module = Module(joint.function()).eval()
    model = torch.onnx.export(module, tuple(raws), dynamic_shapes=dynamic_shapes(raws), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [entry.name for entry in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, joint.inputs(arrays), strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("cases", table.slow_cases("ONNX", ["pack_and_pad", "pack_sorted", "select_all"]), ids=str)
def test_an_export_is_right_on_other_lengths(cases):
    joint = table.Joint(cases)
    run = exported(joint)
    for arrays in [*table.BATCHES, programs.batch([2]), programs.batch([0, 0])]:
        joint.assert_right(arrays, run(arrays))


@pytest.mark.slow
def test_an_overflow_fails_although_onnx_has_no_asserts():
    joint = table.Joint([(programs.PROGRAMS["pack_and_pad"], 9)])
    run, full = exported(joint), programs.batch([5, 4])
    joint.assert_right(full, run(full))
    with pytest.raises(Exception, match="out of data bounds"):
        run(programs.batch([5, 5]))


@pytest.mark.slow
def test_each_failed_check_gives_nan_and_the_limit_of_integers_or_fails():
    cases = failing.CASES
    module = Module(failing.joint(cases)).eval()
    model = torch.onnx.export(module, tuple(modes.TORCH.arrays(failing.inputs(cases))), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [entry.name for entry in session.get_inputs()]

    def run(case):
        return session.run(None, dict(zip(names, failing.inputs(cases, case), strict=True)))

    failing.assert_right(run(None), cases)
    for case in cases:
        try:
            results = run(case)
        except Exception as error:  # an overflow of packed rows
            assert "out of data bounds" in str(error), case
        else:
            failing.assert_spoilt(results, cases, case)


ONLY_TORCH = """
import sys, onnxruntime, torch, rfx

class Second(torch.nn.Module):
    def forward(self, raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return rfx.gather(x, indices=1, axis=x.dim("time")).raw_tensor

model = torch.onnx.export(Second().eval(), (torch.ones(1, 2), torch.tensor([2])), verbose=False).model_proto
session = onnxruntime.InferenceSession(model.SerializeToString())
found = [session.run(None, {"raw": [[3.0, 4.0]], "lengths": [length]})[0].item() for length in (2, 1)]
print(found, {"jax", "tensorflow"} & set(sys.modules))
"""


@pytest.mark.slow
def test_so_it_does_in_a_process_without_other_frameworks():
    out = subprocess.run([sys.executable, "-c", ONLY_TORCH], capture_output=True, text=True, check=True).stdout
    assert out.splitlines()[-1] == "[4.0, nan] set()"
