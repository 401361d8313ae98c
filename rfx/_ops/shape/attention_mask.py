"""The way from a tokenizer's output to Tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._backends import backend_of
from ..._core.call import call_at
from ..._core.dim import Dim, full_dim, sized_dim
from ..._core.like import Like
from ..._core.structure import check_dims, describe
from ..._core.tensor import Tensor, take_in
from ..._core.tensor_dict import TensorDict
from ..math.reduce import reduce_sum
from ..packing.pack import masked_select
from .create import as_array, feature_dims

_OP = "from_attention_mask"


def from_attention_mask(raw: Any, mask: Any, *, batch: Dim | None = None, time_name: str = "time") -> Any:
    """Wrap an array `[B, T, F]` whose padding is given by a mask `[B, T]`, as a tokenizer returns it.

    The mask has any dtype, and is 1 or True for each token and 0 elsewhere. Any other value, as in an additive mask, is
    an error. The padding may be on either side or in between: the tokens move to the front. The Dims are those of
    `from_padded`. A dict of arrays, such as a tokenizer's whole output, gives a TensorDict.

    The data is copied once, unless its padding is on the right and the mask is on the host. To write results back to
    the tokenizer's own positions, give the mask to a `Packing` instead.

    >>> rfx.from_attention_mask([[0, 0, 7], [0, 8, 9]], [[0, 0, 1], [0, 1, 1]])
    Tensor[batch=2, time=[1,2]] int64 numpy:cpu
    [[7],
     [8, 9]]
    """
    mask, backend = take_in(_OP, as_array(_OP, mask))
    shape = backend.shape(mask)
    if len(shape) != 2:
        raise ValueError(f"{_OP}: the mask has the shape {shape}. Pass the padding mask, which is [batch, time].")
    batch = batch or full_dim("batch", shape[0], backend, True)
    dims = check_dims(_OP, [batch, full_dim("position", shape[1], backend, True)])
    if backend.decide(backend._equal(batch._extent, shape[0])) is False:
        raise ValueError(f"{_OP}: the mask has {shape[0]} rows, but the batch is {describe([batch])}. Pass one each.")
    given = Tensor(None, dims, raw_tensor=mask)
    at, tokens = call_at(_OP, [given]), given != 0
    plain = at.raw((given == 0) | (given == 1))
    at.require(plain, dims, "the mask holds a value other than 0 and 1", "Pass a mask that is 1 for each token.")
    arrays = [array for array in (raw.values() if isinstance(raw, Mapping) else [raw]) if backend_of(array)]
    data = next((there for there in [Like(_OP, array) for array in arrays] if there.device is not None), None)
    time = sized_dim(_OP, reduce_sum(tokens, axis=dims[1]), time_name, shape[1], data)
    values = tokens._view()
    on_the_right = values is not None and not (values[:, 1:] > values[:, :-1]).any()

    def wrap(what: str, array: Any) -> Tensor:
        array, holder = take_in(_OP, as_array(_OP, array))
        sizes = holder.shape(array)
        if len(sizes) < 2 or any(holder.decide(holder._equal(a, b)) is False for a, b in zip(sizes, shape)):
            raise ValueError(f"{_OP}: {what} has the shape {sizes}, but the mask {shape}. Pass [batch, time, ...].")
        features = feature_dims(sizes[2:])
        axes = (batch, time if on_the_right else dims[1], *features)
        x = Tensor(None, axes, raw_tensor=array, feature_dim=features[-1] if features else None)
        return x if on_the_right else masked_select(x, mask=tokens, dims=dims[1:], out_dim=time)[0]

    if isinstance(raw, Mapping):
        return TensorDict({key: wrap(f"the entry {key!r}", array) for key, array in raw.items()})
    return wrap("the array", raw)
