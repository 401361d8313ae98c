"""RowPacker beside grain and TRL. Run as `python -m benchmarks.row_packing`; needs the extra `bench-packing`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import datasets
import grain
import numpy as np
from trl import pack_dataset

from rfx.data import RowPacker, Source, collate_rows

LENGTH, ROWS, ROUNDS, REPEATS = 1024, 8, 7, 10
Samples = list[dict[str, np.ndarray]]


def paragraphs() -> Samples:
    """The distinct paragraphs of Python's manual as bytes, cut to a row, repeated and shuffled."""
    texts = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    samples = [{"tokens": np.array(list(text.encode()[:LENGTH]), np.int32)} for text in texts if text] * REPEATS
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]


def with_rfx(samples: Samples, rows: int, lengths: list[int] | None = None) -> list[np.ndarray]:
    packer = RowPacker(Source(samples, lengths=lengths), length=LENGTH, rows=rows)
    return [collate_rows(batch, length=LENGTH)["tokens"].raw_tensor for batch in packer]


def with_grain(samples: Samples, packer: type, bins: int) -> list[np.ndarray]:
    source = grain.MapDataset.source(samples).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return [row["tokens"][None] for row in packer(source, length_struct={"tokens": LENGTH}, num_packing_bins=bins)]


def rivals(samples: Samples) -> dict[str, Callable[[], list[np.ndarray]]]:
    """Each gives arrays of rows. rfx and grain also make segment ids and positions; TRL leaves that to its collator."""
    table, lengths = datasets.Dataset.from_list(samples), [len(sample["tokens"]) for sample in samples]
    best, first = grain.experimental.BestFitPackIterDataset, grain.experimental.FirstFitPackIterDataset

    def with_trl() -> list[np.ndarray]:
        packed = pack_dataset(table, LENGTH, map_kwargs={"keep_in_memory": True, "load_from_cache_file": False})
        return [row[None] for row in packed.with_format("numpy")["tokens"][:]]

    return {
        "grain, best fit, 256 open rows": lambda: with_grain(samples, best, 256),
        "grain, first fit, 32 open rows": lambda: with_grain(samples, first, 32),
        "TRL `pack_dataset`, offline": with_trl,
        "rfx, 1 row a batch": lambda: with_rfx(samples, 1),
        f"rfx, {ROWS} rows a batch": lambda: with_rfx(samples, ROWS),
        f"rfx, {ROWS} rows a batch, with `lengths`": lambda: with_rfx(samples, ROWS, lengths),
    }


def main() -> None:
    datasets.disable_progress_bars()
    samples = paragraphs()
    tokens = np.bincount(np.concatenate([sample["tokens"] for sample in samples]))
    calls, fills, times = rivals(samples), {}, {}
    for name, call in calls.items():
        rows = call()
        counts = np.bincount(np.concatenate([each.ravel() for each in rows]))
        np.testing.assert_array_equal(counts[1:], tokens[1:])  # 0 is padding
        fills[name], times[name] = tokens.sum() / (LENGTH * sum(map(len, rows))), []
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)

    print(
        f"| {len(samples):,} paragraphs in rows of {LENGTH:,} | Full | Samples per second | Ratio |\n|---|---|---|---|"
    )
    baseline = next(iter(times.values()))
    for name, own in times.items():
        ratio = statistics.median(theirs / ours for theirs, ours in zip(baseline, own))
        print(f"| {name} | {fills[name]:.2%} | {len(samples) / statistics.median(own):,.0f} | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
