"""Puts results into words."""

import statistics

from .spellings import PREFIX, ROUND_TRIP
from .suites import LARGE, SUITES

BRIEF = 20e-6  # seconds; hand-written code that takes less is a call or two, and the time is all Python's
FOOTNOTE = f"* hand-written code takes under {BRIEF * 1e6:.0f} us"
GROUPS = {"tiny": ("tiny",), "speech and text": LARGE, "long": ("long",)}


def ratio(cell: dict, side: str) -> float | None:
    """How many times as long as rfx the side takes."""
    return cell[side]["seconds"] / cell["rfx"]["seconds"] if side in cell else None


def mean(cells: list[dict]) -> float:
    """How many times as fast as hand-written code rfx is, as a geometric mean."""
    return statistics.geometric_mean([ratio(cell, "hand") for cell in cells])


def _mark(cell: dict) -> str:
    return "*" if cell["hand"]["seconds"] < BRIEF else ""


def line(cell: dict) -> str:
    text = f"rfx {cell['rfx']['seconds'] * 1e6:9.1f} us {ratio(cell, 'hand'):6.2f}x hand-written{_mark(cell):1}"
    text += f" {ratio(cell, 'returnn'):6.1f}x RETURNN" if "returnn" in cell else ""
    text += f" {1 / ratio(cell, 'copy'):6.2f} copies" if "copy" in cell else ""
    text += f" {ratio(cell, 'unchecked'):6.2f}x without checks" if "unchecked" in cell else ""
    text += f" {ratio(cell, 'jagged'):6.2f}x jagged" if "jagged" in cell else ""
    if cell["rfx"]["saved"] is not None:
        text += f" {cell['rfx']['saved'] / cell['hand']['saved']:5.2f} of the memory saved for backward"
    return f"{text}  (best: {cell['hand']['name']})"


def _lowest(cells: list[dict]) -> str:
    cell = min(cells, key=lambda cell: ratio(cell, "hand"))
    return f"{ratio(cell, 'hand'):.2f}x ({cell['workload']}/{cell['job']}{_mark(cell)})"


def _group(cells: list[dict]) -> str:
    title = " and ".join(dict.fromkeys(cell["workload"] for cell in cells))
    text, unmarked = f"{title}: {mean(cells):.2f}x, lowest {_lowest(cells)}", [c for c in cells if not _mark(c)]
    if unmarked and _lowest(unmarked) != _lowest(cells):
        text += f", lowest without * {_lowest(unmarked)}"
    if all("unchecked" in cell for cell in cells):
        cost = statistics.geometric_mean([ratio(cell, "unchecked") for cell in cells])
        text += f"; {cost:.2f}x as fast as with the checks off, which is {mean(cells) / cost:.2f}x hand-written"
    return text


def _spellings(cell: dict) -> list[str]:
    if cell["job"] != ROUND_TRIP:
        return [f"{cell['job']}: {ratio(cell, 'hand'):.2f}x hand-written{_mark(cell)}"]
    times = sorted((v["seconds"], v["name"]) for side, v in cell.items() if side == "rfx" or side.startswith(PREFIX))
    head = f"{cell['job']}: the dearest takes {times[-1][0] / times[0][0]:.2f}x as long as the cheapest"
    return [head, *(f"  {seconds * 1e6:7.1f} us  {name}" for seconds, name in times)]


def summary(name: str, cells: list[dict]) -> list[str]:
    """A line for the suite, and indented lines for its parts."""
    title = SUITES[name].title
    if name == "spellings":
        return [title, *(f"  {text}" for cell in cells for text in _spellings(cell))]
    if name.startswith("models"):  # these are too different for a mean
        return [title, *(f"  {cell['job']}, {cell['workload']}: {ratio(cell, 'hand'):.2f}x" for cell in cells)]
    text = f"{title}: {mean(cells):.2f}x hand-written (lowest {min(ratio(cell, 'hand') for cell in cells):.2f}x)"
    if peer := [ratio(cell, "returnn") for cell in cells if "returnn" in cell]:
        text += f", {statistics.geometric_mean(peer):.1f}x RETURNN"
    if copies := [1 / ratio(c, "copy") for c in cells if "copy" in c and c["workload"] in LARGE]:
        text += f", {statistics.geometric_mean(copies):.2f} copies on speech and text (highest {max(copies):.2f})"
    groups = [[cell for cell in cells if cell["workload"] in workloads] for workloads in GROUPS.values()]
    return [text, *(f"  {_group(group)}" for group in groups if group)]
