import copy
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import random
import traceback

import datasets
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import rfx
from rfx.data import Batcher, Map, Shard, Source
from rfx_torch import data_loader
from rfx_torch._loader.base import Step
from tests.data.helpers import Stream, dataset, everything, laplace, lengths_for, plain, shuffled

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*dropped", "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"
)


def contents(batches):
    return [(batch["x"].to_list(), batch.meta["epoch_continuous"]) for batch in batches]


def indices(batches):
    return [index for batch in batches for index in batch.meta["dataset_idx"]]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_give_each_sample_once_in_a_new_repeatable_order(context):
    def order(epoch):
        loader.set_epoch(epoch)
        batches = list(loader)
        assert {batch.meta["epoch"] for batch in batches} == {epoch}
        return indices(batches)

    pipeline = Batcher(shuffled(dataset(20)), max_seqs=3)
    loader = data_loader(pipeline, num_workers=2, persistent_workers=True, multiprocessing_context=context)
    first, second = order(1), order(2)
    assert sorted(first) == sorted(second) == list(range(20))
    assert order(1) == first != second
    pipeline.set_epoch(2)
    assert indices(loader) == second


@pytest.mark.parametrize("count, num_workers", [(41, 0), (41, 1), (41, 3), (2, 3)])
def test_progress_is_the_share_of_the_samples_that_has_arrived(count, num_workers):
    batches = list(data_loader(Batcher(laplace(shuffled(dataset(count))), batch_size=24), num_workers=num_workers))
    assert all(isinstance(batch["x"].raw_tensor, torch.Tensor) for batch in batches)
    assert sorted(indices(batches)) == list(range(count))
    arrived = itertools.accumulate(len(batch.meta["dataset_idx"]) for batch in batches)
    assert [batch.meta["epoch_continuous"] for batch in batches] == pytest.approx([n / count for n in arrived])
    assert batches[-1].meta["complete_frac"] == 1


@pytest.mark.parametrize("count", [3, 23])
def test_ranks_with_workers_agree_on_steps_and_progress_even_if_a_worker_has_no_batch(count):
    shards = (
        Shard(Batcher(Source(dataset(count)), max_seqs=1), rank=rank, world_size=2, drop_remainder=True)
        for rank in (0, 1)
    )
    first, second = (list(data_loader(shard, num_workers=2)) for shard in shards)
    progress = [batch.meta["complete_frac"] for batch in first]
    assert progress == [batch.meta["complete_frac"] for batch in second] == sorted(progress)
    assert progress[-1] == 1
    assert len(set(indices(first + second))) == count - 1 == len(first + second)


def test_workers_split_a_stream_and_guess_no_progress():
    batches = list(data_loader(Batcher(Source(Stream(dataset(9))), max_seqs=2), num_workers=2))
    assert sorted(indices(batches)) == list(range(9))
    assert {batch.meta["epoch_continuous"] for batch in batches} == {None}


def test_progress_that_the_user_stamped_ends_at_one():
    data = [{"x": [n], "complete_frac": (n + 1) / 5} for n in range(5)]
    loader = data_loader(Batcher(data, max_seqs=2), num_workers=2)
    assert [batch.meta["complete_frac"] for batch in loader] == [0.6, 0.8, 1.0]


def test_collate_fn_may_return_anything():
    assert list(data_loader([[1, 2], [3], [4]], collate_fn=sum, num_workers=2)) == [3, 3, 4]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 2}, marks=pytest.mark.again),
        {"num_workers": 2, "persistent_workers": True, "snapshot_every_n_steps": 3},
    ],
    ids=["main process", "workers", "persistent workers"],
)
def test_a_stateful_loader_resumes_exactly_and_the_next_epoch_is_whole(options):
    unbroken = data_loader(everything(shuffled()), stateful=True, **options)
    assert isinstance(unbroken, StatefulDataLoader)
    unbroken.set_epoch(2)
    states, batches = [unbroken.state_dict()], []
    for batch in unbroken:
        batches += contents([batch])
        states.append(unbroken.state_dict())
    states.append(unbroken.state_dict())
    unbroken.set_epoch(3)
    following = contents(unbroken)

    for step in (0, 1, 2, 5, *range(len(states) - 3, len(states))):
        resumed = data_loader(everything(shuffled()), stateful=True, **options)
        resumed.load_state_dict(through_a_file(states[step]))
        resumed.set_epoch(resumed.epoch)
        head = contents(itertools.islice(resumed, 1))
        resumed.load_state_dict(resumed.state_dict())
        assert head + contents(resumed) == batches[step:]
    resumed.load_state_dict(states[5])
    assert contents(resumed) == batches[5:]
    resumed.set_epoch(3)
    assert contents(resumed) == following
    resumed.load_state_dict(states[5])
    resumed.set_epoch(3)
    assert contents(resumed) == following


def test_a_foreign_loader_state_is_refused_and_changes_nothing():
    def state(pipeline, **options):
        other = data_loader(pipeline, stateful=True, **options)
        other.set_epoch(2)
        next(iter(other))
        return other.state_dict()

    loader = data_loader(everything(shuffled()), stateful=True)
    whole = contents(loader)
    loader.set_epoch(1)
    for foreign, message in [
        (state(everything(shuffled()), num_workers=1), "saved within an epoch with num_workers=1"),
        (state(Batcher(shuffled())), "from another pipeline"),
        ({"epoch": 2}, "not the state of"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(foreign)
    assert contents(loader) == whole


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("steps", [0, 2, None])
def test_the_pipelines_own_state_resumes_the_loader(num_workers, steps):
    pipeline, resumed = everything(shuffled()), everything(shuffled())
    running = iter(data_loader(pipeline, num_workers=num_workers))
    list(itertools.islice(running, steps))
    resumed.load_state_dict(pipeline.state_dict())
    assert contents(data_loader(resumed, num_workers=num_workers)) == contents(running)


def test_within_an_epoch_the_state_of_workers_needs_as_many_and_between_epochs_it_does_not():
    pipeline = Batcher(shuffled(), max_seqs=3)
    running = iter(data_loader(pipeline, num_workers=2))
    next(running)
    within, _, ended = pipeline.state_dict(), list(running), pipeline.state_dict()
    for reader in (pipeline, data_loader(pipeline), data_loader(pipeline, num_workers=1)):
        pipeline.load_state_dict(within)
        with pytest.raises(ValueError, match="saved within an epoch (by a loader with workers|with num_workers=2)"):
            next(iter(reader))
        pipeline.load_state_dict(ended)
        assert not list(reader)
        assert len(list(reader)) >= 14 and pipeline.epoch == 2


def test_input_that_workers_cannot_split_safely_is_refused():
    with pytest.raises(ValueError, match="data_loader: workers cannot share a list_iterator"):
        data_loader(Batcher(iter(dataset())), num_workers=1)
    with pytest.raises(ValueError, match="data_loader: ChainDataset is an IterableDataset"):
        data_loader(Batcher(Source(torch.utils.data.ChainDataset([]))), num_workers=2)
    with pytest.raises(TypeError, match="data_loader: batch_size has no meaning here"):
        data_loader(Batcher(dataset()), batch_size=2)


def test_torchs_pinning_reaches_the_tensors_and_keeps_the_batch_whole(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    (batch,) = data_loader(Batcher(Source(dataset(3))))
    batch = torch.utils.data._utils.pin_memory.pin_memory(Step(batch, None)).batch
    assert isinstance(batch, rfx.TensorDict) and batch.meta["dataset_idx"] == [0, 1, 2]
    assert any(batch["x"].raw_tensor.data_ptr() == tensor.data_ptr() for tensor in pinned)


@pytest.mark.cuda
@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_arrive_in_pinned_memory(num_workers):
    batches = list(data_loader(Batcher(Source(dataset()), max_seqs=8), num_workers=num_workers, pin_memory=True))
    assert all(batch["x"].raw_tensor.is_pinned() for batch in batches)
    assert batches[-1].meta["complete_frac"] == 1


class SplitsItself:
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return ({"n": n} for n in range(info.id, 400, info.num_workers))


def hugging_face_stream():
    return Stream(datasets.Dataset.from_dict({"n": list(range(400))}).to_iterable_dataset(num_shards=6))


@pytest.mark.parametrize("stream", [hugging_face_stream, SplitsItself])
def test_a_stream_that_would_split_itself_among_workers_gives_every_sample_once(stream):
    def with_worker(samples):
        return [(sample["n"], torch.utils.data.get_worker_info().id) for sample in samples]

    loader = data_loader(Batcher(Source(stream()), max_seqs=50), num_workers=2, collate_fn=with_worker)
    assert sorted(pair for batch in loader for pair in batch) == [(n, n % 2) for n in range(400)]


class Unseeded:
    def __iter__(self):
        return ({"n": n} for n in random.sample(range(100), 100))


class Reshuffled(list):
    def set_epoch(self, epoch):
        random.shuffle(self)


@pytest.mark.parametrize("data", [Unseeded(), Reshuffled({"n": n} for n in range(100))], ids=["stream", "indexed"])
def test_an_input_whose_order_differs_among_workers_is_refused_before_any_batch(data):
    running = iter(data_loader(Batcher(Source(data), max_seqs=10), num_workers=2))
    for _ in range(2):
        with pytest.raises(ValueError, match="the workers see different samples at the same place"):
            next(running)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "stateful": True}])
def test_resuming_on_a_reordered_dataset_is_refused(options):
    data = [{"n": n} for n in range(60)]
    first, second = (data_loader(Batcher(Source(each), max_seqs=4), **options) for each in (data, data[::-1]))
    list(itertools.islice(first, 5))
    with pytest.raises(ValueError, match="another order") as error:
        second.load_state_dict(first.state_dict())
        next(iter(second))
    traceback.clear_frames(error.tb)  # or torch's workers wait for the garbage collector


def test_batches_that_do_not_come_out_again_are_refused_and_stateful_resumes_them():
    class Cropped:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return {"x": [0.5] * random.randint(1, 9), "n": index}

    def resumed(**options):
        first, second = (data_loader(Batcher(Source(Cropped()), batch_size=20), num_workers=2, **options) for _ in "12")
        head = indices(itertools.islice(first, 30))
        second.load_state_dict(first.state_dict())
        return sorted(head + indices(second))

    assert resumed(stateful=True) == list(range(200))
    with pytest.raises(ValueError, match="do not come out as they did before.*stateful=True") as error:
        resumed()
    traceback.clear_frames(error.tb)


@pytest.mark.parametrize("stateful", [False, True])
def test_what_the_workers_of_one_rank_have_saved_resumes_every_rank(stateful):
    def loader(rank, ranks=2):
        batches = Shard(Batcher(shuffled(dataset(120)), max_seqs=4), rank=rank, world_size=ranks)
        return data_loader(batches, num_workers=2, stateful=stateful)

    def rest(ranks):
        loaders = [loader(rank, ranks) for rank in range(ranks)]
        for each in loaders:
            each.load_state_dict(first.state_dict())
        return [index for each in loaders for index in indices(each)]

    first = loader(0)
    head = indices(itertools.islice(first, 5)) + indices(itertools.islice(loader(1), 5))
    assert sorted(head + rest(2)) == list(range(120))
    if stateful:
        assert sorted(head + rest(3)) == list(range(120))
    else:
        with pytest.raises(ValueError, match="the number of ranks may change, pass stateful=True") as error:
            rest(3)
        traceback.clear_frames(error.tb)


def planned(count=40):
    data = dataset(count)
    return Source(data, shuffle=True, seed=3, lengths=[len(sample["x"]) for sample in data])


@pytest.mark.parametrize("source", [shuffled, planned])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")], ids=["inference", "device"])
def test_a_loader_may_be_built_and_run_under_torchs_modes(mode, source):
    expected = contents(data_loader(everything(source())))
    with mode():
        loader = data_loader(everything(source()))
        batches = list(loader)
    loader.set_epoch(1)
    assert contents(batches) == contents(loader) == expected


@pytest.mark.parametrize("source", [shuffled, planned])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_running_stateful_loader_pickles_and_its_copys_workers_follow_the_epoch(duplicate, source):
    loader = data_loader(Batcher(source(), max_seqs=9), stateful=True, num_workers=2, persistent_workers=True)
    next(iter(loader))
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    for epoch in (1, 2):
        twin.set_epoch(epoch)
        assert [batch.meta["epoch"] for batch in twin] == [epoch] * (5 if source is planned else 6)


def test_a_loader_without_lengths_says_why_it_has_no_len():
    loader = data_loader(Batcher(shuffled()))
    with pytest.raises(TypeError, match=r"data_loader: this loader has no len\(\).*Source\(dataset, lengths="):
        len(loader)
    assert loader


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_with_lengths_the_batches_and_the_len_are_the_same_for_any_workers(options):
    loader, reference = (data_loader(Batcher(planned(), batch_size=30), **each) for each in (options, {}))
    steps = len(loader)
    for _ in range(3):
        batches = contents(loader)
        assert batches == contents(reference) and len(batches) == len(loader) == steps


def test_with_lengths_no_epoch_repeats_the_batches_of_another():
    loader = data_loader(Batcher(planned(60), batch_size=30), collate_fn=list)
    epochs = [[[sample["dataset_idx"] for sample in batch] for batch in loader] for _ in range(40)]
    assert all(sorted(itertools.chain(*epoch)) == list(range(60)) for epoch in epochs)
    assert len({frozenset(map(frozenset, epoch)) for epoch in epochs}) == 40
    assert set(map(len, epochs)) == {len(loader)}


def test_a_limit_that_follows_the_epoch_takes_effect_and_leaves_no_len():
    loader = data_loader(Batcher(planned(), max_seqs=lambda epoch, **_: 2 * epoch), collate_fn=len)
    assert [max(loader) for _ in range(3)] == [2, 4, 6]
    with pytest.raises(TypeError, match="a limit of its Batcher depends on the epoch"):
        len(loader)


KINDS = pytest.mark.parametrize(
    "source, options",
    [(source, {"num_workers": count}) for source in (shuffled, planned) for count in (0, 2)],
    ids=["no lengths", "no lengths, workers", "lengths", "lengths, workers"],
)


@KINDS
def test_each_complete_pass_has_a_new_order_and_a_look_at_one_batch_changes_nothing(source, options):
    loader, orders = data_loader(Batcher(source(), batch_size=30), **options), []
    for epoch in (1, 2, 3):
        look = indices([next(iter(loader))])
        orders.append(tuple(indices(loader)))
        assert loader.epoch == epoch and sorted(orders[-1]) == list(range(40)) and [*orders[-1][: len(look)]] == look
    assert len(set(orders)) == 3


@KINDS
@pytest.mark.parametrize("steps", [4, *[pytest.param(steps, marks=pytest.mark.again) for steps in (0, 1, None)]])
def test_any_loader_resumes_exactly_also_after_a_look_at_one_batch(source, options, steps):
    first, second = (data_loader(Batcher(source(), batch_size=30), **options) for _ in range(2))
    first.set_epoch(2)
    running = iter(first)
    list(itertools.islice(running, steps))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.state_dict() == first.state_dict()
    if steps is not None:
        next(iter(second))
    assert contents(second) == contents(running)
    assert contents(second) == contents(first) and second.epoch == 3


@KINDS
def test_a_look_does_not_use_up_the_last_batch_of_a_loaded_epoch(source, options):
    first, second = (data_loader(Batcher(source(), max_seqs=10), **options) for _ in range(2))
    running = iter(first)
    list(itertools.islice(running, 3))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert contents(second) == contents(running) != []


def test_workers_resume_at_any_step_between_their_states_without_collating_what_is_done():
    def loader(collate_fn):
        batches = Batcher(laplace(shuffled()), batch_size=30)
        return data_loader(batches, collate_fn=collate_fn, num_workers=2, snapshot_every_n_steps=6)

    def numbers(samples, done=()):
        result = [sample["dataset_idx"] for sample in samples]
        assert result not in done
        return result

    first = loader(numbers)
    batches, states = map(list, zip(*((batch, first.state_dict()) for batch in first)))
    for step, state in enumerate(states, 1):
        resumed = loader(functools.partial(numbers, done=batches[:step]))
        resumed.load_state_dict(state)
        assert list(resumed) == batches[step:]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_their_iterator_or_their_loader(persistent):
    before = set(multiprocessing.active_children())
    pipeline = Batcher(shuffled(), max_seqs=3)
    loader = data_loader(pipeline, num_workers=2, persistent_workers=persistent)
    next(iter(loader))
    workers = set(multiprocessing.active_children()) - before
    assert len(workers) == 2 * persistent
    loader.load_state_dict(loader.state_dict())
    list(loader)
    assert set(multiprocessing.active_children()) - before == workers
    del loader
    assert set(multiprocessing.active_children()) <= before


def test_without_lengths_batches_out_of_order_resume():
    first, second = (data_loader(Batcher(shuffled(), max_seqs=3), num_workers=2, in_order=False) for _ in range(2))
    head = indices(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert sorted(head + indices(second)) == list(range(40))


def test_a_pass_that_stops_at_the_last_batch_is_complete():
    loader = data_loader(Batcher(planned(), batch_size=30))
    assert [{batch.meta["epoch"] for batch in itertools.islice(loader, len(loader))} for _ in "12"] == [{1}, {2}]


class Damaged(list):
    def __getitem__(self, index):
        if index == 17:
            raise OSError("damaged")
        return super().__getitem__(index)


def past_errors(running, limit=100):
    batches, errors = [], 0
    for _ in range(limit):
        try:
            batches.append(next(running))
        except StopIteration:
            break
        except OSError:
            errors += 1
    return indices(batches), errors


@KINDS
def test_after_a_damaged_sample_the_other_batches_come_and_resume(source, options):
    lengths = [len(sample["x"]) for sample in dataset()] if source is planned else None
    first, second = (
        data_loader(Batcher(Source(Damaged(dataset()), lengths=lengths), max_seqs=2), **options) for _ in range(2)
    )
    running = iter(first)
    head, errors = past_errors(running, 14)
    second.load_state_dict(first.state_dict())
    rest, _ = past_errors(running)
    assert errors == 1 and sorted(head + rest) == [n for n in range(40) if n != 17 and (n != 16 or not lengths)]
    assert past_errors(iter(second))[0] == rest


def test_with_lengths_a_state_resumes_on_another_number_of_workers_or_in_the_pipeline():
    first, second, pipeline = (
        data_loader(everything(planned()), num_workers=2),
        data_loader(everything(planned())),
        everything(planned()),
    )
    first.set_epoch(2)
    running = iter(first)
    next(running), next(running)
    for resumed in (second, pipeline):
        resumed.load_state_dict(through_a_file(first.state_dict()))
    assert contents(second) == contents(map(rfx.data.collate, pipeline)) == contents(running)


def test_with_lengths_batches_out_of_order_have_no_state():
    loader = data_loader(Batcher(planned(), max_seqs=20), num_workers=2, in_order=False)
    assert sorted(indices(loader)) == list(range(40))
    with pytest.raises(ValueError, match="in_order=False"):
        loader.state_dict()


@pytest.mark.parametrize(
    "build",
    [lambda source: Batcher(Map(source, dict), max_seqs=3), lambda source: Map(Batcher(source, max_seqs=3), list)],
    ids=["of samples", "of batches"],
)
def test_workers_share_the_input_of_a_map(build):
    batches = list(data_loader(build(planned()), num_workers=2))
    progress = [batch.meta["complete_frac"] for batch in batches]
    assert sorted(indices(batches)) == list(range(40)) and progress == sorted(progress) and progress[-1] == 1


@pytest.mark.parametrize("source", [shuffled, planned])
def test_a_loop_that_counts_from_0_gets_a_new_order_each_time_and_epoch_1_stays_what_it_was(source):
    loader, orders = data_loader(Batcher(source(), max_seqs=9), stateful=True), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        loader.load_state_dict(loader.state_dict())
        orders.append(tuple(indices(loader)))
    assert len(set(orders)) == 3 and list(orders[1]) == [sample["dataset_idx"] for sample in shuffled()]


def in_batches_of_4(planned):
    return Batcher(Source(dataset(), shuffle=True, lengths=lengths_for(dataset(), planned)), max_seqs=4)


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("wrap", [lambda batches: batches, functools.partial(data_loader, collate_fn=list)])
def test_a_look_or_an_evaluation_in_mid_epoch_moves_neither_the_state_nor_the_epoch(wrap, planned):
    used, alone = wrap(in_batches_of_4(planned)), wrap(in_batches_of_4(planned))
    for epoch in (1, 2):
        for step, _ in enumerate(zip(used, alone, strict=True)):
            if step in (1, 4):
                next(iter(used))
            assert used.epoch == epoch and used.state_dict() == alone.state_dict()
            if step == 6:
                list(used), list(used)


def test_an_iterator_does_not_take_back_an_epoch_that_was_set():
    batches = in_batches_of_4(True)
    running = iter(batches)
    batches.set_epoch(5)
    next(running)
    assert batches.epoch == 5


@pytest.mark.parametrize("planned", [True, False])
def test_two_loaders_of_one_pipeline_each_save_their_own_position(planned):
    batches = in_batches_of_4(planned)
    training, validation, resumed = data_loader(batches), data_loader(batches), data_loader(in_batches_of_4(planned))
    running = iter(training)
    next(running), next(running), list(validation)
    resumed.load_state_dict(training.state_dict())
    assert contents(resumed) == contents(running)


def test_the_epoch_reaches_a_source_inside_several_iterables_in_a_worker():
    loader = data_loader(Batcher(Stream(Stream(shuffled())), max_seqs=4), num_workers=1)
    assert len({tuple(indices(loader)) for _ in range(3)}) == 3


@pytest.mark.parametrize("planned", [True, False])
def test_a_stop_iteration_in_the_users_code_does_not_pass_for_the_end_of_the_epoch(planned):
    class Exhausted(list):
        def __getitem__(self, index):
            return next(iter(()))

    batches = Batcher(Source(Exhausted(dataset()), lengths=lengths_for(dataset(), planned)), max_seqs=4)
    for broken in (batches, data_loader(in_batches_of_4(planned), collate_fn=Exhausted().__getitem__)):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            list(broken)


def test_workers_whose_orders_part_after_the_first_samples_are_refused():
    class Files:
        def __iter__(self):
            files = [0, 1, 2] if os.getpid() == first.value else [0, 2, 1]
            return ({"n": 20 * file + line} for file in files for line in range(20))

    def note_first(worker):
        if worker == 0:
            first.value = os.getpid()

    first = multiprocessing.Value("q", 0)
    with pytest.raises(ValueError, match="the workers see different samples"):
        list(data_loader(Batcher(Source(Files()), max_seqs=4), num_workers=2, worker_init_fn=note_first))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "last", [lambda batches: batches, functools.partial(Shard, rank=2, world_size=3, drop_remainder=True)]
)
def test_stages_may_follow_a_shard_in_a_plain_loop(shuffle, rank, last):
    def build():
        samples = Source(dataset(), shuffle=shuffle, lengths=lengths_for(dataset(), True))
        return last(Batcher(Shard(samples, rank=rank, world_size=2), max_seqs=4))

    loader, batches = data_loader(build(), collate_fn=list), build()
    for epoch in (1, 2):
        loader.set_epoch(epoch), batches.set_epoch(epoch)
        assert plain(loader) == plain(batches) != []
    if not shuffle:
        assert len(loader) == len(batches)
    loader.dataset.set_epoch(0)  # as a trainer does
    with pytest.raises(ValueError, match="Put Shard last"):
        list(loader)


def _noise(samples):
    return torch.rand(()).item()


@pytest.mark.parametrize("lengths", [None, [1, 1]])
def test_it_leaves_torchs_generator_alone_and_yet_seeds_each_pass_anew(lengths):
    def passes(seed):
        before = torch.manual_seed(seed).get_state()
        batches = Batcher(Source([{"x": [1]}, {"x": [2]}], lengths=lengths), max_seqs=1)
        loader = data_loader(batches, collate_fn=_noise, num_workers=1)
        noise = [*loader, *loader]
        assert torch.equal(torch.get_rng_state(), before)
        return noise

    with torch.random.fork_rng([]):
        first = passes(0)
        assert len(set(first)) == 4 and passes(0) == first and passes(1) != first


def test_an_option_of_collate_is_refused_with_the_way_to_pass_it():
    with pytest.raises(TypeError, match="time_dims is collate's. Pass collate_fn="):
        data_loader(Batcher([{"x": [1]}], max_seqs=1), time_dims={"x": "time"})
