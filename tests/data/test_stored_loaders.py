"""The states and pickles of loaders that the releases wrote, by stored_loaders/write.py."""

import gzip
import json
import pickle
import pickletools
from pathlib import Path

import pytest

from tests.data.stored_loaders.write import SAMPLES, loader_of, numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")
RELEASES = ["c497768", "d56a091", "91a64d8"]


def cases(suffix, loads, releases=RELEASES):
    paths = [Path(__file__).parent / "stored_loaders" / f"{release}.{suffix}.gz" for release in releases]
    return [case for path in paths for case in loads(gzip.decompress(path.read_bytes()))]


def marked(case):
    return pytest.param(case, marks=[pytest.mark.again] if case["options"].get("num_workers") else [])


def name(case):
    return "-".join(map(str, [*case["options"].items(), case.get("moment", ""), len(case.get("head", ""))]))


def samples(batches):
    return [n for batch in batches for n in batch]


@pytest.mark.parametrize("case", [*map(marked, cases("json", json.loads))], ids=name)
def test_a_state_gives_the_batches_that_had_not_been_seen_also_after_being_saved_again(case):
    first, second = loader_of(**case["options"]), loader_of(**case["options"])
    first.load_state_dict(case["state"])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.epoch == case.get("epoch", 2)
    rest = numbers(second)
    if not case["options"].get("lengths"):
        assert rest == case["rest"]
    elif case["options"].get("shard") or case["options"].get("ranks"):
        other = loader_of(**case["options"], rank=1)
        other.load_state_dict(case["state"])
        both = samples(rest + numbers(other))
        assert len(both) == len(set(both)) and set(both) >= set(samples(case["rest"]))
        assert not set(both) & set(samples(case["head"]))
    else:
        assert samples(rest) == samples(case["rest"])


def test_the_state_of_a_trainers_loader_keeps_its_len_for_lightning():
    states = cases("json", json.loads, ["d56a091"])
    fitted = [case for case in states if case.get("by_trainer") and "shard" not in case["options"]]
    for case in fitted:
        loader = loader_of(**case["options"])
        loader.load_state_dict(case["state"])
        assert loader.dataset.pipeline.note == [1, len(case["head"] + case["rest"])]
    assert fitted


@pytest.mark.parametrize("case", cases("pkl", pickle.loads), ids=name)
def test_a_pickle_opens_with_its_options_and_its_position(case):
    opened, new = pickle.loads(case["pickle"]), loader_of(**case["options"])
    again = pickle.loads(pickle.dumps(opened))
    assert type(again) is type(new)
    assert (again.num_workers, again.persistent_workers) == (new.num_workers, new.persistent_workers)
    if case["moment"] == "new":
        assert list(again) == list(new)
    elif case["options"].get("stateful") or case["options"].get("lengths"):
        new.load_state_dict(again.state_dict())
        rest = samples(numbers(again if case["moment"] == "loaded" else new))
        assert not set(rest) & set(samples(case["head"])) and rest
        assert "ranks" in case["options"] or rest == samples(case["rest"])
    else:
        assert again.epoch == 2 and numbers(again) == case["head"] + case["rest"]
        assert sorted(samples(case["head"] + case["rest"])) == list(range(len(SAMPLES)))


@pytest.mark.parametrize("options", [{}, {"lengths": True}, {"stateful": True, "num_workers": 2}])
def test_a_new_pickle_names_one_function_of_rfx_torch(options):
    operations = pickletools.genops(pickle.dumps(loader_of(**options), 2))
    names = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("rfx_torch")} == {"rfx_torch._stored load"}
