import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.jax, pytest.mark.slow]


def test_ops_work_on_a_mesh_with_explicit_axes_and_keep_the_batch_sharded():
    subprocess.run([sys.executable, "-m", "tests.rfx_jax.on_meshes"], cwd=Path(__file__).parents[2], check=True)
