"""Writes the states and pickles of loaders that lie beside it. Run it in a checkout of the release to record:

    PYTHONPATH=. python path/to/write.py NAME

Each case has the samples that were delivered before it was stored, and the batches that followed.
"""

import gzip
import itertools
import json
import pickle
import sys
import warnings
from pathlib import Path

from torch.utils.data import DistributedSampler

from rfx.data import Batcher, Shard, ShuffleBuffer, Source
from rfx_torch import data_loader

LENGTHS = [1 + index * 7 % 13 for index in range(40)]
SAMPLES = [{"x": [n] * length, "n": n} for n, length in enumerate(LENGTHS)]


def loader_of(*, lengths=False, shard=False, rank=0, ranks=1, **options):
    """With `ranks`, the loader of one rank as Lightning builds it."""
    source = Source(SAMPLES, shuffle=True, seed=7, **({"lengths": LENGTHS} if lengths else {}))
    batches = ShuffleBuffer(Batcher(source, batch_size=30), buffer_size=3)
    loader = data_loader(Shard(batches, rank=rank, world_size=2) if shard else batches, **options)
    if ranks == 1:
        return loader
    sampler = type(loader.batch_sampler)(DistributedSampler(loader.dataset, ranks, rank))
    return type(loader)(loader.dataset, batch_sampler=sampler, collate_fn=loader.collate_fn)


def numbers(batches):
    return [batch["n"].to_list() for batch in batches]


def started(options, steps, *, epoch=2, by_trainer=False):
    loader = loader_of(**options)
    if by_trainer:
        loader.batch_sampler.sampler.set_epoch(epoch - 1)
    else:
        loader.set_epoch(epoch)
    running = iter(loader)
    return loader, running, numbers(itertools.islice(running, steps))


def states(has_lengths):
    def case(options, steps, **how):
        loader, running, head = started(options, steps, **how)
        state = json.loads(json.dumps(loader.state_dict()))
        return {"options": options, **how, "state": state, "head": head, "rest": numbers(running)}

    for workers, every in [(0, 1), (1, 1), (2, 1), (2, 3), (3, 100)]:
        options = {"stateful": True, "num_workers": workers, "snapshot_every_n_steps": every}
        total = len(started(options, None)[2])
        for steps in (0, 4, total - 1, None) if workers != 1 else (4,):
            yield case(options, steps)
    if has_lengths:
        for more in ({}, {"num_workers": 2}, {"shard": True}):
            yield case({"lengths": True, **more}, 3)
        for more, epoch in itertools.product(({}, {"ranks": 2}, {"shard": True}), range(1, 7)):
            yield case({"lengths": True, **more}, 3, epoch=epoch, by_trainer=True)


def pickles(has_lengths):
    kinds = [{}, {"num_workers": 2}, {"collate_fn": list}]
    if has_lengths:  # before that, a stateful loader did not pickle
        kinds += [{"stateful": True}, {"stateful": True, "num_workers": 2, "persistent_workers": True}]
        kinds += [{"lengths": True}, {"lengths": True, "num_workers": 2}, {"lengths": True, "ranks": 2}]
    for options in kinds:
        if "collate_fn" in options:
            yield {"options": options, "moment": "new", "pickle": pickle.dumps(loader_of(**options))}
            continue
        loader, running, head = started(options, 3)
        stored = {"running": pickle.dumps(loader)}
        if options.get("stateful") or options.get("lengths"):
            loaded = loader_of(**options)
            loaded.load_state_dict(loader.state_dict())
            stored["loaded"] = pickle.dumps(loaded)
        rest = numbers(running)
        for moment, data in stored.items():
            yield {"options": options, "moment": moment, "pickle": data, "head": head, "rest": rest}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    path, has_lengths = Path(__file__).parent / sys.argv[1], "lengths" in Source.__init__.__kwdefaults__
    path.with_suffix(".json.gz").write_bytes(gzip.compress(json.dumps(list(states(has_lengths))).encode(), mtime=0))
    path.with_suffix(".pkl.gz").write_bytes(gzip.compress(pickle.dumps(list(pickles(has_lengths))), mtime=0))
