"""Runs one suite, and puts its results into words."""

import statistics

from . import frameworks, workloads
from .cells import Cell, Library
from .race import race
from .suites import SUITES


def ratio(cell: dict, side: str) -> float | None:
    """How many times as long as rfx the side takes."""
    return cell[side]["seconds"] / cell["rfx"]["seconds"] if side in cell else None


def _line(cell: dict) -> str:
    text = f"rfx {cell['rfx']['seconds'] * 1e6:9.1f} us {ratio(cell, 'hand'):6.2f}x hand-written"
    text += f" {ratio(cell, 'returnn'):6.1f}x RETURNN" if "returnn" in cell else ""
    text += f" {1 / ratio(cell, 'copy'):6.2f} copies" if "copy" in cell else ""
    return f"{text}   (best: {cell['hand']['name']})"


def run_suite(name: str, chosen: list[tuple[str, str]], device: str, rounds: int, done: int, total: int) -> list[dict]:
    suite, results = SUITES[name], []
    framework = suite.framework(device)
    libraries = [Library(), *(frameworks.peers() if suite.peers else [])]
    for number, (workload, job) in enumerate(chosen, done + 1):
        print(f"[{number:3}/{total}] {name:11} {workload:6} {job:21} ", end="", flush=True)
        rivals = Cell(workloads.make(workloads.SHAPES[workload]), framework, libraries).rivals(job)
        sides = race(rivals, framework.to_numpy, rounds, framework.wait)
        results.append({"suite": name, "workload": workload, "job": job, **sides})
        print(_line(sides), flush=True)
    return results


def summary(name: str, cells: list[dict]) -> str:
    speedups = [ratio(cell, "hand") for cell in cells]
    text = (
        f"{SUITES[name].title}: {statistics.geometric_mean(speedups):.2f}x hand-written (lowest {min(speedups):.2f}x)"
    )
    if peer := [ratio(cell, "returnn") for cell in cells if "returnn" in cell]:
        text += f", {statistics.geometric_mean(peer):.1f}x RETURNN"
    if copies := [1 / ratio(c, "copy") for c in cells if "copy" in c and c["workload"] in ("speech", "text")]:
        text += f", {statistics.geometric_mean(copies):.2f} copies on speech and text (highest {max(copies):.2f})"
    return text
