"""Speed, memory and padding of rfx.data. Run as `python -m benchmarks.batching`; needs torch, returnn and dm-tree."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from returnn.torch.data.pipeline import BatchingIterDataPipe, collate_batch

from rfx.data import Batcher, BucketBatcher, Chunker, LaplaceOrdering, PaddingStats, ShuffleBuffer, Source, collate

ROUNDS = 11


def paragraphs() -> list[dict[str, np.ndarray]]:
    """The distinct paragraphs of Python's manual, as bytes."""
    texts = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return [{"data": np.array(list(text.encode()), np.int32)} for text in texts if text]


def workloads() -> dict[str, tuple[list[Any], int]]:
    rng = np.random.default_rng(0)

    def tokens(longest: int) -> np.ndarray:
        return rng.integers(0, 1000, rng.integers(longest // 8, longest + 1), dtype=np.int32)

    def frames(longest: int) -> np.ndarray:
        return rng.random((rng.integers(longest // 8, longest + 1), 80), dtype=np.float32)

    return {
        "paragraphs, about 20 a batch": (paragraphs() * 3, 10_000),
        "token pairs, 64 a batch": ([{"data": tokens(128), "classes": tokens(128)} for _ in range(4096)], 64 * 128),
        "speech, 32 x 1000 x 80": ([{"data": frames(1000), "classes": tokens(100)} for _ in range(512)], 32 * 1000),
    }


def with_rfx(samples: list[Any], budget: int) -> Iterable[Any]:
    return (collate(batch).to("torch") for batch in Batcher(samples, batch_size=budget))


def with_returnn(samples: list[Any], budget: int) -> Iterable[Any]:
    return (collate_batch(batch) for batch in BatchingIterDataPipe(samples, batch_size=budget))


def only_copying(batches: list[list[np.ndarray]]) -> Iterable[Any]:
    """What the memory traffic alone costs: the finished batches are given, and copied once."""
    return ([array.copy() for array in batch] for batch in batches)


def seconds(batches: Iterable[Any]) -> float:
    start = time.process_time()
    for _ in batches:
        pass
    return time.process_time() - start


def speed() -> None:
    print("| Samples per second | RETURNN | rfx | Ratio | Only copying |\n|---|---|---|---|---|")
    for name, (samples, budget) in workloads().items():
        for ours, theirs in zip(with_rfx(samples, budget), with_returnn(samples, budget), strict=True):
            for key in ours:
                torch.testing.assert_close(ours[key].raw_tensor, theirs[key], rtol=0, atol=0)
        batches = [[x.raw_tensor.numpy() for x in batch.values()] for batch in with_rfx(samples, budget)]
        rounds = [
            [
                seconds(each)
                for each in (with_returnn(samples, budget), with_rfx(samples, budget), only_copying(batches))
            ]
            for _ in range(ROUNDS)
        ]
        peer, own, floor = (len(samples) / statistics.median(column) for column in zip(*rounds))
        ratio = statistics.median(times[0] / times[1] for times in rounds)
        print(f"| {name} | {peer:,.0f} | {own:,.0f} | {ratio:.1f}x | {floor:,.0f} |")


class Generated:
    """A dataset that makes each sample when asked, so that only the pipeline holds any."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"data": np.ones(64 + index * 7919 % 449, np.int64)}


def recipe(source: Iterable[Any], budget: int = 4096) -> Iterable[Any]:
    samples = LaplaceOrdering(Chunker(source, size=512), num_seqs_per_bin=2000, length_key="data")
    return ShuffleBuffer(Batcher(samples, batch_size=budget), buffer_size=100)


def memory() -> None:
    print("\n| Peak memory | 6,000 samples | 60,000 samples | Ratio |\n|---|---|---|---|")
    for shuffle in (False, True):
        peaks = []
        for length in (6_000, 60_000):
            tracemalloc.start()
            seconds(map(collate, recipe(Source(Generated(length), shuffle=shuffle))))
            peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
        print(
            f"| the recipe, `shuffle={shuffle}` | {peaks[0]:.1f} MB | {peaks[1]:.1f} MB | {peaks[1] / peaks[0]:.2f} |"
        )


def padding() -> None:
    data, budget = paragraphs(), 4096
    source = Source(data, shuffle=True)
    longest = max(len(sample["data"]) for sample in data)
    limits = [*(2**power for power in range(4, longest.bit_length())), longest]

    def laplace(size: int) -> Iterable[Any]:
        return Batcher(LaplaceOrdering(source, num_seqs_per_bin=size, length_key="data"), batch_size=budget)

    orderings: dict[str, Callable[[], Iterable[Any]]] = {
        "dataset order": lambda: Batcher(Source(data), batch_size=budget),
        "shuffled": lambda: Batcher(source, batch_size=budget),
        "buckets at powers of two": lambda: BucketBatcher(
            source, buckets=[(limit, max(budget // limit, 1)) for limit in limits], length_key="data"
        ),
        "Laplace, bins of 100": lambda: laplace(100),
        "Laplace, bins of 1,000": lambda: laplace(1000),
        "fully sorted": lambda: laplace(len(data)),
        "the recipe": lambda: recipe(source, budget),
    }
    print(f"\n| Ordering of {len(data):,} paragraphs | Batches | Padding |\n|---|---|---|")
    for name, build in orderings.items():
        batches = list(build())
        print(f"| {name} | {len(batches)} | {PaddingStats(batches).ratio['data']:.1%} |")


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in a loader's worker
    speed()
    memory()
    padding()
