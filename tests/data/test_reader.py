from tqdm import tqdm

from rfx.data import Batcher, Source


def test_an_iterable_whose_len_fails_has_an_unknown_length():
    samples = [{"x": [1]}, {"x": [2]}, {"x": [3]}]
    assert [len(batch) for batch in Batcher(tqdm(Source(samples), disable=True), max_seqs=2)] == [2, 1]
    stream = tqdm((sample for sample in samples), disable=True)
    assert [sample["complete_frac"] for sample in Source(stream)] == [-1, -1, -1]
