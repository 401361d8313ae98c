import pytest

from rfx.data import Batcher, batching_from_config
from tests.data.helpers import samples_of

BUCKETS = {"class": "BucketBatcher", "buckets": [(2, 4)], "length_key": "x"}


def by_mode(samples, *, train):
    return Batcher(samples, max_seqs=2 if train else 3)


@pytest.mark.parametrize(
    "config, train, dev",
    [
        ({"batch_size": 6, "learning_rate": 0.1}, [3, 3], [3, 3]),
        ({"batch_size": 6, "batch_size_dev": None, "max_seqs": 5}, [3, 3], [5, 1]),
        ({"batch_size_train": 4, "batch_size_dev": {"x": 8}, "max_seqs": -1}, [2, 2, 2], [4, 2]),
        ({"batching": BUCKETS, "batch_size": 2}, [4, 2], [4, 2]),
        ({"batching_train": BUCKETS, "packed_batch_size": 10}, [4, 2], [5, 1]),
        ({"batching": by_mode}, [2, 2, 2], [3, 3]),
        ({"class": Batcher, "max_seqs": 5}, [5, 1], [5, 1]),
        (by_mode, [2, 2, 2], [3, 3]),
    ],
)
def test_the_config_picks_the_batcher(config, train, dev):
    for mode, expected in ((True, train), (False, dev)):
        assert [len(batch) for batch in batching_from_config(samples_of([2] * 6), config, train=mode)] == expected


@pytest.mark.parametrize(
    "config, error, message",
    [
        ({"batch_size_dev": 4}, ValueError, "has none of the keys"),
        ({"batching": {"class": "Bucket"}}, ValueError, "unknown class 'Bucket'"),
        ({"batching": {"class": "Batcher", "size": 1}}, TypeError, "Batcher cannot be called .*'size'"),
        ({"batching": lambda samples: samples}, TypeError, "cannot be called .*'train'"),
        ({"batching": "random"}, TypeError, "expected a dict with the key 'class'"),
    ],
)
def test_a_bad_config_is_named(config, error, message):
    with pytest.raises(error, match=f"batching_from_config: .*{message}"):
        batching_from_config([], config, train=True)
