"""After the exception of a damaged sample, `next` goes on with the others."""

from contextlib import suppress

import datasets
import pytest

from rfx.data import Batcher, Chunker, Map, RowPacker, ShuffleBuffer, Source
from tests.data.helpers import PIPELINES, Stream, dataset, indices, laplace, plain, samples_of

DAMAGED = (4, 5, 17, 38)


def despite_errors(pipeline):
    running, items, errors = iter(pipeline), [], []
    while len(errors) < 50:
        try:
            items.append(next(running))
        except StopIteration:
            break
        except Exception as error:
            errors.append(error)
    return items, errors


def decoded(sample):
    if sample["n"] in DAMAGED:
        raise OSError(sample["n"])
    return sample


SAMPLES = [{**sample, "n": n} for n, sample in enumerate(samples_of([1 + n % 5 for n in range(40)]))]
GOOD = [n for n in range(40) if n not in DAMAGED]


class Files(list):
    def __getitem__(self, index):
        return decoded(super().__getitem__(index))


class Lines:
    """Unlike a generator, its iterator goes on after an exception."""

    def __iter__(self):
        return map(decoded, SAMPLES)


SOURCES = {
    "sequence": lambda: Source(Files(SAMPLES), shuffle=True),
    "stream": lambda: Source(Lines()),
    "Map": lambda: Map(Source(Stream(SAMPLES)), decoded),
    "no dict": lambda: Source([None if sample["n"] in DAMAGED else sample for sample in SAMPLES]),
    "no sequence": lambda: Source([{**s, "x": None} if s["n"] in DAMAGED else s for s in SAMPLES]),
}
STAGES = {
    "sorted": lambda source: ShuffleBuffer(Batcher(laplace(source), batch_size=12), buffer_size=3),
    "buckets": PIPELINES["buckets"],
    "rows": lambda source: RowPacker(source, length=7, buffer_size=4),
}


@pytest.mark.parametrize("stages", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_each_damaged_sample_raises_once_and_all_others_arrive(source, stages):
    batches, errors = despite_errors(stages(source()))
    assert (sorted(indices(batches)), len(errors)) == (GOOD, len(DAMAGED))


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_state_from_after_an_error_resumes_exactly(source):
    first, second = STAGES["sorted"](source()), STAGES["sorted"](source())
    running, batches = iter(first), []
    while len(batches) < 3:
        try:
            batches.append(next(running))
        except (OSError, TypeError, ValueError):
            continue
    second.load_state_dict(first.state_dict())
    assert plain(despite_errors(second)[0]) == plain(despite_errors(running)[0])


def test_with_lengths_the_batch_of_a_damaged_sample_is_left_out_as_in_torch():
    source = Source(Files(SAMPLES), lengths=[len(sample["x"]) for sample in SAMPLES])
    batches, errors = despite_errors(Batcher(source, max_seqs=4))
    assert (indices(batches), len(errors)) == ([n for n in range(40) if n // 4 not in (1, 4, 9)], 3)


def test_errors_in_several_chunks_of_one_sample_do_not_end_the_epoch():
    chunks, errors = despite_errors(Map(Chunker(Source(SAMPLES), size=1), decoded))
    assert sorted(set(indices(chunks))) == GOOD and len(errors) == sum(len(SAMPLES[n]["x"]) for n in DAMAGED)


def test_a_limit_that_raises_costs_only_its_sample():
    def max_seqs(*, seq_idx, **_):
        return 0 if seq_idx in DAMAGED else 3

    batches, errors = despite_errors(Batcher(Source(dataset()), max_seqs=max_seqs))
    assert (indices(batches), len(errors)) == (GOOD, len(DAMAGED))


def test_a_generator_that_died_says_so_and_what_it_had_given_arrives():
    samples, (first, second) = despite_errors(ShuffleBuffer(Source(decoded(each) for each in SAMPLES), buffer_size=3))
    assert isinstance(first, OSError) and "any later samples are missing" in str(second)
    assert sorted(indices(samples)) == [0, 1, 2, 3]


def test_a_damaged_row_of_a_hugging_face_dataset_costs_no_other_of_those_read_with_it(monkeypatch):
    read = datasets.Dataset.__getitem__

    def failing(self, key):
        if set(DAMAGED) & set(key if isinstance(key, list) else [key]):
            raise OSError(key)
        return read(self, key)

    source = Source(datasets.Dataset.from_list(SAMPLES))
    monkeypatch.setattr(datasets.Dataset, "__getitem__", failing)
    samples, errors = despite_errors(source)
    assert (indices(samples), len(errors)) == (GOOD, len(DAMAGED))


def test_a_stream_that_no_longer_fails_where_it_did_is_refused_on_resuming():
    first, second = Source(Lines()), Source(Stream(SAMPLES))
    running = iter(first)
    for _ in range(8):
        with suppress(OSError):
            next(running)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="other samples, or another order"):
        list(second)


@pytest.mark.parametrize("lengths", [None, [len(sample["x"]) for sample in SAMPLES]])
def test_an_interruption_costs_no_sample(lengths):
    class Interrupted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            if self.reads == 25:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    running, batches = iter(STAGES["sorted"](Source(Interrupted(SAMPLES), lengths=lengths))), []
    with pytest.raises(KeyboardInterrupt):
        batches.extend(running)
    assert plain([*batches, *running]) == plain(STAGES["sorted"](Source(SAMPLES)))
