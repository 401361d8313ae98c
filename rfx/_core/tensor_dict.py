"""TensorDict: the Tensors of one batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from . import upward
from .fields import is_shared, with_fields
from .tensor import Tensor, check_tensor
from .transfer import mover, replacer


class Withheld(Mapping[str, Any]):
    """The ``meta`` of an argument inside a compiled function. It can be passed on, but not read."""

    def __init__(self, number: int | None) -> None:
        self.number = number

    def _refuse(self, *_: Any) -> Any:
        raise TypeError(
            "TensorDict: meta changes with each batch, so a compiled function cannot read it. "
            "Pass the value as an argument of its own: as an array, if it should not cause a new trace."
        )

    __getitem__ = __iter__ = __len__ = _refuse


class _Sealed:
    """``meta`` as a field that nobody looks into, so that mixed precision does not round the times or ids in it."""

    def __init__(self, meta: Mapping[str, Any]) -> None:
        self.meta = meta


@with_fields("_entries", "_sealed", "_recorded")
class TensorDict(Mapping[str, Tensor]):
    """The Tensors of one batch, as an immutable mapping that moves them and their shared Dims together.

    Give the entries as to `dict`, and whatever else belongs to the batch as `meta`. `keys`, `values`, `items` and `get`
    work as for any mapping.

    >>> tokens = rfx.from_list([[5, 6], [7]])
    >>> batch = rfx.TensorDict({"tokens": tokens, "odd": tokens % 2}, meta={"epoch": 1}).to("torch")
    >>> batch["tokens"].dims == batch["odd"].dims, batch["odd"].raw_tensor.dtype, batch.meta["epoch"]
    (True, torch.int64, 1)
    """

    __slots__ = ("_entries", "_meta")
    _meta: Any  # a dict, or Withheld inside a compiled function

    def __init__(
        self,
        entries: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = (),
        /,
        *,
        meta: Mapping[str, Any] | None = None,
        _entries: Mapping[str, Tensor] | None = None,  # `dataclasses.replace` passes these three
        _sealed: _Sealed | None = None,
        _recorded: Mapping[str, Any] | None = None,
        **more: Tensor,
    ) -> None:
        self._entries = dict(entries if _entries is None else _entries, **more)
        if meta is None and _sealed is not None:
            meta = {**_sealed.meta, **_recorded} if _recorded else _sealed.meta
        elif meta is None:
            meta = entries._meta if isinstance(entries, TensorDict) else {}
        self._meta: Mapping[str, Any] = meta if isinstance(meta, Withheld) else dict(meta)
        for key, x in self._entries.items():
            check_tensor("TensorDict", f"the entry {key!r}", x)

    @property
    def meta(self) -> Mapping[str, Any]:
        """A read-only mapping of what is not a Tensor, such as texts and the epoch.

        It passes through a compiled function, but reading it inside one is a TypeError.
        """
        return self._meta if isinstance(self._meta, Withheld) else MappingProxyType(self._meta)

    @property
    def _sealed(self) -> _Sealed:
        return _Sealed(self._meta)

    @_sealed.setter
    def _sealed(self, sealed: _Sealed) -> None:
        self._meta = sealed.meta

    @property
    def _recorded(self) -> dict[str, Any]:
        """The values of ``meta`` that have a gradient, such as a side loss. FSDP and DDP must see those."""
        if isinstance(self._meta, Withheld):
            return {}
        raws = {key: value._raw if isinstance(value, Tensor) else value for key, value in self._meta.items()}
        return {key: self._meta[key] for key, raw in raws.items() if getattr(raw, "requires_grad", None) is True}

    @_recorded.setter
    def _recorded(self, values: dict[str, Any]) -> None:
        if values:
            self._meta = {**self._meta, **values}

    def __getitem__(self, key: str) -> Tensor:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return "TensorDict(" + "".join(f"\n  {key!r}: {upward.header(x)}" for key, x in self.items()) + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        return upward.store_tensor_dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorDict:
        if is_shared(self._entries, memo):
            return TensorDict(self)
        return TensorDict(copy.deepcopy(self._entries, memo), meta=copy.deepcopy(self._meta, memo))

    def to(self, backend: Any = None, device: Any = None, *, non_blocking: bool = False) -> TensorDict:
        """The batch on the backend `"numpy"`, `"torch"`, `"tf"` or `"jax"`, and on a device.

        A device alone, as in `to("cuda")`, means torch. For JAX, `device` is a name such as `"gpu:1"`, a device or a
        sharding. The entries get new dynamic Dims, which they share as they did the old ones. No gradient crosses from
        one framework to another. To change a dtype, use `cast`. Moving float64 to an Apple GPU, which has none, is a
        TypeError.

        An upload to CUDA is first copied to pinned memory, so it does not wait for the device, and you may overwrite
        its source at once. If the source is pinned already, `non_blocking=True` saves that copy, and you must then
        leave it unchanged until the upload is done. An array of more than 256 MiB that is not pinned is uploaded
        directly, which may wait.
        """
        return self._mapped(mover("TensorDict.to", backend, device, non_blocking))

    def pin_memory(self) -> TensorDict:
        """The batch with its torch arrays in pinned memory. torch's DataLoader calls this."""
        return self._mapped(replacer("TensorDict.pin_memory", None, lambda x: x._backend.pin_memory(x._raw)))

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> TensorDict:
        return TensorDict({key: function(x) for key, x in self._entries.items()}, meta=self._meta)
