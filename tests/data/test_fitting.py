"""A loader with lengths gives all epochs, and all ranks, the same number of steps."""

import itertools
from collections import Counter
from random import Random

import pytest
from torch.utils.data import DistributedSampler

from rfx.data import Batcher, RowPacker, Shard, Source, collate_rows
from rfx_torch import data_loader
from tests.data.random_pipelines import Dataset

DROPS = {"Shard": None, "Shard that drops": True, "Shard with empty batches": False}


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
@pytest.mark.parametrize("dealer", ["trainer", *DROPS])
@pytest.mark.parametrize("rows", [False, True], ids=["padded", "rows"])
@pytest.mark.again
def test_each_epoch_has_the_same_steps_every_sample_once_and_a_new_order(dealer, rows):
    for seed in range(12):
        random = Random(seed)
        lengths, ranks = [random.randint(1, 12) for _ in range(random.randint(60, 120))], random.randint(1, 4)

        def pipeline(rank, lengths=lengths, ranks=ranks, seed=seed):
            samples = source(lengths, seed)
            batches = RowPacker(samples, length=14, rows=2, buffer_size=2) if rows else Batcher(samples, batch_size=28)
            if dealer != "trainer":
                batches = Shard(batches, rank=rank, world_size=ranks, drop_remainder=DROPS[dealer])
            return batches

        pipelines, orders = list(map(pipeline, range(ranks))), set()
        loaders = [loader_of(each, rank, ranks) for rank, each in enumerate(pipelines)]
        num_steps = len(loaders[0])
        for epoch in range(6):
            steps = list(zip(*(epoch_of(each, epoch) for each in loaders), strict=True))
            batches = [batch for step in steps for batch in step if batch]
            seen = Counter(sample["n"] for batch in batches for sample in batch)
            dropped = pipelines[0].dropped_samples if dealer == "Shard that drops" else 0
            assert len(steps) == num_steps == len(loaders[0]) and (
                dealer == "Shard with empty batches" or all(map(all, steps))
            )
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


def test_what_cannot_have_equal_steps_is_refused():
    for rank in (0, 1):
        with pytest.raises(ValueError, match="lacks 1 batch.* for 2 ranks.*drop_remainder=True"):
            epoch_of(loader_of(Batcher(source([1] * 7), max_seqs=1), rank, 2), 0)
    with pytest.raises(ValueError, match="Put Shard last"):
        epoch_of(loader_of(Batcher(Shard(source([1] * 8), rank=0, world_size=2)), 0, 2), 0)
    with pytest.raises(ValueError, match="the trainer has 4 ranks, but Shard has world_size=2"):
        len(loader_of(Shard(Batcher(source([1] * 8), max_seqs=2), rank=0, world_size=2), 0, 4))


@pytest.mark.parametrize("counts", [(2, 3, 1), (1, 2, 2), (3, 1, 2)])
def test_other_numbers_of_ranks_get_the_rest_of_the_epoch_once(counts):
    seen, state, lengths = [], None, [1 + n * 7 % 13 for n in range(40)]
    for ranks, steps in zip(counts, (2, 1, None)):
        loaders = [loader_of(Batcher(source(lengths), batch_size=30), rank, ranks) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        for step in zip(*(itertools.islice(loader, steps) for loader in loaders), strict=True):
            seen += [sample["n"] for batch in step for sample in batch]
        state = loaders[-1].state_dict()
    assert sorted(seen) == list(range(40))
