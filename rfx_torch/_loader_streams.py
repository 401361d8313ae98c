"""Streams in loader workers. Each worker reads the whole stream and keeps its share, so all must see the same."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ._hooks import WorkerInfo, set_worker_info

_COMPARED = 32


class WholeStream:
    """Reads a stream as if in the only worker, so that it does not split itself, however deeply it is wrapped."""

    def __init__(self) -> None:
        #: Of the first items, for the main process to compare among the workers.
        self.fingerprints: list[int] = []

    def __call__(self, stream: Iterable[Any]) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        alone = WorkerInfo(id=0, num_workers=1, seed=info.seed - info.id, dataset=info.dataset)
        items = None
        while True:
            set_worker_info(alone)
            try:
                items = iter(stream) if items is None else items
                item = next(items)
            except StopIteration:
                return
            finally:
                set_worker_info(info)
            if len(self.fingerprints) < _COMPARED:
                self.fingerprints.append(zlib.crc32(repr(_outline(item)).encode()))
            yield item


def _outline(value: Any) -> Any:
    """What tells one sample from another, and noise does not change: shapes, strings and the first whole numbers."""
    if isinstance(value, Mapping):
        return [_outline(entry) for entry in value.values()]
    if isinstance(value, (list, tuple)):
        return len(value), [_outline(entry) for entry in value[:8]]
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return tuple(value.shape), _outline(value.reshape(-1)[:8].tolist())
    return value if isinstance(value, (int, str, bytes)) else None
