"""What Hugging Face's datasets need. They are known by their classes' names, so that nothing imports them."""

from __future__ import annotations

from typing import Any

from ._tables import is_instance


def is_stream(dataset: Any) -> bool:
    return is_instance(dataset, "datasets", "IterableDataset")


def shuffles(dataset: Any) -> bool:
    """Whether it is a stream on which `shuffle` was called."""
    steps = [dataset._ex_iterable] if is_stream(dataset) else []
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return any("Shuffled" in type(step).__name__ for step in steps)


def stream_in_epoch(stream: Any, epoch: int) -> Any:
    """A copy of the stream that is in its `epoch`, which counts from 0."""
    # copy.copy would share the stream's attributes, and its epoch is a tensor that all workers share.
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream), _epoch=0)
    twin.set_epoch(epoch % 2**31)
    return twin


def reads_in_batches(dataset: Any) -> bool:
    """Whether `dataset.__getitems__` gives just what single reads give. It is then several times as fast."""
    if type(dataset).__name__ != "Dataset" or not is_instance(dataset, "datasets", "Dataset"):  # nor a subclass
        return False
    form = dataset.format["type"]  # a transform sees the whole batch, and one None turns a batch of ints into floats
    if form in ("numpy", "torch"):
        return not any(_has_nulls(chunk) for column in dataset.data.columns for chunk in column.chunks)
    return form is None


def _has_nulls(array: Any) -> bool:
    array = getattr(array, "storage", array)
    if array.null_count:
        return True
    if hasattr(array, "values"):
        return _has_nulls(array.values)
    return hasattr(array, "field") and any(_has_nulls(array.field(index)) for index in range(array.type.num_fields))
