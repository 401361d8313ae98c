"""A beam search over a recurrent decoder, in rfx and in plain torch:

python examples/beam_search.py
"""

from __future__ import annotations

import torch
from torch import nn

import rfx

BOS, EOS = 0, 1


class Decoder(nn.Module):
    """One step: from states ``[N, hidden]`` and tokens ``[N]`` to new states and log-probabilities."""

    def __init__(self, vocab: int, hidden: int) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(vocab, hidden), nn.GRUCell(hidden, hidden)
        self.out = nn.Linear(hidden, vocab)
        self.hidden, self.vocab = rfx.Dim(hidden, name="feature"), rfx.Dim(vocab, name="vocab")
        self.only_eos = torch.where(torch.arange(vocab) == EOS, 0.0, -torch.inf)  # an ended hypothesis goes on for free

    def forward(self, state: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        state = self.cell(self.embed(tokens), state)
        return state, self.out(state).log_softmax(-1)


def search(model: Decoder, encoded: rfx.Tensor, size: int, steps: int) -> tuple[rfx.Tensor, rfx.Tensor]:
    """The ``size`` best hypotheses ``[batch, beam, time]`` and their scores, for ``encoded [batch, time, hidden]``."""
    hidden, vocab, only_eos = model.hidden, model.vocab, rfx.convert_to_tensor(model.only_eos, dims=[model.vocab])
    state = rfx.reduce_mean(encoded, axis=encoded.dim("time"))
    beam, time, scores = rfx.Dim(1), rfx.Dim(1, name="time"), rfx.convert_to_tensor(torch.tensor(0.0))
    hyps = rfx.convert_to_tensor(torch.tensor([[BOS]]), dims=[beam, time])
    tokens = rfx.last(hyps, axis=time)
    for _ in range(steps):
        state, log_probs = rfx.apply(model, (state, tokens), in_dims=([hidden], []), out_dims=([hidden], [vocab]))
        totals = scores + rfx.where(tokens == EOS, only_eos, log_probs)
        scores, (parents, tokens), beam = rfx.top_k(totals, axis=[beam, vocab], k=size, name="beam")
        state, hyps = rfx.gather({"state": state, "hyps": hyps}, indices=parents).values()
        hyps, time = rfx.concat((hyps, time), (tokens, None))
        if rfx.reduce_all(tokens == EOS, axis=tokens.dims):
            break
    return rfx.masked_select(hyps, mask=hyps != EOS, dims=[time])[0], scores


def plain_search(model: Decoder, encoded: torch.Tensor, lengths: torch.Tensor, size: int, steps: int) -> tuple:
    """The same on raw arrays: the hypotheses, their lengths and their scores. Of tied scores, any may win."""
    (count, width, hidden), vocab = encoded.shape, len(model.only_eos)
    mask = (torch.arange(width) < lengths[:, None])[..., None]
    state = encoded.where(mask, 0).sum(1) / lengths.clamp(min=1)[:, None]
    hyps, scores = torch.full((count, 1, 1), BOS), torch.zeros(count, 1)
    tokens, rows = hyps[..., 0], torch.arange(count)[:, None]
    for _ in range(steps):
        state, log_probs = model(state.reshape(-1, hidden), tokens.flatten())
        log_probs = torch.where(tokens[..., None] == EOS, model.only_eos, log_probs.view(count, -1, vocab))
        scores, best = (scores[..., None] + log_probs).flatten(1).topk(min(size, scores.shape[1] * vocab))
        parents, tokens = best // vocab, best % vocab
        state = state.view(count, -1, hidden)[rows, parents]
        hyps = torch.cat([hyps[rows, parents], tokens[..., None]], 2)
        if (tokens == EOS).all():
            break
    return hyps, (hyps != EOS).sum(2), scores


def main() -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        print(*search(Decoder(4, 8), rfx.from_list([torch.randn(n, 8) * 4 for n in (5, 2)]), 3, 8), sep="\n")


if __name__ == "__main__":
    main()
