import io
import itertools
import json
from pathlib import Path

import pytest
import torch

from rfx.data import Batcher, Chunker, Source, collate
from tests.data.helpers import PIPELINES, Stream, buckets, dataset, everything, laplace, plain, shuffled

pytestmark = pytest.mark.filterwarnings("ignore:.*dropped")

STAGES = {**PIPELINES, "chunker": lambda source: Chunker(source, size=3), "laplace": laplace, "buckets alone": buckets}
SOURCES = {"sequence": shuffled, "stream": lambda: Source(Stream(dataset())), "list": dataset}


def advanced(pipeline, steps):
    list(itertools.islice(pipeline, steps))
    return pipeline


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("build", STAGES.values(), ids=STAGES)
def test_resuming_at_any_step_gives_the_rest_and_then_a_whole_epoch(build, source):
    unbroken = build(source())
    unbroken.set_epoch(2)
    states, batches = [unbroken.state_dict()], []
    for batch in unbroken:
        batches.append(plain(batch))
        states.append(unbroken.state_dict())
    states.append(unbroken.state_dict())
    unbroken.set_epoch(3)
    following = plain(unbroken)

    for step, state in enumerate(states):
        resumed = build(source())
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        resumed.set_epoch(resumed.epoch)
        for index, batch in enumerate(resumed, step):
            assert plain(batch) == batches[index]
            assert index > step or resumed.state_dict() == states[index + 1]
        assert resumed.state_dict() == states[-1]
    resumed.set_epoch(3)
    assert plain(resumed) == following


def test_a_state_survives_torch_save_and_may_be_loaded_twice():
    file = io.BytesIO()
    torch.save(advanced(everything(shuffled()), 3).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pipeline = everything(shuffled())
    for _ in range(2):
        pipeline.load_state_dict(state)
        assert plain(pipeline) == plain(everything(shuffled()))[3:]


def test_a_loaded_position_holds_until_its_epoch_is_finished_or_left():
    state, pipeline = advanced(everything(shuffled()), 3).state_dict(), everything(shuffled())
    whole = plain(pipeline)
    pipeline.load_state_dict(state)
    assert plain(next(iter(pipeline))) == whole[3]
    assert plain(pipeline) == whole[3:]
    pipeline.set_epoch(1)
    assert plain(pipeline) == whole
    pipeline.load_state_dict(state)
    pipeline.set_epoch(2)
    pipeline.set_epoch(1)
    assert plain(pipeline) == whole


def test_resuming_a_sequence_reads_only_what_the_buffers_held():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    data = Counted(dataset(1000))
    resumed = everything(shuffled(data))
    resumed.load_state_dict(advanced(everything(shuffled(dataset(1000))), 200).state_dict())
    next(iter(resumed))
    assert data.reads < 40


def test_a_state_saved_in_format_1_still_loads():
    saved = json.loads((Path(__file__).parent / "released" / "state_v1.json").read_text())
    for name in ("everything", "buckets"):
        pipeline = PIPELINES[name](shuffled())
        pipeline.load_state_dict(saved[name]["state"])
        rest = [[batch["x"].to_list(), batch.meta["epoch_continuous"]] for batch in map(collate, pipeline)]
        assert rest == saved[name]["rest"]


def own_state():
    return advanced(Batcher(shuffled(), batch_size=20), 2).state_dict()


def damaged(**changes):
    state = own_state()
    state["stages"][-1].update(changes)
    return state


@pytest.mark.parametrize(
    "state, message",
    [
        (lambda: Batcher(laplace(shuffled())).state_dict(), "its stages are Source -> LaplaceOrdering -> Batcher"),
        (lambda: Batcher(shuffled(), batch_size=21).state_dict(), "its Batcher has batch_size=21, and here .*=20"),
        (lambda: Batcher(shuffled(dataset(9)), batch_size=20).state_dict(), "its Source has length=9"),
        (lambda: Batcher(Source(dataset(), shuffle=True), batch_size=20).state_dict(), "its Source has seed=0"),
        (lambda: {**own_state(), "version": 4}, "format version 4"),
        (lambda: {**own_state(), "epoch": 0}, "damaged"),
        (lambda: {"model": 1}, "not the state of a pipeline"),
        (lambda: damaged(count=None), "damaged"),
        (lambda: damaged(buffers=[["x"]]), "damaged"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(state, message):
    pipeline = Batcher(shuffled(), batch_size=20)
    rest = plain(pipeline)[2:]
    pipeline.load_state_dict(own_state())
    with pytest.raises(ValueError, match=f"Batcher.load_state_dict: .*{message}"):
        pipeline.load_state_dict(state())
    assert plain(pipeline) == rest


def test_a_stream_that_became_shorter_is_an_error():
    resumed = Batcher(Source(Stream(dataset(3))), max_seqs=2)
    resumed.load_state_dict(advanced(Batcher(Source(Stream(dataset())), max_seqs=2), 4).state_dict())
    with pytest.raises(ValueError, match="Source: the loaded state had read 9 items"):
        list(resumed)


def test_after_an_error_the_state_is_that_of_the_last_batch():
    data = dataset(10)
    pipeline, resumed, delivered = laplace([*data[:9], {}]), laplace(data), []
    with pytest.raises(ValueError, match="has no key"):
        delivered.extend(pipeline)
    resumed.load_state_dict(pipeline.state_dict())
    assert len(delivered) == 7 and plain([*delivered, *resumed]) == plain(laplace(data))
