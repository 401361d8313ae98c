"""Under any trainer, each sample comes once in each epoch, in a new order, also across an interruption."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import accelerate
import lightning
import pytest
import torch

import rfx
from rfx.data import Shard
from rfx_torch import data_loader, for_lightning
from tests.data import trainers
from tests.data.trainers import (
    EPOCHS,
    LENGTHS,
    REFUSALS,
    ROWS,
    SAMPLES,
    Proxy,
    loader,
    pipeline,
    with_lightning,
    with_trainer,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated", "ignore:::lightning"
)
slow = pytest.mark.slow
ALL = list(range(len(SAMPLES)))


@pytest.fixture(autouse=True)
def _no_state_is_left_behind(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """What each rank of one pair of processes saw, by the name of the row."""
    folder = tmp_path_factory.mktemp("two_ranks")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "tests.data.trainers", folder]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        try:
            log, _ = run.communicate(timeout=400)
        finally:
            run.terminate()  # torchrun passes this on to its ranks
    assert run.returncode == 0, log[-6000:]
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))
    return {name: [first[name], second[name]] for name in first}


def by_epoch(steps):
    return [[samples for _, samples in group] for _, group in itertools.groupby(steps, lambda step: step[0])]


def check_epochs(*steps_of_ranks):
    epochs = list(zip(*map(by_epoch, steps_of_ranks), strict=True))
    orders = [[n for step in zip(*epoch, strict=True) for batch in step for n in batch] for epoch in epochs]
    assert [sorted(order) for order in orders] == [ALL] * EPOCHS
    assert len(set(map(tuple, orders))) == EPOCHS


def case(name, ranks):
    is_dear = ranks > 1 or "workers" in name or not name.startswith(("plain", "accelerate", "Fabric"))
    return pytest.param(name, ranks, marks=[slow] * is_dear + [pytest.mark.tf] * (name == "Keras"))


@pytest.mark.parametrize("name, ranks", [case(name, ranks) for name, row in ROWS.items() for ranks in row[2]])
def test_each_sample_comes_once_an_epoch_in_a_new_order_also_across_an_interruption(name, ranks, tmp_path, request):
    outcomes = request.getfixturevalue("two_ranks")[name] if ranks == 2 else [trainers.outcome(name, tmp_path)]
    for outcome in outcomes:
        assert isinstance(outcome, dict), outcome
        for done, steps in outcome["resumed"]:
            assert steps == outcome["whole"][done:], done
    check_epochs(*(outcome["whole"] for outcome in outcomes))
    assert sorted(n for outcome in outcomes for n in outcome["evaluated"]) == ALL


@slow
@pytest.mark.parametrize("words", REFUSALS)
def test_what_would_lose_or_repeat_samples_on_two_ranks_is_refused_on_both(words, two_ranks):
    for error in two_ranks[words]:
        assert error.splitlines()[-1].startswith("ValueError") and words in error.splitlines()[-1], error


@slow
def test_lightning_predicts_each_sample_once_on_two_ranks(two_ranks):
    assert [n for step in zip(*two_ranks["predictions"], strict=True) for batch in step for n in batch] == ALL


def test_the_epochs_here_differ_in_length():
    batches, lengths = pipeline(), set()
    for epoch in range(1, EPOCHS + 1):
        batches.set_epoch(epoch)
        lengths.add(len(batches))
    assert len(lengths) > 1


@slow
@pytest.mark.parametrize("prepared", [False, True])
def test_the_trainer_gets_a_new_order_through_a_progress_bar(prepared, tmp_path):
    check_epochs(trainers.trainer_with_a_progress_bar(tmp_path, prepared))


@slow
def test_the_trainer_gets_a_new_order_through_a_progress_bar_on_two_ranks(two_ranks):
    check_epochs(*two_ranks["progress bar"])


@slow
@pytest.mark.parametrize("how", [{}, {"prepared": True}, {"wrap": Proxy}], ids=str)
def test_the_trainers_epoch_0_is_the_pipelines_1_and_it_resumes_by_skipping(how, tmp_path):
    steps, done = with_trainer(loader, tmp_path, **how).steps, len(loader()) + 3
    assert list(dict(steps)) == [1, 2, 3]
    assert with_trainer(loader, tmp_path, done, **how).steps == steps[done:]


@slow
def test_the_trainer_goes_on_from_the_state_of_a_loader_without_lengths_but_cannot_skip_in_it(tmp_path):
    make = partial(loader, lengths=None)
    batches = make()
    states = [batches.state_dict() for _ in range(EPOCHS) for _ in batches]
    steps = with_trainer(make, tmp_path, max_steps=len(states)).steps
    check_epochs(steps)
    with pytest.raises(ValueError, match="accelerate can rebuild only a loader with a len"):
        with_trainer(make, tmp_path, 5, max_steps=len(states))
    for done in (5, len(states) // 2):
        batches.load_state_dict(states[done - 1])
        resumed = with_trainer(lambda **other: make(**other) if other else batches, tmp_path, done, **own(len(states)))
        assert resumed.steps == steps[done:]


def own(max_steps):
    return {"max_steps": max_steps, "ignore_data_skip": True}


def test_skipping_after_a_loaded_state_is_refused():
    batches = loader()
    next(iter(batches))
    batches.load_state_dict(batches.state_dict())
    with pytest.raises(ValueError, match="a loaded state already leaves out the batches that are done"):
        list(accelerate.skip_first_batches(batches, 1))


def test_ranks_that_only_accelerate_knows_need_a_shard():
    def prepared(batches, rank):
        batches = data_loader(batches, collate_fn=trainers.as_dict)
        return accelerate.data_loader.prepare_data_loader(batches, num_processes=4, process_index=rank)

    with pytest.raises(ValueError, match="torch.distributed does not tell among how many ranks.*Shard"):
        list(prepared(pipeline(), 0))
    ranks = [prepared(Shard(pipeline(), rank=rank, world_size=4), rank) for rank in range(4)]
    assert sorted(n for step in zip(*ranks, strict=True) for batch in step for n in batch["labels"].tolist()) == ALL


def growing(**_):
    return data_loader(pipeline(max_seqs=lambda epoch, **_: 4 * epoch), collate_fn=trainers.as_dict)


@slow
def test_a_limit_that_follows_the_epoch_takes_effect_in_lightning_and_is_refused_by_accelerate(tmp_path):
    steps = with_lightning(growing, tmp_path).steps
    check_epochs(steps)
    assert [len(epoch[0]) for epoch in by_epoch(steps)] == [4, 8, 12]
    assert with_lightning(growing, tmp_path, 13).steps == steps[13:]
    with pytest.raises(TypeError, match="a limit of its Batcher depends on the epoch"):
        next(iter(accelerate.Accelerator(cpu=True).prepare(growing())))


@slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_accelerates_state_without_its_epoch_is_refused(options, tmp_path):
    make = partial(loader, **options)
    trainers.with_accelerates_states(make, tmp_path)
    with pytest.raises(ValueError, match="accelerate does not save the epoch.* Here that is 1,"):
        trainers.with_accelerates_states(make, tmp_path, len(make()) + 3, set_epoch=False)


def test_a_prepared_loader_goes_on_from_a_loaded_state_and_leaves_no_false_one():
    first, second = loader(), loader()
    first.set_epoch(2)
    running = iter(first)
    next(running)
    second.load_state_dict(first.state_dict())
    prepared = accelerate.Accelerator(cpu=True).prepare(second)
    next(iter(prepared))
    for expected in (running, first):
        assert [batch["labels"].tolist() for batch in prepared] == [batch["labels"].tolist() for batch in expected]
    with pytest.raises(ValueError, match="another loader was built from this one's parts"):
        second.state_dict()


def test_a_loader_without_lengths_cannot_be_prepared():
    with pytest.raises(ValueError, match=r"accelerate can rebuild only .* Source\(dataset, lengths="):
        next(iter(accelerate.Accelerator(cpu=True).prepare(loader(lengths=None))))


@slow
@pytest.mark.parametrize(
    "options, how",
    [
        ({}, {}),
        ({}, {"hook": 0}),
        ({}, {"wrap": Proxy}),
        ({}, {"same": True, "val_check_interval": 4, "limit_val_batches": 2}),
        ({"lengths": None}, {"adapter": True}),
        ({"lengths": None}, {"adapter": True, "same": True, "val_check_interval": 4}),
        ({"lengths": None, "stateful": True, "num_workers": 2}, {"adapter": True, "hook": 1}),
    ],
    ids=["lengths", "hook", "proxy", "one loader", "no lengths", "no lengths, one loader", "workers"],
)
def test_lightning_resumes_from_every_kind_of_checkpoint(options, how, tmp_path):
    make = partial(loader, **options)
    steps = with_lightning(make, tmp_path, **how).steps
    check_epochs(steps)
    first, second, _ = map(len, by_epoch(steps))
    for done, kind in itertools.product((first - 1, first, first + 4, first + second), ("", "validated-", "ended-")):
        if (tmp_path / f"{kind}{done}.ckpt").exists():
            assert with_lightning(make, tmp_path, f"{kind}{done}", **how).steps == steps[done:], (kind, done)


@slow
@pytest.mark.parametrize("lengths", [LENGTHS, None], ids=["lengths", "no lengths"])
@pytest.mark.parametrize("limit", [1, 4])
def test_lightning_resumes_epochs_that_it_cuts_short(lengths, limit, tmp_path):
    run = partial(with_lightning, partial(loader, lengths=lengths), tmp_path, limit_train_batches=limit)
    steps = run().steps
    assert [epoch for epoch, _ in steps] == sorted([1, 2, 3] * limit)
    for done in range(limit, 2 * limit + 1):
        assert run(done).steps == steps[done:], done


@slow
def test_lightning_resumes_on_fewer_ranks_but_not_where_it_would_shorten_the_next_epoch(tmp_path):
    def on_rank(rank):
        return lambda **_: data_loader(Shard(pipeline(), rank=rank, world_size=2), collate_fn=trainers.as_dict)

    ranks = [with_lightning(on_rank(rank), tmp_path, limit_val_batches=1).steps for rank in (1, 0)]
    steps = len(on_rank(0)())
    for name, done in [(3, 3), (steps - 1, steps - 1), (f"validated-{steps}", steps), (f"ended-{steps}", steps)]:
        check_epochs(ranks[0][:done] + ranks[1][:done] + with_lightning(loader, tmp_path, name).steps)
    with pytest.raises(ValueError, match=f"an epoch had {steps} steps when the state was saved"):
        with_lightning(loader, tmp_path, steps)


@slow
@pytest.mark.parametrize("wrap", [None, Proxy])
def test_without_a_len_lightning_resumes_within_an_epoch_and_at_its_end_names_the_adapter(wrap, tmp_path):
    run = partial(with_lightning, partial(loader, lengths=None), tmp_path, wrap=wrap)
    steps = run().steps
    check_epochs(steps)
    done = len(by_epoch(steps)[0])
    for name, count in [(1, 1), (done - 1, done - 1), (f"validated-{done}", done), (done + 2, done + 2)]:
        assert run(name).steps == steps[count:], name
    for name in (done, f"ended-{done}"):
        with pytest.raises(ValueError, match=r"epoch 2 was set after epoch 1 had begun.*rfx_torch\.for_lightning"):
            run(name)


@slow
@pytest.mark.parametrize("lengths", [LENGTHS, None], ids=["lengths", "no lengths"])
@pytest.mark.parametrize("how", [{}, {"reload_dataloaders_every_n_epochs": 1}], ids=["once", "reloaded"])
def test_lightning_takes_a_loader_that_has_run_before(lengths, how, tmp_path):
    run = partial(with_lightning, partial(loader, lengths=lengths), tmp_path, wrap=lambda own: list(own) and own, **how)
    steps = run().steps
    check_epochs(steps)
    assert run(len(steps) // 2).steps == steps[len(steps) // 2 :]


@pytest.mark.parametrize("lengths", [LENGTHS, None], ids=["lengths", "no lengths"])
def test_fabric_goes_back_to_a_state_that_is_loaded_while_it_runs(lengths):
    batches = loader(lengths=lengths)
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(batches)
    steps = [(batch["labels"].tolist(), batches.state_dict()) for _ in range(EPOCHS) for batch in wrapped]
    batches.load_state_dict(steps[2][1])
    next(iter(wrapped)), next(iter(wrapped))
    assert [batch["labels"].tolist() for _ in range(EPOCHS) for batch in wrapped] == [step[0] for step in steps[3:]]


def test_fabric_follows_an_epoch_that_the_user_sets():
    batches = loader()
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(batches)
    batches.set_epoch(5)
    assert [{int(batch["epoch"][0]) for batch in wrapped} for _ in range(2)] == [{5}, {6}]


def test_the_adapter_takes_only_a_loader():
    with pytest.raises(TypeError, match="expected what rfx_torch.data_loader returns, got a Batcher"):
        for_lightning(pipeline(), None)


def test_lightning_casts_a_default_batch_keeps_its_meta_and_weighs_what_is_logged_by_its_samples():
    class Module(trainers.Module):
        def validation_step(self, batch):
            assert batch["x"].raw_tensor.dtype == torch.bfloat16 and batch["x"].dims[0] is batch["n"].dims[0]
            assert batch.meta["dataset_idx"] == batch["n"].to_list() and batch.meta["epoch"] == 1
            self.log("mean", batch["n"].raw_tensor.double().mean())

    trainer = trainers.lightning_trainer(enable_checkpointing=False, precision="bf16-true")
    (result,) = trainer.validate(Module(), data_loader(pipeline(shuffle=False)), verbose=False)
    assert result["mean"] == pytest.approx(sum(ALL) / len(ALL), rel=0.01)


@pytest.mark.parametrize("lengths", [LENGTHS, None], ids=["lengths", "no lengths"])
def test_default_batches_reach_lightning_whole(lengths):
    class Module(trainers.Module):
        def predict_step(self, batch):
            assert type(batch) is rfx.TensorDict and batch["x"].dims[0] is batch["n"].dims[0]
            return batch["n"].to_list()

    trainer = trainers.lightning_trainer(enable_checkpointing=False)
    predicted = trainer.predict(Module(), data_loader(pipeline(lengths=lengths, shuffle=False)))
    assert list(itertools.chain(*predicted)) == ALL


def test_default_batches_move_to_the_device_under_accelerate():
    prepared = accelerate.data_loader.prepare_data_loader(data_loader(pipeline()), device="meta", put_on_device=True)
    batch = next(iter(prepared))
    assert type(batch) is rfx.TensorDict and batch["x"].device == "meta"


def test_a_prepared_loader_moves_on_after_the_passes_that_accelerate_does_not_count():
    def epoch_of(batches):
        (epoch,) = {int(batch["epoch"][0]) for batch in batches}
        return epoch

    accelerator = accelerate.Accelerator(cpu=True)
    prepared = accelerator.prepare(loader())
    next(iter(prepared))
    assert [epoch_of(itertools.islice(prepared, len(prepared))) for _ in range(3)] == [1, 2, 3]  # as the Trainer reads
    assert [epoch_of(prepared) for _ in range(2)] == [4, 5]
    assert [prepared.set_epoch(1) or epoch_of(prepared) for _ in range(2)] == [2, 2]
    prepared.set_epoch(1)
    assert [epoch_of(accelerate.skip_first_batches(prepared, 3)), epoch_of(prepared), epoch_of(prepared)] == [2, 3, 4]

    finished, resumed = loader(), loader()
    list(finished)
    resumed.load_state_dict(finished.state_dict())
    prepared = accelerator.prepare(resumed)
    assert [list(prepared), epoch_of(prepared), epoch_of(prepared)] == [[], 2, 3]
