"""What a model of transformers hands to its layers in place of a mask with an entry for each pair of positions."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from .calls import ModelCall
from .rule import MaskFunction, rule_of

OP = 'attn_implementation="rfx"'
OTHERWISE = 'Use attn_implementation="eager" or "sdpa" for this.'
NO_GRAPH = f"{OP} reads the lengths of the sequences on the host. Compile without fullgraph=True."
_READS_IT = f"{OP}: this model computes with the attention mask itself, and rfx builds none. {OTHERWISE}"


class Mask:
    """The description of a mask ``[rows, 1, queries, keys]``, made once for each forward pass and kind of layer.

    It is no array, so a model that would add it to scores of its own fails, and does not attend to everything.
    """

    ndim = 4

    def __init__(self, function: MaskFunction, padding: torch.Tensor | None, arguments: dict[str, Any]) -> None:
        queries, keys, past = arguments["q_length"], arguments["kv_length"], int(arguments.get("q_offset", 0))
        self.shape = (arguments["batch_size"], 1, queries, keys)
        self.function, self.rule = function, rule_of(function)
        self.has_own_function = bool(arguments.get("use_vmap"))
        #: Whether the keys are at the positions of the queries.
        self.square = queries == keys and past == 0 and int(arguments.get("kv_offset", 0)) == 0
        #: ``[rows, queries]``: which tokens are no padding, if this is self-attention.
        self.valid = None
        if padding is not None:
            missing = max(past + queries - padding.shape[1], 0)
            self.valid = torch.nn.functional.pad(padding.bool(), (0, missing))[:, past : past + queries]
        #: The sequences as the last layer found them, after the keywords that it found them from.
        self.found: tuple[list[Any], Any] | None = None
        #: The call of the model that it is for. It is kept, since checkpointing runs the layers again afterwards.
        self.call: ModelCall | None = None
        # A static cache moves its offset in place, before the attention runs.
        self._arguments = arguments | {"q_offset": past, "kv_offset": int(arguments.get("kv_offset", 0))}
        self._padding = padding
        self._whole: list[torch.Tensor | None] = []

    def whole(self) -> torch.Tensor | None:
        """As bools, or None if each query sees every key."""
        from transformers.masking_utils import sdpa_mask

        if not self._whole:
            arguments: dict[str, Any] = self._arguments | {"allow_is_causal_skip": False}
            self._whole.append(sdpa_mask(mask_function=self.function, attention_mask=self._padding, **arguments))
        return self._whole[0]

    def at(self, rows: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The entries of a square mask at these indices, which broadcast."""
        rows, queries, keys = [index.to(self._arguments["device"]) for index in (rows, queries, keys)]
        seen = self.function(rows, rows.new_zeros(1, 1, 1, 1), queries, keys)
        return seen if self.valid is None else seen & self.valid[rows, keys]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_READS_IT)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_READS_IT)

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(_READS_IT)

    __getitem__ = __invert__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse
    __hash__ = object.__hash__


def make_mask(*, mask_function: MaskFunction, attention_mask: Any = None, **arguments: Any) -> Mask:
    """The mask function that is registered with transformers."""
    if isinstance(attention_mask, Mask):  # generate and some multimodal models make it ahead of the inner model
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"{OP}: the attention_mask has the shape {tuple(attention_mask.shape)}. Pass [rows, length], or "
            "[rows, 1, queries, keys]."
        )
    return Mask(mask_function, attention_mask, arguments)


def mask_of_flags(query: torch.Tensor, key: torch.Tensor, *, causal: bool, window: int | None) -> Mask:
    """For a layer that gets no mask."""
    from transformers import masking_utils as masks

    queries, keys = query.shape[2], key.shape[2]
    if (causal or window is not None) and queries not in (1, keys):
        raise ValueError(f"{OP}: no mask says where the {queries} queries lie among the {keys} keys. {OTHERWISE}")
    if window is None:
        function = masks.causal_mask_function if causal else masks.bidirectional_mask_function
    elif causal:
        function = masks.sliding_window_causal_mask_function(window)
    else:
        function = masks.sliding_window_bidirectional_mask_function(window - 1)
    sizes = {"batch_size": len(query), "q_length": queries, "kv_length": keys, "q_offset": max(keys - queries, 0)}
    sees_all = not causal and window is None
    return Mask(function, None, sizes | {"device": query.device, "allow_is_bidirectional_skip": sees_all})
