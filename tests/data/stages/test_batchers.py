import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfx.data import Batcher, BucketBatcher, Source, collate
from tests.data.helpers import Stream, lengths_in, samples_of


def test_a_late_long_sample_starts_a_new_batch():
    assert lengths_in(Batcher(samples_of([2, 2, 2, 9]), batch_size=12)) == [[2, 2, 2], [9]]


def test_a_sample_over_the_budget_forms_a_batch_alone():
    for budget in ("batch_size", "packed_batch_size"):
        assert lengths_in(Batcher(samples_of([0, 9, 0, 1]), **{budget: 4})) == [[0], [9], [0, 1]]


budgets = st.none() | st.integers(1, 20) | st.dictionaries(st.sampled_from("xy"), st.none() | st.integers(1, 20))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9))), budgets, budgets, st.sampled_from([None, -1, 1, 3]))
def test_batches_are_as_large_as_the_limits_allow(lengths, padded, packed, max_seqs):
    def fits(batch):
        for key in "xy":
            sizes = [len(sample[key]) for sample in batch]
            for budget, frames in ((padded, max(sizes) * len(sizes)), (packed, sum(sizes))):
                limit = budget.get(key) if isinstance(budget, dict) else budget
                if limit is not None and frames > limit:
                    return False
        return max_seqs in (None, -1) or len(batch) <= max_seqs

    samples = [{"x": [0] * x, "y": [0] * y, "n": n} for n, (x, y) in enumerate(lengths)]
    batches = list(Batcher(samples, batch_size=padded, packed_batch_size=packed, max_seqs=max_seqs))
    assert [sample for batch in batches for sample in batch] == samples
    assert all(len(batch) == 1 or fits(batch) for batch in batches)
    assert not any(fits([*batch, after[0]]) for batch, after in zip(batches, batches[1:]))


def test_metadata_is_never_counted():
    sample = {"x": [1], "text": "a long text", "raw": b"long bytes", "words": ["a"] * 9, "seq_tag": np.arange(9)}
    assert lengths_in(Batcher([sample] * 3, batch_size=3)) == [[1, 1, 1]]


@pytest.mark.parametrize("budget", [np.uint8(200), 200.0, np.array(200), {"x": np.int16(200)}])
def test_a_budget_may_be_any_kind_of_number(budget):
    assert lengths_in(Batcher(samples_of([100, 100, 100]), batch_size=budget)) == [[100, 100], [100]]


def test_a_function_is_asked_for_every_sample():
    asked = []

    def max_seqs(**keywords):
        asked.append(keywords)
        return 1 if keywords["epoch_continuous"] <= 1.5 else -1

    batcher = Batcher(Source(samples_of([1, 2, 3, 4])), max_seqs=max_seqs, batch_size=lambda **_: {"x": 9})
    batcher.set_epoch(2)
    assert lengths_in(batcher) == [[1], [2, 3], [4]]
    assert asked == [{"epoch": 2, "seq_idx": n, "epoch_continuous": 1 + (n + 1) / 4} for n in range(4)]


def test_a_function_is_not_given_a_guess_of_the_progress():
    asked = []
    list(Batcher(Source(Stream(samples_of([1]))), batch_size=lambda **keywords: asked.append(keywords)))
    assert asked == [{"epoch": 1, "seq_idx": 0, "epoch_continuous": None}]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, got 0"),
        ({"batch_size": float("nan")}, ValueError, "batch_size must be at least 1, got nan"),
        ({"packed_batch_size": {"x": 0}}, ValueError, r"packed_batch_size\['x'\] must be at least 1"),
        ({"max_seqs": 0}, ValueError, "max_seqs must be at least 1"),
        ({"max_seqs": {"x": 2}}, TypeError, "max_seqs must be a number"),
        ({"batch_size": "10"}, TypeError, "batch_size must be a number"),
        ({"batch_size": {"y": 5}}, ValueError, "sample 0 has no key 'y'"),
        ({"batch_size": lambda seq_idx, **_: 1 - seq_idx}, ValueError, "batch_size .* got 0 for sample 1"),
        ({"batch_size": lambda epoch, seq_idx, epoch_continuous: 1}, TypeError, ".* must accept unknown keywords"),
    ],
)
def test_bad_limits_are_named(options, error, message):
    with pytest.raises(error, match=f"Batcher: {message}"):
        list(Batcher(samples_of([1, 2]), **options))


def test_a_budget_with_nothing_to_count_is_an_error():
    with pytest.raises(ValueError, match="Batcher: sample 0 has no sequence"):
        list(Batcher([{"text": "not yet tokenised"}], batch_size=8))


def test_full_buckets_come_first_and_then_the_rest_shortest_first():
    batcher = BucketBatcher(samples_of([9, 4, 5, 0, 8, 6, 2]), buckets=[(9, 5), (4, 3), (6, 2)], length_key="x")
    assert lengths_in(batcher) == [[5, 6], [4, 0, 2], [9, 8]]
    batcher = BucketBatcher(samples_of([9, 1, 5]), buckets=np.array([(9, 5), (4, 3), (6, 2)]), length_key="x")
    assert lengths_in(batcher) == [[1], [5], [9]]


@pytest.mark.parametrize("lengths", [None, [1, 2, 7, 8]])
@pytest.mark.parametrize(
    "overlong, expected, counts",
    [
        ("drop", [[1, 2]], (2, 0, 0)),
        ("split", [[1, 2], [4, 3], [4, 4]], (0, 2, 0)),
        ("truncate", [[1, 2], [4, 4]], (0, 0, 2)),
    ],
)
def test_a_sample_beyond_the_buckets_is_treated_as_chosen_and_counted(overlong, expected, counts, lengths):
    source = Source(samples_of([1, 2, 7, 8]), lengths=lengths)
    batcher = BucketBatcher(source, buckets=[(4, 2)], length_key="x", overlong=overlong)
    for _ in range(2):
        batches = list(batcher)
        assert (lengths_in(batches), batches[-1][-1]["complete_frac"]) == (expected, 1)
        assert (batcher.dropped_samples, batcher.split_samples, batcher.truncated_samples) == counts


@pytest.mark.parametrize("lengths", [None, [1, 7]])
def test_a_sample_beyond_the_buckets_is_an_error_by_default(lengths):
    with pytest.raises(ValueError, match="BucketBatcher: sample 1 has the length 7, but at most 4 fits. Pass overlong"):
        list(BucketBatcher(Source(samples_of([1, 7]), lengths=lengths), buckets=[(4, 2)], length_key="x"))


@pytest.mark.parametrize("buckets", [[], [(4, 2), (4, 3)], [(0, 2)], [(4, 0)], [4, 2], [(4.5, 2)]])
def test_bad_buckets_are_refused(buckets):
    with pytest.raises((ValueError, TypeError), match="BucketBatcher: .*max_"):
        BucketBatcher([], buckets=buckets, length_key="x")


@pytest.mark.parametrize("multiple, sizes", [(1, [4]), (8, [3, 1]), ({"x": 16}, [1, 1, 1, 1]), ({"y": 2}, [4])])
def test_the_budget_counts_the_padding_to_a_multiple(multiple, sizes):
    batches = list(Batcher([{"x": [0] * 5, "y": [0]}] * 4, batch_size=24, pad_to_multiple=multiple))
    assert list(map(len, batches)) == sizes
    assert all(collate(batch, pad_to_multiple=multiple)["x"].raw_tensor.size <= 24 for batch in batches)


def test_a_packed_budget_counts_no_padding():
    assert list(map(len, Batcher([{"x": [0] * 5}] * 4, packed_batch_size=20, pad_to_multiple=8))) == [4]


def test_pad_to_multiple_must_name_a_sequence_and_belongs_to_the_state():
    with pytest.raises(ValueError, match="Batcher: sample 0 has no key 'y'"):
        list(Batcher([{"x": [0]}], batch_size=8, pad_to_multiple={"y": 8}))
    with pytest.raises(ValueError, match="its Batcher has pad_to_multiple=8, and here no pad_to_multiple"):
        Batcher([]).load_state_dict(Batcher([], pad_to_multiple=8).state_dict())
