import pytest

from rfx.data import Batcher, Shard, Source, collate
from tests.data.helpers import dataset, plain, quietly


def shard(count, rank, world_size, **options):
    return Shard(Batcher(Source(dataset(2 * count)), max_seqs=2), rank=rank, world_size=world_size, **options)


def test_uneven_ranks_take_the_same_number_of_steps_and_report_the_rest():
    for rank, expected in enumerate([[[0, 1], [4, 5]], [[2, 3], [6, 7]]]):
        stage = shard(5, rank, 2)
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
