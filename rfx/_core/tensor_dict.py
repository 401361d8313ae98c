"""TensorDict: the Tensors of one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from .._backends import Backend, Raw, backend_named
from .._backends.registry import is_torch_device
from . import upward
from .dim import Dim, full_dim, sized_dim, trusted_dim
from .rebuild import rebuilder
from .tensor import Tensor, check_tensor, make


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


class TensorDict(Mapping[str, Tensor]):
    """An immutable mapping of Tensors that share Dims. ``meta`` holds whatever else belongs to the batch.

    >>> tokens = rfx.from_list([[5, 6], [7]])
    >>> batch = TensorDict({"tokens": tokens, "odd": tokens % 2}, meta={"epoch": 1}).to("torch")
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
        **more: Tensor,
    ) -> None:
        self._entries = dict(entries, **more)
        if meta is None:
            meta = entries._meta if isinstance(entries, TensorDict) else {}
        self._meta: Mapping[str, Any] = meta if isinstance(meta, Withheld) else dict(meta)
        for key, x in self._entries.items():
            check_tensor("TensorDict", f"the entry {key!r}", x)

    @property
    def meta(self) -> Mapping[str, Any]:
        return self._meta if isinstance(self._meta, Withheld) else MappingProxyType(self._meta)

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

    def to(self, backend: Any = None, device: Any = None, *, non_blocking: bool = False) -> TensorDict:
        """Move all entries, and the sizes of their Dims, to ``"numpy"``, ``"torch"`` or ``"tf"``, and to a device.

        A device alone, as torch's ``to`` takes it, moves them to torch there. Dynamic Dims are replaced by new ones,
        which the entries share as before. No gradient crosses frameworks. With ``non_blocking``, pinned memory is read
        after the call has returned, so leave it as it is until then.
        """
        if backend is None or (device is None and is_torch_device(backend)):
            backend, device = "torch", device if backend is None else backend
        target = backend_named(backend)

        def move(x: Tensor) -> Raw:
            raw = x._raw if x._backend is target else target.convert(x._backend.to_numpy(x._raw), None)
            if device is None:
                return raw
            return target._send(raw, device) if non_blocking else target.to_device(raw, device)

        return self._rebuilt(target, move)

    def pin_memory(self) -> TensorDict:
        """The batch with its torch arrays in pinned memory. torch's DataLoader calls this."""
        return self._rebuilt(None, lambda x: x._backend.pin_memory(x._raw))

    def _rebuilt(self, backend: Backend | None, move: Callable[[Tensor], Raw]) -> TensorDict:
        def new_dim(dim: Dim, size: Tensor | None) -> Dim:
            if dim._size is None or size is None:
                return dim if dim._static else full_dim(dim._name, dim._extent, backend or dim._backend, dim._capped)
            arrives = dim._size._view() is None and size._view() is not None
            if dim._capped and arrives:  # its check may have been dropped
                return sized_dim("TensorDict.to", size, dim._name, dim._extent)
            return trusted_dim(dim._name, size, dim._extent, dim._capped)

        rebuild = rebuilder(new_dim, lambda x, dims: make(move(x), dims, backend or x._backend, x._dtype))
        return TensorDict({key: rebuild(x) for key, x in self._entries.items()}, meta=self._meta)
