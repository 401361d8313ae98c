"""Keras and several devices. Each needs settings from before its import, so each runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def report(script, **environment):
    command, root = [sys.executable, "-m", f"tests.compiled.{script}"], Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, env=os.environ | environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("tensorflow", marks=pytest.mark.tf), "torch"])
def test_a_keras_layer_trains_with_fit(name, tmp_path):
    learnt = report("keras_fit", KERAS_BACKEND=name, KERAS_HOME=str(tmp_path))
    assert learnt["backend"] == name and learnt["losses"][-1] < learnt["losses"][0] / 1000
    np.testing.assert_allclose(learnt["kernel"], [2, -1], atol=1e-2)


@pytest.mark.slow
@pytest.mark.tf
def test_a_mirrored_step_on_two_devices_equals_the_step_on_one():
    weights = report("mirrored_step")
    assert weights["replicas"] == 2
    np.testing.assert_allclose(weights["single"], [1 - 0.02 * 8.88, -2 + 0.04 * 10.06])
    np.testing.assert_allclose([weights["eager"], weights["traced"]], [[weights["single"]] * 2] * 2)


@pytest.mark.parametrize(
    "names",
    [pytest.param(["pack_and_pad"], marks=pytest.mark.again), pytest.param([], marks=pytest.mark.slow)],
    ids=["one", "all"],
)
@pytest.mark.parametrize("framework", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("jax", "tf")])
def test_results_stay_on_the_second_cpu_with_their_data(framework, names):
    command = [sys.executable, "-m", "tests.compiled.second_cpu", framework, *names]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
