"""The jitted rivals compute the same thing. Nothing is timed."""

import pytest

from benchmarks import frameworks, workloads
from benchmarks.everyday import inputs, jitted
from benchmarks.race import check

pytestmark = [pytest.mark.jax, pytest.mark.slow]


@pytest.mark.parametrize("job", jitted.JOBS)
def test_everyday_idioms_agree_with_rfx_under_jit(job):
    framework = frameworks.on_jax()
    check(jitted.rivals(job, inputs.make(workloads.make(workloads.SHAPES["tiny"])), framework), framework.to_numpy)
