"""The benchmarks' rivals compute the same thing. No time is judged."""

from unittest import mock

import numpy as np
import pytest

from benchmarks import frameworks, growth, spellings, workloads
from benchmarks.everyday import cells, inputs
from benchmarks.race import Rival, check
from benchmarks.report import summary
from benchmarks.runner import run_suite
from benchmarks.suites import SUITES

TINY = workloads.make(workloads.SHAPES["tiny"])


def on_torch():
    import torch

    return frameworks.on_torch(torch.get_num_threads(), "cpu")


def on_tf(traced):
    import tensorflow as tf

    return frameworks.on_tf(tf.config.threading.get_intra_op_parallelism_threads(), traced)


@pytest.mark.parametrize("padding", [8.0, -1e30])
@pytest.mark.parametrize("job", cells.EVERYDAY)
@pytest.mark.parametrize(
    "make", [pytest.param(on_torch, id="torch"), pytest.param(lambda: on_tf(False), id="tf", marks=pytest.mark.tf)]
)
def test_everyday_idioms_agree_with_rfx_whatever_the_padding_holds(make, job, padding):
    framework = make()
    check(cells.rivals(job, inputs.make(TINY, padding), framework), framework.to_numpy)


def test_everyday_idioms_agree_with_rfx_in_bfloat16():
    import torch

    framework = frameworks.on_torch(torch.get_num_threads(), "cpu", "bfloat16")
    for job in cells.EVERYDAY:
        check(cells.rivals(job, inputs.make(TINY), framework), framework.to_numpy)


@pytest.mark.tf
@pytest.mark.parametrize("job", cells.EVERYDAY_IN_A_GRAPH)
def test_everyday_idioms_agree_with_rfx_in_a_graph(job):
    framework = on_tf(True)
    check(cells.rivals(job, inputs.make(TINY), framework), framework.to_numpy)


@pytest.mark.parametrize("job", cells.MODEL)
def test_the_idioms_of_a_models_body_agree_with_rfx(job):
    framework = on_torch()
    check(cells.rivals(job, inputs.make(TINY), framework), framework.to_numpy)


@pytest.mark.parametrize("job", spellings.SPELLINGS)
def test_spellings_agree(job):
    framework = on_torch()
    check(spellings.rivals(job, TINY, framework), framework.to_numpy)


@pytest.mark.parametrize("job", SUITES["models"].jobs)
def test_whole_models_agree_with_their_padded_versions(job):
    check(SUITES["models"].rivals("tiny", job, None, []), np.asarray)


@pytest.mark.parametrize("job", SUITES["post-training"].jobs)
def test_the_calls_of_post_training_agree_with_their_rivals(job):
    check(SUITES["post-training"].rivals("episodes", job, None, []), np.asarray)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["models-gpu", "models-gpu-graph"])
def test_the_models_for_a_gpu_agree_with_their_padded_versions_and_are_reported(name, device, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)  # on many CPUs it has no LSTM in bfloat16
    jobs = SUITES[name].jobs
    results = run_suite(name, [("tiny", job) for job in jobs], device, 1, 0, len(jobs))
    assert [line.split(",")[0].strip() for line in summary(name, results)[1:]] == list(jobs)


@pytest.mark.triton
def test_the_step_for_a_cuda_graph_neither_uploads_nor_waits():
    from tests.support.counting import Work, capturing

    ours = SUITES["models-gpu-graph"].rivals("tiny", None, on_torch(), [])[0]
    with capturing(), Work().counting(kernels=False) as work, mock.patch("torch.optim.AdamW.step"):
        ours.call()
    assert work.totals[1:] == (0, 0)


@pytest.mark.jax
def test_the_jitted_block_agrees_with_its_padded_version():
    check(SUITES["models-jax"].rivals("tiny", None, None, []), np.asarray)


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_rival_with_another_result_is_refused(wrong):
    rivals = [Rival("rfx", "rfx", lambda: (1.0, 2.0)), Rival("hand", "wrong", lambda: tuple(wrong), tolerance=1e-4)]
    with pytest.raises(AssertionError, match="differs"):
        check(rivals, np.asarray)


def test_the_growth_of_every_op_is_measured():
    assert growth.missing_ops() == set()


@pytest.mark.slow
def test_only_the_ways_of_fine_tuning_that_keep_samples_whole_and_apart_count():
    from benchmarks import finetuning

    results = finetuning.race(finetuning.llama(64, 16, 1), finetuning.samples_of(40, 32, 64, 0.5), 64, rounds=1)
    assert list(results) == [finetuning.OURS, finetuning.GROUPED, "TRL, bfd", "TRL, bfd, padding-free"]
