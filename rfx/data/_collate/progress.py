"""The entries of `.meta` that have one value for the whole batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._samples import Sample, epoch_continuous, is_number, progress_in

_UNKNOWN = {"epoch": None, "complete_frac": -1.0, "epoch_continuous": None, "num_seqs": -1}
PROGRESS_KEYS = tuple(_UNKNOWN)


def progress(op: str, samples: Sequence[Sample], by_key: Mapping[str, list[Any]]) -> dict[str, Any]:
    """That of the furthest sample."""
    if by_key.keys().isdisjoint(PROGRESS_KEYS):
        return dict(_UNKNOWN)
    epochs, fracs, counts = (_numbers(op, key, by_key) for key in ("epoch", "complete_frac", "num_seqs"))
    if "epoch_continuous" in by_key:
        raise _overwritten(op, "epoch_continuous")
    if "seq_idx" not in by_key and "complete_frac" not in by_key:  # then nothing says that these tell of progress
        for key, numbers in (("epoch", epochs), ("num_seqs", counts)):
            if len(set(map(float, numbers))) > 1:
                raise _overwritten(op, key)

    epoch = int(max(epochs)) if epochs else None
    if epochs and min(epochs) != epoch:
        samples = [sample for sample in samples if sample["epoch"] == epoch]
        fracs = [sample["complete_frac"] for sample in samples if sample.get("complete_frac") is not None]
    frac = float(max(fracs, default=-1))
    done = frac if frac >= 0 else progress_in(samples)
    return {
        "epoch": epoch,
        "complete_frac": frac,
        "epoch_continuous": epoch_continuous(epoch, done),
        "num_seqs": int(counts[-1]) if counts else -1,
    }


def _numbers(op: str, key: str, by_key: Mapping[str, list[Any]]) -> list[Any]:
    entries, kind = by_key.get(key, []), float if key == "complete_frac" else int
    if set(map(type, entries)) <= {kind}:
        return entries
    numbers = [entry for entry in entries if entry is not None]
    if not all(is_number(number) and (kind is float or number % 1 == 0) for number in numbers):
        raise _overwritten(op, key)
    return numbers


def _overwritten(op: str, key: str) -> ValueError:
    return ValueError(
        f"{op}: the samples have values of their own under {key!r}, but .meta uses that key for the progress of the "
        "whole batch, so they would be lost. Rename that key."
    )
