"""Races rfx against hand-written code, RETURNN and a plain copy: ``python -m benchmarks --help``."""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .chart import draw
from .report import FOOTNOTE, summary
from .runner import run_suite
from .suites import SUITES, cells_of


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for 'suite/workload/job'")
    parser.add_argument(
        "--device",
        default="cpu",
        help=f"a torch device, such as cuda; there run {', '.join(n for n, s in SUITES.items() if s.any_device)}",
    )
    parser.add_argument("--rounds", type=int, default=11, help="how often each rival is timed; the median counts")
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results.json"))
    parser.add_argument("--chart", type=Path, default=Path("benchmarks/results.svg"))
    args = parser.parse_args()
    names = [
        name for name, suite in SUITES.items() if (suite.on_the_host if args.device == "cpu" else suite.any_device)
    ]
    chosen = {name: [c for c in cells_of(name) if re.search(args.filter, "/".join((name, *c)))] for name in names}
    chosen, results = {name: cells for name, cells in chosen.items() if cells}, []
    if not chosen or args.rounds < 1:
        parser.error(f"nothing to run. The suites are {', '.join(names)}; a cell is named like torch1/speech/pack.")
    for name, cells in chosen.items():
        os.environ |= {"RFX_NATIVE": str(int(SUITES[name].native)), "TF_CPP_MIN_LOG_LEVEL": "2"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            total = sum(map(len, chosen.values()))
            results += process.submit(run_suite, name, cells, args.device, args.rounds, len(results), total).result()
    print("\nGeometric means")
    for name in chosen:
        for line in summary(name, [cell for cell in results if cell["suite"] == name]):
            print(" ", line)
    print(FOOTNOTE)
    wanted = ("numpy", "torch", "triton", "tensorflow", "tensorflow_cpu", "jax", "returnn")
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    setting = {"machine": platform.machine(), "cpus": os.cpu_count(), "device": args.device, **versions}
    if args.device.startswith("cuda"):
        import torch

        setting["gpu"] = torch.cuda.get_device_name(args.device)
    args.json.write_text(json.dumps({"setting": setting, "cells": results}, indent=1))
    print(f"Wrote {args.json}" + (f" and {args.chart}" if draw(results, args.chart) else ""))


if __name__ == "__main__":
    main()
