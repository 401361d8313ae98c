"""torch's attention kernels."""

from __future__ import annotations

import torch
from torch.nn.functional import scaled_dot_product_attention

from rfx._frameworks import Attending, Backend, Raw, Size, older

from .._hooks import forward_mode, transformed

_HAS_VARLEN = not older(torch.__version__, "2.13") and torch.version.hip is None  # before, it had other arguments
if _HAS_VARLEN:
    from torch.nn.attention.varlen import varlen_attn
_CPU_TAKES_GROUPS = not older(torch.__version__, "2.13")  # its fused kernel reads grouped keys without a copy


def _with_a_positive_scale(q: Raw, scale: float) -> tuple[Raw, float]:
    """The fused kernels scale the -inf of a causal mask too."""
    return (q, scale) if scale > 0 else (q * scale, 1.0)


class TorchAttention(Backend):
    _has_generator = True

    def _attention(self, q: Raw, k: Raw, v: Raw, mask: Raw, how: Attending) -> Raw:
        # The fused kernels have no forward mode, and some fail on empty arrays.
        if forward_mode() or transformed() or any([self.decide(raw.numel() == 0) for raw in (q, v)]):
            return super()._attention(q, k, v, mask, how)
        grouped = _CPU_TAKES_GROUPS and q.is_cpu  # on CUDA, enable_gqa with a mask builds all scores
        if k.shape[1] != q.shape[1] and not grouped:
            k, v = [raw.repeat_interleave(q.shape[1] // raw.shape[1], 1) for raw in (k, v)]
        q, scale = _with_a_positive_scale(q, how.scale)
        return scaled_dot_product_attention(q, k, v, mask, how.dropout, how.causal, scale=scale, enable_gqa=grouped)

    def _weights(self, scores: Raw, dropout: float) -> Raw:
        return torch.nn.functional.dropout(scores.softmax(3), dropout)

    def _attends_to_rows(self, like: Raw, dtype: str, size: Size) -> bool:
        if not (_HAS_VARLEN and like.is_cuda) or dtype not in ("float16", "bfloat16") or size % 8 or size > 128:
            return False
        return not (forward_mode() or transformed()) and torch.cuda.get_device_capability(like.device)[0] >= 8

    def _attention_on_rows(
        self, rows: tuple[Raw, Raw, Raw], offsets: tuple[Raw, Raw], longest: tuple[Size, Size], how: Attending
    ) -> Raw:
        reach = -1 if how.window is None else min(how.window, 2**31) - 1
        q, k, v = [raw.contiguous() for raw in rows]
        window, grouped = (reach, 0 if how.causal else reach), k.shape[1] != q.shape[1]
        q, scale = _with_a_positive_scale(q, how.scale)
        return varlen_attn(q, k, v, *offsets, *longest, scale=scale, window_size=window, enable_gqa=grouped)
