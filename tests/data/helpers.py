import warnings

import numpy as np

from rfx.data import Batcher, BucketBatcher, Chunker, LaplaceOrdering, Shard, ShuffleBuffer, Source


def samples_of(lengths):
    """Sample i has the values 100 * i, 100 * i + 1, ..., so that every frame can be told from every other."""
    return [{"x": np.arange(length) + 100 * index} for index, length in enumerate(lengths)]


def dataset(count=40):
    return samples_of([index * 7 % 13 for index in range(count)])


def lengths_in(batches, key="x"):
    return [[len(sample[key]) for sample in batch] for batch in batches]


def plain(value):
    """Samples or batches in types that == compares."""
    if isinstance(value, dict):
        return {key: np.asarray(entry).tolist() for key, entry in value.items()}
    return [plain(entry) for entry in value]


class Stream:
    """Can be iterated again and again, but has no length and no index."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def growing_budget(*, seq_idx, epoch, **_):
    return 12 + min(seq_idx // 4, 10) + epoch


def laplace(samples):
    return LaplaceOrdering(samples, num_seqs_per_bin=7, length_key="x")


def buckets(samples):
    return BucketBatcher(samples, buckets=[(3, 4), (9, 2)], length_key="x", overlong="drop")


def everything(source):
    batches = Batcher(laplace(Chunker(source, size=5, step=4)), batch_size=12)
    return Shard(ShuffleBuffer(batches, buffer_size=4, seed=1), rank=1, world_size=2, drop_remainder=True)


PIPELINES = {
    "batcher": lambda source: Batcher(source, batch_size=20, packed_batch_size=16, max_seqs=4),
    "schedule": lambda source: Batcher(laplace(source), batch_size=growing_budget),
    "buckets": lambda source: ShuffleBuffer(buckets(source), buffer_size=3),
    "shuffled samples": lambda source: Batcher(ShuffleBuffer(source, buffer_size=5), max_seqs=3),
    "evaluation": lambda source: Shard(buckets(source), rank=4, world_size=5, drop_remainder=False),
    "everything": everything,
}


def shuffled(data=None):
    return Source(dataset() if data is None else data, shuffle=True, seed=3)


def quietly(iterable):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*dropped")
        return list(iterable)


def indices(items):
    """The `dataset_idx` of each sample in these samples or batches."""
    return [sample["dataset_idx"] for item in items for sample in (item if isinstance(item, list) else [item])]


def lengths_for(data, planned):
    return [len(sample["x"]) for sample in data] if planned else None
