"""How each op's time and peak memory grow with its input and result, on NumPy: ``python -m benchmarks.growth``.

Memory is what tracemalloc counts; ``benchmarks.scaling`` says what that leaves out.
"""

import inspect
import tracemalloc
from collections.abc import Mapping

import numpy as np

import rfx

from .growth_ops import PADDED, SKEWED, SOURCES, Padded, Skewed, Sources
from .race import Rival, race

BATCH, WIDTH, FEATURES = 64, 256, 16  # ten times this is below 32 MiB, from where malloc maps new pages for each call
ROUNDS = 5
NO_OPS = {"register_backend", "show_config"}


def peak(call, *args):
    """What the call returns, and the most bytes that it held at once."""
    tracemalloc.start()
    result = call(*args)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, held


def nbytes(value) -> int:
    """The size of all arrays in a nest. A Dim counts as its lengths, and a Packing as an index for each row."""
    if isinstance(value, rfx.Tensor):
        return value.raw_tensor.nbytes
    if isinstance(value, rfx.Dim):
        return nbytes(value.dyn_size_ext)
    if isinstance(value, rfx.Packing):
        return 8 * value.dim.get_dim_value()
    if isinstance(value, (Mapping, list, tuple)):
        return sum(map(nbytes, value.values() if isinstance(value, Mapping) else value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


def measure(op, makers) -> list[np.ndarray]:
    """For each maker after the first, how much larger the time, the peak memory, and input plus result are."""
    rivals, sizes = [], []
    for number, make in enumerate(makers):
        op(make())()  # the first call of an op may fill caches
        call = op(make())
        result, held = peak(call)
        sizes.append((held, nbytes([call.args, call.keywords, result])))
        # The results differ in size, so there is nothing to compare.
        rivals.append(Rival(str(number), "", lambda call: call(), lambda make=make: (op(make()),), lambda _: 0))
    times = race(rivals, np.asarray, ROUNDS)
    base, *grown = [np.array([times[rival.side]["seconds"], *size]) for rival, size in zip(rivals, sizes)]
    return [each / base for each in grown]


def table(title, ops, base, **grown) -> dict[str, np.ndarray]:
    print(f"{title}\n  {'':40}  time memory input+result")
    rows = {}
    for name, op in ops.items():
        for way, ratios in zip(grown, measure(op, [base, *grown.values()])):
            rows[f"{name} at 10x {way}"] = ratios
            print(f"  {name:27} 10x {way:8}" + "".join(f"{ratio:6.1f}x" for ratio in ratios), flush=True)
    return rows


def missing_ops() -> set[str]:
    functions = {name for name in rfx.__all__ if inspect.isfunction(getattr(rfx, name))}
    return functions - NO_OPS - {name.split(",")[0] for name in PADDED}


def growth():
    if missing := missing_ops():
        raise AssertionError(f"add {sorted(missing)} to benchmarks/growth_ops.py")
    rows = table(
        f"Growth from {BATCH} x {WIDTH} x {FEATURES}",
        PADDED,
        Padded.maker(BATCH, WIDTH, FEATURES),
        batch=Padded.maker(10 * BATCH, WIDTH, FEATURES),
        length=Padded.maker(BATCH, 10 * WIDTH, FEATURES),
    )
    rows |= table(
        f"Growth from 160 sources of 4 x 16 x {FEATURES}",
        SOURCES,
        Sources.maker(160, 4, 16, FEATURES),
        sources=Sources.maker(1600, 4, 16, FEATURES),
    )
    rows |= table(
        "Growth from one sequence of 1,000 packed rows among 1,000 of one row, to 10,000 among 10,000",
        SKEWED,
        Skewed.maker(1000, FEATURES),
        skew=Skewed.maker(10000, FEATURES),
    )
    worst = []
    for column, what in enumerate(["time", "memory"]):
        name, ratios = max(rows.items(), key=lambda row: row[1][column] / row[1][2])
        worst.append(f"{what} {ratios[column]:.1f}x for {ratios[2]:.1f}x, in {name}")
    print(f"Worst of {len(rows)} against input plus result: {'; '.join(worst)}")


if __name__ == "__main__":
    rfx.show_config()
    growth()
