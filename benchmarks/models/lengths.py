"""The lengths of a shuffled batch, and of a sorted one."""

import numpy as np

SHUFFLED, SORTED, TINY = "50%", "10%", "tiny"  # the first two are the share of padding
_SHORTEST = {SHUFFLED: 0, SORTED: 0.8, TINY: 0.125}


def lengths_of(workload: str, count: int, width: int) -> np.ndarray:
    lengths = np.linspace(_SHORTEST[workload] * width, width, count).astype(np.int64).clip(1)
    return np.random.default_rng(0).permutation(lengths)


def total_of(lengths) -> int:
    """A bound that leaves 5% of the rows unused, as a budget would that batches do not quite fill."""
    return int(lengths.sum()) * 21 // 20
