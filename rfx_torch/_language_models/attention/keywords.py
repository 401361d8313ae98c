"""The keywords that reach a layer's attention. A model passes on all that it got, so most are not meant for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .mask import OP, OTHERWISE
from .rule import Rule
from .sequences import BOUNDARIES

_TAKE_EFFECT = {*BOUNDARIES, "is_causal", "sliding_window", "softcap", "s_aux", "position_bias"}

# fmt: off
_HARMLESS = {
    # For the model's outputs and its loss
    "labels", "logits_to_keep", "num_items_in_batch", "output_hidden_states", "output_router_logits", "return_dict",
    "shift_labels",
    # Already part of the queries, the keys or the mask
    "cache_position", "position_embeddings", "token_type_ids", "mm_token_type_ids", "use_cache",
    # Hints for flash attention's kernels
    "deterministic", "max_length_k", "max_length_q",
}
# fmt: on


def checked_keywords(module: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that take effect. None stands for an option that is off, whatever its name."""
    keywords = {name: value for name, value in given.items() if value is not None and name not in _HARMLESS}
    if keywords.pop("output_attentions", False):
        raise ValueError(f'{OP}: output_attentions needs the weight of every pair. Use attn_implementation="eager".')
    if unknown := sorted(keywords.keys() - _TAKE_EFFECT):
        raise ValueError(
            f"{OP}: {type(module).__name__} passes {', '.join(unknown)} to its attention. rfx does not know what that "
            f"means, and it could change the result. If it is in your batch, leave it out. {OTHERWISE}"
        )
    if _encodes_images(module):  # a multimodal model passes the boundaries of its text to the image encoder too
        return {name: value for name, value in keywords.items() if name not in BOUNDARIES}
    return keywords


def _encodes_images(module: Any) -> bool:
    """The sizes do not tell, since an image may have as many patches as a row has tokens."""
    config = getattr(module, "config", None)
    return hasattr(config, "patch_size") and not hasattr(config, "vocab_size")


def check_agreement(keywords: Mapping[str, Any], rule: Rule, keys: int) -> None:
    """Eager attention goes by the mask and flash attention by the keywords, so neither is right if they differ."""
    if not rule.complete:
        return
    if keywords.get("is_causal", rule.causal) != rule.causal:
        kind = "causal" if rule.causal else "bidirectional"
        raise ValueError(
            f"{OP}: is_causal is {keywords['is_causal']}, but the model has made a {kind} mask. Leave the keyword out, "
            "and choose the direction in the model's config."
        )
    if "sliding_window" in keywords and min(keywords["sliding_window"], keys) != min(rule.window or keys, keys):
        raise ValueError(
            f"{OP}: sliding_window is {keywords['sliding_window']}, but the window in the model's mask is "
            f"{rule.window}. {OTHERWISE}"
        )
