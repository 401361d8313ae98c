"""Tables of pandas and Arrow as samples. They are known by their classes' names, so that nothing imports them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

#: Hugging Face's formats in which a row is a table of its own.
_TABLE_FORMATS = ("pandas", "arrow", "polars")


def by_rows(dataset: Any) -> Any:
    """A table as something whose items are dicts. Any other dataset is returned as it is."""
    if type(dataset) is list:
        return dataset
    if is_instance(dataset, "pandas", "DataFrame"):
        return Rows([(name, column.array) for name, column in dataset.items()], len(dataset))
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
        return {name: _cell(column[index]) for name, column in self._columns.items()}


def from_arrow(value: Any) -> Any:
    """An Arrow list of numbers as a NumPy array, and any other Arrow value in Python's types."""
    if not type(value).__module__.startswith("pyarrow"):
        return value
    if is_instance(value, "pyarrow", "ListScalar") and value.is_valid:
        value = value.values
    if is_instance(value, "pyarrow", "Scalar"):
        return value.as_py()
    if is_instance(value, "pyarrow", "NumericArray") and not value.null_count:  # NumPy would make NaN of a missing int
        return value.to_numpy()
    return value.to_pylist()


def _cell(value: Any) -> Any:
    return None if type(value).__name__ == "NAType" else from_arrow(value)


def is_instance(value: Any, package: str, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)
