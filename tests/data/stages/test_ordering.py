import hashlib
from itertools import islice

import numpy as np
import pytest

from rfx.data import Batcher, LaplaceOrdering, ShuffleBuffer, Source, collate
from tests.data.helpers import dataset, samples_of


def test_bins_rise_and_fall_in_turn_while_progress_only_rises():
    source = Source(samples_of([3, 1, 2, 4, 6, 4, 9, 0]))
    samples = list(LaplaceOrdering(source, num_seqs_per_bin=3, length_key="x"))
    assert [len(s["x"]) for s in samples] == [1, 2, 3, 6, 4, 4, 0, 9]
    assert [s["dataset_idx"] for s in samples] == [1, 2, 0, 4, 3, 5, 7, 6]
    assert [s["complete_frac"] for s in samples] == [n / 8 for n in range(1, 9)]


def test_progress_from_seq_idx_survives_ordering():
    data = [{"x": [0] * (4 - n), "epoch": 1, "seq_idx": n, "num_seqs": 4} for n in range(4)]
    samples = LaplaceOrdering(data, num_seqs_per_bin=4, length_key="x")
    assert [collate([s]).meta["epoch_continuous"] for s in samples] == [0.25, 0.5, 0.75, 1.0]


def test_ordering_names_a_sample_without_the_key():
    with pytest.raises(ValueError, match=r"LaplaceOrdering: sample 1 has no key 'x'. Its sequences are \['y'\]"):
        list(LaplaceOrdering([{"x": [1]}, {"y": [1]}], num_seqs_per_bin=2, length_key="x"))


def test_batches_move_whole_while_monotonic_keys_stay_in_line():
    batcher = Batcher(Source(dataset()), batch_size=24)
    batches = list(ShuffleBuffer(batcher, buffer_size=5, monotonic_data_keys=["complete_frac", "seq_idx"]))
    before, after = ([[s["dataset_idx"] for s in batch] for batch in each] for each in (batcher, batches))
    assert after != before == sorted(after)
    assert [(s["seq_idx"], s["complete_frac"]) for b in batches for s in b] == [(n, (n + 1) / 40) for n in range(40)]


def test_collated_batches_keep_their_progress_in_line():
    batches = list(ShuffleBuffer(map(collate, Batcher(Source(dataset(8)), max_seqs=2)), buffer_size=4))
    assert [b.meta["epoch_continuous"] for b in batches] == [0.25, 0.5, 0.75, 1.0]
    assert [b.meta["dataset_idx"][0] for b in batches] != [0, 2, 4, 6]


def test_the_shuffle_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        buffer = ShuffleBuffer(range(30), buffer_size=10, seed=seed)
        buffer.set_epoch(epoch)
        return tuple(buffer)

    assert order(0, 1) == order(np.int8(0), 1)
    assert len({order(0, 1), order(0, 2), order(1, 1)}) == 3
    assert all(value < index + 10 for index, value in enumerate(order(0, 1)))


def test_bad_shuffle_settings_are_named():
    with pytest.raises(ValueError, match="ShuffleBuffer: buffer_size must be at least 1"):
        ShuffleBuffer([], buffer_size=0)
    with pytest.raises(ValueError, match="ShuffleBuffer: sample 0 has no scalar under the key 'step'"):
        list(ShuffleBuffer([[{"x": [1]}]], buffer_size=2, monotonic_data_keys=["step"]))


def test_a_large_buffer_gives_the_order_that_a_plain_list_gives():
    size, coming, held, expected = 9000, iter(range(30_000)), [], []
    for _ in range(30_000):
        held += islice(coming, size - len(held))
        digest = hashlib.sha256(f"5 1 0 {len(expected)}".encode()).digest()
        expected.append(held.pop(int.from_bytes(digest, "big") % len(held)))
    assert list(ShuffleBuffer(range(30_000), buffer_size=size, seed=5)) == expected
