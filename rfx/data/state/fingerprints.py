"""Telling whether two readings of a dataset have the same order, from a few of its samples.

Augmentation may change some keys of a sample at every reading. So each key is compared by itself, and one key that
tells the samples apart and has stayed the same vouches for the order.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from .._samples import SOURCE_KEYS

#: The places of the samples that are compared: the first ones, and ever fewer later ones.
PROBED = frozenset({*range(6), *(4**power for power in range(2, 32))})
#: Beside those, the latest multiple of this is compared. It shows a sample that was added or removed before it.
RECENT = 256
_ENTRIES = 16


class Fingerprints(dict[int, dict[str, int]]):
    """For some places in a dataset, a checksum of each trait of the sample there."""

    def add(self, place: int, sample: Any) -> None:
        """Keep the first samples of a whole reading, and four between one power of two and the next."""
        if not place % (1 << max(place.bit_length() - 3, 0)):
            self[place] = _checksums(sample)

    def up_to(self, place: int, sample: Any) -> Fingerprints:
        """A copy in which this is the latest sample."""
        return Fingerprints({**{at: sums for at, sums in self.items() if at in PROBED}, place: _checksums(sample)})

    def differences(self, other: Fingerprints) -> set[str]:
        pairs = [(self[place], other[place]) for place in self.keys() & other.keys()]
        return {name for ours, theirs in pairs for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}

    def agrees(self, other: Fingerprints, noisy: Collection[str] = ()) -> bool:
        """Whether the order is the same. The traits that are known to be `noisy` may differ."""
        different = self.differences(other)
        if different.issubset(noisy):
            return True
        shared = [self[place] for place in self.keys() & other.keys()]
        same = {name for traits in shared for name in traits} - different
        return any(2 * len({traits.get(name) for traits in shared}) > min(len(shared), 6) for name in same)


def _checksums(sample: Any) -> dict[str, int]:
    return {name: zlib.crc32(repr(trait).encode()) for name, trait in _traits("", sample)}


def _traits(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, entry in value.items():
            if key not in SOURCE_KEYS or key == "dataset_idx":  # the others follow the place, not the sample
                yield from _traits(f"{path}.{key}", entry)
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Mapping):
        yield from _traits(path, value[0])
    elif isinstance(value, (list, tuple)) or hasattr(value, "shape"):
        yield f"{path} shape", tuple(value.shape) if hasattr(value, "shape") else (len(value),)
        yield path, _some_of(value)
    else:
        yield path, _some_of(value)


def _some_of(value: Any) -> Any:
    """Entries from all over the value, since many recordings begin with silence and many texts with a prompt."""
    if isinstance(value, (list, tuple)):
        return [_some_of(entry) for entry in value[:: len(value) // _ENTRIES + 1]]
    if hasattr(value, "shape"):
        try:
            return np.asarray(value).flat[:: math.prod(value.shape) // _ENTRIES + 1].astype(float).tolist()
        except (TypeError, ValueError, RuntimeError):  # not numbers, or not on the host
            return None
    return value if isinstance(value, (int, float, str, bytes)) else None
