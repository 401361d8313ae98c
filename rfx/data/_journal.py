"""Buffers that can tell later what they held earlier.

A state may be asked for while the stages are half way to the next batch: by a signal handler, or after an exception.
Copying all buffers at each batch would cost as much as they hold. So a buffer logs its changes, and a *bookmark* is an
old copy with a number of logged changes. Neither is ever altered, so a bookmark can be read at any moment.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any, SupportsIndex

from ._items import Item

Bookmark = tuple[Any, list[tuple[Any, ...]], int]


def contents(bookmark: Bookmark) -> list[Any]:
    """What the buffer held when the bookmark was made."""
    base, log, count = bookmark
    values = base.copy()
    for method, *arguments in log[:count]:
        getattr(values, method)(*arguments)
    return list(values)


class Buffer(list[Item]):
    """Items that wait in a stage. Change it only through the methods below. It logs recipes, and so keeps no data."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        super().__init__(items)
        self._rebase()

    def _rebase(self) -> None:
        self._base = [recipe for recipe, _ in self]
        self._log: list[tuple[Any, ...]] = []

    def bookmark(self) -> Bookmark:
        if len(self._log) > 2 * len(self):
            self._rebase()
        return self._base, self._log, len(self._log)

    def append(self, item: Item) -> None:
        self._log.append(("append", item[0]))
        list.append(self, item)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def pop(self, index: SupportsIndex = -1) -> Item:
        self._log.append(("pop", index))
        return list.pop(self, index)

    def clear(self) -> None:
        list.clear(self)
        self._rebase()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (list(self),)


class Queue(deque[Any]):
    """Plain values that leave in the order in which they came. Change it only through the methods below."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        self._rebase()

    def _rebase(self) -> None:
        self._base = deque(self)
        self._log: list[tuple[Any, ...]] = []

    def bookmark(self) -> Bookmark:
        if len(self._log) > 2 * len(self):
            self._rebase()
        return self._base, self._log, len(self._log)

    def append(self, value: Any) -> None:
        self._log.append(("append", value))
        deque.append(self, value)

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.append(value)

    def popleft(self) -> Any:
        self._log.append(("popleft",))
        return deque.popleft(self)

    def replace_last(self, value: Any) -> None:
        if self:
            self._log.append(("__setitem__", -1, value))
            self[-1] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Queue, (list(self),)
