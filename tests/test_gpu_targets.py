"""``make test-gpu`` and ``make bench-gpu``, in a copy of their files, with stand-ins for the driver and for Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these targets are for Linux")

PYTHON = """#!/bin/sh
echo "$*" >>calls
case "$*" in
*"-m venv"*) mkdir -p .venv-gpu/bin && cp "$0" .venv-gpu/bin/python ;;
*is_available*) exit "${UNUSABLE:-0}" ;;
*show_config*) echo "Triton kernels: ${TRITON:-on}" ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    """Gives the outcome of a target, and the arguments of each call of Python."""
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    for name in ("Makefile", "requirements-dev.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name, text in [("python3", PYTHON), ("nvidia-smi", '#!/bin/sh\necho "${GPUS-GPU 0: any}"\n')]:
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(target, **variables):
        (tmp_path / "calls").write_text("")
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(["make", target], cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done, (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
@pytest.mark.parametrize("variables", [{"GPUS": "No devices found."}, {"CUDA_VISIBLE_DEVICES": ""}], ids=str)
def test_without_a_gpu_nothing_is_installed(make, target, variables):
    done, calls = make(target, **variables)
    assert done.returncode and "No GPU was found" in done.stderr and calls == []


@pytest.mark.parametrize(("variables", "why"), [({"UNUSABLE": "1"}, "cannot use it"), ({"TRITON": "off"}, "are off")])
def test_nothing_runs_where_torch_or_the_kernels_cannot(make, variables, why):
    done, calls = make("test-gpu", **variables)
    assert done.returncode and why in done.stderr and not any("pytest" in call for call in calls)


def test_both_targets_share_one_installation_of_torch(make):
    calls = [make(target)[1] for target in ("test-gpu", "bench-gpu")]
    assert [each[-1] for each in calls] == ["-m pytest -m cuda", "-m benchmarks --device cuda gpu"]
    assert [sum("torch==" in call for call in each) for each in calls] == [1, 0]
    assert any(call.endswith(" torch --pre") for call in make("test-gpu", TORCH="torch --pre")[1])
