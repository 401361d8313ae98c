from itertools import islice
from random import Random

import pytest

from rfx.data import Batcher, Map, RowPacker, Shard, ShuffleBuffer, Source, collate, collate_rows
from tests.data.helpers import dataset, indices, lengths_for, plain, quietly, samples_of


def shard(count, rank, world_size, **options):
    return Shard(Batcher(Source(dataset(2 * count)), max_seqs=2), rank=rank, world_size=world_size, **options)


def test_the_last_step_is_dropped_and_reported_if_the_caller_says_so():
    for rank, expected in enumerate([[[0, 1], [4, 5]], [[2, 3], [6, 7]]]):
        stage = shard(5, rank, 2, drop_remainder=True)
        with pytest.warns(UserWarning, match=r"Shard: dropped the last 1 batch\(es\) of epoch 1, with 2 sample"):
            assert [[s["dataset_idx"] for s in batch] for batch in stage] == expected
        assert (stage.dropped_batches, stage.dropped_samples) == (1, 2)


@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_ranks_share_no_sample_and_agree_on_progress(world_size, drop):
    for count in range(8):
        ranks = [quietly(shard(count, rank, world_size, drop_remainder=drop)) for rank in range(world_size)]
        kept = count - count % world_size if drop else count
        assert sorted(s["dataset_idx"] for batches in ranks for batch in batches for s in batch) == [*range(2 * kept)]
        progress = [[collate(batch).meta["complete_frac"] for batch in batches] for batches in ranks]
        assert progress == [sorted(progress[0])] * world_size
        assert progress[0][-1:] == ([1.0] if kept else [])


def test_a_filler_is_empty_and_collates_to_the_usual_keys():
    (filler,) = shard(1, 1, 2, drop_remainder=False)
    assert filler == []
    batch = collate(filler)
    assert (batch["x"].raw_tensor.shape, batch["x"].dtype, batch.meta["dataset_idx"]) == ((0, 0), "int64", [])
    assert batch.meta["epoch_continuous"] == 1


def test_a_rank_resumes_from_the_state_of_another():
    saver, loader = shard(9, 0, 3), shard(9, 2, 3)
    next(iter(saver))
    loader.load_state_dict(saver.state_dict())
    assert plain(loader) == plain(shard(9, 2, 3))[1:]


@pytest.mark.parametrize("rank, world_size", [(2, 2), (-1, 2), (0, 0)])
def test_a_rank_outside_the_world_is_refused(rank, world_size):
    with pytest.raises(ValueError, match="Shard: (rank|world_size) must be"):
        Shard([], rank=rank, world_size=world_size)


planned = pytest.mark.parametrize("planned", [False, True])


@planned
def test_batches_are_cut_so_that_each_rank_has_one(planned):
    data = dataset(60)
    batches = Batcher(Source(data, lengths=lengths_for(data, planned)), max_seqs=20)
    ranks = [indices(Shard(batches, rank=rank, world_size=4)) for rank in range(4)]
    assert ranks == [[*range(10)], [*range(10, 20)], [*range(20, 40)], [*range(40, 60)]]


@planned
def test_earlier_batches_are_cut_where_the_last_have_one_sample(planned):
    data = samples_of([1, 1, 9, 9, 9, 9])
    batches = Batcher(Source(data, lengths=lengths_for(data, planned)), batch_size=9)
    ranks = [[indices(batch) for batch in Shard(batches, rank=rank, world_size=2)] for rank in range(2)]
    assert ranks == [[[0], [2], [4]], [[1], [3], [5]]]


@pytest.mark.parametrize("rows", [False, True])
def test_by_default_all_ranks_take_the_same_steps_and_every_sample_comes_once(rows):
    for seed in range(40):
        random = Random(seed)
        data, size = samples_of([random.randint(1, 9) for _ in range(random.randint(30, 50))]), random.randint(2, 5)

        def ranks(planned, data=data, size=size):
            source = Source(data, shuffle=True, lengths=lengths_for(data, planned))
            batches = RowPacker(source, length=9, rows=2) if rows else Batcher(source, batch_size=24)
            return [list(Shard(batches, rank=rank, world_size=size)) for rank in range(size)]

        batches = [batch for step in zip(*ranks(False), strict=True) for batch in step]
        assert all(batches) and sorted(indices(batches)) == list(range(len(data)))
        assert plain(ranks(True)) == plain(ranks(False))
        assert not rows or all(collate_rows(batch, length=9, rows=2).meta["row_idx"][0] == 0 for batch in batches)


@planned
def test_too_few_samples_are_an_error_that_names_both_choices(planned):
    batches = Batcher(Source(dataset(3), lengths=lengths_for(dataset(3), planned)), max_seqs=2)
    with pytest.raises(ValueError, match="Shard: epoch 1 lacks 1 batch.*drop_remainder=True.*drop_remainder=False"):
        list(Shard(batches, rank=0, world_size=4))


def test_a_pair_of_inputs_and_labels_is_not_cut_as_if_it_were_two_samples():
    with pytest.raises(ValueError, match="no batch is left to cut"):
        list(Shard([[[1, 2], [3, 4]]], rank=0, world_size=2))


def ranks_of(size, planned, state=None, last=lambda batches: batches):
    data = dataset(60)
    for rank in range(size):
        source = Source(data, shuffle=True, lengths=lengths_for(data, planned))
        pipeline = last(Shard(Batcher(source, batch_size=40), rank=rank, world_size=size))
        if state:
            pipeline.load_state_dict(state)
        yield pipeline


@planned
@pytest.mark.parametrize("sizes", [(2, 3, 1), (4, 1, 2), (1, 4, 3), (3, 3, 2)])
def test_an_epoch_goes_on_with_other_numbers_of_ranks(sizes, planned):
    state, seen = None, []
    for size, steps in zip(sizes, (1, 2, None)):
        pipelines = list(ranks_of(size, planned, state))
        for step in zip(*[list(islice(pipeline, steps)) for pipeline in pipelines], strict=True):
            seen += indices(step)
        state = pipelines[-1].state_dict()
    assert sorted(seen) == list(range(60))


@planned
def test_a_shard_that_is_not_last_takes_another_number_of_ranks_only_between_epochs(planned):
    def mapped(batches):
        return Map(batches, list)

    saver = next(ranks_of(3, planned, last=mapped))
    next(iter(saver))
    with pytest.raises(ValueError, match="its Shard has world_size=3, and here world_size=2"):
        next(ranks_of(2, planned, saver.state_dict(), mapped))
    list(saver)
    assert [list(pipeline) for pipeline in ranks_of(2, planned, saver.state_dict(), mapped)] == [[], []]


@planned
@pytest.mark.parametrize("later", ["Map", "ShuffleBuffer"])
def test_behind_a_later_stage_the_state_of_another_rank_is_exact_or_refused(later, planned):
    def last(batches):
        return Map(batches, list) if later == "Map" else ShuffleBuffer(batches, buffer_size=3)

    (saver, other), (_, resumed) = ranks_of(2, planned, last=last), ranks_of(2, planned, last=last)
    next(iter(saver))
    if planned and later == "Map":
        resumed.load_state_dict(saver.state_dict())
        assert indices(resumed) == indices(list(other)[1:])
    else:
        with pytest.raises(ValueError, match="its Shard, which is not the last stage, has rank=0, and here rank=1"):
            resumed.load_state_dict(saver.state_dict())
