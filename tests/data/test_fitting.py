"""Under a trainer, all epochs have the steps of the first."""

from collections import Counter
from random import Random

import pytest
from torch.utils.data import DistributedSampler

from rfx.data import Batcher, RowPacker, Shard, Source, collate_rows
from rfx_torch import data_loader
from tests.data.random_pipelines import Dataset


def loader_of(pipeline, rank=0, world_size=1):
    """As Lightning builds it."""
    loader = data_loader(pipeline, collate_fn=list)
    sampler = type(loader.batch_sampler)(DistributedSampler(loader.dataset, world_size, rank))
    return type(loader)(loader.dataset, batch_sampler=sampler, collate_fn=list)


def epoch_of(loader, epoch):
    loader.batch_sampler.sampler.set_epoch(epoch)
    return list(loader)


def source(lengths, seed=0):
    return Source(Dataset(lengths), shuffle=True, seed=seed, lengths=lengths)


@pytest.mark.filterwarnings("ignore:Shard. dropped")
@pytest.mark.parametrize("dealer", ["trainer", "Shard", "Shard that drops"])
@pytest.mark.parametrize("rows", [False, True], ids=["padded", "rows"])
def test_each_epoch_has_the_same_steps_every_sample_once_and_a_new_order(dealer, rows):
    for seed in range(12):
        random = Random(seed)
        lengths, ranks = [random.randint(1, 12) for _ in range(random.randint(60, 120))], random.randint(1, 4)

        def loader(rank, lengths=lengths, ranks=ranks, seed=seed):
            samples = source(lengths, seed)
            batches = RowPacker(samples, length=14, rows=2, buffer_size=2) if rows else Batcher(samples, batch_size=28)
            if dealer != "trainer":
                batches = Shard(batches, rank=rank, world_size=ranks, drop_remainder=dealer != "Shard")
            return loader_of(batches, rank, ranks)

        loaders, orders = list(map(loader, range(ranks))), set()
        num_steps = len(loaders[0])
        for epoch in range(6):
            steps = list(zip(*(epoch_of(each, epoch) for each in loaders), strict=True))
            batches = [batch for step in steps for batch in step if batch]
            seen = Counter(sample["n"] for batch in batches for sample in batch)
            dropped = getattr(loaders[0].dataset.pipeline, "dropped_samples", 0)
            assert len(steps) == num_steps == len(loaders[0]) and (dealer == "Shard" or all(map(all, steps)))
            assert set(seen.values()) == {1} and len(seen) + dropped == len(lengths)
            progress = [{max(s["complete_frac"] for s in batch) for batch in step if batch} for step in steps]
            assert [frac for (frac,) in progress] == sorted(map(min, progress)) and progress[-1] == {1}
            for batch in batches:
                assert {sample["epoch"] for sample in batch} == {epoch + 1}
                if rows:
                    assert collate_rows(batch, length=14, rows=2).meta["row_idx"][0] == 0
                else:
                    assert len(batch) * max(len(sample["x"]) for sample in batch) <= 28
            orders.add(tuple(seen))
        assert len(orders) == 6


def test_batches_that_cannot_be_divided_among_the_ranks_are_dropped_with_a_warning():
    loaders = [loader_of(Batcher(source([1] * 7), max_seqs=1), rank, 2) for rank in (0, 1)]
    with pytest.warns(UserWarning, match="dropped the last 1 batch.* too few for 2 ranks"):
        assert [len(epoch_of(loader, 0)) for loader in loaders] == [3, 3] == list(map(len, loaders))


def test_what_cannot_have_equal_epochs_is_refused():
    shrinking = Batcher(source([1] * 8), max_seqs=lambda *, epoch, **_: 4 if epoch == 1 else 2)
    with pytest.raises(ValueError, match="takes 2 steps in every epoch, as in the first, but epoch 2 has more"):
        epoch_of(loader_of(shrinking), 1)
    sharded = Shard(Batcher(source([1] * 8), max_seqs=2), rank=0, world_size=2)
    with pytest.raises(ValueError, match="Put Shard last"):
        epoch_of(loader_of(Batcher(Shard(source([1] * 8), rank=0, world_size=2)), 0, 2), 0)
    with pytest.raises(ValueError, match="the trainer has 4 ranks, but Shard has world_size=2"):
        len(loader_of(sharded, 0, 4))


def test_a_state_from_within_an_epoch_needs_the_same_ranks():
    def pipeline():
        return Batcher(source([1] * 12), max_seqs=2)

    first, other, alone = loader_of(pipeline(), 0, 2), loader_of(pipeline(), 0, 3), pipeline()
    next(iter(first))
    for resumed, message in [(other, "on 2 rank.*here are 3"), (alone, "a trainer that dealt the batches to 2 ranks")]:
        resumed.load_state_dict(first.state_dict())
        with pytest.raises(ValueError, match=message):
            list(resumed)
