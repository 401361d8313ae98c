"""Runs one suite."""

from . import frameworks
from .race import race
from .report import line
from .suites import SUITES


def run_suite(name: str, chosen: list[tuple[str, str]], device: str, rounds: int, done: int, total: int) -> list[dict]:
    suite, results = SUITES[name], []
    framework = suite.framework(device)
    peers = frameworks.peers() if suite.peers else []
    for number, (workload, job) in enumerate(chosen, done + 1):
        print(f"[{number:3}/{total}] {name:11} {workload:6} {job:21} ", end="", flush=True)
        rivals = suite.rivals(workload, job, framework, peers)
        sides = race(rivals, framework.to_numpy, rounds, framework.wait, suite.patience)
        results.append({"suite": name, "workload": workload, "job": job, **sides})
        print(line(sides), flush=True)
    return results
