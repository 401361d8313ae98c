"""Writes `<release>.json.gz` and `<release>.pkl.gz`: what a release saved and pickled, and what it went on to give.

Run it from the repository's root, with a checkout of the release in a folder that is named after it:

    python tests/data/state/released/write.py ../d56a091
"""

import gzip
import importlib
import itertools
import json
import pickle
import sys
import warnings
from pathlib import Path
from random import Random

RELEASE = Path(sys.argv[1]).resolve()
sys.path.insert(0, str(RELEASE))
data = importlib.import_module("rfx.data")
sys.path[0] = str(Path.cwd())
specs = importlib.import_module("tests.data.random_pipelines")
FIRST, SECOND = RELEASE.name == "c497768", RELEASE.name == "d56a091"
OLD_DEFAULTS = {"overlong": None} if FIRST or SECOND else {}


def pieces(items):
    """The frames of each sample or chunk, with its place in the dataset."""
    samples = [sample for item in items for sample in (item if isinstance(item, list) else [item])]
    return [[sample["n"], sample["x"][:1].tolist()] for sample in samples]


def interrupted(spec, lengths, random):
    pipeline = specs.build(spec, lengths=lengths, **OLD_DEFAULTS)
    pipeline.set_epoch(2)
    whole = list(pipeline)
    step = random.randint(0, len(whole))
    pipeline.set_epoch(2)
    running = iter(pipeline)
    list(itertools.islice(running, step))
    return pipeline, {"spec": spec, "lengths": lengths, "step": step, "state": pipeline.state_dict()}, whole


def stages():
    for seed in range(120):
        random = Random(seed)
        spec = specs.random_spec(random, released=FIRST)
        lengths = None if FIRST else random.choice([None, "dict"])
        pipeline, case, whole = interrupted(spec, lengths, random)
        loaded = specs.build(spec, lengths=lengths, **OLD_DEFAULTS)
        loaded.load_state_dict(case["state"])
        case = {**case, "whole": specs.digest(whole), "rest": specs.digest(whole[case["step"] :])}
        yield case, {"running": pickle.dumps(pipeline), "loaded": pickle.dumps(loaded)}


def batches_spec(random):
    lengths = [random.randint(1, 14) for _ in range(random.randint(50, 70))]
    batchers = [
        ["Batcher", {"batch_size": 40}],
        *([] if FIRST else [["RowPacker", {"length": 14, "rows": 2, "buffer_size": 2}]]),
    ]
    return [["dataset", {"lengths": lengths, "stream": False}], ["Source", {"shuffle": True}], random.choice(batchers)]


def default_shards():
    """Under the default of `drop_remainder`, with what all ranks had seen."""
    for seed in range(20):
        random = Random(seed)
        spec, size = batches_spec(random), random.randint(2, 4)
        lengths = None if FIRST or seed % 2 else "dict"
        ranks = [[*spec, ["Shard", {"rank": rank, "world_size": size}]] for rank in range(size)]
        runs = [interrupted(each, lengths, Random(seed)) for each in ranks]
        seen = [piece for _, case, whole in runs for piece in pieces(whole[: case["step"]])]
        yield {**runs[0][1], "seen": seen, "ended": runs[0][1]["step"] == len(runs[0][2])}


def fitted():
    """As a loader with lengths left its pipeline under a trainer, which gave all epochs the steps of the first."""
    for seed in range(40 if SECOND else 0):
        random = Random(seed)
        spec, size, sharded = batches_spec(random), random.randint(1, 3), seed % 3 == 0
        shard = {"world_size": size, **({"drop_remainder": False} if seed % 2 else {})}
        epoch, step, seen = random.randint(1, 9), random.randint(1, 3), []
        for rank in range(size):
            full = [*spec, ["Shard", {"rank": rank, **shard}]] if sharded else spec
            pipeline = specs.build(full, lengths="dict")
            pipeline.set_epoch(epoch)
            current = pipeline._begin(1 if sharded else size)
            plan = pipeline._open_plan(current)
            current.delivered, current.states[0].count = None, step
            numbers = range(step) if sharded else range(rank, step * size, size)
            seen += pieces(pipeline._reader._read_item(plan.item(number), pipeline._stages()) for number in numbers)
        yield {"spec": full, "ranks": size, "draw": plan.draw, "state": pipeline.state_dict(), "seen": seen}


def others():
    """What the random pipelines leave out."""
    samples = [{"x": [index] * (1 + index % 4)} for index in range(9)]
    inner = data.Source(samples, shuffle=True)
    source = data.Source(samples, shuffle=True)
    shared = [data.Batcher(source, max_seqs=2), data.Batcher(source, max_seqs=3)]
    shared[0].set_epoch(3)
    kept = {
        "no Source": data.Batcher(samples, max_seqs=4),
        "nested": data.Source(inner),
        "shared": shared,
        "stats": data.PaddingStats(data.Batcher(samples, max_seqs=4)),
        "empty batch": list(data.Shard([samples[:1]], rank=1, world_size=2, drop_remainder=False))[0],
        "config": data.batching_from_config,
    }
    return pickle.dumps(kept)


warnings.simplefilter("ignore")
cases, pickles = zip(*stages())
saved = {"stages": cases, "default shards": list(default_shards()), "fitted": list(fitted())}
here = Path(__file__).parent
(here / f"{RELEASE.name}.json.gz").write_bytes(gzip.compress(json.dumps(saved).encode(), mtime=0))
pickled = pickle.dumps({"stages": pickles, "others": others()})
(here / f"{RELEASE.name}.pkl.gz").write_bytes(gzip.compress(pickled, mtime=0))
