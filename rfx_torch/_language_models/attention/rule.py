"""Reads what a mask function of transformers says, without evaluating it for each pair of positions.

Such a function is a tree of closures. A part that is not recognised here is evaluated instead, so a change in
transformers costs time and no correctness.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

#: From the indices of the row, the head, the query and the key to whether the query sees the key.
MaskFunction = Callable[..., Any]


class Rule(NamedTuple):
    causal: bool = False
    window: int | None = None  # as rfx.attention takes it
    chunk: int | None = None
    segments: torch.Tensor | None = None  # [rows, length]: a number for each sequence that transformers has found
    complete: bool = True  # whether the function says nothing else


def rule_of(function: MaskFunction) -> Rule:
    parts = list(_conditions(function))
    found = dict(parts)
    causal, window = "causal_mask_function" in found, None
    known = {"causal_mask_function", "bidirectional_mask_function", "chunked_overlay", "packed_sequence_mask_function"}
    if causal and "sliding_window_overlay" in found:
        known.add("sliding_window_overlay")
        window = found["sliding_window_overlay"]["sliding_window"]
    elif "sliding_window_bidirectional_overlay" in found:
        known.add("sliding_window_bidirectional_overlay")
        window = found["sliding_window_bidirectional_overlay"]["sliding_window"] + 1
    return Rule(
        causal=causal,
        window=window,
        chunk=found.get("chunked_overlay", {}).get("chunk_size"),
        segments=found.get("packed_sequence_mask_function", {}).get("packed_sequence_mask"),
        complete=len(found) == len(parts) and found.keys() <= known,
    )


def _conditions(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The parts that must all hold: for each, the name of the function that made it, and the arguments of that."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        yield "", {}
        return
    maker = function.__qualname__.split(".")[0]
    arguments = dict(zip(function.__code__.co_freevars, [cell.cell_contents for cell in function.__closure__ or ()]))
    if maker == "and_masks":
        for part in arguments["mask_functions"]:
            yield from _conditions(part)
    elif maker == "remap_positions_for_packed_sequence":  # a Rule counts from each sequence's start anyway
        yield from _conditions(arguments["mask_function"])
    else:
        yield maker, arguments
