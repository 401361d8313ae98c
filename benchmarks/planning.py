"""What `Source(lengths=)` costs and saves. Run as `python -m benchmarks.planning`, on Linux; needs datasets."""

from __future__ import annotations

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rfx.data import Batcher, BucketBatcher, Chunker, LaplaceOrdering, RowPacker, Shard, ShuffleBuffer, Source

PLANNED, READ = 10_000_000, 50_000


class Counted:
    """Makes each sample when asked, and counts that."""

    def __init__(self, count: int) -> None:
        self.lengths = np.random.default_rng(0).lognormal(4.8, 0.8, count).clip(1, 1024).astype(np.int32)
        self.reads = 0

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        self.reads += 1
        return {"tokens": np.zeros(self.lengths[index], np.int32)}


def sorted_batches(source: Source) -> Any:
    samples = LaplaceOrdering(source, num_seqs_per_bin=2000, length_key="tokens")
    return ShuffleBuffer(Batcher(samples, batch_size=4096), buffer_size=100)


PIPELINES: dict[str, Callable[[Source], Any]] = {
    "`LaplaceOrdering`, `Batcher`, `ShuffleBuffer`": sorted_batches,
    "the same after a `Chunker`": lambda source: sorted_batches(Chunker(source, size=512)),
    "`BucketBatcher`": lambda source: BucketBatcher(
        source, buckets=[(2**power, 4096 >> power) for power in range(5, 11)], length_key="tokens"
    ),
    "`RowPacker`, splitting": lambda source: RowPacker(source, length=512, rows=8, overlong="split"),
}


def plan(name: str) -> str:
    data, start = Counted(PLANNED), time.process_time()
    source = Source(data, shuffle=True, lengths=data.lengths)
    steps = len(Shard(PIPELINES[name](source), rank=0, world_size=64))
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"| {name} | {steps:,} | {seconds:.0f} s | {peak:.0f} MB |"


def planning() -> None:
    print(f"| Planning {PLANNED:,} lengths for 64 ranks | Steps | Time | Peak of the process |\n|---|---|---|---|")
    for name in PIPELINES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process of its own has a peak of its own
            print(pool.apply(plan, (name,)), flush=True)


def reads() -> None:
    print(f"\n| One rank's epoch of {READ:,} samples | Delivered | Read | Read with `lengths` |\n|---|---|---|---|")
    for world_size in (8, 64):
        counts = []
        for planned in (False, True):
            data = Counted(READ)
            source = Source(data, shuffle=True, lengths=data.lengths if planned else None)
            delivered = sum(
                map(len, Shard(sorted_batches(source), rank=0, world_size=world_size, drop_remainder=False))
            )
            counts.append(data.reads)
        print(f"| {world_size} ranks | {delivered:,} | {counts[0]:,} | {counts[1]:,} |")


def hugging_face() -> None:
    import datasets

    class OneByOne(datasets.Dataset):
        """A subclass is read sample by sample."""

    def seconds(dataset: Any) -> float:
        start = time.process_time()
        for _ in sorted_batches(Source(dataset, shuffle=True, lengths=data.lengths)):
            pass
        return time.process_time() - start

    data = Counted(4000)
    table = datasets.Dataset.from_list([data[index] for index in range(len(data))])
    print("\n| Format of a Hugging Face dataset | Reading in batches, against one by one |\n|---|---|")
    for form in (None, "numpy"):
        single, batched = OneByOne(table.data).with_format(form), table.with_format(form)
        print(f"| `{form!r}` | {statistics.median(seconds(single) / seconds(batched) for _ in range(5)):.1f}x |")


if __name__ == "__main__":
    planning()
    reads()
    hugging_face()
