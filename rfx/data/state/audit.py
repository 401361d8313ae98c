"""Whether a state of format 1, which has no checksum, is one that its pipeline can have been in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .origins import Origin, positions_in


def audit(state: dict[str, Any], indexed: bool) -> None:
    """Raise a ValueError that names the first contradiction."""
    if set(state) != {"version", "epoch", "worker", "stages"}:
        raise ValueError(f"format 1 does not have the keys {list(state)}")
    (worker, num_workers), layout = state["worker"], state["stages"]
    for number in (state["epoch"] - 1, *(n for entry in layout for n in (entry["count"], *entry["dropped"]))):
        if not isinstance(number, int) or number < 0:
            raise ValueError(f"{number!r} is not a count")
    count = layout[0]["count"]
    stamped = layout[0]["stage"] == "Source"
    length = layout[0]["settings"]["length"] if indexed or stamped else None  # nothing holds other streams to theirs
    share = None if length is None else len(range(worker, length, num_workers))
    if share is not None and count > share:
        raise ValueError(f"it has read {count} samples of {share}")
    read = range(worker, worker + count * num_workers, num_workers)
    origins = [origin for entry in layout for buffer in entry["buffers"] for origin in buffer]
    positions = list(positions_in(origins))
    if any(position not in read for position in positions):
        raise ValueError(f"its buffers hold a sample that is not among the {count} that it has read")
    if not count and any(entry["count"] or entry["queue"] for entry in layout):
        raise ValueError("its stages have run, but it has read no sample")
    pieces = [piece for origin in origins for piece in _pieces(origin)]
    if len(set(pieces)) < len(pieces):
        raise ValueError("its buffers hold a sample twice")

    within = share is not None and 0 < count < share
    for number, entry in enumerate(layout[1:]):
        first = number == 0 and bool(count)
        problem = _problem(entry, read if first else None, within, stamped)
        if problem:
            raise ValueError(f"its {entry['stage']} {problem}")


def _problem(entry: dict[str, Any], read: range | None, within: bool, stamped: bool) -> str | None:
    """`read` is given for the stage that follows the dataset. `within` says that more samples are sure to come."""
    name, settings, count, queue = entry["stage"], entry["settings"], entry["count"], entry["queue"]
    if len(entry["buffers"]) != len(settings.get("buckets", [None])):
        return f"has {len(entry['buffers'])} buffers"
    held = [origin for buffer in entry["buffers"] for origin in buffer]
    if name in ("LaplaceOrdering", "BucketBatcher", "Shard") and len(queue) != len(held):
        return f"holds {len(held)} items, but the progress of {len(queue)}"
    if name in ("Batcher", "Chunker", "BucketBatcher") and within and not held:
        return "holds no sample in the middle of an epoch"
    if name in ("Batcher", "Chunker") and (len(held) > 1 or (read and held and held != [read[-1]])):
        return "does not hold the one sample that it read last"
    if name == "Chunker" and bool(held) != bool(count):
        return f"holds {len(held)} samples, but has cut {count} chunks"
    if name == "LaplaceOrdering" and read and count != -(-len(read) // settings["num_seqs_per_bin"]):
        return f"has sorted {count} bins of {len(read)} samples"
    if name == "LaplaceOrdering" and read and within and len(read) % settings["num_seqs_per_bin"]:
        return f"has read {len(read)} samples, which is no whole number of bins"
    if name == "ShuffleBuffer" and within and len(held) != settings["buffer_size"] - 1:
        return f"holds {len(held)} items of {settings['buffer_size'] - 1}"
    if name == "ShuffleBuffer" and read and count + len(held) != len(read):
        return f"has passed on or holds {count + len(held)} items of {len(read)}"
    if name == "ShuffleBuffer" and stamped and len(queue) != sum(map(_num_samples, held)):
        return f"holds {sum(map(_num_samples, held))} samples, but the progress of {len(queue)}"
    return None


def _pieces(origin: Origin, chunks: tuple[str, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """A name for each sample or chunk that an origin delivers."""
    if isinstance(origin, list):
        for part in origin:
            yield from _pieces(part)
    elif not isinstance(origin, dict):
        yield origin, *chunks
    elif "empty" not in origin:
        stamps = [str(stamp["chunk_idx"]) for stamp in origin.get("stamp", ()) if "chunk_idx" in stamp]
        cuts = [str(origin["cut"])] if "cut" in origin else []
        yield from _pieces(origin["of"], (*chunks, *stamps, *cuts))


def _num_samples(origin: Origin) -> int:
    if isinstance(origin, dict):
        return len(origin["stamp"]) if "stamp" in origin else 1
    return len(origin) if isinstance(origin, list) else 1
