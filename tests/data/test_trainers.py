"""data_loader in the Trainer of transformers, in accelerate and in Lightning."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest

import rfx
from rfx.data import collate
from rfx_torch import data_loader
from tests.data import trainers
from tests.data.trainers import EPOCHS, loader, pipeline, with_accelerate, with_lightning, with_trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated", "ignore:::lightning"
    ),
]


@pytest.fixture(autouse=True)
def _no_state_is_left_behind(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def steps_of(seen):
    return [step for epoch in seen.values() for step in epoch]


def own_epochs():
    batches, epochs = pipeline(), {}
    for epoch in range(1, EPOCHS + 1):
        batches.set_epoch(epoch)
        epochs[epoch] = [collate(batch)["n"].to_list() for batch in batches]
    return epochs


def check_whole(seen):
    """Every epoch has each sample once, in an order of its own."""
    assert list(map(int, seen)) == list(range(1, EPOCHS + 1))
    assert all(sorted(itertools.chain(*epoch)) == list(range(40)) for epoch in seen.values())
    assert len({str(epoch) for epoch in seen.values()}) == EPOCHS


STEPS = len(pipeline())


def test_the_epochs_here_differ_in_length():
    lengths = [len(epoch) for epoch in own_epochs().values()]
    assert min(lengths) < STEPS < max(lengths)


@pytest.mark.parametrize("prepared, num_workers", [(True, 0), (False, 2)])
def test_the_trainer_trains_and_resumes(prepared, num_workers, tmp_path):
    options = {"prepared": prepared, "save_steps": 1}
    seen = with_trainer(loader(num_workers=num_workers), tmp_path, **options)
    check_whole(seen)
    assert seen[1] == own_epochs()[1] and len(steps_of(seen)) == EPOCHS * STEPS
    for step in (2 * STEPS, 2 * STEPS + 3):
        resumed = with_trainer(loader(num_workers=num_workers), tmp_path, resume=step, **options)
        assert steps_of(resumed) == steps_of(seen)[step:]


def test_the_trainer_takes_a_loader_without_lengths_for_a_number_of_steps(tmp_path):
    expected = steps_of(own_epochs())
    assert steps_of(with_trainer(loader(None), tmp_path, max_steps=len(expected))) == expected
    with pytest.raises(ValueError, match="accelerate can rebuild only a loader with a len"):
        with_trainer(loader(None), tmp_path, max_steps=len(expected), resume=5)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_prepared_loader_advances_by_itself_and_resumes(options):
    seen = with_accelerate(loader(**options))
    check_whole(seen)
    assert steps_of(with_accelerate(loader(**options), epoch=2, skip=3)) == steps_of(seen)[2 * STEPS + 3 :]


def test_a_prepared_loader_moves_batches_and_leaves_the_pipeline_no_false_state():
    batches = loader()
    prepared = accelerate.data_loader.prepare_data_loader(batches, device="meta", put_on_device=True)
    assert next(iter(prepared))["x"].is_meta
    with pytest.raises(ValueError, match="another loader was built from this one's parts"):
        batches.state_dict()


def test_a_loader_without_lengths_cannot_be_prepared():
    with pytest.raises(ValueError, match=r"accelerate can rebuild only .* Source\(dataset, lengths="):
        next(iter(accelerate.Accelerator(cpu=True).prepare(loader(None))))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"lengths": None, "stateful": True},
        {"lengths": None, "stateful": True, "num_workers": 2},
    ],
    ids=["lengths", "lengths and workers", "stateful", "stateful with workers"],
)
def test_lightning_trains_and_resumes(options, tmp_path):
    seen = with_lightning(loader(**options), tmp_path)
    check_whole(seen)
    two = len(seen[1]) + len(seen[2])
    for name, step in [(f"step-{two + 3}", two + 3), (f"step-{two}", two), ("epoch-1", two)]:
        assert steps_of(with_lightning(loader(**options), tmp_path, resume=name)) == steps_of(seen)[step:], name


@pytest.mark.parametrize("options", [{}, {"lengths": None, "stateful": True}], ids=["lengths", "stateful"])
def test_lightning_resumes_around_a_validation(options, tmp_path):
    seen = with_lightning(loader(**options), tmp_path, validation=loader(**options))
    two = len(seen[1]) + len(seen[2])
    for name in (f"step-{two}", "epoch-1"):
        resumed = with_lightning(loader(**options), tmp_path, validation=loader(**options), resume=name)
        assert resumed == {3: seen[3], 4: seen[4]}, name


def test_lightning_resumes_a_loader_without_a_state_at_the_right_epoch(tmp_path):
    assert with_lightning(loader(None), tmp_path) == own_epochs()
    assert with_lightning(loader(None), tmp_path, resume="epoch-1") == {n: own_epochs()[n] for n in (3, 4)}


@pytest.mark.parametrize("options", [{}, {"lengths": None}])
def test_lightning_predicts(options):
    trainer = trainers.lightning_trainer(enable_checkpointing=False)
    assert trainer.predict(trainers.Module(), loader(**options)) == own_epochs()[1]


def test_two_ranks_see_each_sample_once_and_resume_with_or_without_a_shard(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "tests.data.trainers", tmp_path]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        try:
            log, _ = run.communicate(timeout=300)
        finally:
            run.terminate()  # torchrun passes this on to its ranks
    assert run.returncode == 0, log[-6000:]
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 8
    for name in first:
        ours, theirs = first[name]["whole"], second[name]["whole"]
        check_whole({epoch: ours[epoch] + theirs[epoch] for epoch in ours})
        assert [len(epoch) for epoch in ours.values()] == [len(epoch) for epoch in theirs.values()], name
        assert "shard=False" not in name or all(steps_of(ours) + steps_of(theirs)), name
        for runs in (first[name], second[name]):
            done = len(runs["whole"]["1"]) + 2 if "accelerate" in name else 10
            assert steps_of(runs["resumed"]) == steps_of(runs["whole"])[done:], name


def test_default_batches_move_to_the_device_under_accelerate_and_lightning():
    prepared = accelerate.data_loader.prepare_data_loader(data_loader(pipeline()), device="meta", put_on_device=True)
    batch = next(iter(prepared))
    assert type(batch) is rfx.TensorDict and batch["x"].device == "meta"

    class Module(trainers.Module):
        def predict_step(self, batch):
            assert type(batch) is rfx.TensorDict and batch["x"].dims[0] is batch["n"].dims[0]
            return batch["n"].to_list()

    trainer = trainers.lightning_trainer(enable_checkpointing=False)
    assert trainer.predict(Module(), data_loader(pipeline())) == own_epochs()[1]
