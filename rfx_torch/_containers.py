"""Tensor and TensorDict as nodes of torch's pytrees. The leaves are their arrays; Dims and ``meta`` stay as they are.

rfx imports this package when it first meets an array of torch's, so a Tensor that holds one is always a node.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from rfx import Tensor, TensorDict
from rfx._frameworks import refilled

_NOT_EXPORTED = (
    "torch.export: an exported program cannot take or return a Tensor with dynamic Dims, since it would keep the "
    "example's lengths. Pass the raw array and the lengths, and wrap them inside with rfx.from_padded."
)


def _in_an_export(raw: Any) -> bool:
    return isinstance(raw, FakeTensor) or torch.compiler.is_exporting()  # it makes its inputs fake before it says so


def _flatten_tensor(x: Tensor) -> tuple[list[Any], Any]:
    exported = None if all([dim._static for dim in x._dims]) else _in_an_export(x._raw)  # static Dims may cross
    return [x.raw_tensor], (x._name, x._dims, x._sparse, x._feature, exported)


def _flatten_tensor_with_keys(x: Tensor) -> tuple[list[Any], Any]:
    (raw,), context = _flatten_tensor(x)
    return [(pytree.GetAttrKey("raw_tensor"), raw)], context


def _unflatten_tensor(leaves: Iterable[Any], context: Any) -> Tensor:
    (raw,), (name, dims, sparse, feature, exported) = leaves, context
    if isinstance(raw, torch.Tensor) and exported is not None and exported != _in_an_export(raw):
        raise TypeError(_NOT_EXPORTED)
    return refilled(raw, name, dims, sparse, feature)


def _flatten_batch(batch: TensorDict) -> tuple[list[Any], Any]:
    entries, recorded, meta = batch._entries, batch._recorded, batch._meta
    meta = {**meta, **dict.fromkeys(recorded)} if recorded else meta
    return [*entries.values(), *recorded.values()], (tuple(entries), tuple(recorded), meta)


def _flatten_batch_with_keys(batch: TensorDict) -> tuple[list[Any], Any]:
    children, context = _flatten_batch(batch)
    return [(pytree.MappingKey(key), child) for key, child in zip(context[0] + context[1], children)], context


def _unflatten_batch(children: Iterable[Any], context: Any) -> TensorDict:
    values, (keys, recorded, meta) = list(children), context
    batch = TensorDict(meta=meta)
    batch._recorded = dict(zip(recorded, values[len(keys) :]))
    batch._entries.update(zip(keys, values))  # unchecked: a map that takes Tensors as its leaves may return anything
    return batch


pytree.register_pytree_node(Tensor, _flatten_tensor, _unflatten_tensor, flatten_with_keys_fn=_flatten_tensor_with_keys)
pytree.register_pytree_node(TensorDict, _flatten_batch, _unflatten_batch, flatten_with_keys_fn=_flatten_batch_with_keys)
