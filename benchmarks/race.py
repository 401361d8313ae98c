"""Times rivals side by side: in one process, in shuffled order, after checking that their results are equal."""

import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SLOT = 0.01  # seconds for which one rival runs before the next takes over
HOPELESS = 2.5  # an idiom this much slower than the best in two rounds is not timed again


@dataclass
class Rival:
    side: str  # "rfx", "hand", "returnn" or "copy"; a side's fastest rival counts
    name: str
    call: Callable[..., Any]
    fresh: Callable[[], tuple] = tuple  # makes new arguments for each call, outside the timing
    result: Callable[[Any], Any] = lambda value: value  # the raw array in what the call returns


def _slot(rival: Rival, calls: int, wait: Callable[[], None]) -> float:
    call, arguments = rival.call, [rival.fresh() for _ in range(calls + 1)]
    call(*arguments.pop())  # each rival starts from caches and a heap in the state that it leaves them in itself
    wait()
    start = time.perf_counter()
    for args in arguments:
        call(*args)
    wait()
    return (time.perf_counter() - start) / calls


def race(rivals: list[Rival], to_numpy: Callable[[Any], np.ndarray], rounds: int, wait=lambda: None) -> dict:
    """Each side's fastest rival and its median time, as ``{side: {"name": ..., "seconds": ...}}``."""
    expected = None
    for rival in rivals:
        if rival.side != "copy":
            result = to_numpy(rival.result(rival.call(*rival.fresh())))
            expected = result if expected is None else expected
            if result.shape != expected.shape or not np.array_equal(result, expected):
                raise AssertionError(f"{rival.side} ({rival.name}) differs from {rivals[0].side} ({rivals[0].name})")
    expected = result = None
    rng, times, running = random.Random(0), {id(rival): [] for rival in rivals}, list(rivals)
    gc.collect()
    gc.disable()
    try:
        calls = {id(rival): max(1, min(300, int(SLOT / _slot(rival, 1, wait)))) for rival in rivals}
        for done in range(1, rounds + 1):
            rng.shuffle(running)
            for rival in running:
                times[id(rival)].append(_slot(rival, calls[id(rival)], wait))
            gc.collect(0)
            if done == 2:
                best = {r.side: min(min(times[id(o)]) for o in rivals if o.side == r.side) for r in rivals}
                running = [r for r in running if min(times[id(r)]) < HOPELESS * best[r.side]]
    finally:
        gc.enable()
    medians = sorted(((statistics.median(times[id(r)]), r.side, r.name) for r in running), reverse=True)
    return {side: {"name": name, "seconds": seconds} for seconds, side, name in medians}
