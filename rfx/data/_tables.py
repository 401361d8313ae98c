"""Tables of pandas and Arrow as samples. They are known by their classes' names, so that nothing imports them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

#: Hugging Face's formats in which a row is a table of its own.
_TABLE_FORMATS = ("pandas", "arrow", "polars")


def by_rows(dataset: Any) -> Any:
    """A table as something whose items are dicts. Any other dataset is returned as it is."""
    if type(dataset) is list:
        return dataset
    if is_instance(dataset, "pandas", "DataFrame"):
        return Rows([(name, _with_nones(column)) for name, column in dataset.items()], len(dataset))
    if is_instance(dataset, "pandas", "Series"):
        return dataset.array  # by position, whatever its index is
    if is_instance(dataset, "pyarrow", "Table") or is_instance(dataset, "pyarrow", "RecordBatch"):
        return Rows(list(zip(dataset.column_names, dataset.columns)), len(dataset))
    if is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] in _TABLE_FORMATS:
        return dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
    if is_instance(dataset, "datasets", "IterableDataset"):
        if getattr(dataset._formatting, "format_type", None) in _TABLE_FORMATS:
            return dataset.with_format(None)
    return dataset


class Rows:
    """Columns by name, read by position. Each keeps its dtype, which a DataFrame's own rows do not."""

    def __init__(self, columns: list[tuple[str, Any]], length: int) -> None:
        self._columns, self._length = dict(columns), length
        if len(self._columns) < len(columns):
            names = [name for name, _ in columns]
            raise ValueError(f"The table has several columns of one name, but a sample is a dict. Rename them: {names}")

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: from_arrow(column[index]) for name, column in self._columns.items()}


def from_arrow(value: Any) -> Any:
    """Arrow's numbers, and its lists and matrices of them, in NumPy's types, and any other value in Python's."""
    if not type(value).__module__.startswith("pyarrow"):
        return value
    if is_instance(value, "pyarrow", "ListScalar") and value.is_valid:
        value = value.values
    if is_instance(value, "pyarrow", "Scalar"):
        entry = value.as_py()
        return value.type.to_pandas_dtype()(entry) if type(entry) in (int, float) else entry
    if not value.null_count:  # NumPy would make NaN of a missing int
        if is_instance(value, "pyarrow", "NumericArray"):
            return value.to_numpy()
        if hasattr(value, "value_lengths") and len(widths := value.value_lengths().unique()) == 1:
            if isinstance(frames := from_arrow(value.flatten()), np.ndarray):
                return frames.reshape(len(value), widths[0].as_py(), *frames.shape[1:])
    return value.to_pylist()


def _with_nones(column: Any) -> Any:
    """pandas marks a missing value in several ways. Only among NumPy's floats is NaN a value."""
    if column.hasnans and not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "fc"):
        column = column.astype(object).where(column.notna(), None)
    return column.array


def is_instance(value: Any, package: str, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)
