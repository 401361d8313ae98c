"""Times rivals side by side: in one process, in shuffled order, after checking that their results agree."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SLOT = 0.01  # seconds for which one rival runs before the next takes over
HOPELESS = 2.5  # an idiom this much slower than the best in two rounds is not timed again
FEWEST = 3  # rounds that run however long they take


@dataclass
class Rival:
    side: str  # "rfx", "hand", "returnn", "jagged" or "copy"; a side's fastest rival counts
    name: str
    call: Callable[..., Any]
    fresh: Callable[[], tuple] = tuple  # makes new arguments for each call, outside the timing
    result: Callable[[Any], Any] = lambda value: value  # the raw array in what the call returns, or a list of NumPy's
    tolerance: float = 0  # how far a result may be off, as a share of its largest value
    saved: int | None = None  # bytes that it keeps for the backward pass


def _slot(rival: Rival, calls: int, wait: Callable[[], None]) -> float:
    call, arguments = rival.call, [rival.fresh() for _ in range(calls + 1)]
    call(*arguments.pop())  # each rival starts from caches and a heap in the state that it leaves them in itself
    wait()
    start = time.perf_counter()
    for args in arguments:
        call(*args)
    wait()
    return (time.perf_counter() - start) / calls


def _agree(result: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if result.shape != expected.shape or not tolerance:
        return np.array_equal(result, expected)
    return np.abs(result - expected).max() <= tolerance * np.abs(expected).max()


def check(rivals: list[Rival], to_numpy: Callable[[Any], np.ndarray]) -> None:
    """Raises unless each rival's result agrees with the first one's."""
    expected = None
    for rival in rivals:
        if rival.side != "copy":
            result = rival.result(rival.call(*rival.fresh()))
            result = result if isinstance(result, list) else [to_numpy(result)]
            expected = result if expected is None else expected
            if not all(_agree(*pair, rival.tolerance) for pair in zip(result, expected, strict=True)):
                raise AssertionError(f"{rival.side} ({rival.name}) differs from {rivals[0].side} ({rivals[0].name})")


def race(
    rivals: list[Rival], to_numpy: Callable[[Any], np.ndarray], rounds: int, wait=lambda: None, patience=math.inf
) -> dict:
    """Each side's fastest rival and its median time, as ``{side: {"name": ..., "seconds": ...}}``.

    After ``patience`` seconds, no round starts but the first few.
    """
    check(rivals, to_numpy)
    deadline = time.perf_counter() + patience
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
            if done >= FEWEST and time.perf_counter() > deadline:
                break
    finally:
        gc.enable()
    medians = sorted(((statistics.median(times[id(r)]), r) for r in running), key=lambda pair: -pair[0])
    return {r.side: {"name": r.name, "seconds": seconds, "saved": r.saved} for seconds, r in medians}
