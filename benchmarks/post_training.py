"""The calls of preference and reinforcement training, and a whole update of GRPO, on torch."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import rfx

from .race import Rival

DISCOUNT, TOLERANCE = 0.99, 1e-4


def _episodes():
    """64 episodes of up to 4,096 steps. As in the everyday calls, each side has what follows from the lengths."""
    torch.manual_seed(0)
    lengths = torch.linspace(410, 4096, 64).long()[torch.randperm(64)]
    valid = torch.arange(4096) < lengths[:, None]
    b = SimpleNamespace(lengths=lengths, valid=valid, ones=valid.float(), raw=torch.randn(64, 4096) * valid)
    b.chosen, b.ids = torch.rand(64, 4096) < 0.7, (torch.arange(4096) // 512 + 1) * valid
    b.x = rfx.from_padded(b.raw, lengths)
    b.time, b.packing = b.x.dims[1], rfx.Packing(b.x.dims)
    b.mask, b.packed = rfx.convert_to_tensor(b.chosen, dims=b.x.dims), b.packing.pack(b.x)
    b.rows = rfx.convert_to_tensor(b.raw, dims=[rfx.Dim(64, name="row"), rfx.Dim(4096, name="position")])
    return b


def _returns_by_loop(b):
    total, returns = 0, []
    for rewards in reversed((b.raw * b.ones).unbind(1)):
        returns.append(total := rewards + DISCOUNT * total)
    return torch.stack(returns[::-1], 1)


def _packed_returns(b):
    return b.packing.pad(rfx.cumsum(b.packed, axis=b.packing, reverse=True, discount=DISCOUNT))


def _mean(b):
    mask = b.chosen * b.ones
    return (b.raw * mask).sum(1) / mask.sum(1).clamp(min=1)


def _variance(b):
    mask = b.chosen * b.ones
    count = mask.sum()
    return ((b.raw - (b.raw * mask).sum() / count).square() * mask).sum() / (count - 1)


def _log_softmax(b):
    left_out = ~(b.chosen & b.valid)
    return b.raw.masked_fill(left_out, -torch.inf).log_softmax(1).masked_fill(left_out, 0)


def _pad_on_the_left(b):
    steps = torch.arange(4096) - (4096 - b.lengths[:, None])
    mask = steps >= 0
    return b.raw.gather(1, steps.clamp(min=0)) * mask, mask.long()


def _sums_by_segment(b):
    counts = b.ids.amax(1)
    sums = b.raw.new_zeros(len(counts), int(counts.max()) + 1).scatter_add_(1, b.ids, b.raw)[:, 1:]
    return sums[torch.arange(sums.shape[1]) < counts[:, None]]


#: For each job, rfx's call and the hand-written one.
CALLS = {
    "discounted returns": (lambda b: rfx.cumsum(b.x, axis=b.time, reverse=True, discount=DISCOUNT), _returns_by_loop),
    "packed returns": (_packed_returns, _returns_by_loop),
    "mean with a mask": (lambda b: rfx.reduce_mean(b.x, axis=b.time, mask=b.mask), _mean),
    "variance with a mask": (lambda b: rfx.moments(b.x, axis=b.x.dims, mask=b.mask, correction=1)[1], _variance),
    "log_softmax with a mask": (lambda b: rfx.log_softmax(b.x, axis=b.time, mask=b.mask), _log_softmax),
    "log_sigmoid": (lambda b: rfx.log_sigmoid(b.x), lambda b: functional.logsigmoid(b.raw)),
    "softplus": (lambda b: rfx.softplus(b.x), lambda b: functional.softplus(b.raw)),
    "logaddexp": (lambda b: rfx.logaddexp(b.x, b.x), lambda b: torch.logaddexp(b.raw, b.raw)),
    "to_attention_mask, left": (lambda b: rfx.to_attention_mask(b.x, side="left"), _pad_on_the_left),
    "sums by segment": (lambda b: rfx.Packing.from_segment_ids(b.ids).reduce(b.rows), _sums_by_segment),
}


def _arrays(value):
    parts = value if isinstance(value, tuple) else (value,)
    return [(part.raw_tensor if isinstance(part, rfx.Tensor) else part).numpy() for part in parts]


def call_rivals(job):
    b = _episodes()
    return [
        Rival(side, side, functools.partial(call, b), result=_arrays, tolerance=TOLERANCE)
        for side, call in zip(("rfx", "hand"), CALLS[job])
    ]


def _padded_update(model, rows, order):
    """As trainers do it: 8 completions at a time, with the prompts padded on the left, each cut to its longest."""
    for numbers in order.split(8):
        prompts, completions, old, reference, advantages = zip(*[rows[number] for number in numbers])
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        before, valid = (
            pad([torch.ones_like(x) for x in prompts], padding_side="left"),
            pad([x >= 0 for x in completions]),
        )
        targets, mask = pad(completions), torch.cat([before, valid], 1)
        inputs = {"input_ids": torch.cat([pad(prompts, padding_side="left"), targets], 1), "attention_mask": mask}
        logits = model(**inputs, logits_to_keep=torch.arange(before.shape[1] - 1, mask.shape[1] - 1), use_cache=False)
        new = -functional.cross_entropy(logits.logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(valid)
        ratio, gap, advantages = (new - pad(old)).exp(), pad(reference) - new, torch.stack(advantages)[:, None]
        each = 0.04 * (gap.exp() - gap - 1) - torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        ((each.where(valid, 0).sum(1) / valid.sum(1)).sum() / len(rows)).backward()


def update_rivals(job):
    """32 completions of 32 to 320 tokens. No micro-batch of rfx has more tokens than the rival's can have positions."""
    from transformers import AutoConfig, AutoModelForCausalLM

    import rfx_torch
    from examples import grpo

    rfx_torch.register_attention()
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "num_attention_heads": 4}
    packed, padded = [
        AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=4096, **sizes), attn_implementation=n)
        for n in ("rfx", "sdpa")
    ]
    padded.load_state_dict(packed.state_dict())
    lengths = torch.linspace(32, 320, 32).long()[torch.randperm(32)]
    prompts = [prompt for n in (16, 27, 38, 48) for prompt in [torch.randint(4096, (n,))] * 8]
    completions, old = [torch.randint(4096, (n,)) for n in lengths], [torch.randn(n) * 0.1 - 8.3 for n in lengths]
    advantages = torch.randn(32)

    def by_rfx():
        batch = {"prompts": rfx.from_list(prompts, time_name="prompt")}
        batch["completions"] = rfx.from_list(completions, batch=batch["prompts"].dims[0])
        raw = torch.nn.utils.rnn.pad_sequence(old, batch_first=True)
        batch["old"] = batch["reference"] = rfx.convert_to_tensor(raw, dims=batch["completions"].dims)
        batch["advantages"] = rfx.convert_to_tensor(advantages, dims=batch["prompts"].dims[:1])
        grpo.accumulate(packed, batch, tokens=2048)

    def gradients(model, update):
        model.zero_grad()
        update()
        return [np.concatenate([weight.grad.numpy().ravel() for weight in model.parameters()])]

    order = lengths.argsort() if job.endswith("sorted") else torch.arange(32)
    by_hand = functools.partial(_padded_update, padded, list(zip(prompts, completions, old, old, advantages)), order)
    return [
        Rival("rfx", "split_batch", functools.partial(gradients, packed, by_rfx), tolerance=1e-3),
        Rival("hand", "padded micro-batches", functools.partial(gradients, padded, by_hand), tolerance=1e-3),
    ]
