"""Tiny random models of transformers."""

import torch
import transformers

HOLD = ["llama", "qwen3", "gpt2", "bert", "xlm-roberta"]
MIX = ["distilbert", "modernbert", "mpnet", "deberta-v2", "albert", "bloom", "mamba"]
CAUSAL = {"llama", "qwen3", "gpt2", "gpt_neo", "mistral", "mixtral", "llama4_text", "phi3", "bloom", "mamba"}

_SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_MORE = {"intermediate_size": 32, "max_position_embeddings": 32, "pad_token_id": 1}
_OWN = {
    "llama": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
    "mistral": {"num_key_value_heads": 1},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 4},
    "llama4_text": {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3},
}


def tiny(family, auto=None, config=(), **options):
    """A causal language model, or an encoder without a head. `options` go to `from_config`."""
    settings = _SIZES | _MORE | {"bos_token_id": 2, "eos_token_id": 3} | _OWN.get(family, {}) | dict(config)
    auto = auto or (transformers.AutoModelForCausalLM if family in CAUSAL else transformers.AutoModel)
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(family, **settings), **options).eval()


def _by_offsets(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **_):
    """What transformers asks of flash attention: the rows end to end, cut at the offsets. NaN where none reaches."""
    shape = query.transpose(1, 2).shape
    query, key, value = (x.transpose(0, 1).flatten(1, 2) for x in (query, key, value))
    output = torch.full_like(query, torch.nan)
    assert torch.equal(cu_seq_lens_q, cu_seq_lens_k) and cu_seq_lens_q.dtype == torch.int32
    for start, end in zip(cu_seq_lens_q[:-1], cu_seq_lens_q[1:]):
        assert end - start <= max_length_q == max_length_k
        parts = (x[:, start:end] for x in (query, key, value))
        output[:, start:end] = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
    return output.transpose(0, 1).reshape(shape), None


transformers.AttentionInterface.register("by_offsets", _by_offsets)
