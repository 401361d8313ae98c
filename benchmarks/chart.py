"""Draws the main suites: rfx's speed against the best hand-written code, cell by cell."""

import statistics
from pathlib import Path

from .runner import ratio
from .suites import SUITES
from .workloads import SHAPES

COLOURS = ("#9aa5b1", "#e69f00", "#009e73", "#0072b2")


def draw(results: list[dict], path: Path) -> bool:
    """Returns whether there was anything to draw."""
    names = [name for name in ("torch1", "torch2", "tf") if any(cell["suite"] == name for cell in results)]
    if not names:
        return False
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    jobs = SUITES["torch1"].jobs
    figure = Figure(figsize=(1.6 + 3 * len(names), 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharex=True, sharey=True, squeeze=False)[0], names):
        cells = [cell for cell in results if cell["suite"] == name]
        for i, (workload, colour) in enumerate(zip(SHAPES, COLOURS)):
            own = [cell for cell in cells if cell["workload"] == workload]
            rows, widths = [jobs.index(c["job"]) + 0.2 * i - 0.3 for c in own], [ratio(c, "hand") - 1 for c in own]
            axes.barh(rows, widths, 0.2, left=1, color=colour, label=workload if name == names[0] else None)
        mean = statistics.geometric_mean([ratio(cell, "hand") for cell in cells])
        axes.set_title(f"{SUITES[name].title}: {mean:.1f}x", fontsize=10)
        axes.set_xscale("log")
        axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"], minor=False)
        axes.minorticks_off()
        axes.set_yticks(range(len(jobs)), jobs)
        axes.set_ylim(len(jobs) - 0.5, -0.5)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("times as fast as the best hand-written code (titles: geometric mean)", fontsize=10)
    figure.legend(loc="outside upper center", ncols=len(SHAPES), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rfx"}):
        figure.savefig(path, metadata={"Date": None})
    return True
