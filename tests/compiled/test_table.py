from pathlib import Path

from tests.compiled import table
from tests.support import programs


def test_the_table_covers_the_whole_catalogue():
    assert sorted(program.name for program in table.ALL) == sorted(programs.PROGRAMS)


def test_the_manual_shows_the_table_that_the_tests_run():
    page = (Path(__file__).parents[2] / "docs" / "compiling.md").read_text(encoding="utf-8")
    section = page.split("## What runs where\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert header == ["Modes", "Packing, selecting, repeating", "Other ops"]
    sized = {"pack, pad", "select, scatter, repeat", "`Packing`"}
    shown = [
        (mode, [packing if op in sized else other for op in table.OPS])
        for modes, packing, other in rows
        for mode in modes.split(", ")
    ]
    assert sorted(shown) == sorted((mode, [table.cell(mode, op) for op in table.OPS]) for mode in table.MODES)
