"""The batches that all benchmarks use."""

from dataclasses import dataclass

import numpy as np

SHAPES = {"tiny": (8, 32, 16), "labels": (256, 512), "speech": (32, 1000, 80), "text": (32, 512, 768)}


@dataclass
class Workload:
    values: np.ndarray  # float32 [B, T, ...], zero in the padding
    lengths: np.ndarray  # uniform in [T/8, T], and one is T
    mask: np.ndarray  # 40% True, and False in the padding, so that hand-written code need not look at the lengths
    indices: np.ndarray  # [B, T/2], uniform in [0, T)


def make(shape: tuple[int, ...], seed: int = 0) -> Workload:
    rng = np.random.default_rng(seed)
    batch, width = shape[:2]
    lengths = rng.integers(width // 8, width + 1, batch)
    lengths[rng.integers(batch)] = width
    valid = np.arange(width) < lengths[:, None]
    values = rng.standard_normal(shape, np.float32)
    values[~valid] = 0
    mask = valid & (rng.random((batch, width)) < 0.4)
    return Workload(values, lengths, mask, rng.integers(0, width, (batch, width // 2)))
