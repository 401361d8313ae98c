"""Run a pretrained sentence encoder without padding, and race it against padded batches:

    python examples/packed_encoder.py

Needs transformers, which downloads the model. The text is Python's own manual.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModel, AutoTokenizer

import rfx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def attend_per_sequence(
    module: Any, *qkv_and_mask: Any, cu_seqlens: torch.Tensor, scaling: float, dropout: float, **_: Any
) -> tuple[torch.Tensor, None]:
    """Attention on ``[1, heads, packed, size]``, one sentence at a time: no ``[packed, packed]`` mask is needed."""
    lengths = cu_seqlens.diff().tolist()
    sentences = zip(*(x.split(lengths, dim=2) for x in qkv_and_mask[:3]))
    outputs = [scaled_dot_product_attention(*qkv, scale=scaling, dropout_p=dropout) for qkv in sentences]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register("per_sequence", attend_per_sequence)


def embed_packed(model: Any, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The mean of each sentence's hidden states, for a model loaded with ``attn_implementation="per_sequence"``."""
    ids = rfx.from_attention_mask(encoded["input_ids"], encoded["attention_mask"])
    packing = rfx.Packing(ids.dims)
    states = model(
        input_ids=packing.pack(ids).raw_tensor[None],
        position_ids=packing.position_ids.raw_tensor[None],
        cu_seqlens=packing.cu_seqlens,
    ).last_hidden_state[0]
    states = rfx.convert_to_tensor(states, dims=[packing.dim, rfx.Dim(model.config.hidden_size, name="hidden")])
    return packing.reduce(states, mode="mean").raw_tensor


def embed_padded(model: Any, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
    mask = encoded["attention_mask"][..., None]
    return (model(**encoded).last_hidden_state * mask).sum(1) / mask.sum(1)


def paragraphs(count: int) -> list[str]:
    texts = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return random.Random(0).sample([text for text in texts if text], count)


def main(count: int = 512) -> None:
    tokenizer, plain = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    packed = AutoModel.from_pretrained(MODEL, attn_implementation="per_sequence")
    encode = partial(tokenizer, padding=True, truncation=True, max_length=256, return_tensors="pt")
    shuffled = paragraphs(count)
    runs = {
        "padded, shuffled": (partial(embed_padded, plain), shuffled),
        "padded, sorted": (
            partial(embed_padded, plain),
            sorted(shuffled, key=lambda text: encode(text).input_ids.numel()),
        ),
        "packed, shuffled": (partial(embed_packed, packed), shuffled),
    }
    seconds, positions, results = Counter(), Counter(), {name: [] for name in runs}
    with torch.inference_mode():
        for embed, _ in runs.values():
            embed(encode(shuffled[:2]))  # warm up
        for start in range(0, count, 32):  # they take turns, so that a busy machine slows all three alike
            for name, (embed, texts) in runs.items():
                encoded, began = encode(texts[start : start + 32]), time.perf_counter()
                results[name].append(embed(encoded))
                seconds[name] += time.perf_counter() - began
                positions[name] += int(encoded.attention_mask.sum()) if "packed" in name else encoded.input_ids.numel()

    print(f"{count} paragraphs in batches of 32, on {torch.get_num_threads()} threads")
    for name in runs:
        padding = 1 - positions["packed, shuffled"] / positions[name]
        speedup = seconds["padded, shuffled"] / seconds[name]
        print(f"{name:16} {padding:4.0%} padding {seconds[name]:6.2f} s {speedup:5.2f}x")
    difference = torch.cat(results["packed, shuffled"]) - torch.cat(results["padded, shuffled"])
    print(f"largest difference: {difference.abs().max():.1e}")


if __name__ == "__main__":
    main()
