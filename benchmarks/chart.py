"""Draws rfx's speed against the best hand-written code: the everyday calls, and the six ops beside them."""

from pathlib import Path

from .report import GROUPS, mean, ratio
from .suites import SUITES
from .workloads import SHAPES

COLOURS = dict(zip(SHAPES, ("#9aa5b1", "#e69f00", "#009e73", "#0072b2")))
SIX_OPS = ("torch1", "torch2", "tf")
TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


def _title(name: str, cells: list[dict]) -> str:
    if name in SIX_OPS:
        return f"six ops, {SUITES[name].title}: {mean(cells):.1f}x"
    groups = {title: [cell for cell in cells if cell["workload"] in group] for title, group in GROUPS.items()}
    return f"{SUITES[name].title}\n" + ", ".join(f"{title}: {mean(own):.2f}x" for title, own in groups.items() if own)


def _panel(axes, name: str, cells: list[dict], limits: tuple[float, float]) -> None:
    jobs, workloads = SUITES[name].jobs, SUITES[name].workloads
    height = 0.8 / len(workloads)
    for i, workload in enumerate(workloads):
        own = [cell for cell in cells if cell["workload"] == workload]
        rows = [jobs.index(cell["job"]) + height * (i + 0.5) - 0.4 for cell in own]
        axes.barh(rows, [ratio(cell, "hand") - 1 for cell in own], height, left=1, color=COLOURS[workload])
    axes.set_title(_title(name, cells), fontsize=10)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.set_xlim(limits)
    axes.minorticks_off()
    axes.set_yticks(range(len(jobs)), jobs)
    axes.set_ylim(len(jobs) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: list[dict], path: Path) -> bool:
    """Returns whether there was anything to draw."""
    suites = {name: [cell for cell in results if cell["suite"] == name] for name in ("everyday", *SIX_OPS)}
    suites = {name: cells for name, cells in suites.items() if cells}
    if not suites:
        return False
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    beside = [name for name in SIX_OPS if name in suites]
    first = ["everyday"] if "everyday" in suites else []
    mosaic = [[*first, name] for name in beside] or [first]
    figure = Figure(figsize=(5.5 * len(mosaic[0]), 8.5 if first else 0.8 + 2.6 * len(beside)), layout="constrained")
    ratios = [ratio(cell, "hand") for cells in suites.values() for cell in cells]
    limits = (min(0.5, min(ratios) / 1.2), max(2, max(ratios) * 1.2))
    for name, axes in figure.subplot_mosaic(mosaic).items():
        _panel(axes, name, suites[name], limits)
    figure.supxlabel("times as fast as the best hand-written code (titles: geometric mean)", fontsize=10)
    keys = [Patch(color=colour, label=workload) for workload, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rfx"}):
        figure.savefig(path, metadata={"Date": None})
    return True
