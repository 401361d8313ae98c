"""How the time and the peak memory of a pipeline grow with its input. Run as `python -m benchmarks.batching_growth`.

Times are CPU time, the least of interleaved rounds. Memory is what tracemalloc counts.
"""

from __future__ import annotations

import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from rfx.data import Batcher, BucketBatcher, Chunker, LaplaceOrdering, Map, RowPacker, Shard, ShuffleBuffer, Source

ROUNDS = 5


class Decoded:
    """Makes each sample when asked, in a time that grows with its length, as tokenising a text does."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"x": np.arange(self.lengths[index])}


def source(count: int, *, planned: bool) -> Source:
    lengths = np.random.default_rng(0).integers(1, 64, count)
    return Source(Decoded(lengths), shuffle=True, lengths=lengths if planned else None)


def documents(length: int, *, planned: bool) -> Source:
    lengths = np.full(4, length)
    return Source(Decoded(lengths), lengths=lengths if planned else None)


def recipe(samples: Iterable[Any]) -> Iterable[Any]:
    samples = LaplaceOrdering(Chunker(samples, size=48), num_seqs_per_bin=500, length_key="x")
    return Shard(ShuffleBuffer(Batcher(samples, batch_size=512), buffer_size=50), rank=0, world_size=4)


def run(pipeline: Iterable[Any]) -> None:
    deque(pipeline, maxlen=0)


def save_and_resume(size: int) -> None:
    first, second = (ShuffleBuffer(source(2 * size, planned=False), buffer_size=size) for _ in range(2))
    states = [first.state_dict() for _ in islice(first, 10)]
    second.load_state_dict(states[-1])
    next(iter(second))


#: Each stage with a buffer of the given size.
BUFFERS: dict[str, Callable[[Source, int], Any]] = {
    "ShuffleBuffer": lambda samples, size: ShuffleBuffer(samples, buffer_size=size),
    "RowPacker": lambda samples, size: RowPacker(samples, length=128, buffer_size=size),
    "LaplaceOrdering": lambda samples, size: LaplaceOrdering(samples, num_seqs_per_bin=size, length_key="x"),
    "BucketBatcher": lambda samples, size: BucketBatcher(samples, buckets=[(32, size), (64, size)], length_key="x"),
}
CUTS: dict[str, Callable[[Source], Any]] = {
    "`Chunker`": lambda samples: Batcher(Chunker(samples, size=256), max_seqs=5),
    "`RowPacker`": lambda samples: RowPacker(samples, length=256, overlong="split"),
    "`Chunker` and `ShuffleBuffer`": lambda samples: ShuffleBuffer(Chunker(samples, size=256), buffer_size=100),
}


def cases() -> Iterable[tuple[str, int, Callable[[int], Any]]]:
    """What grows, its size at first, and the work for a size."""
    yield "samples: the recipe", 5_000, lambda n: run(recipe(source(n, planned=False)))
    yield "samples: the recipe, with `lengths`", 5_000, lambda n: run(recipe(source(n, planned=True)))
    yield "samples: the recipe after a `Map`", 5_000, lambda n: run(recipe(Map(source(n, planned=False), dict)))
    for name, stage in BUFFERS.items():

        def buffered(size: int, planned: bool, stage: Any = stage) -> Any:
            return (len if planned else run)(stage(source(2 * size, planned=planned), size))

        yield f"buffer and samples: `{name}`", 5_000, partial(buffered, planned=False)
        yield f"buffer and samples: planning `{name}`", 20_000, partial(buffered, planned=True)
    yield "buffer: saving at each step, and resuming", 5_000, save_and_resume
    for name, stage in CUTS.items():

        def cut(length: int, planned: bool, stage: Any = stage) -> None:
            run(stage(documents(length, planned=planned)))

        yield f"document: {name}", 50_000, partial(cut, planned=False)
        yield f"document: {name}, with `lengths`", 50_000, partial(cut, planned=True)


def seconds(work: Callable[[int], Any], size: int) -> float:
    start = time.process_time()
    work(size)
    return time.process_time() - start


def peak(work: Callable[[int], Any], size: int) -> int:
    tracemalloc.start()
    work(size)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return held


if __name__ == "__main__":
    print("| Ten times the | From | Time | Memory |\n|---|---|---|---|")
    for name, size, work in cases():
        small, large = np.min([(seconds(work, size), seconds(work, 10 * size)) for _ in range(ROUNDS)], axis=0)
        memory = peak(work, 10 * size) / peak(work, size)
        print(f"| {name} | {size:,} | {large / small:.1f}x | {memory:.1f}x |", flush=True)
