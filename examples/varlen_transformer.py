"""Train a small transformer on packed rows with torch's varlen attention, beside the padded version:

    python examples/varlen_transformer.py

With a capacity no shape depends on the lengths, so on a GPU the whole step is captured once as a CUDA graph, and
replayed for each batch. Without a GPU the step runs eagerly, on a plain stand-in for the attention call.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import rfx

VOCAB, CLASSES, HEAD = 32, 2, 32
Step = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def plain_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_q: torch.Tensor, cu_k: torch.Tensor, max_q: int, max_k: int
) -> torch.Tensor:
    """What ``varlen_attn`` computes of ``[rows, heads, size]``, by a mask over all pairs of rows."""
    owners_q, owners_k = (
        torch.searchsorted(cu, torch.arange(len(x), device=x.device), right=True) for x, cu in [(q, cu_q), (k, cu_k)]
    )
    same = owners_q[:, None] == owners_k
    return scaled_dot_product_attention(*[x.transpose(0, 1) for x in (q, k, v)], same).transpose(0, 1)


def attention_for(device: torch.device) -> Callable[..., torch.Tensor]:
    if device.type == "cpu":
        return plain_attention
    if torch.__version__ < "2.10":  # this is no plain string: it compares as a version
        raise ImportError(f"varlen_attn needs torch 2.10 or later, but this is {torch.__version__}. Upgrade torch.")
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn


class Layer(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size)), nn.Linear(size, size)
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))

    def forward(self, x: torch.Tensor, attend: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        x = x + self.out(attend(self.qkv(x)))
        return x + self.mlp(x)


class Classifier(nn.Module):
    """Both versions take ``tokens[batch, time]`` and ``lengths[batch]``, and give the scores ``[batch, classes]``."""

    def __init__(self, size: int, depth: int, width: int, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.tokens, self.positions = nn.Embedding(VOCAB, size), nn.Embedding(width, size)
        self.layers, self.head = nn.ModuleList(Layer(size) for _ in range(depth)), nn.Linear(size, CLASSES)

    def packed(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        ids = rfx.from_padded(tokens, lengths)
        packing = rfx.Packing(ids.dims, capacity=self.capacity)
        offsets, longest = packing.get_cu_seqlens(like=tokens), packing.max_seqlen

        def wrapped(rows: torch.Tensor) -> rfx.Tensor:
            return rfx.convert_to_tensor(rows, dims=[packing.dim, rfx.Dim(rows.shape[1])])

        def attend(qkv: torch.Tensor) -> torch.Tensor:
            # The unused tail is in no sequence, so the kernel leaves anything there: in its result, and in the
            # gradients of q, k and v. Masking on both sides keeps that from the weights' gradients.
            q, k, v = wrapped(qkv).copy_masked(0).raw_tensor.unflatten(1, (3, -1, HEAD)).unbind(1)
            rows = attention_for(qkv.device)(q, k, v, offsets, offsets, longest, longest)
            return wrapped(rows.flatten(1)).copy_masked(0).raw_tensor

        x = self.tokens(packing.pack(ids).raw_tensor) + self.positions(packing.get_position_ids(like=tokens).raw_tensor)
        for layer in self.layers:
            x = layer(x, attend)
        return self.head(rfx.reduce_mean(wrapped(x), axis=packing).raw_tensor)

    def padded(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        valid = steps < lengths[:, None]

        def attend(qkv: torch.Tensor) -> torch.Tensor:
            q, k, v = qkv.unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
            return scaled_dot_product_attention(q, k, v, valid[:, None, None]).transpose(1, 2).flatten(2)

        x = self.tokens(tokens) + self.positions(steps)
        for layer in self.layers:
            x = layer(x, attend)
        return self.head((x * valid[..., None]).sum(1) / lengths.clamp(min=1)[:, None])


def training_step(model: Classifier, version: str) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step(tokens: torch.Tensor, lengths: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, tokens.is_cuda, cache_enabled=False):  # the kernel needs 16 bits
            loss = cross_entropy(getattr(model, version)(tokens, lengths), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def captured(step: Step, example: list[torch.Tensor]) -> Step:
    """The step as a CUDA graph. Getting there trains on the example three times."""
    inputs, side, graph = [raw.clone() for raw in example], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):  # this compiles the kernels
            step(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = step(*inputs)

    def replay(*batch: torch.Tensor) -> torch.Tensor:
        for raw, values in zip(inputs, batch):
            raw.copy_(values)
        graph.replay()
        return loss.clone()

    return replay


def make_batch(size: int, width: int, device: torch.device) -> list[torch.Tensor]:
    """Tokens, lengths and labels. A sequence's class says which half of the vocabulary most of its tokens are from."""
    lengths, labels = (width * torch.rand(size) ** 2).long() + 1, torch.randint(CLASSES, (size,))
    halves = labels[:, None] ^ (torch.rand(size, width) < 0.2)
    tokens = torch.randint(VOCAB // 2, (size, width)) + halves * (VOCAB // 2)
    return [raw.to(device) for raw in (tokens, lengths, labels)]


def main(steps: int = 30, batch: int = 16, width: int = 64, size: int = 128, device: str | None = None) -> None:
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    torch.manual_seed(0)
    batches = [make_batch(batch, width, place) for _ in range(steps)]
    capacity = max(int(lengths.sum()) for _, lengths, _ in batches)  # in training, a Batcher's packed_batch_size
    start = Classifier(size, 2, width, capacity).to(place)
    print(f"{steps} steps on {place}: {batch * width} padded positions, or {capacity} packed rows")
    for version in ("padded", "packed"):
        for as_graph in (False, True) if place.type == "cuda" else (False,):
            model = copy.deepcopy(start)
            step = training_step(model, version)
            step = captured(step, batches[0]) if as_graph else step
            step(*batches[0]).item()  # warm up
            model.load_state_dict(start.state_dict())  # in place, so a graph sees it
            began = time.perf_counter()
            losses = torch.stack([step(*each) for each in batches]).tolist()
            name, seconds = f"{version}, {'CUDA graph' if as_graph else 'eager'}", time.perf_counter() - began
            print(f"{name:18} loss {losses[0]:.4f} -> {losses[-1]:.4f}, {1000 * seconds / steps:.2f} ms a step")


if __name__ == "__main__":
    main()
