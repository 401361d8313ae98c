"""What version 0.1.0 gave and saved: its batches for given seeds, its states of format 1, and its pickles."""

import copy
import json
import pickle
from pathlib import Path

import datasets
import pytest

from rfx.data import Source
from rfx_torch import data_loader
from tests.data.helpers import PIPELINES, everything, plain, shuffled
from tests.data.random_pipelines import build, digest

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*dropped", "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"
)
HERE = Path(__file__).parent / "released"
SAVED = json.loads((HERE / "released_v1.json").read_text())


@pytest.mark.parametrize("lengths", [None, "dict"])
def test_the_same_seeds_give_the_same_batches(lengths):
    for case in SAVED["pipelines"]:
        pipeline = build(case["spec"], lengths=lengths)
        pipeline.set_epoch(2)
        assert digest(pipeline) == case["whole"], case["spec"]


def test_states_resume_exactly_also_after_being_saved_again():
    for case in SAVED["pipelines"]:
        first, second = build(case["spec"]), build(case["spec"])
        first.load_state_dict(case["state"])
        second.load_state_dict(first.state_dict())
        assert digest(first) == digest(second) == case["rest"], case["spec"]


@pytest.mark.parametrize("case", SAVED["loaders"], ids=["main process", "workers"])
def test_a_loaders_state_resumes_exactly(case):
    loader = data_loader(PIPELINES["buckets"](shuffled()), stateful=True, num_workers=case["state"]["num_workers"])
    loader.load_state_dict(case["state"])
    loader.load_state_dict(loader.state_dict())
    assert [[batch["x"].to_list(), batch.meta["epoch_continuous"]] for batch in loader] == case["rest"]


def test_a_loaders_state_with_a_damaged_worker_is_refused():
    state = copy.deepcopy(SAVED["loaders"][1]["state"])
    state["torchdata"]["_snapshot"]["_worker_snapshots"]["worker_1"]["dataset_state"]["pipeline"]["stages"][0].update(
        count=0
    )
    with pytest.raises(ValueError, match="data_loader: the state is damaged"):
        data_loader(PIPELINES["buckets"](shuffled()), stateful=True, num_workers=2).load_state_dict(state)


def test_a_hugging_face_stream_goes_on_in_the_order_that_it_had():
    def source():
        return Source(datasets.Dataset.from_dict({"n": list(range(12))}).to_iterable_dataset(num_shards=6))

    first, second = source(), source()
    first.load_state_dict(SAVED["stream"]["state"])
    head = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert sorted([*SAVED["stream"]["delivered"], *(s["n"] for s in [head, *second])]) == list(range(12))
    assert [sample["n"] for sample in second] == list(range(12))


def test_pickled_pipelines_go_on():
    pipelines, whole = pickle.loads((HERE / "pipelines_v1.pkl").read_bytes()), plain(everything(shuffled()))
    resumed = everything(shuffled())
    resumed.load_state_dict(pipelines["running"].state_dict())
    assert plain(resumed) == plain(pipelines["loaded"]) == whole[3:]
    assert plain(pipelines["running"]) == whole


@pytest.mark.parametrize("name", ["everything", "buckets"])
def test_a_buffer_cut_short_or_an_impossible_count_is_refused(name):
    state = json.loads((HERE / "state_v1.json").read_text())[name]["state"]
    changed = []
    for count in (0, 3, 41):
        changed.append(copy.deepcopy(state))
        changed[-1]["stages"][0]["count"] = count
    for number, stage in enumerate(state["stages"]):
        for index in range(len(stage["buffers"])):
            for change in (list.pop, list.clear, lambda buffer: buffer.append(buffer[0])):
                changed.append(copy.deepcopy(state))
                change(changed[-1]["stages"][number]["buffers"][index])
    for each in changed:
        with pytest.raises(ValueError, match="load_state_dict: the state is damaged"):
            PIPELINES[name](shuffled()).load_state_dict(each)
