"""Random pipelines. A spec is a list of `[name, options]` that passes through JSON, and begins with the dataset."""

import hashlib
import json

import numpy as np

import rfx.data
from tests.data.helpers import Stream, growing_budget, plain


def shortened(sample):
    """A step for Map that drops some samples, and changes the lengths of others."""
    if sample["n"] % 7 == 3:
        return None
    return {key: value[:9] if key in ("x", "y") else value for key, value in sample.items()}


def random_spec(random, *, released=False, maps=True, streams=True):
    """With `released`, only what format 1 of the state knew."""
    stream = streams and random.random() < 0.25
    lengths = [random.choice([0, 1, 2, 3, 5, 8, 11, 14]) for _ in range(random.choice([0, 1, 7, 30, 30, 60]))]
    spec = [
        ["dataset", {"lengths": lengths, "stream": stream}],
        ["Source", {"shuffle": not stream and random.random() < 0.8, "seed": random.randrange(9)}],
    ]
    shuffle = {"buffer_size": random.randint(1, 6), "seed": random.randrange(9)}
    on_samples = [
        ["Chunker", {"size": (size := random.randint(3, 9)), "step": random.choice([None, size - 1, size + 1])}],
        ["LaplaceOrdering", {"num_seqs_per_bin": random.randint(1, 12), "length_key": "x"}],
        ["ShuffleBuffer", {**shuffle, "monotonic_data_keys": random.choice([["complete_frac"], ["seq_idx"]])}],
    ]
    batchers = [
        ["Batcher", {"batch_size": random.choice([20, {"x": 30}, "growing"]), "max_seqs": random.choice([None, 4])}],
        ["Batcher", {"packed_batch_size": random.randint(8, 30)}],
        ["BucketBatcher", {"buckets": [[2, random.randint(1, 4)], [random.choice([8, 14]), 2]], "length_key": "x"}],
    ]
    if not released:
        on_samples += [["Map", {}]] if maps else []
        batchers.append(["Batcher", {"batch_size": 32, "pad_to_multiple": random.choice([4, {"x": 8}])}])
        for overlong in random.sample(["split", "truncate", "drop"], 2):
            sizes = {"length": random.randint(4, 14), "rows": random.randint(1, 3), "buffer_size": random.randint(1, 9)}
            batchers.append(["RowPacker", {**sizes, "overlong": overlong, "length_key": random.choice([None, "x"])}])
    spec += random.sample(on_samples, random.randint(0, 3))
    if random.random() < 0.9:
        spec.append(random.choice(batchers))
        spec += [["ShuffleBuffer", shuffle]] if random.random() < 0.4 else []
    if random.random() < 0.4:
        ranks = {"world_size": (world_size := random.randint(1, 4)), "rank": random.randrange(world_size)}
        spec.append(["Shard", {**ranks, "drop_remainder": random.random() < 0.5}])
    return spec


class Dataset:
    """Calls `hook` at each read."""

    def __init__(self, lengths, hook=None):
        self.lengths, self.hook = lengths, hook

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        frames = np.arange(self.lengths[index]) + 100 * index
        if self.hook:
            self.hook()
        return {"x": frames, "y": -frames, "n": index}


def build(spec, *, lengths=None, hook=None, overlong="drop"):
    """`lengths` is None, "array" or "dict". `hook` is called in each read, and in each function that a stage calls.

    `overlong` is for a BucketBatcher whose options lack it, and None leaves it out as the releases did.
    """

    def hooked(function):
        return (lambda *args, **kwargs: (hook(), function(*args, **kwargs))[1]) if hook else function

    (_, data), *stages = spec
    pipeline = Dataset(data["lengths"], hook)
    pipeline = Stream(pipeline) if data["stream"] else pipeline
    for name, options in stages:
        options = {key: hooked(growing_budget) if value == "growing" else value for key, value in options.items()}
        if name == "BucketBatcher" and overlong:
            options.setdefault("overlong", overlong)
        if name == "Map":
            options["fn"] = hooked(shortened)
        if name == "Source" and lengths and not data["stream"]:
            options["lengths"] = data["lengths"] if lengths == "array" else dict.fromkeys("xy", data["lengths"])
        pipeline = getattr(rfx.data, name)(pipeline, **options)
    return pipeline


def shown(item):
    """All of a sample or a batch, in types that == compares."""
    return {"empty": plain(item.like)} if getattr(item, "like", None) is not None and not item else plain(item)


def digest(items):
    return hashlib.sha256(json.dumps([shown(item) for item in items], sort_keys=True).encode()).hexdigest()[:16]
