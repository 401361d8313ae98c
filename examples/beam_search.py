"""A beam search in which a step may emit blank, so that the hypotheses differ in length:

python examples/beam_search.py
"""

from __future__ import annotations

import torch

import rfx

BLANK = 0


def step(hyps: rfx.Tensor, scores: rfx.Tensor, log_probs: rfx.Tensor, size: int) -> tuple[rfx.Tensor, rfx.Tensor]:
    """Extend ``hyps [batch, beam, time]`` by ``log_probs [batch, beam, vocab]``, and keep the ``size`` best."""
    _, beam, vocab = log_probs.dims
    totals, candidates = rfx.merge_dims(scores + log_probs, dims=[beam, vocab])
    new_beam = rfx.Dim(min(size, candidates.get_dim_value()), name="beam")
    best = rfx.apply(lambda x: x.topk(new_beam.dimension).indices, totals, in_dims=[candidates], out_dims=[new_beam])
    parents, tokens = best // vocab.get_dim_value(), best % vocab.get_dim_value()
    hyps = rfx.gather(hyps, indices=parents, axis=beam)  # the lengths follow their hypotheses
    hyps, time = rfx.concat((hyps, hyps.dims[-1]), (tokens, None))
    hyps, _ = rfx.masked_select(hyps, mask=hyps != BLANK, dims=[time])
    return hyps, rfx.gather(totals, indices=best, axis=candidates)


def search(acoustics: torch.Tensor, bigrams: torch.Tensor, size: int) -> tuple[rfx.Tensor, rfx.Tensor]:
    """The best paths through ``acoustics [batch, frames, vocab]``, under a model of ``bigrams``."""
    batch, beam = rfx.Dim(len(acoustics), name="batch"), rfx.Dim(1, name="beam")
    previous, vocab = rfx.Dim(len(bigrams), name="previous"), rfx.Dim(len(bigrams), name="vocab")
    table = rfx.convert_to_tensor(bigrams, dims=[previous, vocab])
    hyps = rfx.convert_to_tensor(torch.zeros(len(acoustics), 1, 0).long(), dims=[batch, beam, rfx.Dim(0)])
    scores = rfx.convert_to_tensor(torch.zeros(len(acoustics), 1), dims=[batch, beam])
    for frame in acoustics.unbind(1):
        last = rfx.last(hyps, axis=hyps.dims[-1], default=BLANK)
        logits = rfx.gather(table, indices=last, axis=previous) + rfx.convert_to_tensor(frame, dims=[batch, vocab])
        hyps, scores = step(hyps, scores, rfx.log_softmax(logits, axis=vocab), size)
    return hyps, scores


def main() -> None:
    torch.manual_seed(0)
    acoustics = torch.randn(2, 8, 4)
    acoustics[..., BLANK] += 1.5
    print(*search(acoustics, torch.randn(4, 4), size=3), sep="\n")


if __name__ == "__main__":
    main()
