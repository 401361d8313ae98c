"""GRPO teaches a tiny language model to go on counting. It needs transformers, and downloads nothing:

python examples/grpo.py
"""

from __future__ import annotations

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rfx
import rfx_torch

EOS, LONGEST = 10, 12  # the other tokens are the digits


def generate(model: torch.nn.Module, prompts: rfx.Tensor) -> rfx.Tensor:
    """A completion for each prompt, up to and with its first EOS."""
    ids, mask = rfx.to_attention_mask(prompts, side="left", pad_value=EOS)
    ids = model.generate(ids, attention_mask=mask, do_sample=True, max_new_tokens=LONGEST)[:, ids.shape[1] :]
    step = rfx.Dim(ids.shape[1], name="step")
    tokens = rfx.convert_to_tensor(ids, dims=[prompts.dims[0], step])
    ended = rfx.cumsum(rfx.shift_right(tokens == EOS, axis=step, pad_value=False), axis=step) > 0
    return rfx.masked_select(tokens, mask=~ended, dims=[step])[0]


def score(prompts: rfx.Tensor, completions: rfx.Tensor) -> rfx.Tensor:
    """From 0 to 1, by how many tokens are one more than the token before."""
    time = completions.dims[1]
    before = rfx.shift_right(completions, axis=time, pad_value=rfx.last(prompts, axis=prompts.dims[1]))
    return rfx.reduce_sum(completions == (before + 1) % 10, axis=time) / LONGEST


def advantages(rewards: rfx.Tensor, group_size: int) -> rfx.Tensor:
    """Each reward against the others of its prompt, whose completions follow each other."""
    (batch,) = rewards.dims
    dims = [rfx.Dim(batch.get_dim_value() // group_size, name="prompt"), rfx.Dim(group_size, name="group")]
    rewards = rfx.split_dims(rewards, axis=batch, dims=dims)
    mean, variance = rfx.moments(rewards, axis=dims[1], correction=1)
    flat, merged = rfx.merge_dims((rewards - mean) / (rfx.sqrt(variance) + 1e-4), dims=dims)
    return rfx.replace_dim(flat, in_dim=merged, out_dim=batch)[0]


def log_probs(model: torch.nn.Module, batch: dict[str, rfx.Tensor]) -> rfx.Tensor:
    """Those of the completions' tokens. The model sees one row without padding, and gives logits for these alone."""
    prompts, completions = batch["prompts"], batch["completions"]
    tokens, time = rfx.concat((prompts, prompts.dims[1]), (completions, completions.dims[1]))
    every, scored = rfx.Packing(tokens.dims), rfx.Packing(completions.dims)
    places, start = every.pad(rfx.range_over_dim(every.dim)), prompts.dims[1].get_size_tensor() - 1
    places, _ = rfx.slice(places, axis=time, start=start, end=-1, out_dim=completions.dims[1])  # each predicts the next
    inputs = rfx_torch.transformers_inputs({"input_ids": tokens})
    logits = model(**inputs, logits_to_keep=scored.pack(places).raw_tensor).logits[0]
    losses = torch.nn.functional.cross_entropy(logits.float(), scored.pack(completions).raw_tensor, reduction="none")
    return scored.pad(rfx.convert_to_tensor(-losses, dims=[scored.dim]))


def losses(new: rfx.Tensor, batch: dict[str, rfx.Tensor], epsilon: float = 0.2, beta: float = 0.04) -> rfx.Tensor:
    """GRPO's formula: for each completion, the mean over its tokens."""
    ratio, gap = rfx.exp(new - batch["old"]), batch["reference"] - new
    clipped = rfx.clip_by_value(ratio, 1 - epsilon, 1 + epsilon)
    gain = rfx.minimum(ratio * batch["advantages"], clipped * batch["advantages"])
    return rfx.reduce_mean(beta * (rfx.exp(gap) - gap - 1) - gain, axis=new.dims[1])


def accumulate(model: torch.nn.Module, batch: dict[str, rfx.Tensor], tokens: int) -> float:
    """Take the gradient of the mean loss in micro-batches, whose completions have at most so many tokens in all."""
    axis, total = batch["prompts"].dims[0], 0.0
    for part in rfx.split_batch(batch, axis=axis, packed_batch_size={"completions": tokens}):
        each = losses(log_probs(model, part), part)
        loss = rfx.reduce_sum(each, axis=each.dims) / axis.get_dim_value()
        loss.raw_tensor.backward()
        total += loss.item()
    return total


def tiny_model() -> torch.nn.Module:
    rfx_torch.register_attention()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=EOS + 1, eos_token_id=EOS, pad_token_id=EOS, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="rfx")


def train(steps: int = 60, prompts_a_step: int = 16, group_size: int = 8) -> list[float]:
    """Returns the mean reward of each step."""
    torch.manual_seed(0)
    model, draw, history = tiny_model(), random.Random(0), []
    rfx_torch.assert_packing_safe(model)
    reference, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        asked = [draw.choices(range(10), k=draw.randint(1, 6)) for _ in range(prompts_a_step)]
        prompts = rfx.from_list([prompt for prompt in asked for _ in range(group_size)]).to("torch")
        completions = generate(model, prompts)
        rewards = score(prompts, completions)
        batch = {"prompts": prompts, "completions": completions, "advantages": advantages(rewards, group_size)}
        with torch.no_grad():
            batch |= {"old": log_probs(model, batch), "reference": log_probs(reference, batch)}
        for _ in range(2):  # the second pass is where the clipping matters
            accumulate(model, batch, tokens=512)
            optimizer.step()
            optimizer.zero_grad()
        history.append(rfx.reduce_mean(rewards, axis=rewards.dims).item())
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step:2}: reward {history[-1]:.2f}   {asked[0]} -> {completions.to_list()[0]}")
    return history


if __name__ == "__main__":
    train()
