"""What the releases saved and pickled. released/write.py made it."""

import gzip
import json
import pickle
from collections import Counter
from pathlib import Path

import pytest

from rfx.data import Batcher, PaddingStats, Source, batching_from_config, collate
from rfx.data.pipeline import pipeline_of
from tests.data.helpers import Stream
from tests.data.random_pipelines import build, digest

pytestmark = pytest.mark.filterwarnings("ignore:.*dropped")
HERE = Path(__file__).parent / "released"
BEFORE_FORMAT_3 = ["c497768", "d56a091"]
releases = pytest.mark.parametrize("release", [*BEFORE_FORMAT_3, "91a64d8"])


def saved(release):
    return json.loads(gzip.decompress((HERE / f"{release}.json.gz").read_bytes()))


def pickled(release):
    return pickle.loads(gzip.decompress((HERE / f"{release}.pkl.gz").read_bytes()))


def keys_of(state):
    if isinstance(state, dict):
        return {key: keys_of(value) for key, value in state.items()}
    return [keys_of(entry) for entry in state if isinstance(entry, dict)] or None if isinstance(state, list) else None


def check_each_sample_once(case, batches):
    seen = Counter([n for n, _ in case["seen"]] + [sample["n"] for batch in batches for sample in batch])
    assert seen == Counter(range(len(case["spec"][0][1]["lengths"]))), case["spec"]


@releases
def test_the_same_seeds_give_the_same_batches(release):
    for case in saved(release)["stages"]:
        for lengths in (None, "dict"):
            pipeline = build(case["spec"], lengths=lengths)
            pipeline.set_epoch(2)
            assert digest(pipeline) == case["whole"], case["spec"]


@releases
def test_states_resume_exactly_in_the_same_program_also_after_being_saved_again(release):
    defaults = {"overlong": None} if release in BEFORE_FORMAT_3 else {}
    for case in saved(release)["stages"]:
        first, second = (build(case["spec"], lengths=case["lengths"], **defaults) for _ in range(2))
        first.load_state_dict(case["state"])
        second.load_state_dict(first.state_dict())
        assert digest(first) == digest(second) == case["rest"], case["spec"]


def test_a_state_has_the_keys_of_format_2_which_a_distributed_checkpoint_asks_for():
    for case in saved("d56a091")["stages"]:
        assert keys_of(build(case["spec"], lengths=case["lengths"]).state_dict()) == keys_of(case["state"])


@releases
def test_pickles_go_on_also_after_being_pickled_again(release):
    for case, blobs in zip(saved(release)["stages"], pickled(release)["stages"], strict=True):
        for load in (pickle.loads, lambda blob: pickle.loads(pickle.dumps(pickle.loads(blob)))):
            running, resumed = load(blobs["running"]), build(case["spec"], lengths=case["lengths"])
            resumed.load_state_dict(running.state_dict())
            assert digest(resumed) == digest(load(blobs["loaded"])) == case["rest"], case["spec"]
            running.set_epoch(2)
            assert digest(running) == case["whole"], case["spec"]


@releases
def test_all_other_pickles_open(release):
    kept = pickle.loads(pickled(release)["others"])
    assert [len(batch) for batch in kept["no Source"]] == [4, 4, 1]
    assert sorted(sample["x"][0] for sample in kept["nested"]) == list(range(9))
    other_epoch = 3 if release in BEFORE_FORMAT_3 else 1  # pipelines used to share that of their Source
    assert [(each.epoch, len(list(each))) for each in kept["shared"]] == [(3, 5), (other_epoch, 3)]
    assert isinstance(kept["stats"], PaddingStats) and kept["stats"].packed == {"x": 21}
    assert collate(kept["empty batch"])["x"].raw_tensor.shape == (0, 0)
    assert kept["config"] is batching_from_config


@releases
def test_a_shard_that_dropped_by_default_gives_all_that_had_not_been_seen(release):
    for case in saved(release)["default shards"]:
        *spec, (_, shard) = case["spec"]
        batches = []
        for rank in range(shard["world_size"]):
            pipeline = build([*spec, ["Shard", {**shard, "rank": rank}]], lengths=case["lengths"])
            pipeline.load_state_dict(case["state"])
            batches += pipeline
        if case["ended"]:
            assert batches == []
        else:
            check_each_sample_once(case, batches)


def test_an_epoch_that_was_fitted_to_a_trainer_gives_all_that_had_not_been_seen():
    for case in saved("d56a091")["fitted"]:
        stage = build(case["spec"], lengths="dict")
        stage.load_state_dict(case["state"])
        pipeline = pipeline_of(stage, "test")
        assert pipeline.note[0] == 1 and 0 <= pipeline.steps(case["ranks"]) - pipeline.note[1] < 5
        run = pipeline.begin(ranks=case["ranks"], steps=pipeline.steps(case["ranks"]))
        check_each_sample_once(case, map(pipeline.read, run.deal[run.step * run.deal.ranks :]))


def test_a_bucket_batcher_ends_the_epoch_under_its_old_default_and_says_so():
    case = next(
        case
        for case in saved("d56a091")["stages"]
        if any(name == "BucketBatcher" for name, _ in case["spec"])
        and any(entry["dropped"][0] for entry in case["state"]["stages"] if entry["stage"] == "BucketBatcher")
    )
    pipeline = build(case["spec"], lengths=case["lengths"], overlong=None)
    with pytest.warns(UserWarning, match="dropped by default. The rest of epoch 2 does so too"):
        pipeline.load_state_dict(case["state"])
    assert digest(pipeline) == case["rest"]
    pipeline.set_epoch(3)
    with pytest.raises(ValueError, match="BucketBatcher: .* Pass overlong="):
        list(pipeline)


def test_the_stages_inside_an_iterable_finish_an_old_epoch_in_the_order_that_it_had():
    state = json.loads((HERE / "inside_an_iterable.json").read_text())  # d56a091, after one batch of epoch 3
    batches = Batcher(Source(Stream(Source([{"x": [n]} for n in range(12)], shuffle=True))), max_seqs=4)
    batches.load_state_dict(state)
    batches.load_state_dict(batches.state_dict())
    assert [sample["x"][0] for batch in batches for sample in batch] == [7, 0, 8, 4, 1, 11, 10, 2]
    assert [sample["x"][0] for batch in batches for sample in batch][4:] != [7, 0, 8, 4, 1, 11, 10, 2]
