import pytest

from rfx.data import PaddingStats, collate

BATCHES = [[{"x": [1, 2, 3], "y": [], "n": 1, "w": []}, {"x": [4], "y": [], "n": 2, "w": ["a"]}], []]


@pytest.mark.parametrize("form", [list, collate, lambda batch: collate(batch).to("torch")])
def test_lists_and_tensors_give_the_same_totals_in_python_ints(form):
    stats = PaddingStats(map(form, BATCHES * 2))
    assert (stats.packed, stats.padded, stats.ratio) == ({"x": 8, "y": 0}, {"x": 12, "y": 0}, {"x": 1 / 3, "y": 0})
    assert {type(count) for count in (*stats.packed.values(), *stats.padded.values())} == {int}
    assert str(stats) == "x: 33.3% padding (8 of 12 frames used); y: 0.0% padding (0 of 0 frames used)"


def test_rounding_up_counts_as_padding():
    assert PaddingStats([collate(BATCHES[0], pad_to_multiple=8)]).ratio["x"] == 0.75


def test_a_refused_batch_is_not_counted_in_part():
    stats = PaddingStats()
    with pytest.raises(ValueError, match="PaddingStats: sample 1 has no key 'y'"):
        stats.update([{"x": [1], "y": [1]}, {"x": [1]}])
    assert str(stats) == "no sequences counted"
