"""The stage that deals batches out to the ranks of a distributed run."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from .._samples import check_int
from ..state.position import Held
from .base import Stage

T = TypeVar("T")


class Shard(Stage[T]):
    """Take this rank's batch out of every `world_size` batches, so that all ranks take the same number of steps.

    Put it last. Every rank must build the same pipeline over the same data, with the same seeds, and if that shuffles,
    call `set_epoch` before each pass. All ranks then report the same progress at each step and have the same state. So
    it is enough that one saves it, and it loads on any number of ranks. If stages follow the `Shard`, a state from
    within an epoch is each rank's own, and needs the same number of ranks.

    With `Source(lengths=...)`, a rank reads only its own samples. Without, each reads the whole dataset and must see
    the same lengths. So seed any augmentation that changes them by sample and epoch, not by rank, and go on after an
    exception only if the sample fails on all ranks.

    `drop_remainder` says what happens if the last step has too few batches:

    - None: the largest of the last batches are cut in two, so that every sample arrives. It is an error if no batch is
      left to cut.
    - False: the other ranks get an empty list, which `collate` turns into the usual keys with a batch size of 0. With
      `lengths`, one sample is read for those keys.
    - True: the step is dropped, with a warning.

    >>> from rfx.data import Shard
    >>> [list(Shard([[1, 2], [3], [4]], rank=rank, world_size=2)) for rank in (0, 1)]
    [[[1], [3]], [[2], [4]]]
    >>> [list(Shard([[1], [2], [3]], rank=rank, world_size=2, drop_remainder=False)) for rank in (0, 1)]
    [[[1], [3]], [[2], []]]
    """

    _name = "Shard"

    def __init__(self, batches: Iterable[T], *, rank: int, world_size: int, drop_remainder: bool | None = None) -> None:
        self._rank = check_int("Shard", "rank", rank, minimum=0)
        self._world_size = check_int("Shard", "world_size", world_size)
        if self._rank >= self._world_size:
            raise ValueError(f"Shard: rank must be below world_size={world_size}, got {rank}. Ranks count from 0.")
        self._drop = None if drop_remainder is None else bool(drop_remainder)
        super().__init__(batches, rank=self._rank, world_size=self._world_size, drop_remainder=self._drop)

    @property
    def dropped_batches(self) -> int:
        """How many batches, of all ranks together, the latest pass has dropped at its end."""
        return self._tally.dropped_batches

    @property
    def dropped_samples(self) -> int:
        """How many samples those batches had."""
        return self._tally.dropped_samples

    def _settings(self) -> dict[str, Any]:
        return {"world_size": self._world_size, "drop_remainder": self._drop}

    def _plans(self, batches: bool) -> bool:
        return not any(isinstance(stage, Shard) and stage._drop is False for stage in self._before)

    def _warning(self, held: Held, epoch: int) -> str | None:
        if not held.tally.dropped_batches:
            return None
        return (
            f"Shard: dropped the last {held.tally.dropped_batches} batch(es) of epoch {epoch}, with "
            f"{held.tally.dropped_samples} sample(s): too few for {self._world_size} ranks. Leave drop_remainder out "
            "to keep them."
        )


def in_steps(sizes: Iterable[int], ranks: int, drop: bool | None, reach: float) -> Iterator[list[int]]:
    """The rule of dealing. It yields the sizes of the batches step by step, and at last those of all that are left.

    A step leaves once the batches behind it are sure to make up the last step. To keep memory bounded, it also leaves
    when `reach` steps wait behind it. Those that are left are cut to whole steps, as far as is wanted and possible.
    """
    held: deque[int] = deque()
    spare = 0  # the number of cuts that the held batches allow
    for size in sizes:
        held.append(size)
        spare += max(size - 1, 0)
        while len(held) >= (2 * ranks if drop else ranks):
            step = list(islice(held, ranks))
            own = sum(step) - ranks + step.count(0)
            if drop is None and own and spare - own < ranks - 1 and len(held) <= reach * ranks:
                break
            for _ in step:
                held.popleft()
            spare -= own
            yield step
    if held:
        yield halved(held, -len(held) % ranks if drop is None else 0)


def halved(sizes: Sequence[int], cuts: int) -> list[int]:
    """The sizes after the largest batch has been cut in two so many times, or as often as that is possible."""
    heap = [(-size, number, 0) for number, size in enumerate(sizes)]
    heapq.heapify(heap)
    for _ in range(cuts):
        if not heap or heap[0][0] > -2:
            break
        size, number, start = -heap[0][0], *heap[0][1:]
        heapq.heapreplace(heap, (-(size // 2), number, start))
        heapq.heappush(heap, (size // 2 - size, number, start + size // 2))
    return [-size for size, *_ in sorted(heap, key=lambda part: part[1:])]


def too_few(owner: str, epoch: int, missing: int, ranks: int) -> ValueError:
    return ValueError(
        f"{owner}: epoch {epoch} lacks {missing} batch(es) for {ranks} ranks to take the same steps, and no batch is "
        "left to cut. End the pipeline with Shard(..., drop_remainder=True) to drop the last step, or with "
        "drop_remainder=False to give those ranks an empty batch."
    )
