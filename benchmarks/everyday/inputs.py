"""The arrays of one batch, from which both sides start."""

from dataclasses import dataclass

import numpy as np

from ..workloads import Workload

OUTPUTS = 64  # of the linear layer; few, so that the product does not hide the call
EPSILON = 1e-5
FRAME, HOP = 4, 2  # of a window
EDGE = 3  # rows that are added at each end, and the k of a top_k over time
BEST = 8  # hypotheses in a beam, each of which has T labels to go on with


@dataclass
class Inputs:
    arrays: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]  # of the padded results, by name
    rows: int  # valid positions
    capacity: int  # for those rows
    picks: int  # True positions of the mask
    window: int  # T/2: the size of a slice, and the number of indices in each sequence


def make(workload: Workload, padding: float = 8.0) -> Inputs:
    """The padding holds values around ``padding``, so that code which lets it in fails the comparison."""
    rng, lengths = np.random.default_rng(1), workload.lengths
    batch, width, features = workload.values.shape
    window, rows = width // 2, int(lengths.sum())
    valid = np.arange(width) < lengths[:, None]

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def padded(values, sizes):
        unused = np.arange(values.shape[1]) >= sizes[:, None]
        values[unused] = padding * (1 + normal(unused.sum(), features) / 8)
        return values

    values = workload.values.copy()
    values[np.abs(np.abs(values) - 1) < 2**-7] /= 2  # in 16 bits these are a clip's bounds, where gradients may differ
    suffix_lengths, starts = rng.integers(1, width // 4 + 1, batch), rng.integers(0, lengths // 2)
    arrays = {
        "x": padded(values, lengths),
        "lengths": lengths,
        "other": padded(normal(batch, width, features), lengths),
        "labels": rng.integers(0, 1000, (batch, width)),
        "packed": values[valid],
        "chosen": workload.mask,
        "updates": normal(workload.mask.sum(), features),
        "indices": workload.indices % lengths[:, None],
        "starts": starts,
        "suffix": padded(normal(batch, width // 4, features), suffix_lengths),
        "suffix_lengths": suffix_lengths,
        "bias": normal(features),
        "weight": normal(features, OUTPUTS),
        "offset": normal(OUTPUTS),
        "upstream": normal(batch, width, features) * valid[..., None],  # zero in the padding, as a masked loss gives
        "upstream_gathered": normal(batch, window, features),
    }
    results = {"time": lengths, "slice": np.minimum(lengths - starts, window), "concat": lengths + suffix_lengths}
    durations, windows = rng.integers(0, 4, (batch, width)), (lengths - FRAME) // HOP + 1
    arrays |= {
        "frames": normal(batch, (width - FRAME) // HOP + 1, FRAME, features),
        "durations": durations,
        "scores": rng.permutation(batch * width).reshape(batch, width).astype(np.float32) / 7 - width,  # without ties
        "beams": normal(batch, BEST, width),
        "weights": normal(batch, width // 4, width),
        "words": np.broadcast_to(np.arange(width) // 2, (batch, width)).copy(),
        "cu_seqlens": np.append(0, lengths.cumsum()).astype(np.int32),
    }
    results |= {
        "pad": lengths + 2 * EDGE,
        "windows": windows,
        "repeat": (durations * valid).sum(1),
        "suffix": suffix_lengths,
        "batches": np.append(lengths, suffix_lengths),
        "words": (lengths + 1) // 2,
    }
    return Inputs(arrays, results, rows, -(-rows // 128) * 128, int(workload.mask.sum()), window)
