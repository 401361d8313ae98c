"""DPO teaches a tiny language model to prefer counting on. It needs transformers, and downloads nothing:

python examples/dpo.py
"""

from __future__ import annotations

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rfx
import rfx_torch
from rfx.data import collate

EOS = 10  # the other tokens are the digits


def log_prob(model: torch.nn.Module, pairs: rfx.TensorDict, key: str) -> rfx.Tensor:
    """That of each answer under ``key``, given its prompt. The model sees one row without padding."""
    prompts, answers = pairs["prompt"], pairs[key]
    tokens, time = rfx.concat((prompts, prompts.dims[1]), (answers, answers.dims[1]))
    packing, vocab = rfx.Packing(tokens.dims), rfx.Dim(model.config.vocab_size, name="vocab")
    logits = model(**rfx_torch.transformers_inputs({"input_ids": tokens})).logits[0]
    scores = rfx.log_softmax(rfx.convert_to_tensor(logits.float(), dims=[packing.dim, vocab]), axis=vocab)
    following = packing.pack(rfx.shift_left(tokens, axis=time, pad_value=0))
    scores = rfx.shift_right(rfx.gather(scores, indices=following, axis=vocab), axis=packing, pad_value=0)
    return rfx.reduce_sum(scores, axis=packing, mask=rfx.range_over_dim(time) >= prompts.dims[1].get_size_tensor())


def rewards(model: torch.nn.Module, reference: torch.nn.Module, pairs: rfx.TensorDict, beta: float = 0.1) -> list:
    """DPO's implicit rewards of the chosen and of the rejected answers."""
    with torch.no_grad():
        before = {key: log_prob(reference, pairs, key) for key in ("chosen", "rejected")}
    return [beta * (log_prob(model, pairs, key) - before[key]) for key in before]


def loss(chosen: rfx.Tensor, rejected: rfx.Tensor) -> torch.Tensor:
    """DPO's formula."""
    return rfx.reduce_mean(-rfx.log_sigmoid(chosen - rejected), axis=chosen.dims).raw_tensor


def pair(draw: random.Random) -> dict[str, list[int]]:
    """The chosen answer counts on from the prompt, and the rejected one is any digits."""
    prompt = draw.choices(range(10), k=draw.randint(1, 6))
    chosen = [(prompt[-1] + step) % 10 for step in range(1, draw.randint(3, 12))]
    return {
        "prompt": prompt,
        "chosen": [*chosen, EOS],
        "rejected": [*draw.choices(range(10), k=draw.randint(2, 11)), EOS],
    }


def tiny_model() -> torch.nn.Module:
    rfx_torch.register_attention()
    config = AutoConfig.for_model(
        "gpt2", vocab_size=EOS + 1, bos_token_id=EOS, eos_token_id=EOS, n_embd=32, n_layer=1, n_head=2
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation="rfx").eval()  # DPO wants no dropout


def train(steps: int = 100, pairs_a_step: int = 32) -> list[float]:
    """Returns the mean reward of the chosen answers of each step. Each pair is new to the model."""
    torch.manual_seed(0)
    model, draw, history = tiny_model(), random.Random(0), []
    rfx_torch.assert_packing_safe(model)
    reference, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        chosen, rejected = rewards(model, reference, collate([pair(draw) for _ in range(pairs_a_step)]).to("torch"))
        loss(chosen, rejected).backward()
        optimizer.step()
        optimizer.zero_grad()
        means = [rfx.reduce_mean(x, axis=x.dims).item() for x in (chosen, rejected, chosen > rejected)]
        history.append(means[0])
        if step % 20 == 0 or step == steps - 1:
            print("step {:2}: reward {:5.2f} chosen, {:5.2f} rejected; {:4.0%} in the right order".format(step, *means))
    return history


if __name__ == "__main__":
    train()
