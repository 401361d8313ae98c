"""register_attention."""

from __future__ import annotations

import torch

from .forward import attend
from .mask import NO_GRAPH, make_mask


def register_attention() -> None:
    """Add `attn_implementation="rfx"` to transformers: attention within each sequence of a packed row.

    Pass that name when you load a model, or to `model.set_attn_implementation`. Each sequence gets the values and
    gradients that it has alone. No mask over the whole row is built, so memory grows linearly with the row's length.
    This call imports transformers, and may be repeated.

    **The sequences** are those of `cu_seq_lens_q`, which `transformers_inputs` gives, or else of `seq_idx`, with or
    without an `attention_mask`. An image encoder is not divided by them. Without either, the `position_ids` of a row's
    tokens decide, apart from those of padding:

    | `position_ids` | Without an `attention_mask` | With a 2-D one |
    |---|---|---|
    | count up, and start again from their lowest, as with `DataCollatorWithFlattening` | packed sequences | an error |
    | never fall, such as `[0, 0, 1, 1, 2]` or `[0, 1, 5]` | one sequence | one sequence |
    | any others | an error | an error |

    But where transformers divides a row itself, that holds: in most models, if there is neither a mask nor a cache, a
    sequence starts wherever a position is not the previous one plus 1.

    Some models, such as ModernBERT, do not pass their `position_ids` to the attention, and none passes its cache. So a
    model gets two forward hooks for as long as it uses `"rfx"`. To add them, this call wraps
    `PreTrainedModel.get_correct_attn_implementation`. The `forward` of such a model's class is wrapped too, so that
    calling it directly gives the same result.

    **Padded batches** and `generate` still work, with the padding on either side. The results at a causal model's
    padded positions differ from those of sdpa.

    `rfx.attention` computes causal and bidirectional attention, with grouped keys, sliding windows, chunks, dropout and
    the model's own scale. The direction and the window are those of the model's mask. A layer that gets no mask goes by
    the keywords `is_causal` and `sliding_window`, or by its own `is_causal`. Gradient checkpointing and autocast work,
    and so do `torch.func.grad` and `vmap`, over the tokens and the padding but not over the positions or the offsets.
    `torch.compile` leaves the attention out of its graphs, so `fullgraph=True` is an error. On a GPU, torch's kernel
    for packed rows needs 16-bit floats and no attention dropout. Without it, the sequences are padded to the longest
    one.

    These are computed with an explicit mask, in packed rows with one for each sequence:

    - a soft cap (Gemma 2), sinks (gpt-oss), a position bias (T5), and blocks of tokens that see each other;
    - a cache, as in `generate`, cross-attention, an encoder's padded batch, and an `attention_mask` with holes;
    - a 4-D mask, of bools or of floats to add. `position_ids` do not divide its rows, but `cu_seq_lens_q` does.

    These are a ValueError:

    - `output_attentions=True` (GPT-2 withholds it, and returns no weights), and any other keyword that reaches the
      attention, is not None and is not known to be harmless;
    - an `is_causal` or `sliding_window` keyword that contradicts the model's mask;
    - packed rows with a static or filled cache, or with a model's own `or_mask_function` or `and_mask_function`, such
      as Gemma 3's for image tokens. Padded batches work with both;
    - continuing from a cache that packed rows have filled;
    - packed rows in a model none of whose layers attends by sequence, such as DeBERTa-v2;
    - cross-attention that gets the offsets of packed rows. One that gets none, as in GPT-2, sees its row's keys;
    - a model that computes with the mask itself, such as BLOOM, MPT or MPNet. Some raise an AttributeError with the
      same message.

    Layers other than attention can still mix sequences, so check a model with `assert_packing_safe`.

    >>> import torch, rfx_torch
    >>> from transformers import AutoConfig, AutoModel
    >>> rfx_torch.register_attention()
    >>> config = AutoConfig.for_model("gpt2", vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    >>> model = AutoModel.from_config(config, attn_implementation="rfx").eval()
    >>> batch = rfx.data.collate([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> packed = model(**rfx_torch.transformers_inputs(batch))[0]
    >>> torch.allclose(packed[:, 3:], model(torch.tensor([[8, 9]]))[0], atol=1e-5)
    True
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from .hooks import hook_models_that_choose_rfx

    AttentionInterface.register("rfx", torch.compiler.disable(attend, reason=NO_GRAPH))
    # An implementation without a mask function gets no mask at all, not even that of the padding.
    AttentionMaskInterface.register("rfx", torch.compiler.disable(make_mask, reason=NO_GRAPH))
    hook_models_that_choose_rfx()
