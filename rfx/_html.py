"""A Tensor as a small picture for notebooks: a grid of its valid positions and its padding."""

from __future__ import annotations

from html import escape
from typing import Any

import numpy as np

from ._core.dim import Dim
from ._core.structure import outer_first, without
from ._core.tensor import Tensor
from ._display import Values, has_values, header

_ROWS, _COLUMNS, _CHARACTERS = 12, 24, 10
_CELL = "padding:1px 5px;text-align:right;border:1px solid #8884;"
_VALID = f'<td style="{_CELL}background:#4c9be844">'
_PADDING = f'<td title="padding" style="{_CELL}background:repeating-linear-gradient(45deg,#8883 0 2px,#0000 2px 5px)">'


def to_html(x: Tensor) -> str:
    """The last Dim with padding runs across, those that it depends on run down, and a cell holds all the others."""
    title = f"<code>{_short((f'{x._name}: ' if x._name else '') + header(x), 300)}</code>"
    if not has_values(x):
        return title
    grid = outer_first([dim for dim in x._dims if dim._padded]) or outer_first(x._dims)[:2]
    values = Values(x.copy_transpose(grid + without(x._dims, grid)))
    if not grid:
        return f"<div>{title}<table><tr>{_VALID}{_cell(values.array)}</td></tr></table></div>"
    columns, shape = _ends(grid[-1]._extent, _COLUMNS), values.array.shape[: len(grid) - 1]
    corner = " \\ ".join(filter(None, [", ".join(map(_name, grid[:-1])), _name(grid[-1])]))
    rows = [f"<th>{corner}</th>" + "".join(f"<th>{'…' if i is None else i}</th>" for i in columns)]
    for row in _ends(int(np.prod(shape)), _ROWS):
        rows.append("<th>⋮</th>" if row is None else _row(values, tuple(np.unravel_index(row, shape)), columns))
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div>{title}<table style="border-collapse:collapse;font:11px monospace">{table}</table></div>'


def _row(values: Values, index: tuple[Any, ...], columns: list[int | None]) -> str:
    valid = all(i < values.size(index[:depth]) for depth, i in enumerate(index))
    size = values.size(index) if valid else 0
    cells = [
        "<td>…" if i is None else _VALID + _cell(values.array[(*index, i, ...)]) if i < size else _PADDING
        for i in columns
    ]
    return f"<th>{', '.join(map(str, index))}</th>" + "".join(f"{cell}</td>" for cell in cells)


def _ends(count: int, limit: int) -> list[int | None]:
    """The positions to show, with None for those left out."""
    return [*range(count)] if count <= limit else [*range(limit // 2), None, *range(count - limit // 2, count)]


def _cell(block: Any) -> str:
    if not block.size:
        return "[]"
    first = block.item(0)
    text = _short(f"{first:.4g}" if isinstance(first, (float, complex)) else str(first), _CHARACTERS)
    return f"[{text}{', …' * (block.size > 1)}]" if block.ndim else text


def _name(dim: Dim) -> str:
    return _short(dim._name or "_", 20)


def _short(text: str, limit: int) -> str:
    return escape(text if len(text) <= limit else text[: limit - 1] + "…")
