"""examples/train.py, started by torchrun on two gloo processes."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples.train import paragraphs, pipelines

ROOT = Path(__file__).parents[2]
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
TRAIN = "--local-addr 127.0.0.1 examples/train.py --epochs 3 --save-every 2 --norm-type inf"


def uneven_size():
    """A number of paragraphs that gives an odd number of batches. The text differs between versions of Python."""
    data = paragraphs()
    return next(size for size in range(120, 300) if len(list(pipelines(data[:size])[0])) % 2)


@contextlib.contextmanager
def training(out):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *TORCHRUN.split(), *TRAIN.split(), "--paragraphs", str(uneven_size()), "--out", out]
    with subprocess.Popen(
        command, cwd=ROOT, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        try:
            yield run
        finally:
            run.terminate()  # torchrun passes this on to its ranks, which die at once
            run.communicate()


def train(out):
    with training(out) as run:
        log, _ = run.communicate(timeout=300)
    assert run.returncode == 0, log
    return log, torch.load(out / "weights.pt")


def epochs_in(log):
    return re.findall(r"epoch \d: loss (\S+), dev loss (\S+), padding (\S+)%", log)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.slow
def test_the_loss_falls(unbroken):
    losses, dev_losses, _ = ([float(value) for value in column] for column in zip(*epochs_in(unbroken[0])))
    assert losses[0] > losses[1] > losses[2]
    assert dev_losses[0] > dev_losses[2]


@pytest.mark.slow
def test_uneven_data_neither_hangs_the_run_nor_is_dropped(unbroken):
    assert "dropped" not in unbroken[0]
    assert len(epochs_in(unbroken[0])) == 3


def test_the_batch_size_follows_the_progress():
    batches, _ = pipelines(paragraphs()[:300])
    first = len(list(batches))
    batches.set_epoch(2)
    assert first > 1.2 * len(list(batches))


@pytest.mark.slow
def test_the_schedules_follow_the_progress(unbroken):
    updates = re.findall(r"at (\S+), (\d) step\(s\), lr (\S+), gradient norm (\d\S+)", unbroken[0])
    at, steps, rates, norms = ([float(value) for value in column] for column in zip(*updates))
    assert at == sorted(at) and (steps[0], max(steps)) == (1, 2)
    assert rates[-1] < max(rates) / 2 and min(norms) > 0


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed_ends_with_the_same_weights(unbroken, tmp_path):
    with training(tmp_path) as run:
        assert any("update 4:" in line for line in run.stdout)
    assert not (tmp_path / "weights.pt").exists()
    log, weights = train(tmp_path)
    assert "resumed in epoch" in log
    assert epochs_in(log) == epochs_in(unbroken[0])[-len(epochs_in(log)) :]
    torch.testing.assert_close(weights, unbroken[1], rtol=0, atol=0)
